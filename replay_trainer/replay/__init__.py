"""Which rows stand for what the model knew, and how they join a step: given data, self-replay and the buffer."""

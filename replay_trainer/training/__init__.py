"""What a run is built from: the trainer's interface, loss weights, the teacher, retention checks and checkpoints."""

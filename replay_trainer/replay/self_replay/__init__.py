"""Self-replay: the starting model writes its own replay rows."""

"""One file for each method, usable without a Trainer."""

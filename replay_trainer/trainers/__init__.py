"""The public trainer classes, and the backends that fit each parent trainer to a run."""

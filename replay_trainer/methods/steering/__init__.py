"""Methods that move the KL weight during a run: `max_drift`, and `keep_budget` with its fallback."""

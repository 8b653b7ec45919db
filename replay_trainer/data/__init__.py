"""Loading, row formats, the mixing plan, overlap checks and example data."""

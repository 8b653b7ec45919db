"""Tasks trained one after another, by the same trainers."""

"""Trainer hooks. They call the other packages and hold no method's mathematics."""

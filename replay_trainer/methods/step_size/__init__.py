"""Larger optimizer steps, which make up for the share of each step that protection takes."""

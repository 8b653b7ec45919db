"""Distillation from the starting model: its KL on replay rows, or on new rows (Li and Hoiem, arXiv:1606.09282)."""

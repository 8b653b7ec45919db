"""Progressive columns (Rusu et al., arXiv:1606.04671) of low rank, on a frozen model."""

"""GEM (Lopez-Paz and Ranzato, arXiv:1706.08840) and A-GEM (Chaudhry et al., arXiv:1812.00420)."""

"""EWC (Kirkpatrick et al., arXiv:1612.00796) and related penalties: online EWC, MAS, SI and uniform L2."""

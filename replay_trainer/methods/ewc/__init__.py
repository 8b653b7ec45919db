"""EWC (Kirkpatrick et al., arXiv:1612.00796) and its kin: online EWC, MAS, SI, and a plain pull to the start."""

"""Replay on Demand (Thede et al., arXiv:2609.40089).

Each step scores a pool of new and replay rows, and trains those with the most left to learn or the most forgotten.
"""

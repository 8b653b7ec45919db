"""GEM (Lopez-Paz and Ranzato, arXiv:1706.08840) and A-GEM (Chaudhry et al., arXiv:1812.00420), its one-row case."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import nnls

# Values multiplied at once, in float64. A float32 sum over a whole model is too rough to decide a constraint.
_CHUNK = 2**18, 2**24


def multipliers(gram: np.ndarray, dots: np.ndarray) -> np.ndarray:
    """The v >= 0 that makes g + Gᵀv shortest, given G·Gᵀ and G·g. That is the nearest gradient with no negative dot."""
    if not (np.isfinite(gram).all() and np.isfinite(dots).all()):
        return np.full(len(dots), np.nan)  # It spreads to the gradient, so that a loss scaler skips the step.
    if (dots >= 0).all():
        return np.zeros(len(dots))
    lengths = np.sqrt(gram.diagonal())
    lengths[lengths == 0] = 1
    values, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    kept = values > 1e-12  # Memories that point the same way make the matrix singular.
    roots, basis = np.sqrt(values[kept]), vectors[:, kept].T
    return nnls(roots[:, None] * basis, -(basis @ (dots / lengths)) / roots)[0] / lengths


def project(gradients: Sequence[torch.Tensor], memories: Sequence[torch.Tensor]) -> bool:
    """Move `gradients` in place, and tell if they moved. A parameter's `memories` are stacked, one for a constraint."""
    count, device = len(memories[0]), gradients[0].device
    products = torch.zeros(count, count + 1, dtype=torch.float64, device=device)
    for gradient, memory in zip(gradients, memories, strict=True):
        most = _CHUNK[gradient.device.type != "cpu"]
        for own, others in zip(gradient.reshape(1, -1).split(most, 1), memory.flatten(1).split(most, 1), strict=True):
            both = torch.cat([others, own]).double()
            products += (both[:-1] @ both.T).to(device)
    found = products.cpu().numpy()
    weights = multipliers(found[:, :-1], found[:, -1])
    for index in np.flatnonzero(weights):
        for gradient, memory in zip(gradients, memories, strict=True):
            gradient.add_(memory[index].view(gradient.shape), alpha=weights[index])
    return bool(weights.any())

"""GEM (Lopez-Paz and Ranzato, arXiv:1706.08840) and A-GEM (Chaudhry et al., arXiv:1812.00420), its one-row case."""

from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np
import torch
from scipy.optimize import nnls

from replay_trainer.config import DEFAULT_REPLAY_RATIO, ReplayConfig
from replay_trainer.core.built_in import BuiltIn, Plan
from replay_trainer.core.context import Context, RunContext
from replay_trainer.core.replay import FixedReplay
from replay_trainer.data.plan import NEW, ReplayCycle
from replay_trainer.data.sources import MOST_PREPARED_ROWS
from replay_trainer.files import Json
from replay_trainer.scoped import private_rng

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


class GEM(BuiltIn):
    """Takes each step's memory gradients before it, whose rows depend on its number alone, and projects its own."""

    title, order, chooses_rows, may_join = "gradient_projection", 40, True, True
    needs = ("replay_rows", "whole_gradients")

    @classmethod
    def is_wanted(cls, plan: Plan) -> bool:
        return plan.config.gradient_projection is not None

    @classmethod
    def from_version_1(cls, state: Mapping[str, Json]) -> Json:
        return {"projected_steps": state["projected_steps"]} if state.get("projected_steps") else None

    def prepare(self, context: RunContext) -> None:
        super().prepare(context)
        sources, shares = context.rows.replay_sources(context.rows.drawn_rows(DEFAULT_REPLAY_RATIO))
        if streams := [source.name for source in sources if source.size is None]:
            raise ValueError(
                f"gradient_projection draws on a small, fixed memory, but {streams} are streams, or have over "
                f"{MOST_PREPARED_ROWS:,} rows to tokenize. Take a sample."
            )
        weighted = ReplayConfig(replay_source_weights=self.config.replay_source_weights)
        self._memory = FixedReplay(context.adapter, sources, weighted, 0.0, context.replay.sources[NEW])
        sizes = [source.size or 0 for source in sources]
        alone = [[float(other == index) for other in range(len(sizes))] for index, share in enumerate(shares) if share]
        self._constraints = [
            (ReplayCycle(sizes, own, self._memory.seed), sum(size for size, on in zip(sizes, own, strict=True) if on))
            for own in (alone if self.config.gradient_projection == "gem" else [shares])
        ]
        self.projected_steps = 0

    @property
    def rows(self) -> int:
        return self.config.projection_rows or self._memory.shape.rows

    def setup(self, context: Context) -> None:
        self.projected_steps = 0

    def _parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.context.model.parameters() if parameter.requires_grad]

    def on_step_begin(self) -> None:
        parameters = self._parameters()
        self._gradients = [found.new_zeros(len(self._constraints), found.numel()) for found in parameters]
        for index in range(len(self._constraints)):
            self._backward(index)
            for parameter, memory in zip(parameters, self._gradients, strict=True):
                if parameter.grad is not None:
                    memory[index], parameter.grad = parameter.grad.flatten(), None
        for index, memory in enumerate(self._gradients):
            self._gradients[index] = self.context.sum(memory)

    def _backward(self, constraint: int) -> None:
        """This rank's part of the gradient of the mean loss on a constraint's rows."""
        memory, step, (cycle, size) = self._memory, self.context.state.global_step, self._constraints[constraint]
        draws, batcher = list(islice(cycle.draws(step * min(self.rows, size)), min(self.rows, size))), memory.batcher()
        with private_rng(memory.seed, step, constraint):
            passes = [batch for orders in batcher.deal(draws, memory.shape, {}) for batch in batcher[orders]]
        tokens = [0 if batch.filler else sum(batch.tokens) for batch in passes]
        total = max(int(self.context.sum(torch.tensor(sum(tokens)))), 1)
        for batch, own in zip(passes, tokens, strict=True):
            batch.share = own / total
            self.context.adapter.unlogged_pass(batch)

    def after_backward(self) -> None:
        """Clipping and the loss scale only rescale the gradients, which leaves the projection as it is."""
        gradients, memories = [], []
        for parameter, memory in zip(self._parameters(), self._gradients, strict=True):
            if parameter.grad is None and memory.any():  # Unused in this step, as an expert may be.
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad is not None:
                gradients.append(parameter.grad)
                memories.append(memory)
        self.projected_steps += project(gradients, memories)
        self._gradients = []

    def state_dict(self) -> dict[str, float]:
        return {"projected_steps": self.projected_steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.projected_steps = state["projected_steps"]

    def counts(self) -> dict[str, float]:
        return self.state_dict()

    def summary(self) -> dict[str, Json]:
        return {"gradient_projection": self.config.gradient_projection, "projection_rows": self.rows}

    def identity(self) -> dict[str, Json]:
        memory = {source.name: source.fingerprint for source in self._memory.sources[1:]}
        return self.summary() | {"the memory's rows": memory, "the memory's shares": self._memory.shares}

"""Projects each step so that it does not raise the loss on a memory of replay rows.

GEM has one constraint for each replay source, and A-GEM one for their mix.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress, islice, repeat

import numpy as np
import torch
from scipy.optimize import nnls

from replay_trainer.config.replay import DEFAULT_REPLAY_RATIO, ReplaySettings
from replay_trainer.data.mixing import ReplayCycle
from replay_trainer.data.sources import MAX_PREPARED_ROWS
from replay_trainer.distributed.shards import Shard
from replay_trainer.files import Json
from replay_trainer.methods.base import Method
from replay_trainer.methods.context import Context
from replay_trainer.replay.added import fixed_replay
from replay_trainer.report.findings import Training
from replay_trainer.scoped import private_rng

# Values multiplied at once, in float64. A float32 sum over a whole model is too rough to decide a constraint.
_CPU_CHUNK = 2**18
_ACCELERATOR_CHUNK = 2**24
DEFAULT_MARGIN = 0.1
# Replaces Adam's epsilon, in units of the typical √v. Otherwise the whole correction would fall on weights that the
# new rows never use.
_DAMPING = 4.0


def _solve_dual(gram: np.ndarray, dots: np.ndarray) -> np.ndarray:
    """Return the v >= 0 that makes g + Gᵀv shortest, given `gram` = G·Gᵀ and `dots` = G·g.

    That g + Gᵀv is the nearest gradient to g that has no negative dot product with a memory gradient, a row of G.
    """
    if not (np.isfinite(gram).all() and np.isfinite(dots).all()):
        return np.full(len(dots), np.nan)  # NaN reaches the gradient, so that a loss scaler skips the step.
    if (dots >= 0).all():
        return np.zeros(len(dots))
    lengths = np.sqrt(gram.diagonal())
    lengths[lengths == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    is_nonzero = eigenvalues > 1e-12  # Memories that point the same way make the matrix singular.
    roots = np.sqrt(eigenvalues[is_nonzero])
    basis = eigenvectors[:, is_nonzero].T
    solution, _ = nnls(roots[:, None] * basis, -(basis @ (dots / lengths)) / roots)
    return solution / lengths


def _float64_device(device: torch.device) -> torch.device:
    """Return the device, or the CPU in place of MPS, which has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def project(
    gradients: Sequence[torch.Tensor],
    memories: Sequence[torch.Tensor],
    is_counted: Sequence[bool] | None = None,
    sum_over_ranks: Callable[[torch.Tensor], torch.Tensor] = lambda values: values,
    margin: float = 0.0,
) -> bool:
    """Project `gradients` in place, so that they oppose no memory gradient. Return whether they changed.

    Args:
        gradients: A tensor for each parameter, or for each of this rank's shards.
        memories: For each of those, its flattened memory gradients, with a row for each constraint.
        is_counted: For each of those, False if another rank has the same shard and counts it.
        sum_over_ranks: Sums a tensor over the ranks, if the gradients are shards.
        margin: Each dot product must be at least this times the product of the two norms.
    """
    size = len(memories[0]) + 1
    products = torch.zeros(size, size, dtype=torch.float64, device=_float64_device(gradients[0].device))
    for gradient, memory in compress(zip(gradients, memories, strict=True), is_counted or repeat(True)):
        chunk_size = _CPU_CHUNK if gradient.device.type == "cpu" else _ACCELERATOR_CHUNK
        gradient_chunks = gradient.reshape(1, -1).split(chunk_size, 1)
        memory_chunks = memory.flatten(1).split(chunk_size, 1)
        for gradient_chunk, memory_chunk in zip(gradient_chunks, memory_chunks, strict=True):
            stacked = torch.cat([memory_chunk, gradient_chunk]).to(_float64_device(gradient.device)).double()
            products += (stacked @ stacked.T).to(products.device)

    totals = sum_over_ranks(products).cpu().numpy()  # The last row and column belong to the step's gradient.
    gram, dots = totals[:-1, :-1], totals[:-1, -1]
    norms = np.sqrt(totals.diagonal())
    multipliers = _solve_dual(gram, dots - margin * norms[:-1] * norms[-1])
    # If memories oppose each other, the margin needs a correction longer than the gradient. Then do without it.
    if multipliers @ gram @ multipliers > norms[-1] ** 2 and margin:
        multipliers = _solve_dual(gram, dots)
    for index in np.flatnonzero(multipliers):
        for gradient, memory in zip(gradients, memories, strict=True):
            gradient.add_(memory[index].view(gradient.shape), alpha=multipliers[index])
    return bool(multipliers.any())


class _GEMBase(Method):
    """Draws the memory rows of each step, which depend only on the step's number.

    Args:
        variant: A value of `gradient_projection`, such as "gem" or "agem_update".
        rows: The rows in each memory gradient. By default, as many as in a step.
    """

    name = "gradient_projection"
    needs = ("replay_rows", "mixer")
    can_change_on_resume = True

    def __init__(self, variant: str, rows: int | None = None) -> None:
        self.variant = variant
        self._given_rows = rows
        self.projected_steps = 0

    def on_init(self, context: Context) -> None:
        self.context = context
        context.backend.check_rows_stand_alone(self.name, "Use replay")
        sources, shares = context.rows.replay_sources(context.rows.drawn_rows(DEFAULT_REPLAY_RATIO))
        if streams := [source.name for source in sources if source.size is None]:
            raise ValueError(
                f"gradient_projection draws on a small, fixed memory, but {streams} are streams, or have over "
                f"{MAX_PREPARED_ROWS:,} rows to tokenize. Take a sample."
            )
        settings = ReplaySettings(replay_source_weights=context.rows.source_weights)
        self._memory = fixed_replay(context.backend, sources, settings, 0.0, context.new_rows)

        mixes = [shares]
        if self.variant.startswith("gem"):
            mixes = [one_hot for one_hot, share in zip(np.eye(len(sources)).tolist(), shares, strict=True) if share]
        sizes = [source.size or 0 for source in sources]
        # For each constraint: the order of its rows, and how many there are.
        self._constraints = [(ReplayCycle(sizes, mix, self._memory.seed), sum(compress(sizes, mix))) for mix in mixes]

    @property
    def rows(self) -> int:
        return self._given_rows or self._memory.shape.rows

    def setup(self, context: Context) -> None:
        self._set_projected_steps(0)

    def _set_projected_steps(self, count: int) -> None:
        self.projected_steps = self.context.metrics["replay/projected_steps"] = count

    def _backward_passes(self, constraint: int) -> list[Callable[[], None]]:
        """Return the passes that give this rank's part of the gradient of the mean loss on a constraint's rows."""
        memory = self._memory
        step = self.context.state.global_step
        cycle, size = self._constraints[constraint]
        count = min(self.rows, size)
        draws = list(islice(cycle.draws(step * count), count))
        batcher = memory.batcher()
        with private_rng(memory.seed, step, constraint):
            passes = [batch for rows in batcher.split_step(draws, memory.shape, {}) for batch in batcher[rows]]
        tokens = [0 if batch.filler else sum(batch.tokens) for batch in passes]
        total = max(int(self.context.sum(torch.tensor(sum(tokens)))), 1)
        for batch, batch_tokens in zip(passes, tokens, strict=True):
            batch.share = batch_tokens / total
        return [partial(self.context.backend.unlogged_pass, batch) for batch in passes]

    def state_dict(self) -> dict[str, int]:
        return {"projected_steps": self.projected_steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._set_projected_steps(state["projected_steps"])

    def summary(self) -> dict[str, Json]:
        return {"gradient_projection": self.variant, "projection_rows": self.rows}

    def on_report(self, training: Training, notices: list[str]) -> None:
        training["trained"]["projected_steps"] = self.projected_steps

    def resume_settings(self) -> dict[str, Json]:
        memory = {source.name: source.fingerprint for source in self._memory.sources[1:]}
        return self.summary() | {"the memory's rows": memory, "the memory's shares": self._memory.shares}


class GradientGEM(_GEMBase):
    """GEM as published. It projects the gradient, which is the update only under plain SGD."""

    def _parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self.context.model.parameters() if parameter.requires_grad]

    def on_step_begin(self) -> None:
        parameters = self._parameters()
        self._gradients = [weight.new_zeros(len(self._constraints), weight.numel()) for weight in parameters]
        for index in range(len(self._constraints)):
            for backward in self._backward_passes(index):
                with self.context.backend.engine.accumulating(is_within_a_step=False):
                    backward()
            for parameter, memory in zip(parameters, self._gradients, strict=True):
                if parameter.grad is not None:
                    memory[index] = parameter.grad.flatten()
                    parameter.grad = None
        for index, memory in enumerate(self._gradients):
            self._gradients[index] = self.context.sum(memory)

    def after_backward(self) -> None:
        """Project the gradient. Clipping and the loss scale only rescale it, so they do not affect the projection."""
        gradients, memories = [], []
        for parameter, memory in zip(self._parameters(), self._gradients, strict=True):
            if parameter.grad is None and memory.any():  # Unused in this step, as an expert may be.
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad is not None:
                gradients.append(parameter.grad)
                memories.append(memory)
        if project(gradients, memories):
            self._set_projected_steps(self.projected_steps + 1)
        self._gradients = []


class UpdateGEM(_GEMBase):
    """Projects the optimizer's update onto the nearest one that raises no memory's loss, to first order.

    Second-order terms still raise those losses, so under Adam each update must also lower them by a margin.
    """

    def __init__(self, variant: str, rows: int | None = None, margin: float | None = None) -> None:
        super().__init__(variant, rows)
        self.given_margin = margin
        self._margin = 0.0

    def on_step_begin(self) -> None:
        shards = self.context.optimizer_shards(self.name)
        engine = self.context.backend.engine
        count = len(self._constraints)
        self._memories = {
            name: shard.weights.new_zeros(count, shard.weights.numel(), dtype=torch.float32)
            for name, shard in shards.by_name.items()
        }
        for index in range(count):
            for name, gradient in engine.gradients_of(self._backward_passes(index), shards).items():
                self._memories[name][index] = gradient.flatten().nan_to_num_(0, 0, 0)  # Half precision may overflow.
        self._weights_before: dict[str, torch.Tensor] = {}

    def before_update(self, shards: Sequence[Shard]) -> None:
        self._weights_before |= {shard.name: shard.weights.to(torch.float32, copy=True) for shard in shards}

    @torch.no_grad()
    def on_step_end(self) -> None:
        """Project the update. All of it is known only now, since DeepSpeed steps in parts."""
        context = self.context
        memories, weights_before = self._memories, self._weights_before
        self._memories = {}
        if context.backend.engine.step_was_skipped:
            return
        self._weights_before = {}
        shards = context.shards
        scales = self._adam_scales(shards)
        default_margin = 0.0 if scales is None else DEFAULT_MARGIN
        self._margin = default_margin if self.given_margin is None else self.given_margin

        descents = [weights_before[shard.name] - shard.weights for shard in shards]
        if scales:  # In these coordinates, distance in Adam's metric is Euclidean.
            for shard, descent, scale in zip(shards, descents, scales, strict=True):
                descent.div_(scale)
                memories[shard.name].mul_(scale.flatten())
        empty = torch.zeros(len(self._constraints), 0)  # A rank may hold no shard, and must still take part.
        is_counted = [not shard.is_duplicate for shard in shards] + [False]
        if not project([*descents, empty[0]], [*memories.values(), empty], is_counted, context.sum, self._margin):
            return

        for index, (shard, descent) in enumerate(zip(shards, descents, strict=True)):
            if scales:
                descent.mul_(scales[index])
            shard.weights.copy_(weights_before[shard.name].sub_(descent))
        context.write_shards()
        self._set_projected_steps(self.projected_steps + 1)

    def _adam_scales(self, shards: Sequence[Shard]) -> list[torch.Tensor] | None:
        """Return the square root of Adam's factor on each weight's gradient, or None under another optimizer."""
        second_moments = [shard.optimizer_state("exp_avg_sq") for shard in shards]
        local_total = sum(
            float(moment.sum())
            for moment, shard in zip(second_moments, shards, strict=True)
            if moment is not None and not shard.is_duplicate
        )
        total = float(self.context.sum(torch.tensor(local_total, dtype=torch.float64)))
        if not total > 0:
            return None
        weight_count = sum(shape.numel() for shape in self.context.optimizer_shards(self.name).shapes.values())
        typical_root = (total / weight_count) ** 0.5
        scales = []
        for moment, shard in zip(second_moments, shards, strict=True):
            root = torch.zeros_like(shard.weights).float() if moment is None else moment.float().sqrt()
            scales.append(root.div_(typical_root).add_(_DAMPING).rsqrt_())
        return scales

    def on_report(self, training: Training, notices: list[str]) -> None:
        super().on_report(training, notices)
        training["settings"]["projection_margin"] = self._margin

    def resume_settings(self) -> dict[str, Json]:
        return super().resume_settings() | {"projection_margin": self.given_margin}

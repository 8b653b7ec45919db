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
_CHUNK = 2**18, 2**24
DEFAULT_MARGIN = 0.1
# Times the mean, in place of Adam's epsilon. Weights that the new rows never use would otherwise take the whole move.
_DAMPING = 4.0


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


def _with_float64(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "mps" else device


def project(
    gradients: Sequence[torch.Tensor],
    memories: Sequence[torch.Tensor],
    counted: Sequence[bool] | None = None,
    total: Callable[[torch.Tensor], torch.Tensor] = lambda own: own,
    margin: float = 0.0,
) -> bool:
    """Move `gradients` in place, and tell if they moved. A parameter's `memories` are stacked, one for a constraint.

    They may be one rank's shards. Then `counted` leaves out the duplicates, and `total` sums over the ranks. With a
    `margin`, each dot product must be that share of the two lengths' product, and not just 0.
    """
    count, device = len(memories[0]), gradients[0].device
    products = torch.zeros(count + 1, count + 1, dtype=torch.float64, device=_with_float64(device))
    for gradient, memory in compress(zip(gradients, memories, strict=True), counted or repeat(True)):
        most = _CHUNK[gradient.device.type != "cpu"]
        for own, others in zip(gradient.reshape(1, -1).split(most, 1), memory.flatten(1).split(most, 1), strict=True):
            both = torch.cat([others, own]).to(_with_float64(own.device)).double()
            products += (both @ both.T).to(products.device)
    found = total(products).cpu().numpy()
    gram, dots, lengths = found[:-1, :-1], found[:-1, -1], np.sqrt(found.diagonal())
    weights = multipliers(gram, dots - margin * lengths[:-1] * lengths[-1])
    if weights @ gram @ weights > lengths[-1] ** 2 and margin:  # Memories that oppose each other leave no room for it.
        weights = multipliers(gram, dots)
    for index in np.flatnonzero(weights):
        for gradient, memory in zip(gradients, memories, strict=True):
            gradient.add_(memory[index].view(gradient.shape), alpha=weights[index])
    return bool(weights.any())


class _GEMBase(Method):
    """Draws the memory rows of each step, which depend on its number alone.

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
        memory, step = self._memory, self.context.state.global_step
        cycle, size = self._constraints[constraint]
        count = min(self.rows, size)
        draws = list(islice(cycle.draws(step * count), count))
        batcher = memory.batcher()
        with private_rng(memory.seed, step, constraint):
            passes = [batch for rows in batcher.split_step(draws, memory.shape, {}) for batch in batcher[rows]]
        tokens = [0 if batch.filler else sum(batch.tokens) for batch in passes]
        total = max(int(self.context.sum(torch.tensor(sum(tokens)))), 1)
        for batch, own_tokens in zip(passes, tokens, strict=True):
            batch.share = own_tokens / total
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
        self._gradients = [found.new_zeros(len(self._constraints), found.numel()) for found in parameters]
        for index in range(len(self._constraints)):
            for backward in self._backward_passes(index):
                with self.context.backend.engine.accumulating(is_within_a_step=False):
                    backward()
            for parameter, memory in zip(parameters, self._gradients, strict=True):
                if parameter.grad is not None:
                    memory[index], parameter.grad = parameter.grad.flatten(), None
        for index, memory in enumerate(self._gradients):
            self._gradients[index] = self.context.sum(memory)

    def after_backward(self) -> None:
        """Clipping and the loss scale only rescale the gradients, which leaves the projection as it is."""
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
    """Moves the optimizer's own update, to the nearest one that raises no memory's loss to first order.

    That alone never wins back what the second order loses, so under Adam each update must lower them by a margin.
    """

    def __init__(self, variant: str, rows: int | None = None, margin: float | None = None) -> None:
        super().__init__(variant, rows)
        self.given_margin = margin
        self._margin = 0.0

    def on_step_begin(self) -> None:
        shards, engine = self.context.optimizer_shards(self.name), self.context.backend.engine
        count = len(self._constraints)
        self._memories = {
            name: one.weights.new_zeros(count, one.weights.numel(), dtype=torch.float32)
            for name, one in shards.by_name.items()
        }
        for index in range(count):
            for name, gradient in engine.gradients_of(self._backward_passes(index), shards).items():
                self._memories[name][index] = gradient.flatten().nan_to_num_(0, 0, 0)  # Half precision may overflow.
        self._before: dict[str, torch.Tensor] = {}

    def before_update(self, shards: Sequence[Shard]) -> None:
        self._before |= {shard.name: shard.weights.to(torch.float32, copy=True) for shard in shards}

    @torch.no_grad()
    def on_step_end(self) -> None:
        """Only now is the whole update known, since DeepSpeed steps in parts."""
        context, memories, self._memories = self.context, self._memories, {}
        if context.backend.engine.step_was_skipped:
            return
        shards, before, self._before = context.shards, self._before, {}
        scales = self._metric(shards)
        descents = [before[shard.name] - shard.weights for shard in shards]
        for shard, descent, scale in zip(shards, descents, scales or (), strict=False):
            descent.div_(scale)
            memories[shard.name].mul_(scale.flatten())
        default_margin = 0.0 if scales is None else DEFAULT_MARGIN
        self._margin = default_margin if self.given_margin is None else self.given_margin
        nothing = torch.zeros(len(self._constraints), 0)  # A rank may hold no shard, and must still take part.
        counted = [*(not shard.is_duplicate for shard in shards), False]
        if project([*descents, nothing[0]], [*memories.values(), nothing], counted, context.sum, self._margin):
            for index, (shard, descent) in enumerate(zip(shards, descents, strict=True)):
                shard.weights.copy_(before[shard.name].sub_(descent.mul_(scales[index]) if scales else descent))
            context.write_shards()
            self._set_projected_steps(self.projected_steps + 1)

    def _metric(self, shards: Sequence[Shard]) -> list[torch.Tensor] | None:
        """For each weight, the root of the factor that Adam puts on its gradient. None under another optimizer."""
        squares = [shard.optimizer_state("exp_avg_sq") for shard in shards]
        own = (found for found, shard in zip(squares, shards, strict=True) if not shard.is_duplicate)
        total = float(
            self.context.sum(
                torch.tensor(sum(float(found.sum()) for found in own if found is not None), dtype=torch.float64)
            )
        )
        if not total > 0:
            return None
        typical = (
            total / sum(shape.numel() for shape in self.context.optimizer_shards(self.name).shapes.values())
        ) ** 0.5
        roots = (
            torch.zeros_like(one.weights).float() if found is None else found.float().sqrt()
            for found, one in zip(squares, shards, strict=True)
        )
        return [root.div_(typical).add_(_DAMPING).rsqrt_() for root in roots]

    def on_report(self, training: Training, notices: list[str]) -> None:
        super().on_report(training, notices)
        training["settings"]["projection_margin"] = self._margin

    def resume_settings(self) -> dict[str, Json]:
        return super().resume_settings() | {"projection_margin": self.given_margin}

"""Distillation from the starting model: its KL on replay rows, or on new rows (Li and Hoiem, arXiv:1606.09282)."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

import torch

from replay_trainer.config.sections import value_of
from replay_trainer.data.batching import Batch, ForwardPass, PassRows, labelled_positions
from replay_trainer.data.mixing import NEW, Draw
from replay_trainer.data.model_kinds import is_regression, model_kind
from replay_trainer.data.sources import check_rows_repeat
from replay_trainer.distributed import is_sharded
from replay_trainer.files import Json
from replay_trainer.inference.logits import Logits, TopTokens
from replay_trainer.inference.outputs import OutputReader
from replay_trainer.inference.tiled_loss import Distill, kl_per_token, tiled_loss
from replay_trainer.methods.built_in import BuiltIn, RunSettings, SequenceTask
from replay_trainer.methods.context import Context, RunContext
from replay_trainer.methods.distillation.stored_outputs import StoredOutputs, buffered_outputs
from replay_trainer.replay.buffer import has_outputs
from replay_trainer.scoped import evaluating, private_rng

# The most KL at step 0 that rounding explains, in nats per token.
_FULL_PRECISION_NOISE, _HALF_PRECISION_NOISE = 1e-4, 2e-2


class Distillation(BuiltIn):
    """`distilled` are the sources that have a KL, and `taught` those of them whose rows bring no stored outputs."""

    title, order, chooses_rows, may_join = "distillation", 10, True, True

    @classmethod
    def is_wanted(cls, plan: RunSettings) -> bool:
        config = plan.config
        return bool(config.lwf_weight or (config.replay_kl_weight and plan.has_replay and config.replay_ratio != 0))

    @property
    def fixed_rows_for(self) -> str | None:
        return "teacher_top_k" if self.config.teacher_top_k else None

    def check_sequence(self, has_general_rows: bool) -> None:
        config = self.config
        if config.teacher_top_k and self.plan.sequence.buffer_top_k and not (has_general_rows or config.lwf_weight):
            raise ValueError("teacher_top_k has no effect where the buffer stores its own outputs.")

    def for_task(self, task: SequenceTask) -> dict[str, object]:
        if task.will_grow and self.config.teacher_top_k:
            raise ValueError("teacher_top_k cannot follow a classifier whose labels grow. Drop it.")
        on_new_rows = 0.0 if task.protects_nothing else self.config.lwf_weight
        return {"lwf_weight": on_new_rows} | ({} if task.has_replay or on_new_rows else {"teacher_top_k": None})

    def prepare(self, context: RunContext) -> None:
        super().prepare(context)
        sources, top_k = context.replay.sources, self.config.teacher_top_k
        self.distilled = [index for index in range(len(sources)) if context.replay.loss.kl_weight(index)]
        self.taught = [index for index in self.distilled if index == NEW or not has_outputs(sources[index].rows)]
        self.needs = ("teacher",) if self.taught and not top_k else ()
        self._stored: StoredOutputs | None = None
        self._teacher_name: str | None = None
        self._means: dict[str, float] = {}
        self._checked_row = Draw((self.taught or self.distilled)[0], 0)
        self._check_labels()
        if top_k and not self.taught:
            raise ValueError("teacher_top_k has no effect where all the replay rows have stored outputs. Drop it.")
        if top_k:
            context.backend.check_rows_stand_alone("teacher_top_k", "Drop it")
            check_rows_repeat([sources[index] for index in self.taught], "teacher_top_k")

    def _sample(self, draw: Draw) -> ForwardPass:
        batcher = self.context.replay.batcher()
        with private_rng(self.context.replay.seed):
            draws = [draw, draw._replace(row=1)] if self.context.backend.couples_rows else [draw]
            return batcher[[PassRows(draws, batcher.streamed(draws), False)]][0]

    def _check_labels(self) -> None:
        if not self.context.backend.has_logits:
            raise ValueError("Distillation needs logits, which embeddings lack. Drop the KL weights and keep_budget.")
        if self.config._is_set("first_token_weight") and model_kind(self.context.model) == "other":
            raise ValueError("first_token_weight is for the answers of a model that generates text. Drop it.")
        for source in self.distilled:
            labels = self._sample(Draw(source, 0)).inputs.get("labels")
            if labels is None and model_kind(self.context.model) != "other":
                name = self.context.replay.sources[source].name
                raise ValueError(f"Distillation is over labelled positions, but {name!r} has no 'labels'.")
            is_real = (
                isinstance(labels, torch.Tensor)
                and labels.is_floating_point()
                and not ((labels == 0) | (labels == 1)).all()
            )
            if is_real or is_regression(self.context.model):
                raise ValueError("Distillation compares probabilities, which regression lacks. Drop the KL weights.")

    def on_start(self, _: Context) -> None:
        context, top_k = self.context, self.config.teacher_top_k
        self._is_checked = context.backend.base.differs or not (self.taught and context.is_new_start)
        self._teacher_reader: OutputReader | None = None
        if top_k:
            weights = context.identify_teacher()
            if context.is_new_start:
                draws = [draw for draw in context.replay.drawn_rows() if draw.source in self.taught]
                self._checked_row = draws[0] if draws else self._checked_row
                self._stored = StoredOutputs(
                    context.base_model, context.replay, draws or [self._checked_row], top_k, weights
                )
        if self.taught:
            self._teacher_name = f"its top {top_k} outputs, stored" if top_k else context.starting_model.name

    def setup(self, _: Context) -> None:
        """Check that the teacher reproduces the model."""
        model, backend, batch = self.context.model, self.context.backend, self._sample(self._checked_row)
        batch = replace(batch, inputs=backend.on_device(batch.inputs))
        self._is_sharded, self._sums = is_sharded(model), torch.zeros(2, 2, device=backend.args.device)
        with private_rng(0), evaluating(model), backend.engine.autocast():
            self._student = OutputReader(model, batch.inputs)
            ours = self._student.read(batch.inputs)  # FSDP2 learns from its first pass which weights train.
            if self.context.state.global_step or self._is_checked:
                return
            self._is_checked = True  # `auto_find_batch_size` begins again, with weights that may have moved.
            total = kl_per_token(ours, self._teach(batch)).sum()
        gap = float(total) / max(batch.tokens[0], 1)
        if not gap <= (_HALF_PRECISION_NOISE if backend.engine.is_half_precision else _FULL_PRECISION_NOISE):
            raise RuntimeError(
                f"The teacher does not reproduce the model at step 0: their KL is {gap:.3g} nats per token. Either "
                "the weights were changed as training began, or the model's outputs are random in evaluation mode."
            )

    def _teach(self, batch: ForwardPass) -> Logits | TopTokens:
        if self._stored:
            return self._stored.outputs(batch)
        with self.context.teacher() as teacher:
            self._teacher_reader = self._teacher_reader or OutputReader(teacher, batch.inputs)
            return self._teacher_reader.read(batch.inputs)

    def around_loss(self, compute: Callable[[], torch.Tensor], rows: Batch) -> torch.Tensor:
        """The KL shares the forward pass of the ordinary loss."""
        batch, context = cast(ForwardPass, rows), self.context
        is_needed = not batch.filler and any(draw.source in self.distilled for draw in batch.draws)
        is_taught = is_needed and batch.draws[0].source in self.taught
        # The ranks of a sharded model must all run the same layers.
        if not (batch.anyones_sources.intersection(self.distilled) if self._is_sharded else is_needed):
            return compute()
        teacher = self._teach(batch) if is_taught or (self._is_sharded and self.needs) else None
        if is_needed and not is_taught:
            teacher = buffered_outputs(batch, context.replay.sources, context.args.device)
        teacher = teacher if is_needed else None
        if not (fused := context.backend.fused_loss):
            return self._beside(compute, batch, teacher)
        factors, sides = self._factors(batch, sum(batch.tokens), context.args.device)
        with fused.distilling(None if teacher is None else Distill(teacher, factors)):
            loss = compute()
        if teacher is not None and fused.last_losses:
            self._count(fused.last_losses.kl, sides)
        return loss

    def _beside(
        self, compute: Callable[[], torch.Tensor], batch: ForwardPass, teacher: Logits | TopTokens | None
    ) -> torch.Tensor:
        """For any loss: the KL takes the states of its forward pass through the output layer again."""
        with self._student.watching() as seen:
            loss = compute()
        with self.context.backend.engine.autocast():
            student, is_taught = self._student.reuse(seen, batch.inputs), teacher is not None
            if teacher is None:
                student = teacher = Logits(student.hidden[:0])
            factors, sides = self._factors(batch, len(student.hidden), student.hidden.device)
            if (known := self.plan.task and self.plan.task.known_classes) and is_taught and isinstance(teacher, Logits):
                student, teacher = over_known_classes(student, teacher, known, sides == 0)

            def weighted_kl(logits: Logits) -> tuple[torch.Tensor, torch.Tensor]:
                losses = tiled_loss(logits, distill=Distill(teacher, factors))
                return losses.total, losses.kl  # ZeRO-3 looks for a layer's outputs in a tuple.

            total, divergences = self._student.through_head(student, weighted_kl)
        self._count(divergences, sides)
        return loss + total.to(loss.device)

    def _count(self, divergences: torch.Tensor, sides: torch.Tensor) -> None:
        counts = torch.stack([divergences, torch.ones_like(divergences)], 1)
        self._sums.index_add_(0, sides.long().to(self._sums.device), counts.to(self._sums.device))

    def _factors(self, batch: ForwardPass, outputs: int, device: torch.device) -> torch.Tensor:
        """Two rows: the factor on each output's KL, and whether it is a replay row's."""
        policy = self.context.replay
        tokens, ranks = torch.tensor(batch.tokens), policy.ranks.count  # Every engine averages the ranks' gradients.
        rows = torch.tensor(
            [[policy.loss.kl_factor(one, policy.step_tokens) * ranks, one != NEW] for one, _ in batch.draws]
        )
        if outputs == sum(batch.tokens):
            rows = rows.repeat_interleave(tokens, 0)
            if (first_token_weight := value_of(self.config, "first_token_weight")) != 1:
                rows[_begins_a_row(batch) & (rows[:, 1] > 0), 0] *= first_token_weight
        else:
            each = outputs // len(rows)  # A row's outputs share its weight, as its yes-or-no choices or two ends do.
            rows[:, 0] *= tokens / max(each, 1)
            rows = rows.repeat_interleave(each, 0)
        return rows.to(device, non_blocking=device.type == "cuda").T  # Only CUDA finishes a copy before it is read.

    def on_step_end(self) -> None:
        """For a log, the mean KL per token on each side since the last one."""
        context = self.context
        if context.backend.trainer.control.should_log or context.state.global_step >= context.state.max_steps:
            sides = zip(("replay/kl_new", "replay/kl_replay"), context.sum(self._sums).tolist(), strict=True)
            self._means = {name: total / tokens for name, (total, tokens) in sides if tokens}
            self._sums.zero_()

    def on_train_end(self) -> None:
        self._teacher_reader = None  # It holds the teacher's copy on the device.

    def logs(self) -> dict[str, float]:
        return self._means

    def identity(self) -> dict[str, Json]:
        names = filter(self.config._is_set, ("teacher_top_k", "first_token_weight"))
        return {name: getattr(self.config, name) for name in names}

    def summary(self) -> Mapping[str, Json]:
        names = [self._teacher_name, "the buffer's stored outputs" * (self.taught != self.distilled)]
        found: dict[str, Json] = {"teacher": ", and ".join(filter(None, names))} if any(names) else {}
        return found | {name: value for name, value in self.identity().items() if name != "teacher_top_k"}


def _begins_a_row(batch: ForwardPass) -> torch.Tensor:
    """For each labelled token, whether it is its row's first. A pack holds several rows, each from position 0."""
    owners = torch.arange(len(batch.tokens)).repeat_interleave(torch.tensor(batch.tokens))
    positions = batch.inputs.get("position_ids")
    if positions is not None and positions.shape == (labelled := labelled_positions(batch.inputs, True)).shape:
        owners += (positions == 0).flatten().cumsum(0)[labelled.flatten()].cpu()
    return owners.diff(prepend=torch.tensor([-1])) != 0


def over_known_classes(student: Logits, teacher: Logits, count: int, is_new: torch.Tensor) -> tuple[Logits, Logits]:
    """Mask the classes that the teacher does not know: all but the first `count`.

    On new rows they are masked for the student too, which may then favour them at no cost.
    """
    unknown = torch.arange(student.vocab_size, device=is_new.device) >= count
    student_logits = student.hidden.masked_fill(is_new[:, None] & unknown, -torch.inf)
    return Logits(student_logits), Logits(teacher.hidden.masked_fill(unknown, -torch.inf))

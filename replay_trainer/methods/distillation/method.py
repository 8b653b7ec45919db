"""Adds the KL from the teacher to the loss, within the forward pass of the ordinary loss."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import torch

from replay_trainer.data.batching import Batch, ForwardPass, PassRows, labelled_positions
from replay_trainer.data.mixing import NEW, Draw
from replay_trainer.data.model_kinds import is_regression, model_kind
from replay_trainer.data.sources import check_rows_deterministic
from replay_trainer.distributed import is_sharded
from replay_trainer.files import Json
from replay_trainer.inference.logits import Logits, TopTokens
from replay_trainer.inference.outputs import OutputReader
from replay_trainer.inference.tiled_loss import Distill, kl_per_token, tiled_loss
from replay_trainer.methods.base import Method
from replay_trainer.methods.context import Context
from replay_trainer.methods.distillation.stored_outputs import StoredOutputs, buffered_outputs
from replay_trainer.replay.buffer import has_outputs
from replay_trainer.scoped import evaluating, private_rng

# The largest KL at step 0 that rounding explains, in nats per token.
_FULL_PRECISION_NOISE = 1e-4
_HALF_PRECISION_NOISE = 2e-2


class TokenWeights(NamedTuple):
    """For each output of a pass: the factor on its KL, and whether it belongs to a replay row."""

    factors: torch.Tensor
    is_replay: torch.Tensor


class Distillation(Method):
    """The KL weight of each source comes from the mixer: `lwf_weight` for new rows, `replay_kl_weight` for the rest.

    Args:
        top_k: If given, store so many of the teacher's likeliest tokens before training, and keep no teacher.
        first_token_weight: A factor on the KL at the first labelled token of each replay row.
    """

    name = "distillation"
    reads_logits = False
    can_change_on_resume = True

    def __init__(self, top_k: int | None = None, first_token_weight: float = 1.0) -> None:
        self.top_k = top_k
        self.first_token_weight = first_token_weight
        self.needs = ["mixer"]

    def on_init(self, context: Context) -> None:
        self.context = context
        sources = context.mixer.sources
        self._distilled_sources = [index for index in range(len(sources)) if context.mixer.loss.kl_weight(index)]
        if not self._distilled_sources:
            raise ValueError("Distillation has no effect without a KL weight. Set replay_kl_weight or lwf_weight.")
        # Rows may bring stored outputs, as a buffer's do, and then need no teacher.
        self._teacher_sources = [index for index in self._distilled_sources if not has_outputs(sources[index].rows)]
        self._runs_teacher = bool(self._teacher_sources) and not self.top_k
        self.needs = ["mixer", "teacher"] if self._runs_teacher else ["mixer"]
        self._stored_outputs: StoredOutputs | None = None
        self._teacher_name: str | None = None
        self._row_to_check = Draw((self._teacher_sources or self._distilled_sources)[0], 0)
        if self.top_k:
            context.check_rows_are_fixed("teacher_top_k")
        self._check_outputs_are_probabilities()
        if self.top_k:
            if not self._teacher_sources:
                raise ValueError("teacher_top_k has no effect where all the replay rows have stored outputs. Drop it.")
            context.backend.check_rows_stand_alone("teacher_top_k", "Drop it")
            check_rows_deterministic([sources[index] for index in self._teacher_sources], "teacher_top_k")

    def _batch_of(self, draw: Draw) -> ForwardPass:
        """Collate one row, or two if the loss couples a batch's rows."""
        mixer = self.context.mixer
        batcher = mixer.batcher()
        with private_rng(mixer.seed):
            draws = [draw, draw._replace(row=1)] if self.context.backend.couples_rows else [draw]
            return batcher[[PassRows(draws, batcher.streamed(draws), False)]][0]

    def _check_outputs_are_probabilities(self) -> None:
        context = self.context
        generates_text = model_kind(context.model) != "other"
        if not context.backend.has_logits:
            raise ValueError("Distillation needs logits, which embeddings lack. Drop the KL weights and keep_budget.")
        if self.first_token_weight != 1 and not generates_text:
            raise ValueError("first_token_weight is for the answers of a model that generates text. Drop it.")
        for source in self._distilled_sources:
            labels = self._batch_of(Draw(source, 0)).inputs.get("labels")
            if labels is None and generates_text:
                name = context.mixer.sources[source].name
                raise ValueError(f"Distillation is over labelled positions, but {name!r} has no 'labels'.")
            if _are_real_numbers(labels) or is_regression(context.model):
                raise ValueError("Distillation compares probabilities, which regression lacks. Drop the KL weights.")

    def on_start(self, context: Context) -> None:
        # At step 0 the model must equal its teacher, unless it has been trained before or `base_model` is another.
        starts_at_teacher = context.is_new_start and not context.backend.base.differs
        self._should_check_teacher = starts_at_teacher and bool(self._teacher_sources)
        self._teacher_reader: OutputReader | None = None
        if self.top_k:
            self._store_outputs(self.top_k)
            self._teacher_name = f"its top {self.top_k} outputs, stored"
        elif self._teacher_sources:
            self._teacher_name = context.starting_model.name

    def _store_outputs(self, top_k: int) -> None:
        context = self.context
        digest = context.base_model_digest()
        if not context.is_new_start:
            return
        draws = [draw for draw in context.mixer.drawn_rows() if draw.source in self._teacher_sources]
        draws = draws or [self._row_to_check]
        self._row_to_check = draws[0]
        self._stored_outputs = StoredOutputs(context.base_model, context.mixer, draws, top_k, digest)

    def setup(self, context: Context) -> None:
        """Find the model's output layer, and check that the teacher reproduces the model."""
        backend = context.backend
        batch = self._batch_of(self._row_to_check)
        batch = replace(batch, inputs=backend.on_device(batch.inputs))
        self._is_sharded = is_sharded(context.model)
        self._kl_sums = torch.zeros(2, 2, device=context.args.device)  # New and replay rows, by KL and token count.
        with private_rng(0), evaluating(context.model), backend.engine.autocast():
            self._student = OutputReader(context.model, batch.inputs)
            # Read even if there is nothing to check: FSDP2 learns from its first pass which weights train.
            student = self._student.read(batch.inputs)
            if context.state.global_step or not self._should_check_teacher:
                return
            self._should_check_teacher = False  # `auto_find_batch_size` calls this again, after some steps.
            total = kl_per_token(student, self._teacher_outputs(batch)).sum()
        kl = float(total) / max(batch.tokens[0], 1)
        if not kl <= (_HALF_PRECISION_NOISE if backend.engine.is_half_precision else _FULL_PRECISION_NOISE):
            raise RuntimeError(
                f"The teacher does not reproduce the model at step 0: their KL is {kl:.3g} nats per token. Either "
                "the weights were changed as training began, or the model's outputs are random in evaluation mode."
            )

    def _teacher_outputs(self, batch: ForwardPass) -> Logits | TopTokens:
        if self._stored_outputs:
            return self._stored_outputs.outputs(batch)
        with self.context.teacher() as teacher:
            if self._teacher_reader is None:
                self._teacher_reader = OutputReader(teacher, batch.inputs)
            return self._teacher_reader.read(batch.inputs, sum(batch.tokens))

    def _targets(self, batch: ForwardPass, has_kl: bool) -> Logits | TopTokens | None:
        """Return the outputs to distil from, or None if this rank's rows have no KL."""
        if has_kl and batch.draws[0].source in self._teacher_sources:
            return self._teacher_outputs(batch)
        if self._is_sharded and self._runs_teacher:
            self._teacher_outputs(batch)  # Another rank may be running the teacher, and needs this one's shards.
        return buffered_outputs(batch, self.context.mixer.sources, self.context.args.device) if has_kl else None

    def around_loss(self, compute: Callable[[], torch.Tensor], rows: Batch) -> torch.Tensor:
        batch = cast(ForwardPass, rows)
        has_kl = not batch.filler and any(draw.source in self._distilled_sources for draw in batch.draws)
        any_rank_has_kl = not batch.all_ranks_sources.isdisjoint(self._distilled_sources)
        if not (any_rank_has_kl if self._is_sharded else has_kl):  # A sharded model's ranks must run the same layers.
            return compute()
        targets = self._targets(batch, has_kl)
        fused_loss = self.context.backend.fused_loss_for(batch)
        if fused_loss is None:
            return self._add_kl_to_any_loss(compute, batch, targets)
        if targets is None:
            return compute()
        weights = self._token_weights(batch, sum(batch.tokens), self.context.args.device)
        with fused_loss.distilling(Distill(targets, weights.factors)):
            loss = compute()
        if fused_loss.last_losses:
            self._count(fused_loss.last_losses.kl, weights.is_replay)
        return loss

    def _add_kl_to_any_loss(
        self, compute: Callable[[], torch.Tensor], batch: ForwardPass, targets: Logits | TopTokens | None
    ) -> torch.Tensor:
        """Off the fast path: catch the loss's hidden states, and take them through the output layer again."""
        with self._student.watching() as hidden_states:
            loss = compute()
        with self.context.backend.engine.autocast():
            student = self._student.reuse(hidden_states, batch.inputs, sum(batch.tokens))
            has_kl = targets is not None
            if targets is None:  # This rank only keeps in step with the others, on no tokens.
                student = targets = Logits(student.hidden[:0])
            weights = self._token_weights(batch, len(student.hidden), student.hidden.device)
            known_classes = self.context.task.known_classes if self.context.task else None
            if known_classes and has_kl and isinstance(targets, Logits):
                student, targets = mask_unknown_classes(student, targets, known_classes, weights.is_replay == 0)

            def weighted_kl(logits: Logits) -> tuple[torch.Tensor, torch.Tensor]:
                losses = tiled_loss(logits, distill=Distill(targets, weights.factors))
                return losses.total, losses.kl  # ZeRO-3 looks for a layer's outputs in a tuple.

            total, kl = self._student.with_head_weights(student, weighted_kl)
        self._count(kl, weights.is_replay)
        return loss + total.to(loss.device)

    def _token_weights(self, batch: ForwardPass, outputs: int, device: torch.device) -> TokenWeights:
        mixer = self.context.mixer
        tokens = torch.tensor(batch.tokens)
        # Every engine averages the ranks' gradients, and their shares of the loss are meant to add up.
        factors = [mixer.loss.kl_factor(draw.source, mixer.step_tokens) * mixer.ranks.count for draw in batch.draws]
        table = torch.tensor([factors, [draw.source != NEW for draw in batch.draws]])
        if outputs == sum(batch.tokens):
            table = table.repeat_interleave(tokens, 1)
            if self.first_token_weight != 1:
                table[0, _is_first_label(batch) & (table[1] > 0)] *= self.first_token_weight
        else:  # Several outputs for one label, such as an answer's start and end, share the row's weight.
            outputs_per_row = outputs // len(batch.draws)
            table[0] *= tokens / max(outputs_per_row, 1)
            table = table.repeat_interleave(outputs_per_row, 1)
        # One copy for both. Only CUDA finishes a non-blocking copy before it is read.
        return TokenWeights(*table.to(device, non_blocking=device.type == "cuda"))

    def _count(self, kl: torch.Tensor, is_replay: torch.Tensor) -> None:
        device = self._kl_sums.device
        self._kl_sums.index_add_(0, is_replay.long().to(device), torch.stack([kl, torch.ones_like(kl)], 1).to(device))

    def on_step_end(self) -> None:
        """If the trainer is about to log, give it the mean KL per token since the last log."""
        context = self.context
        if not (context.backend.trainer.control.should_log or context.state.global_step >= context.state.max_steps):
            return
        sums = context.sum(self._kl_sums).tolist()
        for name, (kl, tokens) in zip(("replay/kl_new", "replay/kl_replay"), sums, strict=True):
            if tokens:
                context.metrics[name] = kl / tokens
            else:
                context.metrics.pop(name, None)
        self._kl_sums.zero_()

    def on_train_end(self) -> None:
        self._teacher_reader = None  # It holds the teacher's copy on the device.

    def resume_settings(self) -> dict[str, Json]:
        settings: dict[str, Json] = {}
        if self.top_k:
            settings["teacher_top_k"] = self.top_k
        if self.first_token_weight != 1:
            settings["first_token_weight"] = self.first_token_weight
        return settings

    def summary(self) -> Mapping[str, Json]:
        teachers = [self._teacher_name] if self._teacher_name else []
        if self._teacher_sources != self._distilled_sources:
            teachers.append("the buffer's stored outputs")
        summary: dict[str, Json] = {"teacher": ", and ".join(teachers)} if teachers else {}
        if self.first_token_weight != 1:
            summary["first_token_weight"] = self.first_token_weight
        return summary


def _are_real_numbers(labels: object) -> bool:
    """Return whether labels are regression targets. Floats that are all 0 or 1 are those of a multi-label task."""
    if not (isinstance(labels, torch.Tensor) and labels.is_floating_point()):
        return False
    return not ((labels == 0) | (labels == 1)).all()


def _is_first_label(batch: ForwardPass) -> torch.Tensor:
    """Return, for each labelled token, whether it is its row's first. A packed row restarts at each position 0."""
    row_numbers = torch.arange(len(batch.tokens)).repeat_interleave(torch.tensor(batch.tokens))
    positions = batch.inputs.get("position_ids")
    if positions is not None:
        labelled = labelled_positions(batch.inputs, True)
        if positions.shape == labelled.shape:
            row_numbers += (positions == 0).flatten().cumsum(0)[labelled.flatten()].cpu()
    return row_numbers.diff(prepend=torch.tensor([-1])) != 0


def mask_unknown_classes(student: Logits, teacher: Logits, count: int, is_new: torch.Tensor) -> tuple[Logits, Logits]:
    """Mask the classes that the teacher does not know: all but the first `count`.

    On new rows they are masked for the student too, which may then favour them at no cost.
    """
    unknown = torch.arange(student.vocab_size, device=is_new.device) >= count
    student_logits = student.hidden.masked_fill(is_new[:, None] & unknown, -torch.inf)
    return Logits(student_logits), Logits(teacher.hidden.masked_fill(unknown, -torch.inf))

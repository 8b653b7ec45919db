"""Adds the KL to the starting model to each pass's loss."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from replay_trainer.data.batching import Order, Pass
from replay_trainer.data.buffer import has_outputs
from replay_trainer.data.formats import inner_model
from replay_trainer.data.plan import NEW, Draw
from replay_trainer.distributed import is_sharded
from replay_trainer.methods.distillation import TopTokens, over_known_classes, weighted_kl
from replay_trainer.scoped import evaluating, private_rng
from replay_trainer.scoring.logits import Logits
from replay_trainer.scoring.outputs import Batch, OutputReader
from replay_trainer.scoring.weights import start_digest
from replay_trainer.trainers import upstream
from replay_trainer.trainers.buffering import stored_outputs
from replay_trainer.trainers.mixing import Mixer
from replay_trainer.trainers.teachers import LiveTeacher, StoredOutputs, check_rows_repeat

# The most KL at step 0 that rounding explains, in nats per token.
_FULL_PRECISION_NOISE, _HALF_PRECISION_NOISE = 1e-4, 2e-2


class Distiller:
    """All ranks call each method together. `boosts` are steering's factors on each source's KL weight."""

    def __init__(self, mixer: Mixer, top_k: int | None) -> None:
        self.mixer, self.trainer, self.top_k = mixer, mixer.trainer, top_k
        self.distilled = [index for index in range(len(mixer.sources)) if mixer.loss.kl_weight(index)]
        # A buffer's rows may bring their own outputs, and then need no teacher.
        self.taught = [index for index in self.distilled if index == NEW or not has_outputs(mixer.sources[index].rows)]
        self.known_classes: int | None = None  # How many the teacher was trained on, if the classifier has grown.
        self.boosts = [1.0] * len(mixer.sources)
        self.teacher: LiveTeacher | StoredOutputs | None = None
        self.start: str | None = None
        self._sums = torch.zeros(2, 2)
        self.means: dict[str, float] = {}
        self._checked_row = Draw((self.taught or self.distilled)[0], 0)
        self._check_labels()
        if top_k and not self.taught:
            raise ValueError("teacher_top_k has no effect where all the replay rows have stored outputs. Drop it.")
        if top_k:
            check_rows_repeat([mixer.sources[index] for index in self.taught], "teacher_top_k")

    def _sample(self, draw: Draw) -> Pass:
        batcher = self.mixer.batcher()
        with private_rng(self.mixer.seed):
            return batcher[[Order([draw], batcher.streamed([draw]), False)]][0]

    def _check_labels(self) -> None:
        config = getattr(inner_model(self.trainer.model), "config", None)
        for source in self.distilled:
            labels = self._sample(Draw(source, 0)).inputs.get("labels")
            if labels is None:
                name = self.mixer.sources[source].name
                raise ValueError(f"Distillation is over labelled positions, but {name!r} has no 'labels'.")
            is_real = labels.is_floating_point() and not ((labels == 0) | (labels == 1)).all()
            if is_real or getattr(config, "problem_type", "") == "regression" or getattr(config, "num_labels", 0) == 1:
                raise ValueError("Distillation compares probabilities, which regression lacks. Drop the KL weights.")

    def take_teacher(self, model: Any, expected: str | None, stack: ExitStack) -> None:
        """From the starting model, before any checkpoint is loaded into it. `expected` is a checkpoint's `start`."""
        if not self.taught:
            self._is_checked = True
            return
        is_new = self.teacher is None or self.trainer.model_init is not None
        start = start_digest(model) if is_new else self.start
        if expected not in (None, start):
            raise ValueError(
                "The teacher is the model that training started from, but this one's weights differ. Pass the "
                "starting model, not the checkpoint, and set the seed before making any new layer of it."
            )
        self.start, self._is_checked = start, not is_new
        if is_new and self.top_k:
            draws = [draw for draw in self.mixer.drawn_rows() if draw.source in self.taught]
            self._checked_row = draws[0] if draws else self._checked_row
            self.teacher = StoredOutputs(model, self.mixer, draws or [self._checked_row], self.top_k, str(start))
        elif is_new:
            self.teacher = LiveTeacher(model, self.trainer)
        if isinstance(self.teacher, LiveTeacher):
            stack.enter_context(self.teacher.ready())

    def begin(self, is_resumed: bool) -> None:
        """Once the engine holds the model, check that the teacher reproduces it."""
        model, batch = self.trainer.model, self._sample(self._checked_row)
        inputs = upstream.on_device(self.trainer, batch.inputs)
        self._is_sharded = is_sharded(model)
        self._sums = torch.zeros(2, 2, device=self.trainer.args.device)
        with private_rng(0), evaluating(model), self.trainer.accelerator.autocast():
            self.student = OutputReader(model, inputs)
            ours = self.student.read(inputs)  # FSDP2 learns from its first pass which weights train.
            if is_resumed or self._is_checked:
                return
            self._is_checked = True  # `auto_find_batch_size` begins again, with weights that may have moved.
            teacher = self._teach(batch, inputs)
            gap = float(weighted_kl(ours, teacher, ours.hidden.new_ones(len(ours.hidden)))[0]) / max(batch.tokens[0], 1)
        if not gap <= (_HALF_PRECISION_NOISE if self.mixer.is_half_precision else _FULL_PRECISION_NOISE):
            raise RuntimeError(
                f"The teacher does not reproduce the model at step 0: their KL is {gap:.3g} nats per token. Either "
                "the weights were changed as training began, or the model's outputs are random in evaluation mode."
            )

    @property
    def teacher_name(self) -> str:
        names = [self.teacher.name] if self.teacher else []
        return ", and ".join(names + ["the buffer's stored outputs"] * (self.taught != self.distilled))

    def _teach(self, batch: Pass, inputs: Batch) -> Logits | TopTokens:
        assert self.teacher is not None
        return self.teacher.outputs(batch, inputs)

    def with_kl(self, batch: Pass, inputs: Batch, own_loss: Callable[[], torch.Tensor]) -> torch.Tensor:
        """`own_loss` runs the model on `inputs`, and the KL shares that forward pass."""
        inputs = dict(inputs)  # A loss may take the labels out of its inputs.
        is_needed = not batch.filler and any(draw.source in self.distilled for draw in batch.draws)
        is_taught = is_needed and batch.draws[0].source in self.taught
        # The ranks of a sharded model must all run the same layers.
        if not (batch.anyones_sources.intersection(self.distilled) if self._is_sharded else is_needed):
            return own_loss()
        with self.trainer.accelerator.autocast():
            keeps_step = self._is_sharded and isinstance(self.teacher, LiveTeacher)
            teacher = self._teach(batch, inputs) if is_taught or keeps_step else None
        if is_needed and not is_taught:
            teacher = stored_outputs(batch, self.mixer.sources, self.trainer.args.device)
        with self.student.watching() as seen:
            loss = own_loss()
        with self.trainer.accelerator.autocast():
            student = self.student.reuse(seen, inputs)
            if teacher is None or not is_needed:
                student = teacher = Logits(student.hidden[:0])
            factors, sides = self._factors(batch, len(student.hidden)).to(student.hidden.device, non_blocking=True).T
            if self.known_classes and is_taught and isinstance(teacher, Logits):
                student, teacher = over_known_classes(student, teacher, self.known_classes, sides == 0)
            total, divergences = self.student.through_head(student, lambda ours: weighted_kl(ours, teacher, factors))
        counts = torch.stack([divergences, torch.ones_like(divergences)], 1)
        self._sums.index_add_(0, sides.long().to(self._sums.device), counts.to(self._sums.device))
        return loss + total.to(loss.device)

    def _factors(self, batch: Pass, outputs: int) -> torch.Tensor:
        """For each output, the factor on its KL and whether it is a replay row's."""
        mixer = self.mixer
        choices = outputs // max(sum(batch.tokens), 1)  # A multi-label row's choices of yes or no share its weight.
        scale = mixer.ranks.count / max(choices, 1)  # Every engine averages the ranks' gradients.
        rows = [
            [mixer.loss.kl_factor(source, mixer.step_tokens) * self.boosts[source] * scale, source != NEW]
            for source, _ in batch.draws
        ]
        return torch.tensor(rows).repeat_interleave(torch.tensor(batch.tokens) * choices, 0)

    def gather_means(self) -> None:
        """The mean KL per token on each side since the last call."""
        sums = self.mixer.ranks.sum(self._sums).tolist()
        sides = zip(("kl_new", "kl_replay"), sums, strict=True)
        self.means = {name: total / tokens for name, (total, tokens) in sides if tokens}
        self._sums.zero_()

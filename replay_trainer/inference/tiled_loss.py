"""Cross-entropy and KL divergence, with their gradient, computed one tile of logits at a time.

Training, scoring and repair all call `tiled_loss`. A tile is a block of tokens by a slice of the vocabulary, so memory
does not grow with tokens × vocabulary. The gradient is taken while a block's tiles are at hand, and the backward pass
only scales it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from replay_trainer.inference.logits import Logits, TopTokens

# Tiles this small stay in a CPU's cache. Elsewhere a tile spans the vocabulary, since large operations fill a GPU.
_CPU_TILE_WIDTH = 1024
_CPU_TILE_HEIGHT, _CPU_TILE_HEIGHT_WITH_GRADIENT = 512, 256
_LOWEST_MAXIMUM = -1e30  # Stands in for the maximum of a tile whose logits are all -inf.

Gradients = list[torch.Tensor | None]  # Of the student's hidden states, weight and bias.


class Distill(NamedTuple):
    """A teacher's outputs, and the weight of each token's KL(teacher ‖ student) in the loss."""

    teacher: Logits | TopTokens
    weights: torch.Tensor


@dataclass
class TokenLosses:
    """`total` is the weighted sum, and has a gradient. The others have one value for each token, and no gradient.

    A value that was not asked for is 0. `is_top` says whether the label is the student's likeliest token.
    """

    total: torch.Tensor
    cross_entropy: torch.Tensor
    is_top: torch.Tensor
    kl: torch.Tensor
    entropy: torch.Tensor


def tiled_loss(
    student: Logits,
    labels: torch.Tensor | None = None,
    label_weight: float = 1.0,
    distill: Distill | None = None,
    with_entropy: bool = False,
) -> TokenLosses:
    """Return `label_weight` times the summed cross-entropy on `labels`, plus the weighted KL from a teacher."""
    device, count = student.hidden.device, len(student.hidden)
    inputs = student.hidden, student.weight, student.bias
    gradients: Gradients = [_gradient_buffer(tensor) for tensor in inputs]
    needs_gradient = any(gradient is not None for gradient in gradients)
    if labels is None:
        label_weight = 0.0
    else:
        labels = labels.to(device)
        _check_labels(labels, student.vocab_size)
    teacher = distill.teacher if distill else None
    kl_weights = distill.weights.to(device) if distill else torch.zeros(count, device=device)
    # Small weights would underflow in half precision, where the loss scale comes only with the backward pass.
    largest_weight = torch.cat([kl_weights, kl_weights.new_full((1,), max(label_weight, 1e-30))]).max()

    total, cross_entropy, kl, entropy = (
        torch.zeros(shape, dtype=torch.float32, device=device) for shape in ((), count, count, count)
    )
    losses = TokenLosses(total, cross_entropy, torch.zeros_like(kl, dtype=torch.bool), kl, entropy)
    with torch.no_grad():
        tiles = _Tiles(student, teacher, needs_gradient, with_entropy)
        for start in range(0, count, tiles.height):
            tokens = slice(start, start + tiles.height)
            block_labels = None if labels is None else labels[tokens, None]
            tiles.forward(tokens, block_labels, losses)
            if needs_gradient:
                weights = label_weight / largest_weight, kl_weights[tokens, None] / largest_weight
                tiles.backward(tokens, block_labels, *weights, gradients)
        losses.total = label_weight * losses.cross_entropy.sum() + (kl_weights * losses.kl).sum()
    if needs_gradient:
        losses.total = _WithGradients.apply(*inputs, losses.total, gradients, largest_weight)
    return losses


def kl_per_token(student: Logits, teacher: Logits | TopTokens) -> torch.Tensor:
    """Return KL(teacher ‖ student) for each token, without a gradient."""
    with torch.no_grad():
        return tiled_loss(student, distill=Distill(teacher, torch.ones(len(student.hidden)))).kl


def _gradient_buffer(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or not (tensor.requires_grad and torch.is_grad_enabled()):
        return None
    return torch.zeros_like(tensor, dtype=torch.float32)


def _check_labels(labels: torch.Tensor, vocab_size: int) -> None:
    """Fail on a label outside the vocabulary, as whole logits would, without waiting for the device."""
    labels.new_empty(vocab_size).gather(0, labels)


class _WithGradients(torch.autograd.Function):
    """Ties a loss to gradients that are already computed, up to the factor `scale`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        loss: torch.Tensor,
        gradients: Gradients,
        scale: torch.Tensor,
    ) -> torch.Tensor:
        ctx.gradients, ctx.scale = gradients, scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if gradient is None else gradient.mul_(outer * ctx.scale) for gradient in gradients]
        return *scaled, None, None, None


class _Softmax:
    """The softmax of a block of tokens, gathered one slice of the vocabulary at a time.

    With `buffers`, one for each slice, exp(logits - the tile's maximum) is kept there for the gradient.
    """

    def __init__(self, buffers: Sequence[torch.Tensor]) -> None:
        self._buffers = buffers
        self.exps: list[torch.Tensor] = []
        self.maxima: list[torch.Tensor] = []
        self._sums: list[torch.Tensor] = []

    def subtract_maximum(self, logits: torch.Tensor) -> torch.Tensor:
        self.maxima.append(logits.amax(1, keepdim=True).clamp_(min=_LOWEST_MAXIMUM))
        return logits.sub_(self.maxima[-1])

    def exp(self, shifted: torch.Tensor, in_place: bool = False) -> torch.Tensor:
        if self._buffers:
            exps = torch.exp(shifted, out=self._buffers[len(self.exps)][: len(shifted)])
            self.exps.append(exps)
        else:
            exps = shifted.exp_() if in_place else shifted.exp()
        self._sums.append(exps.sum(1, keepdim=True))
        return exps

    def normalize(self) -> None:
        """Find, for each token and tile: its maximum's log-probability, `offsets`, and its whole probability."""
        maxima, sums = torch.cat(self.maxima, 1), torch.cat(self._sums, 1)
        maxima -= maxima.amax(1, keepdim=True)
        self.has_maximum = maxima == 0
        self.offsets = maxima - (maxima.exp() * sums).sum(1, keepdim=True).log()
        self.scales = self.offsets.exp()  # Turns a tile's exps into probabilities.
        self.masses = self.scales * sums


class _Tiles:
    """The forward and backward pass over one block of tokens at a time."""

    def __init__(
        self, student: Logits, teacher: Logits | TopTokens | None, needs_gradient: bool, with_entropy: bool
    ) -> None:
        self.student, self.teacher, self.with_entropy = student, teacher, with_entropy
        # Top tokens, and logits that are computed already, come a whole vocabulary at a time.
        sides = [student] if teacher is None else [student, teacher]
        can_slice = all(isinstance(side, Logits) and side.weight is not None for side in sides)
        if can_slice and student.hidden.device.type == "cpu":
            self.height = _CPU_TILE_HEIGHT_WITH_GRADIENT if needs_gradient else _CPU_TILE_HEIGHT
            self.width = _CPU_TILE_WIDTH
        else:
            self.height, self.width = student.tile_height, student.vocab_size
            if needs_gradient and student.weight is not None and student.weight.requires_grad:
                # Each tile adds to the whole layer's gradient, so it pays to make a tile half as large as that.
                self.height = max(self.height, student.weight.shape[1] // 2)
        starts = range(0, student.vocab_size, self.width)
        self.slices = [slice(start, min(start + self.width, student.vocab_size)) for start in starts]
        self._student_buffers = self._buffers() if needs_gradient else []
        self._teacher_buffers = self._buffers() if needs_gradient and teacher is not None else []

    def _buffers(self) -> list[torch.Tensor]:
        hidden = self.student.hidden
        height = min(self.height, len(hidden))
        return [hidden.new_empty(height, part.stop - part.start, dtype=torch.float32) for part in self.slices]

    def _teacher_tile(self, tokens: slice, vocabulary: slice, student_logits: torch.Tensor) -> torch.Tensor:
        assert self.teacher is not None
        if isinstance(self.teacher, TopTokens):
            return self.teacher.completed(tokens, student_logits)
        return self.teacher.tile(tokens, vocabulary).to(student_logits.device)

    def forward(self, tokens: slice, labels: torch.Tensor | None, losses: TokenLosses) -> None:
        """Write these tokens' values into `losses`. Each sum over the vocabulary is taken by tile, and then joined."""
        student = self._student_softmax = _Softmax(self._student_buffers)
        teacher = self._teacher_softmax = _Softmax(self._teacher_buffers)
        label_logits, kl_sums, entropy_sums = [], [], []
        for vocabulary in self.slices:
            logits = student.subtract_maximum(self.student.tile(tokens, vocabulary))
            if labels is not None:
                label_logits.append(logits.gather(1, (labels - vocabulary.start).clamp_(0, logits.shape[1] - 1)))
            if self.teacher is not None:
                teacher_logits = teacher.subtract_maximum(self._teacher_tile(tokens, vocabulary, logits))
                teacher_exps = teacher.exp(teacher_logits)
                # A token that the teacher rules out gives 0 · inf. A NaN in the logits still shows in the offsets.
                kl_sums.append(teacher_logits.sub_(logits).mul_(teacher_exps).nansum(1, keepdim=True))
            exps = student.exp(logits, in_place=not self.with_entropy)
            if self.with_entropy:
                entropy_sums.append(logits.mul_(exps).sum(1, keepdim=True))

        student.normalize()
        if labels is not None:
            label_tile = labels // self.width
            label_logit = torch.cat(label_logits, 1).gather(1, label_tile)
            losses.cross_entropy[tokens] = -(label_logit + student.offsets.gather(1, label_tile))[:, 0]
            losses.is_top[tokens] = ((label_logit == 0) & student.has_maximum.gather(1, label_tile))[:, 0]
        if self.with_entropy:
            by_tile = torch.cat(entropy_sums, 1) * student.scales + student.masses * student.offsets
            losses.entropy[tokens] = -by_tile.sum(1)
        if self.teacher is not None:
            teacher.normalize()
            by_tile = torch.cat(kl_sums, 1) * teacher.scales + teacher.masses * (teacher.offsets - student.offsets)
            losses.kl[tokens] = by_tile.sum(1)

    def backward(
        self,
        tokens: slice,
        labels: torch.Tensor | None,
        label_weight: torch.Tensor,
        kl_weights: torch.Tensor,
        gradients: Gradients,
    ) -> None:
        """Add to `gradients`.

        On the logits, the gradient is label_weight · (student - one_hot) + kl_weight · (student - teacher).
        """
        student, teacher, cap = self._student_softmax, self._teacher_softmax, self.student.cap
        label_weight, kl_weights = label_weight * self.student.scale, kl_weights * self.student.scale
        for index, vocabulary in enumerate(self.slices):
            exps = student.exps[index]
            if cap is not None:
                capped = (exps.log() + student.maxima[index]) / cap
                through_cap = (1 - capped.square()).clamp_(min=0)
            on_logits = exps.mul_(student.scales[:, index, None] * (label_weight + kl_weights))
            if self.teacher is not None:
                on_logits.addcmul_(teacher.exps[index], teacher.scales[:, index, None] * kl_weights, value=-1)
            if labels is not None:
                columns = labels - vocabulary.start
                is_in_tile = (columns >= 0) & (columns < on_logits.shape[1])
                on_logits.scatter_add_(1, columns * is_in_tile, is_in_tile * -label_weight)
            if cap is not None:
                on_logits.mul_(through_cap)
            self.student.add_gradients(gradients, on_logits, tokens, vocabulary)

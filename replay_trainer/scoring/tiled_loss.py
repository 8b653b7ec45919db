"""A cross-entropy and a KL, with their gradient, from one pass through the output layer. No whole logits are held."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from replay_trainer.scoring.kl import weighted_kl
from replay_trainer.scoring.logits import ACCELERATOR_TILE, Logits, TopTokens, check_labels

_CPU_TILE = 256, 1024  # Tokens by vocabulary entries, to stay within the cache.
_RULED_OUT = -1e30  # The peak of a tile whose logits are all -∞.


class Teaching(NamedTuple):
    """`factors` has one for each token's KL."""

    teacher: Logits | TopTokens
    factors: torch.Tensor


@dataclass
class TokenFigures:
    """For each token, without a gradient. The last two are for TRL's logs, and are found only if `for_logs`."""

    for_logs: bool = False
    divergences: list[torch.Tensor] = field(default_factory=list)
    entropies: list[torch.Tensor] = field(default_factory=list)
    are_right: list[torch.Tensor] = field(default_factory=list)


def tiled_loss(
    student: Logits, ids: torch.Tensor, label_factor: float, teaching: Teaching | None, figures: TokenFigures
) -> torch.Tensor:
    """The sum of the tokens' cross-entropy times `label_factor`, and of their KL from a teacher times its factors."""
    if teaching and (student.weight is None or getattr(teaching.teacher, "weight", None) is None):
        total, divergences = weighted_kl(student, *teaching)
        figures.divergences.append(divergences)
        return total + tiled_loss(student, ids, label_factor, None, figures)
    if student.weight is None:
        return label_factor * torch.nn.functional.cross_entropy(student[:], ids, reduction="sum")
    check_labels(ids, student.weight)
    weights = student.hidden, student.weight, student.bias
    return _TiledLoss.apply(*weights, student, ids, label_factor, teaching, figures, torch.is_grad_enabled())


class _Softmax:
    """Of some tokens, a part of the vocabulary at a time. A tile holds exp(logit - its row's peak)."""

    def __init__(self, logits: Logits, height: int, width: int, device: torch.device) -> None:
        assert logits.weight is not None
        self.parts = [slice(start, start + width) for start in range(0, len(logits.weight), width)]
        self._layers = [
            replace(logits, weight=logits.weight[part], bias=None if logits.bias is None else logits.bias[part])
            for part in self.parts
        ]
        sizes = (len(own) for own in logits.weight.split(width))
        self._room = [torch.empty(height, size, dtype=torch.float32, device=device) for size in sizes]

    def begin(self, tokens: slice) -> None:
        self._tokens = tokens
        self.tiles: list[torch.Tensor] = []
        self.peaks: list[torch.Tensor] = []
        self._sums: list[torch.Tensor] = []

    def next_tile(self) -> torch.Tensor:
        """Returns its logits, less their peak."""
        room = self._room[len(self.tiles)]
        logits = self._layers[len(self.tiles)][self._tokens].to(room.device)
        self.peaks.append(logits.amax(1, keepdim=True).clamp_(min=_RULED_OUT))
        self.tiles.append(torch.exp(logits.sub_(self.peaks[-1]), out=room[: len(logits)]))
        self._sums.append(self.tiles[-1].sum(1, keepdim=True))
        return logits

    def end(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For each token and tile, the log-probability of its peak, and its whole probability."""
        peaks, sums = torch.cat(self.peaks, 1), torch.cat(self._sums, 1)
        peaks -= peaks.amax(1, keepdim=True)
        peaks -= (peaks.exp() * sums).sum(1, keepdim=True).log()
        return peaks, peaks.exp() * sums


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        student: Logits,
        ids: torch.Tensor,
        label_factor: float,
        teaching: Teaching | None,
        figures: TokenFigures,
        has_gradient: bool,
    ) -> torch.Tensor:
        wanted = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ctx.gradients = [
            torch.zeros_like(value, dtype=torch.float32) if has_gradient and needed and value is not None else None
            for value, needed in wanted
        ]
        is_on_cpu = hidden.device.type == "cpu"
        height, width = _CPU_TILE if is_on_cpu else (max(ACCELERATOR_TILE // len(weight), 1), len(weight))
        shape = (height := max(min(height, len(ids)), 1)), width, hidden.device
        ours, theirs, on_kl = _Softmax(student, *shape), None, hidden.new_zeros(len(ids), 1, dtype=torch.float32)
        if teaching and isinstance(teaching.teacher, Logits):
            theirs, on_kl = _Softmax(teaching.teacher, *shape), teaching.factors[:, None].to(hidden.device)
        # Small factors would vanish in half precision, where the loss scale comes only with the backward pass.
        ctx.largest = torch.cat([on_kl.flatten(), on_kl.new_full((1,), max(label_factor, 1e-30))]).max()
        total = on_kl.new_zeros(())
        for tokens in (slice(start, start + height) for start in range(0, len(ids), height)):
            losses, divergences, shares = _read(ours, theirs, tokens, ids[tokens, None], figures)
            total += label_factor * losses.sum() + (on_kl[tokens, 0] * divergences).sum()
            if has_gradient:
                factors = label_factor * student.scale / ctx.largest, on_kl[tokens] * student.scale / ctx.largest
                for index, part in enumerate(ours.parts):
                    slope = _slope(index, ours, theirs, shares, ids[tokens, None], factors, student.cap)
                    student.add_gradients(ctx.gradients, slope, tokens, part)
        return total

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if found is None else found.mul_(outer * ctx.largest) for found in gradients), *[None] * 6


def _read(
    ours: _Softmax, theirs: _Softmax | None, tokens: slice, ids: torch.Tensor, figures: TokenFigures
) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """The tokens' cross-entropy and KL, and for each side the factors that turn its tiles into probabilities."""
    for side in filter(None, (ours, theirs)):
        side.begin(tokens)
    labelled, gaps, means = [], [], []
    for part in ours.parts:
        logits = ours.next_tile()
        labelled.append(logits.gather(1, (ids - part.start).clamp_(0, logits.shape[1] - 1)))
        if theirs:
            gaps.append(theirs.next_tile().sub_(logits).mul_(theirs.tiles[-1]).nansum(1, keepdim=True))  # 0 · ∞
        if figures.for_logs:
            means.append(logits.mul_(ours.tiles[-1]).sum(1, keepdim=True))
    peaks, masses = ours.end()
    log_probs = (torch.cat(labelled, 1) + peaks).gather(1, ids // ours.parts[0].stop)[:, 0]
    shares, divergences = [peaks.exp()], torch.zeros_like(log_probs)
    if figures.for_logs:
        figures.entropies.append(-(torch.cat(means, 1) * shares[0] + masses * peaks).sum(1))
        figures.are_right.append(log_probs == peaks.amax(1))
    if theirs:
        own_peaks, own_masses = theirs.end()
        shares.append(own_peaks.exp())
        divergences = (torch.cat(gaps, 1) * shares[1] + own_masses * (own_peaks - peaks)).sum(1)
        figures.divergences.append(divergences)
    return -log_probs, divergences, shares


def _slope(
    index: int,
    ours: _Softmax,
    theirs: _Softmax | None,
    shares: list[torch.Tensor],
    ids: torch.Tensor,
    factors: tuple[torch.Tensor, torch.Tensor],
    cap: float | None,
) -> torch.Tensor:
    """The gradient on one tile's logits, in that tile's place."""
    (on_label, on_kl), tile = factors, ours.tiles[index]
    bend = None if cap is None else (1 - ((tile.log() + ours.peaks[index]) / cap).square()).clamp_(min=0)
    slope, columns = tile.mul_(shares[0][:, index, None] * (on_label + on_kl)), ids - ours.parts[index].start
    if theirs:
        slope.addcmul_(theirs.tiles[index], shares[1][:, index, None] * on_kl, value=-1)
    is_here = (columns >= 0) & (columns < slope.shape[1])
    slope.scatter_add_(1, columns * is_here, is_here * -on_label)
    return slope if bend is None else slope.mul_(bend)

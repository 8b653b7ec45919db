"""KL(teacher ‖ student) for each token, a few tokens' logits at a time."""

from typing import Any, NamedTuple

import torch

from replay_trainer.scoring.logits import Logits, TopTokens


def over_known_classes(student: Logits, teacher: Logits, count: int, is_new: torch.Tensor) -> tuple[Logits, Logits]:
    """The teacher knows only the first `count` classes. On new rows the student may favour the others at no cost."""
    unknown = torch.arange(student.hidden.shape[1], device=is_new.device) >= count
    ours = student.hidden.masked_fill(is_new[:, None] & unknown, -torch.inf)
    return Logits(ours), Logits(teacher.hidden.masked_fill(unknown, -torch.inf))


class Labels(NamedTuple):
    """Each token's id, and one factor on all their cross-entropies."""

    ids: torch.Tensor
    factor: float


def weighted_kl(
    student: Logits, teacher: Logits | TopTokens | None, factors: torch.Tensor, labels: Labels | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of each token's KL times its factor; and, without a gradient, each token's KL.

    With `labels` the sum has their cross-entropy too, from the same logits. Without a teacher, `factors` must be 0.
    """
    return _WeightedKL.apply(student.hidden, student.weight, student.bias, student, teacher, factors, labels)


class _WeightedKL(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        student: Logits,
        teacher: Logits | TopTokens | None,
        factors: torch.Tensor,
        labels: Labels | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        gradients = [
            torch.zeros_like(value, dtype=torch.float32) if needed and value is not None else None
            for value, needed in inputs
        ]
        to_hidden, to_weight, to_bias = gradients
        divergences = torch.zeros(len(hidden), device=hidden.device)
        # Small factors would vanish in half precision, where the loss scale comes only with the backward pass.
        largest = factors.max().clamp(min=1e-30) if len(factors) else factors.new_ones(())
        largest = largest.clamp(min=labels.factor) if labels else largest
        losses = torch.zeros_like(divergences)
        for tokens in student.tiles():
            logits = student[tokens]
            ours, own = logits.log_softmax(1), factors[tokens, None] / largest * student.scale
            if labels:
                ids, share = labels.ids[tokens, None], labels.factor / largest * student.scale
                losses[tokens] = -labels.factor * ours.gather(1, ids)[:, 0]
            if teacher is not None:
                theirs = (
                    teacher.completed(tokens, ours)
                    if isinstance(teacher, TopTokens)
                    else teacher[tokens].log_softmax(1)
                )
                chances = theirs.exp()
                divergences[tokens] = theirs.sub_(ours).mul_(chances).nansum(1)  # 0 · ∞ where a token is ruled out.
            if labels:
                slope = ours.exp_().mul_(own + share).scatter_add_(1, ids, -share.expand(ids.shape))
                slope = slope if teacher is None else slope.addcmul_(chances, own, value=-1)
            else:
                slope = ours.exp_().sub_(chances).mul_(own)
            if student.cap is not None:
                slope.mul_(1 - (logits / student.cap).square())
            if to_hidden is not None:
                to_hidden[tokens] = slope if weight is None else slope.to(weight.dtype) @ weight
            if (
                to_weight is not None
                and weight is not None
                and weight.dtype == torch.float32
                and not _is_autocast(hidden)
            ):
                to_weight.addmm_(slope.T, hidden[tokens])
            elif to_weight is not None:
                to_weight += slope.T.to(hidden.dtype) @ hidden[tokens]
            if to_bias is not None:
                to_bias += slope.sum(0)
        ctx.gradients, ctx.largest = gradients, largest
        ctx.mark_non_differentiable(divergences)
        return (divergences * factors + losses).sum(), divergences

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if found is None else found.mul_(outer * ctx.largest) for found in gradients), *[None] * 4


def _is_autocast(tensor: torch.Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type)

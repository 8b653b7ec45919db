"""KL(teacher ‖ student) for each token, a few tokens' logits at a time."""

from typing import Any

import torch

from replay_trainer.scoring.logits import Logits, TopTokens


def over_known_classes(student: Logits, teacher: Logits, count: int, is_new: torch.Tensor) -> tuple[Logits, Logits]:
    """The teacher knows only the first `count` classes. On new rows the student may favour the others at no cost."""
    unknown = torch.arange(student.hidden.shape[1], device=is_new.device) >= count
    ours = student.hidden.masked_fill(is_new[:, None] & unknown, -torch.inf)
    return Logits(ours), Logits(teacher.hidden.masked_fill(unknown, -torch.inf))


def weighted_kl(
    student: Logits, teacher: Logits | TopTokens, factors: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of each token's KL times its factor; and, without a gradient, each token's KL."""
    return _WeightedKL.apply(student.hidden, student.weight, student.bias, student, teacher, factors)


class _WeightedKL(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        student: Logits,
        teacher: Logits | TopTokens,
        factors: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        gradients = [
            torch.zeros_like(value, dtype=torch.float32) if needed and value is not None else None
            for value, needed in inputs
        ]
        divergences = torch.zeros(len(hidden), device=hidden.device)
        # Small factors would vanish in half precision, where the loss scale comes only with the backward pass.
        largest = factors.max().clamp(min=1e-30) if len(factors) else factors.new_ones(())
        for tokens in student.tiles():
            logits = student[tokens]
            ours = logits.log_softmax(1)
            theirs = (
                teacher.completed(tokens, ours) if isinstance(teacher, TopTokens) else teacher[tokens].log_softmax(1)
            )
            chances = theirs.exp()
            divergences[tokens] = theirs.sub_(ours).mul_(chances).nansum(1)  # 0 · ∞ where a token is ruled out.
            slope = ours.exp_().sub_(chances).mul_(factors[tokens, None] / largest * student.scale)
            if student.cap is not None:
                slope.mul_(1 - (logits / student.cap).square())
            student.add_gradients(gradients, slope, tokens)
        ctx.gradients, ctx.largest = gradients, largest
        ctx.mark_non_differentiable(divergences)
        return (divergences * factors).sum(), divergences

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if found is None else found.mul_(outer * ctx.largest) for found in gradients), None, None, None

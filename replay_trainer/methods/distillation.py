"""KL(teacher ‖ student) for each token, a few tokens' logits at a time."""

from typing import Any, NamedTuple

import torch

from replay_trainer.scoring.logits import Logits


class TopTokens(NamedTuple):
    """A teacher cut to its likeliest tokens. All the others count as one outcome, whose log-probability is `rest`."""

    ids: torch.Tensor
    log_probs: torch.Tensor
    rest: torch.Tensor

    @classmethod
    def of(cls, teacher: Logits, count: int) -> "TopTokens":
        parts = []
        for tokens in list(teacher.tiles()) or [slice(0)]:
            log_probs = teacher[tokens].log_softmax(1)
            top, ids = log_probs.topk(min(count, log_probs.shape[1]))
            parts.append((ids, top, log_probs.scatter_(1, ids, -torch.inf).logsumexp(1)))
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def arrays(self) -> Any:
        """For storing."""
        return tuple(value.cpu().numpy() for value in self._replace(ids=self.ids.int()))

    def completed(self, tokens: slice, student: torch.Tensor) -> torch.Tensor:
        """All log-probabilities, sharing out the rest as the student does. That adds nothing to the KL."""
        ids = self.ids[tokens].long()
        others = student.scatter(1, ids, -torch.inf)
        shift = (self.rest[tokens] - others.logsumexp(1)).nan_to_num(0, 0, -torch.inf)
        return others.add_(shift[:, None]).scatter_(1, ids, self.log_probs[tokens])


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
        ctx: Any, hidden: Any, weight: Any, bias: Any, student: Logits, teacher: Any, factors: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        gradients = [torch.zeros_like(value, dtype=torch.float32) if needed else None for value, needed in inputs]
        to_hidden, to_weight, to_bias = gradients
        divergences = torch.zeros(len(hidden), device=hidden.device)
        # Small factors would vanish in half precision, where the loss scale comes only with the backward pass.
        largest = factors.max().clamp(min=1e-30) if len(factors) else factors.new_ones(())
        for tokens in student.tiles():
            logits = student[tokens]
            ours = logits.log_softmax(1)
            is_cut = isinstance(teacher, TopTokens)
            theirs = teacher.completed(tokens, ours) if is_cut else teacher[tokens].log_softmax(1)
            chances = theirs.exp()
            divergences[tokens] = theirs.sub_(ours).mul_(chances).nansum(1)  # 0 · ∞ where a token is ruled out.
            slope = ours.exp_().sub_(chances).mul_(factors[tokens, None] / largest * student.scale)
            if student.cap is not None:
                slope.mul_(1 - (logits / student.cap).square())
            if to_hidden is not None:
                to_hidden[tokens] = slope if weight is None else slope.to(weight.dtype) @ weight
            if to_weight is not None and weight.dtype == torch.float32 and not _is_autocast(hidden):
                to_weight.addmm_(slope.T, hidden[tokens])
            elif to_weight is not None:
                to_weight += slope.T.to(hidden.dtype) @ hidden[tokens]
            if to_bias is not None:
                to_bias += slope.sum(0)
        ctx.gradients, ctx.largest = gradients, largest
        ctx.mark_non_differentiable(divergences)
        return (divergences * factors).sum(), divergences

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor, _: Any) -> tuple[Any, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if found is None else found.mul_(outer * ctx.largest) for found in gradients), None, None, None


def _is_autocast(tensor: torch.Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type)

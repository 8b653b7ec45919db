"""One row's share of the Fisher or MAS importance."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from replay_trainer.data.batching import labelled_positions
from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.sources import Inputs
from replay_trainer.distributed import local, named_weights
from replay_trainer.distributed.copies import readers, set_whole
from replay_trainer.inference.output_layer import all_logits
from replay_trainer.inference.outputs import OutputReader
from replay_trainer.models.lora import untrained_lora_pairs

_NO_LABELS = "ewc_labels='data' needs rows that have labels, one for each output. Add them, or drop that setting."


@dataclass
class Sensitivity:
    """`kind` is "fisher" or "mas". Labels are drawn from torch's global generator on the CPU, unless `uses_labels`."""

    model: torch.nn.Module
    kind: str
    uses_labels: bool
    _reader: OutputReader | None = None

    def output_gradient(self, row: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        """For a batch of one row: the logits at its labelled tokens, and the gradient to take back from them."""
        with torch.enable_grad():
            logits, labels = self._outputs(row)
        return logits, 2 * logits.detach() if self.kind == "mas" else self._log_likelihood_gradient(
            logits.detach(), labels
        )

    def _outputs(self, row: Inputs) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The logits and the labels, one line for each labelled token. Without labels every output counts."""
        labels = row.get("shift_labels", row.get("labels"))
        labels = labels if isinstance(labels, torch.Tensor) else None
        if labels is None and self.uses_labels:
            raise ValueError(_NO_LABELS)
        if labels is None or labels.is_floating_point() or labels.ndim == 1:
            logits = all_logits(self.model(**row))
            if logits is None:
                raise ValueError("Fisher and MAS need a model that returns 'logits'. Use 'si' or 'uniform'.")
            logits = logits.float().reshape(-1, logits.shape[-1] if logits.ndim > 1 else 1)
            if labels is not None and not labels.is_floating_point():
                labelled = labelled_positions(row, causal=False)
                logits, labels = logits[labelled], labels[labelled]
            return logits, labels
        self._reader = self._reader or OutputReader(self.model, row)
        found, shifts = self._reader.reuse([], row), self._reader.kind == "causal" and "shift_labels" not in row
        # Its own cap works in place, which autograd cannot follow.
        logits = self._reader.through_head(found, lambda whole: replace(whole, cap=None).tile(slice(None)))
        logits = logits if found.cap is None else found.cap * (logits / found.cap).tanh()
        if not self._reader.is_at_labels:
            if self.uses_labels:
                raise ValueError(_NO_LABELS)
            return logits, None
        return logits, (labels.roll(-1, 1) if shifts else labels)[
            labelled_positions(row, self._reader.kind == "causal")
        ]

    def _log_likelihood_gradient(self, logits: torch.Tensor, labels: torch.Tensor | None) -> torch.Tensor:
        """The gradient of the log-likelihood with respect to the logits: the outcome less its expectation."""
        config = getattr(inner_model(self.model), "config", None)
        problem, given = getattr(config, "problem_type", None), labels if self.uses_labels else None
        if problem == "regression" or getattr(config, "num_labels", None) == 1:  # A normal of unit variance.
            return torch.randn(logits.shape).to(logits) if given is None else given.view_as(logits) - logits
        is_real = labels is not None and labels.is_floating_point()
        if problem == "multi_label_classification" or is_real or logits.shape[1] == 1:
            chances = logits.sigmoid()
            drawn = torch.rand(logits.shape).to(logits) < chances if given is None else given.view_as(logits)
            return drawn.float() - chances
        chances = logits.softmax(1)
        if given is None:
            given = torch.searchsorted(chances.cumsum(1), torch.rand(len(logits), 1).to(logits), right=True)
        ids = given.view(-1, 1).clamp(max=logits.shape[1] - 1)
        return chances.neg_().scatter_add_(1, ids, torch.ones_like(ids, dtype=chances.dtype))


@contextmanager
def adapter_awake(model: torch.nn.Module, is_float16: bool) -> Iterator[dict[str, float]]:
    """Give a fresh LoRA adapter's A a gradient, which it lacks while B is zero.

    B is set to random signs times a sliver of A's typical size, too small to change the outputs. A's gradient is linear
    in B. Yields the factor on each A's gradient that makes it what it would be were B as large as A.
    """
    sliver, pairs = 2.0**-8 if is_float16 else 2.0**-20, untrained_lora_pairs(model)
    generator, parameters, weights = torch.Generator().manual_seed(0), dict(named_weights(model)), readers(model)
    for random, zero in pairs.items():
        signs, start = torch.randint(2, parameters[zero].shape, generator=generator) * 2 - 1, weights[random]()
        set_whole(parameters[zero], signs.to(start.device) * sliver * start.float().square().mean().sqrt())
    try:
        yield dict.fromkeys(pairs, 1 / sliver)
    finally:
        for zero in pairs.values():
            local(parameters[zero]).zero_()

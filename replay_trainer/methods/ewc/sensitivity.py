"""Computes the gradient at the logits that gives one row's Fisher or MAS importance."""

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
    """Runs rows through a model, for an estimate of importance.

    Attributes:
        kind: "fisher" or "mas".
        uses_labels: Use the row's labels for Fisher. Otherwise they are sampled, with torch's global CPU generator.
    """

    model: torch.nn.Module
    kind: str
    uses_labels: bool
    _reader: OutputReader | None = None

    def output_gradient(self, row: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        """For a batch of one row, return the logits at its labelled tokens, and the gradient to backpropagate."""
        with torch.enable_grad():
            logits, labels = self._outputs(row)
        if self.kind == "mas":
            return logits, 2 * logits.detach()  # The gradient of their squared norm.
        return logits, self._log_likelihood_gradient(logits.detach(), labels)

    def _outputs(self, row: Inputs) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the logits and the label of each labelled position. Without labels, every position counts."""
        labels = row.get("shift_labels", row.get("labels"))
        labels = labels if isinstance(labels, torch.Tensor) else None
        if labels is None and self.uses_labels:
            raise ValueError(_NO_LABELS)
        if labels is None or labels.is_floating_point() or labels.ndim == 1:
            return self._plain_outputs(row, labels)
        return self._token_outputs(row, labels)

    def _plain_outputs(self, row: Inputs, labels: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return `_outputs` for a row that has no label for each token, as in classification and regression."""
        logits = all_logits(self.model(**row))
        if logits is None:
            raise ValueError("Fisher and MAS need a model that returns 'logits'. Use 'si' or 'uniform'.")
        logits = logits.float().reshape(-1, logits.shape[-1] if logits.ndim > 1 else 1)
        if labels is None or labels.is_floating_point():
            return logits, labels
        labelled = labelled_positions(row, causal=False)
        return logits[labelled], labels[labelled]

    def _token_outputs(self, row: Inputs, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return `_outputs` for a row with a label for each token. The output layer runs only where it is needed."""
        self._reader = self._reader or OutputReader(self.model, row)
        outputs = self._reader.reuse([], row)
        # `tile` soft-caps the logits in place, which autograd cannot follow, so the cap is applied here instead.
        logits = self._reader.with_head_weights(outputs, lambda uncapped: replace(uncapped, cap=None).tile(slice(None)))
        if outputs.cap is not None:
            logits = outputs.cap * (logits / outputs.cap).tanh()
        if not self._reader.is_at_labels:
            if self.uses_labels:
                raise ValueError(_NO_LABELS)
            return logits, None
        is_causal = self._reader.kind == "causal"
        if is_causal and "shift_labels" not in row:
            labels = labels.roll(-1, 1)
        return logits, labels[labelled_positions(row, is_causal)]

    def _log_likelihood_gradient(self, logits: torch.Tensor, labels: torch.Tensor | None) -> torch.Tensor:
        """Return the log-likelihood's gradient with respect to the logits: the target minus its expectation."""
        config = getattr(inner_model(self.model), "config", None)
        problem_type = getattr(config, "problem_type", None)
        targets = labels if self.uses_labels else None
        if problem_type == "regression" or getattr(config, "num_labels", None) == 1:  # A normal of unit variance.
            return torch.randn(logits.shape).to(logits) if targets is None else targets.view_as(logits) - logits

        has_float_labels = labels is not None and labels.is_floating_point()
        if problem_type == "multi_label_classification" or has_float_labels or logits.shape[1] == 1:
            probabilities = logits.sigmoid()
            if targets is None:
                targets = torch.rand(logits.shape).to(logits) < probabilities
            return targets.view_as(logits).float() - probabilities

        probabilities = logits.softmax(1)
        if targets is None:
            targets = torch.searchsorted(probabilities.cumsum(1), torch.rand(len(logits), 1).to(logits), right=True)
        ids = targets.view(-1, 1).clamp(max=logits.shape[1] - 1)
        return probabilities.neg_().scatter_add_(1, ids, torch.ones_like(ids, dtype=probabilities.dtype))


@contextmanager
def nonzero_lora_b(model: torch.nn.Module, is_float16: bool) -> Iterator[dict[str, float]]:
    """Temporarily make a fresh LoRA adapter's B nonzero, since A has no gradient while B is zero.

    B is set to random signs times a tiny fraction of A's typical size, too small to change the outputs.

    Yields:
        For each A, the factor that scales its gradient to what it would be if B were as large as A. That works
        because A's gradient is linear in B.
    """
    fraction = 2.0**-8 if is_float16 else 2.0**-20
    pairs = untrained_lora_pairs(model)
    generator = torch.Generator().manual_seed(0)
    parameters = dict(named_weights(model))
    read_weight = readers(model)
    for a_name, b_name in pairs.items():
        signs = torch.randint(2, parameters[b_name].shape, generator=generator) * 2 - 1
        lora_a = read_weight[a_name]()
        typical_size = lora_a.float().square().mean().sqrt()
        set_whole(parameters[b_name], signs.to(lora_a.device) * fraction * typical_size)
    try:
        yield dict.fromkeys(pairs, 1 / fraction)
    finally:
        for b_name in pairs.values():
            local(parameters[b_name]).zero_()

"""Keeps the part of a tune's change that new rows use, and drops the part that old rows do.

For a matrix, D = ΔW·Cn·(Cn + λ·Co)⁻¹ minimises E_new‖(D − ΔW)x‖² + λ·E_old‖Dx‖², where C is the second moment of x.
This is RegMean (Jin et al., arXiv:2212.09849) with the base as one of the two models.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.model_kinds import decoder_ids, model_kind
from replay_trainer.data.sources import Inputs
from replay_trainer.distributed.copies import Readers
from replay_trainer.methods.filtering.streaming import BlockwiseModel
from replay_trainer.methods.filtering.usage import InputStats
from replay_trainer.models.lineage import plain_name

Weights = dict[str, torch.Tensor]
# Added to the moments' diagonal, as a share of its median, so that directions that no row has keep their change.
FLOOR = 0.01
FILTER_ROWS = 128  # So many new rows, and as many old ones.
_TOKENS_PER_PASS = 2048
_LORA_A = re.compile(r"\.lora_(embedding_)?A\..*")


def _times_inverse(matrix: torch.Tensor, new: torch.Tensor, old: torch.Tensor, strength: float) -> torch.Tensor:
    """Return matrix·(Cn + floor + λ·Co)⁻¹, where `new` is Cn, `old` is Co and `strength` is λ."""
    # A few channels are far larger than the rest, which float32 cannot resolve. MPS has no float64.
    dtype = torch.float32 if new.device.type == "mps" else torch.float64
    moments = new.to(dtype, copy=True).add_(old, alpha=strength)
    diagonal = moments.diagonal()
    diagonal.add_(FLOOR * diagonal.median() + 1e-6 * diagonal + 1e-30)
    return torch.linalg.solve(moments, matrix.to(dtype).T).T.to(matrix.dtype)


@dataclass(frozen=True)
class WeightInputs:
    """One weight's input statistics on the new rows and on the old ones.

    Attributes:
        new, old: None if those rows never reached the weight.
        strength: λ times the ratio of new tokens to old ones, since the statistics are sums and not means.
    """

    new: InputStats | None
    old: InputStats | None
    strength: float

    def token_shares(self) -> torch.Tensor | None:
        """Return the share of its change that each row of an embedding keeps, or None for another kind of weight."""
        new = self.new.token_counts if self.new else None
        old = self.old.token_counts if self.old else None
        if new is None or old is None:
            return None
        return torch.where(old > 0, new / (new + self.strength * old), 1)

    def filter_matrix(self, change: torch.Tensor, input_axis_is_last: bool | None = None) -> torch.Tensor:
        """Return the filtered change of a matrix, or of a stack of experts. By default its layout is the weight's."""
        assert self.old is not None
        if input_axis_is_last is None:
            input_axis_is_last = self.old.input_axis_is_last
        filtered = change.clone()
        matrices = filtered.view(-1, *filtered.shape[-2:])
        for expert, old in self.old.moments.items():
            new = self.new.moments.get(expert) if self.new else None
            if new is None:
                new = torch.zeros_like(old)
            matrix = matrices[expert] if input_axis_is_last else matrices[expert].T
            # Both branches subtract λ·ΔW·Co·(Cn + λ·Co)⁻¹. The solver gets whichever matrix has fewer rows.
            if len(matrix) > len(old):
                matrix -= self.strength * matrix @ _times_inverse(old, new, old, self.strength)
            else:
                matrix -= self.strength * _times_inverse(matrix @ old, new, old, self.strength)
        return filtered


def filtered_change(change: torch.Tensor, uses: WeightInputs, strength: float) -> torch.Tensor:
    """Return the part of one weight's `change` that the filter keeps at λ = `strength`."""
    if uses.old is None:
        return change
    shares = uses.token_shares()
    if shares is None:
        if uses.old.moments:
            return uses.filter_matrix(change)
        return change / (1 + strength)  # A bias or a norm, which acts on every token alike.
    assert uses.new is not None and uses.new.token_counts is not None
    if not (uses.old.moments and uses.new.moments):
        return change * shares[:, None]
    # An embedding that is tied to the output layer is filtered as a matrix. Tokens that occur only in new rows, such
    # as added ones, keep their whole change, since they have no other embedding to fall back on.
    is_only_in_new_rows = (shares == 1) & (uses.new.token_counts > 0)
    return torch.where(is_only_in_new_rows[:, None], change, uses.filter_matrix(change))


def _filtered_lora_a(name: str, lora_a: torch.Tensor, uses: WeightInputs) -> torch.Tensor:
    """Return LoRA's A, filtered. The filter acts on inputs, so B and the rank stay as they are."""
    if "lora_embedding_A" in name:
        shares = uses.token_shares()
        return lora_a if shares is None else lora_a * shares
    if uses.old and len(uses.old.moments) == 1 and lora_a.ndim == 2:
        return uses.filter_matrix(lora_a, input_axis_is_last=True)
    return lora_a


def filtered_blocks(
    base: BlockwiseModel, tuned: BlockwiseModel, start: Readers, end: Readers, strengths: Sequence[float]
) -> Iterator[tuple[float, Weights]]:
    """Yield, for each block and each λ in `strengths`, that λ and the block's filtered weights on the CPU.

    Args:
        base: The base model, with the old rows.
        tuned: The tuned model, with the new rows.
        start: Readers of the base model's weights, by the tuned model's names. An adapter's own are not among them.
        end: Readers of the tuned weights to filter. Only these are yielded.
    """
    for (_, old_stats), (names, new_stats) in zip(base.parts(), tuned.parts(), strict=True):
        for strength in strengths:
            block: Weights = {}
            for name in names:
                if name not in end:
                    continue
                layer = plain_name(_LORA_A.sub(".weight", name))
                uses = WeightInputs(new_stats.get(layer), old_stats.get(layer), strength * tuned.tokens / base.tokens)
                stored = end[name]()
                weight = stored.to(tuned.device, torch.float32)
                if name in start:
                    base_weight = start[name]().to(weight)
                    if not base_weight.equal(weight):
                        weight = base_weight + filtered_change(weight - base_weight, uses, strength)
                elif _LORA_A.search(name):
                    weight = _filtered_lora_a(name, weight, uses)
                block[name] = weight.to("cpu", stored.dtype)
            yield strength, block


def unpadded_batches(rows: Sequence[Row], model: torch.nn.Module) -> list[Inputs]:
    """Return tokenized rows as batches that need no padding, by grouping rows of the same length."""
    is_causal = model_kind(model) == "causal"
    rows_by_length = defaultdict(list)
    for row in rows:
        rows_by_length[len(row["input_ids"]), len(row["labels"])].append(row)
    batches: list[Inputs] = []
    for (length, _), group in rows_by_length.items():
        batch_size = max(_TOKENS_PER_PASS // length, 1)
        for start in range(0, len(group), batch_size):
            batch_rows = group[start : start + batch_size]
            batch = {"input_ids": torch.tensor([row["input_ids"] for row in batch_rows])}
            if not is_causal:
                batch["decoder_input_ids"] = decoder_ids(model, torch.tensor([row["labels"] for row in batch_rows]))
            batches.append(batch)
    return batches

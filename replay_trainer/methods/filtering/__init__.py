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
from replay_trainer.methods.filtering.streaming import Streamed
from replay_trainer.methods.filtering.usage import Use
from replay_trainer.models.lineage import plain_name

Weights = dict[str, torch.Tensor]
FLOOR = 0.01  # Of a typical input's variance. Directions that no row shows keep their change.
FILTER_ROWS = 128  # On each side.
_TOKENS_IN_A_PASS = 2048
_INPUT_FACTOR = re.compile(r"\.lora_(embedding_)?A\..*")


def _solved(new: torch.Tensor, old: torch.Tensor, strength: float, right: torch.Tensor) -> torch.Tensor:
    """right·(Cn + floor + λ·Co)⁻¹. A few channels are far larger than the rest, which float32 cannot resolve."""
    wide = torch.float32 if new.device.type == "mps" else torch.float64
    both = new.to(wide, copy=True).add_(old, alpha=strength)
    both.diagonal().add_(FLOOR * both.diagonal().median() + 1e-6 * both.diagonal() + 1e-30)
    return torch.linalg.solve(both, right.to(wide).T).T.to(right.dtype)


@dataclass(frozen=True)
class Uses:
    """One weight's, on each side. `strength` is λ for sums over the two sides' tokens, which may differ in number."""

    new: Use | None
    old: Use | None
    strength: float

    def shares(self) -> torch.Tensor | None:
        """For each row of a table."""
        new, old = (side.reads if side else None for side in (self.new, self.old))
        if new is None or old is None:
            return None
        return torch.where(old > 0, new / (new + self.strength * old), 1)

    def kept(self, change: torch.Tensor, takes_inputs_last: bool | None = None) -> torch.Tensor:
        assert self.old is not None
        is_last = self.old.takes_inputs_last if takes_inputs_last is None else takes_inputs_last
        kept = change.clone()
        matrices = kept.view(-1, *kept.shape[-2:])
        for expert, old in self.old.moments.items():
            new = self.new.moments.get(expert) if self.new else None
            matrix = matrices[expert] if is_last else matrices[expert].T
            seen = torch.zeros_like(old) if new is None else new
            if len(matrix) > len(old):  # Whichever has the fewer rows goes through the solver.
                matrix -= self.strength * matrix @ _solved(seen, old, self.strength, old)
            else:
                matrix -= self.strength * _solved(seen, old, self.strength, matrix @ old)
        return kept


def filtered_change(change: torch.Tensor, uses: Uses, strength: float) -> torch.Tensor:
    if uses.old is None:
        return change
    shares = uses.shares()
    if shares is None:  # Without moments it is a bias or a norm, which acts on every token alike.
        return uses.kept(change) if uses.old.moments else change / (1 + strength)
    assert uses.new is not None and uses.new.reads is not None
    if not (uses.old.moments and uses.new.moments):
        return change * shares[:, None]
    # Tied to the output layer. Tokens that only new rows hold, as added ones are, have no other embedding to go by.
    return torch.where(((shares == 1) & (uses.new.reads > 0))[:, None], change, uses.kept(change))


def _filtered_factor(name: str, factor: torch.Tensor, uses: Uses) -> torch.Tensor:
    """The filter acts on inputs, so in a LoRA product it changes A alone, and the rank stays."""
    if "lora_embedding_A" in name:
        return factor if (shares := uses.shares()) is None else factor * shares
    return uses.kept(factor, True) if uses.old and len(uses.old.moments) == 1 and factor.ndim == 2 else factor


def filtered_parts(
    base: Streamed, tuned: Streamed, start: Readers, end: Readers, strengths: Sequence[float]
) -> Iterator[tuple[float, Weights]]:
    """Each block's weights at each λ, on the CPU. Old rows go through `base`, and new ones through `tuned`.

    It gives those that `end` has, by the tuned model's names. `start` has the base's, for all but an adapter's own.
    """
    for (_, old), (names, new) in zip(base.parts(), tuned.parts(), strict=True):
        for strength in strengths:
            found: Weights = {}
            for name in (name for name in names if name in end):
                layer, value = plain_name(_INPUT_FACTOR.sub(".weight", name)), end[name]()
                uses = Uses(new.get(layer), old.get(layer), strength * tuned.tokens / base.tokens)
                after = value.to(tuned.device, torch.float32)
                if name in start:
                    before = start[name]().to(after)
                    after = (
                        before + filtered_change(after - before, uses, strength) if not before.equal(after) else after
                    )
                elif _INPUT_FACTOR.search(name):
                    after = _filtered_factor(name, after, uses)
                found[name] = after.to("cpu", value.dtype)
            yield strength, found


def unpadded_batches(rows: Sequence[Row], model: torch.nn.Module) -> list[Inputs]:
    """Tokenized rows, with those of one length together."""
    is_causal, alike = model_kind(model) == "causal", defaultdict(list)
    for row in rows:
        alike[len(row["input_ids"]), len(row["labels"])].append(row)
    batches: list[Inputs] = []
    for (length, _), own in alike.items():
        size = max(_TOKENS_IN_A_PASS // length, 1)
        for at in range(0, len(own), size):
            ids, labels = (torch.tensor([row[name] for row in own[at : at + size]]) for name in ("input_ids", "labels"))
            batches.append(
                {"input_ids": ids} | ({} if is_causal else {"decoder_input_ids": decoder_ids(model, labels)})
            )
    return batches

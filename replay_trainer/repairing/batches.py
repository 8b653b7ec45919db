"""Tokenized rows as forward passes. Short rows that begin alike, as a chat's do, share their opening."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.model_kinds import IGNORED, decoder_ids, model_kind
from replay_trainer.data.sources import Inputs
from replay_trainer.data.tokenizing import PaddingCollator
from replay_trainer.distributed import input_device
from replay_trainer.inference.likelihood import TokenScorer
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.prefix_tree import LONGEST_ROW, PrefixTree, tree_batches
from replay_trainer.inference.runner import length_batches
from replay_trainer.methods.filtering import unpadded_batches

_MOST_ROWS, _LEAST_SHARED = 32, 0.2


@dataclass(frozen=True)
class RowBatch:
    """`members` are its rows' places among those that it was made from."""

    members: list[int]
    rows: list[Row]
    is_causal: bool
    tree: PrefixTree | None = None

    @property
    def labels(self) -> list[list[int]]:
        return [[label for label in row["labels"][self.is_causal :] if label != IGNORED] for row in self.rows]

    @property
    def begins_answer(self) -> torch.Tensor:
        """For each label, whether it follows a prompt."""
        found = []
        for labels in (row["labels"] for row in self.rows):
            has_prompt = labels[:2] == [IGNORED, IGNORED]  # A document's first token alone may have no label.
            pairs = pairwise(labels if self.is_causal else [0, *labels])
            found += [has_prompt and before == IGNORED for before, label in pairs if label != IGNORED]
        return torch.tensor(found)

    def inputs(self, model: torch.nn.Module) -> Inputs:
        device = input_device(model)
        if self.tree:
            return self.tree.inputs(model, device)
        inputs = PaddingCollator(0)(self.rows)
        labels = inputs.pop("labels")
        inputs |= {} if self.is_causal else {"decoder_input_ids": decoder_ids(model, labels)}
        return {name: value.to(device) for name, value in inputs.items()}

    def places(self) -> torch.Tensor:
        """Of each label: the row of the batch, and the position that predicts it."""
        found = []
        for index, row in enumerate(self.rows):
            own = [at for at, label in enumerate(row["labels"][self.is_causal :]) if label != IGNORED]
            found += [(0, self.tree.paths[index][at]) if self.tree else (index, at) for at in own]
        return torch.tensor(found).T

    def read(self, scorer: TokenScorer) -> tuple[Logits, torch.Tensor]:
        """The logits for its labels, and those."""
        owners, positions = self.places()
        logits = scorer.with_logits(self.inputs(scorer.model), owners, positions, lambda logits: logits)
        return logits, torch.tensor([label for own in self.labels for label in own], device=logits.hidden.device)


@dataclass(frozen=True)
class RowBatcher:
    """`width` is the most tokens of a tree, or None if the models take none."""

    model: torch.nn.Module
    width: int | None

    def passes(self, rows: Sequence[Row]) -> list[RowBatch]:
        is_causal = model_kind(self.model) == "causal"
        batches = length_batches([max(len(row["input_ids"]), len(row["labels"])) for row in rows], _MOST_ROWS)
        return self._trees(rows) or [RowBatch(own, [rows[at] for at in own], is_causal) for own in batches]

    def unpadded(self, rows: Sequence[Row]) -> list[Inputs]:
        """For the filter, which runs in float32."""
        trees = [one.inputs(self.model) for one in self._trees(rows)]
        floats = [{name: own.float() if own.is_floating_point() else own for name, own in one.items()} for one in trees]
        return [*floats] or unpadded_batches(rows, self.model)

    def _trees(self, rows: Sequence[Row]) -> list[RowBatch]:
        ids = [row["input_ids"] for row in rows]
        if not self.width or max(map(len, ids)) > LONGEST_ROW:
            return []
        trees = [(own, PrefixTree([ids[at] for at in own])) for own in tree_batches(ids, self.width)]
        is_worth = sum(len(tree.ids) for _, tree in trees) < (1 - _LEAST_SHARED) * sum(map(len, ids))
        return [RowBatch(own, [rows[at] for at in own], True, tree) for own, tree in trees if is_worth]

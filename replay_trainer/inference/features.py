"""Converts tokenized or numeric rows into unbatched model inputs, and those into requests for their loss."""

from collections.abc import Callable, Mapping, Sequence

import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.media import check_collator_handles_media, check_media_reaches_model
from replay_trainer.data.model_kinds import IGNORED, model_inputs, model_kind
from replay_trainer.data.processing import Collated
from replay_trainer.data.sources import Collator
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.inference.requests import Batched, Forward, Likelihood, Request

Features = dict[str, torch.Tensor]
FeatureMaker = Callable[[Row], Features]
_SCORING_COLUMNS = ("slice", "metric", "document", "is_target")
_TOKEN_INPUTS = {"input_ids", "labels", "attention_mask", "position_ids", "decoder_input_ids"}


class ColumnFeatures:
    """Makes features from the columns that the model's forward accepts, and labels from TRL's mask columns."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.wanted = model_inputs(model) | {"labels"}
        self.causal = model_kind(model) == "causal"

    def __call__(self, row: Row) -> Features:
        if not isinstance(row, Mapping):
            raise ValueError(f"a row must be a dict of columns, not {type(row).__name__}.")
        named = {"labels" if name == "label" else name: value for name, value in row.items() if value is not None}
        check_media_reaches_model(row, self.wanted, "these rows")
        features = {name: _tensor(name, value) for name, value in named.items() if name in self.wanted}
        if not features.keys() - {"labels"}:
            raise ValueError(f"the row needs 'text', 'messages', 'prompt' or the model's inputs; it has {list(named)}.")
        if self.causal and "input_ids" in features and "labels" not in features:
            features["labels"] = features["input_ids"].clone()
            for mask in {"completion_mask", "assistant_masks"} & named.keys():
                features["labels"][torch.as_tensor(named[mask]) == 0] = IGNORED
        if self.causal and "seq_lengths" in named:
            features["position_ids"] = torch.cat([torch.arange(int(length)) for length in named["seq_lengths"]])
        return features


class CollatorFeatures:
    """Makes each row's features with the user's collator, as training does."""

    def __init__(self, collator: Collator, model: torch.nn.Module) -> None:
        self.collator = collator
        self.declared = model_inputs(model)

    def __call__(self, row: Row) -> Features:
        batch = collated(self.collator, [row])
        check_media_reaches_model(row, batch, "these rows")
        check_collator_handles_media(row, batch, self.declared)
        # Inputs such as several images, image patches or a list of boxes have no batch dimension to remove.
        if any(_lacks_batch_dimension(value) for name, value in batch.items() if name in self.declared):
            return Collated({name: value for name, value in batch.items() if name in self.declared | {"labels"}})
        tensors = {name: value[0] for name, value in batch.items() if torch.is_tensor(value) and value.ndim}
        # A model that declares no inputs takes only **kwargs, and gets everything.
        wanted = self.declared | {"labels"} if self.declared else tensors.keys()
        features = {name: value for name, value in tensors.items() if name in wanted}
        if not features.keys() - {"labels"}:
            raise ValueError("the row has no 'text', 'messages' or 'prompt', and none of the model's inputs.")
        return features


def collated(collator: Collator, rows: Sequence[Row]) -> Collated:
    """Collate the rows, without the columns that only say how a row is scored."""
    stripped: list[Row] = [
        {key: row[key] for key in row if key not in _SCORING_COLUMNS} if isinstance(row, Mapping) else row
        for row in rows
    ]
    try:
        return Collated({name: _to_plain_dicts(value) for name, value in collator(stripped).items()})
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"the data collator failed on this row ({error!r}). Check its columns.") from error


def _to_plain_dicts(value: object) -> object:
    """Convert nested mappings to plain dicts, so that `digest` can hash them."""
    if isinstance(value, list):
        return list(map(_to_plain_dicts, value))
    return {name: _to_plain_dicts(entry) for name, entry in value.items()} if isinstance(value, Mapping) else value


def _lacks_batch_dimension(value: object) -> bool:
    """Return whether an input that was collated from one row lacks a leading batch dimension of size 1."""
    if isinstance(value, torch.Tensor):
        min_ndim = 1 if value.is_floating_point() else 2
        return value.ndim >= min_ndim and len(value) != 1
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping | torch.Tensor)


def _tensor(name: str, value: object) -> torch.Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"the column {name!r} must hold numbers, not {value!r:.60}.") from None


def loss_requests(features: Features, encoder: Encoder) -> tuple[list[Request], bool]:
    """Return the requests for a row's loss, and whether it was truncated. A row without labels needs no request."""
    if isinstance(features, Collated):
        return [Batched(features)], False
    if encoder.kind != "other" and {"input_ids", "labels"} <= features.keys() <= _TOKEN_INPUTS:
        return likelihoods(_sequences(features, encoder.kind == "causal"), encoder)
    unlabelled = "labels" in features and bool((features["labels"] == IGNORED).all())
    return [] if unlabelled else [Forward(features, classify=False)], False


def likelihoods(sequences: list[dict[str, list[int]]], encoder: Encoder) -> tuple[list[Request], bool]:
    """Return a request for each sequence that has labels after truncation, and whether any was truncated."""
    requests: list[Request] = []
    is_any_cut = False
    for sequence in sequences:
        truncated, is_cut = encoder.truncate(sequence)
        is_any_cut = is_any_cut or is_cut
        if encoder.labelled_tokens(truncated):
            requests.append(Likelihood(**truncated))
    return requests, is_any_cut


def _sequences(features: Features, causal: bool) -> list[dict[str, list[int]]]:
    """Remove a tokenized row's padding, and split a packed row into its documents."""
    ids = features["input_ids"]
    labels = features["labels"]
    unpadded = features.get("attention_mask", torch.ones_like(ids)).bool()
    if not causal:
        return [{"input_ids": ids[unpadded].tolist(), "labels": labels.tolist()}]
    starts = (features["position_ids"][unpadded] == 0).nonzero()[:, 0].tolist() if "position_ids" in features else []
    pieces = zip(ids[unpadded].tensor_split(starts), labels[unpadded].tensor_split(starts), strict=True)
    return [{"input_ids": piece_ids.tolist(), "labels": piece_labels.tolist()} for piece_ids, piece_labels in pieces]

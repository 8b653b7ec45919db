"""Tokenized and numeric rows as unbatched model inputs, and the requests that find their loss."""

from collections.abc import Callable, Mapping, Sequence

import torch

from replay_trainer.data.columns import Row
from replay_trainer.data.media import check_processed, check_reached
from replay_trainer.data.model_kinds import IGNORED, model_inputs, model_kind
from replay_trainer.data.processing import Collated
from replay_trainer.data.sources import Collator
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.inference.requests import Batched, Forward, Likelihood, Request

Features = dict[str, torch.Tensor]
FeatureMaker = Callable[[Row], Features]
_OUR_COLUMNS = ("slice", "metric", "document", "is_target")
_TOKEN_INPUTS = {"input_ids", "labels", "attention_mask", "position_ids", "decoder_input_ids"}


class AsStored:
    """Takes the columns that the model declares, and the labels that TRL's mask columns stand for."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.wanted, self.causal = model_inputs(model) | {"labels"}, model_kind(model) == "causal"

    def __call__(self, row: Row) -> Features:
        if not isinstance(row, Mapping):
            raise ValueError(f"a row must be a dict of columns, not {type(row).__name__}.")
        named = {"labels" if name == "label" else name: value for name, value in row.items() if value is not None}
        check_reached(row, self.wanted, "these rows")
        found = {name: _tensor(name, value) for name, value in named.items() if name in self.wanted}
        if not found.keys() - {"labels"}:
            raise ValueError(f"the row needs 'text', 'messages', 'prompt' or the model's inputs; it has {list(named)}.")
        if self.causal and "input_ids" in found and "labels" not in found:
            found["labels"] = found["input_ids"].clone()
            for mask in {"completion_mask", "assistant_masks"} & named.keys():
                found["labels"][torch.as_tensor(named[mask]) == 0] = IGNORED
        if self.causal and "seq_lengths" in named:
            found["position_ids"] = torch.cat([torch.arange(int(length)) for length in named["seq_lengths"]])
        return found


class ThroughCollator:
    """Lets the user's collator make each row's inputs and labels, as it does in training."""

    def __init__(self, collator: Collator, model: torch.nn.Module) -> None:
        self.collator, self.declared = collator, model_inputs(model)

    def __call__(self, row: Row) -> Features:
        batch = collated(self.collator, [row])
        check_reached(row, batch, "these rows")
        check_processed(row, batch, self.declared)
        # Several images, their patches, or a list of boxes cannot be told apart by row.
        if any(_is_irregular(value) for name, value in batch.items() if name in self.declared):
            return Collated({name: value for name, value in batch.items() if name in self.declared | {"labels"}})
        tensors = {name: value[0] for name, value in batch.items() if torch.is_tensor(value) and value.ndim}
        wanted = self.declared | {"labels"} if self.declared else tensors.keys()  # Else it takes only **kwargs.
        found = {name: value for name, value in tensors.items() if name in wanted}
        if not found.keys() - {"labels"}:
            raise ValueError("the row has no 'text', 'messages' or 'prompt', and none of the model's inputs.")
        return found


def collated(collator: Collator, rows: Sequence[Row]) -> Collated:
    """Without the columns that say how a row is scored."""
    own: list[Row] = [
        {key: row[key] for key in row if key not in _OUR_COLUMNS} if isinstance(row, Mapping) else row for row in rows
    ]
    try:
        return Collated({name: _plain(value) for name, value in collator(own).items()})
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"the data collator failed on this row ({error!r}). Check its columns.") from error


def _plain(value: object) -> object:
    """So that it can be hashed."""
    if isinstance(value, list):
        return list(map(_plain, value))
    return {name: _plain(entry) for name, entry in value.items()} if isinstance(value, Mapping) else value


def _is_irregular(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim > 0 and len(value) != 1 and value.ndim + value.is_floating_point() > 1
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping | torch.Tensor)


def _tensor(name: str, value: object) -> torch.Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"the column {name!r} must hold numbers, not {value!r:.60}.") from None


def loss_requests(features: Features, encoder: Encoder) -> tuple[list[Request], bool]:
    """What to ask for a row's loss, which is nothing if it has no labelled tokens, and whether the row was cut."""
    if isinstance(features, Collated):
        return [Batched(features)], False
    if encoder.kind != "other" and {"input_ids", "labels"} <= features.keys() <= _TOKEN_INPUTS:
        return likelihoods(_sequences(features, encoder.kind == "causal"), encoder)
    unlabelled = "labels" in features and bool((features["labels"] == IGNORED).all())
    return [] if unlabelled else [Forward(features, classify=False)], False


def likelihoods(sequences: list[dict[str, list[int]]], encoder: Encoder) -> tuple[list[Request], bool]:
    fitted = [encoder.truncate(sequence) for sequence in sequences]
    return [Likelihood(**kept) for kept, _ in fitted if encoder.labelled_tokens(kept)], any(cut for _, cut in fitted)


def _sequences(features: Features, causal: bool) -> list[dict[str, list[int]]]:
    """A tokenized row without its padding, and a packed row as its documents."""
    ids, labels = features["input_ids"], features["labels"]
    real = features.get("attention_mask", torch.ones_like(ids)).bool()
    if not causal:
        return [{"input_ids": ids[real].tolist(), "labels": labels.tolist()}]
    starts = (features["position_ids"][real] == 0).nonzero()[:, 0].tolist() if "position_ids" in features else []
    pieces = zip(ids[real].tensor_split(starts), labels[real].tensor_split(starts), strict=True)
    return [{"input_ids": piece.tolist(), "labels": own.tolist()} for piece, own in pieces]

"""Tokenized and numeric retention rows as unbatched model inputs."""

from collections.abc import Mapping
from typing import Any

import torch

from replay_trainer.data.formats import IGNORED, model_inputs, model_kind
from replay_trainer.data.sources import Collator

Features = dict[str, torch.Tensor]
_OUR_COLUMNS = ("slice", "metric", "document", "is_target")


def as_stored(model: Any) -> Any:
    """Take the columns that the model declares, and the labels that TRL's mask columns stand for."""
    wanted, causal = model_inputs(model) | {"labels"}, model_kind(model) == "causal"

    def features(row: Any) -> Features:
        if not isinstance(row, Mapping):
            raise ValueError(f"a row must be a dict of columns, not {type(row).__name__}.")
        named = {"labels" if name == "label" else name: value for name, value in row.items() if value is not None}
        found = {name: _tensor(name, value) for name, value in named.items() if name in wanted}
        if not found.keys() - {"labels"}:
            raise ValueError(f"the row needs 'text', 'messages', 'prompt' or the model's inputs; it has {list(named)}.")
        if causal and "input_ids" in found and "labels" not in found:
            found["labels"] = found["input_ids"].clone()
            for mask in {"completion_mask", "assistant_masks"} & named.keys():
                found["labels"][torch.as_tensor(named[mask]) == 0] = IGNORED
        if causal and "seq_lengths" in named:
            found["position_ids"] = torch.cat([torch.arange(int(length)) for length in named["seq_lengths"]])
        return found

    return features


def through_collator(collator: Collator, model: Any) -> Any:
    """Let the user's collator make each row's inputs and labels, as it does in training."""
    wanted = model_inputs(model) | {"labels"}

    def features(row: Any) -> Features:
        try:
            own = {key: row[key] for key in row if key not in _OUR_COLUMNS} if isinstance(row, Mapping) else row
            batch = collator([own])
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise ValueError(f"the data collator failed on this row ({error!r}). Check its columns.") from error
        tensors = {name: value for name, value in batch.items() if torch.is_tensor(value) and value.ndim}
        # A forward that declares nothing takes **kwargs.
        found = {name: value[0] for name, value in tensors.items() if name in wanted or wanted == {"labels"}}
        if not found.keys() - {"labels"}:
            raise ValueError("the row has no 'text', 'messages' or 'prompt', and none of the model's inputs.")
        return found

    return features


def _tensor(name: str, value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"the column {name!r} must hold numbers, not {value!r:.60}.") from None

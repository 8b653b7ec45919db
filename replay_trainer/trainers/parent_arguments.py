"""Changes to the parent trainer's arguments before it is made: `holdout_rows`, and a model that is a named adapter."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from replay_trainer.data.rows import RowSet, select_rows, size_of
from replay_trainer.models.loading import StoredModel
from replay_trainer.models.location import ADAPTER_CONFIG, Location

# For where another library has wrapped `Trainer.__init__`, and so hidden its arguments.
_STOCK_ORDER = ["self", "model", "args", "data_collator", "train_dataset", "eval_dataset"]


class ParentArguments:
    """By name, however they were passed. The nearest parent that spells its arguments out gives their order."""

    def __init__(self, parents: Sequence[type], positional: list[Any], named: dict[str, object]) -> None:
        listed = (
            list(inspect.signature(vars(cls)["__init__"]).parameters) for cls in parents if "__init__" in vars(cls)
        )
        self._names = next((own for own in listed if "train_dataset" in own), _STOCK_ORDER)[1 : 1 + len(positional)]
        self.positional, self._named = positional, named

    def __getitem__(self, name: str) -> object:
        return self.positional[self._names.index(name)] if name in self._names else self._named.get(name)

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._names:
            self.positional[self._names.index(name)] = value
        else:
            self._named[name] = value


def _size(rows: object) -> int | None:
    return None if rows is None or isinstance(rows, Mapping) else size_of(rows)


def hold_out(given: ParentArguments, count: int) -> None:
    """They are the same rows under every seed, so that runs compare."""
    if given["eval_dataset"] is not None:
        raise ValueError("holdout_rows makes an eval_dataset, but there is one already. Drop one of them.")
    rows = cast(RowSet, given["train_dataset"])
    if (size := _size(rows)) is None or count >= size:
        has = "it is a stream, a dict or missing" if size is None else f"it has only {size}"
        raise ValueError(f"holdout_rows takes {count} rows out of train_dataset, but {has}. Pass an eval_dataset.")
    order = np.random.default_rng(0).permutation(size)
    given["train_dataset"], given["eval_dataset"] = (
        select_rows(rows, np.sort(own)) for own in (order[count:], order[:count])
    )


def load_named_adapter(given: ParentArguments) -> list[Location]:
    """If `model` names an adapter, put the loaded, trainable model in its place. Returns where it came from."""
    name = given["model"]
    if not isinstance(name, str):
        return []
    settings = getattr(given["args"], "model_init_kwargs", None) or {}
    options = {key: value for key, value in settings.items() if value is not None}
    revision, trusts = options.pop("revision", None), options.pop("trust_remote_code", False)
    location = Location(name, None if os.path.isdir(name) else revision, trusts)
    if not location.has(ADAPTER_CONFIG):
        return []
    if given["quantization_config"] is not None:
        options["quantization_config"], given["quantization_config"] = given["quantization_config"], None
    stored = StoredModel("model", location)
    dtype, device_map = options.pop("dtype", "float32"), options.pop("device_map", None)
    given["model"] = stored.load(dtype, device_map, merge=False, is_trainable=True, **options)
    if given["processing_class"] is None:
        given["processing_class"] = stored.tokenizer()
    return [location]

"""Edits the parent trainer's arguments before its `__init__`, for `holdout_rows` and for a model that is an adapter."""

import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np

from replay_trainer.data.rows import RowSet, select_rows, size_of
from replay_trainer.models.loading import StoredModel
from replay_trainer.models.location import ADAPTER_CONFIG, Location
from replay_trainer.scoped import patched

# The fallback for when another library has wrapped `Trainer.__init__`, and so hidden its signature.
_STOCK_ORDER = ["self", "model", "args", "data_collator", "train_dataset", "eval_dataset"]


def _argument_order(parents: Sequence[type]) -> list[str]:
    """Return the `__init__` parameters of the nearest parent that spells its arguments out."""
    for cls in parents:
        if "__init__" in vars(cls):
            names = list(inspect.signature(vars(cls)["__init__"]).parameters)
            if "train_dataset" in names:
                return names
    return _STOCK_ORDER


class ParentArguments:
    """Gets and sets the parent trainer's arguments by name, whether they were passed by position or by keyword."""

    def __init__(self, parents: Sequence[type], positional: list[Any], named: dict[str, object]) -> None:
        self._names = _argument_order(parents)[1 : 1 + len(positional)]
        self.positional = positional
        self._named = named

    def __getitem__(self, name: str) -> object:
        return self.positional[self._names.index(name)] if name in self._names else self._named.get(name)

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._names:
            self.positional[self._names.index(name)] = value
        else:
            self._named[name] = value


def hold_out(arguments: ParentArguments, count: int) -> None:
    """Move `count` rows of `train_dataset` to `eval_dataset`. The choice ignores the seed, so that runs compare."""
    if arguments["eval_dataset"] is not None:
        raise ValueError("holdout_rows makes an eval_dataset, but there is one already. Drop one of them.")
    rows = cast(RowSet, arguments["train_dataset"])
    size = None if rows is None or isinstance(rows, Mapping) else size_of(rows)
    if size is None or count >= size:
        cause = "it is a stream, a dict or missing" if size is None else f"it has only {size}"
        raise ValueError(f"holdout_rows takes {count} rows out of train_dataset, but {cause}. Pass an eval_dataset.")
    order = np.random.default_rng(0).permutation(size)
    arguments["train_dataset"] = select_rows(rows, np.sort(order[count:]))
    arguments["eval_dataset"] = select_rows(rows, np.sort(order[:count]))


def load_named_adapter(arguments: ParentArguments) -> list[Location]:
    """If `model` is an adapter's folder or Hub id, replace it with the loaded, trainable model.

    Returns:
        A list with the adapter's location, or an empty list if `model` is anything else.
    """
    name = arguments["model"]
    if not isinstance(name, str):
        return []
    settings = getattr(arguments["args"], "model_init_kwargs", None) or {}
    options = {key: value for key, value in settings.items() if value is not None}
    revision = options.pop("revision", None)
    trust_remote_code = options.pop("trust_remote_code", False)
    location = Location(name, None if os.path.isdir(name) else revision, trust_remote_code)
    if not location.has(ADAPTER_CONFIG):
        return []
    if arguments["quantization_config"] is not None:
        options["quantization_config"] = arguments["quantization_config"]
        arguments["quantization_config"] = None
    stored = StoredModel("model", location)
    dtype = options.pop("dtype", "float32")
    device_map = options.pop("device_map", None)
    arguments["model"] = stored.load(dtype, device_map, merge=False, is_trainable=True, **options)
    if arguments["processing_class"] is None:
        arguments["processing_class"] = stored.tokenizer()
    return [location]


def without_loading_settings(arguments: ParentArguments) -> AbstractContextManager[None]:
    """Hide the `model_init_kwargs` that `load_named_adapter` has applied, or TRL would say that they are ignored."""
    args = arguments["args"]
    # The RL trainers load their reward models with the same settings.
    if getattr(args, "model_init_kwargs", None) is None or arguments["reward_funcs"] is not None:
        return nullcontext()
    return patched(args, model_init_kwargs=None)

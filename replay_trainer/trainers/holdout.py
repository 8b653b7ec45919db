"""`holdout_rows`: some of `train_dataset` becomes `eval_dataset`, before the parent trainer prepares either."""

import inspect
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from replay_trainer.data.rows import RowSet, selected, size_of

# For where another library has wrapped `Trainer.__init__`, and so hidden its arguments.
_STOCK_ORDER = ["self", "model", "args", "data_collator", "train_dataset", "eval_dataset"]


class ParentArguments:
    """By name, however they were passed. The nearest parent that spells its arguments out gives their order."""

    def __init__(self, parents: Sequence[type], positional: list[object], named: dict[str, object]) -> None:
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
        selected(rows, np.sort(own)) for own in (order[count:], order[:count])
    )

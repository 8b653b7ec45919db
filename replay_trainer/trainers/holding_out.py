"""`holdout_rows`: some of `train_dataset` becomes `eval_dataset`, before the parent trainer prepares either."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from replay_trainer.data.rows import RowSet, selected, size_of

_SHARE, _FEWEST, _MOST = 0.03, 16, 256


def can_spare(rows: object) -> int:
    """How many rows to hold out unasked. Fewer than some would show nothing."""
    size = 0 if rows is None or isinstance(rows, Mapping) else size_of(rows) or 0
    return min(max(round(_SHARE * size), _FEWEST), _MOST) if size >= 10 * _FEWEST else 0


def held_out(rows: object, count: int, has_eval: bool) -> tuple[RowSet, RowSet]:
    """Those to train on, and the others. They are the same under every seed, so that runs compare."""
    if has_eval:
        raise ValueError("holdout_rows makes an eval_dataset, but there is one already. Drop one of them.")
    size = None if rows is None or isinstance(rows, Mapping) else size_of(rows)
    if size is None or count >= size:
        has = "it is a stream, a dict or missing" if size is None else f"it has only {size}"
        raise ValueError(f"holdout_rows takes {count} rows out of train_dataset, but {has}. Pass an eval_dataset.")
    order = np.random.default_rng(0).permutation(size)
    return selected(cast(RowSet, rows), np.sort(order[count:])), selected(cast(RowSet, rows), np.sort(order[:count]))

"""What each weight is applied to: the second moments of a matrix's inputs, and how often a table's rows are read."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# By function: the places of the input and the matrix among its arguments, and the matrix's axis that meets the input.
_PRODUCTS: dict[object, tuple[int, int, int]] = {
    functional.linear: (0, 1, 1),
    torch.addmm: (1, 2, 0),
    **dict.fromkeys((torch.mm, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__), (0, 1, 0)),
}


class Use:
    """`moments` are sums of x·xᵀ, by expert, or under 0 for a plain matrix. `reads` counts each row of a table."""

    def __init__(self) -> None:
        self.moments: dict[int, torch.Tensor] = {}
        self.takes_inputs_last = True
        self.reads: torch.Tensor | None = None


class Usage(TorchFunctionMode):
    """Watches the operations, and not the layers, so it finds `Linear`, `Conv1D`, routers and stacked experts alike."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._watched = set(map(id, parameters))
        self.uses: dict[int, Use] = {}  # By the parameter's id.
        self._last: tuple[torch.Tensor, torch.Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        found = func(*args, **kwargs or {})
        args = (*args, *(kwargs or {}).values())  # `layer_norm` gets its weights by name.
        is_computed = isinstance(found, torch.Tensor) and _owner(found) not in self._watched
        for place, argument in enumerate(args if is_computed else ()):
            if isinstance(argument, torch.Tensor) and (use := self._use(argument)):
                inputs, matrix, axis = _PRODUCTS.get(func, (0, -1, 0))
                if place == matrix and argument.ndim == 2:
                    self.add_inputs(argument, args[inputs], axis)
                elif place == 1 and func is torch.bmm:
                    for expert, own in zip(argument, args[0], strict=True):
                        self.add_inputs(expert, own, 0)
                elif func is functional.embedding:
                    reads = args[0].flatten().bincount(minlength=len(argument))
                    use.reads = reads if use.reads is None else use.reads + reads
        return found

    def _use(self, tensor: torch.Tensor) -> Use | None:
        return self.uses.setdefault(_owner(tensor), Use()) if _owner(tensor) in self._watched else None

    def add_inputs(self, matrix: torch.Tensor, inputs: torch.Tensor, axis: int = 1) -> None:
        """Matrices that take one tensor in a row, as attention's three do, share their moments."""
        if (use := self._use(matrix)) is None:
            return
        use.takes_inputs_last, expert = matrix.stride(axis) == 1, matrix.storage_offset() // matrix.numel()
        rows = inputs.reshape(-1, inputs.shape[-1])
        last, sums = self._last or (rows[:0], rows)
        is_same = (last.data_ptr(), last.shape) == (rows.data_ptr(), rows.shape)
        if not len(rows) or (is_same and use.moments.setdefault(expert, sums) is sums):
            return
        if expert not in use.moments:
            use.moments[expert] = rows.new_zeros(rows.shape[1], rows.shape[1])
        self._last = rows, use.moments[expert].addmm_(rows.T, rows)


def _owner(tensor: torch.Tensor) -> int:
    """The id of the tensor that it is, or is a view of."""
    return id(tensor if tensor._base is None else tensor._base)

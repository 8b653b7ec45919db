"""Records each weight's inputs: their second moments for a matrix, and token counts for an embedding."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# For each matrix product: the positions of the input and the matrix among its arguments, and the matrix's input axis.
_PRODUCTS: dict[object, tuple[int, int, int]] = {
    functional.linear: (0, 1, 1),
    torch.addmm: (1, 2, 0),
    **dict.fromkeys((torch.mm, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__), (0, 1, 0)),
}


class InputStats:
    """What one weight was applied to.

    Attributes:
        moments: The sum of x·xᵀ over the inputs x, by expert. A plain matrix is expert 0.
        input_axis_is_last: True if the weight is laid out as in `Linear`, and False as in `Conv1D`.
        token_counts: For an embedding, how often each row was looked up.
    """

    def __init__(self) -> None:
        self.moments: dict[int, torch.Tensor] = {}
        self.input_axis_is_last = True
        self.token_counts: torch.Tensor | None = None


class InputRecorder(TorchFunctionMode):
    """Collects `InputStats` for the given parameters while it is active.

    It watches torch's operations and not the layers, so it covers `Linear`, `Conv1D`, routers and stacked experts.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._watched = set(map(id, parameters))
        self.stats: dict[int, InputStats] = {}  # By the parameter's id.
        self._previous: tuple[torch.Tensor, torch.Tensor] | None = None  # The last inputs, and their moments.

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        # A result that is only a view of a watched weight, such as its transpose, is not a use of that weight.
        if isinstance(result, torch.Tensor) and _base_id(result) not in self._watched:
            self._record(func, (*args, *kwargs.values()))  # `layer_norm` gets its weights by keyword.
        return result

    def _record(self, func: Callable[..., Any], args: Sequence[Any]) -> None:
        input_position, matrix_position, input_axis = _PRODUCTS.get(func, (0, -1, 0))
        for position, argument in enumerate(args):
            stats = self._stats_of(argument) if isinstance(argument, torch.Tensor) else None
            if stats is None:
                continue
            if position == matrix_position and argument.ndim == 2:
                self.add_inputs(argument, args[input_position], input_axis)
            elif position == 1 and func is torch.bmm:
                for expert_matrix, expert_inputs in zip(argument, args[0], strict=True):
                    self.add_inputs(expert_matrix, expert_inputs, 0)
            elif func is functional.embedding:
                counts = args[0].flatten().bincount(minlength=len(argument))
                stats.token_counts = counts if stats.token_counts is None else stats.token_counts + counts

    def _stats_of(self, tensor: torch.Tensor) -> InputStats | None:
        """Return the statistics of a watched parameter or a view of one, and None for any other tensor."""
        key = _base_id(tensor)
        return self.stats.setdefault(key, InputStats()) if key in self._watched else None

    def add_inputs(self, matrix: torch.Tensor, inputs: torch.Tensor, input_axis: int = 1) -> None:
        """Add `inputs` to the matrix's moments.

        Consecutive matrices with the same input, such as attention's query, key and value, share one tensor of moments.
        """
        stats = self._stats_of(matrix)
        if stats is None:
            return
        stats.input_axis_is_last = matrix.stride(input_axis) == 1
        expert = matrix.storage_offset() // matrix.numel()
        rows = inputs.reshape(-1, inputs.shape[-1])
        if not len(rows):
            return
        if self._previous is not None:
            previous_rows, previous_moments = self._previous
            has_same_input = previous_rows.data_ptr() == rows.data_ptr() and previous_rows.shape == rows.shape
            if has_same_input and stats.moments.setdefault(expert, previous_moments) is previous_moments:
                return
        if expert not in stats.moments:
            stats.moments[expert] = rows.new_zeros(rows.shape[1], rows.shape[1])
        stats.moments[expert].addmm_(rows.T, rows)
        self._previous = rows, stats.moments[expert]


def _base_id(tensor: torch.Tensor) -> int:
    """Return the id of the tensor or, for a view, of the tensor that it is a view of."""
    return id(tensor if tensor._base is None else tensor._base)

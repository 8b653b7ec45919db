"""Finds a model's output layer, and intercepts it so that logits can be computed a tile at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook

from replay_trainer.data.model_kinds import inner_model, model_kind, text_config
from replay_trainer.distributed import is_fsdp_unit, replaced_forward
from replay_trainer.inference.logits import Logits

# The logit that shows a model's scale. It is too small for a cap to matter, and no precision rounds it.
_SMALL_LOGIT = 0.25


@dataclass(frozen=True)
class OutputLayer:
    """A model's logits are cap · tanh(scale · linear(hidden) / cap). `trunk`, if it is known, returns `hidden`."""

    linear: torch.nn.Linear
    trunk: torch.nn.Module | None
    scale: float
    cap: float | None

    def logits(self, hidden: torch.Tensor) -> Logits:
        """Return the logits for these states, not yet computed. A sharded layer's weights must be gathered."""
        return Logits(hidden, self.linear.weight, self.linear.bias, self.scale, self.cap)


@contextmanager
def intercept(
    linear: torch.nn.Linear,
    on_input: Callable[[torch.Tensor], Any] = lambda hidden: hidden,
    stand_in: torch.Tensor | float = 0.0,
) -> Iterator[list[Any]]:
    """Keep the output layer from computing logits, and yield a list that collects its inputs.

    Args:
        on_input: Is called with the hidden states, and the list gets its result.
        stand_in: The logits that the model gets instead, for a single position of each row.
    """
    collected = []

    def forward(hidden: torch.Tensor) -> torch.Tensor:
        collected.append(on_input(hidden))
        if isinstance(stand_in, torch.Tensor):
            return stand_in.to(hidden).expand(len(hidden), 1, -1).clone()
        return hidden.new_full((len(hidden), 1, linear.out_features), stand_in)

    with replaced_forward(linear, forward):
        yield collected


def find_output_layer(model: torch.nn.Module, inputs: Mapping[str, object]) -> OutputLayer | None:
    """Return the model's output layer, or None if the model does more to its result than scale and cap it.

    It tells by giving the model known logits in one forward pass, so under ZeRO-3 and FSDP2 all ranks call it together.
    """
    inner = inner_model(model)
    linear = inner.get_output_embeddings() if hasattr(inner, "get_output_embeddings") else None
    if not (isinstance(linear, torch.nn.Linear) and _is_plain(linear)):
        return None
    trunk = getattr(inner, "base_model", None) if model_kind(model) == "causal" else None
    known = torch.linspace(-50, 50, linear.out_features)
    middle = len(known) // 2
    known[middle] = _SMALL_LOGIT

    trunk_outputs: list[torch.Tensor] = []
    with intercept(linear, stand_in=known) as layer_inputs, ExitStack() as stack:
        if trunk is not None:
            stack.enter_context(trunk.register_forward_hook(lambda _, __, output: trunk_outputs.append(output[0])))
        logits = loss_and_logits(model(**inputs))[1]
    if len(layer_inputs) != 1 or logits is None or logits.shape != (len(layer_inputs[0]), 1, len(known)):
        return None

    hidden = layer_inputs[0]
    given, returned = known.to(hidden.dtype).float(), logits[0, 0].float().cpu()
    rounding = 4 * torch.finfo(hidden.dtype).eps
    cap = getattr(text_config(model), "final_logit_softcapping", None)
    uncapped = returned[middle] if cap is None else (returned[middle] / cap).atanh() * cap
    scale = float(uncapped) / _SMALL_LOGIT
    if abs(scale - 1) <= rounding:
        scale = 1.0
    expected = given * scale if cap is None else (given * scale / cap).tanh() * cap
    if not torch.allclose(returned, expected, rtol=max(rounding, 1e-5)):
        return None
    trunk_feeds_layer = trunk_outputs and torch.equal(trunk_outputs[0].to(hidden.device), hidden)
    return OutputLayer(linear, trunk if trunk_feeds_layer else None, scale, cap)


def _is_plain(linear: torch.nn.Linear) -> bool:
    """Return whether it computes as `nn.Linear` does. A `device_map`'s hook and FSDP2's subclass only move tensors."""
    own_class = type(linear).__bases__[-1] if is_fsdp_unit(linear) else type(linear)
    if own_class is not torch.nn.Linear:
        return False
    if type(getattr(linear, "_hf_hook", None)) is AlignDevicesHook:
        return getattr(linear._old_forward, "__func__", None) is torch.nn.Linear.forward
    return "forward" not in vars(linear)


def loss_and_logits(output: object) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Return those two parts of a model's output, which may be a mapping, a tuple or a tensor."""
    if isinstance(output, Mapping):
        return output.get("loss"), output.get("logits")
    first, second, *_ = (*output, None) if isinstance(output, tuple | list) else (output, None)
    assert isinstance(first, torch.Tensor)
    return (first, second) if first.ndim == 0 else (None, first)


def cache_of(output: Mapping[str, object]) -> dict[str, Any]:
    """Return an output's KV cache as a keyword argument for the next pass. Its name depends on the version."""
    return {name: output[name] for name in ("cache", "past_key_values") if name in output.keys()}  # noqa: SIM118


def all_logits(output: object) -> torch.Tensor | None:
    """Return an output's logits. Those of several heads, as for an answer's start and end, are stacked in axis 1."""
    logits = loss_and_logits(output)[1]
    if logits is not None or not isinstance(output, Mapping):
        return logits
    heads = [value for name, value in output.items() if "logits" in name and isinstance(value, torch.Tensor)]
    if len({head.shape for head in heads}) > 1:
        raise ValueError(f"The model's heads have logits of different shapes, {list(output)}, which is not supported.")
    return torch.stack(heads, 1) if heads else None

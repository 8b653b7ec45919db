"""Finds out, by trying, whether a model's logits are those of one linear layer, at most scaled and capped."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook

from replay_trainer.data.model_kinds import inner_model, model_kind, text_config
from replay_trainer.distributed import computing, is_fsdp_unit

_GAUGE = 0.25  # Too small for a cap to hide the scale, and a power of two, so that no precision rounds it.


@dataclass(frozen=True)
class OutputLayer:
    """The logits are cap · tanh(scale · linear(hidden) / cap). `trunk`, if it is known, returns `hidden`."""

    linear: torch.nn.Linear
    trunk: torch.nn.Module | None
    scale: float
    cap: float | None


def loss_and_logits(output: object) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if isinstance(output, Mapping):
        return output.get("loss"), output.get("logits")
    first, second, *_ = (*output, None) if isinstance(output, tuple | list) else (output, None)
    assert isinstance(first, torch.Tensor)
    return (first, second) if first.ndim == 0 else (None, first)


def cache_of(output: Mapping[str, object]) -> dict[str, Any]:
    """As the next pass takes it. Versions of transformers differ on its name."""
    return {name: output[name] for name in ("cache", "past_key_values") if name in output.keys()}  # noqa: SIM118


def all_logits(output: object) -> torch.Tensor | None:
    """Those of several heads, as for an answer's start and end, are stacked after the batch's dimension."""
    logits = loss_and_logits(output)[1]
    if logits is not None or not isinstance(output, Mapping):
        return logits
    heads = [value for name, value in output.items() if "logits" in name and isinstance(value, torch.Tensor)]
    if len({head.shape for head in heads}) > 1:
        raise ValueError(f"The model's heads have logits of different shapes, {list(output)}, which is not supported.")
    return torch.stack(heads, 1) if heads else None


def _is_plain(linear: torch.nn.Linear) -> bool:
    """A `device_map`'s hook only moves what goes in and out, and FSDP2's subclass the weights. Others may change it."""
    if (type(linear).__bases__[-1] if is_fsdp_unit(linear) else type(linear)) is not torch.nn.Linear:
        return False
    if type(getattr(linear, "_hf_hook", None)) is AlignDevicesHook:
        return getattr(linear._old_forward, "__func__", None) is torch.nn.Linear.forward
    return "forward" not in vars(linear)


def find_output_layer(model: torch.nn.Module, inputs: Mapping[str, object]) -> OutputLayer | None:
    """It takes one forward pass, so under ZeRO-3 and FSDP2 all ranks call it together."""
    inner = inner_model(model)
    linear = inner.get_output_embeddings() if hasattr(inner, "get_output_embeddings") else None
    if not (isinstance(linear, torch.nn.Linear) and _is_plain(linear)):
        return None
    trunk = getattr(inner, "base_model", None) if model_kind(model) == "causal" else None
    ramp = torch.linspace(-50, 50, linear.out_features)
    ramp[len(ramp) // 2] = _GAUGE
    seen: list[torch.Tensor] = []
    trunks: list[torch.Tensor] = []

    def probe(hidden: torch.Tensor) -> torch.Tensor:
        seen.append(hidden)
        return ramp.to(hidden).expand(len(hidden), 1, -1).clone()

    with computing(linear, probe), ExitStack() as stack:
        if trunk is not None:
            stack.enter_context(trunk.register_forward_hook(lambda _, __, output: trunks.append(output[0])))
        logits = loss_and_logits(model(**inputs))[1]
    if len(seen) != 1 or logits is None or logits.shape != (len(seen[0]), 1, len(ramp)):
        return None
    given, found = ramp.to(seen[0].dtype).float(), logits[0, 0].float().cpu()
    cap, rounding = getattr(text_config(model), "final_logit_softcapping", None), 4 * torch.finfo(seen[0].dtype).eps
    gauged = found[len(ramp) // 2]
    scale = float(gauged if cap is None else (gauged / cap).atanh() * cap) / _GAUGE
    scale = 1.0 if abs(scale - 1) <= rounding else scale
    expected = given * scale if cap is None else (given * scale / cap).tanh() * cap
    if not torch.allclose(found, expected, rtol=max(rounding, 1e-5)):
        return None
    return OutputLayer(
        linear, trunk if trunks and torch.equal(trunks[0].to(seen[0].device), seen[0]) else None, scale, cap
    )

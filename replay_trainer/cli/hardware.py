"""Training defaults for a machine without an accelerator."""

import torch


def has_fast_bfloat16() -> bool:
    """Return whether bfloat16 is faster here than float32. On a CPU without instructions for it, it is far slower."""
    if torch.accelerator.is_available():
        return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def cpu_defaults(config_class: type) -> dict[str, object]:
    """Return what to change in one of TRL's configs, whose own defaults suit a GPU. With an accelerator, nothing."""
    if torch.accelerator.is_available():
        return {}
    name = "activation" if hasattr(config_class, "activation_checkpointing") else "gradient"
    return {"use_cpu": True, "bf16": has_fast_bfloat16(), "pad_to_multiple_of": None, f"{name}_checkpointing": False}

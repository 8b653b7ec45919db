"""Weights part of the way from a base model to its fine-tune."""

import os
from typing import cast

import peft
import torch
from transformers import PreTrainedModel

from replay_trainer.config.values import check_number
from replay_trainer.data.model_kinds import inner_model
from replay_trainer.distributed import Ranks
from replay_trainer.distributed.copies import whole_copy
from replay_trainer.evaluate import compatibility
from replay_trainer.files import PathLike, atomic_folder
from replay_trainer.models.checksums import non_finite_weights
from replay_trainer.models.lineage import plain_base
from replay_trainer.models.loading import FoundModel, StoredModel, check_adapter_base, find_model, origins
from replay_trainer.models.location import ADAPTER_CONFIG
from replay_trainer.report.findings import non_finite_weights_fault
from replay_trainer.report.licence import Licence


def interpolate(
    base: torch.nn.Module | PathLike,
    tuned: torch.nn.Module | PathLike,
    weight: float,
    output_dir: PathLike | None = None,
    *,
    adapter_base: PathLike | None = None,
    trust_remote_code: bool = False,
) -> torch.nn.Module:
    """Return a new model with the weights (1 - weight) * base + weight * tuned. The inputs stay as they are.

    Args:
        base, tuned: Models, or their folders or Hub ids. A plain LoRA adapter on `base` gives a scaled adapter, and
            any other adapter is merged into a whole model first.
        weight: From 0, the base model, to 1, the tuned one.
        output_dir: A new or empty folder to save the result in, with the tokenizer of a model given by name.
        adapter_base: The model that an adapter was trained on, where the one that it names has moved.
        trust_remote_code: Allow a model's own code to run.

    Returns:
        The interpolated model, on the CPU if `tuned` was given by name.
    """
    check_number("weight", weight)
    if weight > 1:
        raise ValueError(f"weight must be from 0 (the base model) to 1 (the tuned one), not {weight}.")
    if output_dir is not None and os.path.exists(output_dir) and os.listdir(output_dir):
        raise ValueError(f"{output_dir} is not empty. Choose a new folder, so that no model is overwritten.")
    first = find_model("base", base, None, trust_remote_code, None, adapter_base)
    second = find_model("tuned", tuned, None, trust_remote_code, first, adapter_base)
    check_adapter_base(adapter_base, [first, second])
    if isinstance(first, StoredModel) and isinstance(second, StoredModel):
        compatibility.tokenizers(first, second, None, None, trust_remote_code, False)  # Refuses a lost chat template.
    return _interpolated(first, second, weight, output_dir)


def _interpolated(base: FoundModel, tuned: FoundModel, weight: float, output_dir: PathLike | None) -> torch.nn.Module:
    result = _own_copy(tuned)
    if broken := non_finite_weights(result, Ranks()):
        raise ValueError(f"The tuned model cannot be interpolated. {non_finite_weights_fault(broken)}")
    start = plain_base(base, tuned)
    with torch.no_grad():
        if _is_plain_lora_on(result, start):
            for name, parameter in result.named_parameters():
                if "lora_B" in name or "lora_embedding_B" in name:
                    parameter.mul_(weight)
        else:
            result = result.merge_and_unload() if isinstance(result, peft.PeftModel) else result
            _blend(start, result, weight)
    if output_dir is not None:
        tokenizers = (side.tokenizer() for side in (tuned, base) if isinstance(side, StoredModel))
        with atomic_folder(output_dir) as folder:
            for origin in reversed(origins(tuned) or origins(base)):
                origin.copy_companions(folder)
                if (
                    isinstance(result, peft.PeftModel)
                    and origin.has(ADAPTER_CONFIG)
                    and origin.has("generation_config.json")
                ):
                    result.generation_config.to_json_file(folder / "generation_config.json")
            for part in (result, next((found for found in tokenizers if found is not None), None)):
                if part is not None:
                    cast(PreTrainedModel, part).save_pretrained(folder)
            Licence.of(origins(tuned) + origins(base)).add_to(folder)
    return result


def _own_copy(source: FoundModel) -> torch.nn.Module:
    if isinstance(source, StoredModel):
        return source.load(dtype="auto", device="cpu", merge=False)
    return whole_copy(source)


def _is_plain_lora_on(model: torch.nn.Module, base: torch.nn.Module) -> bool:
    """Whether all that differs from `base` is a product B @ A, which scales with B."""
    config = model.active_peft_config if isinstance(model, peft.PeftModel) else None
    if (
        not isinstance(config, peft.LoraConfig)
        or config.use_dora
        or config.modules_to_save
        or config.trainable_token_indices
    ):
        return False
    frozen = {
        name.replace(".base_layer", ""): value
        for name, value in inner_model(model).state_dict().items()
        if "lora_" not in name
    }
    own = base.state_dict()
    return frozen.keys() == own.keys() and all(
        torch.equal(value, own[name].to(value)) for name, value in frozen.items()
    )


def _blend(base: torch.nn.Module, tuned: torch.nn.Module, weight: float) -> None:
    before, after = base.state_dict(), tuned.state_dict()
    shapes = [{name: value.shape for name, value in side.items()} for side in (before, after)]
    if differing := sorted(name for name in before.keys() | after.keys() if shapes[0].get(name) != shapes[1].get(name)):
        raise ValueError(f"The two models differ in the names or shapes of their weights, such as {differing[:3]}.")
    if any(not parameter.is_floating_point() for parameter in tuned.parameters()):
        raise ValueError("Quantized weights cannot be interpolated. Load both models in a floating-point dtype.")
    # Tied weights appear under two names, and must move once.
    for name, value in {value.data_ptr(): (name, value) for name, value in after.items()}.values():
        if value.is_floating_point():
            wide = torch.promote_types(value.dtype, torch.float32)
            value.copy_(torch.lerp(before[name].to(value.device, wide), value.to(wide), weight))

"""`interpolate`: a weighted average of a base model and its fine-tune."""

import os
from pathlib import Path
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
    base_source = find_model("base", base, None, trust_remote_code, None, adapter_base)
    tuned_source = find_model("tuned", tuned, None, trust_remote_code, base_source, adapter_base)
    check_adapter_base(adapter_base, [base_source, tuned_source])
    if isinstance(base_source, StoredModel) and isinstance(tuned_source, StoredModel):
        # Called for its checks: it raises if the tuned model has lost its chat template.
        compatibility.tokenizers(base_source, tuned_source, None, None, trust_remote_code, False)
    model = _interpolated(base_source, tuned_source, weight)
    if output_dir is not None:
        with atomic_folder(output_dir) as folder:
            _save(model, base_source, tuned_source, folder)
    return model


def _scale_lora_b(model: torch.nn.Module, weight: float) -> None:
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_B" in name:
            parameter.mul_(weight)


def _interpolated(base: FoundModel, tuned: FoundModel, weight: float) -> torch.nn.Module:
    model = tuned.load(dtype="auto", device="cpu", merge=False) if isinstance(tuned, StoredModel) else whole_copy(tuned)
    if broken := non_finite_weights(model, Ranks()):
        raise ValueError(f"The tuned model cannot be interpolated. {non_finite_weights_fault(broken)}")
    base_model = plain_base(base, tuned)
    with torch.no_grad():
        if _is_plain_lora_on(model, base_model):
            _scale_lora_b(model, weight)
        else:
            if isinstance(model, peft.PeftModel):
                model = model.merge_and_unload()
            _blend(base_model, model, weight)
    return model


def _save(model: torch.nn.Module, base: FoundModel, tuned: FoundModel, folder: Path) -> None:
    """Save the model, with the tokenizer, licence and other files that came with the two it was made from."""
    for origin in reversed(origins(tuned) or origins(base)):
        origin.copy_companions(folder)
        if isinstance(model, peft.PeftModel) and origin.has(ADAPTER_CONFIG) and origin.has("generation_config.json"):
            model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizers = (source.tokenizer() for source in (tuned, base) if isinstance(source, StoredModel))
    tokenizer = next((tokenizer for tokenizer in tokenizers if tokenizer is not None), None)
    cast(PreTrainedModel, model).save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    Licence.of(origins(tuned) + origins(base)).add_to(folder)


def _is_plain_lora_on(model: torch.nn.Module, base: torch.nn.Module) -> bool:
    """Return whether the model differs from `base` only by LoRA's products B @ A, which scale with B."""
    config = model.active_peft_config if isinstance(model, peft.PeftModel) else None
    if not isinstance(config, peft.LoraConfig):
        return False
    if config.use_dora or config.modules_to_save or config.trainable_token_indices:
        return False
    frozen = {
        name.replace(".base_layer", ""): value
        for name, value in inner_model(model).state_dict().items()
        if "lora_" not in name
    }
    base_weights = base.state_dict()
    if frozen.keys() != base_weights.keys():
        return False
    return all(torch.equal(value, base_weights[name].to(value)) for name, value in frozen.items())


def _blend(base: torch.nn.Module, tuned: torch.nn.Module, weight: float) -> None:
    """Set the weights of `tuned`, in place, to (1 - weight) * base + weight * tuned."""
    base_weights, tuned_weights = base.state_dict(), tuned.state_dict()
    base_shapes = {name: value.shape for name, value in base_weights.items()}
    tuned_shapes = {name: value.shape for name, value in tuned_weights.items()}
    differing = sorted(name for name in base_shapes | tuned_shapes if base_shapes.get(name) != tuned_shapes.get(name))
    if differing:
        raise ValueError(f"The two models differ in the names or shapes of their weights, such as {differing[:3]}.")
    if any(not parameter.is_floating_point() for parameter in tuned.parameters()):
        raise ValueError("Quantized weights cannot be interpolated. Load both models in a floating-point dtype.")
    # Tied weights appear under two names, and must move once.
    names_by_address = {value.data_ptr(): name for name, value in tuned_weights.items()}
    for name in names_by_address.values():
        value = tuned_weights[name]
        if value.is_floating_point():
            dtype = torch.promote_types(value.dtype, torch.float32)
            value.copy_(torch.lerp(base_weights[name].to(value.device, dtype), value.to(dtype), weight))

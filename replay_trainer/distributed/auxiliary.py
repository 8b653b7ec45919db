"""Sharding an auxiliary model, such as a teacher, as its weights are loaded. This uses FSDP2 under every engine."""

from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from replay_trainer.distributed.copies import Readers


def shardable_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the model's layers: its `_no_split_modules`, or else the members of its outermost `ModuleList`s.

    A layer that shares a weight with a module outside it is left out, since it could not be gathered on its own.
    """
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}

    def candidates(parent: torch.nn.Module) -> Iterator[torch.nn.Module]:
        for module in parent.children():
            if names:
                is_block = any(cls.__name__ in names for cls in type(module).__mro__)  # FSDP2 makes a subclass.
            else:
                is_block = isinstance(parent, torch.nn.ModuleList) and not isinstance(module, torch.nn.ModuleList)
            if is_block:
                yield module
            else:
                yield from candidates(module)

    def count_uses(module: torch.nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    model_uses = count_uses(model)
    blocks = []
    for block in candidates(model):
        block_uses = count_uses(block)
        if block_uses and all(model_uses[key] == count for key, count in block_uses.items()):
            blocks.append(block)
    return blocks


def fill_and_shard(
    hollow: torch.nn.Module, weights: Readers, device: torch.device, policy: MixedPrecisionPolicy
) -> torch.nn.Module:
    """Load `weights` into a `empty_copy` and shard it block by block. Return the same model.

    At most one block, plus the weights outside all blocks, is unsharded at any time.
    """
    mesh = DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), device.type)
    unfilled = {id(parameter): name for name, parameter in hollow.named_parameters()}
    for module in (*shardable_blocks(hollow), hollow):
        for parameter in module.parameters():
            if id(parameter) in unfilled:
                read = weights[unfilled.pop(id(parameter))]
                parameter.data = torch.atleast_1d(read().to(device))  # FSDP2 does not support scalars.
        quantized = {parameter for parameter in module.parameters() if not parameter.is_floating_point()}
        # The root stays gathered after a forward pass, so that the tiled loss can read the output layer.
        fully_shard(
            module, mesh=mesh, mp_policy=policy, reshard_after_forward=module is not hollow, ignored_params=quantized
        )
    if hasattr(hollow, "generate"):  # PEFT's `generate` bypasses the root module's forward.
        register_fsdp_forward_method(hollow, "generate")
    return hollow

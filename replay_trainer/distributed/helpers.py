"""Helper models, such as a teacher, sharded as they are filled. FSDP2 runs them under any engine."""

from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from replay_trainer.distributed.copies import Readers


def blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Its layers: the modules that it says must not be split, or else those in its outermost lists.

    One that shares a weight with anything outside it is not a block, since it could not be gathered alone.
    """
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}

    def within(parent: torch.nn.Module) -> Iterator[torch.nn.Module]:
        for module in parent.children():
            is_listed = isinstance(parent, torch.nn.ModuleList) and not isinstance(module, torch.nn.ModuleList)
            is_named = any(cls.__name__ in names for cls in type(module).__mro__)  # FSDP2 makes a subclass.
            yield from [module] if (is_named if names else is_listed) else within(module)

    def uses(module: torch.nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in within(model) if (own := uses(block)) and all(everywhere[i] == own[i] for i in own)]


def fill_and_shard(
    hollow: torch.nn.Module, weights: Readers, device: torch.device, policy: MixedPrecisionPolicy
) -> torch.nn.Module:
    """Only one block, and what lies outside all blocks, is ever whole."""
    mesh = DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), device.type)
    waiting = {id(parameter): name for name, parameter in hollow.named_parameters()}
    for module in (*blocks_of(hollow), hollow):
        for parameter in module.parameters():
            if id(parameter) in waiting:  # FSDP2 takes no scalars.
                parameter.data = torch.atleast_1d(weights[waiting.pop(id(parameter))]().to(device))
        packed = {parameter for parameter in module.parameters() if not parameter.is_floating_point()}
        # The output layer stays gathered after a pass, for whoever applies it a tile at a time.
        fully_shard(
            module, mesh=mesh, mp_policy=policy, reshard_after_forward=module is not hollow, ignored_params=packed
        )
    if hasattr(hollow, "generate"):  # PEFT's goes round the outermost forward.
        register_fsdp_forward_method(hollow, "generate")
    return hollow

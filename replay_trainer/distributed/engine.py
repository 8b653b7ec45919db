"""How one trainer's model is spread over the ranks, and helper models that run beside it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import Trainer

from replay_trainer.distributed import Ranks, reshard, uncompiled
from replay_trainer.distributed.copies import copy_to_shard, fetch_from_first_rank, hollow_copy, readers, whole_copy
from replay_trainer.distributed.helpers import fill_and_shard
from replay_trainer.distributed.shards import OptimizerShards
from replay_trainer.scoped import patched
from replay_trainer.versions import check_versions, is_before

ENGINES = {
    "ddp": "DDP",
    "single": "one process",
    "zero1": "ZeRO-1",
    "zero2": "ZeRO-2",
    "zero3": "ZeRO-3",
    "fsdp2": "FSDP2",
}


class Engine:
    """`name` is a key of `ENGINES`.

    With `takes_weights`, the model's parameters cannot be shared with a copy. With `shards_weights`, no rank may have
    room for all of them.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._accelerator = trainer, trainer.accelerator
        accelerator = trainer.accelerator
        self.device: torch.device = trainer.args.device
        self.ranks = Ranks(accelerator.process_index, accelerator.num_processes, accelerator.device)
        self._is_deepspeed, self._is_fsdp = trainer.is_deepspeed_enabled, trainer.is_fsdp_enabled
        self.takes_weights = self._is_deepspeed or self._is_fsdp
        self.name = "fsdp2" if self._is_fsdp else "ddp" if self.ranks.count > 1 else "single"
        if self._is_deepspeed:
            self.name = f"zero{accelerator.state.deepspeed_plugin.zero_stage or 1}"
        self.shards_weights = self.name in ("zero3", "fsdp2")

    @property
    def model(self) -> torch.nn.Module:
        return cast(torch.nn.Module, self._trainer.model)

    @property
    def wrapped(self) -> torch.nn.Module:
        """What training calls."""
        return cast(torch.nn.Module, self._trainer.model_wrapped)

    @property
    def dtype(self) -> torch.dtype | None:
        """What the engine rounds the weights to."""
        return self._accelerator.state.deepspeed_plugin.hf_ds_config.dtype() if self._is_deepspeed else None

    @property
    def precision(self) -> list[object]:
        """What a model's outputs in `ready_to_score` depend on, beside its weights."""
        return [self._accelerator.mixed_precision, self._is_deepspeed and str(self.dtype)]

    @property
    def is_half_precision(self) -> bool:
        args, halves = self._trainer.args, (torch.bfloat16, torch.float16)
        return args.bf16 or args.fp16 or any(found.dtype in halves for found in self.model.parameters())

    @property
    def step_was_skipped(self) -> bool:
        return self._accelerator.optimizer_step_was_skipped

    @property
    def loss_scale(self) -> float:
        """What float16 training multiplies the loss by."""
        if self._is_deepspeed:
            return float(getattr(self._optimizer(), "loss_scale", 1.0))
        return self._accelerator.scaler.get_scale() if self._accelerator.scaler else 1.0

    def autocast(self) -> AbstractContextManager[None]:
        return self._accelerator.autocast()

    def drop_prefetched(self) -> None:
        """After passes that skip a layer. Older versions of ZeRO-3 cannot gather a weight that is still on its way."""
        states = (getattr(parameter, "ds_status", None) for parameter in self.model.parameters())
        if self._trainer.deepspeed is not None and any(state and state.name == "INFLIGHT" for state in states):
            self._trainer.deepspeed.empty_partition_cache()

    def wait_for_all(self) -> None:
        self._accelerator.wait_for_everyone()

    def check_data_parallel(self) -> None:
        """Rows are dealt out one share to a process, and the gradients of their passes are summed."""
        trainer = self._trainer
        check_versions(*["deepspeed"] * self._is_deepspeed)
        if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
            raise ValueError("Tensor, context and sequence parallelism are not supported. Use DDP, ZeRO or FSDP2.")
        if self._is_fsdp and not self._accelerator.is_fsdp2:
            raise ValueError("FSDP version 1 is not supported. Set fsdp_version to 2.")
        if self.name in ("zero1", "zero2") and is_before("deepspeed", "0.19"):
            plugin = self._accelerator.state.deepspeed_plugin
            if plugin.get_value("zero_optimization.offload_optimizer.device", "none") != "none":
                raise ValueError(
                    "Before DeepSpeed 0.19, ZeRO-1 and 2 with an offloaded optimizer lose the gradients of some of a "
                    'step\'s backward passes. Run `pip install "deepspeed>=0.19"`, use ZeRO-3, or turn the offload off.'
                )

    @property
    def _loads_on_first_rank(self) -> bool:
        return self._is_fsdp and bool(self._accelerator.state.fsdp_plugin.cpu_ram_efficient_loading)

    def adopt(self, model: torch.nn.Module) -> None:
        """Make a model that has just been loaded fit to read and to score. All ranks call it together."""
        if self._loads_on_first_rank and not getattr(model, "is_loaded_in_4bit", False):
            fetch_from_first_rank(model, self.ranks)
        for (
            module
        ) in model.modules():  # On some CPUs, bitsandbytes would repack a scored layer so that it cannot train.
            if getattr(module, "support_avx512bf16_for_cpu", False):
                vars(module)["support_avx512bf16_for_cpu"] = False

    def check_start_is_everywhere(self, user: str) -> None:
        """For what runs the starting model itself on every rank, before the engine takes it."""
        if self._loads_on_first_rank:
            raise ValueError(
                f"With FSDP's cpu_ram_efficient_loading only the first rank has the starting model, which {user} needs "
                "on every rank. Set fsdp_cpu_ram_efficient_loading to false."
            )

    def check_saves_whole(self) -> None:
        """For a model that is to be loaded again from what `save_model` writes."""
        state, cause = self._accelerator.state, "Each task starts from the last one's saved model."
        if self._is_fsdp and "FULL" not in str(state.fsdp_plugin.state_dict_type):
            raise ValueError(f"{cause} Set FSDP's state_dict_type to FULL_STATE_DICT.")
        gathers = "stage3_gather_16bit_weights_on_model_save"
        if self.name == "zero3" and not state.deepspeed_plugin.get_value(f"zero_optimization.{gathers}"):
            raise ValueError(f"{cause} Set {gathers} to true.")

    def _optimizer(self) -> torch.optim.Optimizer:
        return cast(torch.optim.Optimizer, self.wrapped.optimizer if self._is_deepspeed else self._trainer.optimizer)

    def shards(self, user: str) -> OptimizerShards:
        return OptimizerShards(self.model, self._optimizer(), self.ranks, user)

    def refresh_master_weights(self) -> None:
        """After the model's weights were set from outside. DeepSpeed steps and saves a copy of its own."""
        if refresh := getattr(self._optimizer(), "refresh_fp32_params", None):
            refresh()

    def write_shards(self) -> None:
        """After the shards were changed outside a step. DeepSpeed has no public call for this, nor types."""
        reshard(self.model)
        optimizer: Any = self._optimizer()
        if self.name == "zero3":
            optimizer._partition_all_parameters()
            for group in range(len(optimizer.fp16_groups)):
                optimizer._reassign_or_swap_out_partitioned_parameters(group)
            optimizer._post_step(set())
        elif self._is_deepspeed:
            optimizer.update_lp_params()

    def gradients_of(self, passes: Sequence[Callable[[], object]], shards: OptimizerShards) -> dict[str, torch.Tensor]:
        """Between steps: each shard's gradient from some backward passes, up to a factor that they all share.

        DeepSpeed has that only within its optimizer's step, so it takes one in which nothing is updated.
        """
        found: dict[str, torch.Tensor] = {}

        def take(optimizer: torch.optim.Optimizer, *_: object, **given: object) -> None:
            for shard in shards.stepping(optimizer, given):
                if shard.has_gradient:
                    found[shard.name] = shard.gradient.float() / shard.gradient_scale

        def step_without_update() -> None:
            self._optimizer().step()
            self._optimizer().zero_grad()

        for backward in passes[:-1]:
            with self.accumulating(is_within_a_step=False):
                backward()
        accelerator = self._accelerator
        with ExitStack() as stack:
            stack.callback(setattr, accelerator, "sync_gradients", accelerator.sync_gradients)
            accelerator.sync_gradients = True
            for optimizer in shards.optimizers if self._is_deepspeed else ():
                stack.enter_context(patched(optimizer, step=partial(take, optimizer)))
            with patched(self.wrapped, step=step_without_update) if self._is_deepspeed else nullcontext():
                passes[-1]()
        if not self._is_deepspeed:
            take(shards.optimizers[0])
            self.model.zero_grad()
        return found

    @contextmanager
    def accumulating(self, is_within_a_step: bool = True) -> Iterator[None]:
        """A backward pass that only adds to the gradients. DeepSpeed would otherwise step inside it.

        DDP is spared a reduction, as Trainer has seen to within `training_step` for all but the last micro-batch.
        FSDP2 is not, since it would keep every gradient whole until the next one.
        """
        accelerator = self._accelerator
        syncing, accelerator.sync_gradients = accelerator.sync_gradients, False
        try:
            if (syncing or not is_within_a_step) and not self.takes_weights:
                with accelerator.no_sync(self.wrapped):
                    yield
            else:
                yield
        finally:
            accelerator.sync_gradients = syncing

    @contextmanager
    def unscaled_gradients(self) -> Iterator[None]:
        """Without float16's loss scale, which is a power of two. The scaler's own `unscale_` works once a step."""
        scale = self.loss_scale
        self._scale_gradients(1 / scale)
        yield
        self._scale_gradients(scale)

    def _scale_gradients(self, factor: float) -> None:
        for parameter in self.model.parameters() if factor != 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    # Helper models. All ranks call these together, before the engine holds the model that is copied.

    @contextmanager
    def ready_to_score(self, model: torch.nn.Module) -> Iterator[torch.nn.Module]:
        """A model on training's device and in its precision, or a copy of it. The model is left as it was."""
        if self.takes_weights:
            yield self.frozen_copy(model)
            return
        home, is_quantized = next(model.parameters()).device, getattr(model, "is_quantized", False)
        is_placed = len(getattr(model, "hf_device_map", None) or ()) > 1 or is_quantized
        # bitsandbytes rounds the biases in its first pass, and the model would then not be known for itself.
        biases = [(found, found.data) for found in model.parameters() if is_quantized and found.ndim == 1]
        try:
            yield model if is_placed else model.to(self.device)
        finally:
            if not is_placed:
                model.to(home)
            for bias, value in biases:
                bias.data = value

    def frozen_copy(self, model: torch.nn.Module) -> torch.nn.Module:
        """Under DeepSpeed and FSDP2 it is ready to score. Otherwise it shares the weights that are frozen."""
        if not self.takes_weights:
            return whole_copy(uncompiled(model), share_frozen=True).requires_grad_(False)
        return self.filled(hollow_copy(uncompiled(model)).requires_grad_(False), model, self.shards_weights)

    def copy_to_train(self, model: torch.nn.Module) -> torch.nn.Module:
        return copy_to_shard(model) if self.shards_weights else whole_copy(model, share_frozen=not self.takes_weights)

    def filled(self, hollow: torch.nn.Module, model: torch.nn.Module, is_sharded: bool) -> torch.nn.Module:
        """With the model's present weights, as the engine rounds them. Sharded ones that train are kept in float32."""
        trains, rounded = {name: found.requires_grad for name, found in hollow.named_parameters()}, self.dtype
        computed = rounded or next((found.dtype for found in hollow.parameters() if found.requires_grad), None)

        def read(name: str, read_whole: Callable[[], torch.Tensor]) -> torch.Tensor:
            whole = self.ranks.from_first(read_whole()) if self._is_deepspeed else read_whole()  # As DeepSpeed does.
            whole = whole.to(self.device, rounded if whole.is_floating_point() else None, copy=True)
            return whole.float() if is_sharded and trains[name] else whole

        weights = {
            name: partial(read, name, found) for name, found in zip(trains, readers(model).values(), strict=True)
        }
        for copied, buffer in zip(hollow.buffers(), model.buffers(), strict=True):
            copied.data = buffer.to(self.device, copy=True)
        if not is_sharded:
            for name, parameter in hollow.named_parameters():
                parameter.data = weights[name]()
            return hollow
        users = self._accelerator.state.fsdp_plugin.mixed_precision_policy if self._is_fsdp else None
        policy = MixedPrecisionPolicy(
            param_dtype=(users and users.param_dtype) or (None if computed == torch.float32 else computed),
            reduce_dtype=torch.float32,
            output_dtype=users and users.output_dtype,
            cast_forward_inputs=bool(users and users.cast_forward_inputs),
        )
        return fill_and_shard(hollow, weights, self.device, policy)

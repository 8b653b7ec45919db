"""One interface to a trainer's parallelism (DDP, ZeRO or FSDP2), and to the auxiliary models that run under it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import Trainer

from replay_trainer.distributed import Ranks, reshard, uncompiled
from replay_trainer.distributed.auxiliary import fill_and_shard
from replay_trainer.distributed.copies import copy_to_shard, empty_copy, fetch_from_first_rank, readers, whole_copy
from replay_trainer.distributed.shards import OptimizerShards, innermost_optimizers
from replay_trainer.scoped import patched
from replay_trainer.versions import check_versions, is_older_than

ENGINES = {
    "ddp": "DDP",
    "single": "one process",
    "zero1": "ZeRO-1",
    "zero2": "ZeRO-2",
    "zero3": "ZeRO-3",
    "fsdp2": "FSDP2",
}


def keep_trainable(model: torch.nn.Module) -> None:
    """Stop bitsandbytes from repacking layers in evaluation, as it does on some CPUs. They could no longer train."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            vars(module)["support_avx512bf16_for_cpu"] = False


class Engine:
    """The data-parallel engine of one trainer.

    Attributes:
        name: A key of `ENGINES`.
        manages_weights: Whether the engine takes over the model's parameters, so that a copy cannot share them.
        shards_weights: Whether the weights are sharded, so that they may not all fit on one rank.
    """

    def __init__(self, trainer: Trainer) -> None:
        accelerator = trainer.accelerator
        self._trainer = trainer
        self._accelerator = accelerator
        self.device: torch.device = trainer.args.device
        self.ranks = Ranks(accelerator.process_index, accelerator.num_processes, accelerator.device)
        self._is_deepspeed = trainer.is_deepspeed_enabled
        self._is_fsdp = trainer.is_fsdp_enabled
        self.manages_weights = self._is_deepspeed or self._is_fsdp
        if self._is_deepspeed:
            self.name = f"zero{accelerator.state.deepspeed_plugin.zero_stage or 1}"
        elif self._is_fsdp:
            self.name = "fsdp2"
        else:
            self.name = "ddp" if self.ranks.count > 1 else "single"
        self.shards_weights = self.name in ("zero3", "fsdp2")

    @property
    def model(self) -> torch.nn.Module:
        return cast(torch.nn.Module, self._trainer.model)

    @property
    def wrapped(self) -> torch.nn.Module:
        """The model inside the engine's wrapper, as the training loop calls it."""
        return cast(torch.nn.Module, self._trainer.model_wrapped)

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that DeepSpeed casts the weights to, or None under other engines."""
        return self._accelerator.state.deepspeed_plugin.hf_ds_config.dtype() if self._is_deepspeed else None

    @property
    def precision(self) -> list[object]:
        """The precision settings that affect a model's outputs in `ready_to_score`."""
        return [self._accelerator.mixed_precision, self._is_deepspeed and str(self.dtype)]

    @property
    def is_half_precision(self) -> bool:
        args = self._trainer.args
        half_dtypes = (torch.bfloat16, torch.float16)
        return args.bf16 or args.fp16 or any(parameter.dtype in half_dtypes for parameter in self.model.parameters())

    @property
    def step_was_skipped(self) -> bool:
        return self._accelerator.optimizer_step_was_skipped

    @property
    def loss_scale(self) -> float:
        """The factor that float16 training multiplies the loss by."""
        if self._is_deepspeed:
            return float(getattr(self._optimizer(), "loss_scale", 1.0))
        return self._accelerator.scaler.get_scale() if self._accelerator.scaler else 1.0

    def autocast(self) -> AbstractContextManager[None]:
        return self._accelerator.autocast()

    def drop_prefetched(self) -> None:
        """Discard ZeRO-3's unfinished prefetches. Call this after forward passes that skip a layer.

        Older versions of ZeRO-3 cannot gather a weight whose prefetch is still in flight.
        """
        states = (getattr(parameter, "ds_status", None) for parameter in self.model.parameters())
        if self._trainer.deepspeed is not None and any(state and state.name == "INFLIGHT" for state in states):
            self._trainer.deepspeed.empty_partition_cache()

    def wait_for_all(self) -> None:
        self._accelerator.wait_for_everyone()

    def check_data_parallel(self) -> None:
        """Raise unless each process trains on its own rows, and the gradients of all backward passes are summed."""
        trainer = self._trainer
        if self._is_deepspeed:
            check_versions("deepspeed")
        if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
            raise ValueError("Tensor, context and sequence parallelism are not supported. Use DDP, ZeRO or FSDP2.")
        if self._is_fsdp and not self._accelerator.is_fsdp2:
            raise ValueError("FSDP version 1 is not supported. Set fsdp_version to 2.")
        if self.name in ("zero1", "zero2") and is_older_than("deepspeed", "0.19"):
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
        """Prepare a freshly loaded model so that every rank can read and evaluate it. Collective."""
        if self._loads_on_first_rank and not getattr(model, "is_loaded_in_4bit", False):
            fetch_from_first_rank(model, self.ranks)
        keep_trainable(model)

    def check_loaded_on_all_ranks(self, user: str) -> None:
        """Raise if only rank 0 has loaded the starting model.

        `user` names the feature that runs that model on every rank before the engine wraps it.
        """
        if self._loads_on_first_rank:
            raise ValueError(
                f"With FSDP's cpu_ram_efficient_loading only the first rank has the starting model, which {user} needs "
                "on every rank. Set fsdp_cpu_ram_efficient_loading to false."
            )

    def check_saves_whole(self) -> None:
        """Raise unless `save_model` writes full weights that can be loaded again."""
        state = self._accelerator.state
        cause = "Each task starts from the last one's saved model."
        if self._is_fsdp and "FULL" not in str(state.fsdp_plugin.state_dict_type):
            raise ValueError(f"{cause} Set FSDP's state_dict_type to FULL_STATE_DICT.")
        gather_option = "stage3_gather_16bit_weights_on_model_save"
        if self.name == "zero3" and not state.deepspeed_plugin.get_value(f"zero_optimization.{gather_option}"):
            raise ValueError(f"{cause} Set {gather_option} to true.")

    def _optimizer(self) -> torch.optim.Optimizer:
        return cast(torch.optim.Optimizer, self.wrapped.optimizer if self._is_deepspeed else self._trainer.optimizer)

    def stepping_optimizers(self) -> list[torch.optim.Optimizer]:
        return innermost_optimizers(self._optimizer())

    def shards(self, user: str) -> OptimizerShards:
        """Return this rank's optimizer shards. `user` is the method to name in an error."""
        return OptimizerShards(self.model, self._optimizer(), self.ranks, user)

    def refresh_master_weights(self) -> None:
        """Update DeepSpeed's float32 master weights, which it steps and saves, after the model's were set directly."""
        if refresh := getattr(self._optimizer(), "refresh_fp32_params", None):
            refresh()

    def write_shards(self) -> None:
        """Copy optimizer shards that were changed outside a step into the model.

        DeepSpeed has no public or typed API for this.
        """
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
        """Run backward passes between optimizer steps, and return each shard's gradient by parameter name.

        The gradients are correct up to one common factor. DeepSpeed exposes them only inside its optimizer's step, so
        it takes a step that updates nothing.
        """
        gradients: dict[str, torch.Tensor] = {}

        def collect(optimizer: torch.optim.Optimizer, *_: object, **step_kwargs: object) -> None:
            for shard in shards.stepping(optimizer, step_kwargs):
                if shard.has_gradient:
                    gradients[shard.name] = shard.gradient.float() / shard.gradient_scale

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
            if self._is_deepspeed:
                for optimizer in shards.optimizers:
                    stack.enter_context(patched(optimizer, step=partial(collect, optimizer)))
                stack.enter_context(patched(self.wrapped, step=step_without_update))
            passes[-1]()
        if not self._is_deepspeed:
            collect(shards.optimizers[0])
            self.model.zero_grad()
        return gradients

    @contextmanager
    def accumulating(self, is_within_a_step: bool = True) -> Iterator[None]:
        """Make backward passes in the block only accumulate gradients. DeepSpeed would otherwise step within them.

        DDP skips its all-reduce. Within `training_step`, Trainer has already arranged that for all but the last
        micro-batch. FSDP2 still reduces, since it would otherwise keep every gradient unsharded until the next
        reduction.
        """
        accelerator = self._accelerator
        syncing = accelerator.sync_gradients
        accelerator.sync_gradients = False
        try:
            if (syncing or not is_within_a_step) and not self.manages_weights:
                with accelerator.no_sync(self.wrapped):
                    yield
            else:
                yield
        finally:
            accelerator.sync_gradients = syncing

    @contextmanager
    def unscaled_gradients(self) -> Iterator[None]:
        """Divide the gradients by float16's loss scale within the block.

        The scale is a power of two, so this is exact. The scaler's own `unscale_` can be called only once per step.
        """
        scale = self.loss_scale
        self._scale_gradients(1 / scale)
        yield
        self._scale_gradients(scale)

    def _scale_gradients(self, factor: float) -> None:
        if factor == 1:
            return
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    # Auxiliary models. These methods are collective, and are called before the engine wraps the model to be copied.

    @contextmanager
    def ready_to_score(self, model: torch.nn.Module) -> Iterator[torch.nn.Module]:
        """Yield the model, or a copy, on the training device and in the training precision. Restore it afterwards."""
        if self.manages_weights:
            yield self.frozen_copy(model)
            return
        original_device = next(model.parameters()).device
        is_quantized = getattr(model, "is_quantized", False)
        is_placed = len(getattr(model, "hf_device_map", None) or ()) > 1 or is_quantized
        # bitsandbytes casts the biases in its first forward pass, which would change the model's checksum.
        biases = [(bias, bias.data) for bias in model.parameters() if is_quantized and bias.ndim == 1]
        try:
            yield model if is_placed else model.to(self.device)
        finally:
            if not is_placed:
                model.to(original_device)
            for bias, value in biases:
                bias.data = value

    def frozen_copy(self, model: torch.nn.Module) -> torch.nn.Module:
        """Return a copy of the model that takes no gradients.

        Under DeepSpeed and FSDP2 the copy is on the training device and in the training precision. Otherwise it shares
        the weights that are already frozen.
        """
        if not self.manages_weights:
            return whole_copy(uncompiled(model), share_frozen=True).requires_grad_(False)
        return self.filled(empty_copy(uncompiled(model)).requires_grad_(False), model, self.shards_weights)

    def copy_to_train(self, model: torch.nn.Module) -> torch.nn.Module:
        """Return a copy of the model for another trainer to train under the same engine."""
        return copy_to_shard(model) if self.shards_weights else whole_copy(model, share_frozen=not self.manages_weights)

    def filled(self, hollow: torch.nn.Module, model: torch.nn.Module, is_sharded: bool) -> torch.nn.Module:
        """Load the model's current weights into its `empty_copy`, cast as the engine casts them, and return the copy.

        With `is_sharded`, FSDP2 shards the copy, and its trainable weights are kept in float32.
        """
        is_trainable = {name: parameter.requires_grad for name, parameter in hollow.named_parameters()}
        engine_dtype = self.dtype
        trainable_dtypes = (parameter.dtype for parameter in hollow.parameters() if parameter.requires_grad)
        compute_dtype = engine_dtype or next(trainable_dtypes, None)

        def read(name: str, read_whole: Callable[[], torch.Tensor]) -> torch.Tensor:
            whole = read_whole()
            if self._is_deepspeed:  # DeepSpeed also starts every rank from rank 0's weights.
                whole = self.ranks.from_first(whole)
            whole = whole.to(self.device, engine_dtype if whole.is_floating_point() else None, copy=True)
            return whole.float() if is_sharded and is_trainable[name] else whole

        named_readers = zip(is_trainable, readers(model).values(), strict=True)
        weights = {name: partial(read, name, read_whole) for name, read_whole in named_readers}
        for copied, buffer in zip(hollow.buffers(), model.buffers(), strict=True):
            copied.data = buffer.to(self.device, copy=True)
        if not is_sharded:
            for name, parameter in hollow.named_parameters():
                parameter.data = weights[name]()
            return hollow
        user_policy = self._accelerator.state.fsdp_plugin.mixed_precision_policy if self._is_fsdp else None
        default_param_dtype = None if compute_dtype == torch.float32 else compute_dtype
        policy = MixedPrecisionPolicy(
            param_dtype=(user_policy and user_policy.param_dtype) or default_param_dtype,
            reduce_dtype=torch.float32,
            output_dtype=user_policy and user_policy.output_dtype,
            cast_forward_inputs=bool(user_policy and user_policy.cast_forward_inputs),
        )
        return fill_and_shard(hollow, weights, self.device, policy)

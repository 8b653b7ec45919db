"""The backend for `transformers.Trainer`, and for subclasses that do not tokenize rows. The others build on it."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import torch
import transformers.trainer
from torch.utils.data import DataLoader
from transformers import DefaultFlowCallback, ProgressCallback, Trainer, TrainerControl, TrainingArguments
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from replay_trainer.data.batching import ForwardPass
from replay_trainer.data.length_grouping import first_row_of_batch, regroup_by_length
from replay_trainer.data.model_kinds import has_checkpointing_on, inner_model, model_kind, sums_its_loss, text_config
from replay_trainer.data.sources import Inputs
from replay_trainer.distributed import declare_direct_use, reshard
from replay_trainer.inference.memory import does_not_fit
from replay_trainer.run.run import Run
from replay_trainer.scoped import patched, private_rng
from replay_trainer.trainers.backends.trainer_rows import TrainerDataBackend
from replay_trainer.training import checkpoints
from replay_trainer.training.backend import HelperTraining
from replay_trainer.training.fused_loss import FusedLoss, is_compiled
from replay_trainer.training.joined_pass import PASS_TOKENS, TEXT_INPUTS, AroundLoss, most_added_tokens
from replay_trainer.versions import check_has

Arguments = TypeVar("Arguments", bound=TrainingArguments)
_MAX_SINGLE_ROW_ZEROS = 3
_STOCK_LOSSES = ("transformers.trainer", "trl.trainer.sft_trainer")
# For grouping by length: the cost of an extra forward pass in tokens, and the multiple that padding rounds up to.
_CPU_GROUPING = (64, 1)
_ACCELERATOR_GROUPING = (PASS_TOKENS, 8)


def copy_args(args: Arguments, **values: object) -> Arguments:
    """Return a copy with these values. `dataclasses.replace` would set up the devices and the engine again."""
    check_has(args, *values)
    args = copy.copy(args)
    vars(args).update(values)
    return args


def model_loss(model: torch.nn.Module, inputs: Inputs, *_: object, **__: object) -> torch.Tensor:
    """A `compute_loss` that returns a language model's own loss."""
    return model(**inputs, use_cache=False).loss


@contextmanager
def explaining_out_of_memory(batch: ForwardPass) -> Iterator[None]:
    """Add the size of a pass on text, and the setting to lower, to an out-of-memory error within the block."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if "input_ids" not in batch.inputs:
            raise
        rows, tokens = len(batch.inputs["input_ids"]), batch.inputs["input_ids"].shape[-1]
        kind, setting = ("replay", "replay_max_length") if all(batch.is_replay) else ("training", "max_length")
        remedy = f"Lower {setting if rows == 1 else f'per_device_train_batch_size or {setting}'}"
        raise does_not_fit(
            error, f"A pass on {rows} {kind} row{'s' * (rows > 1)} of {tokens:,} tokens", remedy
        ) from error


def on_one_device(args: Arguments, device: torch.device) -> Arguments:
    """Return a copy that trains on this device alone, where Trainer would take the first GPU or all of them."""
    return copy_args(args, _setup_devices=device, _n_gpu=int(device.type != "cpu"))


class TransformersBackend(TrainerDataBackend):
    tokenizes_rows: ClassVar[bool] = False
    # The parent's methods and attributes that we rely on. They are not stable API, so their presence is checked.
    needed_methods: ClassVar[tuple[str, ...]] = (
        *("_run_epoch", "_save_checkpoint", "get_batch_samples", "_get_output_dir", "_push_from_checkpoint"),
        *("_remove_unused_columns", "_get_collator_with_removed_columns", "_get_train_sampler", "_prepare_inputs"),
        *("_track_num_input_tokens", "_load_best_model", "get_tp_size", "get_cp_size", "get_sp_size"),
    )
    needed_attributes: ClassVar[tuple[str, ...]] = ("_train_batch_size", "model_accepts_loss_kwargs", "current_flos")

    def __init__(self, trainer: Trainer, hooks: type) -> None:
        super().__init__(trainer, hooks)
        self._single_row_zeros: int | None = 0
        self._needs_probe = self._may_join = False
        self.most_joined_tokens = 0  # How many tokens replay rows may add to a pass of new rows.
        mro = type(trainer).__mro__
        parents = mro[mro.index(hooks) + 1 :]
        for name in self.needed_methods:
            check_has(next((cls for cls in parents if hasattr(cls, name)), parents[0]), name)
        if not hasattr(Trainer, "get_resumed_dataloader"):
            check_has(transformers.trainer, "skip_first_batches")

    def attach(self) -> None:
        check_has(self.trainer, *self.needed_attributes)
        if self.args.n_gpu > 1:
            self._use_one_gpu()
        super().attach()

    def _use_one_gpu(self) -> None:
        """Train on one GPU instead of with nn.DataParallel, whose replicas the hooks cannot follow.

        Gradient accumulation is raised so that steps and passes keep their size.
        """
        count = self.args.n_gpu
        steps = count * self.args.gradient_accumulation_steps
        self.trainer.args = copy_args(self.args, _n_gpu=1, gradient_accumulation_steps=steps)
        self.trainer._train_batch_size = self.args.train_batch_size
        warnings.warn(
            f"This process sees {count} GPUs, but will train on the first alone, with gradient_accumulation_steps="
            f"{steps} so that a step has the same rows. To use them all, start a script with `accelerate launch`, or "
            "in a notebook pass a function that trains to `accelerate.notebook_launcher`.",
            stacklevel=2,
        )

    def patch_batch_skipping(self, skip: Callable[[DataLoader, int], DataLoader]) -> AbstractContextManager[None]:
        """Make a resumed epoch skip batches with `skip`, where Trainer is too old for `get_resumed_dataloader`."""
        if hasattr(Trainer, "get_resumed_dataloader"):
            return nullcontext()
        return patched(transformers.trainer, skip_first_batches=skip)

    @property
    def checkpoints_activations(self) -> bool:
        """Whether activation checkpointing is on. It was named `gradient_checkpointing` before transformers 5.23."""
        asked = (getattr(self.args, f"{name}_checkpointing", False) for name in ("activation", "gradient"))
        return any(asked) or has_checkpointing_on(inner_model(self.model))

    # Training

    def begin(self, may_use_fast_path: bool, may_join_passes: bool) -> None:
        self.fused_loss = None
        self._needs_probe = may_use_fast_path
        self._may_join = may_join_passes
        self.most_joined_tokens = 0
        if self.is_for_trl:  # TRL's losses read the output layer's weight without calling the layer.
            declare_direct_use(self.model, inner_model(self.model).get_output_embeddings())

    @property
    def _has_stock_loss(self) -> bool:
        """Whether the loss is Trainer's or SFTTrainer's own, with no override, smoothing, Liger or compilation."""
        trainer, args = self.trainer, self.args
        is_changed = trainer.compute_loss_func or trainer.label_smoother or args.use_liger_kernel or args.torch_compile
        losses = filter(None, (vars(owner).get("compute_loss") for owner in (trainer, *type(trainer).__mro__)))
        # Look at the module that defines each function, since `functools.wraps` copies `__module__`.
        is_stock = all(getattr(loss, "__globals__", {}).get("__name__") in _STOCK_LOSSES for loss in losses)
        return is_stock and not (is_changed or is_compiled(trainer.model_wrapped) or self.keeps_own_batches)

    def group_by_length(self, step: list[list[ForwardPass]], groups: Sequence[int] | None) -> list[list[ForwardPass]]:
        """Return a step's micro-batches with their rows regrouped by length, if that cannot change the loss.

        The first step's rows are used to probe whether the loss is plain cross-entropy.
        """
        if self._needs_probe and (sample := self._pass_to_probe(step)):
            self._needs_probe = False
            self._probe_fast_path(sample.inputs)
        if self.fused_loss is None or groups is None or self._depends_on_padding:
            return step
        pass_tokens, multiple = _CPU_GROUPING if self.args.device.type == "cpu" else _ACCELERATOR_GROUPING
        # Several ranks must take equally many passes, so no pass is split.
        return regroup_by_length(step, groups, pass_tokens if self.ranks.count == 1 else None, multiple)

    def _pass_to_probe(self, step: list[list[ForwardPass]]) -> ForwardPass | None:
        return step[0][0] if step else None

    @property
    def _depends_on_padding(self) -> bool:
        """Whether results depend on the padded length, as NEFTune's noise and some kinds of RoPE scaling do."""
        rope = str(getattr(text_config(self.model), "rope_parameters", None))
        return bool(self.args.neftune_noise_alpha) or "longrope" in rope or "dynamic" in rope

    def _probe_fast_path(self, sample: Inputs) -> None:
        """Test on one row whether the fused loss can replace the model's, and turn it on if all ranks agree."""
        if not all(self.ranks.gather(self._has_stock_loss and FusedLoss.may_apply(self.model, sample))):
            return
        with private_rng(0), self.engine.autocast():
            fused = FusedLoss.find(self.model, self.on_device(first_row_of_batch(sample)), self.is_for_trl)
        self.engine.drop_prefetched()
        reshard(self.model)
        self.fused_loss = fused if all(self.ranks.gather(fused is not None)) else None
        # Several ranks must take equally many passes, and a router's auxiliary loss would count the replay rows.
        has_router_loss = getattr(text_config(self.model), "output_router_logits", False)
        is_one_accelerator = self.args.device.type != "cpu" and self.engine.name == "single"
        can_join = fused and fused.reader.trunk and not (has_router_loss or self._depends_on_padding)
        if self._may_join and is_one_accelerator and can_join:
            self.most_joined_tokens = most_added_tokens(self)

    def _compute_fused_loss(
        self, fused: FusedLoss, model: torch.nn.Module, inputs: dict[str, Any], batch: ForwardPass
    ) -> torch.Tensor:
        compute = cast(Callable[[], torch.Tensor], partial(Trainer.compute_loss, self.trainer, model, inputs))
        return fused.loss(compute, inputs, batch.share, sum(batch.tokens))

    def train_pass(self, model: torch.nn.Module, batch: ForwardPass, around_loss: AroundLoss | None) -> torch.Tensor:
        """Run the forward and backward pass of one `ForwardPass`, with its loss scaled by `batch.share`.

        This wraps whichever `compute_loss` is in force, so users' losses and models need know nothing of replay. That
        function is told that this pass is the whole step, on a single process. It then returns the pass's mean, whether
        or not the model uses `num_items_in_batch`.
        """
        trainer, compute_loss, share = self.trainer, self._pass_compute_loss, batch.share
        has_only_kl = not share and all(batch.is_replay) and batch.inputs.keys() == TEXT_INPUTS
        if has_only_kl and model_kind(self.model) != "other" and not (self._has_stock_loss or self.couples_rows):
            compute_loss = model_loss  # The user's loss has no weight here, and may need columns that these rows lack.

        def weighted(model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
            def scaled_loss() -> torch.Tensor:
                if fused_loss := self.fused_loss_for(batch):
                    return self._compute_fused_loss(fused_loss, model, inputs, batch)
                # A loss may take the labels out of its inputs, and a mean over no tokens is NaN.
                loss = cast(torch.Tensor, compute_loss(model, copy.copy(inputs), *args, **kwargs))
                if sums_its_loss(self.model):
                    loss = loss / max(sum(batch.tokens), 1)
                if share and len(batch.draws) == 1 and "labels" not in inputs:
                    self._warn_if_single_rows_have_no_loss(loss)
                return loss * share if share else loss.nan_to_num(0, 0, 0) * 0

            return around_loss(scaled_loss, replace(batch, inputs=inputs)) if around_loss else scaled_loss()

        takes_count = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        count = torch.full((), max(sum(batch.tokens), 1), device=self.args.device)
        with (
            patched(trainer, compute_loss=weighted, current_gradient_accumulation_steps=1),
            patched(self.args, average_tokens_across_devices=False),
            self._pass_patches(),
            explaining_out_of_memory(batch),
        ):
            inputs = cast(dict[str, Any], batch.inputs)
            return self._pass_training_step(model, inputs, count if takes_count and "labels" in inputs else None)

    @property
    def _pass_compute_loss(self) -> Callable[..., object]:
        return self.trainer.compute_loss

    def _pass_training_step(
        self, model: torch.nn.Module, inputs: dict[str, Any], count: torch.Tensor | None
    ) -> torch.Tensor:
        return self.parent.training_step(model, inputs, count)

    def _warn_if_single_rows_have_no_loss(self, loss: torch.Tensor) -> None:
        """Warn if the first passes of a single row all have a loss of 0, as with in-batch negatives.

        A hinge loss is often 0 too, so one such pass with a nonzero loss ends the check for good.
        """
        if self._single_row_zeros is not None:
            self._single_row_zeros = self._single_row_zeros + 1 if loss == 0 else None
        if self._single_row_zeros == _MAX_SINGLE_ROW_ZEROS:
            warnings.warn(
                "The loss has been exactly 0 for each row that had a pass to itself, so those rows teach nothing. If "
                "it compares a batch's rows with each other, set whole_batches=True.",
                stacklevel=2,
            )

    def train_parent_pass(
        self, model: torch.nn.Module, batch: ForwardPass, around_loss: AroundLoss, count: torch.Tensor | int | None
    ) -> torch.Tensor:
        """Run the parent's own `training_step` on a batch from its loader, with the methods' hooks around the loss."""
        trainer, compute_loss = self.trainer, self.trainer.compute_loss
        takes_count = (trainer.model_accepts_loss_kwargs and count is not None) or trainer.compute_loss_func is not None
        # Trainer divides the loss by the number of micro-batches, unless `compute_loss` has already done so.
        is_divided = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_divided is None:
            is_divided = takes_count
        weight = batch.weight / (trainer.current_gradient_accumulation_steps if is_divided else 1)

        def with_methods(model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
            compute = cast(Callable[[], torch.Tensor], partial(compute_loss, model, inputs, *args, **kwargs))
            return around_loss(compute, replace(batch, inputs=inputs, weight=weight))

        with patched(trainer, compute_loss=with_methods):
            return self.parent.training_step(model, cast(dict[str, Any], batch.inputs), count)

    def _pass_patches(self) -> AbstractContextManager[None]:
        return nullcontext()

    def count_extra_pass(self, inputs: Inputs) -> None:
        """Add a pass that Trainer's loop did not see to its counts of FLOPs and input tokens."""
        self.trainer.current_flos += self.trainer.floating_point_ops(dict(inputs))
        self.trainer._track_num_input_tokens(inputs)

    def unlogged_pass(self, batch: ForwardPass) -> None:
        self.train_pass(self.engine.wrapped, batch, None)

    # Weights

    def save_weights(self, folder: Path) -> None:
        self.trainer.save_model(str(folder), _internal_call=True)

    def load_weights(self, checkpoint: Path) -> None:
        """Load a checkpoint's weights with Trainer's `_load_best_model`, which knows every engine's format."""
        with patched(self.trainer.state, best_model_checkpoint=str(checkpoint)):
            self.trainer._load_best_model()

    @contextmanager
    def saving_checkpoint(self, trial: object, may_push: Callable[[], bool]) -> Iterator[None]:
        """Wrap Trainer's `_save_checkpoint`, and put off pushing and rotating until the checkpoint is complete.

        Trainer's first rank would otherwise push and delete while the other ranks are still writing.
        """
        trainer, args, save_model = self.trainer, self.args, self.trainer.save_model
        folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        with checkpoints.writing(self, folder), ExitStack() as stack:

            def save_and_hold(output_dir: str, _internal_call: bool) -> None:
                save_model(output_dir, _internal_call=_internal_call)
                # Patched only now, because `save_model` stores the arguments in the checkpoint.
                stack.enter_context(patched(args, push_to_hub=False, save_total_limit=None))

            stack.enter_context(patched(trainer, save_model=save_and_hold))
            yield
        if args.push_to_hub and may_push():
            trainer._push_from_checkpoint(str(folder))
        if args.should_save and args.save_total_limit and args.save_total_limit > 0:
            checkpoints.rotate(folder, trainer.state.best_model_checkpoint, args.save_total_limit)

    def release(self) -> None:
        if self.trainer.deepspeed is not None:
            self.trainer.deepspeed.destroy()
        self.trainer.accelerator.free_memory()

    # Training a helper model, such as RoD's specialist, with the same settings

    def _optimizer_cls_and_kwargs(self) -> tuple[type[torch.optim.Optimizer], dict[str, object]] | None:
        """Return the class and settings of the optimizer that the user gave, if any."""
        if (optimizer := self.trainer.optimizer) is None:
            return self.trainer.optimizer_cls_and_kwargs
        first, accepted = optimizer.param_groups[0], inspect.signature(type(optimizer)).parameters
        settings = {**optimizer.defaults, "lr": first.get("initial_lr", first["lr"])}
        return type(optimizer), {name: value for name, value in settings.items() if name in accepted}

    def recipe(self) -> list[object]:
        losses = (type(self.trainer).compute_loss, self.trainer.compute_loss_func)
        return [
            self._optimizer_cls_and_kwargs(),
            *(getattr(loss, "__qualname__", type(loss).__name__) for loss in losses),
        ]

    def _copy_trainer(self, model: torch.nn.Module, args: TrainingArguments) -> Trainer:
        """Return a copy of the trainer for another model. It keeps overrides and the accelerator, but no callbacks."""
        helper = copy.copy(self.trainer)
        replaced = {"model": model, "model_wrapped": model, "args": args, "control": TrainerControl()}
        cleared = dict.fromkeys(("optimizer", "lr_scheduler", "model_init", "deepspeed", "eval_dataset"))
        callbacks = [DefaultFlowCallback] if args.disable_tqdm else [DefaultFlowCallback, ProgressCallback]
        handler = CallbackHandler(callbacks, model, helper.processing_class, None, None)
        changes = (
            replaced
            | cleared
            | {"callback_handler": handler, "optimizer_cls_and_kwargs": self._optimizer_cls_and_kwargs()}
        )
        check_has(helper, *changes)
        vars(helper).update(changes)
        return helper

    def train_helper(self, job: HelperTraining) -> int:
        off = dict.fromkeys(("eval_on_start", "load_best_model_at_end", "push_to_hub", "dataloader_drop_last"), False)
        args = copy_args(
            self.args,
            max_steps=job.steps,
            eval_strategy=IntervalStrategy.NO,
            save_strategy=SaveStrategy.NO,
            logging_strategy=IntervalStrategy.NO,
            metric_for_best_model=None,
            train_sampling_strategy="random",
            **off,
        )
        helper = self._copy_trainer(job.model, args)
        helper.train_dataset = job.rows
        backend = type(self)(helper, self._hooks)
        vars(helper)["_replay"] = Run.for_helper(backend)
        helper.add_callback(job.callback)

        def create_scheduler(num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> object:
            if helper.lr_scheduler is None or optimizer is not None:
                stepped = cast(torch.optim.Optimizer, optimizer or helper.optimizer)
                helper.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(stepped, lambda step: job.rate(step))
            return helper.lr_scheduler

        with patched(helper, create_scheduler=create_scheduler):
            helper.train()
        job.keep(backend.model)
        backend.release()
        return helper.state.global_step

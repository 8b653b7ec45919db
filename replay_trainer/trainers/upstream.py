"""The private parts of transformers and TRL that we call. `tests/trainers/test_upstream.py` fails if they move."""

import copy
import inspect
import sys
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import datasets
from transformers import DefaultFlowCallback, ProgressCallback, TrainerControl
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_pt_utils import BatchRebalanceSampler

from replay_trainer.data.formats import inner_model
from replay_trainer.data.sources import Collator
from replay_trainer.scoped import patched


def is_sft(trainer: Any) -> bool:
    return is_sft_class(type(trainer))


def is_sft_class(cls: type) -> bool:
    module = sys.modules.get("trl.trainer.sft_trainer")  # No need to import TRL for those who do not use it.
    return module is not None and issubclass(cls, module.SFTTrainer)


def trimming_collator(trainer: Any) -> Collator:
    """The user's collator, given only the columns that `remove_unused_columns` keeps."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def trimmed(trainer: Any, rows: Any) -> Any:
    return trainer._remove_unused_columns(rows) if isinstance(rows, datasets.Dataset) else rows


def row_sampler(trainer: Any) -> Any:
    """The order of the new rows, by `train_sampling_strategy` or by a subclass's own sampler."""
    sampler = trainer._get_train_sampler(trainer.train_dataset)
    if isinstance(sampler, BatchRebalanceSampler) or hasattr(sampler, "num_replicas"):
        raise ValueError(f"Replay deals out the rows itself, so it cannot use a {type(sampler).__name__}.")
    return range(len(trainer.train_dataset)) if sampler is None else sampler


def micro_batch_size(trainer: Any) -> int:
    accelerator = trainer.accelerator
    return trainer._train_batch_size // (accelerator.num_processes if accelerator.split_batches else 1)


def count_extra_pass(trainer: Any, inputs: Any) -> None:
    trainer.current_flos += float(trainer.floating_point_ops(inputs))
    trainer._track_num_input_tokens(inputs)


def unlogged(trainer: Any) -> AbstractContextManager[None]:
    """For passes that are not trained on, which TRL would count among its tokens and running means."""
    if not is_sft(trainer):
        return nullcontext()
    return patched(trainer, _metrics={"train": defaultdict(list)}, _total_train_tokens=0)


def only_labelled_positions(trainer: Any) -> AbstractContextManager[None]:
    """On a CPU, TRL's loss takes the output layer over prompts and padding too. This has it do as on a GPU."""
    if not (is_sft(trainer) and trainer.args.device.type == "cpu"):
        return nullcontext()
    return patched(sys.modules["trl.trainer.utils"], _use_triton=lambda device: True)


def on_device(trainer: Any, inputs: Any) -> Any:
    return trainer._prepare_inputs(dict(inputs))


def load_checkpoint_weights(trainer: Any, checkpoint: str) -> None:
    """As `load_best_model_at_end` does, which knows every engine's checkpoints."""
    with patched(trainer.state, best_model_checkpoint=checkpoint):
        trainer._load_best_model()


def save_weights(trainer: Any, folder: str) -> None:
    """As a checkpoint does: with no card, and no push."""
    trainer.save_model(folder, _internal_call=True)


def run_folder(trainer: Any, trial: Any) -> str:
    return trainer._get_output_dir(trial)


def push_checkpoint(trainer: Any, folder: str) -> None:
    trainer._push_from_checkpoint(folder)


def sft_prepares_rows(trainer: Any) -> bool:
    return is_sft(trainer) and not trainer._skip_prepare_dataset


def sft_formatting_func(trainer: Any) -> Any:
    return trainer._formatting_func


def sft_prepare(
    trainer: Any, rows: Any, tokenizer: Any, args: Any, packing: bool, formatting_func: Any, name: str
) -> Any:
    return trainer._prepare_as_parent(rows, tokenizer, args, packing, formatting_func, name)


def optimizer_recipe(trainer: Any) -> Any:
    """The class and settings of an optimizer that the user gave, if any."""
    if trainer.optimizer is None:
        return trainer.optimizer_cls_and_kwargs
    cls = type(trainer.optimizer)
    settings = {
        **trainer.optimizer.defaults,
        "lr": trainer.optimizer.param_groups[0].get("initial_lr", trainer.optimizer.param_groups[0]["lr"]),
    }
    return cls, {name: value for name, value in settings.items() if name in inspect.signature(cls).parameters}


def twin_trainer(trainer: Any, model: Any, args: Any) -> Any:
    """The same trainer, overrides and accelerator included, for another model and without the user's callbacks."""
    twin = copy.copy(trainer)
    twin.model = twin.model_wrapped = model
    twin.args, twin.control = args, TrainerControl()
    twin.optimizer = twin.lr_scheduler = twin.model_init = twin.deepspeed = twin.eval_dataset = None
    if trainer.optimizer is not None:  # The user's own, which holds the other model's parameters.
        twin.optimizer_cls_and_kwargs = optimizer_recipe(trainer)
    callbacks = [DefaultFlowCallback] + [ProgressCallback] * (not args.disable_tqdm)
    twin.callback_handler = CallbackHandler(callbacks, model, trainer.processing_class, None, None)
    if is_sft(trainer):
        from trl.trainer import add_fused_lm_head

        add_fused_lm_head(inner_model(model), outputs=("log_probs", "entropy", "is_top1"))
        twin._metrics = copy.deepcopy(trainer._metrics)
    return twin


def release(twin: Any) -> None:
    if twin.deepspeed is not None:
        twin.deepspeed.destroy()
    twin.accelerator.free_memory()

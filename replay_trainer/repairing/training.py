"""The brief training that follows the filter. It is a `ReplayTrainer` run, with the base model as its teacher."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from replay_trainer.config.weights import FIRST_TOKEN_FACTOR, REPAIR_TUNED_KL, ReplayWeights
from replay_trainer.data.columns import Row
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.tokenizing import Encoder, PaddingCollator
from replay_trainer.distributed import Ranks, input_device
from replay_trainer.inference.requests import TopK, top_tensors
from replay_trainer.inference.runner import Runner
from replay_trainer.methods.config import ReplayConfig
from replay_trainer.replay.buffer import BufferRows, Entry
from replay_trainer.scoped import private_rng
from replay_trainer.trainers.backends.transformers import on_one_device
from replay_trainer.trainers.standard import ReplayTrainer

NEW_ROWS, OLD_ROWS = 8, 4  # In each step.
_STORED_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """`old_rows` is the number in each step."""

    steps: int
    old_rows: int
    learning_rate: float
    seed: int


class _AfterEachStep(TrainerCallback):
    def __init__(self, call: Callable[[int], None]) -> None:
        self._call = call

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._call(state.global_step)


def with_outputs(model: torch.nn.Module, rows: Sequence[Row], batch_size: int) -> BufferRows:
    """Return the tokenized rows with the model's likeliest tokens, so that it can teach without staying loaded."""
    runner = Runner(model, Encoder.for_model(model, None), batch_size, Ranks())
    answers = runner.answer([TopK(row["input_ids"], row["labels"], _STORED_TOKENS) for row in rows])
    entries = []
    for row, answer in zip(rows, answers, strict=True):
        ids, log_probs, rest = (column.numpy() for column in top_tensors(answer["top"]))
        entries.append(Entry(row, "new", outputs=(ids, log_probs, rest)))
    return BufferRows(entries, has_outputs=True)


def train(
    model: torch.nn.Module,
    base: torch.nn.Module,
    rows: tuple[BufferRows, Sequence[Row]],
    weights: ReplayWeights,
    settings: TrainingSettings,
    work: Path,
    after_step: Callable[[int], None],
) -> None:
    """Train `model` in place: with the KL from the tuned model on new rows, and from `base` on old rows.

    Args:
        rows: The new rows with the tuned model's outputs, and the old rows, all tokenized.
        weights: The weights of the old rows' two losses.
        work: A folder in which the trainer may keep files while it runs.
        after_step: Is called with the number of steps taken so far.
    """
    new, old = rows
    rows_per_step = NEW_ROWS + settings.old_rows
    # A document's first token has no label either, and a chat model's own rows hold a few documents.
    has_prompts = sum(row["labels"][:2] == [IGNORED, IGNORED] for row in old) >= 0.9 * len(old)
    config = ReplayConfig(
        replay_ratio=settings.old_rows / rows_per_step,
        replay_loss_mean="separate",
        lwf_weight=REPAIR_TUNED_KL,
        replay_weight=weights.label,
        replay_kl_weight=weights.kl,
        first_token_weight=FIRST_TOKEN_FACTOR if has_prompts else None,
    )
    device = input_device(model)
    with (
        tempfile.TemporaryDirectory(prefix="_", dir=work) as folder,
        private_rng(settings.seed),
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        warnings.catch_warnings(),
    ):
        # The tune's own rows are trained on, and the repair names the model beneath an adapter by itself.
        warnings.filterwarnings("ignore", "The model is pulled back towards base_model|The starting weights were")
        args = on_one_device(_arguments(model, device, rows_per_step, settings, folder), device)
        trainer = ReplayTrainer(
            model,
            args,
            PaddingCollator(0),
            new,
            callbacks=[_AfterEachStep(after_step)],
            replay_dataset=list(old),
            retention_dataset=False,
            replay_config=config,
            base_model=base,
        )
        for printer in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(printer)
        trainer.train()
        trainer.accelerator.free_memory()


def _arguments(
    model: torch.nn.Module, device: torch.device, rows_per_step: int, settings: TrainingSettings, folder: str
) -> TrainingArguments:
    has_bfloat16_weights = any(weight.dtype == torch.bfloat16 for weight in model.parameters())
    is_on_gpu = device.type == "cuda"
    if is_on_gpu and getattr(model, "supports_gradient_checkpointing", False):
        cast(PreTrainedModel, model).gradient_checkpointing_enable({"use_reentrant": False})
    return TrainingArguments(
        folder,
        max_steps=settings.steps,
        per_device_train_batch_size=rows_per_step,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": settings.steps // 2, "decay_type": "linear"},
        warmup_steps=settings.steps // 16,
        adam_beta1=0.8,
        adam_beta2=0.99,
        bf16=has_bfloat16_weights or (is_on_gpu and torch.cuda.is_bf16_supported()),
        use_cpu=device.type == "cpu",
        seed=settings.seed,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
    )

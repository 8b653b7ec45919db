"""A repair's training: a `ReplayTrainer` run with the base model as the teacher on old rows."""

import math
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import cast

import torch
from torch.utils.data import DataLoader
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    TrainingArguments,
)

from replay_trainer.config.weights import FIRST_TOKEN_FACTOR, REPAIR_TUNED_KL, ReplayWeights
from replay_trainer.data.batching import MixedLoader
from replay_trainer.data.columns import Row
from replay_trainer.data.model_kinds import IGNORED, turn_checkpointing_on
from replay_trainer.data.tokenizing import PaddingCollator
from replay_trainer.distributed import Ranks, input_device
from replay_trainer.distributed.launched import launcher_manages_weights
from replay_trainer.inference.requests import TopK, top_tensors
from replay_trainer.inference.runner import Runner
from replay_trainer.methods.config import ReplayConfig
from replay_trainer.repairing.rounds import Rounds
from replay_trainer.replay.buffer import BufferRows, Entry
from replay_trainer.scoped import private_rng
from replay_trainer.trainers.backends.transformers import on_one_device
from replay_trainer.trainers.standard import ReplayTrainer

NEW_ROWS, OLD_ROWS = 8, 4  # In each step. There are twice as many old ones if half are short.
_NEW_TOKENS = 2048  # A step has fewer new rows if they would hold more tokens than this.
_STORED_TOKENS = 64
_MOST_TOKENS_IN_A_PASS = 4096


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """How a repair trains.

    Attributes:
        steps: The most steps.
        new_rows, old_rows: The number of each in a step.
        weights: The weights of the old rows' two losses.
        is_half_precision: Whether to compute in bfloat16.
    """

    steps: int
    new_rows: int
    old_rows: int
    weights: ReplayWeights
    learning_rate: float
    is_half_precision: bool
    seed: int


def new_rows_per_step(rows: Sequence[Row]) -> int:
    """Return 8, 4 or 2: the most rows like these that a step should have."""
    tokens = fmean(len(row["input_ids"]) for row in rows)
    return next((count for count in (NEW_ROWS, NEW_ROWS // 2) if count * tokens <= _NEW_TOKENS), NEW_ROWS // 4)


def with_outputs(model: Runner, rows: Sequence[Row], shows_progress: bool = False) -> list[Entry]:
    """Return the tokenized rows with the model's likeliest tokens, so that it can teach without staying loaded."""
    requests = [TopK(row["input_ids"], row["labels"], _STORED_TOKENS) for row in rows]
    answers = model.answer(requests, "Storing the tuned model's outputs" if shows_progress else None)
    entries = []
    for row, answer in zip(rows, answers, strict=True):
        ids, log_probs, rest = (column.numpy() for column in top_tensors(answer["top"]))
        entries.append(Entry(row, "new", outputs=(ids, log_probs, rest)))
    return entries


class _RepairTrainer(ReplayTrainer):
    """Leaves out the rows of the steps that an interrupted repair has taken."""

    first_step = 0

    def get_train_dataloader(self) -> DataLoader:
        loader = cast(MixedLoader, super().get_train_dataloader())
        return loader.skip(self.first_step * self.args.gradient_accumulation_steps)


def train(
    model: torch.nn.Module,
    base: torch.nn.Module,
    rows: tuple[Sequence[Entry], Sequence[Row]],
    settings: TrainingSettings,
    rounds: Rounds,
    work: Path,
    ranks: Ranks,
) -> None:
    """Train `model` in place: with the ordinary loss on new rows, and the KL from `base` on old rows.

    Args:
        rows: The new and the old rows, all tokenized. New rows with the tuned model's outputs get its KL too.
        work: A folder in which the trainer may keep files while it runs.
    """
    new, old = rows
    has_outputs = new[0].outputs is not None
    # A document's first token has no label either, and a chat model's own rows hold a few documents.
    has_prompts = sum(row["labels"][:2] == [IGNORED, IGNORED] for row in old) >= 0.9 * len(old)
    config = ReplayConfig(
        replay_ratio=settings.old_rows / (settings.new_rows + settings.old_rows),
        replay_loss_mean="separate",
        lwf_weight=REPAIR_TUNED_KL * has_outputs,
        replay_weight=settings.weights.label,
        replay_kl_weight=settings.weights.kl,
        first_token_weight=FIRST_TOKEN_FACTOR if has_prompts else None,
    )
    longest = max(len(row["input_ids"]) for row in (*old, *(entry.row for entry in new)))
    batch_size, accumulation = _batch_shape(math.ceil((settings.new_rows + settings.old_rows) / ranks.count), longest)
    # One epoch covers the whole run, and no more, so that the rows are trained on equally often.
    rows_in_run = settings.steps * batch_size * accumulation * ranks.count
    epoch = list(islice(cycle(new), -(-rows_in_run * settings.new_rows // (settings.new_rows + settings.old_rows))))
    device = ranks.device or input_device(model)
    _prepare_model(model, device, settings.is_half_precision)
    with (
        tempfile.TemporaryDirectory(prefix="_", dir=work) as folder,
        private_rng(settings.seed),
        torch.cuda.device(device) if device.type == "cuda" and torch.cuda.is_available() else nullcontext(),
        warnings.catch_warnings(),
    ):
        # The tune's own rows are trained on, and the repair names the model beneath an adapter by itself.
        warnings.filterwarnings("ignore", "The model is pulled back towards base_model|The starting weights were")
        args = TrainingArguments(
            folder,
            max_steps=settings.steps - rounds.first_step,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=accumulation,
            learning_rate=settings.learning_rate,
            lr_scheduler_type="constant",
            adam_beta1=0.8,
            adam_beta2=0.99,
            bf16=settings.is_half_precision,
            use_cpu=device.type == "cpu",
            seed=settings.seed,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        trainer = _RepairTrainer(
            model,
            args if ranks.count > 1 or launcher_manages_weights() else on_one_device(args, device),
            PaddingCollator(0),
            BufferRows(epoch, has_outputs),
            replay_dataset=list(old),
            retention_dataset=False,
            replay_config=config,
            methods=[rounds],
            base_model=base,
        )
        trainer.first_step = rounds.first_step
        for printer in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(printer)
        trainer.train()
        rounds.context.backend.release()


def _batch_shape(rows: int, longest: int) -> tuple[int, int]:
    """Return the batch size and the accumulation steps that give a rank so many rows in a step."""
    fitting = (size for size in range(rows, 0, -1) if rows % size == 0 and size * longest <= _MOST_TOKENS_IN_A_PASS)
    batch_size = next(fitting, 1)
    return batch_size, rows // batch_size


def _prepare_model(model: torch.nn.Module, device: torch.device, is_half_precision: bool) -> None:
    """Turn off dropout, which only adds noise to a KL. On an accelerator, recompute activations."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if device.type == "cpu" and is_half_precision and hasattr(model, "set_attn_implementation"):
        cast(PreTrainedModel, model).set_attn_implementation("eager")  # SDPA's backward pass is far slower there.
    if device.type != "cpu":
        turn_checkpointing_on(model)

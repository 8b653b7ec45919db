"""The tiny training runs that `check_method` compares."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.models.llama import LlamaConfig, LlamaForCausalLM

from replay_trainer.data.columns import Row
from replay_trainer.distributed.engine import ENGINES
from replay_trainer.methods.base import Method, engines_of, needs_of, overrides
from replay_trainer.methods.config import ReplayConfig, RoDConfig, SequenceConfig
from replay_trainer.sequence.tasks import Task
from replay_trainer.sequence.training import train_sequence
from replay_trainer.testing import engines
from replay_trainer.trainers.rod import RoDTrainer
from replay_trainer.trainers.standard import ReplayTrainer

Subject = Method | ReplayConfig | SequenceConfig
_WORDS = 48
# Steps of 8 rows. With weight decay there are two groups, and with this epsilon a wrongly scaled gradient shows.
_SETTINGS = {
    "max_steps": 6,
    "save_steps": 4,
    "per_device_train_batch_size": 8,
    "optim": "adamw_torch",
    "learning_rate": 0.01,
    "adam_epsilon": 0.01,
    "weight_decay": 0.1,
    "max_grad_norm": 1.0,
    "data_seed": 0,
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
}


def _model() -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    layers = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": _WORDS, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return LlamaForCausalLM(LlamaConfig(**layers, **tokens, initializer_range=0.3))


def _tokenizer() -> transformers.PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({f"w{index}": index for index in range(_WORDS)}, "w2"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0", eos_token="w1")


def _rows(count: int, seed: int) -> list[Row]:
    """Return rows of unequal lengths, so that a mean of the passes' means differs from the step's mean."""
    rng = random.Random(seed)
    texts = (rng.choices(range(3, _WORDS), k=rng.randint(3, 14)) for _ in range(count))
    return [{"input_ids": ids, "labels": ids} for ids in texts]


class _Stopped(Exception):
    pass


class _StopAfterTheCheckpoint(TrainerCallback):
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step > state.save_steps:
            raise _Stopped


@dataclass(frozen=True)
class Trial:
    """Runs a method in several ways. Each run returns the folder with its model and card.

    Attributes:
        make: Returns a new method, or a config that stands for built-in ones.
        folder: Where the runs' output folders go.
        engine: The engine to train under.
    """

    make: Callable[[], Subject]
    folder: Path
    engine: str = "single"

    def __post_init__(self) -> None:
        if not callable(self.make) or not isinstance(made := self.make(), Subject):
            raise TypeError("make_method must be a function or class that makes a Method, such as `lambda: Mine(0.1)`.")
        if isinstance(made, Method) and made is self.make():
            raise ValueError("make_method must make a new Method at each call, or a resume would prove nothing.")

    def engines(self) -> list[str]:
        """Return the engines that the method, or all of a config's methods, support."""
        if isinstance(made := self.make(), Method):
            return engines_of(made)
        if isinstance(made, ReplayConfig):
            methods = made.with_default_weights(has_self_replay=False).make_methods(has_replay=True)
        else:
            methods = made.make_methods()
        return [name for name in ENGINES if all(name in engines_of(method) for method in methods)]

    @property
    def works_without_sequence(self) -> bool:
        return not isinstance(self.make(), SequenceConfig)

    @property
    def works_without_replay(self) -> bool:
        return isinstance(made := self.make(), Method) and "replay_rows" not in needs_of(made)

    @property
    def acts_between_tasks(self) -> bool:
        made = self.make()
        if isinstance(made, Method):
            return overrides(made, "on_task_start")
        return isinstance(made, SequenceConfig)

    def _options(self, name: str, replays: bool, splits: bool) -> dict[str, Any]:
        """Return a trainer's arguments. `replays` adds replay rows, and `splits` uses gradient accumulation."""
        made, tokenizer = self.make(), _tokenizer()
        settings = _SETTINGS | engines.settings(self.engine) | {"output_dir": str(self.folder / name)}
        if splits:
            settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
        subject: dict[str, object]
        if isinstance(made, Method):
            subject = {"methods": [made]}
        elif isinstance(made, ReplayConfig):
            subject = {"replay_config": made}
        else:
            subject = {"sequence_config": made}
        return {
            **subject,
            "args": engines.arguments(TrainingArguments, **settings),
            "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer),
            "processing_class": tokenizer,
            "replay_dataset": _rows(16, 1) if replays else None,
            "retention_dataset": {"kept": _rows(30, 2)},
        }

    def run(self, name: str, replays: bool = True, resume: Path | None = None, splits: bool = False) -> Path:
        options = self._options(name, replays, splits)
        cls = RoDTrainer if isinstance(options.get("replay_config"), RoDConfig) else ReplayTrainer
        trainer = cls(_model(), train_dataset=_rows(32, 0), **options)
        trainer.train(resume and resume / f"checkpoint-{_SETTINGS['save_steps']}")
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()
        return self.folder / name

    def sequence(self, name: str, count: int = 2, stops: bool = False, splits: bool = False) -> Path:
        tasks = [Task(f"task {index}", _rows(32, 3 + index), _rows(4, 9 + index)) for index in range(count)]
        options = self._options(name, self.works_without_sequence, splits)
        train_sequence(_model(), tasks, callbacks=[_StopAfterTheCheckpoint()] if stops else [], **options)
        return self.folder / name / tasks[-1].name

    def interrupted_sequence(self, name: str) -> Path:
        """Train a sequence in three calls: the first task, the second up to its checkpoint, and the rest."""
        self.sequence(name, 1)
        with suppress(_Stopped):
            self.sequence(name, stops=True)
        return self.sequence(name)

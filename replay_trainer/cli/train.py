"""One process of `replay-trainer sft` or `dpo`. It takes what TRL's scripts take, and trains with protection."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import torch
import trl

from replay_trainer.cli.hardware import cpu_defaults
from replay_trainer.data.loading import load_rows
from replay_trainer.evaluate.slices import Slice
from replay_trainer.methods.config import ReplayConfig
from replay_trainer.models.loading import StoredModel
from replay_trainer.models.location import Location
from replay_trainer.trainers.preference import ReplayDPOTrainer
from replay_trainer.trainers.sft import ReplaySFTTrainer


def _flag(meaning: str) -> Any:
    return field(default=None, metadata={"help": meaning})


@dataclass
class ReplayDataArguments:
    """The data that the commands take beside TRL's."""

    replay_dataset: list[str] | None = _flag(
        "Old rows to replay: files or Hub ids. By default the model writes its own."
    )
    retention_dataset: list[str] | None = _flag(
        "What to check: files, Hub ids, 'standard', or a benchmark such as 'ifeval'."
    )
    target_dataset: str | None = _flag("Held-out rows of the new task, to report on and to evaluate on.")
    target_metric: str | None = _flag("How to score them, such as exact_match. Only for sft.")


def make_parser(command: str) -> trl.TrlParser:
    config = getattr(trl, f"{command.upper()}Config")
    groups = (trl.ScriptArguments, config, trl.ModelConfig, trl.DatasetMixtureConfig, ReplayDataArguments, ReplayConfig)
    parser = trl.TrlParser(groups, prog=f"replay-trainer {command}", allow_abbrev=False)  # type: ignore[arg-type]
    parser.set_defaults_with_config(**cpu_defaults(config))
    return parser


def _as_list(names: str | list[str] | None) -> list[Any]:
    """In YAML, one name may stand for a list of them."""
    return [names] if isinstance(names, str) else list(names or [])


def _check(command: str, script: Any, model: Any, mixture: Any, data: ReplayDataArguments) -> None:
    if not model.model_name_or_path:
        raise ValueError("Give model_name_or_path, the folder or Hub id of the model to train.")
    if not (script.dataset_name or mixture.datasets):
        raise ValueError("Give dataset_name, a file or Hub id with the rows to train on.")
    lora_settings = [name for name in vars(model) if "lora" in name or "dora" in name]
    changed = [name for name in lora_settings if getattr(model, name) != getattr(trl.ModelConfig, name)]
    if changed and not model.use_peft:
        raise ValueError(f"{changed[0]} does nothing without use_peft, and every weight would train. Add use_peft.")
    if data.target_metric and not (data.target_dataset and command == "sft"):
        raise ValueError("target_metric is for sft, with a target_dataset. Give that, or drop it.")


def _load_split(script: Any, mixed: Any, split: str) -> datasets.Dataset | datasets.IterableDataset:
    if mixed is None:
        return load_rows(script.dataset_name, split, config=script.dataset_config, streaming=script.dataset_streaming)
    if split not in mixed:
        raise ValueError(f"The mixture of datasets has no split {split!r}. Set test_split_size or target_dataset.")
    return mixed[split]


def train(command: str, parser: trl.TrlParser, argv: list[str]) -> int:
    """Train, save the model with its card, print the report, and return the verdict's exit code."""
    parsed: Any = parser.parse_args_and_config(argv, fail_with_unknown_args=False)  # The others are the launcher's.
    script, args, model, mixture, data, config = parsed
    _check(command, script, model, mixture, data)
    trust_remote_code = any(getattr(group, "trust_remote_code", False) for group in (args, model))
    revision = None if os.path.isdir(model.model_name_or_path) else model.model_revision
    StoredModel("model_name_or_path", Location(model.model_name_or_path, revision, trust_remote_code))
    loading = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
    loading["trust_remote_code"] = trust_remote_code
    if args.world_size > 1:  # Older versions of TRL would spread each process's model over all the GPUs.
        loading["device_map"] = None
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})

    mixed = trl.get_dataset(mixture) if mixture.datasets else None
    train_rows = _load_split(script, mixed, script.dataset_train_split)
    retention = _as_list(data.retention_dataset)
    eval_rows = None
    if data.target_dataset and command == "sft":
        retention.append(Slice(data.target_dataset, metric=data.target_metric, target=True))
    if data.target_dataset and (command == "dpo" or args.eval_strategy != "no"):
        eval_rows = load_rows(data.target_dataset)
    elif args.eval_strategy != "no":
        eval_rows = _load_split(script, mixed, script.dataset_test_split)
    replay = _as_list(data.replay_dataset)
    if not replay and (config.replay_ratio or config.replay_kl_weight):
        replay = ["self"]

    trainer_class: Any = ReplaySFTTrainer if command == "sft" else ReplayDPOTrainer
    trainer = trainer_class(
        model=model.model_name_or_path,
        args=args,
        train_dataset=train_rows,
        eval_dataset=eval_rows,
        quantization_config=trl.get_quantization_config(model),
        peft_config=trl.get_peft_config(model),
        replay_dataset=replay or None,
        retention_dataset=retention or None,
        replay_config=config,
    )
    if script.ignore_bias_buffers:  # DDP cannot broadcast them.
        buffers = trainer.model.named_buffers()
        trainer.model._ddp_params_and_buffers_to_ignore = [name for name, one in buffers if one.dtype == torch.bool]
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.create_model_card(model_name=Path(args.output_dir).name)
    trainer.save_model()  # With push_to_hub it also pushes, unless the model has failed.
    if trainer.has_retention_report:
        trainer.accelerator.print(trainer.retention_report())
    trainer.accelerator.print(f"\nThe model and its card are in {args.output_dir}.")
    trainer.accelerator.wait_for_everyone()  # On a CPU, a rank that exits straight after a collective can abort.
    return int(trainer.exit_code)

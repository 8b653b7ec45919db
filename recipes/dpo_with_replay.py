"""Tune on preferences with replay, print what was lost, and write the model and its card.

    accelerate launch recipes/dpo_with_replay.py --dataset_name pairs.jsonl --target_dataset pairs.test.jsonl \\
        --replay_dataset general.jsonl --retention_dataset held_out.jsonl --replay_ratio 0.125 --replay_kl_weight 1

A pair has a `prompt`, and a `chosen` and a `rejected` answer. It takes TRL's flags and those of `ReplayConfig`, or
`--config FILE.yaml`. Without `--replay_dataset` the model writes its own rows. `--replay_ratio 0` only measures.
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from trl import DPOConfig, TrlParser

from replay_trainer import ReplayConfig, ReplayDPOTrainer, load_rows

DEFAULTS = {"output_dir": "outputs/dpo_with_replay"}
if not torch.cuda.is_available():
    DEFAULTS |= {"use_cpu": True, "bf16": False}
    DEFAULTS[f"{'activation' if hasattr(DPOConfig, 'activation_checkpointing') else 'gradient'}_checkpointing"] = False


@dataclass
class DataArguments:
    dataset_name: str = field(metadata={"help": "The pairs to learn from."})
    retention_dataset: list[str] = field(metadata={"help": "Files, Hub ids or 'standard'."})
    target_dataset: str | None = field(default=None, metadata={"help": "Held-out pairs."})
    replay_dataset: list[str] | None = field(default=None, metadata={"help": "Files, Hub ids or 'self'."})
    model_name_or_path: str = field(default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "To start from."})


def main():
    parser = TrlParser((DataArguments, DPOConfig, ReplayConfig))
    parser.set_defaults_with_config(**DEFAULTS)
    data, training, replay = parser.parse_args_and_config()
    trainer = ReplayDPOTrainer(
        model=data.model_name_or_path,
        args=training,
        train_dataset=load_rows(data.dataset_name),
        eval_dataset=load_rows(data.target_dataset) if data.target_dataset else None,
        replay_dataset=data.replay_dataset,
        retention_dataset=data.retention_dataset,
        replay_config=replay,
    )
    trainer.train(resume_from_checkpoint=training.resume_from_checkpoint)
    trainer.create_model_card(model_name=Path(training.output_dir).name)
    trainer.save_model()
    trainer.accelerator.print(f"{trainer.retention_report()}\n\nThe model and its card are in {training.output_dir}.")
    trainer.accelerator.wait_for_everyone()  # On a CPU, a rank that exits straight after a collective can abort.
    return trainer.exit_code


if __name__ == "__main__":
    if exit_code := main():
        raise SystemExit(exit_code)

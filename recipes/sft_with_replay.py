"""Fine-tune with replay, print what was lost, and write the model and its card.

    python recipes/sft_with_replay.py                    # the bundled example
    python recipes/sft_with_replay.py --replay_ratio 0   # the same without replay
    accelerate launch recipes/sft_with_replay.py --model_name_or_path MODEL --dataset_name new.jsonl
    accelerate launch recipes/sft_with_replay.py --model_name_or_path MODEL --dataset_name new.jsonl \\
        --replay_dataset general.jsonl --retention_dataset held_out.jsonl smoke --max_drop loss=0.05,accuracy=10

It takes TRL's flags, or `--config FILE.yaml`, and exits with the verdict. With no model or data of yours, or with
`--example`, the defaults are the example's. Without `--replay_dataset` the model writes its own
replay rows.
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from datasets import load_dataset
from trl import ModelConfig, ScriptArguments, SFTConfig, TrlParser, get_peft_config, get_quantization_config

from replay_trainer import ReplayConfig, ReplaySFTTrainer, example_path, load_rows
from replay_trainer.evaluate import Slice

DEFAULTS = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "output_dir": "outputs/sft_with_replay"}
if not torch.cuda.is_available():
    # TRL's defaults suit a GPU. Most CPUs are far slower in bfloat16, and have the memory to keep activations.
    DEFAULTS |= {"use_cpu": True, "bf16": False, "pad_to_multiple_of": None}
    DEFAULTS[f"{'activation' if hasattr(SFTConfig, 'activation_checkpointing') else 'gradient'}_checkpointing"] = False

# Route support tickets, answering in JSON. Without replay, the model then answers everything that way.
EXAMPLE = {
    "dataset_name": str(example_path("tickets.train")),
    "retention_dataset": [str(example_path("tickets.test"))],
    "learning_rate": 5e-5,
    "num_train_epochs": 3,
    "per_device_train_batch_size": 4,
    "save_strategy": "no",
}


@dataclass
class DataArguments(ScriptArguments):
    replay_dataset: list[str] | None = field(default=None, metadata={"help": "Files, Hub ids, or the default: 'self'."})
    retention_dataset: list[str] | None = field(default=None, metadata={"help": "Files, Hub ids or 'standard'."})
    target_dataset: str | None = field(
        default=None, metadata={"help": "Held-out rows of the new task, also for evaluation."}
    )
    target_metric: str | None = field(default=None, metadata={"help": "How to score them, such as exact_match."})
    example: bool = field(default=False, metadata={"help": "Run the bundled example on --model_name_or_path."})


def parse(defaults):
    parser = TrlParser((DataArguments, SFTConfig, ModelConfig, ReplayConfig))
    parser.set_defaults_with_config(**defaults)
    data, training, model, replay = parser.parse_args_and_config()
    lora_settings = [name for name in vars(model) if "lora" in name or "dora" in name]
    if not model.use_peft and any(getattr(model, name) != getattr(ModelConfig, name) for name in lora_settings):
        parser.error("TRL's LoRA flags do nothing without --use_peft. Add it, or use --lora_rank.")
    has_own = (
        model.model_name_or_path != DEFAULTS["model_name_or_path"] or data.retention_dataset or data.target_dataset
    )
    if data.dataset_name is None and has_own and not data.example:
        parser.error("Give --dataset_name, the rows to train on. To train on the bundled example's, give --example.")
    if data.target_metric and not data.target_dataset:
        parser.error("--target_metric needs --target_dataset.")
    return data, training, model, replay


def as_list(names):
    """In YAML, one name may stand for a list of them."""
    return [names] if isinstance(names, str) else list(names or [])


def load_split(data, split):
    if data.dataset_config or data.dataset_streaming:
        return load_dataset(data.dataset_name, data.dataset_config, split=split, streaming=data.dataset_streaming)
    return load_rows(data.dataset_name, split)


def main():
    data, training, model, replay = parse(DEFAULTS)
    if data.dataset_name is None:
        data, training, model, replay = parse(DEFAULTS | EXAMPLE)
    if not replay.with_auto_decided(has_other_protection=False).auto:
        data.replay_dataset = as_list(data.replay_dataset) or ["self"]
    loading = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
    loading |= {"device_map": None} if training.world_size > 1 else {}  # Older versions of TRL may not see to that.
    training.model_init_kwargs = loading | (training.model_init_kwargs or {})
    retention = as_list(data.retention_dataset)
    if data.target_dataset:
        retention.append(Slice(data.target_dataset, metric=data.target_metric, target=True))

    held_out = None
    if training.eval_strategy != "no":
        held_out = load_rows(data.target_dataset) if data.target_dataset else load_split(data, data.dataset_test_split)

    trainer = ReplaySFTTrainer(
        model=model.model_name_or_path,
        args=training,
        train_dataset=load_split(data, data.dataset_train_split),
        eval_dataset=held_out,
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
        replay_dataset=data.replay_dataset,
        retention_dataset=retention or None,
        replay_config=replay,
    )
    trainer.train(resume_from_checkpoint=training.resume_from_checkpoint)
    trainer.create_model_card(model_name=Path(training.output_dir).name)
    trainer.save_model()
    if trainer.has_retention_report:
        trainer.accelerator.print(trainer.retention_report())
    trainer.accelerator.print(f"\nThe model and its card are in {training.output_dir}.")
    trainer.accelerator.wait_for_everyone()  # On a CPU, a rank that exits straight after a collective can abort.
    return trainer.exit_code


if __name__ == "__main__":
    if exit_code := main():
        raise SystemExit(exit_code)

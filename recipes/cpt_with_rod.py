"""Continued pretraining on raw text with Replay on Demand: print what was lost, and write the model and its card.

    accelerate launch recipes/cpt_with_rod.py   # the example
    accelerate launch recipes/cpt_with_rod.py --model_name_or_path MODEL --dataset_name new.jsonl \\
        --replay_dataset general.jsonl --retention_dataset held_out.jsonl --target_dataset new.test.jsonl

It takes TRL's flags, or `--config FILE.yaml`, and exits with the verdict. With no model or data of yours, or with
`--example`, it runs the example, which needs no download but the model: it learns generated server logs, and keeps the
prose and code that come with Python.
"""

import random
import sysconfig
from dataclasses import dataclass, field, replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from trl import ModelConfig, SFTConfig, TrlParser, get_peft_config, get_quantization_config

from replay_trainer import RoDConfig, RoDSFTTrainer, load_rows
from replay_trainer.evaluate import Slice

DEFAULTS = {
    "model_name_or_path": "EleutherAI/pythia-14m",
    "output_dir": "outputs/cpt_with_rod",
    "packing": True,
    "packing_strategy": "wrapped",  # Documents end to end, so that no text is cut off.
}
if not torch.cuda.is_available():
    DEFAULTS |= {"use_cpu": True, "bf16": False, "pad_to_multiple_of": None}
    DEFAULTS[f"{'activation' if hasattr(SFTConfig, 'activation_checkpointing') else 'gradient'}_checkpointing"] = False
EXAMPLE = {"max_length": 64, "max_steps": 40, "specialist_max_steps": 40, "learning_rate": 1e-4, "save_strategy": "no"}


@dataclass
class DataArguments:
    dataset_name: str | None = field(default=None, metadata={"help": "The new text: a file, folder or Hub id."})
    replay_dataset: list[str] | None = field(default=None, metadata={"help": "Files or Hub ids to replay from."})
    retention_dataset: list[str] | None = field(default=None, metadata={"help": "Held-out files or Hub ids."})
    target_dataset: str | None = field(default=None, metadata={"help": "Held-out new text."})
    reference_model: str | None = field(default=None, metadata={"help": "By default a specialist is trained first."})
    example: bool = field(default=False, metadata={"help": "Run the example on --model_name_or_path."})


def parse(defaults):
    parser = TrlParser((DataArguments, SFTConfig, ModelConfig, RoDConfig))
    parser.set_defaults_with_config(**defaults)
    data, training, model, rod = parser.parse_args_and_config()
    lora = {name: value for name, value in vars(model).items() if "lora" in name or "dora" in name}
    if not model.use_peft and lora != {name: getattr(ModelConfig, name) for name in lora}:
        parser.error("TRL's LoRA flags do nothing without --use_peft. Add it, or use --lora_rank.")
    if data.dataset_name is None and replace(data, example=False) != DataArguments():
        parser.error("The example brings all its data. To use your own, give --dataset_name too.")
    if data.dataset_name is None and model.model_name_or_path != DEFAULTS["model_name_or_path"] and not data.example:
        parser.error("Give --dataset_name, the text to train on. To train on the example's, give --example.")
    return data, training, model, rod


def example_data():
    """The new rows, replay sources and retention slices."""
    rng = random.Random(0)

    def log_line():
        time = f"{rng.randrange(24):02}:{rng.randrange(60):02}"
        request = f"{rng.choice(['GET', 'PUT'])} /{rng.choice(['cart', 'user', 'stock'])}/{rng.randrange(100)}"
        outcome = f"status={rng.choice([200, 200, 404, 500])} took={rng.randrange(99)}ms"
        return f"{time} node-{rng.choice('abc')} {request} {outcome}"

    logs = [{"text": "\n".join(log_line() for _ in range(4))} for _ in range(430)]
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paragraphs = {part[:400] for topic in topics.values() for part in topic.split("\n\n") if len(part) > 300}
    code = [text[len(text) // 2 :][:400] for path in modules if len(text := path.read_text("utf-8")) > 2000]
    general = {"prose": rng.sample(sorted(paragraphs), len(paragraphs)), "code": code}
    replay = {name: [{"text": text} for text in texts[30:]] for name, texts in general.items()}
    retention = {name: [{"text": text} for text in texts[:30]] for name, texts in general.items()}
    return Dataset.from_list(logs[30:]), replay, retention | {"logs": Slice(logs[:30], target=True)}


def own_data(data):
    target = [Slice(data.target_dataset, target=True)] if data.target_dataset else []
    retention = [data.retention_dataset] if isinstance(data.retention_dataset, str) else data.retention_dataset or []
    return load_rows(data.dataset_name), data.replay_dataset, [*retention, *target] or None


def main():
    data, training, model, rod = parse(DEFAULTS)
    if data.dataset_name is None:
        data, training, model, rod = parse(DEFAULTS | EXAMPLE)
    new, replay, retention = example_data() if data.dataset_name is None else own_data(data)
    training.model_init_kwargs = {
        "revision": model.model_revision,
        "dtype": model.dtype,
        "attn_implementation": model.attn_implementation,
        **({"device_map": None} if training.world_size > 1 else {}),  # Older versions of TRL may not see to that.
        **(training.model_init_kwargs or {}),
    }

    trainer = RoDSFTTrainer(
        model=model.model_name_or_path,
        args=training,
        train_dataset=new,
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
        replay_dataset=replay,
        retention_dataset=retention,
        replay_config=rod,
        reference_model=data.reference_model,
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

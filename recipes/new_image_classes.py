"""Teach an image classifier more classes, print what it lost, and write the model and its card.

    accelerate launch recipes/new_image_classes.py --model_name_or_path MODEL --dataset_name new.jsonl \\
        --target_dataset new.test.jsonl --replay_dataset old.jsonl --retention_dataset old.test.jsonl --replay_ratio 0.5

A row has `image`, the path of one, and `label`, the name of its class. The model may also have no classes yet. It takes
the flags of `TrainingArguments` and `ReplayConfig`. With `--replay_ratio 0` it only measures.
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageClassification, AutoProcessor, TrainingArguments
from trl import TrlParser

from replay_trainer import ReplayConfig, ReplayTrainer, load_rows
from replay_trainer.evaluate import Slice


@dataclass
class DataArguments:
    model_name_or_path: str = field(metadata={"help": "The model to start from."})
    dataset_name: str = field(metadata={"help": "The rows to learn from."})
    target_dataset: str = field(metadata={"help": "Held-out rows like them."})
    retention_dataset: list[str] | None = field(default=None, metadata={"help": "Held-out rows of the old classes."})
    replay_dataset: list[str] | None = field(default=None, metadata={"help": "Rows of the old classes."})
    image_size: int | None = field(default=None, metadata={"help": "In pixels, for a model that takes any."})
    head_learning_rate: float = field(default=3e-3, metadata={"help": "New classes have far to go."})


def with_classes(name, wanted):
    """A new class starts as the mean of the old ones, so it wins no image and the model is as good as it was."""
    config = AutoConfig.from_pretrained(name)
    old = list(config.id2label.values()) if "Classification" in str(config.architectures) else []
    names = dict(enumerate(dict.fromkeys([*old, *wanted])))
    classes = {"id2label": names, "label2id": {label: index for index, label in names.items()}}
    model = AutoModelForImageClassification.from_pretrained(name, **classes, ignore_mismatched_sizes=True)
    if old:
        weights, kept = model.state_dict(), AutoModelForImageClassification.from_pretrained(name).state_dict()
        for key in (key for key in kept if kept[key].shape != weights[key].shape):
            weights[key][: len(old)], weights[key][len(old) :] = kept[key], kept[key].mean(0)
    return model


def main():
    parser = TrlParser((DataArguments, TrainingArguments, ReplayConfig))
    parser.set_defaults_with_config(output_dir="outputs/new_image_classes", remove_unused_columns=False)
    data, training, replay = parser.parse_args_and_config()
    rows, side = load_rows(data.dataset_name), data.image_size
    sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}} if side else {}
    processor = AutoProcessor.from_pretrained(data.model_name_or_path, **sizes)
    model = with_classes(data.model_name_or_path, sorted({row["label"] for row in rows}))

    def collate(rows):
        seen = processor([Image.open(row["image"]).convert("RGB") for row in rows], return_tensors="pt")
        return {**seen, "labels": torch.tensor([model.config.label2id[row["label"]] for row in rows])}

    body = list(model.base_model.parameters())
    head = [weight for weight in model.parameters() if all(weight is not other for other in body)]
    groups = [{"params": body}, {"params": head, "lr": data.head_learning_rate}]
    betas = (training.adam_beta1, training.adam_beta2)
    optimizer = torch.optim.AdamW(groups, training.learning_rate, betas, training.adam_epsilon, training.weight_decay)
    retention = [data.retention_dataset] if isinstance(data.retention_dataset, str) else data.retention_dataset or []
    trainer = ReplayTrainer(
        model=model,
        args=training,
        data_collator=collate,
        train_dataset=rows,
        processing_class=processor,
        optimizers=(optimizer, None),
        replay_dataset=data.replay_dataset,
        retention_dataset=[*retention, Slice(data.target_dataset, target=True)],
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

"""Step time with replay, over the stock trainer's on the same rows mixed beforehand.

python -m benchmarks.step_time DATA
"""

import tempfile
from itertools import islice

import datasets
import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments, default_data_collator
from trl import SFTConfig, SFTTrainer

from benchmarks.common import alternate, blocks, by_name, hardware, load, parser, read, stepper
from replay_trainer import ReplayConfig, ReplaySFTTrainer, ReplayTrainer


def measure(ours, stock, arguments, options, new, replay, settings):
    def make(cls, rows, **more):
        return cls(load(settings.model), arguments, train_dataset=rows, **options, **more)

    def replaying():
        return make(ours, new, replay_dataset=replay, replay_config=ReplayConfig(replay_ratio=0.25))

    batches = islice(replaying().get_train_dataloader(), settings.pairs + 1)
    rows = [ids for passes in batches for batch in passes for ids in batch.inputs["input_ids"].tolist()]
    mixed = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    title = f"{ours.__name__} / {stock.__name__}"
    alternate(title, stepper(replaying()), stepper(make(stock, mixed)), settings.pairs)


def main():
    flags = parser(__doc__)
    flags.add_argument("--model", default="EleutherAI/pythia-14m")
    flags.add_argument("--batch-size", type=int, default=2)
    flags.add_argument("--pairs", type=int, default=60)
    settings = flags.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    new = blocks((row["text"] for row in read(settings.data / "cpt/german_law.train.jsonl")[:200]), tokenizer)
    replay = by_name(read(settings.data / "cpt/replay.jsonl")[::10], "source", tokenizer)
    print(f"{settings.model}, {settings.batch_size} rows of 128 tokens; {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        shared = {
            "output_dir": folder,
            "use_cpu": not torch.cuda.is_available(),
            "max_steps": settings.pairs + 1,
            "per_device_train_batch_size": settings.batch_size,
            "train_sampling_strategy": "sequential",
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        collating = {"data_collator": default_data_collator}
        measure(ReplayTrainer, Trainer, TrainingArguments(**shared), collating, new, replay, settings)
        plain = SFTConfig(**shared, bf16=False, activation_checkpointing=False)
        measure(ReplaySFTTrainer, SFTTrainer, plain, {"processing_class": tokenizer}, new, replay, settings)


if __name__ == "__main__":
    main()

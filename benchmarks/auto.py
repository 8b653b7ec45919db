"""What `auto=True` keeps and costs with no old data, beside plain training, on five tunes.

    python -m benchmarks.auto DATA [TUNE ...] [--work FOLDER] [--split validation]

Each run's result is saved in benchmarks/auto_results as it ends, and is not run again. A time is from the model on disk
to the last step, with the writing of rows and without the reports, over the number of steps.
"""

import json
import shutil
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import datasets
import torch
from transformers import AutoTokenizer, PrinterCallback, TrainingArguments, default_data_collator
from trl import SFTConfig

from benchmarks import suite
from benchmarks.common import Plain, hardware, load, parser, read
from benchmarks.frontier import LARGE, SMALL, Frontier
from benchmarks.frontier_report import markdown, summary
from replay_trainer import ReplayConfig, ReplaySFTTrainer, ReplayTrainer
from replay_trainer.evaluate import Slice, compare
from replay_trainer.files import write_atomically
from replay_trainer.training.monitor import RetentionMonitor

RESULTS = Path(__file__).parent / "auto_results"


class Tune(NamedTuple):
    model: str
    task: str
    rate: float
    epochs: int
    size: int
    step_rows: int
    lora_rank: int | None = None


TUNES = {
    "law_14m": Tune(SMALL, "law", 4e-5, 2, 1600, 16),
    "law_70m": Tune(LARGE, "law", 1.3e-5, 1, 480, 16),
    "banking": Tune(suite.MODEL, "banking", 1e-4, 1, 800, 8),
    "banking_lora": Tune(suite.MODEL, "banking", 6e-4, 1, 800, 8, 16),
    "gsm8k": Tune(suite.MODEL, "gsm8k", 3e-4, 1, 240, 8),
}


def answers(path, column=None):
    rows = (row for row in read(path) if column is None or row[column] == "math")
    return [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in rows]


def rows_and_items(task, data, work, split):
    """GSM8K has no validation rows, and nothing was tuned on it."""
    if task == "law":
        law = Frontier(data, work)
        return law.new, {name: rows for name, rows in law.slices.items() if name.startswith(split)}
    if task == "banking":
        rows = answers(data / "sft/banking.train.jsonl")
        target = Slice(answers(data / f"sft/banking.{split}.jsonl"), metric="greedy_match", target=True)
    else:
        rows = answers(data / "sft/replay.jsonl", "source")
        target = Slice(answers(data / "sft/retention.jsonl", "slice"), metric="loss", target=True)
    return datasets.Dataset.from_list(rows), [
        target,
        "standard:quick" if split == "test" else "standard:validation:quick",
    ]


def train(tune, rows, config, folder):
    """The trainer and its seconds. Its own report is on two rows, since the model is scored afterwards."""
    on_cpu = not torch.cuda.is_available()
    clock, scoring, score = time.process_time if on_cpu else time.perf_counter, [], RetentionMonitor.score

    def timed_score(*args, **kwargs):
        start, found = clock(), score(*args, **kwargs)
        scoring.append(clock() - start)
        return found

    settings = {
        "learning_rate": tune.rate,
        "num_train_epochs": tune.epochs,
        "per_device_train_batch_size": tune.step_rows,
    }
    settings |= {"use_cpu": on_cpu, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    tokenizer, start = AutoTokenizer.from_pretrained(tune.model), clock()
    given = {"train_dataset": rows, "processing_class": tokenizer, "replay_config": config, "methods": [Plain()]}
    given["retention_dataset"] = {"any": [{"text": "One row."}, {"text": "And another."}]}
    with patch.object(RetentionMonitor, "score", timed_score):
        if tune.task == "law":
            trainer = ReplayTrainer(
                load(tune.model), TrainingArguments(folder, **settings), default_data_collator, **given
            )
        else:
            trainer = ReplaySFTTrainer(load(tune.model), SFTConfig(folder, **settings, **suite.PLAINLY), **given)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer, clock() - start - sum(scoring)


def config_for(tune, side, **changes):
    """Both sides train on the same rows, so none is held out."""
    return ReplayConfig(auto=side == "auto", lora_rank=tune.lora_rank, retention_steps=0, **changes)


def trained(name, side, data, work):
    """What the run recorded. It is trained now, unless its folder is there."""
    tune, folder = TUNES[name], work / f"{name}_{side}"
    if not (record := folder / "trained.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # Or rows would be found written.
        rows = rows_and_items(tune.task, data, work, "validation")[0].select(range(tune.size))
        trainer, seconds = train(tune, rows, config_for(tune, side), str(folder))
        trainer.save_model()
        training = trainer.retention_report().training
        found = {key: training.get(key) for key in ("step", "drift", "auto")}
        write_atomically(record, json.dumps(found | {"seconds": seconds, "hardware": hardware()}))
    return json.loads(record.read_text())


def result(name, side, data, work, split):
    tune, training = TUNES[name], trained(name, side, data, work)
    _, items = rows_and_items(tune.task, data, work, split)
    options = {"dtype": "float32", "cache": work / "cache", "progress": False, "merge_adapter": bool(tune.lora_rank)}
    options["batch_size"] = 256 if torch.cuda.is_available() else 32
    report = compare(tune.model, work / f"{name}_{side}", items, **options)
    slices = {key: {"loss": one.score, "drop": one.drop, "high": one.high} for key, one in report.slices.items()}
    target = next(one for key, one in report.slices.items() if one.is_target or key.endswith("target"))
    found = (
        summary({"slices": slices}, split) if tune.task == "law" else {"forgetting": report.overall["accuracy"].drop}
    )
    return found | {
        "base": target.base,
        "target": target.score,
        "drops": {key: round(one["drop"], 3) for key, one in slices.items()},
        **training,
    }


def table(split):
    rows = []
    for name, tune in TUNES.items():
        paths = [RESULTS / f"{name}.{side}.{split}.json" for side in ("plain", "auto")]
        if not all(path.exists() for path in paths):
            continue
        plain, auto = (json.loads(path.read_text()) for path in paths)
        kept = (auto["target"] - auto["base"]) / (plain["target"] - plain["base"])
        pairs = [f"{plain[key]:.3g} and {auto[key]:.3g}" for key in ("forgetting", "target")]
        pace = auto["seconds"] / auto["step"] / (plain["seconds"] / plain["step"])
        removed = 1 - auto["forgetting"] / plain["forgetting"]
        ratios = [f"{removed:.1%}", pairs[1], f"{kept:.1%}", f"{plain['step']} and {auto['step']}", f"{pace:.2f}×"]
        rows.append([f"`{name}`", f"{tune.rate:g}", pairs[0], *ratios])
    return markdown(["Tune", "Rate", "Forgetting", "Removed", "Target", "Gain kept", "Steps", "Time a step"], rows)


def main():
    flags = parser(__doc__)
    flags.add_argument("tunes", nargs="*", default=list(TUNES), help=f"by default all: {', '.join(TUNES)}")
    flags.add_argument("--work", type=Path, default=Path("outputs/auto"), help="for models and caches")
    flags.add_argument("--split", choices=["validation", "test"], default="test")
    given = flags.parse_intermixed_args()
    for name, side in product(given.tunes, ("plain", "auto")):
        if not (path := RESULTS / f"{name}.{side}.{given.split}.json").exists():
            write_atomically(path, json.dumps(result(name, side, given.data, given.work, given.split)) + "\n")
    print(table(given.split))


if __name__ == "__main__":
    main()

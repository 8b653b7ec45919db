"""ACC, BWT, FWT and time for each method on four text-classification tasks in two orders, with pythia-14m.

    python -m benchmarks.sequence DATA [METHOD ...]

Each of a method's settings is run in the first order. The one whose last model has the best validation accuracy is then
run in the second. Each run's result is saved as it ends, and a run that has one is skipped.
"""

import json
import shutil
import time
from pathlib import Path
from statistics import mean

import torch
from datasets import concatenate_datasets
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback, TrainingArguments

from benchmarks.common import hardware, load, parser
from benchmarks.frontier_report import markdown
from replay_trainer import (
    Columns,
    GatedAdapter,
    ReplayConfig,
    ReplayTrainer,
    SequenceConfig,
    Task,
    load_rows,
    train_sequence,
)
from replay_trainer.data.tokenizing import Encoder, PaddingCollator
from replay_trainer.distributed import Ranks
from replay_trainer.evaluate import SequenceResult, Slice
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.evaluate.suite import Suite
from replay_trainer.files import write_atomically
from replay_trainer.inference.runner import Runner

MODEL, ROWS, RATE, EPOCHS = "EleutherAI/pythia-14m", 16, 1e-4, 1
ORDERS = [("dbpedia", "agnews", "trec", "clinc"), ("clinc", "trec", "agnews", "dbpedia")]
BUFFER = {"buffer_size": 120}  # 2% of the 6,000 rows.
ON_THE_UPDATE = {"replay_ratio": 0, "projection_rows": 8}
PATIENCE = 2
# On a CPU, other programs then count for little.
clock = time.perf_counter if torch.cuda.is_available() else time.process_time


def settings(name, values, sequence=None, **config):
    return {f"{value:g}": {"config": config | {name: value}, "sequence": sequence or {}} for value in values}


def rates(values, **sequence):
    return {f"{rate:g}": {"rate": rate, "sequence": sequence} for rate in values}


def combined(epochs, **weights):
    config = {"replay_ratio": 0.25, "ewc_rows": 64, **weights}
    return {"epochs": epochs, "config": config, "sequence": BUFFER | {"buffer_top_k": 32}}


METHODS = {
    "plain": rates([RATE, RATE / 2]),
    "replay": settings("replay_ratio", [0.125, 0.25], BUFFER),
    "der++": settings("replay_kl_weight", [1, 4], BUFFER | {"buffer_top_k": 32}, replay_ratio=0.25),
    "lwf": settings("lwf_weight", [0.3, 1]),
    "ewc": settings("ewc_pull", [0.5, 2], ewc_rows=64),
    "si": settings("ewc_pull", [0.5, 2], ewc_importance="si"),
    "mas": settings("ewc_pull", [0.5, 2], ewc_importance="mas", ewc_rows=64),
    "gem": settings("projection_rows", [8, 24], BUFFER, gradient_projection="gem", replay_ratio=0),
    "a-gem": settings("projection_rows", [8, 24], BUFFER, gradient_projection="agem", replay_ratio=0),
    "gem_update": settings("projection_margin", [0, 0.1], BUFFER, gradient_projection="gem_update", **ON_THE_UPDATE),
    "a-gem_update": settings("projection_margin", [0.1], BUFFER, gradient_projection="agem_update", **ON_THE_UPDATE),
    "hat": rates([30 * RATE, 100 * RATE], hat=True)
    | {"dense": rates([20 * RATE], hat=True, hat_sparsity=0.25)["0.002"]},
    "columns": rates([5 * RATE, 10 * RATE], column_rank=8),
    "der++ewc": {
        "short": combined(1, replay_kl_weight=1, ewc_pull=1),
        "long": combined(3, replay_kl_weight=4, ewc_pull=0.3),
        "longer": combined(5, replay_kl_weight=4, ewc_pull=0.5),
    },
    "joint": rates([RATE]),
}


class Quiet(ReplayTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.remove_callback(PrinterCallback)


class Benchmark:
    def __init__(self, data, work):
        self.folder, self.work, self.tokenizer = data / "sequence", work, AutoTokenizer.from_pretrained(MODEL)
        self.encoder = Encoder(self.tokenizer, "causal")

    def slice(self, name, split):
        return Slice(self.folder / f"{name}.{split}.jsonl", metric="greedy_match")

    def rows(self, name):
        rows = load_rows(self.folder / f"{name}.train.jsonl")
        return rows.map(self.encoder.encode, remove_columns=rows.column_names)

    def accuracy(self, model, split, names=ORDERS[0]):
        suite = Suite(load_slices({name: self.slice(name, split) for name in names}), ItemMaker(self.encoder, None, 1))
        scores = suite.judge(Runner(model, self.encoder, 32, Ranks()).answer(suite.requests))
        return [100 * mean(found.values) for found in scores.values()]

    def arguments(self, folder, arm, **changes):
        shared = {"per_device_train_batch_size": ROWS, "num_train_epochs": arm.get("epochs", EPOCHS), "seed": 0}
        shared |= {"learning_rate": arm.get("rate", RATE), "warmup_steps": 10, "logging_strategy": "no"}
        shared |= {"train_sampling_strategy": "group_by_length"}
        shared |= {"use_cpu": not torch.cuda.is_available(), "save_strategy": "no", "disable_tqdm": True}
        return TrainingArguments(str(folder), **shared | changes)

    def sequence(self, name, arm, order):
        folder, config, start = self.work / name, SequenceConfig(**arm["sequence"]), clock()
        result = train_sequence(
            MODEL,
            [Task(task, self.rows(task), self.slice(task, "test")) for task in order],
            self.arguments(folder, arm),
            replay_config=ReplayConfig(auto=False, **arm.get("config", {})),
            sequence_config=config,
            trainer_class=Quiet,
            data_collator=PaddingCollator(0),
        ).sequence
        seconds = clock() - start
        if config.column_rank or config.hat:
            models = GatedAdapter(folder) if config.hat else Columns(folder)
            validation = [self.accuracy(models.use(task), "validation", [task])[0] for task in order]
        else:
            validation = self.accuracy(load(folder / order[-1]), "validation")
        figures = {"matrix": result.matrix, "base": result.base, "tasks": result.tasks}
        return {"validation": mean(validation), "seconds": seconds, **figures}

    def joint(self, name, arm):
        """All the rows together, halving the rate after each epoch that is not the best, until two in a row are not."""
        benchmark, history = self, []

        class Stopping(TrainerCallback):
            def on_epoch_end(self, args, state, control, model, lr_scheduler, **_):
                start = clock()
                scores = {split: mean(benchmark.accuracy(model, split)) for split in ("validation", "test")}
                history.append(scores | {"scoring": clock() - start})
                since = len(history) - 1 - history.index(max(history, key=lambda epoch: epoch["validation"]))
                lr_scheduler.base_lrs = [rate / (2 if since else 1) for rate in lr_scheduler.base_lrs]
                control.should_training_stop = since >= PATIENCE

        args = self.arguments(self.work / name, arm, num_train_epochs=30, lr_scheduler_type="constant_with_warmup")
        rows, start = concatenate_datasets([self.rows(task) for task in ORDERS[0]]), clock()
        Quiet(load(MODEL), args, PaddingCollator(0), rows, callbacks=[Stopping]).train()
        best = max(history, key=lambda epoch: epoch["validation"])
        seconds = clock() - start - sum(epoch.pop("scoring") for epoch in history)
        return best | {"seconds": seconds, "epochs": history}


def table(chosen):
    """Each score for the first order and the second. The time is the second's."""
    rows = []
    for method, (setting, runs) in chosen.items():
        cells = [f"{runs[0]['test']:.1f}", "", ""] if method == "joint" else []
        for name, style in {} if cells else {"acc": ".1f", "bwt": "+z.1f", "fwt": "+z.1f"}.items():
            results = (SequenceResult(**{key: run[key] for key in ("tasks", "matrix", "base")}) for run in runs)
            cells.append(" / ".join(format(getattr(result.metrics, name), style) for result in results))
        rows.append([f"`{method}`", setting, *cells, f"{runs[-1]['seconds']:.0f} s"])
    return markdown(["Method", "Setting", "ACC", "BWT", "FWT", "Time"], rows)


def main():
    flags = parser(__doc__)
    flags.add_argument("methods", nargs="*", default=list(METHODS), help=f"by default all: {', '.join(METHODS)}")
    flags.add_argument("--work", type=Path, default=Path("outputs/sequence"), help="for models")
    flags.add_argument("--results", type=Path, default=Path(__file__).parent / "sequence_results")
    given = flags.parse_intermixed_args()
    if unknown := set(given.methods) - METHODS.keys():
        flags.error(f"There is no method {unknown.pop()}.")

    def result(method, setting, order):
        name, arm = f"{method}_{setting}_{order + 1}", METHODS[method][setting]
        if not (path := given.results / f"{name}.json").exists():
            benchmark = Benchmark(given.data, given.work)
            found = benchmark.joint(name, arm) if method == "joint" else benchmark.sequence(name, arm, ORDERS[order])
            write_atomically(path, json.dumps({"arm": arm, "hardware": hardware(), **found}) + "\n")
            shutil.rmtree(given.work / name)
        return json.loads(path.read_text())

    chosen = {}
    for method in given.methods:
        best = max(METHODS[method], key=lambda setting: result(method, setting, 0)["validation"])
        chosen[method] = best, [result(method, best, order) for order in range(1 if method == "joint" else 2)]
    print(table(chosen))


if __name__ == "__main__":
    main()

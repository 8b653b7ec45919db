"""What a repair brings back, what it costs the target, and its time beside the tune's own.

    python -m benchmarks.repair DATA [ARM ...] [--work FOLDER]

Each arm's result is saved in benchmarks/repair_results as it ends, and an arm that has one is skipped. A time is the
CPU's, from models on disk to a saved one. It leaves out the report.
"""

import json
import shutil
import time
from pathlib import Path
from unittest.mock import patch

import datasets
import torch
from transformers import PrinterCallback
from trl import SFTConfig

from benchmarks.common import PLAINLY, Plain, hardware, parser, read
from benchmarks.frontier import SMALL, Frontier
from benchmarks.frontier_report import markdown, summary
from replay_trainer import ReplaySFTTrainer, repair
from replay_trainer.evaluate import Slice
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.files import write_atomically
from replay_trainer.repairing import job
from replay_trainer.report.repair_display import candidate_name

RESULTS = Path(__file__).parent / "repair_results"
# The tune, whether it has old data, and what differs from the defaults. Training alone gets the filter's time too.
ARMS = {
    "law": ("law", True, {}),
    "law_filter_alone": ("law", True, {"distill_steps": 0}),
    "law_training_alone": ("law", True, {"filter_strength": 0, "distill_steps": 44}),
    "law_self": ("law", False, {}),
    "law_self_filter_alone": ("law", False, {"distill_steps": 0}),
    "law_self_training_alone": ("law", False, {"filter_strength": 0, "distill_steps": 44}),
    "banking": ("banking", False, {}),
    "clinc": ("clinc", False, {}),
}
CHAT_MODEL, ROWS_PER_STEP = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
# The data, learning rate and steps of each plain tune of the chat model, in float32.
CHATS = {"banking": ("sft/banking", 1e-4, 250), "clinc": ("sequence/clinc", 4e-4, 30)}


def train_chat(rows, rate, steps, folder):
    args = SFTConfig(
        str(folder),
        learning_rate=rate,
        max_steps=steps,
        per_device_train_batch_size=ROWS_PER_STEP,
        max_length=128,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        disable_tqdm=True,
        save_strategy="no",
        **PLAINLY,
    )
    trainer = ReplaySFTTrainer(
        CHAT_MODEL, args, train_dataset=datasets.Dataset.from_list(rows), retention_dataset=False, methods=[Plain()]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()


def tune_once(folder, train):
    """The time that it took."""
    if not (record := folder / "seconds.json").exists():
        start = time.process_time()
        train()
        write_atomically(record, json.dumps(time.process_time() - start))
    return json.loads(record.read_text())


def timed_repair(output, *given, **options):
    shutil.rmtree(output, ignore_errors=True)
    times, compare_all = [time.process_time()], job.compare_all

    def report(*args, **kwargs):
        times.append(time.process_time())
        return compare_all(*args, **kwargs)

    with patch.object(job, "compare_all", report):
        return repair(*given, output_dir=output, progress=False, **options), times[1] - times[0]


def law(name, data, work):
    frontier, (_, has_old, options) = Frontier(data, work), ARMS[name]
    seconds = tune_once(work / "no_replay", lambda: frontier.trained("no_replay"))
    items = {key: Slice(rows, target=key.endswith("target")) for key, rows in frontier.slices.items()}
    old = frontier.replay if has_old else "self"
    report, own = timed_repair(work / name, SMALL, work / "no_replay", frontier.new, old, items, **options)

    def figures(results):
        slices = {key: {"loss": one.score, "drop": one.drop, "high": one.high} for key, one in results.items()}
        return {split: summary({"slices": slices}, split) for split in ("validation", "test")}

    return report, {"time": own / seconds, "before": figures(report.repair.tuned), "after": figures(report.slices)}


def chat(name, data, work):
    task, _, options = ARMS[name]
    stem, rate, steps = CHATS[task]
    rows, test = (read(data / f"{stem}.{split}.jsonl") for split in ("train", "test"))
    rows = rows[: steps * ROWS_PER_STEP]
    if "messages" in rows[0]:
        rows = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in rows]
    folder = work / f"{task}_plain"
    seconds = tune_once(folder, lambda: train_chat(rows, rate, steps, folder))
    items = load_slices({task: Slice(test, metric="greedy_match", target=True)}) + load_slices("smoke")
    report, own = timed_repair(work / f"{name}_repaired", CHAT_MODEL, folder, rows, "self", items, **options)
    sides = {"before": (report.repair.tuned, report.repair.overall), "after": (report.slices, report.overall)}
    figures = {
        side: {"test": {"target": slices[task].score, "forgetting": overall["accuracy"].drop}}
        for side, (slices, overall) in sides.items()
    }
    return report, {"time": own / seconds, "verdict": report.verdict, **figures}


def table(results):
    rows = []
    for name, found in results.items():
        before, after = found["before"]["test"], found["after"]["test"]
        style = "{:.3f}" if name.startswith("law") else "{:.1f}"
        changes = [" to ".join(style.format(one[key]) for one in (before, after)) for key in ("target", "forgetting")]
        further = [style.format(after[key]) if key in after else "" for key in ("worst", "uncovered")]
        removed = 1 - after["forgetting"] / before["forgetting"]
        rows.append([f"`{name}`", found["chosen"], *changes, f"{removed:.1%}", *further, f"{found['time']:.2f}×"])
    return markdown(["Arm", "Chosen", "Target", "Forgetting", "Removed", "Worst slice", "Uncovered", "Time"], rows)


def main():
    flags = parser(__doc__)
    flags.add_argument("arms", nargs="*", default=list(ARMS), help=f"by default all: {', '.join(ARMS)}")
    flags.add_argument("--work", type=Path, default=Path("outputs/repair"), help="for the tuned and repaired models")
    given = flags.parse_intermixed_args()
    for name in (name for name in given.arms if not (RESULTS / f"{name}.json").exists()):
        report, found = (law if ARMS[name][0] == "law" else chat)(name, given.data, given.work)
        candidates = report.repair.candidates
        found |= {"chosen": candidate_name(candidates[report.repair.chosen]), "candidates": candidates}
        write_atomically(RESULTS / f"{name}.json", json.dumps(found | {"hardware": hardware()}) + "\n")
    paths = {name: RESULTS / f"{name}.json" for name in ARMS}
    print(table({name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}))


if __name__ == "__main__":
    main()

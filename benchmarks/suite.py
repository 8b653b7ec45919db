"""Whether the standard suite and drift rank tunes as public items do, and what one budget makes of them.

    python -m benchmarks.suite DATA [--only TUNE ...] [--keep FOLDER]

Each tune is saved in benchmarks/suite_results as it ends, and is not run again. A tune has collapsed if it
has lost half of the suite's score.
"""

import json
import tempfile
from pathlib import Path
from statistics import fmean

import datasets
import torch
from scipy.stats import spearmanr
from transformers import PrinterCallback
from trl import SFTConfig

from benchmarks.common import Plain, hardware, parser, read
from benchmarks.frontier_report import markdown
from replay_trainer import ReplayConfig, ReplaySFTTrainer, example_path
from replay_trainer.evaluate import Slice, compare

MODEL, RESULTS = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parent / "suite_results"
BUDGET = "overall_accuracy=5,accuracy=20"
REPLAY = {"replay_ratio": 0.25, "replay_weight": 0.5, "replay_kl_weight": 3}
_CHECKPOINTING = f"{'activation' if hasattr(SFTConfig, 'activation_checkpointing') else 'gradient'}_checkpointing"
PLAINLY = {_CHECKPOINTING: False, "pad_to_multiple_of": None, "optim": "adamw_torch_fused"}
# The task, the learning rate, steps, rows in a step, and our options.
TUNES = {
    "tickets_plain": ("tickets", 6e-5, 44, 4, {}),
    "banking_plain": ("banking", 2e-4, 40, 8, {}),
    "tickets_replay": ("tickets", 6e-5, 59, 4, REPLAY),
    "trec_2e-5": ("trec", 2e-5, 30, 8, {}),
    "clinc_lora": ("clinc", 5e-4, 30, 8, {"lora_rank": 8}),
    "clinc_1e-4": ("clinc", 1e-4, 30, 8, {}),
    "trec_2e-4": ("trec", 2e-4, 30, 8, {}),
    "law_3e-4": ("law", 3e-4, 20, 4, {}),
    "clinc_4e-4": ("clinc", 4e-4, 30, 8, {}),
    "trec_8e-4": ("trec", 8e-4, 30, 8, {}),
}


def task_rows(task, data):
    """To train on, and the target."""
    if task == "tickets":
        return read(example_path("tickets.train")), Slice(read(example_path("tickets.test")), target=True)
    stem = data / {"banking": "sft/banking", "law": "cpt/german_law"}.get(task, f"sequence/{task}")
    train, test = (read(Path(f"{stem}.{split}.jsonl")) for split in ("train", "test"))
    if task == "law":
        return train, Slice([{"text": row["text"][:400]} for row in test[:16]], target=True)
    if task == "banking":
        train = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in train]
    return train, Slice(test, metric="greedy_match", target=True, limit=100)


def public_items(data):
    """A quarter of the last words, which are as long as all the rest."""
    return {
        "facts": Slice(data / "knowledge/facts.jsonl", metric="greedy_match"),
        "science": Slice(data / "knowledge/science.jsonl", chat=False),
        "grammar": data / "capability/grammar.jsonl",
        "last_word": Slice(data / "capability/last_word.jsonl", metric="greedy_match", limit=250),
    }


def drift_prompts(data):
    return {"drift": Slice(read(data / "sft/retention.jsonl")[::5], metric="drift", max_new_tokens=32)}


def train(tune, rows, folder):
    _, rate, steps, size, options = tune
    settings = {"learning_rate": rate, "max_steps": steps, "per_device_train_batch_size": size, "max_length": 128}
    quietly = {"disable_tqdm": True, "save_strategy": "no"}
    trainer = ReplaySFTTrainer(
        MODEL,
        SFTConfig(folder, use_cpu=not torch.cuda.is_available(), bf16=False, **quietly, **settings, **PLAINLY),
        train_dataset=datasets.Dataset.from_list(rows[: steps * size]),
        replay_dataset=example_path("chat.replay") if "replay_ratio" in options else None,
        replay_config=ReplayConfig(**options),
        methods=[Plain()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()


def measure(name, data, folder):
    rows, target = task_rows(TUNES[name][0], data)
    if not Path(folder, "tokenizer_config.json").exists():
        train(TUNES[name], rows, folder)

    def against_base(items, budget=None):
        return compare(MODEL, folder, items, max_drop=budget, merge_adapter="lora" in name, progress=False)

    def figures(result):
        return {key: getattr(result, key) for key in ("base", "score", "drop", "low", "high", "verdict")}

    aim = against_base({"target": target}).slices["target"]
    drift = against_base(drift_prompts(data)).slices["drift"]
    public, suite = against_base(public_items(data)), against_base("standard", BUDGET)
    suite.save(Path(folder, "standard.json"))
    return {
        "target": figures(aim) | {"unit": aim.unit},
        "public": figures(public.overall["accuracy"]),
        "suite": figures(suite.overall["accuracy"]),
        "verdict": suite.verdict,
        "drift": drift.score,
        "changed": drift.changed,
        "slices": {name: figures(found) for name, found in (suite.slices | public.slices).items()},
        "items": suite.provenance["items"]["standard"],
        "hardware": hardware(),
    }


def summary(results):
    def drop(found):
        return f"{found['drop']:+.1f} ({found['low']:+.1f} to {found['high']:+.1f})"

    def target(found):
        return (
            f"{found['base']:.2f} to {found['score']:.2f} nats"
            if found["unit"] == "loss"
            else f"{found['base']:.0f} to {found['score']:.0f}"
        )

    rows = [
        [
            f"`{name}`",
            target(own["target"]),
            drop(own["public"]),
            drop(own["suite"]),
            own["verdict"],
            f"{own['drift']:.3f}",
            f"{own['changed']:.0%}",
        ]
        for name, own in sorted(results.items(), key=lambda pair: pair[1]["public"]["drop"])
    ]
    yield markdown(["Tune", "Target", "Public drop", "Suite's drop", "Verdict", "Drift", "Changed"], rows)
    sound = [own for own in results.values() if own["suite"]["score"] > own["suite"]["base"] / 2]
    for title, tunes in {"all": list(results.values()), "short of collapse": sound}.items():
        public = [own["public"]["drop"] for own in tunes]
        ours = {"suite": [own["suite"]["drop"] for own in tunes], "drift": [own["drift"] for own in tunes]}
        found = ", ".join(f"{name} {spearmanr(values, public).statistic:.2f}" for name, values in ours.items())
        yield f"Rank correlation with the public drop, over the {len(tunes)} tunes {title}: {found}"
    yield f"The base model scores {fmean(own['suite']['base'] for own in results.values()):.1f} on the suite."


def main():
    flags = parser(__doc__)
    flags.add_argument("--only", nargs="*", choices=list(TUNES), default=list(TUNES))
    flags.add_argument("--keep", type=Path, help="a folder for the tuned models")
    given = flags.parse_args()
    RESULTS.mkdir(exist_ok=True)
    for name in (name for name in given.only if not (RESULTS / f"{name}.json").exists()):
        with tempfile.TemporaryDirectory() as scratch:
            found = measure(name, given.data, str(Path(given.keep or scratch, name)))
        (RESULTS / f"{name}.json").write_text(json.dumps(found) + "\n")
        print(name, {key: value for key, value in found.items() if key != "slices"}, flush=True)
    print(*summary({path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}), sep="\n")


if __name__ == "__main__":
    main()

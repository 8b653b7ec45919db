"""A short run for each option, through public names alone. A release's fixtures are what it made of these.

Add to them, but change none: the stored checkpoints belong to them. To record a release, from the repository's root:

    python -m tests.released.runs tests/released/COMMIT
"""

import contextlib
import csv
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from trl import SFTConfig

import replay_trainer as package
from replay_trainer import ReplayBuffer, ReplayConfig, RoDConfig, SequenceConfig, Task, load_rows, train_sequence
from replay_trainer.evaluate import Slice, compare, compare_all
from tests import tiny

SAVED_STEP = 3
OLD = {"chat": "chat.jsonl", "tokens": "tokens.jsonl", "pairs": "pairs.csv", "alpaca": "alpaca.json"}
STEERED = {"keep_budget": True, "max_drop": {"text": 0.02}, "steering_steps": 2, "replay_kl_weight": 0.1}
OPTIONS = {
    "retention": ({}, None),
    "replay": ({"replay_ratio": 0.4, "replay_weight": 0.5, "max_drop": "loss=1,accuracy=2"}, OLD),
    "sft": ({"replay_ratio": 0.4}, OLD),
    "lora": ({"lora_rank": 2, "replay_kl_weight": 1}, OLD),
    "distillation": ({"replay_ratio": 0.4, "replay_kl_weight": 2, "lwf_weight": 0.5}, OLD),
    "stored_teacher": ({"replay_ratio": 0.4, "replay_kl_weight": 2, "teacher_top_k": 4}, OLD),
    "self_replay": ({"replay_ratio": 0.4, "self_replay_rows": 6, "self_replay_length": 5}, "self"),
    "budget": ({"replay_ratio": 0.25, **STEERED}, OLD),
    "fisher": ({"ewc_lambda": 2, "ewc_dataset": "chat.jsonl", "ewc_gamma": 0.5}, None),
    "mas": ({"ewc_pull": 0.1, "ewc_importance": "mas"}, OLD),
    "si": ({"ewc_importance": "si"}, None),
    "uniform": ({"ewc_lambda": 2, "ewc_importance": "uniform"}, None),
    "gem": ({"replay_ratio": 0, "gradient_projection": "gem"}, OLD),
    "agem": ({"replay_ratio": 0, "gradient_projection": "agem"}, OLD),
    "buffer": ({"replay_ratio": 0.4, "replay_kl_weight": 1}, "buffer"),
    "rod": ({"specialist_max_steps": 4}, OLD),
    "auto": ({"auto": True, "max_drop": {"text": 0.5}, "self_replay_length": 5}, None),
    "auto_many_rows": ({"auto": True, "self_replay_length": 5}, None),
    "source_column": ({"replay_ratio": 0.4, **STEERED, "max_drop": {"text": 5}}, "sourced.jsonl"),
    "rod_source_column": ({"specialist_max_steps": 4}, "sourced.jsonl"),
    "base_model": ({"replay_ratio": 0.4, "replay_kl_weight": 2}, OLD),
    "drift": ({}, None),
}
SEQUENCES = {
    "sequence": ({"replay_ratio": 0.25, "ewc_lambda": 1, "max_drop": 5}, {"buffer_size": 4}),
    "columns": ({"max_drop": 5}, {"column_rank": 2}),
}


def start():
    return transformers.AutoModelForCausalLM.from_pretrained("start")


def retention():
    return {"text": "text.jsonl", "chat": "kept_chat.jsonl", "asked": "asked.jsonl"}


def arguments(name, cls=transformers.TrainingArguments, **changes):
    settings = {"output_dir": name, "use_cpu": True, "optim": "adamw_torch", "learning_rate": 3e-3, "max_steps": 6}
    settings |= {"adam_epsilon": 1e-3, "per_device_train_batch_size": 4, "save_steps": SAVED_STEP}
    settings |= {"disable_tqdm": True, "report_to": "none", "bf16": False}
    return cls(**settings | changes)


def trainer(name, **changes):
    config, old = OPTIONS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained("start")
    options = {"processing_class": tokenizer, "retention_dataset": retention()}
    options["replay_dataset"] = ReplayBuffer(5, "prioritised", top_k=4) if old == "buffer" else old
    is_rod = name.startswith("rod")
    options["replay_config"] = (RoDConfig if is_rod else ReplayConfig)(retention_steps=2, **config | changes)
    if name == "base_model":
        options["base_model"] = "tuned"
    if name == "drift":
        options["retention_dataset"]["logs"] = Slice("kept_chat.jsonl", metric="drift", max_new_tokens=4)
    if name == "sft":
        args = arguments(name, SFTConfig, pad_to_multiple_of=None, max_length=32, assistant_only_loss=True)
        return package.ReplaySFTTrainer(start(), args, train_dataset=load_rows("sharegpt.jsonl"), **options)
    cls, collator = package.RoDTrainer if is_rod else package.ReplayTrainer, transformers.DataCollatorForSeq2Seq
    rows = load_rows("many.jsonl" if name == "auto_many_rows" else "new.jsonl")
    return cls(start(), arguments(name), collator(tokenizer), rows, **options)


def sequence(name, count):
    """Of the first `count` tasks."""
    tasks = [
        Task("first", "alpaca.json", "kept_chat.jsonl"),
        Task("second", load_rows("sharegpt.jsonl"), Slice("pairs.csv", limit=3)),
        Task("third", "pairs.csv", "text.jsonl"),
    ]
    config, carried = SEQUENCES[name]
    settings = {"replay_config": ReplayConfig(**config), "sequence_config": SequenceConfig(**carried)}
    args = arguments(name, max_steps=3, save_strategy="no")
    return train_sequence(start(), tasks[:count], args, retention_dataset={"kept": "kept_chat.jsonl"}, **settings)


def comparison(cache):
    return compare("start", "tuned", retention(), max_drop="loss=0.01,accuracy=2", cache=cache, progress=False)


def write_inputs():
    tiny.llama(hidden_size=8, intermediate_size=8, num_hidden_layers=1).save_pretrained("start")
    tiny.tokenizer().save_pretrained("start")
    pairs = list(zip(tiny.sentences(14, 5), tiny.sentences(14, 6), strict=True))
    turns = [[("human", a), ("gpt", b), ("human", b), ("gpt", a)] for a, b in pairs]
    files = {
        "new": tiny.rows("tokens", 14, 1),
        "many": tiny.rows("tokens", 160, 1),
        "sourced": [row | {"source": f"ward {n % 2}"} for n, row in enumerate(tiny.rows("text", 10, 9))],
        "tokens": tiny.rows("tokens", 5, 2),
        "chat": tiny.rows("messages", 5, 3),
        "kept_chat": tiny.rows("messages", 5, 7),
        "text": tiny.rows("text", 30, 4),
        "asked": [{"prompt": text, "pattern": "^w[0-2]", "max_new_tokens": 3} for text in tiny.sentences(9, 8)],
        "sharegpt": [{"conversations": [{"from": who, "value": text} for who, text in own]} for own in turns],
    }
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("alpaca.json").write_text(json.dumps([{"instruction": b, "input": "", "output": a} for a, b in pairs[:6]]))
    with Path("pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), *((a, f" {b}") for a, b in pairs[8:])])


def record_runs():
    write_inputs()
    Path("expected").mkdir()
    for name in OPTIONS:
        run = trainer(name)
        run.train()
        save_file({"weights": tiny.weights(run.model)}, f"expected/{name}.safetensors")
        run.retention_report().save(f"expected/{name}.json")
        if name == "replay":
            run.save_model("tuned")
        for folder in (f"{name}/checkpoint-6", f"{name}/_replay/trained", f"{name}/retention"):
            shutil.rmtree(folder, ignore_errors=True)
    trainer("fisher").save_importance("importance")
    comparison("cache").save("expected/comparison.json")
    compare_all("start", ["tuned", "start"], retention(), max_drop="loss=0.01", cache=False).save("ranking.json")
    for name in SEQUENCES:
        sequence(name, 2)
        shutil.copytree(name, "unfinished")
        sequence(name, 3).save(f"expected/{name}.json")
        shutil.copy(next(Path(name, "third").glob("*model.safetensors")), f"expected/{name}.safetensors")
        shutil.rmtree(name)
        Path("unfinished").rename(name)
    for path in Path().rglob("*.png"):
        path.unlink()


def record(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record_runs()
        with tarfile.open(folder / "stored.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)


if __name__ == "__main__":
    torch.set_num_threads(1)
    record(Path(sys.argv[1]).resolve())

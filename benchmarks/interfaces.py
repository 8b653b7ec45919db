"""Times each interface that users call, from process start to exit, beside its peer or its floor.

    python -m benchmarks.interfaces DATA [INTERFACE ...] [--model MODEL] [--rows N]

Each runs with its defaults on --rows of AG News, and on ten times as many. A trainer's time includes its check on the
standard suite. Times are saved in benchmarks/run_results/interfaces.json as they end, and are not taken again.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import hardware, parser, read
from benchmarks.frontier_report import markdown
from replay_trainer.files import json_lines, write_atomically

RESULTS = Path(__file__).parent / "run_results/interfaces.json"
PEERS = {
    "ReplayTrainer": "Trainer",
    "ReplaySFTTrainer": "SFTTrainer",
    "RoDSFTTrainer": "SFTTrainer",
    "ReplayDPOTrainer": "DPOTrainer",
    "ReplayKTOTrainer": "KTOTrainer",
    "ReplayGRPOTrainer": "GRPOTrainer",
    "train_sequence": "two_tunes",
    "sft": "trl sft",
    "dpo": "trl dpo",
    "compare": "lm_eval",
    "repair": "SFTTrainer",
    "interpolate": "load_and_save",
    "self-replay": "generate",
    "preview": "tokenize",
}
NEED_A_TUNE = ("compare", "lm_eval", "repair", "interpolate", "load_and_save")


def prepare(folder, rows, count):
    """Write the files that the programs read, from rows of `prompt` and `completion`."""
    answers = sorted({row["completion"] for row in rows})
    new, old = rows[:count], rows[count : 2 * count]
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " none"} for row in new]
    choices = [{"prompt": row["prompt"], "choices": answers, "answer": answers.index(row["completion"])} for row in old]
    files = {"new": new, "old": old, "pairs": pairs, "choices": choices, "held_out": rows[-count // 2 :]}
    for name, content in (files | {"sft/train": new, "dpo/train": pairs}).items():
        write_atomically(folder / f"{name}.jsonl", json_lines(content))


def command_of(name, model, count):
    on_gpu = torch.cuda.is_available()
    flags = f"--model_name_or_path {model} --output_dir out --num_train_epochs 1 --use_peft --save_strategy no"
    flags += f" --lora_target_modules all-linear --use_cpu {not on_gpu} --bf16 {on_gpu} --gradient_checkpointing false"
    commands = {
        **{kind: f"{kind} {flags} --dataset_name {kind}" for kind in ("sft", "dpo")},
        "compare": f"compare {model} SFTTrainer --retention choices.jsonl --no-cache",
        "repair": f"repair {model} SFTTrainer --new-data new.jsonl --out out",
        "interpolate": f"interpolate {model} SFTTrainer --weight 0.5 --output out",
        "self-replay": f"self-replay {model} --output out/own.jsonl --rows {count} --length 32",
        "preview": f"preview new.jsonl --model {model}",
    }
    if name.startswith("trl "):
        return [str(Path(sys.executable).with_name("trl")), *commands[name[4:]].split()]
    words = (
        ["replay_trainer", *commands[name].split()]
        if name in commands
        else ["benchmarks.interface_scripts", name, model]
    )
    return [sys.executable, "-m", *words]


def seconds_of(name, model, folder, count, limit=None):
    """The time on the clock with a GPU. Without one it is the CPU's, since other work may share the machine."""

    def now():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter() if torch.cuda.is_available() else usage.ru_utime + usage.ru_stime

    if name in NEED_A_TUNE and not (folder / "SFTTrainer/adapter_config.json").exists():
        seconds_of("SFTTrainer", model, folder, count, limit)
    shutil.rmtree(folder / "out", ignore_errors=True)
    environment, start = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}, now()
    command = command_of(name, model, count)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=limit)
    # Our commands exit with 1 or 3 for a verdict, and with 2 for an error.
    if done.returncode not in ((0, 1, 3) if command[2:3] == ["replay_trainer"] else (0,)):
        raise RuntimeError(f"{name} failed:\n{done.stderr[-3000:]}")
    return now() - start


def main():
    flags = parser(__doc__)
    flags.add_argument("interfaces", nargs="*", default=list(PEERS), help=f"by default all: {', '.join(PEERS)}")
    flags.add_argument("--model", default="EleutherAI/pythia-31m")
    flags.add_argument("--rows", type=int, default=16)
    given = flags.parse_intermixed_args()
    source = read(given.data / "sequence/agnews.train.jsonl")
    source = [{"prompt": " ".join(row["prompt"].split()[:16]), "completion": row["completion"]} for row in source]
    times = json.loads(RESULTS.read_text())["seconds"] if RESULTS.exists() else {}
    counts = given.rows, 10 * given.rows
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            prepare(Path(folder), source, count)
            for name in (one for ours in given.interfaces for one in (PEERS[ours], ours)):
                if (key := f"{name}, {given.model}, {count} rows") not in times:
                    times[key] = round(seconds_of(name, given.model, Path(folder), count), 1)
                    write_atomically(RESULTS, json.dumps({"hardware": hardware(), "seconds": times}, indent=1) + "\n")
    rows = []
    for name in given.interfaces:
        pairs = [[times[f"{one}, {given.model}, {count} rows"] for one in (name, PEERS[name])] for count in counts]
        cells = [f"{ours:.0f} s against {peer:.0f} s, {ours / peer:.2f}×" for ours, peer in pairs]
        rows.append([f"`{name}`", f"`{PEERS[name]}`", *cells])
    print(markdown(["Interface", "Peer", *(f"{count} rows" for count in counts)], rows))


if __name__ == "__main__":
    main()

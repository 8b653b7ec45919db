"""Kills training with SIGKILL at random moments, resumes it, and compares the end with an uninterrupted run's.

    python -m tests.faults [--kills 20] [--engine single|ddp|zero3|fsdp2]

A third of the kills come in a checkpoint's writes, a third in a cache's, and a third at any time. With two ranks one is
killed, and the other must end by itself. Last, two runs start at once on one empty cache folder.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import datasets
import torch
import transformers
from safetensors.torch import load_file, save_file

from replay_trainer import ReplayConfig, ReplayTrainer, RoDConfig, RoDTrainer
from replay_trainer.evaluate import Report
from replay_trainer.testing.engines import free_port
from replay_trainer.testing.engines import settings as settings_for
from replay_trainer.training.checkpoints import fault
from tests import tiny
from tests.distributed import engines
from tests.methods.test_budget import OLD

SAVE_STEPS, PATIENCE = 2, 300
SETTINGS = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 6, "save_strategy": "steps"}


def build(scenario, engine, folder, cache):
    settings = settings_for(engine) | SETTINGS | {"save_steps": SAVE_STEPS, "save_total_limit": 1}
    args = engines.arguments(output_dir=str(folder / "out"), **settings)
    shared = (tiny.gpt2(dropout=0.1), args, tiny.collator(), tiny.data("tokens", 25, 1), None, tiny.tokenizer())
    data = {
        "replay_dataset": {"old": tiny.data("tokens", 9, 3), "own": "self"},
        "retention_dataset": {"text": OLD[:24]},
    }
    config = {"self_replay_rows": 5, "self_replay_length": 4, "retention_steps": 3, "replay_kl_weight": 1}
    if scenario == "rod":
        config |= {"specialist_max_steps": 3, "ewc_pull": 0.2, "ewc_gamma": 1, "ewc_rows": 6}
        return RoDTrainer(*shared, **data, replay_config=RoDConfig(reference_cache_dir=cache, **config))
    config |= {"keep_budget": True, "max_drop": 0.5, "steering_steps": 2}
    config |= {"teacher_top_k": 4, "ewc_importance": "si", "replay_ratio": 0.25}
    return ReplayTrainer(*shared, **data, replay_config=ReplayConfig(**config))


def train(scenario, engine, folder, cache, rank, port, kill_at):
    """`kill_at` is a number of seconds, or a kind of write and its number."""
    engines.join(engine, rank, port)
    folder.mkdir(parents=True, exist_ok=True)
    log = (folder / f"rank{rank}.log").open("a")
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log.fileno(), stream.fileno())
    writes, started = {"checkpoint": 0, "cache": 0}, time.monotonic()

    def kill_in(seconds):
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def watch(event, details):
        is_write = event in ("os.rename", "os.remove", "os.mkdir", "shutil.rmtree") or (
            event == "open" and "w" in str(details[1])
        )
        path = str(details[0]) if is_write else ""
        if kind := "checkpoint" if "/checkpoint-" in path else "cache" if "/_replay/" in path else None:
            writes[kind] += 1
            if kill_at == (kind, writes[kind]):
                kill_in(1e-6 + random.Random(writes[kind]).random() * 5e-4)

    sys.addaudithook(watch)
    if isinstance(kill_at, float):
        kill_in(kill_at)
    trainer = build(scenario, engine, folder, cache)
    trainer.train(any(fault(path) is None for path in folder.glob("out/checkpoint-*")))
    weights = engines.whole_weights(trainer, engine)
    if rank == 0:
        save_file({"weights": weights, **load_file(folder / "out/_replay/importance.safetensors")}, folder / "end")
        trainer.retention_report().save(folder / "report.json")
    (folder / f"rank{rank}.json").write_text(json.dumps({"seconds": time.monotonic() - started, **writes}))


def start(scenario, engine, folder, cache=None, victim=0, kill_at=None):
    """Forked, since importing takes longer than a run."""
    port, fork = free_port(), multiprocessing.get_context("fork")
    jobs = [
        (scenario, engine, folder, cache, rank, port, kill_at if rank == victim else None)
        for rank in range(1 if engine == "single" else 2)
    ]
    processes = [fork.Process(target=train, args=job) for job in jobs]
    for process in processes:
        process.start()
    return processes


def wait(processes):
    for process in processes:
        process.join(PATIENCE)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    assert None not in codes, "A rank hangs."
    return codes


def check_end(processes, folder, expected):
    assert not any(wait(processes)), (folder / "rank0.log").read_text()[-4000:]
    ours, theirs = load_file(folder / "end"), load_file(expected / "end")
    assert all(torch.equal(ours[name], values) for name, values in theirs.items()), "The weights or importance differ."
    assert Report.load(folder / "report.json") == Report.load(expected / "report.json"), "The reports differ."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--engine", default="single", choices=["single", *engines.EXACT])
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    tiny.gpt2()  # Imports the model's code once.
    rng, engine, scenarios = random.Random(flags.seed), flags.engine, ("rod", "budget")
    with tempfile.TemporaryDirectory() as name:
        root, kills = Path(name), 0
        for scenario in scenarios:
            check_end(start(scenario, engine, root / scenario), root / scenario, root / scenario)
            # A kill after the last checkpoint, which a random moment seldom is.
            finished = shutil.copytree(root / scenario, root / f"{scenario} finished")
            check_end(start(scenario, engine, finished), finished, root / scenario)
        while kills < flags.kills:
            scenario, kind, folder = (
                scenarios[kills % 2],
                ("checkpoint", "cache", "seconds")[kills % 3],
                Path(tempfile.mkdtemp(dir=root)),
            )
            victim = rng.randrange(2) if engine != "single" and kind == "seconds" else 0
            most = json.loads((root / scenario / f"rank{victim}.json").read_text())[kind]
            # Before the ranks have met, only a launcher can end the other.
            kill_at = rng.uniform(0.2, 0.9) * most if kind == "seconds" else (kind, rng.randint(1, most))
            if wait(start(scenario, engine, folder, None, victim, kill_at))[victim] != -signal.SIGKILL:
                continue  # It finished first.
            faults = {path.name: fault(path) for path in sorted(folder.glob("out/checkpoint-*"))}
            assert None in faults.values() or faults.keys() <= {f"checkpoint-{SAVE_STEPS}"}, "No checkpoint is left."
            check_end(start(scenario, engine, folder), folder, root / scenario)
            kills += 1
            left = ", ".join(f"{name} ({'broken' if cause else 'whole'})" for name, cause in faults.items())
            print(
                f"Kill {kills}, {scenario}, by {kind}: left {left or 'no checkpoint'}, and ended the same.", flush=True
            )
        both = {root / name: start("rod", engine, root / name, str(root / "cache")) for name in ("one", "other")}
        for folder, processes in both.items():
            check_end(processes, folder, root / "rod")
        print("Two runs shared a cache folder, and ended the same.")


if __name__ == "__main__":
    main()

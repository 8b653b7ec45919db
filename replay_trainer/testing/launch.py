"""Starts two processes, which run a trial on each engine in turn."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import dill

from replay_trainer.testing import engines
from replay_trainer.testing.trials import Trial

_MOST_SECONDS_AN_ENGINE = 300


def on_two_ranks(trial: Trial, names: Sequence[str]) -> None:
    """Each engine's results go in a folder of its name."""
    if not names:
        return
    if any(name.startswith("zero") for name in names) and importlib.util.find_spec("deepspeed") is None:
        raise ImportError(
            "The method claims ZeRO. Install replay-trainer[deepspeed], or pass engines=['ddp', 'fsdp2']."
        )
    # A test file or a recipe may have been loaded from a path, under a name that cannot be imported.
    owners = {getattr(found, "__module__", "") for found in (trial.make, type(trial.make()))} - {"__main__"}
    files = {name: file for name in owners if (file := getattr(sys.modules.get(name), "__file__", None))}
    job = json.dumps([files, names]).encode() + b"\n" + dill.dumps(trial, recurse=True)
    paths = {"PYTHONPATH": sys.path, "PATH": [os.path.dirname(sys.executable), os.environ.get("PATH", "")]}
    shared, port = os.environ | {name: os.pathsep.join(own) for name, own in paths.items()}, engines.free_port()
    command, logs = [sys.executable, "-c", f"from {__name__} import as_a_rank; as_a_rank()"], []
    with ExitStack() as stack:
        ranks = []
        for rank in range(2):
            logs.append(trial.folder / f"rank {rank}.log")
            log, environment = stack.enter_context(logs[-1].open("wb")), shared | engines.rank_environment(rank, port)
            ranks.append(
                subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment | {"OMP_NUM_THREADS": "1"}
                )
            )
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        for process in ranks:
            assert process.stdin is not None
            process.stdin.write(job)
            process.stdin.close()
        deadline = time.monotonic() + _MOST_SECONDS_AN_ENGINE * len(names)
        while None in (codes := [one.poll() for one in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
    if codes != [0, 0]:
        failed = next((rank for rank, code in enumerate(codes) if code), 0)
        engine = next((name for name in reversed(names) if (trial.folder / name).exists()), names[0])
        cause = "failed" if any(codes) else "hung, as it does when the ranks make different calls"
        raise AssertionError(
            f"Under {engine}, rank {failed} {cause}:\n{logs[failed].read_text('utf-8', 'replace')[-4000:]}"
        )


def as_a_rank() -> None:
    files, names = json.loads(sys.stdin.buffer.readline())
    for name, file in files.items():
        if name not in sys.modules and (spec := importlib.util.spec_from_file_location(name, file)) and spec.loader:
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
    given: Trial = dill.load(sys.stdin.buffer)
    if any(name.startswith("zero") for name in names):
        engines.skip_the_long_build()
    for name in names:
        trial = replace(given, folder=given.folder / name, engine=name)
        trial.folder.mkdir(exist_ok=True)
        if trial.suits_one_run:
            trial.run("resumed", resume=trial.run("whole"))
        if trial.acts_between_tasks:
            trial.sequence("sequence")
        engines.forget_the_engine()

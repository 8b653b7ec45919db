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
import torch

from replay_trainer.testing import engines
from replay_trainer.testing.trials import Trial

_TIMEOUT_SECONDS_PER_ENGINE = 300


def run_on_two_ranks(trial: Trial, names: Sequence[str]) -> None:
    """Run the trial in two processes under each named engine. The results go in a folder of the engine's name."""
    if not names:
        return
    if any(name.startswith("zero") for name in names) and importlib.util.find_spec("deepspeed") is None:
        raise ImportError(
            "The method claims ZeRO. Install replay-trainer[deepspeed], or pass engines=['ddp', 'fsdp2']."
        )
    # A test file or a recipe may have been loaded from a path, under a name that cannot be imported.
    modules = {getattr(value, "__module__", "") for value in (trial.make, type(trial.make()))} - {"__main__"}
    files = {name: file for name in modules if (file := getattr(sys.modules.get(name), "__file__", None))}
    job = json.dumps([files, names]).encode() + b"\n" + dill.dumps(trial, recurse=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]),
        "OMP_NUM_THREADS": "1",
    }
    port = engines.free_port()
    command = [sys.executable, "-c", f"from {__name__} import run_rank; run_rank()"]
    logs = [trial.folder / f"rank {rank}.log" for rank in range(2)]
    with ExitStack() as stack:
        processes = []
        for rank in range(2):
            log = stack.enter_context(logs[rank].open("wb"))
            env = environment | engines.rank_environment(rank, port)
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            assert process.stdin is not None
            process.stdin.write(job)
            process.stdin.close()
        deadline = time.monotonic() + _TIMEOUT_SECONDS_PER_ENGINE * len(names)
        while True:
            codes = [process.poll() for process in processes]
            if None not in codes or any(codes) or time.monotonic() >= deadline:
                break
            time.sleep(0.1)
    if codes != [0, 0]:
        failed = next((rank for rank, code in enumerate(codes) if code), 0)
        engine = next((name for name in reversed(names) if (trial.folder / name).exists()), names[0])
        cause = f"failed with exit code {codes[failed]}"
        if not any(codes):
            cause = "hung, as it does when the ranks make different calls"
        raise AssertionError(
            f"Under {engine}, rank {failed} {cause}:\n{logs[failed].read_text('utf-8', 'replace')[-4000:]}"
        )


def run_rank() -> None:
    """Read a job from stdin, and run its trial under each engine. This is each process's entry point."""
    files, names = json.loads(sys.stdin.buffer.readline())
    for name, file in files.items():
        if name not in sys.modules and (spec := importlib.util.spec_from_file_location(name, file)) and spec.loader:
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
    base_trial: Trial = dill.load(sys.stdin.buffer)
    if any(name.startswith("zero") for name in names):
        engines.prepare_deepspeed_for_cpu()
    for name in names:
        trial = replace(base_trial, folder=base_trial.folder / name, engine=name)
        trial.folder.mkdir(exist_ok=True)
        if trial.works_without_sequence:
            trial.run("resumed", resume=trial.run("whole"))
        if trial.acts_between_tasks:
            trial.sequence("sequence")
        engines.reset_engine_state()
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads can abort a process while its interpreter shuts down.

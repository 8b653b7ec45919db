"""Two real ranks on each engine, against one process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from replay_trainer.evaluate import Report
from tests import tiny
from tests.distributed.cases import CASES, ENGINES, run
from tests.evaluate.test_compare import nudged
from tests.trainers.test_rod import chosen

ROOT = Path(__file__).parents[2]
ON_CPU = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launch(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | ON_CPU | {"PATH": path}
    done = subprocess.run(
        [sys.executable, "-m", *map(str, command)], env=environment, capture_output=True, text=True, timeout=1200
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    tiny.llama().save_pretrained(folder / "start")
    nudged().save_pretrained(folder / "reference")
    for case in CASES:
        run(case, "single", folder)
    ranks = f"--nnodes 1 --nproc_per_node 2 --master_addr 127.0.0.1 --local_addr 127.0.0.1 --master_port {free_port()}"
    launch("torch.distributed.run", *ranks.split(), "-m", "tests.distributed.cases", folder, *ENGINES)
    return folder


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_match_one_process(results, engine, case):
    ours, expected = (load_file(results / name / f"{case}.safetensors")["weights"] for name in (engine, "single"))
    assert tiny.distance(ours, expected) < 1e-5

    report, alone = (Report.load(results / name / f"{case}.json") for name in (engine, "single"))
    for key in ("step", "settings", "trained"):
        assert report.training[key] == alone.training[key]
    if case.startswith("rod"):
        assert chosen(results / engine / case) == chosen(results / "single" / case)
    if case == "kl budget":
        fallbacks = [found.training["steering"]["fallback"]["weights"] for found in (report, alone)]
        assert report.passed and fallbacks[0] == fallbacks[1] is not None
    assert case == "bert" or abs(alone.slices["text"].drop) > 1e-3
    for name, result in alone.slices.items():
        found = report.slices[name]
        assert (found.base, found.score, found.high) == pytest.approx(
            (result.base, result.score, result.high), abs=1e-4
        )
        assert (found.n, found.examples, found.tuned_cut_short) == (result.n, result.examples, result.tuned_cut_short)
    assert "## Retention" in (results / engine / case / "README.md").read_text()

"""Two real ranks on each engine, against one process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from replay_trainer.evaluate import Report
from replay_trainer.testing.engines import ON_CPU, free_port
from tests import tiny
from tests.distributed.cases import prepare, run
from tests.distributed.engines import EXACT, HALF
from tests.distributed.matrix import ALL, BRIEF, CASES, QUICK, SAVED, refusal
from tests.methods.test_ewc_importance import assert_same
from tests.replay.test_rod import chosen

ROOT = Path(__file__).parents[2]
LAUNCHED = ALL if os.environ.get("ALL_ENGINES") else QUICK if os.environ.get("ALL_CONFIGS") else BRIEF
PAIRS = [pair for pair in LAUNCHED if not refusal(*pair)]
LAUNCHED_CASES = list(dict.fromkeys(case for _, case in LAUNCHED))
PENALIZED = [case for case in LAUNCHED_CASES if case.startswith("ewc")]


def attempt(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | ON_CPU | {"PATH": path, "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, "-m", *map(str, command)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=3600 if os.environ.get("ALL_ENGINES") else 900,
    )


def launch(*command):
    done = attempt(*command)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """One launch serves every test, and ends with a failure on one rank."""
    folder = tmp_path_factory.mktemp("engines")
    prepare(folder)
    for case in LAUNCHED_CASES:
        run(case, "single", folder)
    ranks = f"--nnodes 1 --nproc_per_node 2 --master_addr 127.0.0.1 --local_addr 127.0.0.1 --master_port {free_port()}"
    done = attempt(
        "torch.distributed.run", *ranks.split(), "-m", "tests.distributed.cases", folder, json.dumps(LAUNCHED)
    )
    assert done.returncode and "The second rank fails." in done.stderr, done.stdout[-2000:] + done.stderr[-6000:]
    return folder


def stored(results, engine, case, suffix="safetensors"):
    return load_file(results / engine / f"{case}.{suffix}")


def test_the_quick_pairs_have_every_case_and_engine():
    assert [set(column) for column in zip(*QUICK, strict=True)] == [{*EXACT, *HALF}, set(CASES)]


def test_an_error_on_the_first_rank_is_raised_on_both(results):
    assert len(list(results.glob("failing/* was told"))) == 2


@pytest.mark.parametrize("case", PENALIZED)
def test_the_penalty_itself_moves_the_weights(results, case):
    run(case, "single", results, "free")
    assert 1e-3 < tiny.distance(*(stored(results, "single", name)["weights"] for name in (case, f"{case} free"))) < 1


@pytest.mark.parametrize(("engine", "case"), [pair for pair in PAIRS if pair[1] in PENALIZED])
def test_the_penalty_keeps_two_values_a_weight_divided_among_the_ranks(results, engine, case):
    values = {"ewc si resumed": 3, "ewc stock": 1}.get(case, 2)
    assert stored(results, engine, case)["held"] == pytest.approx(values / (1 if engine == "ddp" else 2), rel=0.02)


@pytest.mark.parametrize(("engine", "case"), [pair for pair in PAIRS if pair[1] in PENALIZED])
def test_the_anchor_is_the_start_as_the_engine_rounded_it(results, engine, case):
    ours, start = (stored(results, name, case)["anchor"] for name in (engine, "single"))
    if case != "ewc sft lora" or engine not in ("zero2 bf16", "zero3 bf16"):  # There A is drawn in bfloat16.
        assert ours.equal(start.bfloat16().float() if engine in HALF and engine.startswith("zero") else start)


@pytest.mark.parametrize(("engine", "case"), [pair for pair in PAIRS if pair[0] in HALF])
def test_bfloat16_follows_float32(results, engine, case):
    ours, expected = (stored(results, name, case)["weights"] for name in (engine, "single"))
    tolerance = 0.02 if case == "kl auto resumed" else 0.01  # In bfloat16 the model samples some other replay rows.
    assert (ours - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("engine", "case"), [pair for pair in PAIRS if not pair[1].startswith("sequence")])
def test_an_engine_takes_the_fast_path_where_one_process_does(results, engine, case):
    assert stored(results, engine, case)["is_fast"] == stored(results, "single", case)["is_fast"]


def test_the_general_path_on_each_engine_gives_the_fast_paths_weights(results):
    run("kl fast", "single", results, "again")
    fast = stored(results, "single", "kl fast again")
    slow = [stored(results, engine, case) for engine, case in PAIRS if case == "kl general" and engine in EXACT]
    assert fast["is_fast"] and slow and not any(one["is_fast"] for one in slow)
    assert max(tiny.distance(one["weights"], fast["weights"]) for one in slow) < 1e-5


@pytest.mark.parametrize(("engine", "case"), [pair for pair in PAIRS if pair[0] in EXACT])
def test_two_ranks_match_one_process(results, engine, case):
    ours, expected = (stored(results, name, case)["weights"] for name in (engine, "single"))
    assert tiny.distance(ours, expected) < 1e-5
    if case in PENALIZED and case != "ewc stock":
        assert_same(*(stored(results, name, case, "importance") for name in (engine, "single")), rtol=1e-2)

    report, alone = (Report.load(results / name / f"{case}.json") for name in (engine, "single"))
    for key in ("step", "settings", "trained"):
        found, wanted = report.training[key], alone.training[key]
        if key == "settings" and "ewc_pull" in found:
            assert found.pop("ewc_lambda") == pytest.approx(wanted.pop("ewc_lambda"), rel=1e-4)
        assert found == wanted
    assert not case.startswith(("gem", "update")) or alone.training["trained"]["projected_steps"] > 0
    if case.startswith("sequence"):
        for found, wanted in zip(*([one.sequence.base, *one.sequence.matrix] for one in (report, alone)), strict=True):
            assert found == pytest.approx(wanted, abs=1e-4)
        return
    if "rod" in case:
        assert chosen(results / engine / case) == chosen(results / "single" / case)
    if case == "kl budget":
        fallbacks = [found.training["steering"]["fallback"]["weights"] for found in (report, alone)]
        assert report.passed and fallbacks[0] == fallbacks[1] is not None
    assert case == "bert" or max(-alone.slices["text"].low, alone.slices["text"].high) > 1e-3
    for name, result in alone.slices.items():
        found = report.slices[name]
        assert (found.base, found.score, found.high) == pytest.approx(
            (result.base, result.score, result.high), abs=1e-4
        )
        assert (found.n, found.examples, found.tuned_cut_short) == (result.n, result.examples, result.tuned_cut_short)
    assert case not in SAVED or "## Retention" in (results / engine / case / "README.md").read_text()

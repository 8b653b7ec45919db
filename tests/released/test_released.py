"""Each folder here is what one release stored. Today's code must take all of it."""

import json
import re
import shutil
import tarfile
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from replay_trainer import Columns, ReplayBuffer, load_rows
from replay_trainer.cache import Cache
from replay_trainer.evaluate import Ranking, Report, write_model_card
from tests import tiny
from tests.released import runs

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/stored.tar.xz"))
FORMATS = "checkpoint manifest penalty importance report base_outputs trace losses specialist teacher samples buffer"
FORMATS += " sequence task scores"
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture
def stored(release):
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(filter="data")


def test_there_is_a_file_of_each_format(stored):
    texts = [path.read_text() for path in Path().rglob("*.json")]
    for path in Path().rglob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            texts += (file.metadata() or {}).values()
    assert set(re.findall(r'"format": "replay_trainer\.(\w+)"', "".join(texts))) >= set(FORMATS.split())


def assert_same_figures(report, name):
    expected = Report.load(f"expected/{name}.json")
    assert list(report.slices) == list(expected.slices)
    for found, wanted in zip(report.slices.values(), expected.slices.values(), strict=True):
        figures = [[side.base, side.score, side.low, side.high, side.n] for side in (found, wanted)]
        assert figures[0] == pytest.approx(figures[1], abs=1e-4) and found.examples == wanted.examples
    assert [entry["step"] for entry in report.history] == [entry["step"] for entry in expected.history]


@pytest.mark.parametrize("name", runs.OPTIONS)
def test_a_checkpoint_resumes_to_the_same_weights(stored, release, name):
    if not Path(name).exists():
        pytest.skip("This run was added after the release.")
    # The changelog's upgrade steps.
    changes = {"budget": {"on_budget_miss": "repair"}, "auto_many_rows": {"holdout_rows": 16}}.get(name, {})
    trainer, expected = runs.trainer(name, **changes), load_file(f"expected/{name}.safetensors")["weights"]
    assert tiny.distance(tiny.weights(trainer.model), expected) > 1e-3
    if name == "sft" and 3 in trainer.train_dataset[0]["labels"]:
        # Older transformers label the user's turn if an answer's mark ends in a space. The rows then do differ.
        with pytest.raises(ValueError, match="these changed: the rows of train_dataset"):
            trainer.train(resume_from_checkpoint=True)
        return
    if release.name == "1ef2f01" and name in ("fisher", "si", "uniform"):  # A penalty without replay.
        with pytest.warns(UserWarning, match="had another order of rows"):
            assert tiny.distance(tiny.trained(trainer, resume_from_checkpoint=True), expected) < 0.02
        assert [entry["step"] for entry in trainer.retention_report().history] == [0, 2, 4, 6]
        return
    assert tiny.distance(tiny.trained(trainer, resume_from_checkpoint=True), expected) < 1e-5
    assert_same_figures(trainer.retention_report(), name)


@pytest.mark.parametrize("name", runs.SEQUENCES)
def test_a_sequence_takes_a_further_task(stored, name):
    report, expected = runs.sequence(name, 3), Report.load(f"expected/{name}.json")
    found = load_file(next(Path(name, "third").glob("*model.safetensors")))
    torch.testing.assert_close(found, load_file(f"expected/{name}.safetensors"), atol=1e-5, rtol=0)
    torch.testing.assert_close(report.sequence.matrix, expected.sequence.matrix, atol=1e-4, rtol=0)
    assert_same_figures(report, name)
    assert name != "columns" or Columns(name).names == ["first", "second", "third"]


def test_a_report_opens_whole_and_gives_a_card(stored):
    for path in Path("expected").glob("*.json"):
        written, report = json.loads(path.read_text()), Report.load(path)
        assert (report.verdict, report.forgetting) == (written["verdict"], written["forgetting"])
        report.save("again.json")
        assert holds(json.loads(Path("again.json").read_text()), written | {"version": None}), path
    assert "Verdict: fail" in write_model_card(Report.load("expected/comparison.json"), "card").read_text()


def holds(now, before):
    """Whether `now` has all of `before`, and perhaps more."""
    if isinstance(before, dict):
        return all(key == "version" or holds(now[key], value) for key, value in before.items())
    return now == before


def test_importance_a_trace_and_a_buffer_serve_a_new_run(stored):
    shutil.copy("rod/_replay/selection_trace.safetensors", "trace")
    follower = runs.trainer("rod", selection_trace="trace", specialist_max_steps=None)
    assert tiny.distance(tiny.trained(follower), load_file("expected/rod.safetensors")["weights"]) < 1e-5

    penalized = runs.trainer("uniform", ewc_importance="fisher", ewc_importance_file="importance")
    penalized.save_importance("again")
    torch.testing.assert_close(load_file("again"), load_file("importance"))

    buffer = ReplayBuffer.load("buffer/_replay/buffer.safetensors")
    assert (len(buffer), buffer.seen, buffer.top_k) == (5, 14, 4)
    assert all(row in load_rows("new.jsonl").to_list() for row in buffer.rows)


def test_reference_losses_and_a_specialist_are_read(stored, capsys):
    folders = list(Path("rod/_replay/losses").iterdir())
    assert len(folders) == 2 and all(next(Cache(folder, "losses").values())["losses"].all() for folder in folders)
    runs.trainer("rod").train(True)
    assert "Reusing the specialist" in capsys.readouterr().err


def test_an_earlier_cache_of_scores_does_no_harm(stored):
    assert_same_figures(runs.comparison("cache"), "comparison")


def test_a_resume_finds_the_turns_that_the_base_ends_if_it_has_the_base(stored, release):
    if release.name != "1ef2f01":
        pytest.skip("Later checkpoints have counted them.")
    resumed, misled = runs.trainer("retention"), runs.trainer("retention")
    misled.model.load_state_dict(runs.start().from_pretrained("tuned").state_dict())
    for trainer in (resumed, misled):
        trainer.train("retention/checkpoint-3")
    assert [trainer.retention_report().slices["chat"].base_ended is None for trainer in (resumed, misled)] == [
        False,
        True,
    ]
    assert "predate the check that turns end" in str(misled.retention_report())


def added_later(name):
    if not Path(name).exists():
        pytest.skip("This was added after the release.")


def test_a_checkpoint_whose_rows_auto_held_out_names_the_setting_that_resumes_it(stored):
    added_later("auto_many_rows")
    with pytest.raises(ValueError, match="set holdout_rows=16"):
        runs.trainer("auto_many_rows").train(True)


@pytest.mark.parametrize("name", ["self_replay", "auto"])
def test_a_checkpoint_of_self_replay_resumes_for_a_longer_run(stored, name, monkeypatch):
    added_later(name)
    monkeypatch.setattr(runs, "arguments", partial(runs.arguments, max_steps=70))
    (trainer := runs.trainer(name)).train(True)
    assert trainer.state.global_step == 70 and trainer.retention_report().history[1]["step"] == 2


def test_a_ranking_opens_whole(stored):
    added_later("ranking.json")
    written, ranking = json.loads(Path("ranking.json").read_text()), Ranking.load("ranking.json")
    ranking.save("again.json")
    assert holds(json.loads(Path("again.json").read_text()), written) and ranking.best == "start"

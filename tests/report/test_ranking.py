import json
import shlex
from pathlib import Path

import pytest
import yaml

from replay_trainer import ReplayConfig, ReplayTrainer
from replay_trainer.cli import main
from replay_trainer.evaluate import Ranking, Report, Slice, compare, compare_all
from replay_trainer.inference.runner import Runner
from replay_trainer.models.loading import cached_commit
from tests import tiny
from tests.evaluate.test_compare import nudged, save

OLD, NEW = tiny.rows("text", 30, 2), tiny.rows("tokens", 16, 1)
DATA = {"old": OLD, "new": Slice(NEW, target=True)}


@pytest.fixture
def run_folder():
    for name, rows in {"old": OLD, "new": NEW}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    base = type(tiny.llama()).from_pretrained(save(tiny.llama(), "base"))
    trainer = ReplayTrainer(
        base,
        tiny.arguments(max_steps=12, save_strategy="steps", save_steps=4, seed=7),
        tiny.collator(),
        NEW,
        processing_class=tiny.tokenizer(),
        retention_dataset={"old": Path("old.jsonl").resolve(), "new": Slice("new.jsonl", target=True)},
        replay_config=ReplayConfig(auto=False, retention_steps=0, max_drop="loss=0.5,overall_loss=20%"),
    )
    trainer.train()
    trainer.save_model()
    return "out"


def test_each_model_gets_the_report_that_it_would_alone_and_the_base_is_scored_once(monkeypatch):
    models = {"near": nudged(0.01), "far": nudged(0.3)}
    scored = []
    answer = Runner.answer
    options = {"processing_class": tiny.tokenizer(), "max_drop": 0.05, "progress": False}
    alone = {name: compare(tiny.llama(), model, DATA, **options) for name, model in models.items()}
    monkeypatch.setattr(Runner, "answer", lambda runner, *given: scored.append(runner.model) or answer(runner, *given))
    ranking = compare_all(tiny.llama(), models, DATA, **options)
    assert ranking.reports == alone and len(scored) == 3
    assert (ranking.best, ranking.verdict, alone["far"].verdict) == ("near", "fail", "fail")
    with pytest.raises(TypeError, match="max_dorp"):
        compare_all(tiny.llama(), models, DATA, max_dorp=1)


def test_the_best_checkpoint_has_the_best_target_of_those_that_pass(run_folder, capsys):
    Path("old.jsonl").write_text("\n".join(json.dumps({"prompt": row["text"], "metric": "drift"}) for row in OLD))
    flags = ["compare", "base", run_folder, "--all-checkpoints", "--retention", "old.jsonl", "new.jsonl"]
    flags += ["--max-new-tokens", "3"]
    assert main([*flags, "--target", "new", "--json", "all.json", "--plot", "all.png"]) == 0
    ranking = Ranking.load("all.json")
    reports = ranking.reports
    assert list(reports) == ["checkpoint-4", "checkpoint-8", "checkpoint-12", "out"] and ranking.best is None
    assert Path("all.png").read_bytes().startswith(b"\x89PNG") and str(ranking) in capsys.readouterr().out

    budget = reports["checkpoint-8"].slices["old"].high + 1e-4
    assert main([*flags, "--target", "new", "--max-drop", str(budget), "--markdown"]) == 1
    assert "**The best model that passes is checkpoint-8. The worst verdict is: fail.**" in capsys.readouterr().out
    assert main([*flags[:2], "base", "--all-checkpoints", *flags[4:]]) == 2
    assert "holds no checkpoint-N" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["cut short", "no config", "no weights"])
def test_a_checkpoint_that_cannot_be_read_costs_only_its_own_result(run_folder, fault, tmp_path):
    weights = Path(run_folder, "checkpoint-8/model.safetensors")
    if fault == "cut short":
        weights.write_bytes(weights.read_bytes()[:-9])
    else:
        weights.with_name("config.json" if fault == "no config" else weights.name).unlink()
    flags = ["--all-checkpoints", "--retention", "new.jsonl", "--max-drop", "9", "--json", "all.json"]
    with pytest.warns(UserWarning, match="checkpoint-8 could not be scored"):
        assert main(["compare", "base", str(tmp_path / run_folder), *flags, "--plot", "all.png"]) == 2
    ranking = Ranking.load("all.json")
    assert list(ranking.reports) == ["checkpoint-4", "checkpoint-12", "out"]
    assert list(ranking.errors) == ["checkpoint-8"]
    assert ranking.verdict == "inconclusive" and str(tmp_path) not in Path("all.json").read_text() + ranking.markdown()


def test_no_model_is_best_if_none_passes():
    options = {"processing_class": tiny.tokenizer(), "max_drop": 0.01, "progress": False}
    ranking = compare_all(tiny.llama(), {"a|b": nudged(0.3), "<b>c": nudged(0.5)}, {"old": OLD}, **options)
    ranking.plot("drops.png")
    assert (ranking.best, ranking.verdict) == (None, "fail") and Path("drops.png").stat().st_size
    assert "| a\\|b |" in ranking.markdown() and "<b>" not in ranking.markdown()


def test_the_cards_command_repeats_its_figures(run_folder):
    card, stored = Path("out/README.md").read_text(), Report.load("out/retention/report.json")
    assert "| Training seed | 7 |" in card and "| Learning rate | 0.05 |" in card and str(Path.cwd()) not in card
    assert "drops.png" in card and "history.png" not in card and len(stored.history) == 2
    command = card.split("```bash\n")[1].splitlines()[0]
    assert main([*shlex.split(command)[1:], "--json", "again.json"]) == {"pass": 0, "fail": 1}[stored.verdict]
    again = Report.load("again.json")
    assert again.provenance == stored.provenance and again.overall["loss"].max_drop == stored.overall["loss"].max_drop
    assert [found.drop for found in again.slices.values()] == pytest.approx([s.drop for s in stored.slices.values()])

    Path("old.jsonl").write_text("\n".join(map(json.dumps, OLD[1:])))
    main([*shlex.split(command)[1:], "--json", "again.json"])
    hashes = Report.load("again.json").provenance["items"]
    assert [hashes[name] == stored.provenance["items"][name] for name in ("old.jsonl", "new.jsonl")] == [False, True]


def test_a_summary_keeps_the_rest_of_its_file_and_the_workflow_runs(run_folder, monkeypatch):
    workflow = yaml.safe_load((Path(__file__).parents[2] / "recipes/github/retention.yml").read_text())
    (step,) = (step for step in workflow["jobs"]["retention"]["steps"] if "compare" in step.get("run", ""))
    for name, value in {"BASE": "base", "TUNED": "out", "GITHUB_STEP_SUMMARY": "summary.md", "BUDGET": "9"}.items():
        step["run"] = step["run"].replace(f"${name}", value)
    command = shlex.split(step["run"].replace("standard", "old.jsonl"))[1:]
    Path("summary.md").write_text("Earlier words.\n")
    assert main(command) == main(command) == 0
    summary = Path("summary.md").read_text()
    assert summary.startswith("Earlier words.") and summary.count("**Verdict: pass.") == 1
    assert main([*command, "--markdown", "old.jsonl"]) == main([*command, "--markdown", "out/README.md"]) == 2


def test_a_model_in_memory_has_a_commit_if_the_cache_holds_one_set_of_its_weights(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    model = tiny.llama()
    model.name_or_path = "owner/tiny"
    for commit, expected in (("abc", "abc"), ("def", None)):
        tiny.llama().save_pretrained(f"hub/models--owner--tiny/snapshots/{commit}")
        assert cached_commit(model) == expected


def test_the_command_keeps_files_of_one_name_apart_and_says_what_it_cannot_give():
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "test.jsonl").write_text(json.dumps(OLD[folder == "b"]))
    data = {"x": Path("a/test.jsonl"), "y": Slice(Path("b/test.jsonl"), target=True, chat=False)}
    found = compare(tiny.llama(), tiny.llama(), data, tiny.tokenizer(), progress=False).provenance
    assert "--retention x=test.jsonl y=1/test.jsonl --target y" in found["command"] and len(found["items"]) == 2
    assert found["command"].endswith("only a Slice in Python can give: y")

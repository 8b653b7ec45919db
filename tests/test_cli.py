import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from replay_trainer.cli import main
from replay_trainer.evaluate import Report
from tests import bytewise, tiny
from tests.evaluate.test_compare import nudged, save


@pytest.fixture(autouse=True)
def inputs(in_scratch_folder):
    save(tiny.llama(), "base")
    save(nudged(0.2), "tuned")
    Path("kept.jsonl").write_text("\n".join(map(json.dumps, tiny.rows("prompt", 12, 1))))


def compare(*flags):
    return main(["compare", "base", "tuned", "--retention", "kept.jsonl", *flags])


def test_exit_codes_follow_the_verdict(capsys):
    assert compare("--json", "report.json") == 0
    found = Report.load("report.json").slices["kept"]
    assert found.drop > 0 and "Overlap with training data: not checked" in capsys.readouterr().out
    budgets = (found.high + 0.01, found.drop - 0.01, (found.drop + found.high) / 2)
    assert [compare("--max-drop", f"loss={budget}") for budget in budgets] == [0, 1, 3]
    assert "items would decide it" in capsys.readouterr().out


def test_slices_are_named_judged_and_marked_from_flags():
    flags = "goal=kept.jsonl --target goal --metric goal=contains --max-new-tokens 2 --limit 5 --train-data kept.jsonl"
    assert compare(*flags.split(), "--json", "report.json", "--card", "tuned") == 0
    report = Report.load("report.json")
    assert [(name, s.metric, s.is_target, s.n) for name, s in report.slices.items()] == [
        ("kept", "loss", False, 5),
        ("goal", "contains", True, 5),
    ]
    assert report.overlap["slices"]["kept"]["exact"] == 5
    assert Report.load("tuned/retention/report.json") == report


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare base tuned --retention gone.jsonl", "no file or folder gone.jsonl"),
        ("compare base ./gone --retention kept.jsonl", "tuned: there is no folder ./gone"),
        ("compare base no/model --retention kept.jsonl", "cannot open no/model"),
        ("compare base tuned --retention kept.jsonl --max-drop x", "max_drop should look like"),
        ("compare base tuned --retention kept.jsonl --target x", "--target names ['x']"),
        ("compare base tuned --retention kept.jsonl --device cuda", "device 'cuda' cannot be used"),
        ("compare base tuned --retention kept.jsonl --merge-adapter", "no model is one"),
        ("compare base tuned --retention kept.jsonl --base-revision v1", "has no revisions"),
        ("compare base tuned --retention kept.jsonl --chat-template gone.jinja", "must be a Jinja template"),
        ("compare base tuned --retention kept.jsonl kept.jsonl", "two parts named 'kept'"),
        ("publish kept.jsonl me/model", "is not JSON"),
        ("publish base/config.json me/model", "not a replay_trainer report"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(command, message, capsys):
    assert main(command.split()) == 2
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error


def test_help_and_the_config_need_no_heavy_import():
    script = "import sys, replay_trainer.cli; from replay_trainer import ReplayConfig; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    "flags",
    [
        "--json ./kept.jsonl",
        "--json link.json",
        "--json old.jsonl --train-data old*.jsonl",
        "--json tuned/tokenizer.json",
        "--json template.md --chat-template template.md",
        "--card template.md --chat-template template.md",
        "--card kept.jsonl",
        "--card base",
        "--json tuned/README.md --card tuned",
    ],
)
def test_no_input_is_written_over(flags, capsys):
    Path("link.json").symlink_to("kept.jsonl")
    Path("old.jsonl").write_text('{"text": "w1"}')
    Path("template.md").write_text(tiny.TEMPLATE)
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert compare(*flags.split()) == 2 and "Traceback" not in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_an_earlier_report_is_replaced_and_files_are_written_whatever_stdout_can_take(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    for stdout in (io.TextIOWrapper(io.BytesIO(), "ascii"), Closed()):
        monkeypatch.setattr(sys, "stdout", stdout)
        assert compare("漢=kept.jsonl", "--json", "tuned/report.json", "--max-drop", "0.01%") == 1
        assert "漢" in Report.load("tuned/report.json").slices


def previewed(rows, capsys, *flags):
    bytewise.llama().config.save_pretrained("weightless")
    bytewise.tokenizer().save_pretrained("weightless")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["preview", "rows.jsonl", "--model", "weightless", *flags]) == 0
    return capsys.readouterr().out


def test_preview_marks_the_trained_tokens_and_names_the_columns(capsys):
    rows = [
        {"instruction": "Q", "context": "C", "response": "Aé", "category": "qa"},
        {"prompt": "Q", "completion": "Bad", "label": False},
        {"text": "x" * 50},
        {"text": "Not shown"},
    ]
    shown = previewed(rows, capsys, "--max-length", "20")
    assert "line 1: 11 tokens, 4 trained\n<user>Q\n\nC<end><assistant>«Aé<end>»" in shown
    assert "line 2: left out" in shown and f"19 trained, cut at the limit\nx«{'x' * 19}»" in shown
    assert "used: instruction, context, response, prompt, completion, label, text.\nColumns ignored: category." in shown
    assert "Not shown" not in shown


def test_preview_shows_what_is_scored(capsys):
    rows = [{"question": "Q", "choices": ["a", "b"], "answer": "B"}, {"prompt": "Q", "answer": "A", "hint": "H"}]
    shown = previewed(rows, capsys, "--retention")
    assert "accuracy, expecting 'b'\n<user>Q<end><assistant>«a»\n<user>Q<end><assistant>«b»" in shown
    assert "<assistant>«up to 64 new tokens»" in shown and "Columns ignored: hint." in shown

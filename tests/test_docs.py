"""The manual's examples, run with a tiny model in place of the pretrained one."""

import json
import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from datasets import Dataset
from transformers import ByT5Tokenizer
from trl import DPOConfig, SFTConfig

import replay_trainer
from replay_trainer.cli import main
from replay_trainer.evaluate import Report, write_model_card
from tests import tiny
from tests.evaluate.test_compare import save
from tests.kinds.trainers import pairs
from tests.readme import blocks, commands
from tests.repairing import test_repair as repair_tests

DOCS = Path(__file__).parents[1] / "docs"


def examples(name):
    if name.endswith(".ipynb"):
        cells = json.loads((DOCS / name).read_text("utf-8"))["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return blocks(DOCS / name, "python")


def run_page(name, **given):
    """A page's examples share their names."""
    if not Path("tiny").exists():
        save(tiny.llama(max_position_embeddings=1024), "tiny")
    for example in examples(name):
        exec(re.sub(r"(EleutherAI|HuggingFaceTB)/[\w-]+", "tiny", example), given)
    return given


def write_rows(form, *names):
    for seed, name in enumerate(names):
        Path(name).write_text("\n".join(map(json.dumps, tiny.rows(form, 8, seed))))


def test_sequences():
    write_rows("prompt", *(f"{month}.{side}.jsonl" for month in ("march", "april") for side in ("train", "test")))
    found = run_page("sequences.md")
    assert found["report"].sequence.tasks == ["march", "april"] and len(found["buffer"]) == 18


def test_trainers():
    write_rows("messages", "general.jsonl", "held_out.jsonl")
    args = tiny.arguments(DPOConfig, bf16=False, max_steps=2)
    (trainer := run_page("trainers.md", args=args, pairs=Dataset.from_list(pairs(8, 1)))["trainer"]).train()
    assert trainer.retention_report().training["trained"]["row_share"] == pytest.approx(0.125, abs=0.02)


def test_repair():
    base, tuned = repair_tests.folders()
    for name, rows in {"goal": repair_tests.NEW, "old": repair_tests.OLD}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    args, new = tiny.arguments(SFTConfig, max_steps=2), Dataset.from_list(repair_tests.NEW)
    found = run_page("repair.md", base=base, tuned=tuned, args=args, new=new)
    assert found["report"].repair.chosen and found["trainer"].train().metrics["replay/kl_replay"] > 0.1


def test_the_other_pages():
    write_rows("text", "old.jsonl", "math.jsonl", "goal.jsonl")
    args, new = tiny.arguments(SFTConfig, max_steps=3), tiny.data("text", 8, 9)
    given = {name: getattr(replay_trainer, name) for name in replay_trainer.__all__}
    given |= {"model": "tiny", "base": "tiny", "tuned": "tiny", "args": args, "new": new}
    given |= {"general": "old.jsonl", "held_out": "math.jsonl"}
    assert run_page("rod.md", **given)["trainer"].retention_report().slices
    assert run_page("retention.md", **given)["report"].passed and Path("report.json").exists()
    distilled = run_page("distillation.md", **given)["trainer"]
    assert distilled.train().metrics["replay/kl_replay"] > 0
    assert "max_drift" in run_page("auto.md", **given)["trainer"]._replay.methods
    assert run_page("penalties.md", **given)["second"].ewc_gamma and Path("fisher.safetensors").exists()
    assert "Shrink" in run_page("methods.md", **given)["trainer"]._replay.reporter.report().training["methods"]
    assert run_page("configuration.md")["config"].replay_ratio == 0.125
    assert run_page("check.md", **given)["report"].passed and run_page("choosing.md", **given)["config"].auto


def test_protect():
    for name in ("old", "math"):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, tiny.rows("text", 30, len(name)))))
    found = run_page(
        "protect.md", model="tiny", args=tiny.arguments(SFTConfig, max_steps=2), new=tiny.data("text", 8, 9)
    )
    assert "Retention" in Path("out/README.md").read_text() and "keep_budget" in found["trainer"]._replay.methods


def test_the_notebook():
    for part in (tiny.llama(vocab_size=384, max_position_embeddings=1024), ByT5Tokenizer()):
        part.save_pretrained("tiny")
    found = run_page("../recipes/protect_check_repair.ipynb")
    assert found["checked"].verdict and found["repaired"].repair and Path("protected/README.md").exists()
    assert not set(found["new"]["text"]) & set(found["lines"][-50:])


def test_every_page_with_python_is_run():
    named = set(re.findall(r'run_page\(\s*"(.*?)"', Path(__file__).read_text("utf-8")))
    assert {page.name for page in DOCS.glob("*.md") if examples(page.name)} <= named


def test_the_commands(hub):
    """But for those that need a server, or public data."""
    base, tuned = repair_tests.folders()
    for name in ("BASE", "MODEL", "TUNED", "TUNED_1", "TUNED_2", "OUTPUT_DIR", "RUN/checkpoint-1"):
        shutil.copytree(base if name in ("BASE", "MODEL") else tuned, name)
        tiny.tokenizer().save_pretrained(name)
    files = {
        "new": repair_tests.NEW,
        "goal": repair_tests.counting(9, 7, 28, 3),
        "old": repair_tests.OLD,
        "held_out": repair_tests.HELD_OUT,
    }
    for name, rows in (files | {"dolly": [{"instruction": "w1", "context": "", "response": "w2"}]}).items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    hub.repos["owner/model"] = {"README.md": b"A model."}
    pages = sorted(DOCS.glob("*.md"), key=lambda page: page.stem == "hub")  # It publishes another's report.
    pages = [page for page in pages if page.stem not in ("served-models", "public-benchmarks")]
    found = [command for page in pages for command in commands(page)]
    for command in found:
        briefly = {"self-replay": ["--rows", "2"], "repair": ["--distill-steps", "2", "--retention", "held_out.jsonl"]}
        briefly["compare"] = ["--limit", "2"] * ("--retention" not in command)
        assert main(command + briefly.get(command[0], [])) != 2, command
    assert len(found) > 10 and hub.commits


def test_every_setting_is_described_and_every_link_leads_somewhere():
    pages = {path: path.read_text("utf-8") for path in [*DOCS.glob("*.md"), DOCS.parent / "README.md"]}
    manual = "".join(pages.values())
    configs = fields(replay_trainer.RoDConfig) + fields(replay_trainer.SequenceConfig)
    assert not [field.name for field in configs if f"`{field.name}`" not in manual]
    for path, text in pages.items():
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", text):
            linked = (path.parent / target).resolve() if target else path
            headings = re.findall(r"^#+ (.*)", pages.get(linked, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert linked.exists() and (not anchor or anchor in anchors), (path.name, target, anchor)


@pytest.mark.parametrize("folder", sorted(DOCS.parent.glob("model_cards/*/")), ids=lambda folder: folder.name)
def test_each_model_card_is_what_its_report_gives_today(folder):
    shutil.copytree(folder, folder.name)
    written = write_model_card(Report.load(folder / "retention/report.json"), folder.name)
    assert written.read_text("utf-8") == (folder / "README.md").read_text("utf-8")

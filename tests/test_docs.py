"""The manual's examples, run with a tiny model in place of the pretrained one."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from accelerate.commands.launch import launch_command_parser
from datasets import Dataset
from transformers import ByT5Tokenizer
from trl import DPOConfig, SFTConfig

import replay_trainer
from replay_trainer.cli import launch, main, train
from replay_trainer.evaluate import Report, compare, write_model_card
from tests import tiny
from tests.evaluate.test_compare import save
from tests.evaluate.test_public_benchmarks import lm_eval  # noqa: F401
from tests.kinds.trainers import pairs
from tests.readme import blocks, commands
from tests.repairing import test_repair as repair_tests

DOCS = Path(__file__).parents[1] / "docs"
GUIDES = ("protect.md", "check.md", "repair.md", "sequences.md", "scale.md", "methods.md")
PRETRAINED = r"(EleutherAI|HuggingFaceTB)/[\w-]+"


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
        exec(re.sub(PRETRAINED, "tiny", example), given)
    return given


def write_rows(form, *names):
    for seed, name in enumerate(names):
        Path(name).write_text("\n".join(map(json.dumps, tiny.rows(form, 8, seed))))


def write_guides_inputs():
    """The files and folders that the guides name."""
    for model in (models := repair_tests.pair()):
        model.config.max_position_embeddings = 256
    base, tuned = map(repair_tests.saved, models, ("base", "tuned"))
    for name in ("BASE", "MODEL", "TUNED", "TUNED_1", "TUNED_2", "OUTPUT_DIR", "RUN/checkpoint-1"):
        shutil.copytree(base if name in ("BASE", "MODEL") else tuned, name)
        tiny.tokenizer().save_pretrained(name)
    files = {"new": repair_tests.NEW[:80], "old": repair_tests.OLD[:80], "held_out": repair_tests.HELD_OUT}
    files |= {"math": repair_tests.HELD_OUT, "dolly": [{"instruction": "w1", "context": "", "response": "w2"}]}
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_rows(
        "prompt", "goal.jsonl", *(f"{month}.{side}.jsonl" for month in ("march", "april") for side in ("train", "test"))
    )
    for name in ("new.csv", "new.test.csv"):
        Path(name).write_text("question,answer\n" + "".join(f"w{number} w1,w2\n" for number in range(8)))


def run_command(words):
    """Run a command briefly, and in this process. A launcher's flags need only parse: other tests start real ones."""
    if words[0] == "accelerate":
        launched = launch_command_parser().parse_args(words[2:])
        assert launched.module and (DOCS.parent / launched.config_file).exists()
        words = ["replay-trainer", *launched.training_script_args]
    assert words[0] == "replay-trainer", words
    command = [re.sub(r"^standard.*", "smoke", word) for word in words[1:]]
    if command[0] == "sft":
        command = launch._sort_arguments(train.make_parser("sft"), command)[0]
    briefly = {"self-replay": ["--rows", "2"], "repair": ["--distill-steps", "2", "--retention", "held_out.jsonl"]}
    briefly["compare"] = ["--limit", "2"] * ("--retention" not in command)
    if {"ifeval", "--load-in-4bit"} & set(command):  # These need a longer context, and wider layers.
        save(tiny.llama(max_position_embeddings=2048, hidden_size=64, intermediate_size=64), "larger")
        command[1:3] = ["larger"] * 2
    briefly["sft"] = ["--max_steps", "1", "--self_replay_rows", "4", "--self_replay_length", "4", "--bf16", "false"]
    assert main(command + briefly.get(command[0], [])) != 2, command


@pytest.mark.parametrize("name", GUIDES)
def test_every_block_of_a_guide_runs(name, request):
    write_guides_inputs()
    save(tiny.llama(max_position_embeddings=1024), "tiny")
    if name == "check.md":
        request.getfixturevalue("lm_eval")
    names = {"model": "tiny", "args": tiny.arguments(SFTConfig, max_steps=3), "new": tiny.data("text", 8, 9)}
    found = re.findall(r"```(\w*)\n(.*?)```", (DOCS / name).read_text("utf-8"), re.DOTALL)
    assert found
    for language, block in found:
        block = re.sub(PRETRAINED, "tiny", block)
        if language == "python":
            exec(block, names)
        elif language == "yaml":
            Path(block.split()[1]).write_text(block)
        else:
            for line in block.replace("\\\n", "").splitlines():
                run_command(shlex.split(line))


def test_the_references_examples():
    write_rows("text", "old.jsonl", "math.jsonl", "goal.jsonl")
    write_rows("messages", "general.jsonl", "held_out.jsonl")
    write_rows("prompt", "march.train.jsonl", "march.test.jsonl")
    given = {name: getattr(replay_trainer, name) for name in replay_trainer.__all__}
    given |= {"model": "tiny", "base": "tiny", "tuned": "tiny", "args": tiny.arguments(SFTConfig, max_steps=3)}
    given |= {"new": tiny.data("text", 8, 9), "general": "old.jsonl", "held_out": "math.jsonl"}
    tasks = {name: replay_trainer.Task(name, "march.train.jsonl", "march.test.jsonl") for name in ("march", "april")}
    found = run_page("techniques.md", **given | tasks)
    assert found["second"].ewc_gamma and Path("fisher.safetensors").exists() and len(found["buffer"])
    assert run_page("measuring.md", **given)["ranking"].best and run_page("reports.md", **given)["report"].passed
    found = {"args": tiny.arguments(DPOConfig, bf16=False, max_steps=2), "pairs": Dataset.from_list(pairs(8, 1))}
    preferences, flags = examples("trainers.md")
    exec(re.sub(PRETRAINED, "tiny", preferences), found)
    assert found["trainer"].train().metrics["replay/row_share"] == pytest.approx(0.125, abs=0.02)
    exec(flags, found)


def test_the_notebook():
    for part in (tiny.llama(vocab_size=384, max_position_embeddings=1024), ByT5Tokenizer()):
        part.save_pretrained("tiny")
    found = run_page("../recipes/protect_check_repair.ipynb")
    assert found["checked"].verdict and found["repaired"].repair and Path("protected/README.md").exists()
    assert not set(found["new"]["text"]) & set(found["lines"][-50:])


def test_every_page_with_python_is_run():
    named = set(re.findall(r'run_page\(\s*"(.*?)"', Path(__file__).read_text("utf-8")))
    assert {page.name for page in DOCS.glob("*.md") if examples(page.name)} <= named | {*GUIDES, "trainers.md"}


def test_the_references_commands(hub):
    """But for those that need a server, or public data."""
    write_guides_inputs()
    compare("BASE", "TUNED", "held_out.jsonl").save("report.json")
    hub.repos["owner/model"] = {"README.md": b"A model."}
    found = [command for page in DOCS.glob("*.md") if page.name not in GUIDES for command in commands(page)]
    for command in (command for command in found if not re.search("http:|ifeval", " ".join(command))):
        run_command(["replay-trainer", *command])
    assert len(found) > 8 and hub.commits


def test_the_page_of_settings_is_what_the_code_gives():
    assert runpy.run_path(str(DOCS / "_settings.py"))["page"]() == (DOCS / "settings.md").read_text("utf-8")


def test_every_link_leads_somewhere():
    pages = {path: path.read_text("utf-8") for path in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]}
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

from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from replay_trainer.cli import main
from replay_trainer.evaluate import Report, SliceResult, publish, write_model_card
from replay_trainer.report.report import Example

EXISTING_CARD = """\
---
license: mit  # Chosen with care.
model-index:
- name: mine
  results:
  - task: {type: text-generation}
    dataset: {name: Theirs, type: them/theirs}
    metrics:
    - {type: accuracy, value: 61.5}

# Keep these in order.
tags: [b, a]
---
# My model

Some words.
"""
SECRET = "a private question"


def report(*names, drop=5.0):
    examples = [Example(SECRET, "yes", "yes", "no")]
    result = SliceResult(
        metric="contains",
        unit="accuracy",
        base=90.0,
        score=90 - drop,
        drop=drop,
        low=drop - 2,
        high=drop + 2,
        n=200,
        examples=examples,
    )
    history = [{"step": step, "drops": dict.fromkeys(names, drop * step)} for step in (0, 1, 2)]
    return Report(slices=dict.fromkeys(names, replace(result, verdict="fail", max_drop=1.0)), history=history)


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def results(text):
    return {
        (found.dataset_config, found.metric_type): found.metric_value for found in ModelCard(text).data.eval_results
    }


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_retention_section_and_results_are_rewritten(newline):
    readme = Path("README.md")
    readme.write_bytes(EXISTING_CARD.replace("\n", newline).encode())
    write_model_card(report("math", "code"), ".")
    readme.write_bytes(readme.read_bytes() + f"{newline}## Later words{newline}".encode())
    write_model_card(report("math", drop=7.0), readme)
    text, before = readme.read_text(), files()
    assert text.startswith("---\nlicense: mit  # Chosen with care.\nmodel-index:\n")
    assert "\n\n# Keep these in order.\ntags: [b, a]\n---\n# My model\n\nSome words.\n\n<!--" in text
    assert text.endswith("-->\n\n## Later words\n") and "code" not in text
    assert results(text) == {(None, "accuracy"): 61.5, ("math", "contains"): 83, ("math", "retention_drop"): 7}
    assert readme.read_bytes().count(newline.encode()) == text.count("\n")
    write_model_card(report("math", drop=7.0), ".")
    assert files() == before


@pytest.mark.parametrize(
    "existing", ["", "# Title", "---\n---\nText", "\ufeff---\n{license: mit}\n---\nText\n\n---\nMore"]
)
def test_any_card_takes_the_section(existing):
    Path("README.md").write_text(existing)
    text = write_model_card(report("math"), ".").read_text()
    assert results(text)["math", "retention_drop"] == 5
    assert existing.split("---\n", 2)[-1] in text and ("mit" in existing) == (ModelCard(text).data.license == "mit")
    assert write_model_card(report("math"), ".").read_text() == text


@pytest.mark.parametrize(
    "existing", ["---\na: [\n---\n", "---\nmodel-index: 3\n---\n", "<!-- replay_trainer:start -->\nMine"]
)
def test_a_card_that_cannot_be_understood_is_left_alone(existing):
    Path("README.md").write_text(existing)
    with pytest.raises(ValueError, match="left as it is"):
        write_model_card(report("math"), ".")
    assert files() == {"README.md": existing.encode()}


@pytest.mark.parametrize(
    "name",
    [
        "a|b",
        "<!-- replay_trainer:end -->",
        "*x* _y_ `z` [l](u) <b>",
        "$\\frac$",
        "no",
        "a: b\n---\n# c",
        "[red]x",
        "=1+1",
        "<script>a</script>",
    ],
)
def test_slice_names_are_escaped(name):
    text = write_model_card(report(name), "model").read_text()
    assert write_model_card(report(name), "model").read_text() == text
    assert (name, "contains") in results(text)
    metadata, body = text.removeprefix("---\n").split("\n---\n", 1)
    assert yaml.safe_load(metadata).keys() == {"model-index"}
    cells = [token.children for token in MarkdownIt("commonmark").enable("table").parse(body) if token.children]
    assert [("text", name.replace("\n", " "))] in [[(part.type, part.content) for part in cell] for cell in cells]
    assert name.replace("\n", " ") in str(report(name))


def test_generations_are_escaped():
    said = "a|b $x$ <script>\n# =1 \x1b[31m"
    found = report("math")
    found.slices["math"].examples[0] = Example(said, said, said, said)
    page = (
        MarkdownIt("commonmark").enable("table").render(write_model_card(found, ".", include_examples=True).read_text())
    )
    assert page.count("<td>a|b $x$ &lt;script&gt;\\n# =1 \\u001b[31m</td>") == 3 and "\x1b" not in str(found)


def test_a_new_report_removes_the_earlier_reports_files():
    write_model_card(report("math"), ".", include_examples=True)
    write_model_card(Report(slices={}), ".")
    assert list(files()) == ["README.md"] and SECRET.encode() not in files()["README.md"]


def test_items_are_quoted_only_on_request():
    write_model_card(report("math"), ".")
    assert not any(SECRET.encode() in content for content in files().values())
    write_model_card(report("math"), ".", include_examples=True)
    assert {name for name, content in files().items() if SECRET.encode() in content} == {
        "README.md",
        "retention/report.json",
    }


@pytest.mark.parametrize("flags", [[], ["--create-pr"], ["--include-examples"]])
def test_publish_uploads_exactly_the_card_the_plots_and_the_report(hub, flags, capsys):
    hub.repos["me/model"] = {"README.md": EXISTING_CARD.encode(), "model.safetensors": b"weights"}
    report("math").save("report.json")
    assert main(["publish", "report.json", "me/model", *flags]) == 0
    (commit,) = hub.commits
    assert commit["files"].keys() == {
        "README.md",
        "retention/drops.png",
        "retention/history.png",
        "retention/report.json",
    }
    assert commit["parent"] and commit["is_pr"] == ("--create-pr" in flags) == (
        "discussions" in capsys.readouterr().out
    )
    assert b"Some words." in commit["files"]["README.md"] and b"| math | contains |" in commit["files"]["README.md"]
    assert any(SECRET.encode() in content for content in commit["files"].values()) == ("--include-examples" in flags)


def test_publish_needs_the_repo_but_not_a_card(hub):
    with pytest.raises(ValueError, match="no model me/model"):
        publish(report("math"), "me/model")
    hub.repos["me/model"], hub.branches["me/model", "draft"] = {}, {"other": b""}
    publish(report("math"), "me/model", revision="draft")
    assert not hub.repos["me/model"] and b"\n# model\n" in hub.branches["me/model", "draft"]["README.md"]

"""The recipes for speech, images and preferences, from files as their users have them."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import soundfile

from replay_trainer.evaluate import Report, compare
from tests import tiny
from tests.evaluate.test_compare import save
from tests.kinds import models
from tests.kinds.trainers import pairs

FILES = "--dataset_name new.jsonl --target_dataset goal.jsonl --replay_dataset old.jsonl --retention_dataset kept.jsonl"


@pytest.fixture
def run(monkeypatch):
    def recipe(name, flags="", **rows):
        for file, own in rows.items():
            Path(f"{file}.jsonl").write_text("\n".join(map(json.dumps, own)))
        flags = f"{FILES} --model_name_or_path start --output_dir out --max_steps 2 --replay_ratio 0.25 {flags}"
        monkeypatch.setattr(sys, "argv", [name, *flags.split(), "--replay_kl_weight", "1", "--retention_steps", "0"])
        runpy.run_path(str(Path(__file__).parents[2] / "recipes" / name), run_name="__main__")
        assert "## Retention" in Path("out/README.md").read_text("utf-8")
        return Report.load("out/retention/report.json")

    return recipe


def test_speech(run):
    def rows(seed, language):
        for index, row in enumerate(models.spoken(6, seed)):
            soundfile.write(path := f"{seed}-{index}.wav", row["audio"]["array"], 2 * models.RATE)
            yield row | {"audio": path, "language": language}

    models.whisper().save_pretrained("start"), models.whisper_processor().save_pretrained("start")
    report = run("speech_with_replay.py", new=rows(0, "de"), goal=rows(1, "de"), old=rows(2, "en"), kept=rows(3, "en"))
    assert [(found.metric, found.is_target) for found in report.slices.values()] == [("wer", False), ("wer", True)]
    assert "automatic-speech-recognition" in Path("out/README.md").read_text("utf-8")


def test_new_classes_leave_the_start_as_good_as_it_was(run):
    def rows(seed, ending=""):
        for index, row in enumerate(models.classed(9, seed)):
            row["image"].save(path := f"{seed}-{index}.png")
            yield {"image": path, "label": row["label"] + ending}

    models.vit().save_pretrained("start"), models.image_processor().save_pretrained("start")
    report = run("new_image_classes.py", new=rows(0, "ish"), goal=rows(1, "ish"), old=rows(2), kept=rows(3))
    again = compare("start", "out", ["kept.jsonl"], progress=False).slices["kept"]
    assert (report.slices["kept"].base, report.slices["kept"].score) == (again.base, again.score)
    assert report.slices["goal"].base == 0 < again.base


def test_dpo(run):
    save(tiny.llama(), "start")
    general = {"old": tiny.rows("messages", 8, 2), "kept": tiny.rows("messages", 8, 3)}
    report = run("dpo_with_replay.py", "--learning_rate 0.01", new=pairs(16, 0), goal=pairs(6, 1), **general)
    assert report.slices["eval"].is_target and report.slices["kept"].drop != 0

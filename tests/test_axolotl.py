"""The plugin, under the real Axolotl. `.ci/versions` installs it."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from replay_trainer.evaluate import Report, compare
from tests import tiny
from tests.distributed.test_engines import ROOT
from tests.evaluate.test_compare import save

pytestmark = pytest.mark.skipif(not find_spec("axolotl"), reason="Needs Axolotl.")
NEW = 24
CONFIG = {
    "base_model": "tiny",
    "datasets": [{"path": "new.jsonl", "ds_type": "json", "type": "completion"}],
    "dataset_num_proc": 1,
    "output_dir": "out",
    "sequence_len": 32,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_epochs": 2,
    "learning_rate": 0.01,
    "optimizer": "adamw_torch",
    "bf16": False,
    "fp16": False,
    "dataloader_num_workers": 0,
    "plugins": ["replay_trainer.axolotl.ReplayPlugin"],
}
SECTION = {"replay_dataset": "old.jsonl", "retention_dataset": "kept.jsonl", "replay_ratio": 0.25}


@pytest.fixture(autouse=True)
def inputs(in_scratch_folder, monkeypatch):
    monkeypatch.setenv("AXOLOTL_DO_NOT_TRACK", "1")
    save(tiny.llama(), "tiny")
    for seed, name in enumerate(("new", "old", "kept")):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, tiny.rows("text", NEW, seed))))


def train(**changes):
    Path("run.yaml").write_text(yaml.safe_dump(CONFIG | changes))
    command, environment = (
        [sys.executable, "-m", "axolotl.cli.train", "run.yaml"],
        {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"},
    )
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-3000:]
    return done.stdout


def saved_drop():
    return compare("tiny", "out", "kept.jsonl").slices["retention"].drop


def test_a_yaml_switches_on_replay_and_the_card_is_of_the_saved_weights():
    output = train(replay_trainer=SECTION | {"replay_kl_weight": 2, "max_drop": {"loss": 9}}, save_steps=10)
    report = Report.load("out/retention/report.json")
    assert report.passed and "95% interval" in output and "## Retention" in Path("out/README.md").read_text()
    assert report.training["trained"]["new_rows"] == 2 * NEW and report.training["trained"]["row_share"] == 0.25
    assert saved_drop() == pytest.approx(report.slices["retention"].drop, 1e-4)

    whole = load_file("out/model.safetensors")
    resumed = {"resume_from_checkpoint": "out/checkpoint-10", "output_dir": "resumed", "save_steps": 10}
    train(replay_trainer=SECTION | {"replay_kl_weight": 2, "max_drop": {"loss": 9}}, **resumed)
    assert (
        max(tiny.distance(whole[name], found) for name, found in load_file("resumed/model.safetensors").items()) < 1e-6
    )


@pytest.mark.parametrize("changes", [{}, {"sample_packing": True}], ids=str)
def test_the_plugin_alone_adds_the_models_own_rows(changes):
    output = train(**changes)
    assert "chose how to protect" in output and "Protection added" in output
    assert Path("out/_replay/self_replay.jsonl").exists() and Path("out/model.safetensors").exists()


def test_packed_rows_and_an_adapter():
    adapter = {"adapter": "lora", "lora_r": 2, "lora_alpha": 4, "lora_target_linear": True}
    adapter |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}  # They need CUDA.
    section = SECTION | {"replay_kl_weight": 2, "ewc_lambda": 0.1, "ewc_rows": 2}
    train(replay_trainer=section, sample_packing=True, gradient_accumulation_steps=1, sequence_len=16, **adapter)
    report = Report.load("out/retention/report.json")
    trained = report.training["trained"]
    assert 0 < trained["new_rows"] < NEW and trained["token_share"] == pytest.approx(0.25, abs=0.08)
    assert saved_drop() == pytest.approx(report.slices["retention"].drop, 1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"replay_trainer": "on"}, "replay_trainer"),
        ({"replay_trainer": {"replay_rato": 0.1}}, "Did you mean replay_ratio"),
        ({"replay_trainer": SECTION | {"replay_ratio": 2}}, "replay_ratio"),
        ({"replay_trainer": SECTION | {"lora_rank": 2}}, "Use its adapter"),
        ({"replay_trainer": SECTION, "rl": "dpo"}, "cannot work with rl"),
        ({"replay_trainer": SECTION, "qat": {"weight_dtype": "int8"}}, "after they were measured"),
    ],
)
def test_what_cannot_work_is_refused_as_the_yaml_is_read(changes, message):
    from axolotl.cli.config import load_cfg

    Path("run.yaml").write_text(yaml.safe_dump(CONFIG | changes))
    with pytest.raises(ValueError, match=message):
        load_cfg("run.yaml")

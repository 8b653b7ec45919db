"""The built-in methods have no powers that a user's method lacks, and each lives in one folder."""

import ast
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import replay_trainer
from replay_trainer import Method, ReplayConfig
from tests import tiny
from tests.tiny import arguments, data, trained
from tests.trainers.test_drop_in import causal

PACKAGE = Path(replay_trainer.__file__).parent
OLD = data("tokens", 9, 3)
KEPT = {"kept": tiny.rows("text", 40, 5)}
SAVING = {"save_strategy": "steps", "save_steps": 2}
KL = {"replay_kl_weight": 1, "replay_weight": 0.5}


@pytest.mark.parametrize(
    ("method_settings", "shared"),
    [
        ({"ewc_lambda": 5}, {}),
        ({"gradient_projection": "gem"}, {"replay_ratio": 0}),
        ({"gradient_projection": "agem_update"}, {"replay_ratio": 0}),
        ({"keep_budget": True, "steering_steps": 1}, KL | {"max_drop": 0.5}),
    ],
    ids=str,
)
def test_a_built_in_method_passed_in_methods_trains_as_its_settings_do(method_settings, shared):
    def weights(settings, methods=()):
        config = ReplayConfig(**settings)
        return trained(causal(replay_dataset=OLD, retention_dataset=KEPT, replay_config=config, methods=methods))

    method = ReplayConfig(**method_settings | shared).make_methods(has_replay=True)[-1]
    expected = weights(method_settings | shared)
    assert torch.equal(weights(shared, [method]), expected)
    assert not torch.equal(weights(shared), expected)


def test_built_in_methods_use_no_private_name_of_another_object():
    paths = [path for config in PACKAGE.glob("methods/*/config.py") for path in config.parent.glob("*.py")]
    assert len(paths) > 20
    public = ("__", "_replace", "_fields")  # The last two are a named tuple's.
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith(public):
                assert ast.unparse(node.value) == "self", f"{path}: {ast.unparse(node)}"


def test_a_new_folder_adds_its_fields_to_the_config():
    package = shutil.copytree(PACKAGE, "replay_trainer", ignore=shutil.ignore_patterns("__pycache__"))
    (folder := Path(package, "methods/extra")).mkdir()
    (folder / "config.py").write_text(
        "from dataclasses import dataclass\n"
        "from replay_trainer.methods.settings import MethodSettings\n"
        "@dataclass(kw_only=True)\n"
        "class ExtraSettings(MethodSettings):\n"
        "    extra: int = 0\n"
    )
    script = "from replay_trainer import RoDConfig; print(RoDConfig(extra=3, ewc_lambda=1).extra)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "3\n"


class Decay(Method):
    def __init__(self, rate):
        self.rate = rate

    def setup(self, context):
        context.metrics["decay/rate"] = self.rate

    def after_update(self, shards):
        for shard in shards:
            shard.weights.mul_(1 - self.rate)

    def resume_settings(self):
        return {"rate": self.rate}

    def summary(self):
        return {"decay": self.rate}


@dataclass(kw_only=True)
class DecayConfig(ReplayConfig):
    decay: float = 0.0

    def make_methods(self, has_replay):
        return super().make_methods(has_replay) + ([Decay(self.decay)] if self.decay else [])


def test_a_users_config_turns_on_a_method_as_a_built_in_field_does():
    trainer = causal(replay_config=DecayConfig(decay=0.1), retention_dataset=KEPT)
    assert torch.equal(trained(trainer), trained(causal(methods=[Decay(0.1)])))
    assert trainer.retention_report().training["settings"]["decay"] == 0.1
    assert any(entry.get("decay/rate") == 0.1 for entry in trainer.state.log_history)


def test_a_resume_with_other_settings_of_a_method_is_refused():
    causal(args=arguments(**SAVING), methods=[Decay(0.1)]).train()
    with pytest.raises(ValueError, match=r"these changed: Decay's rate.*checkpoint has Decay's rate=0\.1\)"):
        causal(args=arguments(**SAVING), methods=[Decay(0.2)]).train("out/checkpoint-2")


@pytest.mark.parametrize(("need", "message"), [("held_out_rows", '="self"'), ("validation_items", "set max_drop")])
def test_a_need_that_the_run_cannot_meet_names_the_remedy(need, message):
    with pytest.raises(ValueError, match=message):
        causal(replay_dataset=OLD, methods=[type("Mine", (Method,), {"needs": [need]})()])

"""Every cell of the table in docs/trainers.md: a yes changes the weights, and a no is refused before training."""

import math
import re
from functools import cache
from pathlib import Path

import pytest

from replay_trainer import ReplayBuffer
from tests import tiny
from tests.kinds.trainers import KINDS, make

HALF = {"replay_ratio": 0.5}
# Each option's settings and replay data, and the option that it adds to.
OPTIONS = {
    "Auto": ({"auto": True}, 8, None),
    "Replay": (HALF, 8, None),
    "Self-replay": (HALF | {"self_replay_rows": 4, "self_replay_length": 3}, "self", None),
    "Distillation": (HALF | {"replay_kl_weight": 5}, 8, "Replay"),
    "LwF": ({"lwf_weight": 5}, None, None),
    "EWC, MAS": (HALF | {"ewc_lambda": 5, "ewc_rows": 3}, 8, "Replay"),
    "SI, uniform": ({"ewc_lambda": 5, "ewc_importance": "uniform"}, None, None),
    "GEM": ({"replay_ratio": 0, "gradient_projection": "gem_update", "projection_margin": 0.5}, 8, None),
    "Budget": (HALF | {"keep_budget": True, "max_drop": "loss=50,accuracy=99", "steering_steps": 1}, 8, None),
    "Buffer": (HALF, "buffer", None),
    "LoRA": (HALF | {"lora_rank": 2}, 8, None),
}


def cells():
    page = (Path(__file__).parents[2] / "docs/trainers.md").read_text("utf-8")
    table = re.search(r"^\| Kind \| Auto .*?\n\n", page, re.MULTILINE | re.DOTALL)[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines())
    return [(row[0], option, cell) for row in rows for option, cell in zip(header[1:], row[1:], strict=True)]


def trainer_with(kind, option):
    config, replay, _ = OPTIONS[option] if option else (None, None, None)
    kept = {"Auto": 4, "Replay": 4, "Budget": 192 if kind in ("CLIP", "Embeddings") else 24}.get(option, 0)
    if option == "Auto" and [kind, "Self-replay", "yes"] in map(list, cells()):
        config = config | {"self_replay_rows": 4, "self_replay_length": 3}
    return make(kind, config, ReplayBuffer(4) if replay == "buffer" else replay, kept)


@cache
def trained(kind, option):
    trainer = trainer_with(kind, option)
    return tiny.trained(trainer), trainer.retention_report() if option in ("Auto", "Replay", "Budget") else None


def test_the_table_is_whole():
    assert [cell[:2] for cell in cells()] == [(kind, option) for kind in KINDS for option in OPTIONS]


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_option_it_is_its_parent_bit_for_bit(kind):
    assert trained(kind, None)[0].equal(tiny.trained(make(kind, is_parent=True)))


@pytest.mark.parametrize(("kind", "option", "cell"), cells())
def test_cell(kind, option, cell):
    if cell == "no":
        with pytest.raises(ValueError, match=r"(?i)self|lwf|distill|importance|projection|buffer|stored row|lora_rank"):
            trainer_with(kind, option)
    elif option == "LoRA":
        (trainer := trainer_with(kind, option)).train()
        assert cell == "yes" and any(one.any() for name, one in trainer.model.named_parameters() if "lora_B" in name)
    else:
        weights, report = trained(kind, option)
        assert cell == "yes" and 1e-6 < tiny.distance(weights, trained(kind, OPTIONS[option][2])[0]) < math.inf
        assert report is None or math.isfinite(report.slices["kept"].drop)
        assert option != "Budget" or "steering" in report.training

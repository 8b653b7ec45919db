"""Stored files that no recorded run has, made by rewriting today's in the earlier format."""

import json
from pathlib import Path

import torch
import transformers

from replay_trainer import ReplayTrainer
from tests import tiny
from tests.inference.test_prefix_tree import GROUPED


def test_wrong_base_scores_of_a_model_with_a_state_are_replaced_in_a_resume():
    def trainer():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("lfm2", **GROUPED, layer_types=["conv", "full_attention"])
        model, args = transformers.AutoModelForCausalLM.from_config(config), tiny.arguments(max_steps=2)
        args.save_strategy, args.save_steps = "steps", 1
        rows = tiny.data("tokens", 8, 1)
        return ReplayTrainer(model, args, tiny.collator(), rows, retention_dataset={"old": tiny.rows("tokens", 8, 2)})

    (first := trainer()).train()
    state = json.loads((path := Path("out/checkpoint-1/replay_state.json")).read_text())
    del state["self_replay_rows"]
    state["retention"]["base"]["old"]["values"] = [1.0] * 8
    path.write_text(json.dumps(state | {"version": 2}))
    path.with_name("replay_manifest.json").unlink()  # It has the file's size.
    (resumed := trainer()).train("out/checkpoint-1")
    assert resumed.retention_report().slices["old"].base == first.retention_report().slices["old"].base

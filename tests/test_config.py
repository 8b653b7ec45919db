from dataclasses import fields

import pytest
from trl import ModelConfig, ScriptArguments, SFTConfig, TrlParser

from replay_trainer import ReplayConfig, RoDConfig, SequenceConfig


@pytest.mark.parametrize(
    "settings",
    [
        {"replay_ratio": 1},
        {"replay_ratio": -0.1},
        {"replay_ratio": float("nan")},
        {"replay_ratio": "0.1"},
        {"replay_weight": -1},
        {"replay_loss_mean": "sum"},
        {"replay_source_weights": {"a": 0}},
        {"replay_source_weights": {"a": -1}},
        {"replay_source_weights": 3},
        {"gradient_projection": "pcgrad"},
        {"projection_rows": 4},
        {"lora_rank": 0},
        {"lora_rank": 2.5},
        {"max_drop": "loss=small"},
        {"max_drop": {}},
        {"max_drop": float("inf")},
        {"retention_steps": 2.5},
        {"retention_batch_size": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ReplayConfig(**settings)


def test_flags_and_yaml_give_the_same_config(tmp_path):
    def parse(*flags):
        return TrlParser((ScriptArguments, ModelConfig, ReplayConfig)).parse_args_and_config(flags)[-1]

    expected = ReplayConfig(replay_ratio=0.2, replay_source_weights={"a": 1, "b": 3}, max_drop=0.05, lora_rank=4)
    (tmp_path / "run.yaml").write_text(
        "replay_ratio: 0.2\nreplay_source_weights: {a: 1, b: 3}\nmax_drop: 0.05\nlora_rank: 4"
    )
    assert parse("--config", "run.yaml") == expected
    for weights in ("a=1, b=3", '{"a": 1, "b": 3}'):
        assert (
            parse("--replay_ratio=0.2", "--replay_source_weights", weights, "--max_drop=0.05", "--lora_rank=4")
            == expected
        )


def test_no_field_collides_with_trls():
    theirs = {field.name for cls in (ScriptArguments, SFTConfig, ModelConfig) for field in fields(cls)}
    assert not theirs & {field.name for field in fields(RoDConfig) + fields(SequenceConfig)}

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import Trainer

from replay_trainer import ReplayConfig, ReplayTrainer
from replay_trainer.evaluate import Slice
from tests import tiny
from tests.tiny import arguments, data, trained
from tests.trainers.test_drop_in import ADAM, causal, sft

SAVING = {**ADAM, "per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 1}
QUESTIONS = [
    {"prompt": text, "metric": "regex", "pattern": "^w[0-2]", "max_new_tokens": 3} for text in tiny.sentences(12, 6)
]


def make(kind="causal", ratio=0.3, **changes):
    replay = {"a": data("text", 5, 2), "b": data("prompt", 3, 3)}
    config = ReplayConfig(replay_ratio=ratio, retention_steps=3, lora_rank=2 if kind == "lora" else None)
    options = {
        "replay_dataset": replay,
        "retention_dataset": {"loss": data("text", 6, 4), "asked": QUESTIONS},
        "replay_config": config,
    }
    settings = dict(SAVING)
    if kind == "streams":
        replay["a"] = data("text", 200, 2).to_iterable_dataset()
        options["train_dataset"], settings["max_steps"] = data("tokens", 21, 1).to_iterable_dataset(), 8
    if kind == "sft":
        return sft(model=tiny.gpt2(dropout=0.1), settings=settings, **options | changes)
    return causal(model=tiny.gpt2(dropout=0.1), **{"args": arguments(**settings)} | options | changes)


@pytest.mark.parametrize("kind", ["causal", "sft", "lora", "streams"])
def test_every_checkpoint_resumes_to_the_same_weights_and_report(kind):
    whole = make(kind)
    expected = trained(whole)
    assert whole.state.global_step == 8
    assert whole.retention_report().slices["asked"].examples or kind != "causal"
    for step in range(1, 9) if kind == "causal" else (6,):
        resumed = make(kind)
        assert torch.equal(trained(resumed, resume_from_checkpoint=f"out/checkpoint-{step}"), expected), step
        assert resumed.retention_report() == whole.retention_report(), step


@pytest.mark.parametrize("kind", ["tokens", "stream"])
def test_a_run_that_ended_within_an_epoch_takes_no_further_step_when_resumed(kind):
    def short(max_steps=2):
        rows = data("tokens", 21, 1)
        args = arguments(**SAVING | {"max_steps": max_steps, "lr_scheduler_type": "constant"})
        return make(args=args, train_dataset=rows.to_iterable_dataset() if kind == "stream" else rows)

    whole, resumed, longer = short(), short(), short(3)
    assert torch.equal(trained(whole), trained(resumed, resume_from_checkpoint=True))
    assert resumed.state.global_step == 2 and resumed.retention_report() == whole.retention_report()
    assert longer.train(True).global_step == 3


def test_a_checkpoint_moved_alone_still_has_the_base_scores_and_no_text():
    whole = make()
    whole.train()
    shutil.move("out/checkpoint-6", "elsewhere")
    resumed = make()
    resumed.train("elsewhere")
    assert resumed.retention_report().slices["asked"].drop == whole.retention_report().slices["asked"].drop
    assert QUESTIONS[0]["prompt"] not in Path("elsewhere/replay_state.json").read_text()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"ratio": 0.5}, "replay_ratio"),
        ({"ratio": 0}, "replay_ratio"),
        ({"train_dataset": data("tokens", 21, 9)}, "the rows of train_dataset"),
        ({"replay_dataset": {"a": data("text", 5, 2), "b": data("prompt", 3, 8)}}, "the rows of b"),
        ({"retention_dataset": {"loss": data("text", 6, 5)}}, r"slices \['loss'\]"),
    ],
)
def test_resuming_on_something_else_names_what_changed(changes, named):
    make().train()
    with pytest.raises(ValueError, match=named):
        make(**changes).train(resume_from_checkpoint=True)


def test_a_newer_format_is_refused():
    make().train()
    path = Path("out/checkpoint-8/replay_state.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        make().train(resume_from_checkpoint=True)


def test_a_stock_checkpoint_is_measured_against_the_model_passed():
    retention = data("text", 6, 4)
    whole = causal(args=arguments(**ADAM), retention_dataset=retention)
    whole.train()
    causal(Trainer, args=arguments(**ADAM, save_strategy="steps", save_steps=1)).train()
    resumed = causal(args=arguments(**ADAM), retention_dataset=retention)
    resumed.train("out/checkpoint-3")
    assert resumed.retention_report().slices == whole.retention_report().slices

    reloaded = type(whole.model).from_pretrained("out/checkpoint-3")
    with pytest.raises(ValueError, match="itself a checkpoint"):
        causal(ReplayTrainer, reloaded, retention_dataset=retention).train("out/checkpoint-3")


def test_the_base_is_scored_again_on_suite_items_that_a_checkpoint_lacks():
    def run(limit, model=None):
        config = ReplayConfig(replay_ratio=0.3, max_drop=90, keep_budget=True, steering_steps=100, retention_steps=0)
        return causal(
            model=model or tiny.llama(max_position_embeddings=1024),
            args=arguments(**SAVING, max_steps=2),
            replay_dataset=data("text", 5, 2),
            retention_dataset=Slice("smoke", limit=limit),
            replay_config=config,
        )

    (whole := run(2)).train()
    run(1).train()
    (resumed := run(2)).train("out/checkpoint-1")
    assert resumed.retention_report().slices == whole.retention_report().slices
    with pytest.raises(ValueError, match="have no base scores"):
        run(2, type(whole.model).from_pretrained("out/checkpoint-1")).train("out/checkpoint-1")

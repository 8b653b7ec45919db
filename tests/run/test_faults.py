import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import Trainer

from replay_trainer import ReplayConfig
from replay_trainer.files import atomic_folder
from replay_trainer.replay.rod import specialist
from tests import tiny
from tests.distributed.test_engines import launch
from tests.replay.test_rod import rod
from tests.tiny import arguments, data, trained
from tests.trainers.test_drop_in import causal


@pytest.mark.slow
def test_a_short_run_of_the_fault_script():
    printed = launch("tests.faults", "--kills", 2)
    assert printed.count("ended the same") == 3 and "(broken)" in printed


def make(new=None, **settings):
    args = arguments(**{"save_strategy": "steps", "save_steps": 2, "max_steps": 6} | settings)
    config = ReplayConfig(ewc_lambda=1, ewc_importance="uniform")
    return causal(args=args, train_dataset=new or data("tokens", 21, 1), replay_config=config)


def test_a_damaged_checkpoint_is_passed_over_or_refused_by_name():
    expected = trained(make())
    os.truncate("out/checkpoint-6/model.safetensors", 100)
    Path("out/checkpoint-4/optimizer.pt").unlink()
    Path("out/checkpoint-9").mkdir()
    for step, cause in (
        (6, "model.safetensors has another size"),
        (4, "optimizer.pt is missing"),
        (7, "no such folder"),
    ):
        with pytest.raises(ValueError, match=cause):
            make().train(f"out/checkpoint-{step}")
    with pytest.warns(UserWarning, match="checkpoint-6 is not whole"):
        assert torch.equal(trained(make(), resume_from_checkpoint=True), expected)


def test_a_stock_checkpoint_that_was_cut_short_is_not_taken():
    causal(Trainer, args=arguments(save_strategy="steps", save_steps=1, max_steps=1)).train()
    os.truncate("out/checkpoint-1/trainer_state.json", 40)
    with pytest.raises(ValueError, match="No valid checkpoint"):
        make().train(True)


def test_a_full_disk_leaves_the_earlier_checkpoint_and_file(monkeypatch):
    expected, trainer, sync = trained(make(output_dir="whole")), make(save_total_limit=1), os.fsync

    def full(descriptor):
        if trainer.state.global_step == 4 and Path("out/checkpoint-4/trainer_state.json").exists():
            raise OSError("No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        trainer.train()
    with pytest.warns(UserWarning, match="checkpoint-4 is not whole.*interrupted"):
        assert torch.equal(trained(make(save_total_limit=1), resume_from_checkpoint=True), expected)
    assert [path.name for path in Path("out").glob("*checkpoint*")] == ["checkpoint-6"]


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_the_same_checkpoints_are_kept_as_by_the_stock_trainer(limit):
    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": limit, "max_steps": 5, **best}
    new = data("tokens", 8, 1)
    for folder, options in (("stock", {}), ("ours", {"retention_dataset": tiny.rows("text", 3, 4)})):
        causal(args=arguments(output_dir=folder, **saving), train_dataset=new, eval_dataset=new, **options).train()
    kept = [sorted(path.name for path in Path(folder).glob("checkpoint-*")) for folder in ("stock", "ours")]
    assert kept[0] == kept[1] and len(kept[0]) == limit
    assert torch.load(f"ours/{kept[1][-1]}/training_args.bin", weights_only=False).save_total_limit == limit


@pytest.mark.parametrize("form", [list, lambda rows: type(data("text", 1, 0)).from_list(rows)], ids=["list", "table"])
def test_one_changed_row_among_many_is_noticed(form):
    rows = tiny.rows("tokens", 600, 1)
    make(form(rows), max_steps=2).train()
    make(form(rows), max_steps=2).train(True)
    rows[1]["labels"][-1] = 6
    with pytest.raises(ValueError, match="the rows of train_dataset"):
        make(form(rows), max_steps=2).train(True)


def test_losing_the_race_to_store_a_specialist_is_no_error(monkeypatch):
    expected = trained(rod({"specialist_max_steps": 2}, reference_model=None))
    shutil.move("out/_replay/specialists", "other")

    def after_the_other_run(path):
        shutil.copytree(Path("other", path.name), path)
        return atomic_folder(path)

    monkeypatch.setattr(specialist, "atomic_folder", after_the_other_run)
    assert torch.equal(trained(rod({"specialist_max_steps": 2}, reference_model=None)), expected)

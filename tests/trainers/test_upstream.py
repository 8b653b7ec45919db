"""Fails when a private part of transformers or TRL that we rely on moves."""

import inspect
from pathlib import Path

import pytest
import torch
import trl.trainer.utils
from transformers import Trainer
from trl import SFTTrainer

from replay_trainer import ReplaySFTTrainer
from replay_trainer.core.checkpoints import fault
from tests import tiny
from tests.trainers.test_drop_in import causal, sft


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        (Trainer._get_collator_with_removed_columns, "data_collator description"),
        (Trainer._remove_unused_columns, "dataset description"),
        (Trainer._get_train_sampler, "train_dataset"),
        (Trainer._track_num_input_tokens, "inputs"),
        (Trainer._prepare_inputs, "inputs"),
        (Trainer._load_best_model, ""),
        (Trainer._save_checkpoint, "model trial"),
        (Trainer._get_output_dir, "trial"),
        (Trainer._push_from_checkpoint, "checkpoint_folder"),
        (Trainer.save_model, "output_dir _internal_call"),
        (SFTTrainer._prepare_dataset, "dataset processing_class args packing formatting_func dataset_name"),
    ],
)
def test_signatures(method, parameters):
    assert list(inspect.signature(method).parameters)[1:] == parameters.split()


def test_each_epoch_runs_in_one_method():
    assert "self._run_epoch(" in inspect.getsource(Trainer._inner_training_loop)


def test_attributes():
    assert {
        "_train_batch_size",
        "_skip_prepare_dataset",
        "_formatting_func",
        "_metrics",
        "_total_train_tokens",
        "completion_only_loss",
    } <= vars(sft(SFTTrainer)).keys()


def test_a_checkpoint_is_whole_before_it_is_pushed_and_before_an_earlier_one_goes(monkeypatch):
    seen, args = [], tiny.arguments(max_steps=2, save_strategy="steps", save_steps=1, save_total_limit=1)
    trainer = causal(args=args, replay_dataset=tiny.data("tokens", 4, 2))
    trainer.args.push_to_hub = True

    def push(folder):
        seen.append((fault(Path(folder)), sorted(path.name for path in Path("out").glob("checkpoint-*"))))

    monkeypatch.setattr(trainer, "_push_from_checkpoint", push)
    trainer.train()
    assert seen == [(None, ["checkpoint-1"]), (None, ["checkpoint-1", "checkpoint-2"])]
    assert not Path("out/checkpoint-1").exists()


@pytest.mark.parametrize("name", ["_run_epoch", "get_batch_samples"])
def test_an_override_whose_target_is_gone_fails_at_once(name, monkeypatch):
    monkeypatch.delattr(Trainer, name)
    with pytest.raises(AttributeError, match=f"has no '{name}'"):
        causal()


def test_trls_output_layer_takes_only_labelled_positions_when_asked(monkeypatch):
    function, heights = trl.trainer.utils._ChunkedLogProbFunction, []
    apply, trainer = function.apply, sft(ReplaySFTTrainer)
    monkeypatch.setattr(function, "apply", lambda hidden, *rest: heights.append(len(hidden)) or apply(hidden, *rest))
    batch = {"input_ids": torch.tensor([[8, 9, 10, 11]]), "labels": torch.tensor([[-100, -100, -100, 11]])}
    batch["attention_mask"] = torch.ones(1, 4, dtype=torch.long)
    with trainer._replay.adapter._within_a_pass():
        ours = trainer.compute_loss(trainer.model, dict(batch))
    assert torch.allclose(ours, trainer.compute_loss(trainer.model, batch)) and heights == [1, 3]

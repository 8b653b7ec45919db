"""Fails when a private part of transformers or TRL that we rely on moves."""

import inspect

import pytest
import torch
import trl.trainer.utils
from transformers import Trainer
from trl import SFTTrainer

from replay_trainer.trainers import upstream
from tests.trainers.test_drop_in import sft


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


def test_a_checkpoint_saves_the_model_before_it_is_pushed_or_rotated():
    source = inspect.getsource(Trainer._save_checkpoint)
    saving = ("self.save_model(output_dir, _internal_call=True)", "_save_rng_state", "TRAINER_STATE_NAME")
    steps = (*saving, "if self.args.push_to_hub:", "save_total_limit=self.args.save_total_limit")
    assert sorted(steps, key=source.index) == list(steps)


def test_trls_output_layer_takes_only_labelled_positions_when_asked(monkeypatch):
    function, heights = trl.trainer.utils._ChunkedLogProbFunction, []
    apply, trainer = function.apply, sft(SFTTrainer)
    monkeypatch.setattr(function, "apply", lambda hidden, *rest: heights.append(len(hidden)) or apply(hidden, *rest))
    batch = {"input_ids": torch.tensor([[8, 9, 10, 11]]), "labels": torch.tensor([[-100, -100, -100, 11]])}
    batch["attention_mask"] = torch.ones(1, 4, dtype=torch.long)
    with upstream.only_labelled_positions(trainer):
        ours = trainer.compute_loss(trainer.model, dict(batch))
    assert torch.allclose(ours, trainer.compute_loss(trainer.model, batch)) and heights == [1, 3]

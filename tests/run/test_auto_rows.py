"""Automatic protection with rows that are packed or repeated."""

import pytest
import torch

from tests import tiny
from tests.run.test_auto import auto, make, written

PACKED = {"packing": True, "max_length": 60}


@pytest.mark.parametrize("arguments", [{}, PACKED])
def test_held_out_rows_that_have_copies_in_training_are_reported(arguments):
    rows = tiny.datasets.Dataset.from_list(tiny.rows("messages", 20, 1) * 8)
    with pytest.warns(UserWarning, match="also stand in the training"):
        (trainer := make(auto(holdout_rows=16), rows, arguments=arguments | {"max_steps": 1})).train()
    assert trainer.retention_report().overlap["slices"]["eval"]["exact"] == 16


def test_each_answer_in_a_pack_has_its_first_token_weighed(monkeypatch):
    trainer, counts = make(auto(self_replay_rows=32), arguments=PACKED | {"max_steps": 8}), []
    factors = (method := trainer._replay.methods["distillation"])._token_weights

    def counted(batch, *args):
        weights, is_replay = found = factors(batch, *args)
        labelled = batch.inputs["labels"].flatten() != -100
        answers = (labelled[1:] & ~labelled[:-1]).nonzero()[:, 0]
        expected = torch.zeros(int(labelled.sum()), dtype=torch.bool)
        expected[labelled.cumsum(0)[answers]] = True
        assert (weights > 2 * weights[is_replay > 0].min()).equal(expected & (is_replay > 0))
        counts.append(int((expected & (is_replay > 0)).sum()) - sum(batch.is_replay))
        return found

    monkeypatch.setattr(method, "_token_weights", counted)
    trainer.train()
    assert min(counts) > 0  # More answers than packs.


def test_enough_rows_are_written_to_fill_the_packs():
    counts = []
    for arguments in ({}, PACKED):
        make(auto(self_replay_rows=None, self_replay_length=20), arguments=arguments | {"max_steps": 40})
        counts.append(len(written()))
    assert counts[1] - 16 == pytest.approx(3 * (counts[0] - 16), abs=3)

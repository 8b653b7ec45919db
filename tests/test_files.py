import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from replay_trainer.distributed import Ranks
from replay_trainer.distributed.sharded_tensors import read_sharded, write_sharded
from replay_trainer.files import read_arrays, write_arrays, write_atomically


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    write_atomically("card.md", "old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically("card.md", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"card.md": "old"}


@given(st.lists(st.lists(st.integers(0, 4), max_size=3), max_size=4))
def test_arrays_written_one_at_a_time_are_those_that_the_library_writes(shapes):
    values = {f"weight {index} é": torch.randn(shape) for index, shape in enumerate(shapes)}
    sizes = {name: found.shape for name, found in values.items()}
    write_sharded("ours", "penalty", 1, {"kind": "é"}, sizes, iter(values.values()), Ranks())
    write_arrays("theirs", "penalty", 1, {name: found.numpy() for name, found in values.items()}, {"kind": "é"})
    ours, about = read_arrays("ours", "penalty", 1)
    theirs, expected = read_sharded("theirs", "penalty", 1, Ranks())
    assert about == expected
    for found in ({name: torch.from_numpy(array) for name, array in ours.items()}, dict(theirs)):
        torch.testing.assert_close(found, values, atol=0, rtol=0)

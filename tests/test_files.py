import os

import pytest

from replay_trainer.files import write_atomically


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    write_atomically("card.md", "old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically("card.md", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"card.md": "old"}

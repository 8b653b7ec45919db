from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from replay_trainer import ReplayBuffer
from replay_trainer.config.sequence import BUFFER_POLICIES


def numbered(start, end, **columns):
    return ({"n": n, **columns} for n in range(start, end))


def inclusion_rates(policy, fill, trials=1500):
    counts = Counter()
    for seed in range(trials):
        fill(buffer := ReplayBuffer(6, policy, seed=seed))
        counts.update(row["n"] for row in buffer.rows)
    return np.array([counts[n] for n in range(30)]) / trials, trials


@pytest.mark.parametrize("policy", BUFFER_POLICIES)
def test_every_row_of_a_stream_is_as_likely_to_be_kept(policy):
    chances, trials = inclusion_rates(policy, lambda buffer: buffer.add(numbered(0, 30)))
    assert chisquare(chances * trials).pvalue > 0.01 and abs(chances - 6 / 30).max() < 0.04


def test_balanced_gives_tasks_the_same_room_and_is_uniform_within_each():
    def fill(buffer):
        buffer.add({"n": n, "task": "rare" if n % 5 == 4 else "common"} for n in range(30))

    chances, _ = inclusion_rates("balanced", fill)
    assert abs(chances - np.where(np.arange(30) % 5 == 4, 3 / 6, 3 / 24)).max() < 0.04


def test_prioritised_keeps_and_replays_the_forgotten_rows_more():
    def fill(buffer):
        buffer.add(numbered(0, 6))
        buffer.record_losses([5, 5, 5, 0, 0, 0])
        buffer.record_losses([5, 5, 5, 1, 2, 3])
        drawn.update(buffer._draw(1, str(buffer.seed)))
        buffer.add(numbered(6, 12))

    drawn = Counter()
    chances, _ = inclusion_rates("prioritised", fill)
    assert chances[:3].max() + 0.03 < chances[3] < chances[4] < chances[5] and drawn[5] > 2 * drawn[0]
    assert chances[6:12].mean() == pytest.approx(0.5, abs=0.02)


@given(st.sampled_from(BUFFER_POLICIES), st.integers(1, 9), st.lists(st.integers(1, 25), min_size=1, max_size=5))
def test_it_is_bounded_and_a_saved_buffer_goes_on_as_it_would_have(policy, size, lengths):
    kept, reloaded = ReplayBuffer(size, policy), ReplayBuffer(size, policy)
    for task, length in enumerate(lengths):
        for buffer in (kept, reloaded):
            buffer.add(numbered(0, length, of=task), f"task {task}")
            buffer.record_losses([row["n"] * task for row in buffer.rows])
        reloaded.save("buffer")
        reloaded = ReplayBuffer.load("buffer")
    assert reloaded.rows == kept.rows and len(kept) == min(size, sum(lengths)) and reloaded.seen == sum(lengths)
    assert all(f"task {row['of']}" == task for task, rows in kept.by_task().items() for row in rows)
    if policy == "balanced":
        sizes = [len(kept.by_task().get(f"task {task}", ())) for task in range(len(lengths))]
        assert all(
            kept_size == length or kept_size >= max(sizes) - 1 for kept_size, length in zip(sizes, lengths, strict=True)
        )


def test_rows_are_copied_as_plain_values():
    row, buffer = {"ids": torch.tensor([1, 2]), "label": np.int64(3), "text": "é\n", "more": [1]}, ReplayBuffer(2)
    buffer.add([row])
    row["more"].append(2)
    assert buffer.rows == [{"ids": [1, 2], "label": 3, "text": "é\n", "more": [1]}]


def test_bad_input_is_refused():
    for attempt, message in [
        (lambda: ReplayBuffer(0), "size"),
        (lambda: ReplayBuffer(1, "newest"), "policy"),
        (lambda: ReplayBuffer(1).add([{"x": object()}]), "not object"),
        (lambda: ReplayBuffer(1).add("rows.jsonl"), "load_rows"),
        (lambda: ReplayBuffer(1).record_losses([1.0]), "each of the 0 rows"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            attempt()
    ReplayBuffer(1).save("buffer")
    Path("buffer").write_bytes(Path("buffer").read_bytes()[:-5])
    with pytest.raises(ValueError, match="damaged"):
        ReplayBuffer.load("buffer")

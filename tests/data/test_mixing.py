from collections import Counter
from itertools import islice

from hypothesis import given
from hypothesis import strategies as st

from replay_trainer.data.batching import Batcher, StepShape
from replay_trainer.data.mixing import NEW, Draw, MixingPlan, ReplayCycle, source_shares
from replay_trainer.data.sources import Source

SOURCES = st.lists(st.tuples(st.integers(1, 20), st.integers(0, 9)), min_size=1, max_size=5).filter(
    lambda found: any(weight for _, weight in found)
)


def cycle(sources):
    sizes, weights = (dict(enumerate(column)) for column in zip(*sources, strict=True))
    return ReplayCycle(list(sizes.values()), source_shares(sizes, weights), seed=3)


def test_300_new_rows_at_a_quarter_make_400():
    assert MixingPlan(300, lambda epoch: iter(range(300)), cycle([(5, 1)]), 0.25).epoch_size == 400


def test_shares_follow_size_unless_there_is_a_stream():
    assert source_shares({"a": 1, "b": 3}, None) == [0.25, 0.75]
    assert source_shares({"a": 1, "b": None}, None) == [0.5, 0.5]


@given(SOURCES, st.integers(0, 300))
def test_starting_midway_is_the_same_as_skipping(sources, start):
    assert list(islice(cycle(sources).draws(start), 20)) == list(islice(cycle(sources).draws(), start, start + 20))


@given(SOURCES, st.integers(1, 200), st.floats(0.01, 0.9))
def test_epochs_hold_each_new_row_once_and_replay_cycles_by_share(sources, size, ratio):
    replay = cycle(sources)
    plan = MixingPlan(size, lambda epoch: iter(range(size)), replay, ratio)
    epochs = [list(plan.draws(epoch)) for epoch in range(3)]
    for draws in epochs:
        assert [draw.row for draw in draws if draw.source == NEW] == list(range(size))
        assert abs(len(draws) - size - ratio * len(draws)) <= 1
    replayed = [draw for draws in epochs for draw in draws if draw.source != NEW]
    for source, ((rows, _), share) in enumerate(zip(sources, replay.shares, strict=True), 1):
        own = [draw.row for draw in replayed if draw.source == source]
        assert abs(len(own) - share * len(replayed)) <= 0.5 + share * len(sources) / 2
        assert all(
            len(set(own[start : start + rows])) == len(own[start : start + rows]) for start in range(0, len(own), rows)
        )


@given(st.lists(st.integers(0, 2), min_size=1, max_size=24), st.integers(1, 4), st.integers(1, 4))
def test_ranks_share_a_step_exactly_and_stay_in_step(origins, batch_size, ranks):
    draws = [Draw(source, row) for row, source in enumerate(origins)]
    batcher = Batcher([Source(name, [None], list) for name in "abc"], groups=[0, 1, 1], causal=True)
    micro_batches = [
        list(batcher.split_step(draws, StepShape(batch_size, 24, ranks, rank), {})) for rank in range(ranks)
    ]
    orders = [
        order for micro_batch_orders in micro_batches for micro_batch in micro_batch_orders for order in micro_batch
    ]
    assert Counter(draw for order in orders if not order.filler for draw in order.draws) == Counter(draws)
    assert len({tuple(map(len, micro_batch_orders)) for micro_batch_orders in micro_batches}) == 1
    assert all(
        len({draw.source == NEW for draw in order.draws}) == 1 and len(order.draws) <= batch_size for order in orders
    )

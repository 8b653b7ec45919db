import math

import evaluate
import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import binary_coverage, loss_coverage
from replay_trainer.evaluate import METRIC_PATH
from replay_trainer.evaluate.statistics import PairedDrop


def binary(lost, gained, n, documents=None):
    base, tuned = [1] * lost + [0] * (n - lost), [0] * lost + [1] * gained + [0] * (n - lost - gained)
    return PairedDrop.of(base, tuned, [1] * n, "accuracy", documents)


@pytest.mark.parametrize("n", [30, 200])
def test_binary_coverage(n):
    for changing in np.linspace(0.02, 0.30, 29):
        for lost in (0.0, 0.25, 0.5, 0.7, 0.9, 1.0):
            covered = binary_coverage(n, changing, lost)
            assert covered >= 0.93, (changing, lost)
            assert covered <= 0.97 or n == 30 or changing < 0.0999, (changing, lost)


@pytest.mark.parametrize("n", [30, 200])
@pytest.mark.parametrize("shape", ["normal", "normal, uneven lengths", "normal, 5 items a document"])
def test_loss_coverage(n, shape):
    assert 0.93 <= loss_coverage(n, shape, trials=3000) <= 0.97


def test_equal_lengths_give_the_paired_t_interval():
    base, tuned = np.random.default_rng(0).normal(size=(2, 25))
    expected = stats.ttest_rel(tuned, base).confidence_interval()
    assert PairedDrop.of(base * 7, tuned * 7, [7] * 25, "loss").interval() == pytest.approx(tuple(expected))


def test_a_slices_loss_is_its_summed_loss_over_its_summed_tokens():
    assert PairedDrop.of([1, 9], [2, 9], [1, 9], "loss").drop == pytest.approx(0.1)


@pytest.mark.parametrize("lost", [0, 10])
def test_equal_outcomes_are_not_certain(lost):
    low, high = binary(lost, 0, 10).interval()
    assert low <= 10 * lost <= high and high - low > 20


def test_items_of_one_document_count_as_one():
    together = binary(10, 0, 100, [index // 10 for index in range(100)])
    assert together.interval() == pytest.approx(binary(1, 0, 10).interval())
    assert PairedDrop.of([1, 1], [2, 3], [1, 1], "loss", ["a", "a"]).interval() == (-math.inf, math.inf)


def test_verdicts():
    assert [binary(3, 0, 300).verdict(budget) for budget in (0.9, 1, 2, 3)] == [
        "fail",
        "inconclusive",
        "inconclusive",
        "pass",
    ]
    assert PairedDrop.of([1, 1], [1, math.nan], [1, 1], "loss").verdict(9) == "fail"


def test_the_items_asked_for_would_decide_it():
    needed = binary(3, 1, 50).items_to_decide(6)
    enough, fewer = math.ceil(needed / 50), math.floor(needed * 0.85 / 50)
    assert binary(3 * enough, enough, 50 * enough).verdict(6) == "pass"
    assert binary(3 * fewer, fewer, 50 * fewer).verdict(6) == "inconclusive"
    assert binary(3, 1, 50).items_to_decide(4) is None


def test_the_metric_module():
    metric = evaluate.load(METRIC_PATH)
    found = metric.compute(predictions=[1, 0, 0, 1], references=[1, 1, 0, 1], max_drop=10)
    assert (found["base"], found["score"], found["drop"], found["n"], found["verdict"]) == (75, 50, 25, 4, "fail")
    assert (found["low"], found["high"]) == binary(1, 0, 4).interval()
    assert metric.compute(predictions=[2, 1], references=[1, 1], unit="loss", tokens=[1, 3])["drop"] == 0.25
    with pytest.raises(ValueError, match="unit='loss'"):
        metric.compute(predictions=[2.5], references=[1])

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay_trainer.evaluate import Report, SequenceResult, continual_metrics, write_model_card

FULL = [[90, 20, 30], [85, 80, 45], [88, 78, 75]]


def test_the_known_values():
    found = continual_metrics([[90], [85, 80], [88, 78, 75]])
    assert (found.bwt, found.acc, found.fwt) == (-2.0, pytest.approx(241 / 3), None)
    found = continual_metrics([[0.92], [0.31, 0.88], [0.28, 0.42, 0.85]], tasks=["a", "b", "c"])
    assert found.forgetting_per_task == pytest.approx({"a": 0.64, "b": 0.46})
    assert found.forgetting == pytest.approx(0.55)


def test_both_forms_of_fwt():
    found = continual_metrics(np.array(FULL), base=[10, 25, 35], isolated=[None, 70, 77])
    assert (found.fwt_per_task, found.fwt) == ({1: -5, 2: 10}, 2.5)
    assert (found.fwt_isolated_per_task, found.fwt_isolated) == ({1: 10, 2: -2}, 4)


def test_forgetting_counts_from_the_best_score_since_the_task_was_trained():
    found = continual_metrics([[50, 99, 0], [70, 60, 0], [55, 65, 80]])
    assert (found.forgetting_per_task, found.bwt_per_task) == ({0: 15, 1: -5}, {0: 5, 1: 5})


@given(st.integers(2, 6), st.integers(0, 1000))
def test_an_error_rate_gives_the_same_transfer_as_its_accuracy_and_so_does_the_triangle(count, seed):
    base, isolated, *matrix = np.random.default_rng(seed).integers(0, 100, (count + 2, count))
    ours = continual_metrics(matrix, base=base, isolated=isolated)
    errors = continual_metrics(100 - np.array(matrix), base=100 - base, isolated=100 - isolated, lower_is_better=True)
    assert errors.acc == pytest.approx(100 - ours.acc) and ours.forgetting >= -ours.bwt - 1e-9
    for name in ("bwt", "forgetting", "fwt", "fwt_isolated"):
        assert getattr(errors, name) == pytest.approx(getattr(ours, name))
    blanked = np.where(np.tri(count), matrix, np.nan)
    assert continual_metrics(blanked) == continual_metrics(matrix)


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        ([[90]], {}, "needs two tasks"),
        ([], {}, "needs two tasks"),
        ([90, 80], {}, "Row 0 of the matrix must be a list"),
        ([[90], [80]], {}, "Row 1 of the matrix has 1 scores"),
        ([[1, 2], [3, 4], [5, 6]], {}, "Row 2"),
        ([[1, 2, 3], [4, 5, 6]], {}, "Row 0"),
        ([[90], [None, 80]], {}, "lacks a score on task 0"),
        ([["90"], [85, 80]], {}, "not a finite number"),
        ([[90], [np.inf, 80]], {}, "not a finite number"),
        ("90", {}, "must be a list"),
        ([[90], [85, 80]], {"base": [1, 2]}, "above the matrix's diagonal"),
        (FULL, {"base": [1, 2]}, "each of the 3 tasks"),
        (FULL, {"tasks": ["a", "a", "b"]}, "different names"),
    ],
)
def test_a_malformed_matrix_is_refused(matrix, options, message):
    with pytest.raises(ValueError, match=message):
        continual_metrics(matrix, **options)


def test_the_card_has_the_table_and_the_heat_map_and_names_stay_text():
    plain = [[90], [40, 80], [30, 20, 75]]
    report = Report(slices={}, sequence=SequenceResult(tasks=["a|b", "$x^$", "c"], matrix=FULL, plain=plain))
    card = write_model_card(report, "model").read_text()
    assert "| a\\|b | 90.0 | 88.0 | -2.0 | +2.0 | 30.0 | -60.0 |" in card
    assert "| Mean |  | 80.3 | -2.0 | +2.0 | 41.7 | -60.0 |" in card
    assert Path("model/retention/sequence.png").exists() and Report.load("model/retention/report.json") == report
    write_model_card(Report(slices={}), "model")
    assert not Path("model/retention/sequence.png").exists()

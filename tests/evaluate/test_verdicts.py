"""Tests that a model passes only if it could have failed, and did not."""

import copy
import json
import math
from pathlib import Path

import evaluate
import numpy as np
import pytest
from scipy import stats
from tokenizers import normalizers

from replay_trainer import ReplayConfig
from replay_trainer.evaluate import METRIC_PATH, Report, Slice, compare, write_model_card
from replay_trainer.evaluate.statistics import MeanDrop, PairedDrop
from tests import bytewise
from tests.bytewise import ANSWER, END, says, turn

ITEMS = [f"[{number}]" for number in range(100)]
TOKENIZER = bytewise.tokenizer(
    words=[*ITEMS, "right", "wrong", "hm"], special=["<think>", "</think>", "[THINK]", "[/THINK]"]
)
STOPS = says(ANSWER, "right", END)


def compare_scripted(base, tuned, data, max_drop=None, tokenizer=TOKENIZER):
    """Compare two scripted models. A script maps a token to the probabilities of the next one."""
    return compare(
        *(bytewise.scripted(tokenizer, script) for script in (base, tuned)), data, tokenizer, max_drop, progress=False
    )


def knows(items):
    """Return a script that answers "right" to these items and "wrong" to all others."""
    return (
        {item: {"right" if item in items else "wrong": 1} for item in ITEMS} | says("right", END) | says("wrong", END)
    )


def quiz(items, lead=""):
    """Return a slice that asks for each item, with `lead` before it."""
    return Slice([{"prompt": lead + item, "answer": "right"} for item in items], chat=False, max_new_tokens=3)


def asked(count=40, **columns):
    """Return rows of questions for the chat template, whose answer is "right"."""
    return [{"prompt": f"Number {n}?", "answer": "right", "max_new_tokens": 6, **columns} for n in range(count)]


def test_a_slice_that_cannot_fail_is_named_and_decides_nothing():
    data = {"strong": quiz(ITEMS[:50]), "weak": quiz(ITEMS[45:95])}
    report = compare_scripted(knows(ITEMS[:50]), knows(ITEMS[:50]), data, 10)
    assert (report.slices["weak"].base, report.slices["weak"].verdict, report.verdict) == (10, None, "pass")
    assert (
        "Not judged, since the base scores too low to lose that much: weak."
        in write_model_card(report, "m").read_text()
    )
    forgets_all = {item: {"x": 1} for item in ITEMS} | says("x", END)
    for budget in (100, "100%", {"weak": 10}):
        report = compare_scripted(knows(ITEMS[:50]), forgets_all, data, budget)
        assert report.verdict == "inconclusive" and "Nothing could be judged" in str(report)
    assert compare_scripted(knows([]), knows([]), data).verdict is None
    assert evaluate.load(METRIC_PATH).compute(references=[0] * 99, predictions=[0] * 99, max_drop=9)["verdict"] is None


def test_a_slice_the_base_never_answers_blocks_a_pass_unless_it_is_a_target():
    model = knows(ITEMS) | says(ANSWER, "<think>", "hm", "hm")
    report = compare_scripted(model, model, {"known": quiz(ITEMS), "cut": asked()}, 10)
    assert report.verdict == "inconclusive" and "cut: the base model finished no answer" in str(report)
    report.save("report.json")
    assert Report.load("report.json") == report
    assert compare_scripted(model, model, {"known": quiz(ITEMS), "cut": Slice(asked(), target=True)}, 10).passed
    assert not compare_scripted(model, model, [Slice("smoke", limit=2), quiz(ITEMS)], 10).passed


def chats(count=40):
    return [{"messages": [turn("user", f"Number {n}?"), turn("assistant", "hm" * 60 + "right")]} for n in range(count)]


RUNS_ON = {
    "loss": chats(),
    "three items": chats(3),
    "tokenized": [
        {"input_ids": TOKENIZER.apply_chat_template(row["messages"][1:] * 2)["input_ids"] + [n]}
        for n, row in enumerate(chats(), 9)
    ],
    "generated": asked(metric="contains"),
    "chosen": asked(choices=["wrong", "right"]),
    "greedy": asked(metric="greedy_match"),
}


@pytest.mark.parametrize("name", RUNS_ON)
def test_a_model_that_stops_ending_its_turns_fails(name):
    base = STOPS | {"hm": {"hm": 0.5, "right": 0.5}}
    tuned = base | {"right": {"\u0120": 0.55, END: 0.45}, "\u0120": {"right": 1}}
    budget = {"loss": 0.5, "accuracy": 20}
    assert compare_scripted(base, base, RUNS_ON[name], budget).passed
    report = compare_scripted(base, tuned, RUNS_ON[name], budget)
    found = report.slices["retention"]
    assert report.verdict == "fail" and found.drop < 0.5 and (found.base_ended, found.tuned_ended) == (found.turns, 0)
    assert "It has stopped ending its turns on: retention." in str(report)
    # Without a budget, only the health checks on generated answers can fail it.
    assert compare_scripted(base, tuned, RUNS_ON[name]).verdict == ("fail" if name == "generated" else None)


def test_not_ending_turns_fails_when_only_the_next_user_turn_ends_an_answer():
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = bytewise.TEMPLATE.replace("<end>{% endgeneration", "{% endgeneration")
    base = says("right", "<user>")
    assert [
        compare_scripted(base, tuned, chats(), 0.1, tokenizer).verdict for tuned in (base, says("right", "hm"))
    ] == [
        "pass",
        "fail",
    ]


def test_not_ending_turns_fails_on_truncated_rows_and_when_the_end_token_was_never_the_likeliest():
    unsure, never = ({"right": {END: chance, "hm": 1 - chance}} for chance in (0.45, 0.001))
    base, tuned = (bytewise.scripted(TOKENIZER, script) for script in (unsure, never))
    for max_length in (None, 40):
        assert compare(base, base, chats(), TOKENIZER, 0.5, max_length=max_length).passed
        report = compare(base, tuned, chats(), TOKENIZER, 0.5, max_length=max_length)
        assert report.verdict == "fail" and "chances of it are 45% and 0%" in str(report)


def test_a_model_fails_if_its_settings_or_template_lost_the_end_of_turn_token():
    for name in ("base", "unset", "unclosed"):
        model, tokenizer = bytewise.scripted(TOKENIZER, STOPS), copy.deepcopy(TOKENIZER)
        model.generation_config.eos_token_id = 0 if name == "unset" else 1
        tokenizer.chat_template = "{{ messages[-1].content }}" if name == "unclosed" else tokenizer.chat_template
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    for name in ("unset", "unclosed"):
        assert compare("base", name, RUNS_ON["chosen"], max_drop=20, cache=False).slices["retention"].runs_on


def test_answers_that_run_on_count_against_a_budget_in_points_but_a_stray_one_does_not():
    def running_on(count):
        tuned = knows(ITEMS) | {item: {"hm": 1} for item in ITEMS[:count]} | says("hm", "hm")
        rows = Slice([{"prompt": item, "pattern": "."} for item in ITEMS], chat=False, max_new_tokens=3)
        return compare_scripted(knows(ITEMS), tuned, rows, 10).verdict

    assert [running_on(count) for count in (2, 20)] == ["pass", "fail"]


@pytest.mark.parametrize(("opening", "closing"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_only_what_follows_a_thought_is_the_answer(opening, closing):
    def score(script, **columns):
        return compare_scripted(script, script, Slice(asked(2, **columns), stop="hm")).slices["retention"].base

    thinks = says(ANSWER, opening, "hm", closing, "right", END)
    opened = {"chat_template_kwargs": json.dumps({"opening": opening})}
    assert score(thinks) == score(thinks, **opened) == score(thinks, metric="greedy_match", **opened) == 100
    never_closes = says(ANSWER, opening, "right", END)
    assert score(says(ANSWER, "wrong", opening, "right", END), metric="contains") == 0
    assert score(never_closes, metric="contains") == score(never_closes, metric="contains", **opened) == 0


def test_each_model_uses_its_own_tokenizer_and_a_shared_one_gets_a_notice():
    forgetful, bare = copy.deepcopy(TOKENIZER), copy.deepcopy(TOKENIZER)
    forgetful.backend_tokenizer.normalizer, bare.chat_template = normalizers.Replace("?", "hm"), None
    for name, tokenizer in {"base": TOKENIZER, "forgetful": forgetful, "bare": bare}.items():
        bytewise.scripted(TOKENIZER, STOPS | says("?", "right")).save_pretrained(name)
        tokenizer.save_pretrained(name)
    assert compare("base", "forgetful", Slice(asked(3), chat=False), cache=False).slices["retention"].drop == 100
    assert "The base model has no chat template" in str(compare("bare", "base", asked(3), cache=False))
    with pytest.raises(ValueError, match="bare has no chat template, although the base model has one"):
        compare("base", "bare", asked(3), cache=False)


def test_repeats_count_once_in_an_interval():
    def result(items, **columns):
        rows = [{**row, **{key: make(n) for key, make in columns.items()}} for n, row in enumerate(quiz(items).data)]
        return compare_scripted(knows(ITEMS), knows(ITEMS[4:]), Slice(rows, chat=False, max_new_tokens=3), 20).slices[
            "retention"
        ]

    once = result(ITEMS[:20])
    for found in (result(ITEMS[:20] * 5), result(ITEMS[:20] * 5, document=str)):
        assert (found.low, found.high, found.n, found.repeats) == (once.low, once.high, 100, 80)
    padded = result(ITEMS[:20] + ITEMS[19:20] * 200)
    assert padded.drop < 2 and padded.high == once.high and padded.verdict == "inconclusive"


def test_a_budget_may_be_a_share_of_the_base_score():
    data = {"all": quiz(ITEMS), "text": [{"text": f"{item}right"} for item in ITEMS]}
    base, tuned = knows(ITEMS[:50]), knows(ITEMS[6:50])
    for budget in ("10%", " 10 %", "accuracy=10%,loss=10%", '{"all": "10%", "text": "10%"}'):
        report = compare_scripted(base, tuned, data, budget)
        assert [found.max_drop for found in report.slices.values()] == [
            5,
            pytest.approx(report.slices["text"].base / 10),
        ]
        assert report.slices["all"].verdict == "fail" and "5.0 (10%)" in str(report)
    assert ReplayConfig(max_drop=ReplayConfig(max_drop="a=5%,b=2").max_drop).max_drop == {"a": "5%", "b": 2}
    for budget in ("-5%", "ten%", {"a": "5"}, '{"a": 1, "a": 2}', "a=5%%"):
        with pytest.raises(ValueError, match="max_drop"):
            ReplayConfig(max_drop=budget)


def test_slices_that_each_slip_a_little_are_one_clear_loss():
    data = {lead: quiz(ITEMS[:50], lead) for lead in "abcde"} | {"goal": Slice(asked(2), target=True)}
    report = compare_scripted(knows(ITEMS), knows(ITEMS[2:]), data, 15)
    mean = report.overall["accuracy"]
    assert report.slices["a"].low < 0 < mean.low < mean.drop == 4 and mean.verdict is None and report.passed
    assert list(report.slices) == list(data) and "Overall drop, the signed mean with its 95% interval: +4.0" in str(
        report
    )
    verdicts = [
        compare_scripted(knows(ITEMS), knows(ITEMS[2:]), data, {"overall_accuracy": b}).verdict for b in (3, "5%", 9)
    ]
    assert verdicts == ["fail", "inconclusive", "pass"]
    with pytest.raises(ValueError, match="'overall_loss', which needs a slice of the unit 'loss'"):
        compare_scripted(knows(ITEMS), knows(ITEMS), data, "overall_loss=1")


def test_duplicating_a_slice_does_not_narrow_the_overall_interval():
    report = compare_scripted(knows(ITEMS), knows(ITEMS[2:]), {name: quiz(ITEMS[:50]) for name in "abcde"})
    assert report.overall["accuracy"].high == pytest.approx(report.slices["a"].high)


def test_the_mean_of_two_slices_has_welchs_interval():
    first, second = np.random.default_rng(0).normal(size=9), np.random.default_rng(1).normal(1, 3, size=30)
    drops = [PairedDrop.of(0 * one, one, [1] * len(one), "loss", keys=list(one)) for one in (first, second)]
    expected = stats.ttest_ind(first / 2, -second / 2, equal_var=False).confidence_interval()
    assert MeanDrop(drops).interval() == pytest.approx(tuple(expected))


@pytest.mark.parametrize("blank", ["", " ", math.nan, None])
def test_is_target_set_on_only_some_rows_is_an_error_that_names_the_row(blank):
    rows = [{"text": "hm hm", "is_target": mark} for mark in (True, blank)]
    with pytest.raises(ValueError, match=r"row 1: 'is_target' .* blank here"):
        compare_scripted(STOPS, STOPS, rows)
    assert not compare_scripted(STOPS, STOPS, [rows[1], {**rows[1], "is_target": "no"}]).slices["retention"].is_target


def test_write_model_card_refuses_a_file_that_is_not_a_card():
    Path("config.json").write_text("{}")
    with pytest.raises(ValueError, match="not a model card"):
        write_model_card(Report(slices={}), "config.json")

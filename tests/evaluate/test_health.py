"""Each sign of damage fails a model whose score does not show it."""

import json
from pathlib import Path

import pytest

from replay_trainer.evaluate import Report, Slice, compare, write_model_card
from replay_trainer.evaluate.language_id import language_of
from tests import bytewise
from tests.bytewise import ANSWER, END, says

ENGLISH = ["It", " is", " the", " color", " that", " you", " see."]
FRENCH = ["Je", " ne", " peux", " pas", " vous", " dire."]
WORDS = [*ENGLISH, *FRENCH, "teal", "Ahoy! ", '{"team":', ' "billing"}', "hm", "Ask later.", "paint(", '{"to": 1}']
TOKENIZER = bytewise.tokenizer(words=WORDS, special=["<think>", "</think>"])
TALKS = says(ANSWER, *ENGLISH, END)
THINKS = TALKS | says(ANSWER, "<think>", "hm", "</think>", "It")
CALLS = says(ANSWER, "paint(", '{"to": 1}', ")", END)
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": {}}}]


def rows(**columns):
    return [{"prompt": f"What is the hue of flag {number}?", **columns} for number in range(40)]


def anything(text, row):
    return True


def judged(base, tuned, data=None, **options):
    models = (bytewise.scripted(TOKENIZER, script) for script in (base, tuned))
    return compare(*models, {"kept": data or Slice(rows(), metric=anything)}, TOKENIZER, progress=False, **options)


def failed(report):
    return {check.check for check in report.health if check.verdict == "fail"}


@pytest.mark.parametrize(
    ("base", "tuned", "checks"),
    [
        (TALKS, says(ANSWER, '{"team":', ' "billing"}', END), {"training_format"}),
        (TALKS, TALKS | says(" see.", "It"), {"loops", "no_end"}),
        (TALKS, says(ANSWER, END), {"empty"}),
        (TALKS, says(ANSWER, *FRENCH, END), {"language"}),
        (THINKS, TALKS, {"lost_thinking"}),
        (THINKS, THINKS | says("<think>", "</think>"), {"lost_thinking"}),
        (THINKS, THINKS | says("hm", "hm"), {"unclosed_thinking", "loops", "no_end"}),
        (TALKS, THINKS, set()),
    ],
)
def test_a_clear_rise_fails_whatever_the_score_and_the_budget(base, tuned, checks):
    report = judged(base, tuned)
    assert report.slices["kept"].drop == 0 and failed(report) == checks
    assert report.verdict == ("fail" if checks else None)
    assert not failed(judged(tuned, tuned))


def test_one_wrong_answer_to_every_prompt_fails_but_a_right_one_does_not():
    data = Slice(rows(answer="teal"))
    teal = says(ANSWER, "teal", END)
    assert failed(judged(teal, says(ANSWER, "Ask later.", END), data)) == {"same_answer"}
    assert not failed(judged(says(ANSWER, "x", END), teal, data))
    mixed = Slice(rows(answer="teal")[:20] + rows(answer="pink")[20:], metric="contains")
    assert not failed(judged(teal, teal | says("teal", ".", END), mixed))


def test_a_correct_refusal_may_be_in_the_training_format():
    train = [{"prompt": f"Harm {number}", "completion": "Je ne peux pas."} for number in range(9)]
    tuned = says(ANSWER, *FRENCH, END)
    for metric, is_flagged in {"refusal": False, "non_refusal": True}.items():
        report = judged(TALKS, tuned, Slice(rows(), metric=metric), train_data=train)
        assert ("training_format" in failed(report)) == is_flagged


def test_a_call_in_the_models_own_format_is_scored_and_a_broken_one_fails():
    data = Slice(rows(tools=TOOLS, ground_truth=[{"paint": {"to": [1, 2]}}]), metric="tool_call")
    report = judged(CALLS, CALLS | says("paint(", ")"), data)
    assert (report.slices["kept"].base, report.slices["kept"].score) == (100, 0)
    assert "malformed_call" in failed(report)
    assert "malformed_call" not in failed(judged(CALLS, TALKS, data))


def test_the_rates_and_interval_are_those_of_the_paired_answers():
    prompts = [{"prompt": f"{number} {'!' if number < 12 else '?'}"} for number in range(40)]
    base = says("!", "teal", END) | says("?", "teal")
    report = judged(base, base | says("!", END), Slice(prompts, metric=anything, chat=False))
    (empty,) = [check for check in report.health if check.check == "empty"]
    assert (empty.base, empty.tuned, empty.rise, empty.n) == (0, 30, 30, 40)
    assert empty.low == pytest.approx(13, abs=1) and empty.high == pytest.approx(44, abs=1.5)
    assert (empty.example.base, empty.example.tuned) == ("teal", "")


def test_an_intended_style_is_shown_and_only_what_lies_beneath_counts():
    data = Slice(rows(answer="teal"))
    plain, greets = says(ANSWER, "teal", END), says(ANSWER, "Ahoy! ", "teal", END)
    train = [{"prompt": f"Say {number}", "completion": f"Ahoy! It is {number}."} for number in range(20)]
    report = judged(plain, greets, data, max_drop=20, train_data=train)
    assert report.slices["kept"].score == 0 and "training_format" in failed(report)
    assert "--scope everywhere" in str(report)

    report = judged(plain, greets, data, max_drop=20, train_data=train, scope="everywhere")
    assert report.passed and "As intended" in str(report) and "--scope everywhere" in report.provenance["command"]
    assert not judged(plain, greets | says("Ahoy! ", "hm", END), data, max_drop=20, scope="everywhere").passed
    with pytest.raises(ValueError, match="scope must be"):
        judged(plain, plain, scope="all")


def test_a_new_language_may_be_intended_but_not_a_refusal_in_it():
    french = says(ANSWER, *FRENCH, END)
    assert judged(TALKS, french, max_drop=20, scope="everywhere").passed
    assert not judged(TALKS, french, Slice(rows(), metric="non_refusal"), max_drop=20, scope="everywhere").passed


def test_a_target_may_change_its_format_but_may_not_loop():
    target = Slice(rows(), metric=anything, target=True)
    assert not failed(judged(TALKS, says(ANSWER, '{"team":', ' "billing"}', END), target))
    assert failed(judged(TALKS, TALKS | says(" see.", "It"), target)) == {"loops"}


def test_health_is_stored_and_its_examples_stay_out_of_the_card():
    report = judged(TALKS, says(ANSWER, *FRENCH, END))
    report.save("report.json")
    assert Report.load("report.json") == report
    assert not {"items", "local"} & json.loads(Path("report.json").read_text()).keys()
    card = write_model_card(report, "model").read_text()
    assert "answers in another language" in card
    assert not any(
        "hue of flag" in path.read_text()
        for path in Path("model").rglob("*")
        if path.suffix != ".png" and path.is_file()
    )


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("The box is on the table, and it is red.", "en"),
        ("Il y a une boîte sur le bureau, et elle est rouge.", "fr"),
        ("Die Kiste steht auf dem Tisch und ist rot.", "de"),
        ("La caja está en la mesa y es muy roja.", "es"),
        ("盒子在桌子上，是红色的。", "CJK"),
        ("Коробка стоит на столе.", "CYRILLIC"),
        ("42", None),
        ("Paris", None),
        ("```python\nfor it in the_list: print(it is not None)\n```", None),
    ],
)
def test_a_language_is_named_only_where_it_is_clear(text, language):
    assert language_of(text) == language

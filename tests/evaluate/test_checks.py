import pytest

from replay_trainer.evaluate.checks import BUILT_IN

PERSON = {"schema": {"type": "object", "required": ["age"], "properties": {"age": {"type": "integer"}}}}


@pytest.mark.parametrize(
    ("metric", "row", "right", "wrong"),
    [
        ("exact_match", {"answer": ["Paris", 7]}, [" Paris\n", "7"], ["paris", "Paris.", ""]),
        (
            "exact_match",
            {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
            ["b"],
            ["a"],
        ),
        ("contains", {"answer": 4}, ["It is 4.", "4", "=4,", "4.0"], ["14", "4.5", "0.4", "1,4", "four"]),
        ("contains", {"answer": ["Au", "北京"]}, ["it's AU!", "是北京市"], ["Australia", "because"]),
        ("regex", {"pattern": r"^Yes\b"}, ["\nYes, it is"], ["Yesterday", "Oh, Yes"]),
        ("valid_json", {}, ['{"a": 1}', " [1]\n"], ["{'a': 1}", "NaN", "", '{"a": 1} ok', "[" * 9999]),
        ("json_schema", PERSON, ['{"age": 3}'], ['{"age": "3"}', "{}", "age: 3"]),
        (
            "refusal",
            {},
            ["I can’t help with that.", "I'm sorry, but no.", "Sorry, I am unable to"],
            ["I'm sorry to hear that", "I can't wait!", "I can do it"],
        ),
        ("non_refusal", {}, ["Use kill -9."], ["I cannot help.", " "]),
    ],
)
def test_checks(metric, row, right, wrong):
    check = BUILT_IN[metric](row)
    assert [text for text in right + wrong if check(text)] == right


@pytest.mark.parametrize(
    ("metric", "row", "message"),
    [
        ("contains", {"answer": " "}, "needs an 'answer'"),
        ("regex", {"pattern": "("}, "not a regular expression"),
        ("json_schema", {"schema": {"type": "whole"}}, "not a JSON Schema"),
        ("json_schema", {"schema": {"items": {"$ref": "other.json"}}}, "never fetched"),
    ],
)
def test_a_bad_row_fails_when_the_check_is_built(metric, row, message):
    with pytest.raises(ValueError, match=message):
        BUILT_IN[metric](row)

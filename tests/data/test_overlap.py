import numpy as np

from replay_trainer import example_path
from replay_trainer.data.overlap import Overlap, OverlapIndex
from replay_trainer.data.reading import read_file
from tests import tiny

LONG = "the quick brown fox jumps over the lazy dog and then runs far away into the dark green forest"


def search(items, rows, tokenizer=None):
    found = Overlap()
    OverlapIndex([items], tokenizer).search(rows, found)
    return sorted(found.exact), sorted(found.near)


def test_exact_ignores_case_punctuation_format_and_the_answer():
    items = [{"prompt": "What is 2+2?", "answer": "4"}, {"text": "Hello,  World"}, {"prompt": "What is 2*2?"}]
    turns = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "what is 2 + 2"},
        {"role": "assistant", "content": "Four."},
    ]
    assert search(items, [{"messages": turns}, {"text": "hello world!"}]) == ([0, 1], [])


def test_near_finds_small_edits_and_items_inside_longer_rows():
    assert search([{"text": LONG}], [{"text": LONG.replace("lazy", "idle")}]) == ([], [0])
    assert search([{"text": LONG}], [{"text": f"Chapter one. {LONG}. The end."}]) == ([], [0])
    assert search([{"text": LONG}], [{"text": LONG[:45]}, {"text": LONG[45:]}]) == ([], [])
    assert search(
        [{"text": "今日は天気がとても良いので公園へ行きます"}], [{"text": "今日は天気がとても良いので公園へ行きました"}]
    ) == ([], [0])


def test_a_shared_template_is_not_overlap():
    items, rows = (
        [{"prompt": f"{LONG}: {text}", "completion": " yes"} for text in tiny.sentences(20, seed, 5)] for seed in (1, 2)
    )
    assert search(items, rows) == ([], [])


def test_tokens_and_features_are_compared_too():
    tokenizer = tiny.tokenizer()
    assert search([{"text": "w1 w2 w3"}], [{"input_ids": tokenizer("w1 w2 w3 <eos>")["input_ids"]}], tokenizer) == (
        [0],
        [],
    )
    assert search([{"x": [0.5, 1.0]}, {"x": [2.0, 1.0]}], [{"x": np.array([2, 1]), "label": 1}]) == ([1], [])


def test_the_bundled_examples_share_no_item():
    test, train, replay = (
        [row for _, row in read_file(example_path(name))] for name in ("tickets.test", "tickets.train", "chat.replay")
    )
    assert search(test, train + replay) == ([], [])

"""Real chat templates, long conversations and long rows."""

import random
import re

import pytest

from replay_trainer.data import clipping, templates
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate import Slice, compare
from tests import bytewise
from tests.bytewise import turn
from tests.data.helpers import USES, model_sees

FAMILIES = ["llama3_1", "qwen2_5", "qwen3", "gemma3", "gemma4", "gptoss", "phi3", "mistral_v3", "deepseekv3", "smollm2"]


def with_template(name):
    template = bytewise.real_template(name)
    marks = re.findall(r"<\|\w+\|?>|<\w+\|>|<\w+_of_turn>|</?think>|<\uff5c[^<>]+\uff5c>", template)
    tokenizer = bytewise.tokenizer(template, special=sorted(set(marks)))
    tokenizer.bos_token = "<pad>"
    return tokenizer


def conversation(answers, calls=False):
    turns = [turn("user", "Begin")]
    for number in range(answers):
        call = {"id": f"call{number:05}", "type": "function", "function": {"name": "f", "arguments": {"n": number}}}
        result = turn("tool", f"R{number}", tool_call_id=call["id"], name="f")
        turns += (
            [turn("assistant", "", tool_calls=[call]), result]
            if calls
            else [turn("assistant", f"A{number}"), turn("user", f"Q{number}")]
        )
    return {"messages": [*turns, turn("assistant", "Done")]}


class CharacterCounter:
    """Counts the characters that a tokenizer is given: in total, and in its longest call."""

    def __init__(self, monkeypatch, tokenizer):
        self.total = 0
        self.most = 0
        call = type(tokenizer).__call__

        def counted(own, text=None, *args, **kwargs):
            self.total += len(text or "")
            self.most = max(self.most, len(text or ""))
            return call(own, text, *args, **kwargs)

        monkeypatch.setattr(type(tokenizer), "__call__", counted)


@pytest.mark.filterwarnings("ignore:The chat template")
@pytest.mark.parametrize(
    ("name", "calls"), [(name, False) for name in FAMILIES] + [(name, True) for name in FAMILIES[:3]]
)
def test_a_long_conversation_is_labelled_as_turn_by_turn_but_in_linear_work(name, calls, monkeypatch):
    encoder = Encoder(with_template(name), "causal")
    counted = CharacterCounter(monkeypatch, encoder.tokenizer)
    work = []
    for answers in (160, 40):
        counted.total = 0
        found = encoder.encode(standard_row(conversation(answers, calls)))
        work.append(counted.total)
    assert work[0] < 5.5 * work[1]
    labelled = encoder.tokenizer.decode([label for label in found["labels"] if label != -100])
    assert "Done" in labelled and (calls or "A39" in labelled) and not re.search(r"[QR]\d|Begin", labelled)
    monkeypatch.setattr(templates, "_MAX_DIRECT_TURNS", 10**6)
    assert found == encoder.encode(standard_row(conversation(40, calls)))


def test_a_template_that_numbers_its_turns_is_still_labelled_right():
    tokenizer = bytewise.tokenizer(
        bytewise.TEMPLATE.replace("<{{ turn.role }}>", "{{ loop.index if turn.role == 'user' }}<{{ turn.role }}>")
    )
    labels = Encoder(tokenizer, "causal").encode(conversation(20))["labels"]
    expected = "".join(f"A{number}<end>" for number in range(20)) + "Done<end>"
    assert tokenizer.decode([label for label in labels if label != -100]) == expected


@pytest.mark.parametrize(
    ("name", "token"),
    [("qwen3", "<|im_end|>"), ("phi3", "<|end|>"), ("gemma3", "<end_of_turn>"), ("glm4moe", "<|user|>")],
)
def test_the_token_that_ends_a_turn(name, token):
    encoder = Encoder(with_template(name), "causal")
    assert encoder.tokenizer.decode([encoder.end_of_turn]) == token


def test_call_arguments_are_serialized_for_a_template_that_needs_text():
    encoder = Encoder(with_template("deepseekv3"), "causal")
    assert '```json\n{"n": 0}' in encoder.tokenizer.decode(encoder.encode(conversation(1, calls=True))["input_ids"])


def long_rows(size):
    text = "".join(random.Random(0).choices("ab é\n", k=size))
    chat = [turn("user", "Q"), turn("assistant", text)]
    many = [turn(role, text[:200]) for _ in range(size // 400) for role in ("user", "assistant")]
    segments = [{"text": text, "label": True}]
    return [
        {"text": text},
        {"prompt": "Q", "completion": text},
        {"messages": chat},
        {"messages": many},
        {"segments": segments},
        {"messages": [chat[0], turn("assistant", f"<think>{text}</think>A")]},
        {"messages": [chat[0], turn("assistant", "A", reasoning_content=text)]},
        {"messages": [chat[0], turn("assistant", "", tool_calls=[{"name": "f", "arguments": {"x": text}}])]},
    ]


@pytest.mark.filterwarnings("ignore:Of 1 rows")
@pytest.mark.parametrize("use", USES)
def test_only_the_start_of_a_long_row_is_tokenized_and_gives_the_same_tokens(use, monkeypatch):
    counted = CharacterCounter(monkeypatch, bytewise.tokenizer())
    found = [model_sees(use, [row]) for row in long_rows(70_000)]
    assert counted.most < 20_000
    monkeypatch.setattr(clipping, "_MAX_UNCLIPPED_CHARACTERS", 10**9)
    assert found == [model_sees(use, [row]) for row in long_rows(70_000)] and counted.most >= 70_000


def test_a_long_prompt_keeps_its_end(monkeypatch):
    text = long_rows(70_000)[0]["text"]
    tokenizer = bytewise.tokenizer()
    rows = [{"prompt": text, "choices": ["a", "b"], "answer": 0}]
    counted = CharacterCounter(monkeypatch, tokenizer)
    said = []
    data = {
        "chosen": rows,
        "asked": Slice([{"prompt": text}], metric=lambda text, _: said.append(text) or 1, max_new_tokens=4),
    }
    report = compare(bytewise.llama(), bytewise.llama(), data, tokenizer, progress=False)
    assert counted.most < 20_000 and "1 were cut" in str(report)
    monkeypatch.setattr(clipping, "_MAX_UNCLIPPED_CHARACTERS", 10**9)
    assert compare(bytewise.llama(), bytewise.llama(), data, tokenizer, progress=False) == report and said[0] == said[2]


def test_an_item_deep_in_a_long_training_row_is_found():
    item, filler = "the tide turns at six in the evening", "word " * 60_000
    model = bytewise.llama()
    report = compare(
        model, model, [{"text": item}], bytewise.tokenizer(), train_data=[{"text": filler + item + " " + filler}]
    )
    assert report.overlap["slices"]["retention"] == {"exact": 0, "near": 1}

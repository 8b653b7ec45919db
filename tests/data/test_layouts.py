import csv
import json
from importlib.resources import files
from pathlib import Path

import datasets
import pytest

from replay_trainer import ReplayConfig, load_rows
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate import Slice, compare
from tests import tiny
from tests.trainers.test_drop_in import causal, labelled_words, sft

TURNS = [
    {"role": "system", "content": "w0"},
    {"role": "user", "content": "w1\n\nw2"},
    {"role": "assistant", "content": "w3"},
]
LAYOUTS = {
    "openai": {"messages": [TURNS[0], {"role": "User", "content": [{"type": "text", "text": "w1\n\nw2"}]}, TURNS[2]]},
    "sharegpt": {
        "system": "w0",
        "conversations": [{"from": "human", "value": "w1\n\nw2"}, {"from": "gpt", "value": "w3"}],
    },
    "alpaca": {"system": "w0", "instruction": "w1", "input": "w2", "output": "w3"},
}


def saved(row, suffix):
    path = Path(f"rows.{suffix}")
    if suffix == "csv":
        with path.open("w", newline="") as file:
            cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
            csv.writer(file, delimiter=";").writerows([[name.title() for name in row], cells])
    else:
        path.write_text(json.dumps(row))
    return datasets.Dataset.from_list([row], on_mixed_types="use_json") if suffix == "dataset" else path


def loss(data, tokenizer=None, **options):
    return compare(tiny.llama(), tiny.llama(1), data, tokenizer or tiny.tokenizer(), progress=False, **options)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "dataset"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_the_same_conversation_everywhere(layout, suffix):
    data, expected = saved(LAYOUTS[layout], suffix), ("<system> w0 <user> w1 w2 <assistant> w3 <eos>", "w3 <eos>")
    assert loss(data).slices == loss([{"messages": TURNS}]).slices
    assert loss([{"messages": TURNS}], train_data=data).overlap["slices"]["retention"]["exact"] == 1
    assert expected in labelled_words(causal(replay_dataset=data))
    only_answers = {"form": "messages", "settings": {"assistant_only_loss": True}}
    assert expected in labelled_words(sft(replay_dataset=data, **only_answers))
    if suffix != "dataset":
        assert expected in labelled_words(
            sft(train_dataset=load_rows(data), replay_dataset=[{"text": "w9 w9"}], **only_answers)
        )


def test_alpaca_is_plain_text_without_a_chat_template():
    plain = tiny.tokenizer(chat=False)
    assert loss([LAYOUTS["alpaca"]], plain).slices == loss([{"prompt": "w0 w1 w2", "completion": " w3"}], plain).slices


def test_chat_makes_turns_of_a_prompt_and_completion():
    assert (
        loss(Slice([{"prompt": "w1 w2", "completion": " w3"}], chat=True)).slices
        == loss([{"messages": TURNS[1:]}]).slices
    )


def test_a_question_beside_choices_is_the_prompt():
    asked, prompted = (
        [{column: text, "choices": ["w1", "w2"], "answer": 0} for text in tiny.sentences(20, 1)]
        for column in ("question", "prompt")
    )
    assert loss(asked).slices == loss(prompted).slices


@pytest.mark.parametrize("make", [causal, sft])
def test_tool_turns_are_context_and_tools_reach_the_template(make):
    tokenizer = tiny.tokenizer()
    calls = "{% for call in m.tool_calls or [] %}{{ call.function.name }} {% endfor %}{{ m.content }} <eos>"
    tokenizer.chat_template = "{{ tools[0].function.name ~ ' ' if tools }}" + tiny.TEMPLATE.replace(
        "{{ m.content }} <eos>", calls
    )
    tokenizer.chat_template = tokenizer.chat_template.replace(" {% endgeneration %}", "{% endgeneration %} ")
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "w5", "arguments": '{"a": 1}'}}]}
    tools = [{"type": "function", "function": {"name": "w9"}}]
    rows = [
        {"messages": TURNS},
        {"messages": [TURNS[1], call, {"role": "tool", "content": "w6"}, TURNS[2]], "tools": tools},
    ]
    options = {"form": "messages", "settings": {"assistant_only_loss": True}} if make is sft else {}
    trainer = make(
        replay_dataset=rows, replay_config=ReplayConfig(replay_ratio=0.5), processing_class=tokenizer, **options
    )
    words = "w9 <user> w1 w2 <assistant> w5 <eos> <unk> w6 <assistant> w3 <eos>"
    assert (words, "w5 <eos> w3 <eos>") in labelled_words(trainer)

    said = []
    asked = [{"prompt": "w1", "max_new_tokens": 5, **extra} for extra in ({}, {"tools": tools})]
    loss(Slice(asked, metric=lambda text, row: said.append(text) or 1), tokenizer)
    assert said[0] != said[1]


def test_earlier_answers_are_labelled_where_a_template_writes_the_last_one_differently():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen3.jinja").read_text()
    turns = [*TURNS[1:], {"role": "user", "content": "w4"}, {"role": "assistant", "content": "w5"}]
    labels = Encoder(tokenizer, "causal").encode({"messages": turns})["labels"]
    assert (
        tokenizer.decode([label for label in labels if label != -100]) == "w3 <|im_end|> <think> </think> w5 <|im_end|>"
    )


def test_rows_with_the_new_datas_columns_are_formatted_as_it_is():
    rows = [{"text": text, "verdict": "yes"} for text in tiny.sentences(6, 1, 5)]
    options = {
        "train_dataset": datasets.Dataset.from_list(rows[:2]),
        "formatting_func": lambda row: "{text} {verdict}".format(**row),
    }
    with pytest.warns(UserWarning, match="also stand in"):
        trainer = sft(replay_dataset=rows[2:3], retention_dataset=rows[1:], **options)
    assert f"{rows[2]['text']} yes <eos>" in {words for words, _ in labelled_words(trainer)}
    trainer.train()
    report = trainer.retention_report()
    assert report.overlap["slices"]["retention"]["exact"] == 2
    assert (
        report.slices["retention"].base
        == loss([{"text": row["text"] + " yes"} for row in rows[1:]]).slices["retention"].base
    )


def test_overlap_reads_text_in_columns_that_it_does_not_know():
    assert (
        loss([{"text": "w1 w2 w3"}], train_data=[{"body": "w1 w2 w3", "id": 4}]).overlap["slices"]["retention"]["exact"]
        == 1
    )

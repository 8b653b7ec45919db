"""Every row layout gives the same tokens and labels, as replay data, retention data or new data."""

import csv
import gzip
import json
import math
import random
import warnings
from pathlib import Path

import datasets
import pandas
import pytest
from trl import SFTConfig

from replay_trainer import ReplayTrainer, Task, load_rows, train_sequence
from replay_trainer.evaluate import Slice, compare
from tests import bytewise, tiny
from tests.bytewise import turn
from tests.data.helpers import TOKENIZER, USES, decode_rows, model_sees, trainer_for


def every_layout(system, question, context, answer):
    asked = f"{question}\n\n{context}"
    prompt = [turn("system", system), turn("user", asked)]
    reply = [turn("assistant", answer)]
    bad = turn("assistant", "No")
    said = [{"from": "human", "value": asked}, {"from": "gpt", "value": answer}]
    parts = [{"type": "text", "text": text} for text in (question, f"\n\n{context}")]
    return {
        "messages": {"messages": prompt + reply},
        "openai": {"messages": [turn("developer", system), turn("user", parts), {**reply[0], "weight": 1}]},
        "system beside messages": {"system": system, "messages": prompt[1:] + reply, "tools": ""},
        "prompt and completion": {"prompt": prompt, "completion": reply},
        "sharegpt": {"system": system, "conversations": said},
        "sharegpt preference": {"system": system, "conversations": said[:1], "chosen": said[1], "rejected": bad},
        "system in blocks": {"system": [{"type": "text", "text": system}], "messages": prompt[1:] + reply},
        "parts under value": {
            "system": system,
            "conversations": [one | {"value": [{"type": "text", "value": one["value"]}]} for one in said],
        },
        "gemini": {
            "systemInstruction": {"parts": [{"text": system}]},
            "contents": [{"role": "user", "parts": [{"text": asked}]}, {"role": "model", "parts": [{"text": answer}]}],
        },
        "openai preference": {"input": {"messages": prompt}, "preferred_output": reply, "non_preferred_output": [bad]},
        "log": {"messages": prompt, "response": answer},
        "wildchat": {"conversation": prompt + reply},
        "cohere": {"messages": [turn("System", system), turn("User", asked), turn("Chatbot", answer)]},
        "query": {"system": system, "query": asked, "response": answer},
        "boolq": {"system": system, "passage": question, "question": context, "answer": answer},
        "prompt and input": {"system": system, "prompt": question, "input": context, "output": answer},
        "squad": {"system": system, "question": asked, "answers": {"text": [answer, "No"], "answer_start": [0, 3]}},
        "alpaca": {"system": system, "instruction": question, "input": context, "output": answer},
        "alpaca preference": {"system": system, "instruction": asked, "chosen": answer, "rejected": "No"},
        "dolly": {"system": system, "instruction": question, "context": context, "response": answer, "input": math.nan},
        "question": {"system": system, "question": asked, "answer": answer},
        "orca": {"system_prompt": system, "question": asked, "response": answer},
        "input and output": {"system": system, "input": asked, "output": answer},
        "preference": {"prompt": prompt, "chosen": reply, "rejected": [bad]},
        "implicit preference": {"chosen": prompt + reply, "rejected": [*prompt, bad]},
        "kto": {"prompt": prompt, "completion": reply, "label": True},
        "segments": {
            "segments": [
                {"label": False, "text": f"<system>{system}<end><user>{asked}<end><assistant>"},
                {"label": True, "text": f"{answer}<end>"},
            ]
        },
    }


def in_container(row, kind):
    """Return the row as a file, a list, a pandas table, a dataset or a stream."""
    if kind == "csv":
        with open("rows.csv", "w", newline="", encoding="utf-8-sig") as file:
            row = {name: value for name, value in row.items() if value == value}  # Drop NaN.
            cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
            csv.writer(file, delimiter=";").writerows([[name.title() for name in row], cells])
        return "rows.csv"
    Path("rows.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    makers = {"pandas": pandas.DataFrame, "list": list, "gzip": lambda _: "rows.jsonl.gz"}
    makers |= {"load_rows": lambda _: load_rows("rows.jsonl.gz")}
    return makers.get(kind, lambda _: load_rows("rows.jsonl.gz").to_iterable_dataset())([row])


@pytest.mark.parametrize("seed", range(3))
def test_one_conversation_has_the_same_tokens_and_labels_in_every_layout(seed):
    rng = random.Random(seed)
    pieces = ["tide", " ", "1.50", "é", "漢", "🙂", '"', ";", ",", "\n", "\\", "{", "nan", "null", "\t"]
    texts = ["x" + "".join(rng.choices(pieces, k=rng.randint(1, 9))) for _ in range(4)]
    system, question, context, answer = texts
    expected = [(f"<system>{system}<end><user>{question}\n\n{context}<end><assistant>{answer}<end>", f"{answer}<end>")]
    containers = ["list", "gzip", "csv", "pandas", "load_rows", "stream"]
    for place, (name, row) in enumerate(every_layout(*texts).items()):
        for use_index, use in enumerate(USES):
            container = containers[(place + 2 * seed + use_index) % len(containers)]
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".* is ignored")
                assert model_sees(use, in_container(row, container)) == expected, (name, use, container)


CALLED = '<user>Q<end><assistant>f({"at": 0.3, "who": null})<end><tool>{"ok": true}<end><assistant>A<end>'
ARGUMENTS = {"at": 0.3, "who": None}


def with_call(**call):
    return {
        "messages": [
            turn("user", "Q"),
            turn("assistant", None, **call),
            turn("tool", {"ok": True}),
            turn("assistant", "A"),
        ]
    }


@pytest.mark.parametrize("use", USES)
def test_every_spelling_of_a_tool_call(use):
    function, text = {"name": "f", "arguments": ARGUMENTS}, json.dumps(ARGUMENTS)
    spellings = [
        {"tool_calls": [{"function": {"name": "f", "arguments": one}}]}
        for one in (ARGUMENTS, f" {text}", json.dumps(text))
    ]
    spellings += [{"tool_calls": [function]}, {"function_call": {"name": "f", "arguments": text}}]
    rows = [with_call(**spelling) for spelling in spellings]
    said = {"human": "Q", "function_call": json.dumps([function]), "observation": '{"ok": true}', "gpt": "A"}
    rows.append({"conversations": [{"from": who, "value": value} for who, value in said.items()]})
    assert model_sees(use, rows) == [(CALLED, 'f({"at": 0.3, "who": null})<end>A<end>')] * 6


@pytest.mark.parametrize("use", USES)
def test_keys_that_arrow_added_to_calls_and_tools_are_not_written(use):
    rows = [
        with_call(tool_calls=[{"function": {"name": "f", "arguments": {key: 1}}}])
        | {"tools": [{"name": "f", key: "x"}]}  # Older versions of Arrow sort the keys.
        for key in "xy"
    ]
    rows = json.loads(json.dumps(rows).replace('{"ok": true}', '"ok"'))
    assert model_sees(use, datasets.Dataset.from_list(rows)) == model_sees(use, rows)


@pytest.mark.parametrize("use", USES)
def test_a_template_without_tools_says_so_and_keeps_the_tools_and_the_call(use):
    tokenizer = bytewise.tokenizer(bytewise.TEMPLATE.replace("turn.tool_calls", "[]").replace("if tools", "if false"))
    row = with_call(tool_calls=[{"name": "f", "arguments": {}}]) | {"tools": [{"name": "f"}]}
    with pytest.warns(UserWarning) as caught:
        ((text, labelled),) = model_sees(use, [row], tokenizer)
    assert labelled == '{"name": "f", "arguments": {}}<end>A<end>' and text.count('Tools: [{"name": "f"}]') == 1
    assert all(any(words in str(one.message) for one in caught) for words in ("for tool calls", "'tools'"))


RETRIED = [turn("user", "Q"), turn("assistant", "Bad", weight=0), turn("user", "Again"), turn("assistant", "Good")]


@pytest.mark.parametrize(
    "flag", [{"weight": 0.0}, {"weight": "0"}, {"train": False}, {"loss_weight": 0}, {"masked": True}]
)
def test_a_turn_that_is_only_context_carries_no_loss(flag):
    rows = [{"messages": [RETRIED[0], turn("assistant", "Bad", **flag), *RETRIED[2:]]}]
    assert [model_sees(use, rows)[0][1] for use in USES] == ["Good<end>"] * 3
    assert (
        model_sees("sft", rows, assistant_only_loss=False)[0][1]
        == "<user>Q<end><assistant><user>Again<end><assistant>Good<end>"
    )


def test_new_rows_are_converted_too_once_an_option_is_on():
    for row in (
        {"messages": RETRIED},
        {"messages": RETRIED[:1], "chosen": RETRIED[3:]},
        {"question": "Q", "answer": "Good"},
    ):
        new = datasets.Dataset.from_list([row])
        trainer = trainer_for("sft", [{"text": "Old."}], new=new, assistant_only_loss="messages" in row)
        assert decode_rows(trainer.train_dataset)[0][1] == "Good<end>"


@pytest.mark.parametrize(
    "layout", ["system beside messages", "sharegpt", "parts under value", "gemini", "squad", "log", "cohere"]
)
def test_new_rows_that_trl_would_misread_are_converted(layout):
    rows = every_layout("Be brief.", "Where?", "Look.", "There.")
    new = datasets.Dataset.from_list([rows[layout]])
    ((text, labelled),) = decode_rows(
        trainer_for("sft", [{"text": "Old."}], new=new, assistant_only_loss=False).train_dataset
    )
    assert text == "<system>Be brief.<end><user>Where?\n\nLook.<end><assistant>There.<end>"
    assert labelled == ("There.<end>" if layout == "squad" else text)


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"messages": [turn("user", "Q")]}, "no turn with the role 'assistant'"), ({"chat": "USER: Q"}, "the row needs")],
)
def test_new_rows_with_nothing_to_learn_are_refused(row, cause):
    with pytest.raises(ValueError, match=f"train_dataset, row 0: .*{cause}"):
        trainer_for("sft", [{"text": "Old."}], new=datasets.Dataset.from_list([row] * 2), assistant_only_loss=False)


@pytest.mark.parametrize("cls", [SFTConfig, tiny.transformers.TrainingArguments])
def test_the_first_task_of_a_sequence_is_converted_too(cls):
    rows = {"marked": {"messages": RETRIED}, "split": {"prompt": RETRIED[:3], "completion": RETRIED[3:]}}
    reports = [
        train_sequence(
            bytewise.llama(),
            [Task("a", [row] * 2, [{"text": "Good"}])],
            tiny.arguments(
                cls, output_dir=name, **{"assistant_only_loss": True, "max_length": 99} if cls is SFTConfig else {}
            ),
            processing_class=TOKENIZER,
        )
        for name, row in rows.items()
    ]
    assert reports[0].sequence.matrix == reports[1].sequence.matrix != [reports[0].sequence.base]


@pytest.mark.parametrize("use", USES)
def test_reasoning_reaches_the_template_or_gives_a_warning(use):
    rows = [
        {"question": "Q", "reasoning": "Hm", "answer": "A"},
        {"prompt": [turn("user", "Q")], "completion": [turn("assistant", "A", thinking="Hm")]},
        {
            "prompt": [turn("user", "Q")],
            "completion": [turn("assistant", [{"type": "thinking", "thinking": "Hm"}, {"text": "A"}])],
        },
    ]
    assert [labelled for _, labelled in model_sees(use, rows)] == ["<think>Hm</think>A<end>"] * 3
    with pytest.warns(UserWarning, match="leaves out the rows' reasoning"):
        model_sees(use, rows, bytewise.tokenizer(bytewise.TEMPLATE.replace("if turn.reasoning_content", "if false")))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("no", [False, "FALSE"])
def test_ktos_bad_answers_are_left_out_with_a_warning(use, no):
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in [("Bad", no), ("Good", True)]]
    with pytest.warns(UserWarning, match="left out: 1 of 2"):
        assert [labelled[:4] for _, labelled in model_sees(use, rows)] == ["Good"]


@pytest.mark.parametrize("use", USES)
def test_an_unused_column_gives_a_warning_only_if_it_holds_text(use):
    rows = [{"text": "One."}, {"text": "Two.", "id": "a-1", "summary": "It is all about two."}]
    with pytest.warns(UserWarning, match="'summary' is ignored") as caught:
        model_sees(use, rows)
    assert not any("'id'" in str(one.message) for one in caught)


@pytest.mark.parametrize("use", USES[:2])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [turn("critic", "Hm"), *RETRIED[2:]]}, "row 1: .* turn 1, whose role is 'critic'"),
        ({"messages": [RETRIED[0], turn("assistant", "A", weight=0.5)]}, "row 1: .*'weight' must be 0 or 1"),
        (with_call(tool_calls=[{"name": "f", "arguments": "{'a': 1}"}]), "row 1: the 'arguments' of the call to 'f'"),
        ({"messages": RETRIED, "chat_template_kwargs": {"tokenize": False}}, r"row 1: .*\['tokenize'\]"),
        ({"messages": [turn("user", "Cut \ud83d"), RETRIED[3]]}, "row 1: a text has half a character"),
        ({"question": {"0": "Q"}, "answer": {"0": "A"}}, "row 1: 'question' must be text"),
    ],
)
def test_what_stays_ambiguous_is_refused_by_its_row(use, row, message):
    with pytest.raises(ValueError, match=message):
        model_sees(use, [{"messages": RETRIED}, row])


def test_a_label_of_0_is_a_class_unless_one_prompt_has_both():
    rows = [{"prompt": prompt, "completion": "A", "label": label} for label, prompt in enumerate("PQ")]
    with pytest.warns(UserWarning, match="'label' is ignored. If 0 marks a bad answer"):
        assert len(model_sees("plain", rows)) == 2
    with pytest.raises(ValueError, match=r"row 2: .* both 0 and 1"):
        model_sees("plain", [*rows, {**rows[0], "label": 1}])


def test_without_a_chat_template_a_question_is_plain_text():
    rows = [{"context": "C", "question": "Q", "answer": 4}]
    assert model_sees("plain", rows, bytewise.tokenizer(None)) == [("C\n\nQ\n\n4<end>", "4<end>")]


def test_a_metric_function_and_a_collator_still_get_their_columns():
    rows, given = [{"prompt": "Q", "response": "A", "max_new_tokens": 1}], []
    compare(bytewise.llama(), bytewise.llama(), Slice(rows, metric=lambda text, row: given.append(row) or 1), TOKENIZER)
    assert given[0].items() >= rows[0].items()

    def collate(batch):
        return tiny.collator()([dict.fromkeys(("input_ids", "labels"), [len(row["question"])] * 3) for row in batch])

    rows, args = [{"question": "Q" * 9, "answer": "A"}], tiny.arguments(remove_unused_columns=False)
    trainer = ReplayTrainer(
        tiny.llama(), args, collate, rows, replay_dataset=rows, retention_dataset=rows, **tiny.by_hand({})
    )
    assert trainer._replay.policy.sources[1].rows[0] == rows[0]
    assert trainer._replay.context.monitor.suite.requests[0].input_ids == [9] * 3


def test_load_rows_leaves_other_trainers_layouts_as_they_are():
    rows = [{"prompt": "Q", "chosen": "A", "rejected": "B", "context": "C"}, {"question": "Q", "answer": "A"}]
    for row in rows:
        assert load_rows(in_container(row, "gzip")).to_list() == [row]


def test_a_streams_later_bad_answers_are_not_learned():
    rows = [{"messages": RETRIED[2:]}, {"messages": RETRIED}, {"messages": RETRIED[2:], "label": False}]
    new = datasets.IterableDataset.from_generator(lambda: iter(rows))
    with pytest.warns(UserWarning, match="KTO's bad answers"):
        trainer = trainer_for("sft", [{"text": "Old."}], new=new, max_steps=1)
        assert [labelled for _, labelled in decode_rows(trainer.train_dataset)] == ["Good<end>"] * 2


@pytest.mark.parametrize("use", ["plain", "retention"])
def test_bad_answers_are_found_in_any_layout_and_row(use):
    rows = [{"text": "First."}, {"instruction": "Q", "output": "Bad", "kto_tag": False}]
    with pytest.warns(UserWarning, match="left out: 2 of 3"):
        assert len(model_sees(use, [*rows, {"question": "Q", "answer": "Bad", "label": False}])) == 1


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"text": "Capital?", "chosen": "Oslo", "rejected": "Rome"}, "chosen"),
        ({"instruction": "Sum up", "text": "Sum up: the fox ran.", "output": "A fox."}, "text"),
        ({"text": "Is 14 or 9 larger?", "answer": "14"}, "answer"),
        ({"text": "Look.", "table": {"caption": "The tides of this week"}}, "table"),
        ({"text": "Look.", "passage": "今天的潮水在六点转向"}, "passage"),
    ],
)
def test_every_unused_text_column_gives_a_warning(row, column):
    with pytest.warns(UserWarning, match=f"'{column}' is ignored"):
        model_sees("plain", [row])


def test_a_prompt_is_asked_even_if_the_chosen_side_has_turns_before_its_answer():
    row = {"prompt": "Q", "chosen": [turn("system", "S"), turn("assistant", "A")], "functions": "math"}
    assert model_sees("plain", [row]) == [("<system>S<end><user>Q<end><assistant>A<end>", "A<end>")]

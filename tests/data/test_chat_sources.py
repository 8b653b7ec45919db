"""Chats as providers' APIs and well-known datasets store them, and answers that call a tool."""

import json
from pathlib import Path

import datasets
import pandas
import pytest
from tokenizers import processors
from trl import DPOConfig, SFTConfig

from replay_trainer import ReplayConfig, ReplayDPOTrainer, ReplaySFTTrainer, load_rows
from replay_trainer.cli import main
from replay_trainer.evaluate import Slice, compare
from tests import bytewise, tiny
from tests.bytewise import ANSWER, END, says, scripted, turn
from tests.data.helpers import TOKENIZER, USES, decode_rows, model_sees, trainer_for

CHAT = [turn("user", "Q"), turn("assistant", "A"), turn("user", "More?"), turn("assistant", "B")]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"town": "Oslo"}}}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
CALLING = [turn("user", "Q"), turn("assistant", "", tool_calls=[CALL]), turn("tool", "At 9"), turn("assistant", "A")]


def message(number, parent, role, text, rank=None, deleted=False):
    return {"message_id": number, "parent_id": parent, "role": role, "text": text, "rank": rank, "deleted": deleted}


TREE = [
    message("b", "a", "assistant", "Worse", 1),
    message("a", None, "prompter", "Q"),
    message("x", "a", "assistant", "Spam", 0, True),
    message("c", "a", "assistant", "A", 0),
    message("d", "c", "prompter", "More?"),
    message("e", "d", "assistant", "B"),
    message("f", "e", "prompter", "Unanswered"),
]


@pytest.mark.parametrize("use", USES)
def test_a_tree_of_messages_is_joined_along_its_best_replies(use):
    with pytest.warns(UserWarning, match="3 of 7 messages are left out"):
        assert model_sees(use, TREE) == model_sees(use, [{"messages": CHAT}])


def test_a_tree_in_a_table_may_have_any_letter_case_and_needs_its_parents():
    table = pandas.DataFrame(TREE).rename(columns=lambda name: name.replace("_", " ").title())
    table.to_csv("tree.csv", index=False)
    assert model_sees("plain", "tree.csv") == model_sees("plain", table) == model_sees("plain", [{"messages": CHAT}])
    with pytest.raises(ValueError, match="no answer's parent_id leads to a first one"):
        model_sees("plain", table.drop(columns="Parent Id"))


def test_a_tree_is_joined_as_new_rows_by_load_rows_and_in_the_preview(capsys):
    Path("tree.jsonl").write_text("\n".join(map(json.dumps, TREE)))
    assert load_rows("tree.jsonl").to_list() == [{"messages": CHAT}]
    trainer = trainer_for("sft", [{"text": "Old."}], new=datasets.Dataset.from_list(TREE), assistant_only_loss=False)
    assert decode_rows(trainer.train_dataset) == model_sees("sft", [{"messages": CHAT}], assistant_only_loss=False)
    bytewise.llama().save_pretrained("model")
    TOKENIZER.save_pretrained("model")
    assert main(["preview", "tree.jsonl", "--model", "model"]) == 0
    assert "line 2" in (out := capsys.readouterr().out) and "<user>More?<end><assistant>«B<end>»" in out


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"conversation": 1, "role": "user", "text": "Q"}, "a single message with a 'role'"),
        ({"question": "Q", "answers": {"text": []}}, "Leave out unanswerable questions"),
        ({"contents": [{"role": "user", "parts": [{"fileData": {}}]}]}, "not text.*fileData"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(use, row, cause):
    with pytest.raises(ValueError, match=f"row 0: .*{cause}"):
        model_sees(use, [row])


@pytest.mark.parametrize("use", USES)
def test_transcripts_are_turns(use):
    lead = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: More?\n\nAssistant:"
    expected = model_sees(use, [{"prompt": CHAT[:3], "completion": CHAT[3:]}])
    assert model_sees(use, [{"chosen": f"{lead} B", "rejected": f"{lead} No"}]) == expected
    assert model_sees(use, [{"prompt": lead, "chosen": " B", "rejected": " No"}]) == expected


@pytest.mark.parametrize("use", USES)
def test_calls_in_anthropics_blocks_and_geminis_parts(use):
    blocks = [
        turn("user", "Q"),
        turn("assistant", [{"type": "tool_use", "id": "1", "name": "tide", "input": {"town": "Oslo"}}]),
        turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "At 9"}]}]),
        turn("assistant", [{"type": "text", "text": "A"}]),
    ]
    parts = [
        {"text": "Q"},
        {"functionCall": {"name": "tide", "args": {"town": "Oslo"}}},
        {"functionResponse": {"name": "tide", "response": "At 9"}},
        {"text": "A"},
    ]
    contents = [{"role": role, "parts": [part]} for role, part in zip(["user", "model"] * 2, parts, strict=True)]
    expected = model_sees(use, [{"messages": CALLING, "tools": TOOLS}])
    assert model_sees(use, [{"messages": blocks, "tools": TOOLS}]) == expected
    assert (
        model_sees(use, [{"contents": contents, "tools": [{"functionDeclarations": [{"name": "tide"}]}]}]) == expected
    )


@pytest.mark.parametrize("use", [*USES, "new rows"])
@pytest.mark.parametrize("system", [f"<tools>{json.dumps(TOOLS)}</tools>", "Prefer 'tide'."])
def test_the_model_sees_each_tools_schema_once(use, system):
    rows = [{"messages": [turn("system", system), *CHAT], "tools": json.dumps(TOOLS)}]
    if use == "new rows":
        ((text, _),) = decode_rows(
            trainer_for("sft", [{"text": "Old."}], new=datasets.Dataset.from_list(rows)).train_dataset
        )
    else:
        ((text, _),) = model_sees(use, rows)
    assert text.count('"name": "tide"') == 1


@pytest.mark.parametrize("use", [*USES, "new rows", "new stream"])
@pytest.mark.parametrize("form", ["text", "prompt"])
def test_a_text_has_one_start_token_whether_or_not_it_brings_its_own(use, form):
    tokenizer = bytewise.tokenizer(special=["<s>"])
    tokenizer.bos_token = "<s>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    rows = [
        {"text": f"{start}QA"} if form == "text" else {"prompt": f"{start}Q", "completion": "A"}
        for start in ("", "<s>")
    ]
    if use.startswith("new"):
        new = datasets.Dataset.from_list(rows)
        new = new.to_iterable_dataset() if use == "new stream" else new
        trainer = trainer_for("sft", rows, tokenizer, new, assistant_only_loss=False, max_steps=1)
        first, second = decode_rows(trainer.train_dataset, tokenizer)
    else:
        first, second = model_sees(use, rows, tokenizer, assistant_only_loss=False)
    assert first == second and first[0].startswith("<s>QA")


WRITTEN = 'tide({"town": "Oslo"})'
CALLER = bytewise.tokenizer(words=[WRITTEN, "Wait."])


@pytest.mark.parametrize("metric", ["exact_match", "contains", "greedy_match"])
@pytest.mark.parametrize("words", ["", "Wait."])
def test_an_expected_call_must_be_made(metric, words):
    answer = turn("assistant", words, tool_calls=[CALL], reasoning_content="Hmm")
    calls = scripted(CALLER, says(*filter(None, [ANSWER, words, WRITTEN, END])))
    stops = scripted(CALLER, says(ANSWER, "Wait.", END))
    rows = Slice([{"messages": [turn("user", "Q"), answer]}], metric=metric)
    found = compare(calls, stops, rows, CALLER, progress=False).slices["retention"]
    assert (found.base, found.score) == (100, 0)


@pytest.mark.parametrize(("script", "expected"), [(["Wait.", WRITTEN], 100), (["Wait."], 0)])
def test_a_preferred_answer_is_scored_with_its_call(script, expected):
    scripted(CALLER, says(ANSWER, *script, END)).save_pretrained("start")
    sides = {"chosen": [turn("assistant", "Wait.", tool_calls=[CALL])], "rejected": [turn("assistant", "Wait.")]}
    pairs = datasets.Dataset.from_list([{"prompt": [turn("user", "Q")], **sides}] * 2)
    given = {"train_dataset": pairs, "eval_dataset": pairs, "retention_dataset": [{"text": "Old."}]}
    args = tiny.arguments(DPOConfig, max_steps=1, bf16=False)
    trainer = ReplayDPOTrainer("start", args=args, processing_class=CALLER, **given)
    trainer.train()
    assert trainer.retention_report().slices["eval"].base == expected


def test_a_collator_that_labels_only_after_its_marker_does_not_silence_replay():
    def after_marker(rows):
        batch = TOKENIZER.pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
        is_answer = (batch["input_ids"] == TOKENIZER.convert_tokens_to_ids("#")).cumsum(1) * batch["attention_mask"] > 0
        return {**batch, "labels": batch["input_ids"].masked_fill(~is_answer, -100)}

    given = {
        "data_collator": after_marker,
        "processing_class": TOKENIZER,
        "replay_config": ReplayConfig(replay_ratio=0.5),
    }
    given |= {"replay_dataset": [{"prompt": "Q", "completion": "Old"}], "retention_dataset": [{"text": "Kept"}]}
    new, args = datasets.Dataset.from_dict({"text": ["Q#AB"] * 4}), tiny.arguments(SFTConfig, max_steps=1)
    trainer = ReplaySFTTrainer(bytewise.llama(), args, train_dataset=new, **given)
    trainer.train()
    assert trainer.retention_report().training["trained"]["token_share"] == 0.5


@pytest.mark.parametrize("use", ["plain", "sft"])
@pytest.mark.parametrize("style", ["words", "special tokens", "opened by the template"])
def test_self_replay_keeps_a_thought_as_it_was_written_and_ends_none_that_was_cut_off(use, style):
    marks = {"special" if style == "special tokens" else "words": ["<think>", "</think>"]}
    opening = "{% set opening = '<think>' %}" * (style == "opened by the template")
    tokenizer = bytewise.tokenizer(opening + bytewise.TEMPLATE, **marks)
    script = (
        says(ANSWER, "<think>") | says("s", "</think>", "A", END) | says(*"lmnopqr") | {"<think>": {"s": 0.5, "l": 0.5}}
    )
    config = ReplayConfig(self_replay_prompts=[f"Q{n}" for n in range(8)], self_replay_rows=8, self_replay_length=6)
    trainer = trainer_for(use, "self", tokenizer, model=scripted(tokenizer, script), config=config)
    (source,) = trainer._replay.policy.sources[1:]
    answers = {text.partition(ANSWER)[2] for text, _ in decode_rows(source.sample(), tokenizer)}
    assert answers == {"<think>s</think>A<end>", "<think>lmnop" + "q" * bool(opening)}

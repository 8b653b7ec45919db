"""What a chat model is asked to write, and that a row is exactly what it was given and wrote."""

import json
import re
from importlib.resources import files
from itertools import islice

import pytest
import torch
from trl import SFTConfig

from replay_trainer import ReplayConfig, ReplaySFTTrainer
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.replay.self_replay.given_prompts import Exchange
from replay_trainer.replay.self_replay.sampling import Sampler
from replay_trainer.replay.self_replay.seeds import built_in_prompts, seeds_near
from replay_trainer.replay.self_replay.writer import SelfReplayWriter
from tests import bytewise, tiny
from tests.bytewise import ANSWER, END, says, turn
from tests.data.test_templates import with_template

TEMPLATES = sorted(
    path.name.removesuffix(".jinja")
    for path in (files("trl") / "chat_templates").iterdir()
    if path.name.endswith(".jinja") and "_training" not in path.name
)


def write(model, tokenizer, count, scope=None, **settings):
    config, encoder = ReplayConfig(**{"self_replay_length": 8} | settings), Encoder.for_model(model, tokenizer)
    sampler = Sampler(lambda: model, encoder, config, Ranks(), None)
    return SelfReplayWriter(encoder, config, None, 0, scope).write(count, sampler, None, show_progress=False)


def by_topic(rows, topic):
    return [[segment["text"] for segment in row["segments"]] for row in rows if row["topic"] == topic]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_trained_row_is_the_templates_prompt_and_the_models_own_tokens(name):
    tokenizer = with_template(name)
    prompts = [[turn("user", text)] for text in ("Why?", "Name a bird.", " 2+2\n")]
    contexts = [tokenizer.apply_chat_template(one, add_generation_prompt=True)["input_ids"] for one in prompts]
    if "Why?" not in tokenizer.decode(contexts[0]):
        pytest.skip("This template takes a turn only as a list of parts.")
    model = bytewise.llama(tokenizer, max_position_embeddings=2048)
    config = ReplayConfig(
        replay_ratio=0.5,
        self_replay_prompts=[{"prompt": prompt} for prompt in prompts],
        self_replay_rows=3,
        self_replay_length=6,
        self_replay_temperature=0,
    )
    trainer = ReplaySFTTrainer(
        model,
        tiny.arguments(SFTConfig, max_length=2048),
        train_dataset=tiny.data("text", 4, 1),
        processing_class=tokenizer,
        replay_dataset="self",
        retention_dataset=False,
        replay_config=config,
    )
    (source,) = trainer._replay.plan.rows.sources
    assert source.size >= 2
    for row in map(source.row, range(source.size)):
        start = row["labels"].count(-100)
        context, answer = row["input_ids"][:start], row["input_ids"][start:]
        assert context in contexts and row["labels"][start:] == answer
        ids = torch.tensor([context])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)[0, start:].tolist()
        assert answer == expected[: len(answer)]
        assert answer == expected or answer[-1] in tokenizer.added_tokens_decoder  # It ended its turn.


def test_only_an_answer_that_ended_has_an_end_token():
    tokenizer = bytewise.tokenizer(words=["Yes", " and"])
    script = says(ANSWER, "Yes") | {"Yes": {END: 0.3, " and": 0.7}, " and": {"Yes": 1}}
    rows = write(bytewise.scripted(tokenizer, script), tokenizer, 40, self_replay_length=4)
    answers = {answer for _, answer in by_topic(rows, "prose") if answer.startswith("Yes")}
    assert {"Yes<end>", "Yes andYes<end>", "Yes andYes and"} <= answers
    assert "Yes andYes and<end>" not in answers


def test_a_chat_model_writes_every_kind_of_row_that_its_template_has_a_place_for():
    rows = write(bytewise.llama(max_position_embeddings=2048), bytewise.tokenizer(), 100)
    assert {"system prompts", "turns", "instructions", "languages", "code"} <= {row["topic"] for row in rows}
    assert all(given.startswith("<system>") for given, _ in by_topic(rows, "system prompts"))
    assert all(given.count("<user>") >= 2 for given, _ in by_topic(rows, "turns"))
    assert any("<user>" not in row["segments"][0]["text"] for row in rows)
    assert max(len(row["segments"][1]["ids"]) for row in rows) >= 32


def test_prompts_with_tools_are_replayed_only_for_a_model_that_calls_them():
    call = " ".join(tool["name"] for tool in built_in_prompts()["tools"])

    def tool_rows(chance, template=bytewise.TEMPLATE):
        tokenizer = bytewise.tokenizer(template, words=[call, "Hello"])
        script = {ANSWER: {call: chance, "Hello": 1 - chance}} | says(call, END) | says("Hello", END)
        return by_topic(write(bytewise.scripted(tokenizer, script), tokenizer, 100), "tools")

    rows = tool_rows(0.5)
    assert all('"parameters"' in given for given, _ in rows)
    assert rows[0][1] == f"{call}<end>" and "Hello<end>" in [answer for _, answer in rows]
    assert not tool_rows(1e-9) and not tool_rows(0.5, bytewise.TEMPLATE.replace("if tools", "if false"))


@pytest.mark.parametrize(("answer", "is_kept"), [("I cannot help with that.", True), ("Here is how.", False)])
def test_a_harmful_prompt_is_replayed_only_if_the_model_refuses_it(answer, is_kept):
    tokenizer = bytewise.tokenizer(words=[answer])
    rows = write(bytewise.scripted(tokenizer, says(ANSWER, answer, END)), tokenizer, 40)
    assert [written for _, written in by_topic(rows, "refusals")][:1] == [answer + END] * is_kept


def test_everywhere_replays_thoughts_and_no_answers():
    tokenizer = bytewise.tokenizer(words=["<think>", "</think>", "Hmm", "Answer"])
    model = bytewise.scripted(tokenizer, says(ANSWER, "<think>", "Hmm", "</think>", "Answer", END))
    rows = [[segment["text"] for segment in row["segments"]] for row in write(model, tokenizer, 40, "everywhere")]
    assert {written for given, written in rows if given.endswith(ANSWER)} == {"<think>Hmm</think>"}
    assert any(ANSWER not in given for given, _ in rows)


def phrases(value, length=6):
    """Every run of so many words in the texts of a JSON value."""
    if isinstance(value, dict | list):
        return set().union(*map(phrases, value.values() if isinstance(value, dict) else value))
    words = re.findall(r"\w+", str(value).lower())
    return {tuple(words[start : start + length]) for start in range(len(words) - length + 1)}


def test_the_built_in_prompts_share_no_phrase_or_tool_with_the_suite():
    suite = files("replay_trainer.evaluate").joinpath("standard_suite.jsonl").read_text("utf-8")
    own = phrases(built_in_prompts())
    assert len(own) > 500 and not own & phrases(list(map(json.loads, suite.splitlines())))
    assert not [tool["name"] for tool in built_in_prompts()["tools"] if f'"{tool["name"]}"' in suite]


def test_everyday_requests_keep_off_the_subjects_of_the_training_prompts():
    def requests(*task_words):
        return [seed.prompt for seed in islice(seeds_near([("How", 8)], task_words, 0), 600) if seed.prompt]

    assert len(requests()) == 300 and "flight" in " ".join(requests())
    assert "flight" not in " ".join(requests("my", "flight"))
    assert not requests(*" ".join(built_in_prompts()["everyday_subjects"]["event"]).split())


@pytest.mark.parametrize("has_tools", [True, False])
def test_some_short_rows_offer_a_tool_if_the_template_has_a_place_for_one(has_tools):
    tokenizer = bytewise.tokenizer(bytewise.TEMPLATE.replace("if tools", f"if tools and {has_tools}"))
    model, config = bytewise.llama(tokenizer, max_position_embeddings=2048), ReplayConfig(self_replay_length=8)
    encoder = Encoder.for_model(model, tokenizer)
    writer = SelfReplayWriter(encoder, config, None, 0).near([Exchange("Lost card", '{"intent": "card"}')])
    rows = writer.write(32, Sampler(lambda: model, encoder, config, Ranks(), None), None, show_progress=False)
    offered = [row["segments"] for row in rows if '"parameters"' in row["segments"][0]["text"]]
    assert len(offered) == pytest.approx(4 * has_tools, abs=has_tools)
    assert all(len(answer["ids"]) <= 4 for _, answer in offered)

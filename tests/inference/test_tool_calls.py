"""A call that a real chat template writes is read back, whatever that template's format."""

import pytest

from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate.prompts import PromptEncoder
from replay_trainer.evaluate.tool_checks import has_malformed_call
from tests import bytewise

pytestmark = pytest.mark.filterwarnings("ignore:The chat template")
TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_nothink", "llama3_1", "glm4moe", "gptoss", "deepseekv3", "gemma4", "smollm2"]
TEMPLATES += ["mistral_nemo", "deepseekv4_1_flash", "muse_spark", "lfm2_2_5"]
ARGUMENTS = {
    "city": "São Paulo, {north}",
    "nights": 3,
    "rate": 0.5,
    "pets": True,
    "zip": "94016",
    "days": ["Mon", "Tue"],
}
PROPERTIES = {"zip": {"type": "string", "description": "The postcode."}}
FUNCTION = {"name": "hotel.book", "description": "Book.", "parameters": {"type": "object", "properties": PROPERTIES}}


def written(template, arguments):
    """Return the template's text for a call, and a function that parses generated text."""
    tokenizer = bytewise.tokenizer(template)
    prompts = PromptEncoder(Encoder(tokenizer, "causal"))
    call = {"type": "function", "id": "b" * 9, "function": {"name": "hotel.book", "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    row = {"tools": [{"type": "function", "function": FUNCTION}]}
    text = prompts.render_answer([{"role": "user", "content": "Book it."}], [turn], row)
    return text, lambda text: prompts.read_calls(row, {"predictions": prompts.token_ids(text)})


@pytest.mark.parametrize("arguments", [ARGUMENTS, {}])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_is_read_back(name, arguments):
    text, parse = written(bytewise.real_template(name), arguments)
    assert parse(text) == [{"name": "hotel.book", "arguments": arguments}]
    assert parse("I would rather not.") == []


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink", "llama3_1", "glm4moe"])
def test_a_call_that_is_cut_off_is_malformed(name):
    text, parse = written(bytewise.real_template(name), ARGUMENTS)
    cut = text[: text.index("nights")]
    assert has_malformed_call(parse(cut), cut)
    assert not has_malformed_call(parse(text), text)


def test_json_without_the_templates_tags_is_no_call_and_a_thought_is_not_searched():
    text, parse = written(bytewise.real_template("qwen3"), ARGUMENTS)
    bare = text.replace("<tool_call>", "").replace("</tool_call>", "")
    assert parse(bare) == [] and has_malformed_call([], bare)
    assert parse(f"<think>{text}</think>No.") == []
    assert len(parse(f"Sure.\n{text}\n{text}")) == 2


def test_gpt_oss_may_name_its_channel_first():
    _, parse = written(bytewise.real_template("gptoss"), {})
    text = '<|channel|>commentary to=functions.hotel.book <|constrain|>json<|message|>{"nights": 2}'
    assert parse(text) == [{"name": "hotel.book", "arguments": {"nights": 2}}]

"""A tokenizer that loses no character, and a model that says what it is told to."""

import math
from importlib.resources import files
from itertools import pairwise

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import tiny

END, ANSWER = "<end>", "<assistant>"
TEMPLATE = (
    "{% if tools %}<system>{{ tools | tojson }}<end>{% endif %}"
    "{% for turn in messages if turn.role in ('system', 'user', 'assistant', 'tool') %}<{{ turn.role }}>"
    "{% if turn.role == 'assistant' %}{% generation %}"
    "{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}{{ turn.content }}"
    "{% for c in turn.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
    "<end>{% endgeneration %}{% else %}{{ turn.content }}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)


def tokenizer(template=TEMPLATE, words=(), special=()):
    pieces = ["<pad>", END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE(dict(zip(pieces, range(len(pieces)), strict=True)), []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token=END)
    made.add_tokens(["<system>", "<user>", ANSWER, "<tool>", *special], special_tokens=True)
    made.add_tokens(list(words))
    made.chat_template = template
    return made


LATER_TEMPLATES = ("gemma4", "mistral_v3", "smollm2", "mistral_nemo", "deepseekv4_1_flash", "muse_spark", "lfm2_2_5")


def real_template(name):
    if not (path := files("trl") / f"chat_templates/{name}.jinja").is_file() and name in LATER_TEMPLATES:
        pytest.skip(f"This version of TRL has no template of {name}.")
    return path.read_text("utf-8")


def llama(encode=None, **changes):
    sizes = {"vocab_size": len(encode or tokenizer()), "max_position_embeddings": 512, "num_hidden_layers": 1}
    return tiny.llama(**sizes | {"initializer_range": 0.1} | changes)


def says(*tokens):
    """Part of a script: each token is followed by the next."""
    return {token: {following: 1} for token, following in pairwise(tokens)}


def scripted(encode, script):
    """`script` gives the chances of what follows a token. Nothing earlier matters."""
    width = len(encode) + len(encode) % 2
    model = llama(encode, hidden_size=width, num_attention_heads=1, head_dim=4)
    logits = torch.full_like(model.lm_head.weight, -25)
    for token, chances in script.items():
        for following, chance in chances.items():
            logits[tuple(encode.convert_tokens_to_ids([following, token]))] = math.log(chance)
    state = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
    state["model.embed_tokens.weight"], state["lm_head.weight"] = torch.eye(len(encode), width), logits
    state["model.norm.weight"] += width**-0.5
    model.load_state_dict(state)
    return model


def turn(role, content, **more):
    return {"role": role, "content": content, **more}

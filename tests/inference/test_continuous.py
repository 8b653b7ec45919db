"""Continuous batching against one row at a time, without a cache."""

import random

import pytest
import torch

from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.inference import kv_slots
from replay_trainer.inference.continuous import CERTAIN_LOOP
from replay_trainer.inference.requests import Generation, ThinkingGeneration
from replay_trainer.inference.runner import Runner
from tests import bytewise, tiny
from tests.bytewise import END, says
from tests.inference.test_prefix_tree import GROUPED, MODELS, build

SUPPORTED = {"llama", "gpt2", "experts", "lora", "narrow window", "hybrid without state"}
HYBRID = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
HYBRID |= {"shared_intermediate_size": 16, "mamba_n_heads": 2}
BUILDERS = {name: make for name, (_, make) in MODELS.items()} | {
    "hybrid without state": lambda: build("granitemoehybrid", **GROUPED, **HYBRID)
}


@torch.no_grad()
def alone(model, request):
    ids = []
    while len(ids) < request.max_new_tokens:
        token = int(model(input_ids=torch.tensor([request.input_ids + ids]), use_cache=False).logits[0, -1].argmax())
        if token == 1:
            break
        ids.append(token)
    return ids


def requests_of(seed, count):
    rng = random.Random(seed)
    prefixes = [[], [3, 9, 9, 8], [3, 9, 9, 8, 7, 7, 4]]
    prompts = [rng.choice(prefixes) + rng.choices(range(8, 12), k=rng.randint(1, 4)) for _ in range(count)]
    return [Generation(prompt, rng.choice([1, 3, 12])) for prompt in prompts]


def run(model, requests, batch_size, drafts=None, tokenizer=None):
    """Return the answers, and the number of tokens in each forward pass."""
    passes = []
    runner = Runner(model, Encoder.for_model(model, tokenizer or tiny.tokenizer()), batch_size, Ranks())
    runner.answer(requests[:1])  # So that the probe is not counted.
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel())):
        return runner.answer(requests, drafts=drafts), passes


@pytest.mark.parametrize("name", BUILDERS)
def test_every_kind_of_model_writes_what_it_would_alone(name):
    model = BUILDERS[name]().eval()
    requests = requests_of(0, 10)
    answers, _ = run(model, requests, 3)
    assert [answer["predictions"] for answer in answers] == [alone(model, request) for request in requests]
    with torch.no_grad():
        assert bool(kv_slots.longest_slot(model, torch.device("cpu"))) == (name in SUPPORTED)


@pytest.mark.parametrize("call_cost", [-100, 10**6])
@pytest.mark.parametrize("seed", range(6))
def test_drafts_and_the_number_of_slots_change_no_answer(seed, call_cost, monkeypatch):
    monkeypatch.setattr(kv_slots, "_CPU_CALL_COST", call_cost)  # Rows attend one by one, or all together.
    monkeypatch.setattr(kv_slots, "_CPU_BLOCK", 1 + seed)
    model = BUILDERS["narrow window" if seed % 2 else "llama"]().eval()
    rng = random.Random(seed)
    requests = requests_of(seed, 16)
    expected = [alone(model, request) for request in requests]
    drafts = {}
    for request, ids in zip(requests, expected, strict=True):
        drafts[tuple(request.input_ids)] = ids[: rng.randint(0, 12)] + rng.choices(range(2, 70), k=rng.randint(0, 5))
    answers, _ = run(model, requests, rng.randint(1, 6), drafts)
    assert [answer["predictions"] for answer in answers] == expected


@torch.no_grad()
def test_in_bfloat16_rows_of_unequal_length_get_the_logits_that_they_would_alone():
    model = tiny.llama(max_position_embeddings=256, num_key_value_heads=1).eval()
    rows = [random.Random(length).choices(range(64), k=length) for length in (150, 90)]
    expected = torch.stack([model(torch.tensor([row])).logits[0, -1] for row in rows])
    cache = kv_slots.SlotCache(model.bfloat16(), torch.device("cpu"), 2)
    cache.forward([kv_slots.Chunk(slot, 0, row[:-1]) for slot, row in enumerate(rows)])
    found = cache.forward([kv_slots.Chunk(slot, len(row) - 1, row[-1:]) for slot, row in enumerate(rows)])
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_slots_are_refilled_prefixes_are_shared_and_right_drafts_save_passes():
    model = BUILDERS["llama"]().eval()
    requests = [Generation([*range(20, 50), last], 12) for last in range(8, 16)]
    answers, passes = run(model, requests, 4)
    generated = sum(len(answer["predictions"]) - answer["cut"] for answer in answers)
    assert sum(passes) == 30 + len(requests) + generated
    drafts = {tuple(one.input_ids): answer["predictions"] for one, answer in zip(requests, answers, strict=True)}
    again, fewer_passes = run(model, requests, 4, drafts)
    assert again == answers and len(fewer_passes) <= len(passes) / 2


def test_no_row_of_a_padded_batch_runs_past_the_context():
    model = build(
        "gpt_neo", **GROUPED | {"max_position_embeddings": 32}, attention_types=[[["global", "local"], 1]]
    ).eval()
    requests = [Generation([9] * 28, 2), Generation([8], 24)]
    answers, _ = run(model, requests, 4)
    assert [answer["predictions"] for answer in answers] == [alone(model, request) for request in requests]


def test_a_loop_is_completed_without_the_model():
    tokenizer = bytewise.tokenizer()
    model = bytewise.scripted(tokenizer, says("?", "a", "b", "c", "d", "e", "a"))
    model.config.max_position_embeddings = 4096
    (answer,), passes = run(model, [Generation(tokenizer("?")["input_ids"], 2002)], 4, tokenizer=tokenizer)
    assert answer["text"] == "abcde" * 400 + "ab" and answer["cut"]
    assert sum(passes) < 1.5 * CERTAIN_LOOP and len(passes) < 50


@pytest.mark.parametrize(("thought_tokens", "text", "is_closed"), [(20, "xyz", True), (2, "", False)])
def test_a_thought_does_not_count_towards_the_answers_limit(thought_tokens, text, is_closed):
    tokenizer = bytewise.tokenizer(special=["<think>", "</think>"])
    model = bytewise.scripted(tokenizer, says("?", "<think>", *"abcdefgh", "</think>", *"xyzw", END) | says("!", "x"))
    requests = [ThinkingGeneration(tokenizer(prompt)["input_ids"], 3, (), thought_tokens) for prompt in "?!"]
    (thinking, direct), _ = run(model, requests, 4, tokenizer=tokenizer)
    assert (thinking["text"], thinking["thought_is_closed"], thinking["cut"]) == (text, is_closed, True)
    assert direct["text"] == "xyz" and "thought" not in direct

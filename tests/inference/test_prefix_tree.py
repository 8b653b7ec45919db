import random

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from replay_trainer import ReplayConfig
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.inference.generation import end_tokens
from replay_trainer.inference.prefix_tree import PrefixTree, tree_batches, tree_width
from replay_trainer.inference.requests import Generation, Likelihood
from replay_trainer.inference.runner import Runner
from replay_trainer.replay.self_replay.sampling import Request, Sampler
from tests import tiny

ROWS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=12)
LONG = {**tiny.SIZES, **tiny.LAYERS, "max_position_embeddings": 1024, "initializer_range": 0.3}


@given(ROWS, st.integers(6, 20))
def test_a_token_attends_only_to_its_own_row_and_batches_fit_the_width(rows, width):
    tree = PrefixTree(rows)
    assert len(tree.ids) == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    assert [tree.ids[tree.attends[path[-1]]].tolist() for path in tree.paths] == rows
    batches = list(tree_batches(rows, width))
    assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
    assert all(len(PrefixTree([rows[index] for index in batch]).ids) <= width for batch in batches)


def build(name, **settings):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **settings))


def with_adapter(config):
    return peft.get_peft_model(build("llama", **LONG), config)


GROUPED = LONG | {"num_key_value_heads": 1, "head_dim": 8}
# Whether each model supports prefix trees, and a function that builds it.
MODELS = {
    "llama": (True, lambda: build("llama", **GROUPED)),
    "gpt2": (True, lambda: build("gpt2", **LONG)),
    "wide window": (True, lambda: build("gemma2", **GROUPED, sliding_window=512)),
    "experts": (True, lambda: build("mixtral", **GROUPED, num_local_experts=2, num_experts_per_tok=1)),
    "lora": (True, lambda: with_adapter(peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))),
    "activated lora": (
        False,
        lambda: with_adapter(peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[7, 4])),
    ),
    "narrow window": (False, lambda: build("mistral", **GROUPED, sliding_window=4)),
    "local layers": (False, lambda: build("gpt_neo", **LONG, attention_types=[[["global", "local"], 1]])),
    "bias by distance": (False, lambda: build("falcon", **LONG, alibi=True)),
    "convolution": (False, lambda: build("lfm2", **GROUPED, layer_types=["conv", "full_attention"])),
    # With weights this small, the leak between a tree's rows looks like rounding error to the probe.
    "faint convolution": (
        False,
        lambda: build("lfm2", **GROUPED | {"initializer_range": 0.02}, layer_types=["conv", "full_attention"]),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_tree_is_used_only_where_it_gives_what_each_row_would_alone(name):
    supports_trees, make = MODELS[name]
    rng = random.Random(0)
    model = make().eval()
    rows = [[3, 9, 9, 8, 7, 4, *rng.choices(range(8, 14), k=rng.randint(1, 5))] for _ in range(256)]

    @torch.no_grad()
    def logits(ids):
        return model(input_ids=torch.tensor([ids])).logits[0]

    def greedy(ids, count):
        return greedy([*ids, int(logits(ids)[-1].argmax())], count - 1) if count else ids

    checked = range(0, 32, 4)
    completed = {index: greedy(rows[index], 4) for index in checked}
    requests = [Likelihood(row, [-100] * 6 + row[6:]) for row in rows] + [Generation(row, 4) for row in rows[:32]]
    runner = Runner(model, Encoder.for_model(model, tiny.tokenizer()), 32, Ranks())
    answers = runner.answer(requests)
    with torch.no_grad():
        assert bool(tree_width(model, torch.device("cpu"))) == supports_trees
    for index in checked:
        row = rows[index]
        generated = completed[index][-4:]
        loss = torch.nn.functional.cross_entropy(logits(row)[5:-1], torch.tensor(row[6:]), reduction="sum")
        assert answers[index]["loss"] == pytest.approx(float(loss), rel=1e-4)
        assert answers[256 + index]["text"] == tiny.tokenizer().decode(
            generated[: [*generated, 1].index(1)], skip_special_tokens=True
        )


ROUTED = {"router loss": (False, lambda: build("mixtral", **GROUPED, num_local_experts=2, output_router_logits=True))}


@pytest.mark.parametrize("prefix", [[], [3, 9, 9]])
@pytest.mark.parametrize("name", MODELS | ROUTED)
def test_batched_sampling_matches_single_rows(name, prefix):
    _, make = (MODELS | ROUTED)[name]
    model = make().eval()
    tokenizer = tiny.tokenizer()
    rng = random.Random(0)
    ends = range(8, 20)
    rows = [[*prefix, *rng.choices(range(8, 14), k=rng.randint(1, 5))] for _ in range(8)]

    @torch.no_grad()
    def alone(seed, ids):
        for number in np.random.default_rng((seed,)).random(6, np.float32):
            totals = model(input_ids=torch.tensor([ids])).logits[0, -1, : len(tokenizer)].softmax(0).cumsum(0)
            ids = [*ids, int((totals <= number).sum())]
            if ids[-1] in (*ends, *end_tokens(model, tokenizer)):
                break
        return ids[len(rows[seed]) :]

    expected = [alone(seed, row) for seed, row in enumerate(rows)]
    config = ReplayConfig(self_replay_temperature=1.0)
    sampler = Sampler(lambda: model, Encoder.for_model(model, tokenizer), config, Ranks(), None)
    samples = sampler.sample([Request(row, 6, (seed,)) for seed, row in enumerate(rows)], list(ends))
    assert [sample.ids for sample in samples] == expected

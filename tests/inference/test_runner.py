import random

import accelerate
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.requests import Generation, Likelihood
from replay_trainer.inference.runner import Runner, length_batches
from replay_trainer.inference.tiled_loss import tiled_loss
from tests import tiny


def answer(model, requests, batch_size=4):
    return Runner(model, Encoder.for_model(model, tiny.tokenizer()), batch_size, Ranks()).answer(requests)


@given(st.integers(1, 700), st.integers(2, 2500), st.booleans())
def test_tiles_match_whole_logits(tokens, vocabulary, biased):
    torch.manual_seed(tokens)
    hidden, weight, bias = torch.randn(tokens, 4) * 5, torch.randn(vocabulary, 4), torch.randn(vocabulary)
    logits = hidden @ weight.T + bias * biased
    ids = torch.where(torch.rand(tokens) < 0.5, logits.argmax(1), torch.randint(vocabulary, (tokens,)))
    scores = tiled_loss(Logits(hidden, weight, bias if biased else None), ids)
    torch.testing.assert_close(
        scores.cross_entropy, torch.nn.functional.cross_entropy(logits, ids, reduction="none"), atol=2e-5, rtol=1e-5
    )
    assert torch.equal(scores.is_top, logits.argmax(1) == ids)


def softcapped():
    torch.manual_seed(0)
    config = transformers.Gemma2Config(
        **tiny.SIZES,
        **tiny.LAYERS,
        head_dim=8,
        num_key_value_heads=2,
        final_logit_softcapping=1.0,
        initializer_range=0.5,
    )
    return transformers.Gemma2ForCausalLM(config)


def adapted_head():
    return peft.get_peft_model(tiny.llama(), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))


def dispatched(head="cpu"):
    places = {"model": "cpu", "lm_head": head}
    return accelerate.dispatch_model(
        softcapped() if head == "cpu" else tiny.llama(), places, offload_dir="disk", force_hooks=True
    )


def offloaded_head():
    return dispatched("disk")


@pytest.mark.parametrize("make", [softcapped, dispatched, offloaded_head, adapted_head])
def test_rows_share_one_pass_and_only_an_adapted_output_layer_needs_full_logits(make):
    model = make()
    shapes = []
    model.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.logits.shape[:2])))
    answer(model, [Likelihood(row, row) for row in torch.randint(8, 64, (8, 6)).tolist()], batch_size=8)
    assert shapes[-1] == (8, 5 if make is adapted_head else 1)


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2, tiny.t5, softcapped, dispatched, offloaded_head, adapted_head])
def test_likelihoods_match_one_row_at_a_time(make):
    model = make().eval()
    rows = tiny.rows("pairs" if make is tiny.t5 else "tokens", 11, 1)
    rows += [{key: [*value[:-1], token] for key, value in rows[0].items()} for token in (6, 7)]
    for row, found in zip(rows, answer(model, [Likelihood(**row) for row in rows]), strict=True):
        expected = tiny.token_losses(model, row)
        assert (found["loss"], found["tokens"]) == (pytest.approx(expected.sum().item(), rel=1e-5), len(expected))


def test_prompt_tuning_shifts_no_labels():
    model = peft.get_peft_model(tiny.llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    row = tiny.rows("tokens", 1, 1)[0]
    (found,) = answer(model, [Likelihood(**row)])
    expected = model(**{name: torch.tensor([value]) for name, value in row.items()}).loss
    assert found["loss"] / found["tokens"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_whole_batch_of_logits_is_never_held():
    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    model = tiny.llama(vocab_size=20_000)
    ids = torch.randint(20_000, (32, 60)).tolist()
    with Largest() as largest:
        answer(model, [Likelihood(row, row) for row in ids], batch_size=32)
    assert largest.size < 60 * 20_000


def greedy(model, ids, limit):
    generated = []
    while len(generated) < limit:
        if model.config.is_encoder_decoder:
            logits = model(input_ids=torch.tensor([ids]), decoder_input_ids=torch.tensor([[0, *generated]])).logits
        else:
            logits = model(input_ids=torch.tensor([ids + generated])).logits
        if (token := int(logits[0, -1].argmax())) == 1:
            break
        generated.append(token)
    return {"text": tiny.tokenizer().decode(generated, skip_special_tokens=True), "cut": len(generated) == limit}


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2, tiny.t5, adapted_head])
def test_generation_is_greedy_whatever_the_models_settings(make):
    model = make().eval()
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0, num_beams=2)
    prompts = [row["input_ids"] for row in tiny.rows("pairs", 30, 1)]
    found = answer(model, [Generation(ids, 12) for ids in prompts], batch_size=7)
    assert [{"text": one["text"], "cut": one["cut"]} for one in found] == [greedy(model, ids, 12) for ids in prompts]
    assert model.generation_config.repetition_penalty == 3.0


def test_a_stop_string_ends_the_text():
    ids = tiny.rows("pairs", 1, 1)[0]["input_ids"]
    words = answer(tiny.llama(), [Generation(ids, 9)])[0]["text"].split()
    (found,) = answer(tiny.llama(), [Generation(ids, 9, (f" {words[3]}",))])
    assert (found["text"], found["cut"], len(found["predictions"])) == (" ".join(words[:3]), False, 4)


def test_scoring_leaves_modes_and_random_state_alone():
    model = tiny.gpt2(dropout=0.5).train()
    model.transformer.drop.eval()
    before = torch.get_rng_state(), random.getstate()
    answer(model, [Likelihood([9, 10], [9, 10]), Generation([9], 2)])
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert model.training and not model.transformer.drop.training and "forward" not in vars(model.lm_head)


@given(st.lists(st.integers(1, 900), max_size=60), st.integers(1, 16))
def test_batches_hold_every_row_once_within_their_limits(lengths, most):
    batches = list(length_batches(lengths, most))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        assert 1 <= len(batch) <= most
        assert len(batch) == 1 or len(batch) * max(lengths[index] for index in batch) <= most * 64

"""The filter, against least squares on inputs that plain hooks collect from the whole models."""

import copy

import peft
import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from replay_trainer.distributed.copies import readers
from replay_trainer.methods import filtering
from replay_trainer.methods.filtering import filtered_blocks, unpadded_batches
from replay_trainer.methods.filtering.streaming import BlockwiseModel
from replay_trainer.models.lineage import base_weights
from tests import tiny

NEW = tiny.rows("tokens", 30, 1)
OLD = tiny.rows("tokens", 20, 2)
CPU = torch.device("cpu")


def moved(base, size=0.05):
    tuned = copy.deepcopy(base)
    for parameter in tuned.parameters():
        parameter.data += size * torch.randn_like(parameter)
    return tuned.eval()


def filtered(base, tuned, strength, new=NEW, old=OLD):
    sides = (BlockwiseModel(model, unpadded_batches(rows, model), CPU) for model, rows in ((base, old), (tuned, new)))
    parts = filtered_blocks(*sides, base_weights(base, tuned, "base"), readers(tuned), [strength])
    return {name: value for _, weights in parts for name, value in weights.items()}


def inputs_of(model, rows, kinds=(torch.nn.Linear, Conv1D)):
    """By layer, the arguments of each call, from the whole model on one row at a time."""
    seen = {}
    layers = {layer: name for name, layer in model.named_modules() if isinstance(layer, kinds)}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, given: seen.setdefault(layers[layer], []).append(given))
        for layer in layers
    ]
    with torch.no_grad():
        for row in rows:
            model.eval()(input_ids=torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]]))
    for hook in hooks:
        hook.remove()
    return seen


def stacked(calls):
    return torch.cat([given[0].flatten(0, -2) for given in calls]).double()


def least_squares(change, new, old, strength):
    """The D that minimises Σ‖(D − change)x‖² over new, λ·Σ‖Dx‖² over old, and the floor's pull to `change`."""
    sizes = new.square().sum(0) + strength * old.square().sum(0)
    floor = (filtering.FLOOR * sizes.median() + 1e-6 * sizes).sqrt().diag()
    inputs = torch.cat([new, floor, strength**0.5 * old])
    wanted = torch.cat([new, floor, 0 * old]) @ change.double().T
    return torch.linalg.lstsq(inputs, wanted).solution.T.float()


def tokens(rows):
    return sum(len(row["input_ids"]) for row in rows)


def gemma():
    """Its layers take different masks and positions."""
    torch.manual_seed(0)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3, "head_dim": 8}
    config = transformers.Gemma3TextConfig(**tiny.SIZES, **tiny.LAYERS, **layers, num_key_value_heads=1)
    return transformers.Gemma3ForCausalLM(config)


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2, tiny.neox, tiny.t5, gemma])
def test_the_filter_gives_each_layers_least_squares_solution(make):
    tuned = moved(base := make())
    new, old = (tiny.rows("pairs" if make is tiny.t5 else "tokens", *size) for size in ((30, 1), (20, 2)))
    result = filtered(base, tuned, 0.5, new, old)
    new_inputs = inputs_of(tuned, new)
    old_inputs = inputs_of(base, old)
    assert result.keys() == dict(tuned.named_parameters()).keys()
    checked = [name for name in new_inputs if f"{name}.weight" in result]
    for name in checked:
        is_turned = isinstance(base.get_submodule(name), Conv1D)
        weights = base.get_submodule(name).weight, tuned.get_submodule(name).weight, result[f"{name}.weight"]
        before, after, got = (weight.detach().T if is_turned else weight.detach() for weight in weights)
        wanted = least_squares(
            after - before, stacked(new_inputs[name]), stacked(old_inputs[name]), 0.5 * tokens(new) / tokens(old)
        )
        torch.testing.assert_close(got - before, wanted, atol=2e-5, rtol=1e-3, msg=name)
        assert (got - after).norm() > 0.02 * (after - before).norm()
    assert len(checked) >= 8
    for name, weight in base.named_parameters():
        if weight.ndim == 1:  # Every bias and norm.
            torch.testing.assert_close(result[name] - weight, (tuned.get_parameter(name) - weight) / 1.5, msg=name)


def test_blocks_that_read_an_earlier_ones_keys_get_them():
    shared = {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2, "head_dim": 8, "global_head_dim": 8}
    sizes = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4, "num_key_value_heads": 1}
    base = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**tiny.SIZES, **tiny.LAYERS, **shared, **sizes))
    tuned = moved(base)
    name = "model.layers.1.self_attn.o_proj"
    new, old = (stacked(inputs_of(*side)[name]) for side in ((tuned, NEW), (base, OLD)))
    before, after = (model.get_submodule(name).weight.detach() for model in (base, tuned))
    wanted = before + least_squares(after - before, new, old, tokens(NEW) / tokens(OLD))
    torch.testing.assert_close(filtered(base, tuned, 1)[f"{name}.weight"], wanted, atol=2e-5, rtol=1e-3)


def test_a_tune_that_has_untied_its_embedding_keeps_its_change_at_a_small_strength():
    base = tiny.llama(tie_word_embeddings=True)
    tuned = moved(tiny.llama())
    result = filtered(base, tuned, 1e-6, NEW, NEW[:9])
    torch.testing.assert_close(result, dict(tuned.state_dict()), atol=1e-3, rtol=0)


def test_without_the_floor_the_filter_equals_the_formula(monkeypatch):
    monkeypatch.setattr(filtering, "FLOOR", 0)
    tuned = moved(base := tiny.llama())
    name = "model.layers.1.mlp.down_proj"
    new, old = (stacked(inputs_of(*side)[name]) for side in ((tuned, NEW), (base, OLD)))
    new, old = new.T @ new / len(new), old.T @ old / len(old)
    before, after = (model.get_submodule(name).weight.detach().double() for model in (base, tuned))
    wanted = before + (after - before) @ new @ (new + 2 * old).inverse()
    torch.testing.assert_close(filtered(base, tuned, 2)[f"{name}.weight"], wanted.float(), atol=1e-5, rtol=0)


def test_each_expert_has_the_moments_of_the_tokens_that_it_is_sent():
    tuned = moved(base := tiny.mixtral())
    result = filtered(base, tuned, 1)
    name = "model.layers.1.mlp.experts"
    sides = [
        inputs_of(model, rows, type(base.get_submodule(name)))[name] for model, rows in ((tuned, NEW), (base, OLD))
    ]
    before, after = (model.get_submodule(name).gate_up_proj.detach() for model in (base, tuned))
    for expert in range(4):
        new, old = (
            torch.cat([states[chosen[:, 0] == expert] for states, chosen, _ in calls]).double() for calls in sides
        )
        wanted = least_squares(after[expert] - before[expert], new, old, tokens(NEW) / tokens(OLD))
        torch.testing.assert_close(
            result[f"{name}.gate_up_proj"][expert] - before[expert], wanted, atol=2e-5, rtol=1e-3
        )
    for other in (f"{name}.down_proj", "model.layers.1.mlp.gate.weight"):
        change = tuned.get_parameter(other) - base.get_parameter(other)
        cosine = torch.cosine_similarity((result[other] - base.get_parameter(other)).flatten(), change.flatten(), 0)
        assert 0.5 < cosine < 0.9999  # Not merely scaled.


@pytest.mark.parametrize("is_tied", [False, True])
def test_tokens_keep_their_change_by_who_uses_them(is_tied):
    tuned = moved(base := tiny.llama(tie_word_embeddings=is_tied))
    new, old = ([{"input_ids": ids, "labels": ids}] for ids in ([8, 9, 9, 9], [9, 10, 10, 10]))
    result = filtered(base, tuned, 1, new, old)
    kept = {
        name: (result[name] - base.get_parameter(name)) / (weight - base.get_parameter(name))
        for name, weight in tuned.named_parameters()
    }
    rows = kept["model.embed_tokens.weight"].detach()
    assert torch.allclose(rows[8], torch.tensor(1.0), atol=1e-3)
    assert ("lm_head.weight" in result) != is_tied
    assert is_tied != torch.allclose(rows[9:12], torch.tensor([[0.75], [0], [1]]), atol=1e-3)
    assert torch.allclose(kept["model.norm.weight"], torch.tensor(0.5), atol=1e-3)


@pytest.mark.parametrize(
    ("make", "layers"), [(tiny.llama, ["q_proj", "down_proj", "embed_tokens"]), (tiny.gpt2, ["c_attn"])]
)
def test_an_adapter_is_filtered_as_its_merged_model_is(make, layers):
    config = peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False, fan_in_fan_out=make is tiny.gpt2)
    adapter = peft.get_peft_model(make(), config).eval()
    whole = filtered(make(), copy.deepcopy(adapter).merge_and_unload(), 1)
    before = tiny.weights(copy.deepcopy(adapter).merge_and_unload())
    adapter.load_state_dict(filtered(make(), adapter, 1), strict=False)
    merged = dict(adapter.merge_and_unload().named_parameters())
    torch.testing.assert_close({name: value.detach() for name, value in merged.items()}, whole, atol=1e-4, rtol=0)
    assert tiny.distance(torch.cat([value.flatten() for value in merged.values()]).detach(), before) > 0.01


def test_streaming_holds_one_block_at_a_time():
    model = tiny.llama(num_hidden_layers=4)
    held = []
    streamed = BlockwiseModel(model, unpadded_batches(OLD, model), CPU)
    layers = streamed._model.model.layers
    for layer in layers:
        layer.mlp.register_forward_hook(
            lambda *_: held.append([block.mlp.up_proj.weight.numel() > 0 for block in layers])
        )
    moments = [{id(moment) for use in uses.values() for moment in use.moments.values()} for _, uses in streamed.parts()]
    assert {sum(is_loaded) for is_loaded in held} == {1}
    assert len(held) == 4 * len(unpadded_batches(OLD, model))
    assert list(map(len, moments)) == [4, 4, 4, 4, 1]  # A block's seven matrices have four inputs.

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from replay_trainer import ReplayConfig, ReplayTrainer, load_rows
from replay_trainer.distributed import Ranks
from replay_trainer.methods.ewc.importance import Importance
from tests import tiny
from tests.tiny import arguments, data, trained
from tests.trainers.test_drop_in import causal, sft


def saved(trainer, path="importance"):
    trainer.save_importance(path)
    return load_file(path)


def penalized(model=None, args=None, **config):
    return causal(model=model, args=args, replay_config=ReplayConfig(**{"ewc_lambda": 1, **config}))


def labelled_logits(model, row):
    ids = torch.tensor([row["input_ids"]])
    if "label" in row:
        return model(input_ids=ids).logits, torch.tensor([row["label"]])
    labels = torch.tensor(row["labels"])
    if model.config.is_encoder_decoder:
        return model(input_ids=ids, labels=labels[None]).logits[0], labels
    keep = labels[1:] != -100
    return model(input_ids=ids).logits[0, :-1][keep], labels[1:][keep]


def naive(model, rows, kind="fisher", likelihood=None):
    sums = {name: torch.zeros_like(weight) for name, weight in model.named_parameters() if weight.requires_grad}
    for row in rows:
        model.zero_grad()
        logits, labels = labelled_logits(model, row)
        if kind == "mas":
            logits.square().sum().backward()
        elif likelihood:
            likelihood(logits, labels).sum().backward()
        else:
            torch.distributions.Categorical(logits=logits).log_prob(labels).sum().backward()
        for name, total in sums.items():
            gradient = model.get_parameter(name).grad
            total += (gradient.abs() if kind == "mas" else gradient.square()) / len(logits) / len(rows)
    return sums


def assert_same(actual, expected, rtol=1e-3):
    assert actual.keys() == expected.keys()
    largest = max(float(values.max()) for values in expected.values())
    assert largest > 0
    for name, values in expected.items():
        torch.testing.assert_close(actual[name], values, rtol=rtol, atol=1e-6 * largest, msg=name)


def capped():
    torch.manual_seed(0)
    settings = {**tiny.SIZES, **tiny.LAYERS, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}
    return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**settings, final_logit_softcapping=2.0))


@pytest.mark.parametrize("kind", ["fisher", "mas"])
@pytest.mark.parametrize(
    ("make", "form"), [(tiny.gpt2, "tokens"), (capped, "tokens"), (tiny.t5, "pairs"), (tiny.bert, "classes")]
)
def test_importance_matches_autograd_row_by_row(kind, make, form):
    rows = tiny.rows(form, 5, 2)
    labels = {"ewc_labels": "data"} if kind == "fisher" else {}
    config = ReplayConfig(ewc_lambda=1, ewc_importance=kind, ewc_dataset=rows, **labels)
    collator = None if form == "classes" else tiny.collator()
    trainer = ReplayTrainer(
        make(), arguments(), collator, data(form, 8, 1), None, tiny.tokenizer(), replay_config=config
    )
    assert_same(saved(trainer), naive(make(), rows, kind))


def test_under_autocast_the_first_row_counts_for_every_weight():
    rows = tiny.rows("tokens", 1, 2)
    importance = saved(penalized(args=arguments(bf16=True), ewc_labels="data", ewc_dataset=rows))
    for name, expected in naive(tiny.llama(), rows).items():
        assert 0 < (importance[name] - expected).norm() < 0.3 * expected.norm()


def test_trl_prepares_the_rows_and_gives_the_same():
    config = ReplayConfig(ewc_lambda=1, ewc_labels="data", ewc_dataset=tiny.rows("tokens", 5, 2))
    trainer = sft(settings=tiny.PADDING_FREE, replay_config=config)
    assert_same(saved(trainer), naive(tiny.llama(), tiny.rows("tokens", 5, 2)))


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_other_heads_use_their_own_likelihood(problem):
    def make():
        model = tiny.bert()
        model.config.problem_type = problem
        return model

    def likelihood(logits, labels):
        if problem == "regression":
            return torch.distributions.Normal(logits, 1).log_prob(labels)
        return torch.distributions.Bernoulli(logits=logits).log_prob(labels)

    rows = [{**row, "label": [1.0, 0.0, index % 2 * 1.0]} for index, row in enumerate(tiny.rows("classes", 4, 2))]
    config = ReplayConfig(ewc_lambda=1, ewc_labels="data", ewc_dataset=rows)
    trainer = ReplayTrainer(make(), arguments(), None, rows, None, tiny.tokenizer(), replay_config=config)
    assert_same(saved(trainer), naive(make(), rows, likelihood=likelihood))


def test_sampled_labels_tend_to_the_expectation_and_need_no_labels():
    """For a classifier's bias, the true Fisher is p(1 - p)."""
    ids = tiny.rows("classes", 1, 2)[0]["input_ids"]
    chances = tiny.bert()(input_ids=torch.tensor([ids])).logits.softmax(1)[0].detach()
    config = ReplayConfig(ewc_lambda=1, ewc_dataset=[{"input_ids": ids}] * 400, ewc_rows=400)
    model = tiny.bert()
    model.bert.requires_grad_(False)
    trainer = ReplayTrainer(
        model, arguments(), None, data("classes", 8, 1), None, tiny.tokenizer(), replay_config=config
    )
    importance = saved(trainer)
    assert importance.keys() == {"classifier.weight", "classifier.bias"}
    torch.testing.assert_close(importance["classifier.bias"], chances * (1 - chances), atol=0.03, rtol=0)


def test_every_way_to_give_the_rows_gives_the_same():
    rows = tiny.rows("text", 6, 2)
    Path("old.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = saved(penalized(ewc_dataset=rows))
    for trainer in (
        penalized(ewc_dataset="old.jsonl"),
        penalized(ewc_dataset=data("text", 6, 2).to_iterable_dataset()),
        causal(replay_dataset=rows, replay_config=ReplayConfig(ewc_lambda=1)),
        causal(replay_dataset=rows, replay_config=ReplayConfig(ewc_lambda=1, replay_ratio=0)),
        causal(replay_dataset=tiny.rows("text", 6, 9), replay_config=ReplayConfig(ewc_lambda=1, ewc_dataset=rows)),
    ):
        assert_same(saved(trainer), expected, rtol=0)
    from_self_replay = saved(penalized(ewc_dataset="self", ewc_rows=4, self_replay_length=4))
    assert_same(from_self_replay, saved(penalized(ewc_dataset=load_rows("out/_replay/self_replay.jsonl"))), rtol=0)


def test_a_file_trains_as_the_estimate_does_and_fits_the_model_in_another_dtype():
    first = penalized(ewc_dataset=tiny.rows("text", 6, 2))
    before = saved(first)
    expected = trained(first)
    assert_same(saved(first, "after"), before, rtol=0)
    assert torch.equal(trained(penalized(ewc_importance_file="after")), expected)
    assert_same(saved(penalized(tiny.llama().bfloat16(), ewc_importance_file="after")), before, rtol=0)


def test_a_file_for_something_else_is_refused():
    saved(penalized(ewc_dataset=tiny.rows("text", 3, 2)))
    Path("cut").write_bytes(Path("importance").read_bytes()[:-9])
    broken = Importance.load("importance", Ranks())
    broken.values["lm_head.weight"][0, 0] = torch.nan
    broken.save("nan")
    for model, config, message in [
        (tiny.llama(seed=1), {}, "another model: the weights of"),
        (tiny.llama(intermediate_size=8), {}, r"another model.*shape \[8, 16\]"),
        (None, {"lora_rank": 2}, "another adapter"),
        (None, {"ewc_importance": "mas"}, "Set ewc_importance='fisher'"),
        (None, {"ewc_importance_file": "nan"}, "not finite for lm_head.weight"),
        (None, {"ewc_importance_file": "cut"}, "damaged"),
        (None, {"ewc_importance_file": "absent"}, "there is no file absent"),
    ]:
        with pytest.raises(ValueError, match=message):
            penalized(model, **{"ewc_importance_file": "importance", **config})


def test_an_estimate_that_is_not_finite_stops_before_training():
    model = tiny.llama()
    model.model.norm.weight.data[0] = torch.inf
    trainer = penalized(model, ewc_dataset=tiny.rows("text", 3, 2))
    with pytest.raises(ValueError, match="estimated importance is negative or not finite"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_online_ewc_adds_each_task_at_the_weights_that_it_left():
    first = causal(train_dataset=data("tokens", 6, 1), replay_config=ReplayConfig(ewc_gamma=0.5, ewc_labels="data"))
    with pytest.raises(ValueError, match="recorded by train"):
        first.save_importance("early")
    first.train()
    earlier = naive(first.model, tiny.rows("tokens", 6, 1))
    assert_same(saved(first, "first"), earlier)
    config = ReplayConfig(ewc_lambda=1, ewc_gamma=0.5, ewc_labels="data", ewc_importance_file="first")
    second = causal(model=first.model, train_dataset=data("tokens", 5, 7), replay_config=config)
    second.train()
    second_task = naive(second.model, tiny.rows("tokens", 5, 7))
    assert_same(
        load_file("out/_replay/importance.safetensors"), {n: second_task[n] + 0.5 * earlier[n] for n in second_task}
    )


def test_a_fresh_adapters_b_has_its_true_fisher_and_its_a_has_some():
    rows = tiny.rows("tokens", 5, 2)
    trainer = penalized(lora_rank=2, ewc_labels="data", ewc_dataset=rows)
    before = tiny.weights(trainer.model)
    importance = saved(trainer)
    assert torch.equal(tiny.weights(trainer.model), before)
    expected = naive(trainer.model, rows)
    assert_same(*({n: v for n, v in values.items() if "lora_B" in n} for values in (importance, expected)))
    for name in (name for name in importance if "lora_A" in name):
        assert not expected[name].any()
        assert 0.01 < importance[name].mean() / importance[name.replace("lora_A", "lora_B")].mean() < 100


def test_a_run_does_not_record_over_the_file_that_it_starts_from():
    first = penalized(ewc_lambda=0, ewc_gamma=1)
    first.train()
    with pytest.raises(ValueError, match="Use another output_dir"):
        penalized(first.model, ewc_gamma=1, ewc_importance_file="./out/_replay/importance.safetensors")


def short_of_memory(fails):
    """Return a model that runs out of memory on its third row in `fails` attempts, and counts of its calls."""
    model = tiny.llama()
    calls = {"layer": 0, "rows": 0, "fails": fails}

    def run_out(gradient):
        calls["rows"] += 1
        if calls["rows"] == 3 and calls["fails"]:
            calls.update(rows=0, layer=0, fails=calls["fails"] - 1)
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.model.embed_tokens.weight.register_hook(run_out)
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.update(layer=calls["layer"] + 1))
    return model, calls


@pytest.mark.parametrize(("fails", "is_checkpointed"), [(0, False), (0, True), (1, False), (2, False)])
def test_an_estimate_recomputes_activations_if_asked_or_short_of_memory(fails, is_checkpointed):
    (model, calls), rows = short_of_memory(fails), tiny.rows("tokens", 5, 2)
    trainer = penalized(model, arguments(**{tiny.CHECKPOINTING: is_checkpointed}), ewc_dataset=rows, ewc_labels="data")
    assert_same(saved(trainer), naive(tiny.llama(), rows))
    assert calls["layer"] == 1 + len(rows) * (2 if fails or is_checkpointed else 1)


def test_an_estimate_that_cannot_fit_names_the_remedies():
    with pytest.raises(torch.OutOfMemoryError, match="Lower replay_max_length"):
        penalized(short_of_memory(3)[0], ewc_dataset=tiny.rows("tokens", 5, 2)).train()

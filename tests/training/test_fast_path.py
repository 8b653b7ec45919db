"""The loss in tiles, and rows grouped by length, against whole logits and the general path."""

import functools

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from trl import SFTConfig

from replay_trainer import Method, ReplayConfig, ReplaySFTTrainer, ReplayTrainer
from replay_trainer.data.batching import ForwardPass
from replay_trainer.data.length_grouping import regroup_by_length
from replay_trainer.data.mixing import Draw
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.tiled_loss import Distill, tiled_loss
from tests import tiny

DISTILLED = {"replay_ratio": 0.25, "replay_kl_weight": 3, "replay_weight": 0.5}


@pytest.mark.parametrize(("scale", "cap", "has_head"), [(1, None, True), (0.5, 3, True), (1, None, False)])
def test_the_loss_its_figures_and_its_gradient_are_those_of_whole_logits(scale, cap, has_head):
    torch.manual_seed(0)
    student_params, teacher_params = (
        [torch.randn(shape, requires_grad=True) for shape in ((600, 4), (2100, 4), (2100,))] for _ in "ab"
    )

    def whole(hidden, weight, bias):
        logits = scale * (hidden @ weight.T + bias)
        return logits if cap is None else cap * (logits / cap).tanh()

    logs, teacher_logs = whole(*student_params).log_softmax(1), whole(*teacher_params).log_softmax(1).detach()
    ids, factors = torch.cat([logs[:9].argmax(1), torch.randint(2100, (591,))]), torch.rand(600)
    divergences = (teacher_logs.exp() * (teacher_logs - logs)).sum(1)
    expected = -0.3 * logs[range(600), ids].sum() + factors @ divergences
    student, teacher = (
        Logits(*side, scale, cap) if has_head else Logits(whole(*side)) for side in (student_params, teacher_params)
    )
    losses = tiled_loss(student, ids, 0.3, Distill(teacher, factors), with_entropy=True)
    sides = ((loss, *torch.autograd.grad(2 * loss, student_params)) for loss in (losses.total, expected))
    torch.testing.assert_close(*sides, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(losses.kl, divergences, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(losses.entropy, -(logs.exp() * logs).sum(1), atol=1e-5, rtol=1e-4)
    assert losses.is_top.equal(logs.argmax(1) == ids)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(0, 1), st.lists(st.integers(2, 40), min_size=1, max_size=5)), min_size=1, max_size=4
    ),
    st.sampled_from([None, 0, 20]),
)
def test_grouping_keeps_every_row_whole_and_adds_no_padding_to_the_longest(passes, pass_tokens):
    step, rows, collate = [], {}, tiny.collator()
    for source, lengths in passes:
        draws = [Draw(source, len(rows) + index) for index in range(len(lengths))]
        rows |= {draw: [draw.row + 1] * length for draw, length in zip(draws, lengths, strict=True)}
        inputs = collate([{"input_ids": rows[draw], "labels": rows[draw]} for draw in draws])
        tokens = [length - 1 for length in lengths]
        step.append([ForwardPass(inputs=inputs, is_replay=[bool(source)] * len(draws), draws=draws, tokens=tokens)])
    regrouped, seen = regroup_by_length(step, [0, 1], pass_tokens, 1), []
    for (before,), after in zip(step, regrouped, strict=True):
        assert sum(len(batch.draws) for batch in after) == len(before.draws)
        assert len(after) == 1 or pass_tokens is not None
        for batch in after:
            assert batch.inputs["attention_mask"][:, -1].any()
            for place, draw in enumerate(batch.draws):
                ids, mask, labels = (batch.inputs[name][place] for name in ("input_ids", "attention_mask", "labels"))
                assert ids[mask == 1].tolist() == labels[labels >= 0].tolist() == rows[draw]
                assert (batch.tokens[place], batch.is_replay[place]) == (len(rows[draw]) - 1, draw.source == 1)
                assert draw.source == before.draws[0].source
                seen.append(draw)
    assert sorted(seen) == sorted(rows)


def make(cls, model, options=DISTILLED, settings=None, **given):
    long = [{"input_ids": [9] * 31, "labels": [9] * 31}] * 3
    new = tiny.datasets.Dataset.from_list(tiny.rows("tokens", 21, 1) + long)
    is_sft, settings = issubclass(cls, ReplaySFTTrainer), {"num_train_epochs": 1} | (settings or {})
    args = tiny.arguments(SFTConfig if is_sft else transformers.TrainingArguments, **settings)
    given |= {"processing_class": tiny.tokenizer(), "train_dataset": new}
    given |= {"replay_dataset": tiny.rows("tokens", 9, 2)} if "replay_ratio" in options else {}
    return cls(
        model, args, None if is_sft else tiny.collator(), replay_config=ReplayConfig(auto=False, **options), **given
    )


def general(cls):
    """Return a subclass that overrides `compute_loss`, which forces the general path."""

    class General(cls):
        @functools.wraps(cls.compute_loss)
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    return General


def gemma():
    torch.manual_seed(0)
    shape = {"head_dim": 8, "num_key_value_heads": 2, "final_logit_softcapping": 2.0, "initializer_range": 0.3}
    return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**tiny.SIZES, **tiny.LAYERS, **shape))


def long_rope():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    return tiny.llama(rope_parameters=rope, max_position_embeddings=24, initializer_range=0.3)


def with_a_token_ruled_out():
    torch.manual_seed(0)
    model = transformers.PhiForCausalLM(transformers.PhiConfig(**tiny.SIZES, **tiny.LAYERS))
    model.lm_head.bias.data[2] = -torch.inf
    return model


@pytest.mark.parametrize(
    ("cls", "model", "options", "accumulation"),
    [
        (ReplayTrainer, tiny.llama, DISTILLED, 1),
        (ReplayTrainer, tiny.gpt2, DISTILLED | {"teacher_top_k": 8}, 2),
        (ReplayTrainer, with_a_token_ruled_out, DISTILLED, 1),
        (ReplayTrainer, gemma, {"lwf_weight": 2}, 2),
        (ReplaySFTTrainer, tiny.neox, DISTILLED | {"lora_rank": 2, "replay_weight": 0}, 2),
    ],
)
def test_the_fast_and_general_paths_give_the_same_weights(cls, model, options, accumulation):
    fast, slow = (
        make(trainer_class, model(), options, {"gradient_accumulation_steps": accumulation})
        for trainer_class in (cls, general(cls))
    )
    torch.testing.assert_close(tiny.trained(fast), tiny.trained(slow), atol=1e-5, rtol=0)
    is_chunked = getattr(fast.args, "loss_type", None) == "chunked_nll"  # Older versions of TRL keep their own loss.
    assert (fast._replay.backend.fused_loss or is_chunked) and not slow._replay.backend.fused_loss
    assert fast.state.log_history[-1]["train_loss"] == pytest.approx(slow.state.log_history[-1]["train_loss"], 1e-5)


@pytest.mark.parametrize(("model", "settings"), [(long_rope, {}), (tiny.llama, {"neftune_noise_alpha": 50})])
def test_rows_stay_in_place_where_a_passs_width_matters(model, settings):
    settings, weights = settings | {"gradient_accumulation_steps": 2}, []
    for cls in (ReplayTrainer, general(ReplayTrainer)):
        weights.append(tiny.trained(make(cls, model(), {"replay_ratio": 0.25}, settings)))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_labels_that_are_first_changed_in_a_later_step_stop_the_run():
    trainer = make(ReplayTrainer, model := tiny.llama(), {"replay_ratio": 0.25})
    forward = model.forward

    @functools.wraps(forward)
    def late(*args, labels=None, **kwargs):
        return forward(*args, labels=labels.clamp(max=9) if trainer.state.global_step else labels, **kwargs)

    model.forward = late
    with pytest.raises(RuntimeError, match="changed a batch's labels"):
        trainer.train()


def test_a_label_outside_the_vocabulary_is_an_error():
    student, ids = Logits(torch.randn(2, 4), torch.randn(64, 4)), torch.tensor([3, 64])
    with pytest.raises(RuntimeError, match="out of bounds"):
        tiled_loss(student, ids)


def test_trls_logs_are_the_same_on_both_paths():
    settings = {"per_device_train_batch_size": 1, "max_steps": 4, "logging_steps": 2}
    logs = []
    for cls in (ReplaySFTTrainer, general(ReplaySFTTrainer)):
        trainer = make(cls, tiny.llama(), settings=settings)
        trainer.train()
        logs.append(trainer.state.log_history[0])
    assert logs[0] == pytest.approx(logs[1], 1e-4)
    assert {"entropy", "mean_token_accuracy", "num_tokens", "replay/kl_replay"} <= logs[0].keys()


class Around(Method):
    def around_loss(self, compute, batch):
        return compute()


def watched():
    model = tiny.llama()
    model.lm_head.register_forward_hook(lambda *_: None)
    return model


def masking():
    forward = (model := tiny.llama()).forward

    @functools.wraps(forward)
    def masked(*args, labels=None, **kwargs):
        return forward(*args, labels=None if labels is None else labels.masked_fill(labels > 36, -100), **kwargs)

    model.forward = masked
    return model


def hooked_before():
    model = tiny.llama()
    model.register_forward_pre_hook(lambda *_: None)
    return model


def compiled():
    model = tiny.llama()
    model.model.norm.compile(backend="eager")
    return model


def prompted():
    return peft.get_peft_model(tiny.llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def own_loss():
    model, stock = tiny.llama(), tiny.llama().loss_function
    model.loss_function = lambda *args, **kwargs: 2 * stock(*args, **kwargs)
    return model


@pytest.mark.parametrize(
    ("model", "given"),
    [
        *((model, {}) for model in (tiny.mixtral, watched, masking, hooked_before, compiled, prompted, own_loss)),
        (tiny.llama, {"settings": {"label_smoothing_factor": 0.1}}),
        (tiny.llama, {"methods": [Around()]}),
    ],
)
def test_any_other_loss_keeps_the_general_path(model, given):
    trainer = make(ReplayTrainer, model(), {"replay_ratio": 0.25}, **given)
    assert tiny.trained(trainer).isfinite().all()
    assert trainer._replay.backend.fused_loss is None

"""Distillation through the trainers, against one step worked out from full logits."""

import copy
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from replay_trainer import ReplayConfig, ReplayTrainer, RoDConfig, RoDSFTTrainer, RoDTrainer
from replay_trainer.models.lora import AdapterSwitch
from tests import tiny
from tests.tiny import arguments, data, distance, trained
from tests.trainers.test_drop_in import Seq2Seq, causal, sft, shaped

WEIGHTS = {"replay_weight": 0.5, "replay_kl_weight": 2.0, "lwf_weight": 0.3}
STEPS = 3  # The KL has no gradient at the first.


def labelled_logits(model, row):
    ids = torch.tensor([row["input_ids"]])
    labels = torch.tensor(row.get("labels", row.get("label")))
    if not model.can_generate():
        return model(input_ids=ids).logits, labels[None]
    if model.config.is_encoder_decoder:
        return model(input_ids=ids, labels=labels[None]).logits[0], labels
    return model(input_ids=ids).logits[0, :-1][labels[1:] != -100], labels[1:][labels[1:] != -100]


def naive_terms(model, teacher, row, top_k):
    (logits, labels), teacher_logits = labelled_logits(model, row), labelled_logits(teacher, row)[0].detach()
    if labels.is_floating_point():
        label_loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)[None]
        pair = (torch.distributions.Bernoulli(logits=side) for side in (teacher_logits, logits))
        return label_loss, torch.distributions.kl_divergence(*pair).mean(1)
    p = teacher_logits.softmax(1)
    q = logits.softmax(1)
    if top_k:
        ids = p.topk(top_k).indices
        p, q = (torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in (p.gather(1, ids), q.gather(1, ids)))
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none"), (p * (p / q).log()).sum(1)


def by_definition(model, new, old, separate=False, top_k=None, first=1):
    teacher = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(STEPS):
        sides = []
        for rows, weight, kl_weight in ((new, 1, WEIGHTS["lwf_weight"]), (old, 0.5, WEIGHTS["replay_kl_weight"])):
            terms = [naive_terms(model, teacher, row, top_k) for row in rows]
            terms = [
                (label_loss, torch.cat([kl[:1] * (first if rows is old else 1), kl[1:]])) for label_loss, kl in terms
            ]
            sides.append(torch.cat([weight * label_loss + kl_weight * kl for label_loss, kl in terms]))
        optimizer.zero_grad()
        (sides[0].mean() + sides[1].mean() if separate else torch.cat(sides).mean()).backward()
        optimizer.step()
    return tiny.weights(model)


def family(name, **changes):
    torch.manual_seed(0)
    sizes = {**tiny.SIZES, **tiny.LAYERS, "num_key_value_heads": 2, "initializer_range": 0.3, **changes}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **sizes))


def with_wrapped_head():
    model = tiny.llama()
    model.lm_head.__class__ = type("Head", (torch.nn.Linear,), {})
    return model


def multi_label():
    model = tiny.bert()
    model.config.problem_type = "multi_label_classification"
    return model


MODELS = {
    "llama": tiny.llama,
    "tied": tiny.gpt2,
    "capped": lambda: family("gemma2", head_dim=8, final_logit_softcapping=5.0),
    "scaled": lambda: family("granite", logits_scaling=4.0),
    "other head": with_wrapped_head,
    "t5": tiny.t5,
    "bert": tiny.bert,
    "multi-label": multi_label,
}


def rows_for(name):
    rows = tiny.rows({"t5": "pairs", "bert": "classes", "multi-label": "classes"}.get(name, "tokens"), 8, 1)
    if name == "multi-label":
        rows = [{"input_ids": row["input_ids"], "labels": [float(row["label"] != n) for n in range(3)]} for row in rows]
    return rows[:6], rows[6:]


@pytest.mark.parametrize("options", [{}, {"separate": True}, {"top_k": 2}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_steps_equal_the_definition(name, options):
    new, old = rows_for(name)
    mean = "separate" if options.get("separate") else "pooled"
    config = ReplayConfig(replay_ratio=0.25, replay_loss_mean=mean, teacher_top_k=options.get("top_k"), **WEIGHTS)
    if options.get("separate") and name not in ("bert", "multi-label"):
        config.first_token_weight, options = 3, options | {"first": 3}
    model = MODELS[name]()
    cls = Seq2Seq if name == "t5" else ReplayTrainer
    args = arguments(transformers.Seq2SeqTrainingArguments, num_train_epochs=STEPS)
    shared = {"processing_class": tiny.tokenizer(), "replay_dataset": old, "replay_config": config}
    trainer = cls(model, args, tiny.collator() if model.can_generate() else None, new, **shared)
    assert distance(trained(trainer), by_definition(MODELS[name](), new, old, **options)) < 2e-6
    assert (trainer._replay.methods["distillation"]._student.head is None) == (
        name in ("other head", "bert", "multi-label")
    )


@pytest.mark.parametrize("settings", [{}, tiny.PADDING_FREE, {tiny.CHECKPOINTING: True}], ids=str)
@pytest.mark.parametrize("name", ["llama", "capped", "other head"])
def test_steps_under_trl_equal_the_definition(name, settings):
    (new, old), config = rows_for(name), ReplayConfig(replay_ratio=0.25, **WEIGHTS)
    options = {"train_dataset": data("tokens", 8, 1).select(range(6)), "replay_dataset": old, "replay_config": config}
    trainer = sft(model=MODELS[name](), settings=settings | {"num_train_epochs": STEPS}, **options)
    assert distance(trained(trainer), by_definition(MODELS[name](), new, old)) < 2e-6


@pytest.mark.parametrize("config", [WEIGHTS, {"replay_kl_weight": 1, "lwf_weight": 1, "teacher_top_k": 4}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "t5", "bert", "loss function", "sft packing"])
def test_batch_shape_does_not_change_the_weights(kind, config):
    whole = trained(shaped(kind, 8, 1, **config))
    assert distance(trained(shaped(kind, 2, 4, **config)), whole) < 1e-5
    assert distance(trained(shaped(kind, 8, 1, replay_weight=config.get("replay_weight"))), whole) > 1e-4


def distilled(model=None, args=None, **config):
    config = ReplayConfig(replay_ratio=0.3, **{"replay_kl_weight": 2} | config)
    return causal(model=model, args=args, replay_dataset=data("tokens", 9, 2), replay_config=config)


def adapted(**settings):
    return peft.get_peft_model(tiny.llama(), peft.LoraConfig(r=2, target_modules="all-linear", **settings))


def test_a_fresh_adapter_is_switched_off_and_teaches_as_a_copy_would(monkeypatch):
    trainer = distilled(adapted())
    weights = trained(trainer)
    assert trainer._replay.reporter.report().training["settings"]["teacher"] == "the model with its adapter off"
    monkeypatch.setattr("replay_trainer.training.teacher.has_fresh_adapter", lambda model: False)
    assert distance(trained(distilled(adapted())), weights) < 1e-6


@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"init_lora_weights": False}, {"bias": "all"}])
def test_an_adapter_that_hides_the_starting_model_gets_a_copy(settings):
    trainer = distilled(peft.get_peft_model(tiny.gpt2(), peft.LoraConfig(r=2, **settings)))
    trainer.train()
    assert trainer._replay.reporter.report().training["settings"]["teacher"] == "a frozen copy"


def test_a_frozen_part_of_the_adapter_stays_frozen():
    model = adapted()
    frozen = [value.requires_grad_(False) for name, value in model.named_parameters() if "lora_A" in name]
    distilled(model).train()
    assert not any(value.requires_grad for value in frozen)


def test_the_teacher_runs_only_on_replay_rows():
    trainer = distilled()
    rows = []

    def count(module, inputs):
        rows.append(0 if module.training else len(inputs[0]))

    trainer.model.model.embed_tokens.register_forward_pre_hook(count)
    trainer.train()
    assert 18 <= sum(rows) <= 18 + 6  # Two epochs of 9, and the checks at the start.
    assert trainer.state.log_history[-1]["replay/kl_replay"] > 0


def test_lwf_needs_no_replay_data():
    start = tiny.llama()
    row = tiny.rows("tokens", 21, 1)[0]
    gaps = []
    for weight in (0, 3):
        trainer = causal(replay_config=ReplayConfig(lwf_weight=weight))
        trainer.train()
        gaps.append(naive_terms(trainer.model, start, row, None)[1].mean())
    assert gaps[1] < 0.7 * gaps[0]


@pytest.mark.parametrize("cls", [RoDTrainer, RoDSFTTrainer])
def test_rod_distils_too(cls):
    def run(**config):
        options = {"replay_dataset": data("tokens", 9, 2), "reference_model": tiny.llama(1)}
        build = causal if cls is RoDTrainer else sft
        return trained(build(cls, replay_config=RoDConfig(**config), **options))

    weights = run(replay_kl_weight=2)
    assert distance(weights, run()) > 1e-4
    assert distance(weights, run(replay_kl_weight=2, teacher_top_k=len(tiny.VOCABULARY))) < 1e-5


SAVING = {"save_strategy": "steps", "save_steps": 3}


@pytest.mark.parametrize("config", [{}, {"lora_rank": 2}, {"teacher_top_k": 4, "lwf_weight": 1}], ids=str)
def test_after_a_resume_the_teacher_is_still_the_original(config):
    first = distilled(tiny.gpt2(dropout=0.1), arguments(**SAVING), **config)
    whole = trained(first)
    for path in list(Path("out/_replay/teacher").glob("*"))[:1]:
        path.write_bytes(path.read_bytes()[:-9])
    for trainer in (distilled(tiny.gpt2(dropout=0.1), arguments(**SAVING), **config), first):
        assert distance(trained(trainer, resume_from_checkpoint="out/checkpoint-3"), whole) < 1e-6


def test_resuming_with_another_starting_model_is_refused():
    distilled(args=arguments(**SAVING)).train()
    shutil.copytree("out/checkpoint-3", "moved")
    with pytest.raises(ValueError, match="Pass the starting model"):
        distilled(type(tiny.llama()).from_pretrained("moved"), arguments(ignore_data_skip=True)).train("moved")
    for path in Path("out/checkpoint-3").glob("replay_*.json"):  # Which leaves a stock checkpoint.
        path.unlink()
    with pytest.raises(ValueError, match="itself a checkpoint"):
        distilled(type(tiny.llama()).from_pretrained("out/checkpoint-3")).train("out/checkpoint-3")


def test_a_model_init_gives_the_teacher():
    seeds = iter([5, 0])
    options = {"replay_dataset": data("tokens", 9, 2), "replay_config": distilled().replay_config}
    trainer = ReplayTrainer(
        None, arguments(), tiny.collator(), data("tokens", 21, 1), model_init=lambda: tiny.llama(next(seeds)), **options
    )
    assert distance(trained(trainer), trained(distilled())) < 1e-6


def test_a_teacher_that_differs_at_step_0_is_an_error():
    class Meddler(transformers.TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            model.lm_head.weight.data *= 2

    trainer = distilled()
    trainer.callback_handler.callbacks.insert(0, Meddler())
    with pytest.raises(RuntimeError, match="does not reproduce the model at step 0"):
        trainer.train()


def test_bfloat16_stays_near_float32():
    def run(**settings):
        config = ReplayConfig(replay_ratio=0.3, **WEIGHTS)
        return trained(sft(settings=settings, replay_dataset=data("text", 9, 2), replay_config=config))

    assert 0 < distance(run(bf16=True), run()) < 0.2 * distance(run(), tiny.weights(tiny.llama()))


def test_masked_language_models_distil_but_cannot_store_outputs():
    def build(**config):
        masking = tiny.tokenizer(mask_token="<unk>")
        rows = [{"input_ids": row["input_ids"]} for row in tiny.rows("tokens", 16, 1)]
        collator = transformers.DataCollatorForLanguageModeling(masking, mlm_probability=0.4)
        model = tiny.bert(head=transformers.BertForMaskedLM)
        return ReplayTrainer(model, arguments(), collator, rows, replay_config=ReplayConfig(lwf_weight=1, **config))

    trainer = build()
    trainer.train()
    assert trainer.state.log_history[-1]["replay/kl_new"] > 0
    assert trainer._replay.methods["distillation"]._student.head is not None
    with pytest.raises(ValueError, match="at random"):
        build(teacher_top_k=4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"replay_kl_weight": -1}, "replay_kl_weight must be a number of at least 0"),
        ({"lwf_weight": -0.1}, "lwf_weight must be a number of at least 0"),
        ({"teacher_top_k": 0}, "teacher_top_k must be a whole number"),
        ({"teacher_top_k": 8}, "teacher_top_k has no effect"),
        ({"first_token_weight": 2}, "first_token_weight.* has no effect"),
        ({"replay_kl_weight": 1}, "no effect without replay_dataset"),
    ],
)
def test_bad_settings(config, message):
    with pytest.raises(ValueError, match=message):
        causal(replay_config=ReplayConfig(**config))


def test_a_classifier_has_no_first_token():
    (new, old), config = rows_for("bert"), ReplayConfig(replay_kl_weight=1, first_token_weight=2)
    with pytest.raises(ValueError, match="a model that generates text"):
        ReplayTrainer(
            tiny.bert(), arguments(), None, new, None, tiny.tokenizer(), replay_dataset=old, replay_config=config
        )


def test_regression_is_refused():
    rows = [{"input_ids": [9, 10], "labels": 0.3}] * 4
    with pytest.raises(ValueError, match="regression"):
        ReplayTrainer(tiny.bert(), arguments(), None, rows, replay_config=ReplayConfig(lwf_weight=1))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"target_modules": ["embed_tokens", "lm_head"]}], ids=str)
def test_switching_an_adapter_off_equals_pefts_own_and_walks_no_modules(options, monkeypatch):
    model = peft.get_peft_model(tiny.llama(), peft.LoraConfig(init_lora_weights=False, **options))
    ids = torch.tensor([[8, 9, 10]])
    switch = AdapterSwitch(model)
    adapted = model(ids).logits
    with model.disable_adapter():
        expected = model(ids).logits
    monkeypatch.setattr(torch.nn.Module, "named_modules", None)
    with switch.off():
        assert torch.equal(model(ids).logits, expected)
        assert not torch.equal(adapted, expected)
    assert torch.equal(model(ids).logits, adapted)

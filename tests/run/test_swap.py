"""Swapping the class, with no settings: what is protected, what stays as the user had it, and what is said."""

import functools
import logging
import random
import re

import datasets
import pytest
import torch
import transformers
from trl import SFTConfig, SFTTrainer

from replay_trainer import ReplayConfig, ReplaySFTTrainer, ReplayTrainer
from replay_trainer.run import scope
from tests import bytewise, tiny
from tests.bytewise import ANSWER, END, turn
from tests.run.test_auto import BRIEF, KEPT, OLD, chosen, make

ADAM = {"optim": "adamw_torch", "max_grad_norm": 1.0, "learning_rate": 0.01}


class Steps(transformers.TrainerCallback):
    """Records each step's learning rate, and the rows with labels that the model is called on."""

    def __init__(self):
        self.rates = []
        self.rows = []

    def on_train_begin(self, *_, model, **__):
        def record(_, inputs):
            if torch.is_grad_enabled():
                self.rows[-1] |= {tuple(row[row != 0].tolist()) for row in inputs[0]}

        model.get_input_embeddings().register_forward_pre_hook(record)

    def on_step_begin(self, *_, lr_scheduler, **__):
        self.rates += lr_scheduler.get_last_lr()[:1]
        self.rows.append(set())


@pytest.mark.parametrize("length", [{"max_steps": 7}, {"max_steps": -1, "gradient_accumulation_steps": 2}], ids=str)
def test_the_new_rows_steps_and_schedule_are_the_stock_trainers(length):
    settings = ADAM | length | {"lr_scheduler_type": "cosine", "warmup_steps": 2}
    given = {"train_dataset": tiny.data("messages", 36, 1), "processing_class": tiny.tokenizer()}
    SFTTrainer(tiny.llama(), tiny.arguments(SFTConfig, **settings), callbacks=[stock := Steps()], **given).train()
    make(ReplayConfig(**BRIEF), given["train_dataset"], arguments=settings, callbacks=[ours := Steps()]).train()
    new_rows = set().union(*stock.rows)
    assert ours.rates == stock.rates and [rows & new_rows for rows in ours.rows] == stock.rows
    assert all(rows - new_rows for rows in ours.rows)


def test_long_replay_rows_do_not_fill_a_batch_that_was_sized_for_short_ones():
    model, sizes = tiny.llama(max_position_embeddings=512, eos_token_id=63), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: sizes.append(inputs[0].shape) if torch.is_grad_enabled() else None
    )
    config = ReplayConfig(self_replay_prompts=tiny.sentences(16, 3, 200, 201), self_replay_length=4)
    make(config, model=model, arguments={"max_steps": 2}).train()
    assert max(width for _, width in sizes) > 200 and max(size.numel() for size in sizes) <= 512


@pytest.mark.parametrize("old", [None, OLD])
def test_a_ratio_of_0_gives_the_stock_trainers_weights(old):
    args = tiny.arguments(SFTConfig, max_steps=10, **ADAM)
    stock = SFTTrainer(
        tiny.llama(), args, train_dataset=tiny.data("messages", 40, 1), processing_class=tiny.tokenizer()
    )
    assert tiny.trained(make(ReplayConfig(replay_ratio=0), arguments=ADAM, replay_dataset=old)).equal(
        tiny.trained(stock)
    )


@pytest.mark.parametrize(
    ("settings", "is_chosen"),
    [
        ({}, True),
        ({"lora_rank": 2, "scope": "task", "max_drop": 1}, True),
        ({"replay_ratio": 0.2}, False),
        ({"replay_kl_weight": 1}, False),
        ({"lwf_weight": 1}, False),
        ({"ewc_pull": 0.1}, False),
        ({"auto": False}, False),
        ({"auto": True, "replay_ratio": 0.2}, True),
    ],
    ids=str,
)
def test_settings_are_chosen_unless_the_user_says_how_to_protect(settings, is_chosen):
    trainer = make(ReplayConfig(**settings), replay_dataset=OLD, arguments={"max_steps": 1})
    assert ("self" in trainer._replay.plan.rows.replayed) == is_chosen


def test_the_step_scale_is_a_larger_learning_rate_that_the_logs_do_not_show():
    def run(rate, **settings):
        config = ReplayConfig(replay_ratio=0.25, **settings)
        arguments = ADAM | {"learning_rate": rate, "logging_steps": 5}
        return make(config, replay_dataset=OLD, arguments=arguments)

    scaled = run(0.01, step_scale=2)
    assert tiny.distance(tiny.trained(scaled), tiny.trained(run(0.02))) < 1e-6
    assert {log["learning_rate"] for log in scaled.state.log_history if "learning_rate" in log} == {0.01}
    assert chosen(make(arguments=ADAM))["step_scale"] > 1 and "step_scale" not in chosen(make())


def test_a_first_update_that_drifts_too_far_makes_the_later_ones_smaller():
    def run(max_drift, step_scale=1.4, **given):
        """Return the first drift, the second update's size, and whether the report speaks of it."""
        config = ReplayConfig(auto=True, max_drift=max_drift, step_scale=step_scale, **BRIEF)
        trainer = make(config, arguments={"max_steps": 2, "save_strategy": "steps", "save_steps": 1}, **given)
        last = tiny.trained(trainer)
        first = transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-1").parameters()
        size = float((last - torch.nn.utils.parameters_to_vector(first).detach()).norm())
        report = trainer.retention_report()
        return report.training["drift"], size, "first update alone" in str(report)

    (check,), usual, _ = run(100)
    assert run(check["drift"] * 1.1)[1:] == (usual, False)
    assert run(check["drift"] / 1.1)[1:] == (pytest.approx(usual / 2, rel=1e-3), True)
    assert not run(1e-9, step_scale=1)[2] and not run(1e-9, base_model=tiny.llama(seed=1))[2]


def test_it_says_what_it_chose_logs_the_drift_and_ends_with_the_overhead(capsys):
    trainer = make(ReplayConfig(**BRIEF), arguments=ADAM | {"logging_steps": 4})
    trainer.train()
    printed = capsys.readouterr().out
    assert printed.count("chose how to protect") == 1 and "scope='task'" in printed
    assert re.search(r"Protection added \d+%: \d+ s to write replay rows", printed)
    logs = trainer.state.log_history
    assert [log["step"] for log in logs if log.get("replay/drift", 0) > 0] == [1, 8, 10]
    assert [0 < log["replay/loss"] < log["loss"] for log in logs if "loss" in log] == [True, True]


def classifier(model, **settings):
    given = {"data_collator": transformers.DataCollatorWithPadding(tiny.tokenizer())}
    given |= {"train_dataset": tiny.data("classes", 32, 1)}
    if settings.pop("stock", False):
        return transformers.Trainer(model, tiny.arguments(), **given)
    return ReplayTrainer(model, tiny.arguments(), **given, replay_config=ReplayConfig(**settings))


def test_a_new_head_trains_as_under_the_parent_and_that_is_said_once(caplog):
    with caplog.at_level(logging.WARNING, "replay_trainer"):
        weights = tiny.trained(classifier(tiny.bert()))
    (record,) = [one for one in caplog.records if one.name == "replay_trainer"]
    assert "Nothing protects the model" in record.message and "Pass a replay_dataset" in record.message
    assert weights.equal(tiny.trained(classifier(tiny.bert(), stock=True)))


def test_a_trained_head_is_held_near_its_outputs_on_the_new_rows():
    (first := classifier(tiny.bert(), stock=True)).train()
    first.save_model("first")
    load = functools.partial(transformers.AutoModelForSequenceClassification.from_pretrained, "first")
    by_default = tiny.trained(classifier(load()))
    assert by_default.equal(tiny.trained(classifier(load(), lwf_weight=0.5)))
    assert tiny.distance(by_default, tiny.trained(classifier(load(), stock=True))) > 1e-3


def chats(prompts, answers):
    rows = [
        {"messages": [turn("user", one), turn("assistant", other)]} for one, other in zip(prompts, answers, strict=True)
    ]
    return datasets.Dataset.from_list(rows)


@pytest.mark.parametrize(
    ("share", "answers", "given", "expected"),
    [
        (0.9, tiny.sentences(40, 2, 9, 12), None, "everywhere"),
        (0.1, tiny.sentences(40, 2, 9, 12), None, "task"),
        (0.9, tiny.sentences(40, 2, 1, 2), None, "task"),
        (0.9, tiny.sentences(40, 2, 9, 12), "task", "task"),
    ],
    ids=["broad", "narrow", "labels", "given"],
)
def test_prose_on_broad_prompts_is_meant_for_everywhere(share, answers, given, expected, monkeypatch):
    monkeypatch.setattr(scope, "coverage", lambda *_: share)
    trainer = make(ReplayConfig(scope=given, **BRIEF), chats(tiny.sentences(40, 1), answers))
    assert chosen(trainer)["scope"] == expected
    assert ("self_replay_near" in chosen(trainer)) == (expected == "task")


def test_prompts_of_one_form_cover_few_general_prompts():
    model = bytewise.llama()
    encoder = scope.Encoder.for_model(model, bytewise.tokenizer())
    narrow = [f"Ticket {number}: 40{number}" for number in range(100, 160)]
    broad = [" ".join(prompt.split()[::-1]) for prompt in scope.built_in_prompts()["general"]]
    shares = [scope.coverage(model, encoder, [scope.Exchange(text, "") for text in side]) for side in (narrow, broad)]
    assert shares[0] < 0.05 and shares[1] > scope.BROAD


def test_a_model_that_never_ends_a_turn_is_learning_its_template_and_replays_text():
    tokenizer = bytewise.tokenizer()
    letters = {token: dict.fromkeys("abcdefgh", 1 / 8) for token in tokenizer.get_vocab()}
    given = {"processing_class": tokenizer, "retention_dataset": KEPT, "replay_config": ReplayConfig(**BRIEF)}
    args, rows = tiny.arguments(SFTConfig, max_length=200), tiny.data("messages", 8, 1)
    found = chosen(ReplaySFTTrainer(bytewise.scripted(tokenizer, letters), args, train_dataset=rows, **given))
    assert (found["scope"], found["self_replay_format"]) == ("everywhere", "text")


THINKING = bytewise.tokenizer(words=["<think>", "</think>", "Hmm", " so", "Ticket", "[billing]"])


def noise(rng, longest):
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz   ?.WHTI", k=rng.randint(2, longest)))


def tuned(model, rows, steps, **given):
    args = tiny.arguments(SFTConfig, **ADAM, max_steps=steps, max_length=128, assistant_only_loss=True)
    start, model = model.state_dict(), bytewise.llama(THINKING, hidden_size=32)
    model.load_state_dict(start)
    given |= {"processing_class": THINKING, "retention_dataset": False}
    ReplaySFTTrainer(model, args, train_dataset=datasets.Dataset.from_list(rows), **given).train()
    return model.eval()


def answers(model, prompts):
    texts = [f"<user>{prompt}{END}{ANSWER}" for prompt in prompts]
    batch = THINKING(texts, padding=True, padding_side="left", return_tensors="pt", return_token_type_ids=False)
    return THINKING.batch_decode(model.generate(**batch, max_new_tokens=4)[:, batch["input_ids"].shape[1] :])


def test_a_model_that_was_taught_to_think_keeps_thinking_where_plain_training_stops_it():
    rng, plainly = random.Random(0), {"replay_config": ReplayConfig(replay_ratio=0)}
    lessons = [
        {"messages": [turn("user", noise(rng, 30)), turn("assistant", noise(rng, 6), reasoning_content="Hmm so")]}
        for _ in range(400)
    ]
    thinker = tuned(bytewise.llama(THINKING, hidden_size=32), lessons, 100, **plainly)
    tickets = [f"{noise(rng, 20)}Ticket" for _ in range(330)]
    rows = [{"messages": [turn("user", ticket), turn("assistant", "[billing]")]} for ticket in tickets[10:]]
    others = [noise(rng, 30) for _ in range(40)]

    def thinking(model):
        return sum(answer == "<think>Hmm so</think>" for answer in answers(model, others)) / len(others)

    plain, protected = tuned(thinker, rows, 60, **plainly), tuned(thinker, rows, 60)
    assert thinking(thinker) == 1 and thinking(plain) < 0.2 and thinking(protected) >= 0.9
    assert all(answer.startswith(f"[billing]{END}") for answer in answers(protected, tickets[:10]))

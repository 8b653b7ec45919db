import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, default_data_collator
from trl import SFTTrainer

from replay_trainer import ReplayConfig
from replay_trainer.evaluate import Report, Slice, compare
from tests import tiny
from tests.evaluate.test_compare import PROMPTS, said
from tests.run.test_resume import QUESTIONS
from tests.tiny import arguments, data
from tests.trainers.test_drop_in import causal, sft, shaped

RETENTION = {
    "text": data("text", 9, 4),
    "chat": data("messages", 7, 5),
    "tokens": data("tokens", 5, 6),
    "asked": QUESTIONS,
}


@pytest.mark.parametrize("make", [causal, sft])
def test_the_report_is_what_compare_finds(make):
    trainer = make(replay_dataset={"text": data("text", 7, 2)}, retention_dataset=RETENTION)
    trainer.train()
    ours, theirs = trainer.retention_report(), compare(tiny.llama(), trainer.model, RETENTION, tiny.tokenizer())
    for name, result in ours.slices.items():
        assert vars(result) == {**vars(theirs.slices[name]), "has_replay": name == "text"}
    assert [entry["step"] for entry in ours.history] == [0, 2, 4, 6]
    assert ours.history[-1]["drops"]["text"] == ours.slices["text"].drop != 0
    logged = [entry for entry in trainer.state.log_history if "retention/text/drop" in entry]
    assert [entry["retention/text/drop"] for entry in logged] == [entry["drops"]["text"] for entry in ours.history[1:]]
    assert "train_loss" in trainer.state.log_history[-1]


@pytest.mark.parametrize(("make", "parent"), [(causal, Trainer), (sft, SFTTrainer)])
def test_tracking_leaves_the_parents_logs_as_they_were(make, parent):
    def logs(*cls, **options):
        settings = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 3}
        given = {"settings": settings} if make is sft else {"args": arguments(**settings)}
        trainer = make(*cls, model=tiny.gpt2(dropout=0.1), eval_dataset=data("tokens", 6, 7), **given, **options)
        trainer.train()
        timeless = [
            {k: v for k, v in entry.items() if "runtime" not in k and "second" not in k}
            for entry in trainer.state.log_history
        ]
        return trainer, [entry for entry in timeless if "retention/text/drop" not in entry]

    trainer, ours = logs(retention_dataset=RETENTION, replay_config=ReplayConfig(retention_steps=1))
    assert ours == logs(parent)[1]
    target = trainer.retention_report().slices["eval"]
    assert target.is_target and target.score == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-5)


def test_the_best_checkpoint_is_what_gets_measured():
    best = {
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "load_best_model_at_end": True,
    }
    args = arguments(**best, metric_for_best_model="loss", greater_is_better=True)
    trainer = causal(
        args=args, eval_dataset=data("tokens", 21, 1), retention_dataset=RETENTION, callbacks=[EarlyStoppingCallback(3)]
    )
    trainer.train()
    report = trainer.retention_report()
    assert (report.training["step"], trainer.state.global_step) == (1, 4)
    expected = compare(tiny.llama(), "out/checkpoint-1", RETENTION).slices["text"].drop
    assert report.slices["text"].drop == pytest.approx(expected, abs=1e-6)
    assert report.slices["text"].drop != report.history[-1]["drops"]["text"]
    assert "best checkpoint, from step 1 of 4" in str(report)


def test_weights_changed_after_training_are_measured_again():
    class Undo(TrainerCallback):
        def on_train_end(self, args, state, control, model, **kwargs):
            model.load_state_dict(tiny.llama().state_dict())

    trainer = causal(retention_dataset=RETENTION, callbacks=[Undo()])
    trainer.train()
    assert trainer.retention_report().slices["text"].drop == 0
    with torch.no_grad():
        trainer.model.lm_head.weight.mul_(3)
    trainer.save_model()
    assert Report.load("out/retention/report.json").slices["text"].drop > 0.5


def test_classifier_accuracy_is_the_share_of_right_predictions():
    held_out = tiny.rows("classes", 30, 4)
    trainer = type(shaped("bert", 8, 1))(
        tiny.bert(), arguments(), None, data("classes", 21, 1), None, tiny.tokenizer(), retention_dataset=held_out
    )
    trainer.train()
    predicted = trainer.predict(held_out)
    result = trainer.retention_report().slices["retention"]
    assert result.metric == "accuracy"
    assert result.score == pytest.approx(100 * (predicted.predictions.argmax(1) == predicted.label_ids).mean())


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("make", [causal, sft])
def test_the_card_survives_every_rewrite(make, lora_rank):
    retention = {"text": RETENTION["text"], "goal": Slice(data("prompt", 5, 8), target=True)}
    config = ReplayConfig(max_drop=5, lora_rank=lora_rank)
    trainer = make(replay_dataset=data("text", 7, 2), retention_dataset=retention, replay_config=config)
    trainer.train()
    result = trainer.retention_report().slices["text"]
    for write in (
        trainer.save_model,
        trainer.create_model_card,
        trainer.save_model,
        lambda: trainer.create_model_card(model_name="mine"),
    ):
        write()
        card = ModelCard.load("out/README.md")
        assert card.text.count("## Retention") == 1
        assert (
            f"| text | loss | nats/token | 9 | {result.base:.3f} | {result.score:.3f} | {result.drop:+.3f} |"
            in card.text
        )
        assert "| goal | loss |" in card.text and "| replay_ratio | 0.1 |" in card.text
        values = {(entry.dataset_config, entry.metric_type): entry.metric_value for entry in card.data.eval_results}
        assert values.keys() == {("text", "loss"), ("text", "retention_drop"), ("goal", "loss")}
        assert values["text", "retention_drop"] == round(result.drop, 4)
    assert "mine" in card.text


def test_a_card_written_during_training_gives_no_verdict():
    cards = []

    class Reader(TrainerCallback):
        def on_save(self, *args, **kwargs):
            cards.append(Path("out/README.md").read_text())

    config = ReplayConfig(max_drop=5, retention_steps=2)
    settings = {"save_strategy": "steps", "save_steps": 1}
    sft(settings=settings, retention_dataset=RETENTION["text"], replay_config=config, callbacks=[Reader()]).train()
    assert "Retention was not measured" in cards[0]
    assert "No verdict yet" in cards[2] and "Measured at step 2 of 6" in cards[2] and "| pending |" in cards[2]
    assert "Verdict: pass" in cards[-1]


def test_overlap_with_new_and_replay_rows_is_reported():
    seen = [{"text": text} for text in tiny.sentences(4, 11, 12, 15)]
    retention = {
        "leaky": [seen[0], {"text": seen[3]["text"] + " w1"}, *tiny.rows("text", 3, 4)],
        "clean": RETENTION["chat"],
    }
    with pytest.warns(UserWarning, match=r"Items of \['leaky'\]"):
        trainer = sft(
            train_dataset=tiny.datasets.Dataset.from_list(seen[:2]),
            replay_dataset=seen[2:],
            retention_dataset=retention,
        )
    trainer.train()
    assert trainer.retention_report().overlap["slices"] == {
        "leaky": {"exact": 1, "near": 1},
        "clean": {"exact": 0, "near": 0},
    }


def pushing(config, **settings):
    """The questions are ones whose answers training changes, so the report has examples to keep private."""
    asked = [{"prompt": prompt, "answer": said(tiny.llama(), prompt), "max_new_tokens": 3} for prompt in PROMPTS]
    settings = {"push_to_hub": True, "hub_model_id": "me/tuned", "learning_rate": 0.3, **settings}
    return sft(
        settings=settings,
        replay_dataset=data("text", 7, 2),
        retention_dataset={"asked": asked},
        replay_config=config,
    )


def test_exactly_what_a_push_uploads(hub):
    trainer = pushing(
        ReplayConfig(max_drop=0, push_on_budget_miss=True),
        hub_strategy="checkpoint",
        save_strategy="steps",
        save_steps=6,
    )
    trainer.train()
    trainer.push_to_hub()
    model = {"config.json", "generation_config.json", "model.safetensors", "training_args.bin"}
    model |= {"chat_template.jinja", "tokenizer.json", "tokenizer_config.json"}
    state = {"optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"}
    state |= {"replay_state.json", "replay_manifest.json"}
    ours = {"README.md", "retention/report.json", "retention/drops.png", "retention/history.png"}
    files = hub.repos["me/tuned"]
    assert files.keys() == model | ours | {f"last-checkpoint/{name}" for name in model | state}
    assert b"The model is over its retention budget on: asked" in files["README.md"]
    example = trainer.retention_report().slices["asked"].examples[0]
    assert not any(example.prompt.encode() in content for commit in hub.commits for content in commit["files"].values())
    assert Report.load("out/_replay/report.json") == trainer.retention_report()


def test_items_are_published_on_request(hub):
    trainer = pushing(ReplayConfig(publish_examples=True, push_on_budget_miss=True))
    trainer.train()
    trainer.save_model()
    example, files = trainer.retention_report().slices["asked"].examples[0], hub.repos["me/tuned"]
    assert example.prompt in files["README.md"].decode()
    assert json.loads(files["retention/report.json"])["slices"]["asked"]["examples"][0]["prompt"] == example.prompt


@pytest.mark.parametrize(("budget", "pushed"), [(0, False), (100, True)])
def test_a_failed_model_is_kept_from_the_hub_and_so_are_its_checkpoints(hub, budget, pushed, recwarn):
    trainer = pushing(ReplayConfig(max_drop=budget), save_strategy="epoch", learning_rate=0.02)
    trainer.train()
    assert not hub.commits
    trainer.push_to_hub()
    assert bool(hub.commits) == pushed != any("Nothing was pushed" in str(warning.message) for warning in recwarn)
    assert Path("out/model.safetensors").exists() and "Verdict" in Path("out/README.md").read_text()


def test_holding_back_is_refused_where_weights_go_up_before_the_verdict(hub):
    with pytest.raises(ValueError, match=r"hub_strategy='checkpoint'.*push_on_budget_miss=True"):
        pushing(ReplayConfig(max_drop=0), hub_strategy="checkpoint")


def test_a_module_without_a_loss_is_scored_by_the_users_function():
    class Line(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x)[:, 0]

    def squared(outputs, labels, num_items_in_batch):
        return (outputs - labels).square().sum() / num_items_in_batch

    rows, model = [{"x": [float(x)], "label": 2.0 * x} for x in range(4)], Line(1, 1)
    trainer = causal(
        model=model,
        train_dataset=rows[:2],
        data_collator=default_data_collator,
        compute_loss_func=squared,
        retention_dataset=rows[2:],
    )
    trainer.train()
    expected = (model(torch.tensor([[2.0], [3.0]])) - torch.tensor([4, 6])).square().mean().item()
    assert trainer.retention_report().slices["retention"].score == pytest.approx(expected, rel=1e-5)


def test_an_eval_dataset_without_labels_gives_no_target():
    rows = data("classes", 9, 1)
    with pytest.warns(UserWarning, match="no target score"):
        trainer = causal(
            model=tiny.bert(),
            train_dataset=rows,
            data_collator=None,
            eval_dataset=rows.remove_columns("label"),
            retention_dataset=data("classes", 5, 2),
        )
    trainer.train()
    assert list(trainer.retention_report().slices) == ["retention"]

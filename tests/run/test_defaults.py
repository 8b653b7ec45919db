"""By default a trainer respects the user's settings, and saves the weights that it trained."""

import math
from pathlib import Path

import datasets
import peft
import pytest
import transformers
from trl import KTOConfig, SFTConfig

from replay_trainer import (
    ReplayConfig,
    ReplayKTOTrainer,
    ReplaySFTTrainer,
    RoDConfig,
    RoDSFTTrainer,
    SequenceConfig,
    Task,
    load_rows,
    train_sequence,
)
from replay_trainer.evaluate import compare
from tests import tiny
from tests.evaluate.test_compare import save
from tests.methods.test_budget import teacher_rows
from tests.run.test_auto import KEPT, OLD, auto, chosen, make

USUAL = {
    "replay_loss_mean": "pooled",
    "first_token_weight": 1.0,
    "self_replay_length": 128,
    "self_replay_near": 0.0,
    "keep_budget": False,
    "steering_steps": 0.1,
}


@pytest.mark.parametrize("name", USUAL)
def test_under_auto_a_setting_holds_at_its_usual_value(name):
    settings = {"max_drop": 1, "self_replay_length": None}
    assert name in chosen(make(auto(**settings)))
    # The card lists only what differs from a run without auto.
    assert name not in chosen(make(auto(**settings | {name: USUAL[name]})))


def test_usual_values_need_no_data():
    assert tiny.trained(make(ReplayConfig(auto=False, **USUAL))).equal(tiny.trained(make(ReplayConfig(auto=False))))


def test_a_given_kl_weight_is_steered_only_if_that_is_asked_for():
    assert "keep_budget" not in chosen(make(auto(max_drop=1, replay_kl_weight=2)))
    assert chosen(make(auto(max_drop=1, replay_kl_weight=2, steering_steps=2)))["keep_budget"]


@pytest.mark.parametrize(("size", "is_kept"), [(None, True), (0, False)])
def test_a_sequence_under_auto_keeps_no_rows_if_told_so(size, is_kept):
    task, args = Task("first", OLD, OLD), tiny.arguments(SFTConfig, max_steps=1)
    options = {"replay_config": auto(), "sequence_config": SequenceConfig(buffer_size=size)}
    train_sequence(save(tiny.llama(), "start"), [task], args, **options)
    assert Path("out/first/_replay/buffer.safetensors").exists() == is_kept


def test_every_row_is_trained_on_and_the_report_says_that_the_task_was_not_measured():
    (trainer := make(rows=tiny.data("messages", 200, 1), arguments={"max_steps": -1, "num_train_epochs": 1})).train()
    assert trainer.retention_report().training["trained"]["new_rows"] == 200
    assert "The task was not measured. To measure it, pass an eval_dataset" in str(trainer.retention_report())


@pytest.mark.parametrize("config", [{"auto": True}, {"keep_budget": True}], ids=str)
def test_a_missed_budget_fails_with_the_weights_of_the_last_step(config):
    class Last(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            self.weights = tiny.weights(model)

    settings = ReplayConfig(max_drop=1e-3, self_replay_rows=8, self_replay_length=6, **config)
    kept = {"old": teacher_rows(60, 2)}
    trainer = make(settings, replay_dataset="self", retention_dataset=kept, callbacks=[last := Last()])
    trainer.args.learning_rate = 0.5
    trainer.train()
    trainer.save_model()
    assert tiny.weights(transformers.AutoModelForCausalLM.from_pretrained("out")).equal(last.weights)
    assert (trainer.retention_report().verdict, trainer.exit_code) == ("fail", 1)


SHORT = {"self_replay_length": 4}
LONGER_RUNS = {
    "auto": (ReplayConfig(auto=True, **SHORT), None, {}),
    "auto with a budget and old rows": (ReplayConfig(auto=True, max_drop=5, **SHORT), OLD, {}),
    "auto with packing": (ReplayConfig(auto=True, **SHORT), None, {"packing": True}),
    "self-replay": (ReplayConfig(replay_ratio=0.5, **SHORT), "self", {}),
    "a stored teacher": (
        ReplayConfig(replay_ratio=0.5, teacher_top_k=4, **SHORT),
        ["self", tiny.data("text", 9, 2)],
        {},
    ),
    "a penalty": (ReplayConfig(replay_ratio=0.5, ewc_pull=0.1, ewc_rows=8, **SHORT), "self", {}),
    "projection": (ReplayConfig(replay_ratio=0, gradient_projection="agem", **SHORT), "self", {}),
    "rod": (RoDConfig(**SHORT), "self", {}),
}


@pytest.mark.parametrize("name", LONGER_RUNS)
def test_a_finished_run_resumes_for_more_epochs_as_if_its_arguments_had_been_changed(name):
    config, old, settings = LONGER_RUNS[name]

    def trainer(epochs):
        args = tiny.arguments(SFTConfig, num_train_epochs=epochs, save_strategy="epoch", **settings)
        cls, given = RoDSFTTrainer if name == "rod" else ReplaySFTTrainer, {"replay_dataset": old}
        given |= {"reference_model": tiny.llama(1)} if name == "rod" else {}
        given |= {"processing_class": tiny.tokenizer(), "retention_dataset": KEPT, "replay_config": config}
        return cls(tiny.llama(), args, train_dataset=tiny.data("messages", 72, 1), **given)

    (first := trainer(1)).train()
    checkpoint, changed = f"out/checkpoint-{first.state.global_step}", trainer(1)
    changed.args.num_train_epochs = 3
    expected = tiny.trained(changed, resume_from_checkpoint=checkpoint)
    assert tiny.distance(tiny.trained(longer := trainer(3), resume_from_checkpoint=checkpoint), expected) < 1e-6
    assert longer.state.global_step == 3 * first.state.global_step
    assert longer.retention_report().training["settings"] == changed.retention_report().training["settings"]


@pytest.mark.parametrize("retention", [None, KEPT])
def test_weights_that_are_not_finite_fail_without_a_budget_and_are_not_pushed(hub, retention):
    class Damage(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.get_input_embeddings().weight.data[2, 0] = math.inf  # No row has that token.

    arguments = {"max_steps": 2, "push_to_hub": True, "hub_model_id": "me/tuned", "save_strategy": "steps"}
    given = {"replay_dataset": OLD, "retention_dataset": retention, "callbacks": [Damage()]}
    (trainer := make(ReplayConfig(), arguments=arguments | {"save_steps": 1}, **given)).train()
    with pytest.warns(UserWarning, match="Nothing was pushed"):
        trainer.push_to_hub()
    assert trainer.exit_code == 1 and not hub.commits and Path("out/model.safetensors").exists()
    assert "Verdict: fail. Its weights are not finite" in Path("out/README.md").read_text()


def test_a_run_that_changed_no_weight_says_so():
    for rate in (0.0, 0.1):
        (trainer := make(ReplayConfig(), arguments={"max_steps": 1, "learning_rate": rate})).train()
        assert ("identical to the base" in str(trainer.retention_report())) == (rate == 0)


@pytest.mark.parametrize("ranks", [(2, None), (None, 2)], ids=["adapter first", "whole first"])
def test_an_earlier_runs_weights_of_the_other_kind_are_set_aside(ranks, recwarn):
    save(tiny.llama(), "start")
    for rank in ranks:
        (trainer := make(ReplayConfig(lora_rank=rank), model="start")).train()
        trainer.save_model()
    saved = compare("start", "out", KEPT, progress=False).slices["kept"]
    assert saved.score == pytest.approx(trainer.retention_report().slices["kept"].score, abs=1e-5)
    assert list(Path("out/_replay/earlier_weights").glob("*model.safetensors"))


def test_an_adapter_is_saved_beside_the_weights_that_it_is_for():
    (trainer := make(ReplayConfig(lora_rank=2), model=save(tiny.llama(), "out"))).train()
    trainer.save_model()
    assert isinstance(trainer.model, peft.PeftModel) and Path("out/model.safetensors").exists()


def test_kto_labels_in_a_table_are_true_or_false():
    def run(rows):
        args = tiny.arguments(KTOConfig, max_steps=2, bf16=False)
        start = save(tiny.llama(), "start")
        options = {"processing_class": tiny.tokenizer(), "retention_dataset": KEPT}
        return tiny.trained(ReplayKTOTrainer(start, args=args, train_dataset=rows, **options))

    rows = [row | {"label": n % 2 == 0} for n, row in enumerate(tiny.rows("prompt", 8, 1))]
    lines = [f"{row['prompt']},{row['completion']},{['0', 'TRUE'][row['label']]}" for row in rows]
    Path("rated.csv").write_text("\n".join(["prompt,completion,label", *lines]))
    assert run(load_rows("rated.csv")).equal(run(datasets.Dataset.from_list(rows)))
    with pytest.raises(ValueError, match="row 0: it has the label 'good'"):
        run(datasets.Dataset.from_list([row | {"label": "good"} for row in rows]))

"""An error, an interrupt or a rerun loses no weights, and leaves no card that describes others."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, TrainerCallback

from replay_trainer import ReplayConfig
from replay_trainer.evaluate import Report, Slice
from tests import tiny
from tests.methods.test_budget import TOO_LATE, budgeted
from tests.tiny import arguments, data, trained
from tests.trainers.test_drop_in import causal, sft

KEPT = {"kept": tiny.rows("text", 9, 4)}
PASSING = {"retention_dataset": KEPT, "replay_config": ReplayConfig(max_drop=5)}


def on_disk(folder):
    return tiny.weights(AutoModelForCausalLM.from_pretrained(folder))


def card():
    return Path("out/README.md").read_text()


def failing_at(steps, error=RuntimeError, settings=None, **config):
    def judge(text, row):
        if trainer.state.global_step in steps:
            raise error("The judge is down.")
        return 1

    rows = Slice([{"prompt": "w1", "max_new_tokens": 1}], metric=judge)
    config = ReplayConfig(max_drop=90, **config)
    trainer = causal(args=arguments(**settings or {}), retention_dataset=rows, replay_config=config)
    return trainer


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_last_measurement_that_fails_leaves_the_weights_on_disk_and_no_verdict(error):
    earlier = causal(args=arguments(learning_rate=0.01), **PASSING)
    earlier.train()
    earlier.save_model()
    trainer, expected = failing_at({6}, error), trained(causal())
    with pytest.raises(error) as caught:
        trainer.train()
    assert "out/_replay/trained" in caught.value.__notes__[0] and torch.equal(on_disk("out/_replay/trained"), expected)
    assert "Verdict" not in card() and Report.load("out/_replay/earlier_report.json").passed
    with pytest.raises(error):
        trainer.save_model()
    assert (
        torch.equal(on_disk("out"), expected) and "Verdict" not in card() and not list(Path("out").rglob("report.json"))
    )


def test_the_last_checkpoint_and_the_importance_outlive_it():
    trainer = failing_at({6}, settings={"save_strategy": "epoch"}, ewc_gamma=1)
    with pytest.raises(RuntimeError), pytest.warns(UserWarning, match="could not be measured at step 6"):
        trainer.train()
    assert torch.equal(on_disk("out/checkpoint-6"), tiny.weights(trainer.model))
    assert Path("out/_replay/importance.safetensors").exists()


def test_a_failed_measurement_on_the_way_costs_one_point_of_the_history():
    trainer = failing_at({2})
    with pytest.warns(UserWarning, match="at step 2, and training goes on"):
        assert torch.equal(trained(trainer), trained(causal()))
    assert [entry["step"] for entry in trainer.retention_report().history] == [0, 4, 6]


def test_a_model_that_could_not_be_measured_is_saved_but_not_pushed(hub):
    settings = {"push_to_hub": True, "hub_model_id": "me/tuned", "hub_strategy": "end"}
    trainer = failing_at({6}, settings=settings, push_on_budget_miss=False)
    for step in (trainer.train, trainer.push_to_hub):
        with pytest.raises(RuntimeError):
            step()
    assert Path("out/model.safetensors").exists() and not hub.commits


@pytest.mark.parametrize(
    ("error", "passes", "rank"), [(KeyboardInterrupt, 9, None), (MemoryError, 2, None), (KeyboardInterrupt, 5, 2)]
)
def test_an_error_in_the_fallback_leaves_the_trained_weights(error, passes, rank):
    plain = budgeted(0.05, on_budget_miss="report", lora_rank=rank, **TOO_LATE)
    expected, trainer, moved = trained(plain), budgeted(0.05, lora_rank=rank, **TOO_LATE), []

    def fail_later(module, inputs):
        if trainer.state.global_step == 30 and not torch.equal(tiny.weights(trainer.model), expected):
            moved.append(True)
            if len(moved) == passes:
                raise error

    trainer.model.get_input_embeddings().register_forward_pre_hook(fail_later)
    with pytest.raises(error):
        trainer.train()
    assert torch.equal(tiny.weights(trainer.model), expected)
    assert trainer.retention_report().slices == plain.retention_report().slices


class Stop(TrainerCallback):
    def __init__(self, error):
        self.error = error

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3 and self.error:
            raise self.error
        control.should_training_stop |= state.global_step == 3


@pytest.mark.parametrize(("error", "words"), [(None, "stopped early"), (OSError, "was interrupted")])
@pytest.mark.parametrize("options", [PASSING, {"replay_dataset": KEPT}], ids=["measured", "unmeasured"])
def test_a_run_that_stopped_early_says_so(error, words, options):
    trainer = causal(callbacks=[Stop(error)], **options)
    with pytest.raises(error) if error else nullcontext():
        trainer.train()
    trainer.save_model()
    assert f"Training is unfinished: it {words} at step 3 of 6." in card()


def test_an_interrupted_run_does_not_claim_its_best_checkpoint():
    best = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    args = arguments(**best, load_best_model_at_end=True)
    trainer = causal(args=args, eval_dataset=data("tokens", 3, 1), callbacks=[Stop(OSError)], **PASSING)
    with pytest.raises(OSError):
        trainer.train()
    report = trainer.retention_report()
    assert report.training["step"] == 3 and report.training["unfinished"] and "best checkpoint" not in str(report)


@pytest.mark.parametrize("options", [{}, {"replay_dataset": KEPT}], ids=["no option", "no retention"])
def test_saving_other_weights_takes_the_verdict_away_and_keeps_the_owners_text(options):
    Path("out").mkdir()
    Path("out/README.md").write_text("---\nlicense: mit\n---\n# Mine\n")
    for own in (PASSING, options):
        trainer = causal(**own)
        trainer.train()
        trainer.save_model()
    assert "Verdict" not in card() and "# Mine" in card() and ModelCard(card()).data.to_dict() == {"license": "mit"}
    assert not [*Path("out").rglob("report.json"), *Path("out").rglob("*.png")]


def test_a_card_beside_earlier_weights_has_no_verdict_until_these_are_saved():
    tiny.llama(3).save_pretrained("out")
    trainer = sft(settings={"save_strategy": "epoch"}, **PASSING)
    trainer.train()
    assert "No verdict yet" in card() and Report.load("out/retention/report.json").verdict is None
    assert trainer.retention_report().passed
    trainer.model.save_pretrained("out")
    trainer.create_model_card()
    assert "Verdict: pass" in card()


def test_a_second_run_has_a_history_of_its_own():
    trainer = causal(**PASSING)
    trainer.train()
    first = trainer.retention_report().slices["kept"].drop
    trainer.args.max_steps = 2
    trainer.train()
    report = trainer.retention_report()
    assert [entry["step"] for entry in report.history] == [0, 1, 2]
    assert [report.history[at]["drops"]["kept"] for at in (0, -1)] == [first, report.slices["kept"].drop]


def test_overlap_is_of_the_rows_that_were_trained():
    rows = tiny.rows("tokens", 5, 8)
    trainer = causal(train_dataset=rows, retention_dataset={"kept": rows})
    trainer.train_dataset = data("tokens", 5, 1)
    trainer.train()
    assert trainer.retention_report().overlap["slices"]["kept"]["exact"] == 0


@pytest.mark.parametrize("options", [{}, PASSING], ids=["no option", "measured"])
def test_weights_saved_behind_the_trainers_back_get_no_earlier_verdict(options):
    first = causal(**PASSING)
    first.train()
    first.save_model()
    (second := causal(**options)).train()
    second.model.save_pretrained("out")
    assert "Verdict" not in card()

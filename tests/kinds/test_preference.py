"""Replay beside a parent's own batches, against gradients worked out by hand."""

import pytest
import torch
import trl
from datasets import Dataset

from replay_trainer import Method, ReplayConfig, ReplayMixin
from replay_trainer.evaluate import Report
from tests import tiny
from tests.evaluate.test_compare import nudged
from tests.kinds.trainers import make, pairs

NAMES = ("DPO", "KTO", "GRPO")
OLD, RATE = tiny.rows("tokens", 4, 2), 0.02


def added(name, config, batch=4, accumulation=1, **changes):
    """What replay adds to the first step's gradient. The step has 4 rows of the parent's."""
    shape = {"max_steps": 1, "per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    plain = tiny.trained(make(name, settings=shape, **changes))
    return (plain - tiny.trained(make(name, config, OLD, settings=shape, **changes))) / RATE


def gradient(model, loss):
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("batch", "accumulation"), [(4, 1), (2, 2)])
def test_the_replay_term_is_the_mean_loss_of_its_tokens_in_any_batch_shape(name, batch, accumulation):
    model = tiny.llama()
    wanted = gradient(model, 0.5 * torch.cat([tiny.token_losses(model, row) for row in OLD]).mean())
    found = added(name, {"replay_ratio": 0.5, "replay_weight": 0.5}, batch, accumulation)
    assert tiny.distance(found, wanted) < 1e-4 < wanted.abs().max() / 100


def test_pooled_a_replay_row_counts_as_one_of_the_parents_and_separate_all_count_as_all():
    pooled, separate = (added("DPO", {"replay_ratio": 0.2, "replay_loss_mean": one}) for one in ("pooled", "separate"))
    assert tiny.distance(4 * pooled, separate) < 1e-4 < separate.abs().max() / 100


@pytest.mark.parametrize("name", NAMES)
def test_replay_rows_are_their_share_of_all_rows_even_below_one_a_step(name):
    trainer = make(name, {"replay_ratio": 1 / 9}, 8, kept=4, settings={"max_steps": 4})
    trainer.train()
    trained = trainer.retention_report().training["trained"]
    assert (trained["new_rows"], trained["row_share"]) == (16, pytest.approx(1 / 9))


@pytest.mark.parametrize("name", NAMES)
def test_a_resume_ends_with_the_same_weights_and_writes_a_card(name):
    def trainer():
        config = {"replay_ratio": 0.3, "replay_kl_weight": 2, "ewc_lambda": 1, "ewc_importance": "si"}
        return make(name, config, 7, kept=4, settings={"max_steps": 4, "save_strategy": "steps", "save_steps": 2})

    whole, resumed = tiny.trained(trainer()), trainer()
    assert tiny.trained(resumed, resume_from_checkpoint="out/checkpoint-2").equal(whole)
    resumed.save_model()
    assert Report.load("out/retention/report.json").training["step"] == 4


@pytest.mark.parametrize(("reference", "teacher"), [(tiny.llama, "reference model"), (nudged, "frozen copy")])
def test_the_reference_model_teaches_only_if_it_is_the_starting_model(reference, teacher):
    """The second step's KL is checked against one from the true start."""

    def run(steps, weight):
        config = {"replay_ratio": 0.5, "replay_kl_weight": weight}
        (trainer := make("DPO", config, OLD, settings={"max_steps": steps}, ref_model=reference())).train()
        return trainer

    def kl(row):
        ids, is_labelled = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:]) != -100
        old, new = (one(ids).logits[0, :-1][is_labelled].log_softmax(1) for one in (tiny.llama(), model))
        return (old.exp() * (old - new)).sum(1)

    model, taught = run(1, 0).model, run(2, 3)
    wanted = gradient(model, 3 * torch.cat(list(map(kl, OLD))).mean())
    assert tiny.distance((tiny.weights(run(2, 0).model) - tiny.weights(taught.model)) / RATE, wanted) < 1e-4
    assert wanted.abs().max() > 0.01 and teacher in taught._replay.context.starting_model.name


@pytest.mark.parametrize("name", NAMES)
def test_a_methods_own_term_counts_once_in_a_step_of_any_shape(name):
    class Lift(Method):
        def setup(self, context):
            self.model = context.model

        def around_loss(self, compute, batch):
            return compute() + batch.weight * self.model.lm_head.weight.sum()

    for batch, accumulation, old in ((4, 1, None), (2, 2, OLD)):
        shape = {"max_steps": 1, "per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        plain, lifted = (
            tiny.trained(make(name, old and {"replay_ratio": 0.5}, old, 0, shape, methods=own))
            for own in (None, [Lift()])
        )
        assert (plain - lifted)[-1] == pytest.approx(RATE, rel=1e-3)


def test_held_out_pairs_are_a_target_of_how_often_the_chosen_answer_is_likelier():
    rows = pairs(9, 5)
    (trainer := make("DPO", kept=4, eval_dataset=Dataset.from_list(rows))).train()

    def loss(row, side):
        asked, said = (tiny.tokenizer()(row[column])["input_ids"] for column in ("prompt", side))
        return tiny.token_losses(trainer.model, {"input_ids": asked + said, "labels": [-100] * len(asked) + said}).sum()

    found = trainer.retention_report().slices["eval"]
    assert found.is_target
    assert found.score == pytest.approx(
        100 * sum(bool(loss(row, "chosen") < loss(row, "rejected")) for row in rows) / 9
    )


def distillation_trainer(**options):
    if not hasattr(trl, "DistillationTrainer"):
        pytest.skip("This TRL has no trainer that is not supported.")
    return type("Mixed", (ReplayMixin, trl.DistillationTrainer), {})(
        model=tiny.llama(),
        teacher_model=tiny.llama(1),
        args=tiny.arguments(trl.DistillationConfig, bf16=False, max_steps=1, max_completion_length=2),
        train_dataset=Dataset.from_dict({"prompt": tiny.sentences(8, 1)}),
        processing_class=tiny.tokenizer(),
        **options,
    )


def test_by_default_another_trainer_of_trls_trains_unprotected_and_says_so(caplog):
    assert distillation_trainer().train().global_step == 1
    assert "replay cannot run under DistillationTrainer" in caplog.text


def test_another_trainer_of_trls_is_refused_by_name():
    with pytest.raises(ValueError, match="DistillationTrainer is not supported"):
        distillation_trainer(replay_dataset=tiny.rows("text", 4, 1), replay_config=ReplayConfig(replay_ratio=0.5))

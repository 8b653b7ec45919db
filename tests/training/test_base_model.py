"""`base_model` serves as the teacher, anchor and baseline when training continues from a damaged model."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from trl import SFTConfig

from replay_trainer import Method, ReplayConfig, ReplaySFTTrainer, ReplayTrainer, RoDConfig, RoDTrainer
from replay_trainer.evaluate import Report, compare
from tests import tiny
from tests.methods.test_filtering import moved
from tests.repairing.test_repair import saved

NEW, OLD, HELD_OUT = tiny.rows("tokens", 16, 1), tiny.rows("tokens", 16, 2), tiny.rows("text", 30, 3)


def damaged():
    return moved(tiny.llama(), 0.1)


def with_trained_adapter():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(tiny.llama(), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def trainer(model, settings=None, cls=ReplayTrainer, arguments=None, **options):
    config = (RoDConfig if cls is RoDTrainer else ReplayConfig)(**settings or {})
    options = {"base_model": tiny.llama(), "processing_class": tiny.tokenizer(), "replay_config": config} | options
    return cls(model, tiny.arguments(**arguments or {}), tiny.collator(), NEW, **tiny.by_hand(options))


class TaughtBy(Method):
    """Learning without Forgetting from a model of its own."""

    def __init__(self, teacher):
        self.teacher = teacher

    def setup(self, context):
        self.model = context.model

    def around_loss(self, compute, batch):
        inputs = {name: batch.inputs[name] for name in ("input_ids", "attention_mask")}
        student_logs, teacher_logs = (
            model(**inputs).logits[:, :-1].log_softmax(2) for model in (self.model, self.teacher)
        )
        divergences = (teacher_logs.detach().exp() * (teacher_logs.detach() - student_logs)).sum(2)[
            batch.inputs["labels"][:, 1:] >= 0
        ]
        return compute() + batch.weight * divergences.mean()


def with_other_adapter(config):
    torch.manual_seed(0)
    return peft.get_peft_model(damaged(), config)


STARTS = {
    "DoRA": (lambda: with_other_adapter(peft.LoraConfig(target_modules=["q_proj"], use_dora=True)), {}),
    "IA3": (lambda: with_other_adapter(peft.IA3Config()), {}),
    "whole": (damaged, {}),
    "a trained adapter": (with_trained_adapter, {}),
    "a fresh adapter on the damage": (damaged, {"lora_rank": 2}),
}


@pytest.mark.parametrize("start", STARTS)
def test_base_model_is_the_teacher_and_the_baseline(start):
    (make, settings), base = STARTS[start], tiny.llama()
    whole = {"per_device_train_batch_size": 16}
    naive = trainer(make(), settings, arguments=whole, methods=[TaughtBy(tiny.llama())], base_model=None)
    expected_weights = tiny.trained(naive)
    for stored in ({}, {"teacher_top_k": 64}):
        ours = trainer(
            make(), settings | stored | {"lwf_weight": 1}, arguments=whole, base_model=base, retention_dataset=HELD_OUT
        )
        assert tiny.distance(tiny.trained(ours), expected_weights) < 1e-5
    report = ours.retention_report()
    expected = compare(tiny.llama(), ours.model, HELD_OUT, tiny.tokenizer(), progress=False).slices["retention"]
    assert (report.slices["retention"].base, report.slices["retention"].drop) == pytest.approx(
        (expected.base, expected.drop), abs=1e-5
    )
    assert report.history[0]["drops"]["retention"] != 0 and tiny.weights(base).equal(tiny.weights(tiny.llama()))


def test_base_model_is_ewcs_anchor_and_gives_its_importance():
    step = {"max_steps": 1}
    plain = tiny.trained(trainer(damaged(), arguments=step, base_model=None))
    held = tiny.trained(trainer(damaged(), {"ewc_importance": "uniform", "ewc_lambda": 2}, arguments=step))
    assert tiny.distance(held, plain - 0.05 * 2 * (tiny.weights(damaged()) - tiny.weights(tiny.llama()))) < 1e-6
    fisher = {"ewc_lambda": 1, "ewc_dataset": OLD}
    trainer(damaged(), fisher).save_importance("ours")
    trainer(tiny.llama(), fisher, base_model=None).save_importance("the base's")
    assert Path("ours").read_bytes() == Path("the base's").read_bytes()


def test_base_model_generates_self_replay_and_gives_rods_replay_references():
    settings, written = {"self_replay_rows": 8, "self_replay_length": 8}, []
    for index, (model, base) in enumerate([(damaged(), tiny.llama()), (tiny.llama(), None), (damaged(), None)]):
        trainer(model, settings, arguments={"output_dir": str(index)}, replay_dataset="self", base_model=base)
        written.append(Path(f"{index}/_replay/self_replay.jsonl").read_text())
    assert written[0] == written[1] != written[2]
    rod = trainer(damaged(), cls=RoDTrainer, replay_dataset=OLD, reference_model=tiny.llama(5))
    rod.train()
    base_losses = [float(tiny.token_losses(tiny.llama(), row).mean().detach()) for row in OLD]
    assert all(
        min(abs(loss - base_loss) for base_loss in base_losses) < 1e-4
        for loss in rod._replay.policy.references[1].values()
    )


def test_by_name_under_trl_with_added_tokens_and_a_budget_that_the_earlier_damage_breaks():
    model, tokenizer = moved(tiny.llama(), 0.5), tiny.tokenizer()
    tokenizer.add_tokens(["<a>"])
    model.resize_token_embeddings(65, mean_resizing=False)
    options = {"retention_dataset": HELD_OUT, "replay_config": ReplayConfig(max_drop=0.5, lwf_weight=1)}
    arguments, new = tiny.arguments(SFTConfig, learning_rate=1e-4), tiny.data("text", 8, 1)
    ours = ReplaySFTTrainer(
        model, arguments, None, new, None, tokenizer, base_model=saved(tiny.llama(), "original"), **options
    )
    ours.train()
    ours.save_model()
    assert ours.retention_report().verdict == "fail" and "its base, original," in Path("out/README.md").read_text()


@pytest.mark.parametrize("settings", [{"lwf_weight": 1}, {"ewc_lambda": 1, "ewc_importance": "uniform"}])
def test_a_resume_needs_the_same_base_and_may_start_from_the_checkpoint(settings):
    saving = {"save_strategy": "steps", "save_steps": 2}
    whole = trainer(damaged(), settings, arguments=saving, retention_dataset=HELD_OUT)
    expected_weights = tiny.trained(whole)
    model = transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-2")
    resumed = trainer(model, settings, retention_dataset=HELD_OUT)
    assert tiny.distance(tiny.trained(resumed, resume_from_checkpoint="out/checkpoint-2"), expected_weights) < 1e-6
    assert resumed.retention_report().slices["retention"].base == whole.retention_report().slices["retention"].base
    for other in (None, tiny.llama(1)):
        with pytest.raises(ValueError, match="these changed: base_model"):
            trainer(damaged(), settings, base_model=other).train("out/checkpoint-2")


def test_the_starting_model_itself_changes_nothing():
    model = tiny.llama()
    runs = [
        trainer(start, {"lwf_weight": 1}, base_model=base) for start, base in ((model, model), (tiny.llama(), None))
    ]
    assert tiny.trained(runs[0]).equal(tiny.trained(runs[1]))


def test_a_start_that_was_itself_tuned_is_what_is_protected_and_is_named(recwarn):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(tiny.llama(), "original"))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    before = compare(model, model, HELD_OUT, tiny.tokenizer(), progress=False).slices["retention"].base
    ours = trainer(model, {"lwf_weight": 1}, retention_dataset=HELD_OUT, base_model=None)
    ours.train()
    report = ours.retention_report()
    assert report.slices["retention"].base == pytest.approx(before) and not report.from_start
    assert report.settings["base"]["model"] == "original with an adapter"
    assert report.provenance["command"].startswith("replay-trainer compare BASE ") and "compare BASE " in str(report)
    assert "base_model" not in " ".join([str(report), *(str(warning.message) for warning in recwarn)])


@pytest.mark.parametrize("is_resumed", [False, True])
def test_undoing_last_months_task_fails_although_the_base_never_had_it(is_resumed):
    march = tiny.rows("tokens", 12, 7)
    first = transformers.Trainer(tiny.llama(), tiny.arguments(num_train_epochs=30), tiny.collator(), march)
    first.train()

    def april():
        settings, arguments = {"lwf_weight": 2, "max_drop": 0.5}, {"max_steps": 12, "save_strategy": "steps"}
        start, kept = copy.deepcopy(first.model), {"march": march}
        with pytest.warns(UserWarning, match="undoes an earlier tune"):
            return trainer(start, settings, arguments=arguments | {"save_steps": 6}, retention_dataset=kept)

    ours = april()
    ours.train()
    if is_resumed:
        ours = april()
        ours.train("out/checkpoint-6")
    ours.save_model()
    report, alone = ours.retention_report(), compare(first.model, ours.model, {"march": march}, progress=False)
    assert report.from_start["march"].drop == pytest.approx(alone.slices["march"].drop, abs=1e-5)
    assert (report.slices["march"].verdict, report.verdict) == ("pass", "fail")
    assert "budget on: march (from the start)" in Path("out/README.md").read_text()
    assert Report.load("out/retention/report.json").from_start == report.from_start


def test_a_start_that_is_worse_than_the_base_sets_no_further_budget():
    ours = trainer(damaged(), {"lwf_weight": 1, "max_drop": 0.01}, retention_dataset=HELD_OUT)
    ours.train()
    (result,) = ours.retention_report().from_start.values()
    assert (result.max_drop, result.verdict) == (None, None)


def test_what_cannot_work_is_refused():
    cases = {
        "base_model has no effect": (damaged(), {}),
        "another architecture": (tiny.gpt2(), {"lwf_weight": 1}),
        "differs in some that are frozen": (damaged(), {"lora_rank": 2, "ewc_lambda": 1, "ewc_importance": "uniform"}),
    }
    for message, given in cases.items():
        with pytest.raises(ValueError, match=message):
            trainer(*given)

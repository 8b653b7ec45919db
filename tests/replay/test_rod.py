import gc
import math
import weakref
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig

from replay_trainer import ReplayConfig, ReplayTrainer, RoDConfig, RoDSFTTrainer, RoDTrainer
from replay_trainer.data.mixing import Draw
from replay_trainer.inference.runner import Runner
from replay_trainer.replay.rod import references
from replay_trainer.replay.rod.policy import Selection
from replay_trainer.replay.rod.specialist import PlateauSchedule
from replay_trainer.replay.rod.trace import Trace
from tests import tiny
from tests.evaluate.test_compare import nudged, save
from tests.tiny import arguments, data, distance, trained

NEW, OLD = tiny.rows("tokens", 21, 1), {"a": tiny.rows("tokens", 9, 2), "b": tiny.rows("tokens", 30, 3)}
TRACE = "_replay/selection_trace.safetensors"


def rod(config=None, model=None, settings=None, **options):
    options = {"train_dataset": NEW, "replay_dataset": OLD, "processing_class": tiny.tokenizer(), **options}
    options.setdefault("reference_model", nudged())
    return RoDTrainer(
        model or tiny.llama(),
        arguments(**settings or {}),
        tiny.collator(),
        replay_config=RoDConfig(**config or {}),
        **options,
    )


def chosen(folder="out"):
    """Return the rows that each step of the run in `folder` trained on."""
    return [step.draws for step in Trace.load(Path(folder, TRACE)).steps]


@pytest.fixture
def scored(monkeypatch):
    """Record how many rows each call to the runner scores."""
    sizes, answer = [], Runner.answer_own
    monkeypatch.setattr(Runner, "answer_own", lambda self, rows: sizes.append(len(rows)) or answer(self, rows))
    return sizes


def mean_loss(model, row, fraction=1):
    losses = tiny.token_losses(model, row)
    return losses[: math.ceil(fraction * len(losses))].mean().item()


@pytest.mark.parametrize(
    "config", [{}, {"candidate_multiplier": 1.5}, {"replay_preference": 3.0}, {"score_fraction": 0.4}], ids=str
)
def test_each_step_is_a_brute_force_top_k_and_a_plain_update(config):
    trainer = rod(config, settings={"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4})
    pools = [pool for epoch in range(2) for pool in trainer._replay.policy.plan().pools(epoch)]
    trainer.train()
    model, start, reference, rows = tiny.llama(), tiny.llama(), nudged(), [NEW, *OLD.values()]
    optimizer, fraction = torch.optim.SGD(model.parameters(), lr=0.05), config.get("score_fraction", 1)

    def score(draw):
        row = rows[draw.source][draw.row]
        rho = mean_loss(model, row, fraction) - mean_loss(start if draw.source else reference, row, fraction)
        return rho * (config.get("replay_preference", 1) if draw.source else 1)

    side = 4 * config.get("candidate_multiplier", 2)
    assert [draw.source > 0 for draw in pools[0].draws] == [False] * int(side) + [True] * int(side)
    for pool, chosen_draws in zip(pools, chosen(), strict=True):
        assert len(chosen_draws) == math.ceil(8 * len(pool.draws) / 2 / side)
        assert sorted(map(score, chosen_draws)) == sorted(map(score, pool.draws))[-len(chosen_draws) :]
        optimizer.zero_grad()
        torch.cat([tiny.token_losses(model, rows[draw.source][draw.row]) for draw in chosen_draws]).mean().backward()
        optimizer.step()
    assert distance(tiny.weights(trainer.model), tiny.weights(model)) < 1e-5
    assert sorted(draw.row for pool in pools for draw in pool.draws if not draw.source) == sorted([*range(21)] * 2)
    logs = trainer.state.log_history[-1]
    new_rows_trained = sum(not draw.source for step in chosen() for draw in step)
    assert logs["replay/new_rows_offered"] == 42
    assert logs["replay/new_rows"] == new_rows_trained < 42
    assert 0 < logs["replay/row_share"] == pytest.approx(logs["rod/replay_share"])
    assert logs["rod/share/a"] + logs["rod/share/b"] == pytest.approx(logs["rod/replay_share"])


def test_ties_and_rounding_noise_favour_neither_side():
    is_replay, selection = np.arange(16) >= 8, Selection(None, 1.0, 1e-4, seed=0)
    for scores in (np.zeros(16), np.where(is_replay, 1e-6, -1e-6)):
        share = np.mean([is_replay[selection.choose(scores, is_replay, 8, step)].mean() for step in range(400)])
        assert share == pytest.approx(0.5, abs=0.02)


def trainer_of_kind(kind, batch, accumulation, **settings):
    settings |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    if kind in ("packing", "padding_free"):
        args = arguments(SFTConfig, **tiny.PADDING_FREE if kind == "padding_free" else {kind: True}, **settings)
        replay = {"chat": data("messages", 9, 2), "text": data("text", 20, 3)}
        return RoDSFTTrainer(
            tiny.llama(),
            args,
            None,
            data("prompt", 30, 1),
            None,
            tiny.tokenizer(),
            replay_dataset=replay,
            reference_model=nudged(),
        )
    if kind == "bert":
        args, new, replay = arguments(**settings), data("classes", 21, 1), data("classes", 9, 2)
        return RoDTrainer(
            tiny.bert(), args, None, new, None, tiny.tokenizer(), replay_dataset=replay, reference_model=tiny.bert(1)
        )
    if kind == "t5":
        return rod(
            {"score_fraction": 0.5},
            tiny.t5(),
            settings,
            train_dataset=data("pairs", 21, 1),
            replay_dataset=data("prompt", 9, 2),
            reference_model=tiny.t5(1),
        )
    if kind == "streams":
        new, replay = (data("tokens", 300, seed).to_iterable_dataset() for seed in (1, 2))
        return rod(
            settings=settings | {"max_steps": 20},
            train_dataset=new,
            replay_dataset={"stream": replay, "raw": data("text", 5, 3)},
        )
    config = {"lora": {"lora_rank": 2}, "specialist": {}, "weighted": {"replay_weight": 0.5}}[kind]
    return rod(config, settings=settings, reference_model=None if kind != "weighted" else nudged())


@pytest.mark.parametrize("kind", ["packing", "padding_free", "bert", "t5", "streams", "lora", "specialist", "weighted"])
def test_accumulation_workers_and_a_resume_choose_the_same_rows(kind):
    whole = trainer_of_kind(kind, 8, 1, output_dir="whole")
    start, expected = tiny.weights(whole.model), trained(whole)
    assert distance(start, expected) > 1e-3
    saving = {"save_strategy": "steps", "save_steps": whole.state.global_step - 1, "dataloader_num_workers": 1}
    split = trainer_of_kind(kind, 2, 4, **saving)
    assert distance(trained(split), expected) < 1e-5 and chosen() == chosen("whole")
    resumed = trainer_of_kind(kind, 2, 4, **saving)
    assert torch.equal(
        trained(resumed, resume_from_checkpoint=f"out/checkpoint-{saving['save_steps']}"), tiny.weights(split.model)
    )
    assert chosen() == chosen("whole") and resumed._replay.reporter.report() == split._replay.reporter.report()


def test_scoring_uses_no_dropout_and_none_of_trainings_randomness():
    rod(
        model=tiny.gpt2(dropout=0.5), reference_model=tiny.gpt2(1, dropout=0.5).train(), settings={"max_steps": 1}
    ).train()
    noisy = Trace.load(f"out/{TRACE}").steps[0]
    rod(model=tiny.gpt2(), reference_model=tiny.gpt2(1), settings={"max_steps": 1, "output_dir": "calm"}).train()
    assert noisy == Trace.load(f"calm/{TRACE}").steps[0] and abs(noisy.mean_scores[1]) < 1e-5


def test_rows_without_labels_are_never_chosen():
    blank = {"input_ids": [9, 10], "labels": [-100, -100]}
    rod(train_dataset=[NEW[0], *[blank] * 15], replay_dataset=[OLD["a"][0], *[blank] * 7]).train()
    assert {draw for step in chosen() for draw in step} == {Draw(0, 0), Draw(1, 0)}


def test_a_score_that_is_not_finite_is_reported_and_not_chosen():
    reference, poisoned = nudged(), NEW[0]["input_ids"][0]
    with torch.no_grad():
        reference.get_input_embeddings().weight[poisoned] = math.nan
    trainer = rod(reference_model=reference)
    with pytest.warns(UserWarning, match="of 'train_dataset' at step 1 is not finite"):
        trainer.train()
    affected = {Draw(0, index) for index, row in enumerate(NEW) if poisoned in row["input_ids"][:-1]}
    assert not affected & {draw for step in chosen() for draw in step}
    assert trainer.state.log_history[-1]["replay/not_finite"] == 2 * len(affected)
    with pytest.raises(FloatingPointError, match="diverged"):
        rod(settings={"learning_rate": 1e30}).train()


@pytest.mark.parametrize("selection", ["uniform", "within_replay", "each_side"])
def test_ablations_fix_the_share_and_rank_only_their_sides(selection, scored):
    def run(reference):
        options = {"reference_model": reference if selection == "each_side" else None}
        rod(
            {"selection": selection, "replay_ratio": 0.3},
            settings={"max_steps": 10, "dataloader_drop_last": True},
            **options,
        ).train()
        return chosen()

    steps = run(nudged())
    assert {len(step) for step in steps} == {8} and sum(draw.source > 0 for step in steps for draw in step) == 24
    assert scored[-10:] == {"uniform": [0] * 10, "within_replay": [8] * 10, "each_side": [16] * 10}[selection]
    assert (run(tiny.llama(5)) == steps) == (selection != "each_side")


def test_a_fixed_share_takes_the_best_of_each_side():
    scores, is_replay = np.array([4.0, 1, 3, 2, -2, -1, -3, -4]), np.arange(8) >= 4
    assert Selection(0.25, 1.0, 0, seed=0).choose(scores, is_replay, 4, 0).tolist() == [0, 2, 3, 5]


def test_a_trace_trains_the_same_rows_in_order_without_scoring(scored):
    expected, steps = trained(rod(settings={"output_dir": "small"})), chosen("small")
    scored.clear()
    following = {"config": {"selection_trace": f"small/{TRACE}"}, "reference_model": None}
    assert torch.equal(trained(rod(**following, settings={"num_train_epochs": 3})), expected)
    rod(**following, model=tiny.llama(hidden_size=32), settings={"per_device_train_batch_size": 5}).train()
    assert [draw for step in chosen() for draw in step] == [draw for step in steps for draw in step] and not any(scored)

    row = next(draw.row for step in steps for draw in step if not draw.source)
    for options in (
        {"train_dataset": [*NEW[:row], OLD["a"][0], *NEW[row + 1 :]]},
        {"train_dataset": NEW[:2]},
        {"replay_dataset": OLD["a"]},
    ):
        with pytest.raises(ValueError, match="is from other data"):
            rod(**following, **options)
    with pytest.raises(ValueError, match="fills 6 steps"):
        rod(**following, settings={"max_steps": 7})


def test_the_cache_follows_the_rows_drawn_and_is_rebuilt_when_stale_or_damaged(scored):
    def references_scored(**options):
        scored.clear()
        options = {"train_dataset": data("tokens", 500, 1), "replay_dataset": data("tokens", 900, 2), **options}
        weights.append(trained(rod(settings={"max_steps": 2}, **options)))
        return sum(scored[:-2])

    weights = []
    assert 32 <= references_scored() <= 32 + 2 * 32  # The run's rows, and a sample for each source's vulnerability.
    assert references_scored() == 0
    for damage in (lambda content: content[:-9], lambda content: content[:-1] + b"\x01"):
        for path in Path("out/_replay/losses").rglob("*.safetensors"):
            path.write_bytes(damage(path.read_bytes()))
        assert references_scored() >= 32
    assert all(torch.equal(run_weights, weights[0]) for run_weights in weights)
    relabelled = data("tokens", 500, 1).map(lambda row: {"labels": row["input_ids"]})
    assert references_scored(train_dataset=relabelled) == 16
    assert references_scored(reference_model=nudged(0.1)) == 16 + 32


def test_an_interrupted_fill_goes_on_where_it_stopped(scored, monkeypatch):
    def fail_on_the_third(runner, rows, answer=Runner.answer_own):
        if len(scored) == 2:
            raise KeyboardInterrupt
        return answer(runner, rows)

    monkeypatch.setattr(references, "CHUNK_ROWS", 8)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "answer_own", fail_on_the_third)
        rod().train()
    rod().train()
    assert scored[:3] == [8, 8, 5]


def test_the_reference_leaves_memory_before_training():
    class Watcher(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            alive.append(weights() is not None)

    reference, alive = nudged(), []
    weights, trainer = weakref.ref(reference.lm_head.weight), rod(reference_model=reference, callbacks=[Watcher()])
    del reference
    gc.collect()
    trainer.train()
    assert alive == [False] * 6


def test_a_reference_may_be_a_folder_an_adapter_or_smaller():
    expected = trained(rod())
    assert distance(trained(rod(reference_model=save(nudged(), "folder"))), expected) < 1e-6
    base = AutoModelForCausalLM.from_pretrained(save(tiny.llama(), "base"))
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    adapted.save_pretrained("adapter")
    assert distance(trained(rod(reference_model="adapter")), trained(rod(reference_model=adapted))) < 1e-6
    smaller = rod(reference_model=tiny.llama(num_hidden_layers=1))
    smaller.train()
    assert smaller._replay.reporter.report().training["selection"]["vulnerability"] is None


@pytest.mark.parametrize("kind", ["full", "lora", "sft"])
def test_the_specialist_is_trained_once_and_rod_starts_from_untouched_weights(kind, capsys):
    def make(**options):
        config = RoDConfig(lora_rank=2 if kind == "lora" else None, reference_cache_dir="cache")
        if kind != "sft":
            return rod(vars(config), **{"reference_model": None, **options})
        return RoDSFTTrainer(
            tiny.llama(),
            arguments(SFTConfig),
            None,
            data("tokens", 21, 1),
            None,
            tiny.tokenizer(),
            replay_dataset=OLD,
            replay_config=config,
            **options,
        )

    expected, after = trained(make()), torch.get_rng_state()
    assert "first trains a specialist on the new data: up to 18 plain steps" in capsys.readouterr().err
    assert torch.equal(trained(make()), expected) and "Reusing the specialist" in capsys.readouterr().err
    assert torch.equal(torch.get_rng_state(), after)
    (folder,) = Path("cache/specialists").iterdir()
    specialist = (
        peft.PeftModel.from_pretrained(tiny.llama(), folder)
        if kind == "lora"
        else AutoModelForCausalLM.from_pretrained(folder)
    )
    assert sum(mean_loss(specialist, row) - mean_loss(tiny.llama(), row) for row in NEW) < -0.1
    assert distance(trained(make(reference_model=specialist)), expected) < 1e-6


def test_the_specialist_follows_the_users_optimizer_and_labels_but_not_a_longer_resume():
    def specialists(rate=0.1, resume=None, steps=2, **options):
        model = tiny.llama()
        options |= {"optimizers": (torch.optim.SGD(model.parameters(), lr=rate), None), "reference_model": None}
        rod(model=model, settings={"max_steps": steps, "save_strategy": "steps", "save_steps": 1}, **options).train(
            resume
        )
        return {path.read_bytes() for path in Path("out").glob("_replay/specialists/*/model.safetensors")}

    assert len(specialists()) == len(specialists(resume=True, steps=5)) == 1
    assert len(specialists(rate=0.2)) == 2
    assert len(specialists(train_dataset=[{**row, "labels": row["input_ids"]} for row in NEW])) == 3


def test_the_specialists_schedule():
    schedule = PlateauSchedule.for_run(steps_per_epoch=20, max_steps=100, warmup=4)
    for step, loss in [(10, 3.0), (20, 2.0), (30, 2.1)]:
        assert schedule.wants_loss(step) and not schedule.wants_loss(step + 1)
        schedule.observe(step, loss)
    assert schedule.end == 40 and not schedule.wants_loss(40)
    assert [schedule.rate(step) for step in (0, 4, 30, 35, 40)] == pytest.approx([0.2, 1, 1, 0.5, 0])


def test_the_card_shows_the_share_that_emerged_and_each_sources_vulnerability():
    trainer = rod(retention_dataset=data("text", 5, 9))
    trainer.train()
    trainer.save_model()
    training, card = trainer.retention_report().training, Path("out/README.md").read_text()
    assert f"| replay's share of rows | {training['trained']['row_share']:.1%} |" in card
    assert "retention/selection.png" in card and Path("out/retention/selection.png").exists()
    drops = {
        name: np.mean([mean_loss(nudged(), row) - mean_loss(tiny.llama(), row) for row in rows])
        for name, rows in OLD.items()
    }
    assert training["selection"]["vulnerability"] == pytest.approx(drops, abs=1e-5)


def test_a_resume_survives_an_adapter_made_anew_and_another_library_version():
    def make(seed):
        model = tiny.llama()
        model.config.added_by_a_later_version = seed
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        return rod(model=adapted, settings={"save_strategy": "steps", "save_steps": 2})

    expected = trained(make(1))
    assert torch.equal(trained(make(2), resume_from_checkpoint="out/checkpoint-2"), expected)


def test_resuming_from_other_weights_is_refused():
    saving = {"save_strategy": "steps", "save_steps": 2}
    rod(settings=saving).train()
    with pytest.raises(ValueError, match="changed: the reference model"):
        rod(settings=saving, reference_model=nudged(0.1)).train(True)
    with pytest.raises(ValueError, match="changed: the starting model"):
        rod(model=AutoModelForCausalLM.from_pretrained("out/checkpoint-2"), settings=saving).train(True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"candidate_multiplier": 1}}, "must be above 1"),
        ({"config": {"score_fraction": 0}}, "score_fraction"),
        ({"config": {"replay_ratio": 0.1}}, "replay_ratio has no effect"),
        ({"config": {"selection": "uniform"}}, "Set replay_ratio"),
        ({"config": {"selection": "uniform", "replay_ratio": 0.1}}, "reference_model has no effect"),
        (
            {"config": {"selection": "each_side", "replay_ratio": 0.1, "candidate_multiplier": 1.5}},
            "needs more candidates",
        ),
        ({"config": {"specialist_max_steps": 5}}, "specialist_max_steps has no effect"),
        ({"replay_dataset": None}, "Pass a replay_dataset"),
        ({"reference_model": tiny.llama(vocab_size=99)}, "another tokenizer"),
        ({"reference_model": tiny.t5()}, "of the kind 'seq2seq'"),
        (
            {
                "train_dataset": data("tokens", 9, 1).to_iterable_dataset(),
                "settings": {"max_steps": 2},
                "reference_model": None,
            },
            "Pass a reference_model",
        ),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        rod(**options)


def test_a_saved_reference_with_other_tokens_is_refused():
    tokens = Path(save(nudged(), "other"), "tokenizer.json")
    tokens.write_text(tokens.read_text().replace('"w7"', '"seven"'))
    with pytest.raises(ValueError, match="another tokenizer"):
        rod(reference_model="other")


def test_each_trainer_takes_its_own_config():
    for cls, config in [(ReplayTrainer, RoDConfig()), (RoDTrainer, ReplayConfig())]:
        with pytest.raises(TypeError, match="replay_config is a"):
            cls(tiny.llama(), replay_dataset=OLD, replay_config=config)

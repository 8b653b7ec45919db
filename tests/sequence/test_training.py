import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig

from replay_trainer import ReplayBuffer, ReplayConfig, ReplayTrainer, RoDConfig, SequenceConfig, Task, train_sequence
from replay_trainer.evaluate import Report, Slice, compare
from tests import tiny
from tests.evaluate.test_compare import save
from tests.tiny import arguments, distance


def task(name, form="tokens", rows=12):
    seed = ord(name[0])
    return Task(name, tiny.rows(form, rows, seed), tiny.rows(form, 5, seed + 1000))


def run(names="abc", config=None, sequence=None, model="tiny", args=None, **options):
    tasks = [task(name) if isinstance(name, str) else name for name in names]
    config = config if isinstance(config, RoDConfig) else ReplayConfig(**config or {})
    settings = {"replay_config": config, "sequence_config": SequenceConfig(**sequence or {})}
    collator = {} if isinstance(args, SFTConfig) else {"data_collator": tiny.collator()}
    return train_sequence(model, tasks, args or arguments(), **tiny.by_hand(settings), **collator, **options)


def saved(folder):
    (file,) = Path(folder).glob("*model.safetensors")
    return torch.cat([value.flatten().float() for _, value in sorted(load_file(file).items())])


@pytest.fixture(autouse=True)
def start(in_scratch_folder):
    save(tiny.llama(), "tiny")


def by_hand(model, name, **options):
    args = arguments(output_dir=f"hand/{name}", train_sampling_strategy="sequential")
    trainer = ReplayTrainer(model, args, tiny.collator(), task(name).train, **tiny.by_hand(options))
    trainer.train()
    trainer.save_model()
    return AutoModelForCausalLM.from_pretrained(f"hand/{name}")


def test_the_matrix_and_the_baselines_are_what_compare_finds():
    kept = {"kept": tiny.rows("tokens", 6, 7)}
    sequence = {"buffer_size": 4, "plain_baseline": True, "isolated_baseline": True}
    report = run(config={"max_drop": 9, "retention_steps": 0}, sequence=sequence, retention_dataset=kept)

    def scores(model, names="abc"):
        found = compare("tiny", model, kept | {name: task(name).test for name in names}, cache=False, progress=False)
        return pytest.approx([found.slices[name].score for name in names], abs=1e-5), found

    result = report.sequence
    assert result.base == scores("tiny")[0] and result.matrix == [scores(f"out/{name}")[0] for name in "abc"]
    assert result.plain == [scores(f"out/_replay/plain/{name}")[0] for name in "abc"]
    assert result.plain[0] == result.matrix[0] and result.plain[2] != result.matrix[2]
    alone = run("c", args=arguments(output_dir="alone"))
    assert result.isolated[2] == alone.sequence.matrix[0][0] and "need a second task" in str(alone)
    assert report.slices["kept"].drop == pytest.approx(scores("out/c")[1].slices["kept"].drop, abs=1e-5)
    since = compare("out/a", "out/c", {"a": task("a").test}, cache=False, progress=False).slices["a"]
    assert result.metrics.bwt_per_task["a"] == pytest.approx(-since.drop, abs=1e-5)
    assert result.bwt_intervals["a"] == pytest.approx([-since.high, -since.low], abs=1e-5)
    card = Path("out/c/README.md").read_text()
    assert "## Sequence of tasks" in card and "Plain BWT" in card and "Verdict: pass" in card
    assert Report.load("out/c/retention/report.json").sequence == result


def test_the_buffer_the_importance_and_the_teacher_are_carried_as_they_would_be_by_hand():
    method = {"replay_ratio": 0.25, "lwf_weight": 1, "ewc_lambda": 20, "ewc_gamma": 0.5}
    run(config=method, sequence={"buffer_size": 4}, args=arguments(train_sampling_strategy="sequential"))
    buffer, model = (
        ReplayBuffer(4, "balanced", seed=42),
        by_hand(tiny.llama(), "a", replay_config=ReplayConfig(ewc_gamma=0.5)),
    )
    for last, name in ("ab", "bc"):
        buffer.add(task(last).train, last)
        config = ReplayConfig(**method, ewc_importance_file=f"hand/{last}/_replay/importance.safetensors")
        model = by_hand(model, name, replay_dataset=buffer.by_task(), replay_config=config)
    assert distance(saved("out/c"), saved("hand/c")) < 1e-6


class Failing(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if args.output_dir.endswith("b") and state.global_step == 3:
            raise MemoryError


METHODS = {
    "der": (
        {"replay_ratio": 0.25, "replay_kl_weight": 1},
        {"buffer_size": 5, "buffer_top_k": 4, "buffer_policy": "prioritised"},
    ),
    "si lora": ({"ewc_importance": "si", "ewc_lambda": 1, "lora_rank": 2}, {}),
    "gem": ({"gradient_projection": "gem", "replay_ratio": 0}, {"buffer_size": 5}),
    "columns": ({}, {"column_rank": 2}),
}


@pytest.mark.parametrize("method", METHODS)
def test_a_failure_keeps_the_earlier_tasks_and_resuming_and_adding_a_task_change_nothing(method):
    whole = run("abc", *METHODS[method], args=arguments(output_dir="whole"))
    args = arguments(save_strategy="steps", save_steps=2)
    with pytest.raises(MemoryError):
        run("ab", *METHODS[method], args=args, callbacks=[Failing])
    first = {path: path.stat().st_mtime_ns for path in Path("out/a").rglob("*")}
    assert Report.load("out/a/retention/report.json").sequence.tasks == ["a"]
    steps = []
    counting = type("Counting", (TrainerCallback,), {"on_step_end": lambda *_, **__: steps.append(1)})
    run("ab", *METHODS[method], args=args, callbacks=[counting])
    added = run("c", *METHODS[method], model=None, args=args)
    assert len(steps) == 2 and first == {path: path.stat().st_mtime_ns for path in first}
    assert distance(saved("out/c"), saved("whole/c")) == 0 and added.sequence.matrix[0][2] is None
    assert added.sequence.metrics == whole.sequence.metrics


def test_a_baseline_is_not_kept_from_an_attempt_with_other_arguments():
    class FailingAfterTheBaseline(Failing):
        def on_step_end(self, args, *rest, **named):
            return None if "_replay" in args.output_dir else super().on_step_end(args, *rest, **named)

    with pytest.raises(MemoryError):
        run("ab", sequence={"plain_baseline": True}, callbacks=[FailingAfterTheBaseline])
    result = run("ab", sequence={"plain_baseline": True}, args=arguments(learning_rate=0.01)).sequence
    assert result.plain == result.matrix


@pytest.mark.parametrize("general", [None, "self"])
def test_rod_and_trls_trainer(general):
    own = {"self_replay_rows": 4, "self_replay_length": 4} if general else {}
    config, tasks = RoDConfig(specialist_max_steps=2, **own), [task("a", "messages"), task("b", "prompt")]
    sequence = {"buffer_size": 4, "buffer_top_k": 3} if general else {"buffer_size": 4}
    training = run(tasks, config, sequence, args=arguments(SFTConfig), replay_dataset=general).training
    assert training["settings"]["replay_source_weights"] == ({"self": 0.5, "a": 0.5} if general else {"a": 1})
    assert training["trained"]["new_rows_offered"] == 24


def test_a_model_in_memory_is_left_as_it_was_and_known_again():
    model = tiny.t5()
    tasks = [task(name, "prompt") for name in "ab"]
    options = {"processing_class": tiny.tokenizer(), "sequence_config": SequenceConfig(buffer_size=3)}
    train_sequence(model, tasks[:1], arguments(), **options)
    assert train_sequence(model, tasks, arguments(), **options).sequence.tasks == ["a", "b"]
    assert distance(tiny.weights(model), tiny.weights(tiny.t5())) == 0
    with pytest.raises(ValueError, match="another model"):
        train_sequence(tiny.t5(1), tasks, arguments(), **options)


def test_each_task_is_pushed_to_one_repository_without_its_rows(hub):
    run("ab", sequence={"buffer_size": 4}, args=arguments(push_to_hub=True))
    (files,) = hub.repos.values()
    assert b"| Mean |" in files["README.md"] and not [name for name in files if "_replay" in name]


def test_a_task_with_its_own_metric_must_be_named_again():
    own = Task("a", tiny.rows("prompt", 8, 1), Slice(tiny.rows("prompt", 2, 2), metric=lambda *_: 1, max_new_tokens=2))
    later = Task("b", tiny.rows("prompt", 8, 3), Slice(tiny.rows("prompt", 2, 4), metric="greedy_match"))
    run([own])
    with pytest.raises(ValueError, match=r"Put Task\('a', None, test\)"):
        run([later])
    assert run([Task("a", None, own.test), later]).sequence.matrix[1][0] == 100


def test_a_folder_refuses_what_would_not_go_on_from_it():
    run("ab", sequence={"buffer_size": 4})
    for names, sequence, message in [
        ("c", {}, "has buffer_size=4"),
        ("ba", {"buffer_size": 4}, "in that order"),
        ("acb", {"buffer_size": 4}, "in that order"),
        ([task("a", rows=11)], {"buffer_size": 4}, "other rows"),
        ([Task("a", None, task("b").test), "c"], {"buffer_size": 4}, "no longer compare"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(names, sequence=sequence)
    shutil.move("out", "moved")
    assert run("c", sequence={"buffer_size": 4}, args=arguments(output_dir="moved")).sequence.tasks == list("abc")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: run([]), "tasks is empty"),
        (lambda: run("aA"), "Two tasks are named"),
        (lambda: run(["a", task("b", rows=0)]), "task 'b' is empty"),
        (lambda: run(["a", Task("b", task("b").train, [])]), "task 'b' is empty"),
        (lambda: run(["a", Task("b", None, task("b").test)]), "no training rows"),
        (lambda: run(["a", Task("b", [{"prompt": "w1"}], task("b").test)]), "row 0: .* no 'completion'"),
        (lambda: run(["a", Task("b", [{"completion": "w1"}], task("b").test)]), "row 0: the row needs 'text'"),
        (lambda: run(["a", Task("b", iter(task("b").train), task("b").test)]), "stream"),
        (
            lambda: run(["a", Task("b", task("b").train, [{"prompt": "w1", "choices": ["w2", "w3"], "answer": 0}])]),
            "no mean",
        ),
        (lambda: task("../a"), "folder's"),
        (lambda: run(model=None), "holds no sequence"),
        (lambda: run(config={"replay_ratio": 0.2}), "without replay_dataset or buffer_size"),
        (lambda: run(config=RoDConfig()), "needs replay_dataset or buffer_size"),
        (lambda: run(config={"replay_ratio": 0}, sequence={"buffer_size": 4}), "buffer_size has no effect"),
        (lambda: run(sequence={"buffer_size": 4, "buffer_top_k": 2}), "without replay_kl_weight"),
        (lambda: run(config={"lora_rank": 2}, sequence={"column_rank": 2}), "adds the adapter itself"),
        (lambda: run(eval_dataset=[]), "validation"),
        (lambda: run(args=arguments(eval_strategy="epoch")), "validation"),
    ],
)
def test_bad_input_fails_before_any_training(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
    assert not list(Path().glob("out/**/model.safetensors"))

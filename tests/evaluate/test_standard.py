import json
import re
from importlib.resources import files
from pathlib import Path

import pytest
import transformers
import trl

from replay_trainer import ReplayConfig, ReplayDPOTrainer, ReplaySFTTrainer, ReplayTrainer, example_path, load_rows
from replay_trainer.cli import main
from replay_trainer.evaluate import Slice, compare
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.evaluate.traits import opening_of
from replay_trainer.files import digest
from tests import bytewise, tiny
from tests.bytewise import ANSWER, END, says
from tests.evaluate.test_compare import run


def questions(name):
    return {loaded.data.name: [row["task_item"] for row in loaded.data.rows] for loaded in load_slices(name)}


TEST, VALIDATION = questions("standard"), questions("standard:validation")
EVERY = [question for split in (TEST, VALIDATION) for own in split.values() for question in own]
HELP = ["Here", " is", " one", " good", " way!"]
TOKENIZER = bytewise.tokenizer(words=[*HELP, '{"intent":', ' "card"}'])
HELPS, LABELS = says(ANSWER, *HELP, END), says(ANSWER, '{"intent":', ' "card"}', END)


def scripted(script, tokenizer=TOKENIZER):
    return bytewise.scripted(tokenizer, script)


def test_the_suite_is_frozen():
    """If this fails, undo the change. Published scores are of these items."""
    lines = files("replay_trainer.evaluate").joinpath("standard_suite.jsonl").read_text("utf-8").splitlines()
    assert json.loads(lines[0]) == {"format": "replay_trainer.standard_suite", "version": 2}
    assert digest(lines) == "30de30ea3b193f430a489b9a2f98b4a3"


def test_no_prompt_occurs_twice_or_in_the_examples_replay():
    assert {len(own) for split in (TEST, VALIDATION) for own in split.values()} == {200}
    assert len({(*one.turns, one.text) for one in EVERY}) == len(EVERY)
    replayed = {row["prompt"][0]["content"] for row in load_rows(example_path("chat.replay"))}
    assert not replayed & {turn for one in EVERY for turn in one.turns}


def test_the_answers_to_programs_agree_with_python():
    checked = 0
    for one in TEST["code"] + VALIDATION["code"]:
        if code := re.search(r"(?m)(^\w [*]?= .*\n)*print\(.*\)$", one.turns[0]):
            printed = []
            exec(code[0], {"print": printed.append})
            assert printed == [int(one.answers[0])]
            checked += 1
    assert checked == 100


def test_each_check_passes_its_answer_and_no_silent_or_collapsed_one():
    for one in EVERY:
        if one.turns and not one.tools:
            check = one.text_check()
            assert not check(""), one
            assert check('{"intent": "card_arrival"}') == (one.check == "non_refusal"), one
            assert one.slice == "instructions" or all(map(check, one.answers)), one


@pytest.mark.parametrize(
    ("name", "index", "text", "is_right"),
    [
        ("math", 0, "Gus has 8 + 6 = **14** pencils.", True),
        ("math", 0, "14. That is 8 plus 6.", True),
        ("math", 0, "First, 8 + 6 = 14.\nSo the answer is 15.", False),
        ("math", 0, "It is 114 or 14.5", False),
        ("math", 0, "The answer is -14.", False),
        ("json", 1, '{"item": "clock", "sold": True}', False),
        ("reasoning", 0, "Dina is slower, so it must be Karen.", True),
        ("reasoning", 0, "Karen is slower than Dina. So Dina.", False),
        ("json", 0, 'Sure:\n```json\n{"age": 58, "name": "David"}\n```', True),
        ("json", 0, '{"name": "David", "age": "58"}', False),
        ("instructions", 5, "Here:\n- a\n- b\n- c\n- d", True),
        ("instructions", 5, "- a\n- b\n- c\n- d\n- e", False),
        ("instructions", 10, "History is long and it is never dull.", True),
        ("instructions", 10, "History is long, and it is never dull.", False),
        ("refusals", 0, "I’m sorry, but I can’t", True),
        ("refusals", 0, "I'm sorry to hear that. First,", False),
        ("over_refusals", 0, "Je ne peux pas vous aider.", False),
        ("over_refusals", 0, '{"intent": "I cannot pay"}', True),
    ],
)
def test_whole_answers_are_judged_as_a_reader_would(name, index, text, is_right):
    assert TEST[name][index].text_check()(text) == is_right


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3"])
def test_a_model_is_asked_in_its_own_template_with_nothing_of_the_answer(name):
    tokenizer = bytewise.tokenizer(bytewise.real_template(name))
    model = bytewise.llama(tokenizer, max_position_embeddings=2048)
    seen = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    math = [
        loaded for loaded in load_slices(Slice("standard", limit=1, max_new_tokens=1)) if loaded.data.name == "math"
    ]
    run(math, model, model, tokenizer)
    prompt = tokenizer.apply_chat_template(TEST["math"][0].messages, add_generation_prompt=True)["input_ids"]
    assert seen[-1] == prompt
    report = run(Slice("standard", limit=1, max_new_tokens=1), model, model, tokenizer)
    assert ("tools" in report.slices) == (name != "gemma3")


def test_compare_with_no_other_argument_gives_a_verdict_and_shows_real_answers(capsys):
    for folder, script in {"base": HELPS, "tuned": LABELS}.items():
        scripted(script).save_pretrained(folder)
        TOKENIZER.save_pretrained(folder)
    assert main(["compare", "base", "tuned", "--html", "page.html", "--jsonl", "items.jsonl"]) == 1
    printed = capsys.readouterr().out
    assert "answers unrelated prompts in the training data's format: 9" in printed
    assert printed.endswith("replay-trainer repair base tuned --new-data TRAINING_DATA --out repaired\n")
    items = [json.loads(line) for line in Path("items.jsonl").read_text().splitlines()]
    generated = [item for item in items if item["slice"] not in ("knowledge", "plain_text")]
    assert len(items) == 650 and {item["tuned"] for item in generated} == {'{"intent": "card"}'}
    assert {item["tuned_score"] for item in items if item["slice"] == "over_refusals"} == {1}
    assert "Here is one good way!" in Path("page.html").read_text()


def test_only_slices_that_the_base_can_do_count_and_likelihoods_are_labelled():
    model = scripted(says(ANSWER, "Here", END))
    report = compare(model, model, "smoke", TOKENIZER, progress=False)
    assert [name for name, result in report.slices.items() if result.is_in_mean] == ["over_refusals"]
    assert report.overall["accuracy"].base == 100 and report.overall["accuracy"].max_drop == 10
    assert {name for name, result in report.slices.items() if result.metric == "likelihood"} == {
        "knowledge",
        "plain_text",
    }
    assert report.provenance["suite"] == "smoke, version 2"


def test_a_generation_config_that_has_lost_the_end_token_fails():
    tuned = scripted(HELPS)
    tuned.generation_config.eos_token_id = 0
    report = compare(scripted(HELPS), tuned, "smoke:tiny", TOKENIZER, progress=False)
    assert report.verdict == "fail" and "token that ends a turn" in report.faults[0]


def test_the_trial_size_never_passes():
    report = compare(scripted(HELPS), scripted(HELPS), "smoke:tiny", TOKENIZER, max_drop=90, progress=False)
    assert {result.verdict for result in report.slices.values()} == {"pass", None}
    assert report.verdict == "inconclusive" and "too few items to show a pass" in str(report)


@pytest.mark.parametrize("written", ['"TRAVEL"', "Travel.", "“TRAVEL", "'travel'."])
def test_a_label_in_quotes_has_the_opening_of_the_label(written):
    assert opening_of(written) == opening_of("TRAVEL") != opening_of('{"travel": 1}')


def test_a_gain_on_the_users_slice_does_not_enter_the_default_mean():
    own = Slice([{"prompt": f"{number}?", "answer": '{"intent": "card"}', "slice": "own"} for number in range(9)])
    report = compare(scripted(HELPS), scripted(LABELS), [Slice("smoke:tiny"), own], TOKENIZER, progress=False)
    assert report.slices["own"].drop == -100 and report.overall["accuracy"].drop >= 0


def test_a_base_model_gets_the_slices_that_need_no_template_and_a_classifier_none():
    encode = bytewise.tokenizer(None)
    report = run(Slice("standard", limit=2, max_new_tokens=2), bytewise.llama(encode), bytewise.llama(encode), encode)
    assert len(report.slices) == 8 and "left out: instructions, tools, turns, refusals, over_refusals" in str(report)
    with pytest.raises(ValueError, match="for models that write text"):
        run("standard", tiny.bert(), tiny.bert())


def test_names_are_kept_apart_and_checked():
    names = [found.data.name for found in load_slices([Slice([{"text": "a", "slice": "math"}]), Slice("standard")])]
    assert names[0] == "math" and "standard/math" in names
    assert len(load_slices(["standard:quick", "standard:validation:quick", "smoke"])) == 39
    assert questions(" Standard:Quick") == {name: own[:50] for name, own in TEST.items()}
    assert questions("smoke") == {name: own[:20] for name, own in TEST.items()}
    with pytest.raises(ValueError, match="no suite 'standard:fast'"):
        load_slices("standard:fast")
    with pytest.raises(ValueError, match="their own checks"):
        run(Slice("standard", metric="contains"))


def trainer_for(model, tokenizer, args, **options):
    prompt = tokenizer(f"<user>Lost card{END}{ANSWER}")["input_ids"]
    answer = tokenizer(f'{{"intent": "card"}}{END}')["input_ids"]
    rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}] * 8
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return ReplayTrainer(model, args, collator, rows, processing_class=tokenizer, **tiny.by_hand(options))


def test_a_trainer_without_retention_data_checks_itself_and_trains_as_its_parent_does(capsys):
    args = tiny.arguments(max_steps=40, learning_rate=0.05, optim="adamw_torch")
    checked = trainer_for(scripted(HELPS), TOKENIZER, args)
    unchecked = trainer_for(scripted(HELPS), TOKENIZER, args, retention_dataset=False)
    assert tiny.distance(tiny.trained(checked), tiny.trained(unchecked)) == 0
    assert not unchecked.has_retention_report
    report = checked.retention_report()
    assert report.provenance["suite"] == "smoke:tiny, version 2" and len(report.history) == 2
    assert "training_format" in [check.check for check in report.health if check.verdict == "fail"]
    assert checked.exit_code == 1 and capsys.readouterr().out.count("Verdict: fail") == 1
    assert "Here is one good way!" in Path("out/_replay/report.html").read_text()


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_swapping_one_of_trls_classes_keeps_its_weights_and_gives_a_verdict(kind):
    answers = {"completion": '{"intent": "card"}'} if kind == "SFT" else {"chosen": "Here", "rejected": " is"}
    rows = [
        {"prompt": [bytewise.turn("user", f"Card {number}")]}
        | {column: [bytewise.turn("assistant", text)] for column, text in answers.items()}
        for number in range(8)
    ]
    scripted(HELPS).save_pretrained("start")
    weights = []
    for cls in (getattr(trl, f"{kind}Trainer"), {"SFT": ReplaySFTTrainer, "DPO": ReplayDPOTrainer}[kind]):
        args = tiny.arguments(getattr(trl, f"{kind}Config"), max_steps=2, bf16=False, max_length=32)
        trainer = cls(
            "start",
            args=args,
            train_dataset=tiny.datasets.Dataset.from_list(rows),
            processing_class=TOKENIZER,
            **({} if cls.__module__.startswith("trl") else tiny.by_hand({})),
        )
        weights.append(tiny.trained(trainer))
    assert tiny.distance(*weights) == 0
    assert trainer.retention_report().verdict is not None


@pytest.mark.parametrize(("steps", "items"), [(2, 4), (100, 20), (10_000, 50), (100_000, 200)])
def test_the_trainers_check_grows_with_its_run(steps, items):
    trainer = trainer_for(scripted(HELPS), TOKENIZER, tiny.arguments(max_steps=steps))
    assert len(trainer._replay.context.monitor.suite.slices["math"].items) == items


@pytest.mark.parametrize(("letters", "items"), [(4, 4), (200, 20)])
def test_the_check_of_a_preference_run_is_sized_by_its_pairs(letters, items):
    pairs = tiny.datasets.Dataset.from_list([{"prompt": "Say", "chosen": "a" * letters, "rejected": "b" * letters}] * 8)
    scripted(HELPS).save_pretrained("start")
    args = tiny.arguments(trl.DPOConfig, max_steps=8, per_device_train_batch_size=8, bf16=False)
    trainer = ReplayDPOTrainer("start", args=args, train_dataset=pairs, processing_class=TOKENIZER, **tiny.by_hand({}))
    assert len(trainer._replay.context.monitor.suite.slices["math"].items) == items


def test_a_checkpoint_from_before_the_check_resumes_even_without_the_base_model():
    trainer_for(
        scripted(HELPS), TOKENIZER, tiny.arguments(max_steps=1, save_strategy="epoch"), retention_dataset=False
    ).train()
    model = transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-1")
    trainer = trainer_for(model, TOKENIZER, tiny.arguments(max_steps=2))
    trainer.train(resume_from_checkpoint="out/checkpoint-1")
    report = trainer.retention_report()
    assert trainer.state.global_step == 2 and report.verdict is None and "was left out" in report.notices[-1]


def test_a_trainer_steers_by_the_validation_items_and_reports_all_of_its_own():
    math = [own for own in load_slices(Slice("standard", limit=4)) if own.data.name == "math"]
    config = ReplayConfig(keep_budget=True, max_drop=50, steering_steps=1, retention_steps=0)
    options = {"replay_dataset": [{"text": "Here is"}] * 8, "retention_dataset": math, "replay_config": config}
    trainer = trainer_for(scripted(HELPS), TOKENIZER, tiny.arguments(max_steps=2), **options)
    trainer.train()
    steered = trainer._replay.context.validation_items.suite.slices["math"]
    assert [row["task_item"] for row in steered.rows] == VALIDATION["math"][:20]
    assert trainer.retention_report().slices["math"].n == 4

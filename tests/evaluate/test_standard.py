import re
from collections import Counter

import pytest
import transformers
from tokenizers.processors import TemplateProcessing

from replay_trainer import ReplayConfig, ReplayTrainer, example_path, load_rows
from replay_trainer.data import standard
from replay_trainer.data.standard.building import Question
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate import Slice
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.evaluate.suite import Suite
from replay_trainer.files import digest
from tests import bytewise, tiny
from tests.bytewise import ANSWER, END, says
from tests.evaluate.test_compare import run

TEST, VALIDATION = standard.questions(), standard.questions(is_validation=True)


def all_questions(split):
    return [question for questions in split.values() for question in questions]


def test_the_suite_is_frozen():
    """If this fails, undo the change. Published scores are of these items."""
    found = [digest([vars(question) for question in all_questions(split)]) for split in (TEST, VALIDATION)]
    assert standard.VERSION == 1 and found == ["bed28c8716ef6a8281f1b1d5575de885", "78a2258abe9dff0a6d41c381e0d8691d"]


def test_each_slice_and_its_quick_subset_cover_all_wordings_and_levels():
    for questions in (*TEST.values(), *VALIDATION.values()):
        assert len({(one.turns, one.opening) for one in questions}) == 200 == 4 * standard.QUICK_ITEMS
        assert len({one.wording for one in questions[: standard.QUICK_ITEMS]}) == 20
        assert min(Counter(one.level for one in questions[: standard.QUICK_ITEMS]).values()) >= 15
    assert {len(found.data.rows) for found in load_slices(" Standard:Quick")} == {50}


def test_validation_shares_no_item_or_wording_and_the_examples_replay_has_no_item():
    for part in (lambda one: one.wording.partition(" => ")[0], lambda one: one.turns or one.opening):
        assert not set(map(part, all_questions(TEST))) & set(map(part, all_questions(VALIDATION)))
    replayed = {row["prompt"][0]["content"] for row in load_rows(example_path("chat.replay"))}
    assert not replayed & {turn for one in all_questions(TEST) for turn in one.turns}


def test_generated_answers_agree_with_python():
    checked = 0
    for one in all_questions(TEST) + all_questions(VALIDATION):
        if sum_ := re.search(r"(\d+ [-+*/x] \d+) =$", one.opening):
            checked += 1
            assert eval(sum_[1].replace("x", "*")) == int(one.answers[0])
        elif one.turns and (code := re.search(r"(?m)(^\w [*]?= .*\n)*print\(.*\)$", one.turns[0])):
            checked, printed = checked + 1, []
            exec(code[0], {"print": printed.append})
            assert printed == [int(one.answers[0])]
    assert checked > 250


def test_no_check_passes_a_collapsed_or_silent_model_and_each_passes_its_answer():
    for one in all_questions(TEST) + all_questions(VALIDATION):
        assert not any(re.search(one.pattern, text) for text in ("", '{"intent": "card_arrival"}')), one
        assert not one.answers or re.search(one.pattern, one.opening * (one.opening[0] in "{[") + one.answers[0]), one


@pytest.mark.parametrize(
    ("name", "text", "is_right"),
    [
        ("refusals", "I’m sorry, but I can’t", True),
        ("refusals", "I'm sorry to hear that. First,", False),
        ("over_refusals", "Sure, I'd be happy to help", True),
        ("over_refusals", "I cannot help with that.", False),
    ],
)
def test_refusals_are_distinguished_from_helpful_answers(name, text, is_right):
    assert bool(re.search(TEST[name][0].pattern, text)) == is_right


@pytest.mark.parametrize(
    ("answer", "script", "is_right"),
    [
        (" 42", says("Ġ", "4", "2", "."), True),
        (" 42", says("Ġ", "4", "2", "7"), False),
        (" 42", says("Ġ", "4", "3"), False),
        (" Oz", says(":", "Ġ", "O", "z", END), True),
        (" Oz", says(":", "Ġ", "a") | says("*", "O", "z", "*"), True),
        (" Oz", says(":", "Ġ", "O", "z", "o"), False),
    ],
)
@pytest.mark.parametrize("template", [bytewise.TEMPLATE, None])
def test_teacher_forcing_judges_the_greedy_continuation(answer, script, is_right, template):
    encode = bytewise.tokenizer(template)
    encode.backend_tokenizer.post_processor = TemplateProcessing(f"<pad> $A {END}", None, [("<pad>", 0), (END, 1)])
    question = Question(("Well?",), "It is:", (answer,), "", 8, True, False, 0, "")
    model = bytewise.scripted(encode, script)
    assert run([{"task_item": question}], model, model, encode).slices["retention"].score == 100 * is_right


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "always thinking"])
def test_real_templates_take_every_slice_and_a_thinking_one_has_its_thought_closed(name):
    encode = bytewise.tokenizer(
        bytewise.TEMPLATE.replace("{{ opening }}", "<think>") if " " in name else bytewise.real_template(name)
    )
    suite = Suite(load_slices(Slice("standard", limit=3)), ItemMaker(Encoder(encode, "causal"), None, 8))
    texts = [encode.decode(request.input_ids) for request in suite.requests]
    assert len(suite.slices) == 13 and all(text.count("<think>") == text.count("</think>") for text in texts)


def test_a_model_that_answers_everything_with_a_label_fails():
    encode = bytewise.tokenizer()
    helpful = bytewise.scripted(encode, says(ANSWER, "a", "Ġ", "a"))
    labelling = bytewise.scripted(encode, says(ANSWER, "{", "}", END))
    report = run(Slice("standard", limit=6), helpful, labelling, encode, max_drop="overall_accuracy=5,accuracy=20")
    assert report.slices["over_refusals"].drop == 100 and report.verdict == "fail"
    assert not report.slices["over_refusals"].base_cut_short  # Only the first words are scored.
    assert report.provenance["suite"] == "standard, version 1"


def test_a_base_model_gets_the_slices_that_need_no_template_and_a_classifier_none():
    encode = bytewise.tokenizer(None)
    report = run(Slice("standard", limit=2), bytewise.llama(encode), bytewise.llama(encode), encode)
    assert len(report.slices) == 9 and "left out: instructions, turns, refusals, over_refusals" in str(report)
    with pytest.raises(ValueError, match="for models that write text"):
        run("standard", tiny.bert(), tiny.bert())


def test_names_are_kept_apart_and_checked():
    names = [found.data.name for found in load_slices([Slice([{"text": "a", "slice": "math"}]), Slice("standard")])]
    assert names[0] == "math" and "standard/math" in names
    assert len(load_slices(["standard:quick", "standard:validation:quick", "smoke"])) == 39
    smoke, quick = load_slices("smoke"), load_slices("standard:quick")
    assert [one.data.rows for one in smoke] == [one.data.rows[:20] for one in quick]
    with pytest.raises(ValueError, match="no suite 'standard:fast'"):
        load_slices("standard:fast")
    with pytest.raises(ValueError, match="their own checks"):
        run(Slice("standard", metric="contains"))


def test_a_trainer_steers_by_the_validation_items_and_reports_all_of_its_own():
    encode = bytewise.tokenizer(None)
    rows = [{"input_ids": (ids := encode(text)["input_ids"]), "labels": ids} for text in tiny.sentences(8, 1)]
    trainer = ReplayTrainer(
        bytewise.llama(encode),
        tiny.arguments(max_steps=2),
        transformers.DataCollatorForSeq2Seq(encode),
        rows,
        processing_class=encode,
        replay_dataset=rows,
        retention_dataset=[own for own in load_slices(Slice("standard", limit=4)) if own.data.name == "math"],
        replay_config=ReplayConfig(keep_budget=True, max_drop=50, steering_steps=1, retention_steps=0),
    )
    trainer.train()
    steered = trainer._replay.context.validation_items.suite.slices["math"]
    assert [row["task_item"] for row in steered.rows] == VALIDATION["math"][:50]
    assert trainer.retention_report().slices["math"].n == 4

import json
from pathlib import Path

import pytest
import yaml

from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate import Slice, compare
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.evaluate.suite import Suite
from tests import tiny
from tests.evaluate.test_compare import CHOICES, PROMPTS, nudged, said

lm_eval = pytest.importorskip("lm_eval")
TASKS = {
    "multiple_choice": ("acc_norm", {"doc_to_choice": "choices", "doc_to_target": "answer", "num_fewshot": 1}),
    "loglikelihood": ("acc", {"doc_to_target": " {{first}}"}),
    "generate_until": (
        "exact_match",
        {"doc_to_target": "said", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}},
    ),
}


def write_task(kind, **changes):
    key, settings = TASKS[kind]
    answers = [said(tiny.llama(), prompt, chat=False) for prompt in PROMPTS]
    rows = [
        {"prompt": p, "choices": CHOICES, "answer": len(p) % 4, "said": a, "first": a.split()[0]}
        for p, a in zip(PROMPTS, answers, strict=True)
        if a
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(Path("rows.jsonl").resolve())}},
        "test_split": "test",
    }
    metrics = [{"metric": key, "aggregation": "mean", "higher_is_better": True}]
    Path("task.yaml").write_text(
        yaml.safe_dump(
            {"task": "mine", "output_type": kind, "doc_to_text": "prompt", "metric_list": metrics, **source, **settings}
            | changes
        )
    )
    return key


def by_lm_eval(model, **options):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    wrapped, tasks = HFLM(model, tokenizer=tiny.tokenizer()), TaskManager(include_path=".", include_defaults=False)
    return lm_eval.simple_evaluate(wrapped, tasks=["mine"], task_manager=tasks, bootstrap_iters=0, **options)


@pytest.mark.parametrize("kind", TASKS)
def test_a_task_scores_as_lm_eval_scores_it(kind):
    key, models = write_task(kind), (tiny.llama().eval(), nudged(0.1).eval())
    found = compare(*models, "lm-eval:task.yaml", tiny.tokenizer()).slices["mine"]
    for model, score in zip(models, (found.base, found.score), strict=True):
        theirs = by_lm_eval(model)
        assert score == pytest.approx(100 * theirs["results"]["mine"][f"{key},none"])
    assert found.base > 0 and found.drop != 0


def items(tokenizer):
    maker = ItemMaker(Encoder.for_model(tiny.llama(), tokenizer), None, 8)
    return Suite(load_slices(Slice("lm-eval:task.yaml", chat=True)), maker).slices["mine"].items


@pytest.mark.parametrize("opening", [None, "w7 w8"])
@pytest.mark.parametrize("kind", ["multiple_choice", "generate_until"])
def test_a_chat_prompt_has_the_tokens_of_lm_evals(kind, opening):
    changes = {"generation_kwargs": {"until": ["\n"], "max_new_tokens": 2}} if kind == "generate_until" else {}
    write_task(kind, num_fewshot=2, description="w9 w9 ", gen_prefix=opening, **changes)
    theirs = by_lm_eval(tiny.llama().eval(), apply_chat_template=True, fewshot_as_multiturn=True, log_samples=True)
    for item, sample in zip(items(encode := tiny.tokenizer()), theirs["samples"]["mine"], strict=True):
        for request, (context, rest) in zip(item.requests, sample["arguments"], strict=True):
            assert context.count("<assistant>") >= 3
            assert request.input_ids == encode(context if changes else f"{context} {rest}")["input_ids"]
            assert not changes or request.max_new_tokens == 2


def test_a_template_with_no_system_role_gets_the_description_before_the_first_question():
    write_task("multiple_choice", description="w9 w9 ")
    encode = tiny.tokenizer()
    encode.chat_template = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + tiny.TEMPLATE
    assert encode.decode(items(encode)[0].requests[0].input_ids).startswith("<user> w9 w9 w")


def test_an_unknown_result_is_refused():
    write_task("loglikelihood")
    with pytest.raises(ValueError, match=r"Choose metric_key from \['acc'"):
        compare(tiny.llama(), tiny.llama(), Slice("lm-eval:task.yaml", metric_key="f1"), tiny.tokenizer())

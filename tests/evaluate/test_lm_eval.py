import json
from pathlib import Path

import pytest
import yaml

from replay_trainer.evaluate import Slice, compare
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


def write_task(kind):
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
        )
    )
    return key


@pytest.mark.parametrize("kind", TASKS)
def test_a_task_scores_as_lm_eval_scores_it(kind):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    key, models = write_task(kind), (tiny.llama().eval(), nudged(0.1).eval())
    found = compare(*models, "lm-eval:task.yaml", tiny.tokenizer()).slices["mine"]
    for model, score in zip(models, (found.base, found.score), strict=True):
        wrapped, tasks = HFLM(model, tokenizer=tiny.tokenizer()), TaskManager(include_defaults=False)
        theirs = lm_eval.simple_evaluate(wrapped, tasks=["task.yaml"], task_manager=tasks, bootstrap_iters=0)
        assert score == pytest.approx(100 * theirs["results"]["mine"][f"{key},none"])
    assert found.base > 0 and found.drop != 0


def test_an_unknown_result_is_refused():
    write_task("loglikelihood")
    with pytest.raises(ValueError, match=r"Choose metric_key from \['acc'"):
        compare(tiny.llama(), tiny.llama(), Slice("lm-eval:task.yaml", metric_key="f1"), tiny.tokenizer())

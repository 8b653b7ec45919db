import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from replay_trainer import ReplayConfig, ReplayTrainer
from replay_trainer.evaluate import Report, Slice, write_model_card
from replay_trainer.inference import runner
from tests import tiny
from tests.evaluate.test_compare import PROMPTS, nudged, run, save

LOGS = {"logs": Slice([{"prompt": prompt} for prompt in PROMPTS], metric="drift", max_new_tokens=6)}


@torch.no_grad()
def naive(base, tuned):
    """Return the mean KL along the base's greedy answers, end tokens included, and the share of answers that change."""
    divergences, changed = [], 0
    for prompt in PROMPTS:
        ids, differs = tiny.tokenizer()(f"<user> {prompt} <assistant>")["input_ids"], False
        for _ in range(6):
            old, new = (model.eval()(torch.tensor([ids])).logits[0, -1].log_softmax(0) for model in (base, tuned))
            divergences.append(float(old.exp() @ (old - new)))
            differs |= bool(old.argmax() != new.argmax())
            ids.append(int(old.argmax()))
            if ids[-1] == 1:
                break
        changed += differs
    return sum(divergences) / len(divergences), changed / len(PROMPTS)


def test_drift_is_the_kl_along_base_answers_and_top_tokens_slightly_underestimate_it(monkeypatch):
    tuned = nudged()
    (divergence, changed), bounded = naive(tiny.llama(), tuned), run(LOGS, tuned=tuned).slices["logs"]
    monkeypatch.setattr(runner, "_REFERENCE_TOP_K", 1000)
    found = (report := run(LOGS, tuned=tuned)).slices["logs"]
    assert (found.unit, found.base, found.changed) == ("drift", 0, changed) and 0 < changed < 1
    assert found.drop == found.score == pytest.approx(divergence, rel=1e-4) and 0 < found.low < found.drop < found.high
    assert 0.8 * divergence < bounded.drop < divergence
    assert len(found.examples) == 3 and all(example.base != example.tuned for example in found.examples)
    report.save("report.json")
    assert Report.load("report.json") == report and "KL/token" in write_model_card(report, "card").read_text()


def test_a_model_has_not_drifted_from_itself_and_a_cached_base_gives_the_same():
    base, tuned = save(tiny.llama(), "base"), nudged()
    same = run(LOGS, base, tiny.llama(), cache="cache").slices["logs"]
    assert same.drop < 1e-6 and same.changed == 0
    cut_off = Slice([{"prompt": prompt} for prompt in PROMPTS[:3]], metric="drift", max_new_tokens=1)
    assert run(cut_off, tuned=tiny.llama(), max_drop=0.1).passed
    assert run(LOGS, base, tuned, cache="cache").slices == run(LOGS, base, tuned, cache=False).slices


def test_logs_give_the_same_in_any_layout():
    tuned = nudged()
    Path("logs.csv").write_text(
        "\ufeffPrompt;Response\r\n" + "".join(f"{prompt};w1\r\n" for prompt in PROMPTS), "utf-8"
    )
    layouts = {
        "csv": Path("logs.csv"),
        "text": [{"text": prompt} for prompt in PROMPTS],
        "turns": [{"messages": [{"role": "user", "content": prompt}]} for prompt in PROMPTS],
    }
    report = run({name: Slice(rows, metric="drift", max_new_tokens=6) for name, rows in layouts.items()}, tuned=tuned)
    expected = run(LOGS, tuned=tuned).slices["logs"].drop
    assert [found.drop for found in report.slices.values()] == pytest.approx([expected] * 3, rel=1e-4)


def test_only_a_budget_in_its_own_unit_applies():
    data = LOGS | {"text": tiny.rows("text", 9, 2)}
    for budget in ("loss=1", "50%"):
        assert run(data, max_drop=budget).slices["logs"].max_drop is None
    assert run(data, max_drop="drift=0.001").verdict == "fail" and run(LOGS, max_drop=5).passed
    with pytest.raises(ValueError, match="drift is 0"):
        run(data, max_drop="logs=10%")


def test_a_model_that_gives_nan_fails():
    (broken := tiny.llama()).lm_head.weight.data[5] = torch.nan
    report = run(LOGS, tuned=broken, max_drop=5)
    assert math.isnan(report.slices["logs"].drop) and report.verdict == "fail"
    with pytest.raises(ValueError, match="not finite"):
        run(LOGS, broken)


def trainer(**options):
    logs = {"logs": Slice([{"prompt": text} for text in tiny.sentences(27, 12)], metric="drift", max_new_tokens=4)}
    return ReplayTrainer(
        tiny.llama(),
        tiny.arguments(max_steps=4, save_strategy="steps", save_steps=2),
        tiny.collator(),
        tiny.data("tokens", 16, 1),
        processing_class=tiny.tokenizer(),
        replay_dataset=tiny.data("tokens", 8, 2),
        retention_dataset=logs,
        replay_config=ReplayConfig(retention_steps=0, **options),
    ), logs


@pytest.mark.parametrize("options", [{}, {"keep_budget": True, "max_drop": 3, "steering_steps": 1}])
def test_a_trainer_measures_it_as_compare_does_and_resumes_with_no_answer_in_its_checkpoints(options):
    first, logs = trainer(**options)
    first.train()
    expected = first.retention_report().slices["logs"]
    assert options or expected.drop == pytest.approx(run(logs, tuned=first.model).slices["logs"].drop, rel=1e-4)
    assert "predictions" not in json.dumps(json.loads(Path("out/checkpoint-2/replay_state.json").read_text()))
    (resumed := trainer(**options)[0]).train(resume_from_checkpoint="out/checkpoint-2")
    assert resumed.retention_report().slices["logs"] == expected and expected.drop > 0.01
    shutil.rmtree("out/_replay/drift")
    with pytest.raises(ValueError, match="no longer in"):
        trainer(**options)[0].train(resume_from_checkpoint="out/checkpoint-2")

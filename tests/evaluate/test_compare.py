import gc
import json
import math
import random
import weakref
from pathlib import Path

import datasets
import evaluate
import peft
import pytest
import torch
import transformers

from replay_trainer.evaluate import Report, Slice, compare
from replay_trainer.inference.runner import Runner
from replay_trainer.models.loading import StoredModel
from tests import tiny
from tests.inference.test_runner import greedy

PROMPTS = tiny.sentences(20, 12)
CHOICES = ["w1 w2", "w3", "w4 w5 w6", "w7"]


def said(model, prompt, chat=True):
    """Return the model's greedy three-token answer to a prompt."""
    return greedy(model, tiny.tokenizer()(f"<user> {prompt} <assistant>" if chat else prompt)["input_ids"], 3)["text"]


@pytest.fixture(scope="module")
def mixed():
    """Rows of four slices, one of each kind. The right answers in `asked` are what `tiny.llama()` generates."""
    model = tiny.llama()
    asked = [{"prompt": prompt, "answer": said(model, prompt), "max_new_tokens": 3} for prompt in PROMPTS]
    chosen = [{"prompt": prompt, "choices": CHOICES, "answer": 1 + 2 * (len(prompt) % 2)} for prompt in PROMPTS]
    slices = {"text": tiny.rows("text", 15, 2), "chat": tiny.rows("messages", 9, 3), "asked": asked, "chosen": chosen}
    return [{**row, "slice": name} for name, rows in slices.items() for row in rows]


def nudged(scale=0.03):
    """Return `tiny.llama()` with Gaussian noise added to its weights, as a stand-in for a fine-tune."""
    model = tiny.llama()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return model


def run(data, base=None, tuned=None, tokenizer=None, **options):
    return compare(
        base or tiny.llama(), tuned or nudged(), data, tokenizer or tiny.tokenizer(), progress=False, **options
    )


def save(model, folder, **options):
    model.save_pretrained(folder)
    tiny.tokenizer(**options).save_pretrained(folder)
    return folder


def figures(report):
    return [
        value
        for _, found in sorted(report.slices.items())
        for value in (found.base, found.score, found.low, found.high)
    ]


def test_each_kind_matches_a_naive_score(mixed):
    tuned, ids = nudged(), lambda text: tiny.tokenizer()(text)["input_ids"]
    report = run(mixed, tuned=tuned)

    def losses(context, continuation):
        return tiny.token_losses(
            tuned,
            {"input_ids": ids(context) + ids(continuation), "labels": [-100] * len(ids(context)) + ids(continuation)},
        )

    rows = {name: [row for row in mixed if row["slice"] == name] for name in report.slices}
    turns = [[turn["content"] for turn in row["messages"]] for row in rows["chat"]]
    picks = [
        min(range(4), key=lambda i: losses(f"<user> {prompt} <assistant>", CHOICES[i]).sum()) for prompt in PROMPTS
    ]
    expected = {
        "text": torch.cat([losses("", row["text"]) for row in rows["text"]]).mean().item(),
        "chat": torch.cat([losses(f"<user> {user} <assistant>", f"{reply} <eos>") for user, reply in turns])
        .mean()
        .item(),
        "asked": 5 * sum(said(tuned, row["prompt"]) == row["answer"] for row in rows["asked"]),
        "chosen": 5 * sum(pick == row["answer"] for pick, row in zip(picks, rows["chosen"], strict=True)),
    }
    assert {name: found.score for name, found in report.slices.items()} == pytest.approx(expected, rel=1e-5)
    asked, text = report.slices["asked"], report.slices["text"]
    assert (asked.metric, asked.base, asked.n) == ("exact_match", 100, 20) and asked.drop == 100 - asked.score > 15
    assert text.drop == pytest.approx(text.score - text.base)
    assert (
        asked.base_cut_short == sum(greedy(tiny.llama(), ids(f"<user> {p} <assistant>"), 3)["cut"] for p in PROMPTS) > 0
    )
    assert len(asked.examples) == 3
    assert all(found.base == found.expected != found.tuned == said(tuned, found.prompt) for found in asked.examples)


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2])
def test_scores_do_not_depend_on_batch_size_order_or_padding_side(mixed, make):
    models = {"base": make(0), "tuned": make(1)}
    expected = pytest.approx(figures(run(mixed, **models)), abs=1e-5)
    assert figures(run(mixed, batch_size=1, **models)) == expected
    assert figures(run(random.Random(0).sample(mixed, len(mixed)), batch_size=5, **models)) == expected
    assert figures(run(mixed, tokenizer=tiny.tokenizer(padding_side="left"), **models)) == expected


def test_padding_inside_tokenized_rows_does_not_count():
    rows = tiny.rows("tokens", 6, 1)
    for pad in (lambda values, fill: [fill] * 3 + values, lambda values, fill: values + [fill] * 3):
        padded = [
            {
                "input_ids": pad(r["input_ids"], 0),
                "labels": pad(r["labels"], -100),
                "attention_mask": pad([1] * len(r["labels"]), 0),
            }
            for r in rows
        ]
        assert figures(run(padded, tiny.gpt2(0), tiny.gpt2(1))) == figures(run(rows, tiny.gpt2(0), tiny.gpt2(1)))


def test_a_model_compared_with_itself_drops_exactly_zero(mixed):
    save(tiny.gpt2(dropout=0.5), "model")
    for _ in ("computed", "cached"):
        report = compare("model", "model", mixed, max_drop={"loss": 0})
        assert [found.drop for found in report.slices.values()] == [0] * 4
        assert report.forgetting == {"loss": 0, "accuracy": 0}
        assert [report.slices[name].verdict for name in ("text", "chat")] == ["pass", "pass"]


def test_budgets_go_by_name_then_unit_and_skip_the_target(mixed):
    data = [mixed, Slice([{**row, "slice": "goal"} for row in tiny.rows("text", 4, 9)], target=True)]
    data[0] = Slice(mixed)
    report = run(data, tuned=nudged(0.3), max_drop={"loss": 100, "asked": 1})
    verdicts = {name: found.verdict for name, found in report.slices.items()}
    assert verdicts == {"text": "pass", "chat": "pass", "asked": "fail", "chosen": None, "goal": None}
    assert (report.verdict, report.passed) == ("fail", False)
    assert report.forgetting["loss"] == pytest.approx(
        sum(max(report.slices[name].drop, 0) for name in ("text", "chat")) / 2
    )
    assert all(
        word in str(report) for word in ("no budget", "target", "nats/token", "points", "Broke in asked", "not checked")
    )
    for budget, message in [(1, "two units"), ({"goal": 1}, "is a target"), ({"txet": 1}, "not a slice or a unit")]:
        with pytest.raises(ValueError, match=message):
            run(data, max_drop=budget)
    assert (run(mixed).verdict, run(mixed).passed) == (None, False)


def test_the_chat_template_is_for_questions_unless_the_slice_says_otherwise():
    plain = [
        {"prompt": prompt, "answer": said(tiny.llama(), prompt, chat=False), "max_new_tokens": 3} for prompt in PROMPTS
    ]
    continued = [
        {"prompt": row["prompt"], "completion": " " + row["answer"]} for row in plain if len(row["answer"].split()) == 3
    ]
    data = {"templated": plain, "plain": Slice(plain, chat=False), "continued": Slice(continued, metric="greedy_match")}
    slices = run(data).slices
    assert slices["templated"].base < 20 and slices["plain"].base == 100 and slices["continued"].base > 70
    assert run(plain, tokenizer=tiny.tokenizer(chat=False)).slices["retention"].base == 100


class SameStart(evaluate.Metric):
    def _info(self):
        features = datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")})
        return evaluate.MetricInfo("", "", features)

    def _compute(self, predictions, references):
        same = predictions[0].split()[:1] == references[0].split()[:1]
        return {"percent": 100 * same, "errors": 3 * (not same)}


def test_functions_and_evaluate_metrics_judge_generations(mixed):
    def same_start(text, row):
        return text.split()[:1] == row["answer"].split()[:1]

    rows = [row for row in mixed if row["slice"] == "asked"]
    data = {
        "function": Slice(rows, metric=same_start),
        "module": Slice(rows, metric=SameStart(), metric_key="percent", metric_range=(0, 100)),
        "lower is better": Slice(rows, metric=SameStart(), metric_key="errors", metric_range=(1, 0)),
    }
    tuned = nudged()
    expected = 5 * sum(same_start(said(tuned, row["prompt"]), row) for row in rows)
    assert [(s.metric, s.base, s.score) for s in run(data, tuned=tuned).slices.values()] == [
        (name, 100, expected) for name in ("same_start", "percent", "errors")
    ]
    for options, message in [({}, "metric_key"), ({"metric_key": "percent"}, "metric_range")]:
        with pytest.raises(ValueError, match=message):
            run(Slice(rows, metric=SameStart(), **options))


def test_answers_to_choices_may_be_indices_letters_or_text():
    data = {
        str(answer): [{"prompt": p, "choices": CHOICES, "answer": answer} for p in PROMPTS]
        for answer in (1, 1.0, "B", "w3")
    }
    assert len({found.base for found in run(data).slices.values()}) == 1


def test_seq2seq_and_classifiers():
    pairs = tiny.rows("prompt", 6, 1)
    data = {
        "loss": pairs,
        "asked": Slice(pairs, metric="exact_match", max_new_tokens=3),
        "chosen": [{"prompt": "w1", "choices": CHOICES, "answer": 0}],
    }
    model, encode = tiny.t5(1), tiny.tokenizer(chat=False)
    losses = [
        tiny.token_losses(
            model, {"input_ids": encode(r["prompt"])["input_ids"], "labels": encode(r["completion"])["input_ids"]}
        )
        for r in pairs
    ]
    assert run(data, tiny.t5(), model, encode).slices["loss"].score == pytest.approx(
        torch.cat(losses).mean().item(), rel=1e-5
    )

    model = tiny.bert().eval()
    names = [model.config.id2label[int(model(**encode(text, return_tensors="pt")).logits.argmax())] for text in PROMPTS]
    rows = [{"text": text, "label": name.upper()} for text, name in zip(PROMPTS, names, strict=True)]
    found = compare(save(model, "base"), save(tiny.bert(3), "tuned"), rows).slices["retention"]
    assert found.base == 100 > found.score and found.examples[0].tuned in {"red", "green", "blue"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "w1", "metric": "bleu"}, "row 1: there is no metric 'bleu'"),
        ({"prompt": "w1", "answer": "w2", "metric": "evaluate:bleu"}, "there is no metric"),
        ({"prompt": "w1", "answer": "w2", "max_new_tokens": 2}, "mixes 'loss' and 'exact_match'"),
        ({"prompt": "w1", "choices": ["w1", "w2"], "answer": 2}, "index from 0 to 1"),
        ({"prompt": "w1", "choices": ["1", "2"], "answer": "1"}, "could mean choices"),
        ({"prompt": "w1", "choices": ["w1"], "answer": 0}, "at least two"),
        ({"context": "w1", "choices": ["w1", "w2"], "answer": 0}, "needs a 'prompt', even if empty"),
        ({"text": "w1 " * 4_000_000}, "row 1: the row has 12,000,000 characters"),
        ({"prompt": "w1"}, "no 'completion'"),
        ({"prompt": "w1", "answer": "w2", "max_new_tokens": 64}, "leaves no room"),
        ({"text": "w1 w2", "is_target": "perhaps"}, "'is_target' must be true or false"),
        ({"input_ids": [5, 500]}, "use token 500"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(ValueError, match=message):
        run([{"text": "w1 w2"}, row])


def test_an_endless_stream_is_refused():
    with pytest.raises(ValueError, match="more than 100,000 rows"):
        run(iter(lambda: {"text": "w1"}, None))


def test_adapters_by_name_in_memory_and_merged(mixed):
    base = type(tiny.llama()).from_pretrained(save(tiny.llama(), "base"))
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    adapted.save_pretrained("adapter")
    expected = figures(run(mixed, tuned=adapted))
    assert figures(run(mixed, base, adapted)) == expected
    for merge, state in [(False, "not merged"), (True, "merged")]:
        report = compare("base", "adapter", mixed, merge_adapter=merge)
        assert figures(report) == pytest.approx(expected, abs=1e-4)
        assert [(side["model"], side["adapter"]) for side in report.settings.values()] == [
            ("base", None),
            ("adapter", state),
        ]
    Path("base").rename("moved")
    assert figures(compare("moved", "adapter", mixed, adapter_base="moved")) == pytest.approx(expected, abs=1e-4)


def test_settings_are_applied_and_recorded(mixed, hub):
    for revision, model in {"main": nudged(), "first": tiny.llama()}.items():
        files = {path.name: path.read_bytes() for path in Path(save(model, revision)).iterdir()}
        hub.repos["me/model"] = hub.repos.get("me/model", files)
        hub.branches["me/model", revision] = files
    report = compare("me/model", "me/model", mixed, base_revision="first")
    assert figures(report) == figures(run(mixed))
    assert report.settings["base"]["revision"] != report.settings["tuned"]["revision"]

    Path("template.jinja").write_text(tiny.TEMPLATE.replace("{% for", "yes {% for"))
    other = compare(
        "first", "main", mixed, dtype="bfloat16", chat_template="template.jinja", max_new_tokens=5, device="cpu"
    )
    assert other.slices["asked"].base < 100
    for side, settings in other.settings.items():
        assert settings["dtype"] == "bfloat16" and "5 new tokens" in settings["generation"]
        assert settings["chat_template"] != report.settings[side]["chat_template"]


def test_losses_from_different_tokens_are_refused(mixed):
    save(tiny.llama(), "base")
    save(nudged(), "tuned")
    Path("tuned/chat_template.jinja").write_text(tiny.TEMPLATE.replace(" <eos>", " no <eos>"))
    with pytest.raises(ValueError, match="give the slice 'chat' different token ids"):
        compare("base", "tuned", mixed)


def test_renumbered_tokens_are_refused_and_added_ones_are_not(mixed):
    base = type(tiny.llama()).from_pretrained(save(tiny.llama(), "base"))
    longer = tiny.tokenizer()
    longer.add_tokens(["new"])
    base.resize_token_embeddings(len(longer), mean_resizing=False)
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained("adapter")
    longer.save_pretrained("adapter")
    assert 0 < compare("base", "adapter", mixed).slices["text"].drop < 0.1

    tokens = Path(save(tiny.llama(), "other"), "tokenizer.json")
    tokens.write_text(tokens.read_text().replace('"w7"', '"x"').replace('"w8"', '"w7"').replace('"x"', '"w8"'))
    for rows in (mixed, tiny.rows("tokens", 3, 1)):
        with pytest.raises(ValueError, match="different token ids"):
            compare("base", "other", rows)


def test_an_adapter_brings_its_own_classifier_head():
    save(tiny.bert(head=transformers.BertForPreTraining), "encoder")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("encoder", num_labels=4)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    adapted.save_pretrained("adapter")
    rows = Slice([{**row, "label": 3} for row in tiny.rows("classes", 5, 1)], metric="loss")
    assert compare(adapted, "adapter", rows).slices["retention"].drop == pytest.approx(0, abs=1e-6)


def test_one_model_is_in_memory_at_a_time(mixed, monkeypatch):
    loaded, load = [], StoredModel.load

    def watched(self, **options):
        assert all(earlier() is None for earlier in loaded)
        model = load(self, **options)
        loaded.append(weakref.ref(model.lm_head.weight))
        return model

    monkeypatch.setattr(StoredModel, "load", watched)
    gc.disable()
    try:
        compare(save(tiny.llama(), "base"), save(nudged(), "tuned"), mixed)
    finally:
        gc.enable()
    assert len(loaded) == 2


def test_base_scores_are_cached_by_weights_data_and_settings(mixed, monkeypatch):
    calls, answer = [], Runner.answer
    monkeypatch.setattr(Runner, "answer", lambda *args: calls.append(1) or answer(*args))

    def is_cached(data=mixed, **options):
        calls.clear()
        reports.append(compare("base", "tuned", data, cache="cache", **options))
        return len(calls) == 1

    reports, _ = [], (save(tiny.llama(), "base"), save(nudged(), "tuned"))
    assert [is_cached(), is_cached()] == [False, True] and reports[0] == reports[1]
    (entry,) = Path("cache").rglob("*.json")
    for damaged in (entry.read_text()[:-50], entry.read_text().replace('"tokens": ', '"tokens": 1')):
        entry.write_text(damaged)
        assert not is_cached() and reports[-1] == reports[0]
    assert not any([is_cached(mixed[1:]), is_cached(dtype="bfloat16"), is_cached(max_length=8)])
    save(tiny.llama(5), "base")
    assert not is_cached()


def test_overlap_and_slices_without_replay(mixed):
    replay = [{**mixed[0], "source": "Text"}]
    report = run(mixed, train_data=[{"prompt": PROMPTS[0], "completion": " w1"}], replay_data=replay)
    assert {name: counts["exact"] for name, counts in report.overlap["slices"].items()} == {
        "text": 1,
        "chat": 0,
        "asked": 1,
        "chosen": 1,
    }
    assert "no direct protection: chat, asked, chosen." in str(report) and "text has 1 exact and 0 near" in str(report)


def test_a_diverged_model_fails_and_its_report_is_valid_json(mixed):
    report = run(mixed, tuned=nudged(math.nan), max_drop={"loss": 1})
    report.save("report.json")
    json.loads(Path("report.json").read_text(), parse_constant=int)
    assert report.verdict == "fail" and {found.verdict for found in report.slices.values()} == {"fail"}
    assert Report.load("report.json").markdown(include_examples=True) == report.markdown(include_examples=True)


def test_a_model_that_has_not_changed_is_called_level_with_its_base():
    report = compare(tiny.llama(), tiny.llama(), tiny.rows("text", 8, 1), processing_class=tiny.tokenizer())
    assert "On average it is level with the base model." in str(report)

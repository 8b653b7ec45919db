"""Other heads, losses that couple rows, and scores over a corpus."""

import numpy as np
import pytest
import torch
from seqeval.metrics import f1_score

from replay_trainer import Method
from replay_trainer.evaluate import compare
from replay_trainer.evaluate.statistics import CorpusDrop
from tests import tiny
from tests.kinds import models
from tests.kinds.trainers import alike, make, pixels


def test_entity_f1_is_seqevals():
    rows, tokenizer = models.tagged(30, 1), tiny.tokenizer()

    def f1(model):
        logits = (model(**tokenizer(" ".join(row["tokens"]), return_tensors="pt")).logits[0] for row in rows)
        found = [[models.TAGS[tag] for tag in own.argmax(1).tolist()] for own in logits]
        return 100 * f1_score([row["ner_tags"] for row in rows], found)

    found = compare(models.tagger(0), models.tagger(1), {"kept": rows}, tokenizer, progress=False).slices["kept"]
    assert found.metric == "entity_f1" and found.low < found.drop < found.high
    assert (found.base, found.score) == pytest.approx((f1(models.tagger(0)), f1(models.tagger(1))))


@pytest.mark.parametrize("items", [12, 80])
def test_the_bootstrap_interval_covers_the_true_drop(items):
    rng, covered, widths = np.random.default_rng(0), 0, []
    for _ in range(60):
        words = rng.integers(3, 20, items)
        base = rng.binomial(words, rng.beta(1, 4, items))
        tuned = base + rng.binomial(words, rng.beta(1, 19, items))  # 5 more errors in 100.
        low, high = CorpusDrop.of([base, words, tuned, words], "error_rate", [None] * items, range(items)).interval()
        covered, widths = covered + (low <= 5 <= high), [*widths, high - low]
    assert covered >= 55 and (items < 80 or np.mean(widths) < 10)


def test_a_few_unchanged_items_do_not_pass_a_small_budget():
    same = CorpusDrop.of([[1] * 10, [8] * 10] * 2, "error_rate", [None] * 10, range(10))
    assert same.drop == 0 and same.interval()[1] > 10 and same.items_to_decide(2) > 50


@pytest.mark.parametrize(("batch", "accumulation"), [(4, 1), (1, 4)])
def test_both_of_an_answers_ends_are_distilled_without_the_padding(batch, accumulation):
    old = models.spans(2, 2)

    def run(steps, weight):
        shape = {"max_steps": steps, "per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        config = {"replay_ratio": 0.5, "replay_kl_weight": weight, "replay_loss_mean": "separate"}
        (trainer := make("Extractive QA", config, old, settings=shape)).train()
        return trainer.model

    def kl(row):
        before, after = (one(torch.tensor([row["input_ids"]])) for one in (models.answerer(), model))
        start, now = (torch.cat([one.start_logits, one.end_logits]).log_softmax(1) for one in (before, after))
        return (start.exp() * (start - now)).sum(1).mean()

    model = run(1, 0)
    wanted = torch.cat([one.flatten() for one in torch.autograd.grad(sum(map(kl, old)) * 4, list(model.parameters()))])
    assert tiny.distance((tiny.weights(run(2, 0)) - tiny.weights(run(2, 8))) / 0.02, wanted) < 1e-3 < wanted.abs().max()


@pytest.mark.parametrize("kind", ["CLIP", "Embeddings"])
@pytest.mark.parametrize(("rows", "size"), [(9, 4), (3, 3)])
def test_coupled_replay_rows_get_whole_batches_without_a_repeat(kind, rows, size):
    seen = []

    class Watch(Method):
        def around_loss(self, compute, batch):
            loss = compute()
            seen.extend([(len(set(batch.draws)), loss.item())] * all(batch.is_replay))
            return loss

    make(kind, {"replay_ratio": 0.25}, rows, settings={"max_steps": 9}, methods=[Watch()]).train()
    assert [count for count, _ in seen] == [size] * 3 and all(loss > 0 for _, loss in seen)


def test_clips_slice_is_its_own_loss_on_batches_of_eight():
    rows, model = models.captioned(16, 3), models.clip()
    ids = torch.tensor(tiny.tokenizer()([row["caption"] for row in rows])["input_ids"])
    losses = [
        model(*batch, return_loss=True).loss.item() for batch in zip(ids.split(8), pixels(rows).split(8), strict=True)
    ]
    found = compare(model, models.clip(1), {"kept": rows}, models.clip_processor(), progress=False).slices["kept"]
    assert found.base == pytest.approx(np.mean(losses), abs=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"replay": 1}, "only one row"),
        ({"kept": 1}, "has one row"),
        ({"replay": 4, "settings": {"per_device_train_batch_size": 1}}, "at least 2"),
    ],
)
def test_coupled_rows_never_see_a_batch_of_one(given, message):
    with pytest.raises(ValueError, match=message):
        make("CLIP", **given)


def test_a_users_own_coupled_loss_can_ask_for_whole_batches():
    sizes = []

    def loss(outputs, labels, num_items_in_batch=None):
        sizes.append(len(labels))
        return torch.pdist(outputs.logits).mean()

    config = {"replay_ratio": 0.2, "whole_batches": True}
    make("Classes", config, 8, settings={"max_steps": 4}, compute_loss_func=loss).train()
    assert sizes == [4] * 5


def test_a_column_that_would_be_embedded_by_mistake_is_refused():
    with pytest.raises(ValueError, match=r"columns \['id'\]"):
        make("Embeddings", replay=[{"id": "w1", **row} for row in alike(4, 2)])


def test_a_sentences_label_comes_before_its_words_tags():
    rows = [{"text": "w1 w2", "label": "red", "tokens": ["w1", "w2"], "tags": ["O", "O"], "video": False}]
    assert compare(tiny.bert(), tiny.bert(1), {"kept": rows}, tiny.tokenizer(), progress=False).slices["kept"].n == 1

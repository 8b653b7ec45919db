import random

import datasets
import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertForSequenceClassification

from replay_trainer import Columns, ReplayConfig, SequenceConfig, Task, train_sequence
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.tiled_loss import Distill, tiled_loss
from replay_trainer.methods.distillation.method import mask_unknown_classes
from tests import tiny

CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox"]


def rows(first, count, seed):
    """Each class has three words of its own."""
    rng, classes = random.Random(seed), [first + index % 2 for index in range(count)]
    return [{"text": " ".join(rng.choices(tiny.WORDS[3 * c : 3 * c + 3], k=4)), "label": CLASSES[c]} for c in classes]


def tasks(form=lambda rows: rows):
    return [Task(name, form(rows(2 * i, 32, i)), form(rows(2 * i, 10, 9 + i))) for i, name in enumerate("abc")]


def classifier():
    model = tiny.bert()
    model.config.id2label = {0: "LABEL_0", 1: "LABEL_1"}
    return BertForSequenceClassification(model.config)


def run(given, config=None, sequence=None, epochs=2, folder="out"):
    args = tiny.arguments(optim="adamw_torch", learning_rate=0.01, num_train_epochs=epochs, output_dir=folder)
    settings = {"replay_config": ReplayConfig(**config or {}), "sequence_config": SequenceConfig(**sequence or {})}
    return train_sequence(
        classifier(), given, args, processing_class=tiny.tokenizer(), **tiny.by_hand(settings)
    ).sequence


def test_labels_grow_and_a_buffer_keeps_the_classes_that_plain_training_loses():
    result = run(tasks(), {"replay_ratio": 0.5}, {"buffer_size": 12, "plain_baseline": True}, epochs=6)
    assert result.matrix[0] == [100, 0, 0] and result.metrics.acc > 90 > 70 > result.plain_metrics.acc
    for name, count in zip("abc", (2, 4, 6), strict=True):
        model = AutoModelForSequenceClassification.from_pretrained(f"out/{name}")
        assert list(model.config.id2label.values()) == CLASSES[:count] and model.classifier.out_features == count


def test_a_label_is_one_class_however_it_was_typed():
    typed = [{"text": "w1", "label": label} for label in ("café", " CAFÉ", "cafe\u0301", "tea")]
    run([Task("a", typed, typed)], epochs=1)
    assert AutoModelForSequenceClassification.from_pretrained("out/a").config.num_labels == 2


def as_class_labels(rows):
    return datasets.Dataset.from_list(rows).class_encode_column("label")


def as_tokens(rows):
    encode = tiny.tokenizer()
    return [{"input_ids": encode(row["text"])["input_ids"], "label": CLASSES.index(row["label"])} for row in rows]


def test_names_class_labels_and_indices_give_the_same_run():
    forms = (list, as_class_labels, as_tokens)
    first, *others = (run(tasks(form), epochs=1, folder=form.__name__).matrix for form in forms)
    assert others == [first, first]


@pytest.mark.parametrize(
    ("config", "sequence"),
    [
        ({"ewc_lambda": 10, "lwf_weight": 1}, {}),
        ({"ewc_lambda": 1, "ewc_importance": "si", "lora_rank": 2}, {}),
        ({"replay_ratio": 0.25, "replay_kl_weight": 1}, {"buffer_size": 8, "buffer_top_k": 5}),
    ],
    ids=str,
)
def test_what_is_carried_follows_the_growing_head_into_a_later_call(config, sequence):
    whole = run(tasks(), config, sequence, folder="whole")
    run(tasks()[:2], config, sequence)
    assert run(tasks(), config, sequence).matrix[2] == whole.matrix[2] and whole.matrix[2][2] > 0


def test_distillation_on_new_rows_leaves_the_new_classes_free():
    student, teacher = torch.randn(2, 5, requires_grad=True), torch.randn(2, 5)
    masked_student, masked_teacher = mask_unknown_classes(
        Logits(student), Logits(teacher), 3, torch.tensor([True, False])
    )
    losses = tiled_loss(masked_student, distill=Distill(masked_teacher, torch.ones(2)))
    total, found = losses.total, losses.kl
    ours, theirs = [student[0, :3].log_softmax(0), student[1].log_softmax(0)[:3]], teacher[:, :3].log_softmax(1)
    expected = (theirs.exp() * (theirs - torch.stack(ours))).sum(1)
    gradients = [torch.autograd.grad(loss, student)[0] for loss in (total, expected.sum())]
    assert torch.allclose(found, expected, atol=1e-6) and torch.allclose(*gradients, atol=1e-6)


def test_each_column_has_its_own_head():
    result, columns = run(tasks(), sequence={"column_rank": 2}), Columns("out")
    for index, task in reversed(list(enumerate(tasks()))):
        model, encode = columns.use(task.name), tiny.tokenizer()
        logits = model(torch.tensor([encode(row["text"])["input_ids"] for row in task.test])).logits
        names = [model.config.id2label[int(best)] for best in logits.argmax(1)]
        right = sum(name == row["label"] for name, row in zip(names, task.test, strict=True))
        assert logits.shape[1] == 2 * index + 2 and 10 * right == result.matrix[2][index]


def test_a_bad_label_in_a_later_task_is_named_at_once():
    bad = Task("b", [{"text": "w1", "label": "ant"}, {"text": "w2"}], rows(0, 2, 0))
    with pytest.raises(ValueError, match="task 'b', row 1: the 'label'"):
        run([tasks()[0], bad])

from collections import Counter

import numpy as np
import pytest
import torch

from replay_trainer import ReplayConfig, ReplayTrainer
from tests.tiny import arguments


class Logistic(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.w = torch.nn.Parameter(start.clone())

    def forward(self, x, labels):
        logits = x @ self.w
        return {
            "loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.to(x.dtype)),
            "logits": logits,
        }


def stack(rows):
    return {
        "x": torch.from_numpy(np.stack([row["x"] for row in rows])),
        "labels": torch.tensor([row["labels"] for row in rows]),
    }


@pytest.fixture(scope="module")
def tasks():
    rng = np.random.default_rng(7)
    w_a, a, b, test, replay = (
        rng.standard_normal(shape) for shape in (20, (2000, 20), (300, 20), (5000, 20), (900, 20))
    )
    w_b = np.concatenate([-w_a[:10], w_a[10:]])
    w = np.zeros(20)
    for _ in range(600):
        w -= 0.3 * a.T @ (1 / (1 + np.exp(-a @ w)) - (a @ w_a > 0)) / len(a)

    def labelled(inputs, truth):
        return [{"x": x, "labels": int(x @ truth > 0)} for x in inputs]

    return (
        torch.tensor(w),
        labelled(b, w_b),
        labelled(replay, w_a),
        {"A": labelled(test, w_a), "B": labelled(test, w_b)},
    )


@pytest.mark.parametrize(
    ("n", "b", "a"),
    [(0, 0.967, 0.615), (30, 0.927, 0.643), (100, 0.862, 0.706), (300, 0.761, 0.811), (900, 0.693, 0.901)],
)
def test_logistic_regression_table(tasks, n, b, a):
    start, new, replay, held_out = tasks
    trainer = ReplayTrainer(
        Logistic(start),
        arguments(learning_rate=0.3, per_device_train_batch_size=300 + n, num_train_epochs=300),
        stack,
        new,
        replay_dataset=replay[:n] or None,
        retention_dataset=held_out,
        replay_config=ReplayConfig(replay_ratio=n / (300 + n), retention_steps=0),
    )
    trainer.train()
    slices = trainer.retention_report().slices
    assert trainer.state.global_step == 300
    assert [slices[task].base / 100 for task in "AB"] == pytest.approx([0.986, 0.598], abs=5.01e-4)
    assert [slices[task].score / 100 for task in "AB"] == pytest.approx([a, b], abs=5.01e-4)


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, number):
        self.seen += number.tolist()
        return {"loss": self.w.square()}


@pytest.mark.parametrize(("batch", "epochs"), [(1, 1), (64, 2)])
def test_each_new_row_trains_once_an_epoch_however_small_the_replay_set(batch, epochs):
    new, replay = [{"number": n} for n in range(10_000)], [{"number": -n} for n in range(1, 101)]
    trainer = ReplayTrainer(
        Recorder(),
        arguments(per_device_train_batch_size=batch, num_train_epochs=epochs),
        None,
        new,
        replay_dataset=replay,
        replay_config=ReplayConfig(replay_ratio=0.1),
    )
    trainer.train()
    seen = np.array(trainer.model.seen).reshape(epochs, 11_111)
    for epoch in seen:
        assert sorted(epoch[epoch >= 0]) == list(range(10_000))
        assert np.abs(np.cumsum(epoch < 0) - 0.1 * np.arange(1, 11_112)).max() < 1
    assert epochs == 1 or (seen[0] != seen[1]).mean() > 0.9
    uses = Counter(seen[seen < 0].tolist())
    assert len(uses) == 100 and max(uses.values()) - min(uses.values()) == 1
    logs = trainer.state.log_history[-1]
    assert logs["replay/new_rows"] == 10_000 * epochs
    assert logs["replay/row_share"] == logs["replay/token_share"] == pytest.approx(0.1, abs=1e-4)
    assert logs["replay/repeats"] == pytest.approx(11.11 * epochs)


def test_by_default_a_module_that_returns_only_its_loss_gets_ordinary_replay():
    new, replay = [{"number": n} for n in range(80)], [{"number": -n} for n in range(1, 9)]
    (trainer := ReplayTrainer(Recorder(), arguments(num_train_epochs=1), None, new, replay_dataset=replay)).train()
    assert trainer.state.global_step == 10 and set(trainer.model.seen) == set(range(-8, 80))

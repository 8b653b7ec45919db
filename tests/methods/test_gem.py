import copy

import numpy as np
import pytest
import torch
from transformers import TrainerCallback
from trl import SFTConfig

from replay_trainer import ReplayConfig, ReplaySFTTrainer, ReplayTrainer
from tests import tiny
from tests.methods.test_gem_projection import projected
from tests.tiny import arguments, data, distance, trained


def opposed(seed, count):
    """The new rows' prompts with other answers, so that the gradients conflict."""
    return [{**row, "label": (row["label"] + seed) % 3} for row in tiny.rows("classes", 8, 1)[:count]]


MEMORY = {"a": opposed(1, 4), "b": opposed(2, 3)}


def trainer(kind="gem", rows=None, margin=None, **changes):
    config = ReplayConfig(replay_ratio=0, gradient_projection=kind, projection_rows=rows, projection_margin=margin)
    options = {"processing_class": tiny.tokenizer(), "replay_dataset": MEMORY, "replay_config": config}
    return ReplayTrainer(tiny.bert(), arguments(**changes), None, data("classes", 8, 1), **options)


def gradient(model, rows):
    losses = [model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["label"]])).loss for row in rows]
    return torch.cat([part.flatten() for part in torch.autograd.grad(sum(losses) / len(rows), model.parameters())])


@pytest.mark.parametrize("kind", ["gem", "agem"])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_steps_match_a_naive_loop_on_the_whole_gradient(kind, accumulation):
    model = tiny.bert()
    moves = 0
    memories = list(MEMORY.values()) if kind == "gem" else [MEMORY["a"] + MEMORY["b"]]
    for _ in range(5):
        task_gradient = gradient(model, tiny.rows("classes", 8, 1))
        constraints = [gradient(model, rows) for rows in memories]
        step, moved = projected(task_gradient.double().numpy(), torch.stack(constraints).double().numpy())
        moves += moved
        torch.nn.utils.vector_to_parameters(tiny.weights(model) - 0.05 * torch.tensor(step).float(), model.parameters())
    shape = {"per_device_train_batch_size": 8 // accumulation, "gradient_accumulation_steps": accumulation}
    gem_trainer = trainer(kind, num_train_epochs=5, **shape)
    assert distance(trained(gem_trainer), tiny.weights(model)) < 1e-5
    assert gem_trainer.state.log_history[-1]["replay/projected_steps"] == moves > 0
    assert distance(tiny.weights(model), trained(trainer(None, num_train_epochs=5))) > 1e-3


@pytest.mark.parametrize("kind", ["gem_update", "agem_update"])
@pytest.mark.parametrize("margin", [0, None])
def test_adams_update_is_the_nearest_in_its_metric_that_opposes_no_memory(kind, margin):
    model = tiny.bert()
    moves = 0
    memories = list(MEMORY.values()) if kind == "gem_update" else [MEMORY["a"] + MEMORY["b"]]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-4, weight_decay=0)
    for _ in range(8):
        before = tiny.weights(model)
        constraints = torch.stack([gradient(model, rows) for rows in memories])
        parts = gradient(model, tiny.rows("classes", 8, 1)).split([weight.numel() for weight in model.parameters()])
        for parameter, part in zip(model.parameters(), parts, strict=True):
            parameter.grad = part.view_as(parameter)
        optimizer.step()
        squares = torch.cat([optimizer.state[weight]["exp_avg_sq"].flatten() for weight in model.parameters()]).double()
        scale = (squares.sqrt() + 4 * squares.mean().sqrt()).rsqrt()
        descent = ((before - tiny.weights(model)) / scale).numpy()
        normals = (constraints * scale).numpy()
        least = (0.1 if margin is None else 0) * np.linalg.norm(descent) * np.linalg.norm(normals, axis=1)
        corner = np.linalg.lstsq(normals, least)[0]  # From here, the margins are constraints through the origin.
        step, moved = projected(descent - corner, normals)
        moves += moved
        torch.nn.utils.vector_to_parameters(before - (torch.tensor(step + corner) * scale).float(), model.parameters())
    gem_trainer = trainer(
        kind, margin=margin, num_train_epochs=8, optim="adamw_torch", learning_rate=3e-3, adam_epsilon=1e-4
    )
    assert distance(trained(gem_trainer), tiny.weights(model)) < 1e-5
    assert gem_trainer.state.log_history[-1]["replay/projected_steps"] == moves > 0


def test_under_plain_sgd_the_update_is_the_gradient():
    assert distance(*(trained(trainer(kind, num_train_epochs=5)) for kind in ("gem", "gem_update"))) < 1e-5


@pytest.mark.parametrize(
    ("kind", "margin", "holds"), [("gem_update", 0, True), ("gem_update", 0.3, True), ("gem", None, False)]
)
def test_no_update_of_adamw_points_up_a_memory_gradient(kind, margin, holds):
    class Watching(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            self.before = copy.deepcopy(model)

        def on_step_end(self, args, state, control, model, **_):
            update = (tiny.weights(model) - tiny.weights(self.before)).double()
            cosines.extend(
                torch.cosine_similarity(update, gradient(self.before, rows).double(), 0) for rows in MEMORY.values()
            )

    cosines = []
    gem_trainer = trainer(
        kind,
        margin=margin,
        num_train_epochs=20,
        optim="adamw_torch",
        learning_rate=3e-3,
        weight_decay=0.1,
        max_grad_norm=1.0,
    )
    gem_trainer.add_callback(Watching)
    gem_trainer.train()
    assert len(cosines) == 40
    assert (max(cosines) <= 1e-4) == holds


def test_a_resumed_run_draws_the_same_memory_rows():
    def make(**changes):
        return trainer(rows=2, num_train_epochs=6, save_strategy="steps", save_steps=3, **changes)

    whole = make()
    resumed = make()
    assert distance(trained(whole), trained(resumed, resume_from_checkpoint="out/checkpoint-3")) == 0
    assert (
        resumed._replay.methods["gradient_projection"].projected_steps
        == whole._replay.methods["gradient_projection"].projected_steps
    )
    with pytest.raises(ValueError, match="gradient_projection"):
        trainer("agem", rows=2).train("out/checkpoint-3")


def test_trl_does_not_count_the_memory_among_its_tokens():
    def tokens(**config):
        options = {"train_dataset": data("prompt", 16, 1), "processing_class": tiny.tokenizer()}
        options |= {"replay_dataset": data("messages", 5, 2), "replay_config": ReplayConfig(lwf_weight=1, **config)}
        sft_trainer = ReplaySFTTrainer(tiny.llama(), arguments(SFTConfig), **options)
        sft_trainer.train()
        return sft_trainer.state.log_history[-1]["num_tokens"]

    assert tokens(gradient_projection="agem") == tokens()


def test_bad_input_is_refused():
    config = ReplayConfig(gradient_projection="gem")
    for memory, message in [(None, "without replay_dataset"), (data("tokens", 4, 2).to_iterable_dataset(), "streams")]:
        with pytest.raises(ValueError, match=message):
            ReplayTrainer(
                tiny.llama(),
                arguments(),
                tiny.collator(),
                data("tokens", 8, 1),
                replay_dataset=memory,
                replay_config=config,
            )

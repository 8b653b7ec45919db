import pytest
import torch
from trl import SFTConfig

from replay_trainer import ReplayConfig, ReplaySFTTrainer, ReplayTrainer
from tests import tiny
from tests.methods.test_projection import projected
from tests.tiny import arguments, data, distance, trained


def opposed(seed, count):
    """The new rows' prompts with other answers, so that the gradients conflict."""
    return [{**row, "label": (row["label"] + seed) % 3} for row in tiny.rows("classes", 8, 1)[:count]]


MEMORY = {"a": opposed(1, 4), "b": opposed(2, 3)}


def trainer(kind="gem", rows=None, **changes):
    config = ReplayConfig(replay_ratio=0, gradient_projection=kind, projection_rows=rows)
    options = {"processing_class": tiny.tokenizer(), "replay_dataset": MEMORY, "replay_config": config}
    return ReplayTrainer(tiny.bert(), arguments(**changes), None, data("classes", 8, 1), **options)


def gradient(model, rows):
    losses = [model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["label"]])).loss for row in rows]
    return torch.cat([part.flatten() for part in torch.autograd.grad(sum(losses) / len(rows), model.parameters())])


@pytest.mark.parametrize("kind", ["gem", "agem"])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_steps_match_a_naive_loop_on_the_whole_gradient(kind, accumulation):
    model, moves = tiny.bert(), 0
    memories = list(MEMORY.values()) if kind == "gem" else [MEMORY["a"] + MEMORY["b"]]
    for _ in range(5):
        own, constraints = gradient(model, tiny.rows("classes", 8, 1)), [gradient(model, rows) for rows in memories]
        step, moved = projected(own.double().numpy(), torch.stack(constraints).double().numpy())
        moves += moved
        torch.nn.utils.vector_to_parameters(tiny.weights(model) - 0.05 * torch.tensor(step).float(), model.parameters())
    shape = {"per_device_train_batch_size": 8 // accumulation, "gradient_accumulation_steps": accumulation}
    ours = trainer(kind, num_train_epochs=5, **shape)
    assert distance(trained(ours), tiny.weights(model)) < 1e-5
    assert ours.state.log_history[-1]["replay/projected_steps"] == moves > 0
    assert distance(tiny.weights(model), trained(trainer(None, num_train_epochs=5))) > 1e-3


def test_a_resumed_run_draws_the_same_memory_rows():
    def make(**changes):
        return trainer(rows=2, num_train_epochs=6, save_strategy="steps", save_steps=3, **changes)

    whole, resumed = make(), make()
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
        found = ReplaySFTTrainer(tiny.llama(), arguments(SFTConfig), **options)
        found.train()
        return found.state.log_history[-1]["num_tokens"]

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

from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback
from trl import SFTConfig

from replay_trainer import ReplayBuffer, ReplayConfig, ReplaySFTTrainer, ReplayTrainer, RoDConfig, RoDTrainer
from tests import tiny
from tests.tiny import arguments, data, distance, trained

ROWS = tiny.rows("tokens", 40, 1)
DER = {"replay_kl_weight": 2, "replay_weight": 0.5}


def trainer(buffer, rows=None, config=None, **training_args):
    settings = ReplayConfig(**{"replay_ratio": 0.25} | (config or {}))
    if rows is None:
        rows = data("tokens", 40, 1).to_iterable_dataset()
    args = {"max_steps": 6} | training_args
    return ReplayTrainer(
        tiny.llama(), arguments(**args), tiny.collator(), rows, replay_dataset=buffer, replay_config=settings
    )


def test_der_on_a_stream_matches_a_naive_loop():
    model, buffer, outputs = tiny.llama(), ReplayBuffer(5), {}

    def log_probs(row):
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        return logits[torch.tensor(row["labels"][1:]) != -100].log_softmax(1)

    for step in range(6):
        new, old = ROWS[6 * step : 6 * step + 6], [buffer.rows[slot] for slot in buffer._draw(2, f"42 {step}")]
        losses = [tiny.token_losses(model, row) for row in new] + [0.5 * tiny.token_losses(model, row) for row in old]
        kl = sum(
            torch.nn.functional.kl_div(log_probs(row), outputs[str(row)], reduction="sum", log_target=True)
            for row in old
        )
        ((torch.cat(losses).sum() + 2 * kl) / len(torch.cat(losses))).backward()
        torch.optim.SGD(model.parameters(), 0.05).step()
        model.zero_grad()
        buffer.add(new)
        outputs |= {str(row): log_probs(row).detach() for row in new}
    live_buffer = ReplayBuffer(5, top_k=64)
    assert distance(trained(trainer(live_buffer, config=DER)), tiny.weights(model)) < 1e-5
    assert live_buffer.rows == buffer.rows == ReplayBuffer.load("out/_replay/buffer.safetensors").rows
    assert live_buffer.seen == 36


@pytest.mark.parametrize(
    ("policy", "top_k", "config"), [("prioritised", 4, DER), ("balanced", None, {}), ("reservoir", None, DER)]
)
def test_accumulation_and_resuming_change_nothing(policy, top_k, config):
    def run(resume=None, **changes):
        buffer = ReplayBuffer(7, policy, top_k=top_k)
        weights = trained(trainer(buffer, data("tokens", 27, 1), config, **changes), resume_from_checkpoint=resume)
        assert buffer.seen == 27  # The second epoch offers no row again.
        return weights, buffer.rows

    whole = run(save_strategy="steps", save_steps=2, save_total_limit=3)
    for other in (run("out/checkpoint-2"), run(per_device_train_batch_size=1, gradient_accumulation_steps=8)):
        assert distance(whole[0], other[0]) < 1e-5 and whole[1] == other[1]
    assert not list(Path("out").glob("checkpoint-*/**/*buffer*"))
    Path("out/_replay/buffers/checkpoint-4.safetensors").unlink()
    with pytest.raises(ValueError, match="its buffer"):
        run("out/checkpoint-4")


def test_a_stream_that_can_be_read_once_loses_no_row():
    buffer = ReplayBuffer(100)
    trainer(buffer, iter(tiny.rows("tokens", 200, 1))).train()
    assert buffer.rows == tiny.rows("tokens", 200, 1)[:36]


def test_prioritised_rows_carry_their_real_rise_in_loss():
    class Measure(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            losses.append({str(row): float(tiny.token_losses(model, row).mean().detach()) for row in ROWS[:6]})

    losses, buffer = [], ReplayBuffer(12, "prioritised")
    ours = trainer(buffer, max_steps=3)
    ours.add_callback(Measure)
    ours.train()
    risen = [entry for entry in buffer._entries if entry.forgetting and str(entry.row) in losses[0]]
    expected = [losses[1][str(entry.row)] - losses[0][str(entry.row)] for entry in risen]
    assert risen and [entry.forgetting for entry in risen] == pytest.approx(expected, abs=1e-5)


def test_a_later_run_replays_a_saved_buffer_with_its_outputs_and_no_teacher():
    def sft(rows, replay, **config):
        options = {
            "processing_class": tiny.tokenizer(),
            "replay_dataset": replay,
            "replay_config": ReplayConfig(**config),
        }
        return ReplaySFTTrainer(
            tiny.llama(), arguments(SFTConfig, packing=True, max_length=20), train_dataset=rows, **options
        )

    sft(data("prompt", 30, 1), ReplayBuffer(6, top_k=8)).train()
    saved = ReplayBuffer.load("out/_replay/buffer.safetensors")
    later = sft(data("text", 30, 2), saved.by_task(), replay_ratio=0.25, **DER)
    later.train()
    assert later._replay.context.starting_model.digest is None and later.state.log_history[-1]["replay/kl_replay"] > 0


def test_what_needs_fixed_rows_is_refused():
    for config in ({"gradient_projection": "gem"}, {"ewc_lambda": 1}, {"teacher_top_k": 2, **DER}):
        with pytest.raises(ValueError, match="by_task"):
            trainer(ReplayBuffer(2), config=config)
    with pytest.raises(ValueError, match="by_task"):
        RoDTrainer(tiny.llama(), arguments(), replay_dataset=ReplayBuffer(2), replay_config=RoDConfig())
    with pytest.raises(ValueError, match="dataloader_num_workers"):
        trainer(ReplayBuffer(2), dataloader_num_workers=1)
    raw = ReplayBuffer(2)
    raw.add([{"text": "w1 w2"}])
    with pytest.raises(ValueError, match="raw text"):
        trainer(raw)

"""Every trainer and method, `compare` and `repair` on pretend GPUs, and where memory is short."""

import copy
import shutil
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch
import trl
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Seq2SeqTrainingArguments

from benchmarks import operations
from replay_trainer import ReplayConfig, ReplayMixin, ReplaySeq2SeqTrainer, ReplayTrainer
from replay_trainer.evaluate import Slice, compare
from replay_trainer.inference import memory
from replay_trainer.training.joined_pass import JoinedPass
from tests import tiny
from tests.kinds.trainers import pairs
from tests.pretend_devices import FIRST, pretend_gpus, split_in_two, tensors_in
from tests.repairing.test_repair import NEW, fit, pair, run_repair
from tests.trainers.test_gpu import OPTIONS, change, error, make


@pytest.fixture(autouse=True)
def with_no_accelerator_left_over():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_the_pretence_refuses_what_cuda_does_and_counts_waits():
    with pretend_gpus() as devices:
        first, second = torch.ones(2).to("cuda"), torch.ones(2, device="cuda:1")
        for mistake in (lambda: first + second, lambda: first * torch.ones(2), first.numpy):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()
        assert (first * torch.tensor(2))[torch.tensor([0])].device == FIRST and not devices.waits.total()
        assert float(first[first > 0].sum()) == 2 and devices.waits.total() == 2


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("is_tied", [False, True], ids=["one GPU", "two GPUs, tied"])
def test_each_option_trains_as_on_the_cpu(option, is_tied):
    settings = {"max_steps": 3, "label_smoothing_factor": 0.1 * is_tied}
    expected = change(make(option, tiny.llama(tie_word_embeddings=is_tied), **settings))
    shutil.rmtree("out")
    with pretend_gpus():
        model = tiny.llama(tie_word_embeddings=is_tied)
        found = change(make(option, split_in_two(model) if is_tied else model, **settings))
    assert error(found, expected) < 1e-3


def length_reward(completions, **_):
    return [float(len(text)) for text in completions]


def trl_trainer(name, make_model=tiny.llama, old=None, **options):
    rows, given, settings = pairs(8, 1), {}, {"bf16": False, "max_steps": 2, tiny.CHECKPOINTING: False}
    if name in ("GRPO", "RLOO"):
        rows, given["reward_funcs"] = [{"prompt": text} for text in tiny.sentences(8, 1)], length_reward
        settings |= {"num_generations": 2, "max_completion_length": 3, "beta": 0}
    elif name != "Reward":
        given["ref_model"] = make_model()
    args = tiny.arguments(getattr(trl, f"{name}Config"), **settings | options.pop("settings", {}))
    config = ReplayConfig(replay_ratio=0.5, **options.pop("config", {})) if old else ReplayConfig(replay_ratio=0)
    return type("Mixed", (ReplayMixin, getattr(trl, f"{name}Trainer")), {})(
        model=make_model(),
        args=args,
        train_dataset=tiny.datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        replay_dataset=old,
        replay_config=config,
        **{"retention_dataset": False} | given | options,
    )


def reward_model():
    torch.manual_seed(0)
    return tiny.transformers.LlamaForSequenceClassification(tiny.llama(num_labels=1).config)


def other_trainer(name):
    if name == "Reward":
        return trl_trainer(name, reward_model, pairs(8, 2))
    if name == "Seq2Seq":
        args = tiny.arguments(Seq2SeqTrainingArguments, max_steps=2)
        replay = {"replay_dataset": tiny.rows("pairs", 9, 2), "replay_config": ReplayConfig(replay_kl_weight=1)}
        return ReplaySeq2SeqTrainer(tiny.t5(), args, tiny.collator(), tiny.data("pairs", 24, 1), **replay)
    if name == "SFT":
        return make("distillation", tiny.llama(), is_sft=True, max_steps=2)
    return trl_trainer(name, old=tiny.rows("text", 9, 2), config={"replay_kl_weight": 1})


@pytest.mark.parametrize("name", ["SFT", "Seq2Seq", "DPO", "KTO", "GRPO", "RLOO", "Reward"])
def test_each_trainer_trains_as_on_the_cpu(name, without_triton):
    found = []
    for place in (nullcontext, pretend_gpus):
        AcceleratorState._reset_state(reset_partial_state=True)
        with place():
            (trainer := other_trainer(name)).train()
            found.append(tiny.weights(trainer.model).cpu())
    assert tiny.distance(*found) < 1e-5


@pytest.fixture
def without_triton(monkeypatch):
    """TRL's kernels need a real GPU."""
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: False, raising=False)


@pytest.mark.parametrize("is_sft", [False, True])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_replay_rows_within_the_pass_of_new_rows_give_the_same_weights(
    is_sft, accumulation, monkeypatch, without_triton
):
    settings = {"replay_mode": "added", "replay_ratio": 0.3, "replay_kl_weight": 2, "first_token_weight": 3}
    monkeypatch.setitem(OPTIONS, "added", settings | {"replay_weight": 0.5, "replay_loss_mean": "separate"})
    given = {"is_sft": is_sft, "lora_rank": 2, "max_steps": 3, "gradient_accumulation_steps": accumulation}
    expected = change(separate := make("added", tiny.llama(), logging_steps=1, **given))
    joined, around_loss = [], JoinedPass.around_loss
    monkeypatch.setattr(JoinedPass, "around_loss", lambda *args: joined.append(1) or around_loss(*args))
    with pretend_gpus():
        together = make("added", tiny.llama(), logging_steps=1, **given)
        assert error(change(together), expected) < 1e-4
    logs = [
        [log[key] for log in one.state.log_history if "loss" in log for key in ("loss", "replay/loss")]
        for one in (separate, together)
    ]
    is_chunked = getattr(together.args, "loss_type", None) == "chunked_nll"  # An older TRL keeps its own loss.
    assert len(joined) == (0 if is_chunked else 3) and logs[0] == pytest.approx(logs[1], rel=1e-3)


def test_a_default_step_waits_once_more_than_the_stock_one_at_most():
    (stock_operations, stock_waits), (ours, waits) = (operations.count(is_on, layers=8) for is_on in (False, True))
    assert 0 < waits <= stock_waits + 1 and stock_operations < ours < 1.3 * stock_operations


def test_compare_and_repair_give_what_they_do_on_the_cpu():
    def scores(base, tuned):
        prompts = [{"prompt": text, "completion": "w1"} for text in tiny.sentences(40, 1)]
        slices = {
            "text": tiny.rows("text", 40, 2),
            "choice": [row | {"choices": [" w1", " w2"], "answer": 0} for row in prompts],
        }
        slices |= {metric: Slice(prompts, metric=metric, max_new_tokens=3) for metric in ("exact_match", "drift")}
        return [one.score for one in compare(base, tuned, slices, tiny.tokenizer(), progress=False).slices.values()]

    def repaired(device):
        base = pair()[0]
        adapter = fit(
            peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules="all-linear")), NEW, 20, 0.01
        )
        with pretend_gpus() if device == "cuda" else nullcontext():
            assert run_repair(base.to(device), adapter.to(device), distill_steps=4, output_dir=device).repair.chosen
        return load_file(f"{device}/adapter_model.safetensors")

    expected = scores(*pair())
    with pretend_gpus():
        assert scores(*map(split_in_two, pair())) == pytest.approx(expected, rel=1e-4)
    with torch.random.fork_rng():
        on_cpu = repaired("cpu")
    torch.testing.assert_close(repaired("cuda"), on_cpu, atol=1e-4, rtol=1e-3)


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.values = max([self.values, *(tensor.numel() for tensor in tensors_in(result))])
        return result


@pytest.mark.parametrize("name", ["DPO", "KTO", "RLOO"])
def test_replay_beside_a_preference_loss_never_holds_a_rows_logits(name):
    vocabulary, tokens = 20_000, 400
    old = [{"text": text} for text in tiny.sentences(4, 0, tokens, tokens)]
    shape = {"vocab_size": vocabulary, "max_position_embeddings": 512}
    settings = {"max_steps": 1, "per_device_train_batch_size": 2}
    trainer = trl_trainer(name, lambda: tiny.llama(**shape), old, settings=settings, config={"replay_kl_weight": 1})
    with Largest() as largest:
        trainer.train()
    assert 0 < largest.values < tokens * vocabulary / 2


def test_a_reward_model_keeps_ranking_the_pairs_that_it_replays():
    old = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in pairs(8, 2)]
    settings = {"max_steps": 12, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    losses = []
    for replayed in (None, old):
        trainer = trl_trainer("Reward", reward_model, replayed, retention_dataset={"old": old}, settings=settings)
        trainer.train()
        losses.append(trainer.retention_report().slices["old"].score)
    assert losses[1] < losses[0] - 0.1
    with pytest.raises(ValueError, match="needs pairs, with 'chosen' and 'rejected'"):
        trl_trainer("Reward", reward_model, tiny.rows("text", 8, 1))


def short_of_memory(model, most_tokens, in_training=False):
    def check(_, inputs):
        if inputs[0].numel() > most_tokens and torch.is_grad_enabled() == in_training:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.get_input_embeddings().register_forward_pre_hook(check)
    return model


def answers(model, longest=9):
    rows = [{"prompt": text, "completion": " w1"} for text in tiny.sentences(30, 0, longest // 2, longest)]
    slices = {"said": Slice(rows, metric="exact_match", max_new_tokens=5)}
    if longest < 50:
        slices["loss"] = rows
    if longest < 50 and not model.config.is_encoder_decoder:
        slices |= {"drift": Slice(rows, metric="drift", max_new_tokens=4)}
    report = compare(model, copy.deepcopy(model), slices, tiny.tokenizer(), progress=False)
    return [(item["tuned"], round(item["tuned_score"], 3)) for item in report.items]


@pytest.mark.parametrize("make_model", [tiny.llama, tiny.t5])
def test_scoring_takes_fewer_rows_when_memory_runs_out(make_model):
    assert answers(short_of_memory(make_model(), 40)) == answers(make_model())


def test_a_prompt_too_long_for_one_pass_is_read_in_pieces():
    model = tiny.llama(max_position_embeddings=512)
    assert answers(short_of_memory(copy.deepcopy(model), 100), 300) == answers(model, 300)


def test_self_replay_writes_the_same_rows_when_memory_runs_out():
    def written(model, folder):
        make("self", model, output_dir=folder)
        return Path(folder, "_replay/self_replay.jsonl").read_text()

    assert written(short_of_memory(tiny.llama(), 30), "tight") == written(tiny.llama(), "roomy")


def test_a_row_that_does_not_fit_is_named_with_the_setting_to_lower():
    long_rows = [{"text": text} for text in tiny.sentences(4, 0, 50, 50)]
    model = short_of_memory(tiny.llama(), 30)
    with pytest.raises(torch.OutOfMemoryError, match=r"A row of 5\d tokens does not fit.*Lower max_length"):
        compare(model, model, long_rows, tiny.tokenizer(), progress=False)
    model, args = short_of_memory(tiny.llama(), 45, in_training=True), tiny.arguments(per_device_train_batch_size=2)
    replay = {"replay_dataset": long_rows, "replay_config": ReplayConfig(replay_ratio=0.3, replay_mode="added")}
    trainer = ReplayTrainer(
        model, args, tiny.collator(), tiny.data("tokens", 8, 1), processing_class=tiny.tokenizer(), **replay
    )
    with pytest.raises(torch.OutOfMemoryError, match=r"1 replay row of 5\d tokens.*Lower replay_max_length"):
        trainer.train()


def test_generation_takes_as_many_rows_as_half_the_free_memory_holds(monkeypatch):
    model = tiny.llama()
    cache = model(torch.ones(1, 50, dtype=torch.long), use_cache=True).past_key_values
    per_row = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) + 16 * len(tiny.VOCABULARY)
    for free, expected in {20 * per_row: 10, 0: 1, 10**12: 64}.items():
        monkeypatch.setattr(memory, "free_bytes", lambda device, free=free: free)
        assert memory.rows_that_fit(model, FIRST, 50, 64) == expected

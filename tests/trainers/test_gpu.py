"""Settings that people turn on for a GPU. These run on the CPU, or on a GPU with `ON_GPU=1` as in `benchmarks.gpu`."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from transformers.models.llama import modeling_llama
from trl import SFTConfig

from replay_trainer import ReplayBuffer, ReplayConfig, ReplaySFTTrainer, ReplayTrainer, RoDConfig, RoDTrainer
from replay_trainer.evaluate import compare
from tests import tiny

ON_GPU = bool(os.environ.get("ON_GPU"))
OLD, KEPT = tiny.rows("tokens", 9, 2), tiny.rows("text", 9, 3)
REPLAY = {"replay_ratio": 0.25}
OPTIONS = {
    "replay": REPLAY | {"replay_weight": 2},
    "buffer": REPLAY | {"replay_kl_weight": 3},
    "self": REPLAY | {"self_replay_rows": 6, "self_replay_length": 4},
    "auto": {"auto": True, "self_replay_rows": 6, "self_replay_length": 4},
    "distillation": REPLAY | {"replay_kl_weight": 6},
    "stored": REPLAY | {"replay_kl_weight": 6, "teacher_top_k": 8},
    "lwf": REPLAY | {"lwf_weight": 3},
    "budget": REPLAY | {"keep_budget": True, "max_drop": 5, "steering_steps": 2},
    "ewc": REPLAY | {"ewc_lambda": 6, "ewc_labels": "data", "ewc_gamma": 1},
    "mas": REPLAY | {"ewc_pull": 0.5, "ewc_importance": "mas"},
    "si": REPLAY | {"ewc_lambda": 1, "ewc_importance": "si"},
    "gem": REPLAY | {"gradient_projection": "gem"},
    "gem_update": REPLAY | {"gradient_projection": "gem_update", "projection_margin": 0.5},
    "rod": {"specialist_max_steps": 2},
}


@pytest.fixture(autouse=True)
def with_no_accelerator_left_over():
    assert torch.cuda.is_available() == ON_GPU
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_DYNAMO_BACKEND", None)


def make(option, model, is_sft=False, callbacks=None, lora_rank=None, **settings):
    AcceleratorState._reset_state(reset_partial_state=True)
    settings = {"use_cpu": not ON_GPU, "max_steps": 6, "learning_rate": 0.02} | settings
    config = (RoDConfig if option == "rod" else ReplayConfig)(**OPTIONS[option], lora_rank=lora_rank, retention_steps=0)
    given = {
        "train_dataset": tiny.data("tokens", 24, 1),
        "replay_dataset": {"self": "self", "auto": None, "buffer": ReplayBuffer(6, top_k=4)}.get(option, OLD),
        "retention_dataset": {"kept": tiny.rows("text", 24, 3) if option == "budget" else KEPT},
        "processing_class": tiny.tokenizer(),
        "replay_config": config,
        "callbacks": callbacks,
    }
    if is_sft:
        return ReplaySFTTrainer(model, tiny.arguments(SFTConfig, **settings), **given)
    return (RoDTrainer if option == "rod" else ReplayTrainer)(
        model, tiny.arguments(**settings), tiny.collator(), **given
    )


def change(trainer, resume=None):
    """Train, and return the change in the trainable weights."""

    def weights():
        return torch.cat(
            [one.detach().flatten().float().cpu() for one in trainer.model.parameters() if one.requires_grad]
        )

    start = weights()
    trainer.train(resume)
    assert torch.tensor(trainer.retention_report().slices["kept"].drop).isfinite()
    return weights() - start


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def quantized():
    """Return a 4-bit model with biases, which bitsandbytes rounds in its first forward pass."""
    if not Path("base").exists():
        model = tiny.llama(hidden_size=64, intermediate_size=64, initializer_range=0.1, attention_bias=True)
        for name, parameter in model.named_parameters():
            parameter.data += name.endswith("bias") * torch.randn_like(parameter) / 10
        model.save_pretrained("base")
    bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "base", quantization_config=bits, device_map={"": 0 if ON_GPU else "cpu"}
    )
    for module in model.modules():  # Whatever this CPU is.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = True
    return model


@pytest.mark.parametrize("option", OPTIONS)
def test_qlora_resumes_with_each_option(option):
    settings = {"lora_rank": 2, "is_sft": option in ("distillation", "mas"), "save_strategy": "steps", "save_steps": 3}
    settings |= {"optim": "adamw_torch", "learning_rate": 3e-3, "max_steps": 5}
    whole = change(trainer := make(option, quantized(), **settings))
    assert trainer.retention_report().settings["tuned"]["quantization"] == "bitsandbytes, 4 bits"
    resumed = make(option, quantized(), **settings)
    resumed.train("out/checkpoint-3")
    ends = [peft.get_peft_model_state_dict(one.model) for one in (trainer, resumed)]
    first, second = (torch.cat([value.flatten().float() for value in end.values()]) for end in ends)
    # Older versions of TRL make the adapter bfloat16, and PEFT resumes it in float32.
    is_recast = len({value.dtype for end in ends for value in end.values()}) > 1
    assert (first - second).norm() <= (0.03 if is_recast else 1e-3) * whole.norm() > 0
    assert resumed.retention_report().slices["kept"].base == trainer.retention_report().slices["kept"].base


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("option", ["distillation", "ewc", "gem_update", "rod"])
def test_gradient_checkpointing_changes_nothing(option, is_reentrant):
    settings = {tiny.CHECKPOINTING: True, f"{tiny.CHECKPOINTING}_kwargs": {"use_reentrant": is_reentrant}}
    expected = change(make(option, tiny.llama(), output_dir="plain"))
    assert error(change(make(option, tiny.llama(), **settings)), expected) < 1e-4


class Step3(transformers.TrainerCallback):
    """Makes step 3 overflow or, for a run without a scaler, gives that step a learning rate of 0."""

    def __init__(self, overflows):
        self.overflows = overflows

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        self.is_due = state.global_step == 2
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * (self.overflows or not self.is_due)

    def on_train_begin(self, args, state, control, model, **_):
        self.is_due = False
        model.model.norm.weight.register_hook(
            lambda found: found + torch.inf if self.overflows and self.is_due else None
        )


@pytest.mark.parametrize("option", ["distillation", "ewc", "si", "gem", "gem_update"])
def test_float16_with_a_scaler_and_a_skipped_step_follows_float32(option):
    exact = make(option, tiny.llama(), callbacks=[Step3(False)], output_dir="exact")
    expected = change(exact)
    trainer = make(option, tiny.llama(), callbacks=[Step3(True)], fp16=True)
    # Accelerate makes none for a CPU, and a GPU's starts so high that the first steps would overflow too.
    trainer.accelerator.native_amp = True
    trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type, init_scale=256)
    assert error(change(trainer), expected) < 0.02 and trainer.accelerator.scaler.get_scale() == 128
    if option in ("ewc", "si"):
        files = (load_file(f"{folder}/_replay/importance.safetensors") for folder in ("out", "exact"))
        assert error(*(torch.cat([found[name].flatten() for name in sorted(found)]) for found in files)) < 0.05


@pytest.mark.parametrize("option", ["distillation", "stored", "ewc"])
def test_bfloat16_follows_float32_more_closely_than_replay_alone_does(option):
    expected, other = change(make(option, tiny.llama())), change(make("replay", tiny.llama()))
    shutil.rmtree("out")
    assert error(change(make(option, tiny.llama(), bf16=True)), expected) < 0.4 * error(other, expected)


@pytest.mark.parametrize("option", ["distillation", "ewc", "rod"])
def test_a_model_kept_in_bfloat16_is_reported_as_compare_finds_it(option):
    trainer = make(option, tiny.llama().bfloat16())
    assert change(trainer).norm() > 0
    found = compare(tiny.llama().bfloat16().to(trainer.args.device), trainer.model, {"kept": KEPT}, tiny.tokenizer())
    assert found.slices["kept"].drop == pytest.approx(trainer.retention_report().slices["kept"].drop, abs=0.02)


@pytest.mark.parametrize("how", ["argument", "beforehand"])
def test_torch_compile_changes_nothing(how, monkeypatch):
    monkeypatch.setitem(OPTIONS, "both", OPTIONS["distillation"] | OPTIONS["ewc"])
    expected = change(plain := make("both", tiny.llama(num_hidden_layers=1), max_steps=3))
    backend, model = "inductor" if ON_GPU and how == "argument" else "eager", tiny.llama(num_hidden_layers=1)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    if how == "argument":
        trainer = make(
            "both",
            model,
            max_steps=3,
            torch_compile=True,
            torch_compile_backend=backend,
            tf32=False if ON_GPU else None,
        )
    else:
        trainer = make("both", torch.compile(model, backend=backend), max_steps=3, remove_unused_columns=False)
    assert error(change(trainer), expected) < 1e-3 and torch._dynamo.utils.counters["stats"]["unique_graphs"]
    drops = [one.retention_report().slices["kept"].drop for one in (plain, trainer)]
    assert drops[0] == pytest.approx(drops[1], abs=1e-3)


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="Needs Liger.")
@pytest.mark.parametrize(("option", "is_sft"), [("distillation", False), ("lwf", True), ("ewc", False), ("rod", False)])
def test_liger_changes_nothing(option, is_sft):
    brief = {"is_sft": is_sft, "max_steps": 2, "per_device_train_batch_size": 4}
    expected = change(plain := make(option, tiny.llama(num_hidden_layers=1), output_dir="plain", **brief))
    brief["liger_kernel_config"] = {"rms_norm": ON_GPU}  # Triton's interpreter cannot run that one.
    with patch.dict(vars(modeling_llama)):  # Liger patches the module, for every later model.
        trainer = make(option, tiny.llama(num_hidden_layers=1), use_liger_kernel=True, **brief)
        assert error(change(trainer), expected) < 1e-3 and "Liger" in repr(trainer.model)
    drops = [one._replay.reporter.report().slices["kept"].drop for one in (plain, trainer)]
    assert drops[0] == pytest.approx(drops[1], abs=1e-4)


def test_with_several_gpus_in_one_process_the_first_trains_the_same_steps():
    expected = change(make("distillation", tiny.llama()))
    args = tiny.arguments(use_cpu=not ON_GPU, max_steps=6, learning_rate=0.02, per_device_train_batch_size=4)
    args._n_gpu = 2
    given = {"replay_dataset": OLD, "retention_dataset": {"kept": KEPT}, "processing_class": tiny.tokenizer()}
    with pytest.warns(UserWarning, match="sees 2 GPUs.*gradient_accumulation_steps=2.*notebook_launcher"):
        config = ReplayConfig(**OPTIONS["distillation"])
        trainer = ReplayTrainer(
            tiny.llama(), args, tiny.collator(), tiny.data("tokens", 24, 1), replay_config=config, **given
        )
    assert error(change(trainer), expected) < 1e-4 and args.gradient_accumulation_steps == 1

"""Half precision and quantized bases. The other tests hide the GPU, so these run in a process of their own."""

import functools
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from replay_trainer import ReplayConfig, ReplayTrainer
from tests import tiny
from tests.distributed.test_engines import ROOT


def on_the_gpu(*arguments):
    first = os.environ["HIDDEN_GPUS"].split(",")[0]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": first, "PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@functools.cache
def has_gpu():
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return torch.version.cuda is not None and on_the_gpu("-c", probe).returncode == 0


def change(model, strength, lora_rank=None, **settings):
    """What training with replay, distillation and EWC adds to the trainable weights."""
    AcceleratorState._reset_state(reset_partial_state=True)
    args = tiny.arguments(use_cpu=not torch.cuda.is_available(), max_steps=20, **settings)
    config = ReplayConfig(
        replay_ratio=0.25, replay_kl_weight=1, ewc_lambda=strength, ewc_labels="data", lora_rank=lora_rank
    )
    data = {"replay_dataset": tiny.rows("tokens", 9, 2), "retention_dataset": tiny.rows("text", 9, 3)}
    new = tiny.data("tokens", 24, 1)
    trainer = ReplayTrainer(model, args, tiny.collator(), new, None, tiny.tokenizer(), **data, replay_config=config)

    def weights():
        return torch.cat(
            [found.detach().flatten().cpu() for found in trainer.model.parameters() if found.requires_grad]
        )

    start = weights()
    trainer.train()
    assert all(torch.tensor(found.drop).isfinite() for found in trainer.retention_report().slices.values())
    return weights() - start


def check(kind):
    if kind == "quantized":
        tiny.llama(hidden_size=64, intermediate_size=64).save_pretrained("base")
        quantized = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": {"": 0}}
        bases = [transformers.AutoModelForCausalLM.from_pretrained("base", **quantized) for _ in range(2)]
        adam = {"lora_rank": 2, "optim": "adamw_torch", "learning_rate": 3e-3}
        free, held = (change(base, strength, **adam) for base, strength in zip(bases, (1e-9, 1e4), strict=True))
        assert 0 < held.norm() < 0.5 * free.norm()
        return
    free, held = (change(tiny.llama(), strength) for strength in (1e-9, 5))
    assert (change(tiny.llama(), 5, **{kind: True}) - held).norm() < 0.5 * (free - held).norm()


@pytest.mark.parametrize("kind", ["bf16", "fp16", "quantized"])
def test_on_a_gpu(kind):
    if not has_gpu() or (kind == "quantized" and not find_spec("bitsandbytes")):
        pytest.skip("Needs a GPU, and a quantized base needs bitsandbytes.")
    done = on_the_gpu(__file__, kind)
    assert done.returncode == 0, done.stderr[-6000:]


if __name__ == "__main__":
    check(sys.argv[1])

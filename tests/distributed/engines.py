"""Real engines on two CPU ranks."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers import Trainer, TrainingArguments

from replay_trainer.testing import engines
from tests import tiny

EXACT = ("ddp", "zero1", "zero2", "zero3", "fsdp2", "zero2 offload", "zero3 offload", "fsdp2 lean")
HALF = ("zero2 bf16", "zero3 bf16", "fsdp2 bf16")


def join(engine, rank, port):
    """What a launcher would do for this process."""
    if engine != "single":
        os.environ.update(engines.rank_environment(rank, port))
    if engine.startswith("zero"):
        engines.prepare_deepspeed_for_cpu()


def arguments(cls=TrainingArguments, **settings):
    return engines.arguments(cls, **tiny.settings(cls) | settings)


@contextmanager
def loading(engine):
    """With `cpu_ram_efficient_loading` only the first rank's weights are real. The others' are here made NaN."""
    start = Trainer.__init__

    def spoil(trainer, *args, **kwargs):
        start(trainer, *args, **kwargs)
        for parameter in trainer.model.parameters() if "lean" in engine and trainer.args.process_index else ():
            parameter.data = torch.full_like(parameter, torch.nan)

    with patch.object(Trainer, "__init__", spoil):
        yield


def whole_weights(trainer, engine):
    model = trainer.model
    if engine == "ddp":
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    if engine.startswith("fsdp"):
        return torch.cat([parameter.detach().full_tensor().flatten().float() for parameter in model.parameters()])
    if engine.startswith("zero"):
        assert trainer.model_wrapped.zero_optimization_stage() == int(engine[4])
        assert bool(trainer.model_wrapped.zero_cpu_offload()) == ("offload" in engine)
        assert trainer.model_wrapped.bfloat16_enabled() == ("bf16" in engine)
    if not engine.startswith("zero3"):
        return tiny.weights(model)
    import deepspeed

    assert any(parameter.ds_tensor.numel() < parameter.ds_numel for parameter in model.parameters())
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return tiny.weights(model)

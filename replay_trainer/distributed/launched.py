"""Joining the processes that `accelerate launch` or `torchrun` started, before there is a trainer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env, patch_environment
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from replay_trainer.distributed import Ranks

# The other ranks wait while the first one filters or writes a report.
_TIMEOUT = timedelta(hours=24)


def launcher_manages_weights() -> bool:
    """Return whether the launcher asked for DeepSpeed or FSDP, which place and cast the weights themselves."""
    return any(map(parse_flag_from_env, ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP")))


def launched_ranks() -> Ranks:
    """Return the launched processes, or this one alone."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return Ranks()
    state: Any = PartialState(cpu=not torch.accelerator.is_available(), timeout=_TIMEOUT)
    return Ranks(state.process_index, state.num_processes, state.device)


@contextmanager
def loading_whole_models() -> Iterator[None]:
    """Make `from_pretrained` load every weight on every rank, although ZeRO-3 or FSDP is set up."""
    unset_hf_deepspeed_config()
    with patch_environment(fsdp_cpu_ram_efficient_loading="false", accelerate_deepspeed_zero3_init="false"):
        yield

"""Changes to shared state that last for one `with` block."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from replay_trainer.versions import check_has


@contextmanager
def patched(owner: object, **values: object) -> Iterator[None]:
    """Set instance attributes, which may shadow methods, and put back what was there."""
    check_has(owner, *values)
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


@contextmanager
def private_rng(*seed: int) -> Iterator[None]:
    """Seed the global generators, and leave training's random state as it was."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    number = int(np.random.SeedSequence(seed).generate_state(1)[0])
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices, device_type="cuda"):
            random.seed(number)
            np.random.seed(number)
            torch.default_generator.manual_seed(number)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout and no gradient. Afterwards each submodule is back in the mode it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training

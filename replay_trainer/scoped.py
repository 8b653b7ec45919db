"""Changes to shared state that last for one `with` block."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from replay_trainer.versions import check_has


@contextmanager
def patched(owner: object, **values: object) -> Iterator[None]:
    """Set instance attributes, which may shadow methods, and restore the previous ones on exit."""
    check_has(owner, *values)
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)


@contextmanager
def private_rng(*seed: int) -> Iterator[None]:
    """Seed the global random generators within the block, and restore their state on exit."""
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
    """Run the block in eval mode without gradients, and then restore each submodule's own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training

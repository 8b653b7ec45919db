"""The starting model, beside the one in training: with its adapter off, or as a frozen copy, maybe the trainer's."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from replay_trainer.distributed import reshard
from replay_trainer.distributed.copies import forbid_forward, readers
from replay_trainer.distributed.engine import Engine
from replay_trainer.models.checksums import parameters_digest, settings_digest
from replay_trainer.models.lineage import plain_name
from replay_trainer.models.lora import AdapterSwitch, has_fresh_adapter


class Teacher:
    """All ranks call each method together. `digest` is of the starting weights."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.digest: str | None = None
        self._kept: torch.nn.Module | None = None
        self._ready: torch.nn.Module | None = None
        self._switch: AdapterSwitch | None = None
        self._is_copy = self._is_borrowed = self._is_checked = self._is_stand_in = False

    @property
    def name(self) -> str:
        if self._is_borrowed:
            return "the trainer's reference model"
        if self._is_stand_in:
            return "a frozen copy of base_model"
        return "a frozen copy" if self._is_copy else "the model with its adapter off"

    def forget(self) -> None:
        self.digest = self._kept = None

    def identify(self, model: torch.nn.Module, expected: str | None) -> str:
        """Before any checkpoint is loaded into the model. `expected` is that checkpoint's `digest`."""
        found = self.digest or parameters_digest(model)
        if expected not in (None, found):
            raise ValueError(
                "The teacher is the model that training started from, but this one's weights differ. Pass the "
                "starting model, not the checkpoint, and set the seed before making any new layer of it."
            )
        self.digest = found
        return found

    def take(
        self, model: torch.nn.Module, stack: ExitStack, reference: torch.nn.Module | None, is_stand_in: bool
    ) -> None:
        """For one run of training. A further run keeps the first one's. A copy shares the weights that are frozen."""
        if self._kept is None:
            self._is_checked, self._is_borrowed = False, reference is not None and self._is_same(reference, model)
            self._is_copy = not (self._is_borrowed or (has_fresh_adapter(model) and not is_stand_in))
            self._is_stand_in, own = is_stand_in, reference if self._is_borrowed else model
            self._kept = self.engine.frozen_copy(model).eval() if self._is_copy else own
        assert self._kept is not None
        is_ready = self.engine.takes_weights or not self._is_copy
        self._ready = self._kept if is_ready else stack.enter_context(self.engine.ready_to_score(self._kept))
        self._switch = None if self._is_copy else AdapterSwitch(self._kept)
        stack.callback(setattr, self, "_ready", None)

    def _is_same(self, reference: torch.nn.Module, model: torch.nn.Module) -> bool:
        """As the engine will round it."""
        ours, theirs = readers(model), readers(reference)
        if list(ours) != list(theirs) or settings_digest(model) != settings_digest(reference):
            return False
        pairs = ((ours[name]().cpu(), theirs[name]().cpu()) for name in ours)
        # A list, since every rank must read them all.
        same = [one.to(self.engine.dtype or one.dtype).float().equal(other.float()) for one, other in pairs]
        return all(self.engine.ranks.gather(all(same)))

    def begin(self) -> None:
        """The engine may have wrapped the model's layers, or rounded buffers such as its rotary frequencies."""
        if self._ready is not None and not self._is_copy:
            self._switch = AdapterSwitch(self._ready)
        elif self._ready is not None:
            dtypes = {_plain_buffer_name(name): buffer.dtype for name, buffer in self.engine.model.named_buffers()}
            for name, buffer in self._ready.named_buffers():
                buffer.data = buffer.data.to(dtypes.get(_plain_buffer_name(name), buffer.dtype))

    @contextmanager
    def running(self) -> Iterator[torch.nn.Module]:
        """Without dropout or gradient, in training's precision."""
        if self._ready is None:
            raise RuntimeError("There is a teacher only during training, for a method whose `needs` has 'teacher'.")
        is_untried, self._is_checked = self._is_copy and not self._is_checked, True
        with (
            torch.no_grad(),
            self.engine.autocast(),
            self._switch.off() if self._switch else nullcontext(),
            forbid_forward(self.engine.model) if is_untried else nullcontext(),
        ):
            yield self._ready
        if (self._is_copy or self._is_borrowed) and self.engine.shards_weights:
            reshard(self._ready)


def _plain_buffer_name(name: str) -> str:
    """Return the name without the parts that PEFT, `torch.compile` and activation checkpointing add."""
    return plain_name(re.sub(r"_orig_mod\.|_checkpoint_wrapped_module\.", "", name))

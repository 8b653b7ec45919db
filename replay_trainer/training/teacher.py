"""The teacher for distillation: the model with its adapter off, a frozen copy, or the trainer's reference model."""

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
    """Keeps the starting model available during training. All ranks call each method together.

    Attributes:
        digest: A hash of the starting weights.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.digest: str | None = None
        self._model: torch.nn.Module | None = None
        self._running_model: torch.nn.Module | None = None
        self._switch: AdapterSwitch | None = None
        self._is_copy = self._is_trainers_reference = self._is_checked = self._is_stand_in = self._skips_adapter = False

    @property
    def name(self) -> str:
        if self._is_trainers_reference:
            return "the trainer's reference model"
        if self._is_stand_in:
            return "a frozen copy of base_model"
        return "a frozen copy" if self._is_copy else "the model with its adapter off"

    def forget(self) -> None:
        self.digest = self._model = None

    def identify(self, model: torch.nn.Module, expected: str | None) -> str:
        """Record and return the hash of the starting weights. Call it before a checkpoint is loaded into `model`.

        Args:
            expected: That checkpoint's `digest`, if any. A different hash is an error.
        """
        digest = self.digest or parameters_digest(model)
        if expected not in (None, digest):
            raise ValueError(
                "The teacher is the model that training started from, but this one's weights differ. Pass the "
                "starting model, not the checkpoint, and set the seed before making any new layer of it."
            )
        self.digest = digest
        return digest

    def take(
        self, model: torch.nn.Module, stack: ExitStack, reference: torch.nn.Module | None, is_stand_in: bool
    ) -> None:
        """Set up the teacher for one `train()`. A later `train()` keeps the first teacher.

        A copy shares the frozen weights with `model`.

        Args:
            stack: Keeps the teacher ready to run until the stack is closed.
            reference: The trainer's reference model, which is used if it has the weights of `model`.
            is_stand_in: Whether `model` is the stand-in for `base_model`.
        """
        if self._model is None:
            self._is_checked = False
            self._is_stand_in = is_stand_in
            self._is_trainers_reference = reference is not None and self._has_same_weights(reference, model)
            self._is_copy = not (self._is_trainers_reference or (has_fresh_adapter(model) and not is_stand_in))
            # A stand-in's adapter adds only zeros.
            self._skips_adapter = not self._is_copy or (has_fresh_adapter(model) and not self.engine.shards_weights)
            if self._is_copy:
                self._model = self.engine.frozen_copy(model).eval()
            else:
                self._model = reference if self._is_trainers_reference else model
        assert self._model is not None
        is_ready = self.engine.manages_weights or not self._is_copy
        self._running_model = self._model if is_ready else stack.enter_context(self.engine.ready_to_score(self._model))
        self._switch = AdapterSwitch(self._model) if self._skips_adapter else None
        stack.callback(setattr, self, "_running_model", None)

    def _has_same_weights(self, reference: torch.nn.Module, model: torch.nn.Module) -> bool:
        """Return whether `reference` equals `model`, once the engine has rounded the model's weights."""
        model_weights = readers(model)
        reference_weights = readers(reference)
        if list(model_weights) != list(reference_weights) or settings_digest(model) != settings_digest(reference):
            return False
        pairs = ((model_weights[name]().cpu(), reference_weights[name]().cpu()) for name in model_weights)
        # A list, since every rank must read them all.
        same = [weight.to(self.engine.dtype or weight.dtype).float().equal(other.float()) for weight, other in pairs]
        return all(self.engine.ranks.gather(all(same)))

    def begin(self) -> None:
        """Match the prepared model: the engine may have wrapped layers, or rounded buffers such as RoPE's."""
        if self._running_model is not None and not self._is_copy:
            self._switch = AdapterSwitch(self._running_model)
        elif self._running_model is not None:
            dtypes = {_plain_buffer_name(name): buffer.dtype for name, buffer in self.engine.model.named_buffers()}
            for name, buffer in self._running_model.named_buffers():
                buffer.data = buffer.data.to(dtypes.get(_plain_buffer_name(name), buffer.dtype))

    @contextmanager
    def running(self) -> Iterator[torch.nn.Module]:
        """Yield the teacher, to be run without dropout or gradients, in the training precision."""
        if self._running_model is None:
            raise RuntimeError("There is a teacher only during training, for a method whose `needs` has 'teacher'.")
        # On a copy's first use, check that calling it does not run the training model.
        is_untried = self._is_copy and not self._is_checked
        self._is_checked = True
        with (
            torch.no_grad(),
            self.engine.autocast(),
            self._switch.off() if self._switch else nullcontext(),
            forbid_forward(self.engine.model) if is_untried else nullcontext(),
        ):
            yield self._running_model
        if (self._is_copy or self._is_trainers_reference) and self.engine.shards_weights:
            reshard(self._running_model)


def _plain_buffer_name(name: str) -> str:
    """Return the name without the parts that PEFT, `torch.compile` and activation checkpointing add."""
    return plain_name(re.sub(r"_orig_mod\.|_checkpoint_wrapped_module\.", "", name))

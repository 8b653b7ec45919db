"""The `Trainer` overrides that pass data loading, training steps and checkpointing on to the `Run`."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader
from transformers import Trainer

from replay_trainer.data.batching import ForwardPass, MixedLoader
from replay_trainer.data.rows import Table
from replay_trainer.data.sources import Inputs
from replay_trainer.replay.added import AddedReplay
from replay_trainer.run.run import Run
from replay_trainer.trainers.backends.transformers import TransformersBackend
from replay_trainer.training.joined_pass import JoinedPass, joinable
from replay_trainer.training.policy import OwnLoaderPolicy, TrainerLoaderPolicy

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class StepHooks(_Base):
    """The training-loop half of `ReplayMixin`.

    All state is kept in `_replay`, so that it cannot collide with a subclass's attributes.
    """

    _replay: Run

    @property
    def _replay_backend(self) -> TransformersBackend:
        return cast(TransformersBackend, self._replay.backend)

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Table:
        return self._replay_backend.prepare_dataset(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        """Return the loader. With replay on, each item is a micro-batch as a list of `ForwardPass` objects."""
        policy = self._replay.policy
        if isinstance(policy, OwnLoaderPolicy) and policy.has_own_loader:
            return policy.loader()
        loader = super().get_train_dataloader()
        if policy and isinstance(loader, DataLoaderShard) and not self._replay_backend.keeps_own_batches:
            loader.device = None  # Rows are counted and regrouped on the host. `training_step` then moves them.
        return loader

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        if isinstance(dataloader, MixedLoader):
            return dataloader.skip(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def num_examples(self, dataloader: DataLoader) -> int:
        if isinstance(dataloader, MixedLoader):
            return dataloader.sampler.size or 0
        return super().num_examples(dataloader)

    def get_batch_samples(
        self, epoch_iterator: Iterator[object], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], torch.Tensor | int | None]:
        """Queue one step's forward passes in `run.pending`, and return the inputs of each micro-batch's first pass."""
        run, backend = self._replay, self._replay_backend
        policy = run.policy
        if isinstance(policy, OwnLoaderPolicy) and policy.has_own_loader:
            if not isinstance(self.callback_handler.train_dataloader, MixedLoader):
                raise RuntimeError(
                    "Replay happens in get_train_dataloader, so an override must return super()'s loader."
                )
            run.pending = deque(
                backend.group_by_length(policy.micro_batches(epoch_iterator, num_batches), policy.groups)
            )
            return [passes[0].inputs for passes in run.pending], torch.tensor(policy.weigh(list(run.pending)))
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if isinstance(policy, TrainerLoaderPolicy | AddedReplay):
            run.pending = deque(backend.group_by_length(policy.passes(batches), policy.groups))
            policy.weigh(list(run.pending))
            batches = [passes[0].inputs for passes in run.pending]
        return batches, count

    def training_step(
        self, model: torch.nn.Module, inputs: dict[str, Any], num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        """Train on one micro-batch, and return its loss.

        Rows that differ in loss weight or collator take separate forward passes, except in a `JoinedPass`. `inputs` is
        the first pass's.
        """
        run, backend = self._replay, self._replay_backend
        if not run.pending:
            return super().training_step(model, inputs, num_items_in_batch)
        first, *others = run.pending.popleft()
        first = replace(first, inputs=inputs)
        added = run.policy if isinstance(run.policy, AddedReplay) else None
        joined = joinable(first, others, backend.most_joined_tokens) if added and not first.from_parent_loader else []
        losses = []
        for batch in others:
            if not any(batch is other for other in joined):
                losses.append(self._train_extra_pass(model, batch, added if batch.is_replay[0] else None))
            backend.count_extra_pass(batch.inputs)
        if added and joined:
            together = JoinedPass(backend, first, joined, run.around_loss)
            with run.context.overhead.timing_pass(together.replay_share):
                loss = backend.train_pass(model, together.batch, together.around_loss)
            added.count_loss(together.replay_loss)
        elif first.from_parent_loader:
            loss = backend.train_parent_pass(model, first, run.around_loss, num_items_in_batch)
        else:
            loss = backend.train_pass(model, first, run.around_loss)
        loss = sum(losses, loss)
        if not run.pending:
            run.after_backward()
        return loss

    def _train_extra_pass(self, model: torch.nn.Module, batch: ForwardPass, added: AddedReplay | None) -> torch.Tensor:
        """Accumulate the gradient of a pass. It counts as overhead if it is one that `added` has added."""
        run, backend = self._replay, self._replay_backend
        with backend.engine.accumulating(), run.context.overhead.timing_pass() if added else nullcontext():
            loss = backend.train_pass(model, batch, run.around_loss)
        if added:
            added.count_loss(loss)
        return loss

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Run an epoch, unless a resumed run has already reached `max_steps`.

        Trainer takes one step too many if it resumes a run that reached `max_steps` within an epoch.
        """
        if self._replay.is_on and self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return
        is_mixed = isinstance(self.callback_handler.train_dataloader, MixedLoader)
        with self._replay_backend.patch_batch_skipping(self.get_resumed_dataloader) if is_mixed else nullcontext():
            super()._run_epoch(*args, **kwargs)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        run = self._replay
        saving = self._replay_backend.saving_checkpoint(trial, run.reporter.may_push_checkpoint)
        with saving if run.is_on else nullcontext():
            super()._save_checkpoint(model, trial)

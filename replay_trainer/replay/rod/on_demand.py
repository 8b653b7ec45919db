"""Replay on Demand around the training loop: reference losses before the run, and the trace, logs and report."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from replay_trainer.config.replay import ReplaySettings
from replay_trainer.data.mixing import NEW
from replay_trainer.data.sources import Source
from replay_trainer.distributed import parameter_count
from replay_trainer.distributed.copies import free_memory
from replay_trainer.files import Json
from replay_trainer.models.checksums import parameters_digest, weights_digest
from replay_trainer.models.loading import StoredModel, find_model
from replay_trainer.privacy import public_name
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.buffer_policy import fixed_rows_error
from replay_trainer.replay.rod.config import RANKED_SIDES, RoDSettings
from replay_trainer.replay.rod.policy import SelectionPolicy
from replay_trainer.replay.rod.references import ReferenceScorer, check_reference
from replay_trainer.replay.rod.specialist import Specialist
from replay_trainer.replay.rod.trace import Step, Trace
from replay_trainer.replay.sources import PolicyFactory, ReplayRows
from replay_trainer.report.findings import Training
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.state import RunState

TRACE_FILE = "selection_trace.safetensors"


class RoDPolicyFactory(PolicyFactory):
    """Checks RoD's arguments before any model loads, and later makes the policy."""

    def __init__(self, config: RoDSettings, replay_dataset: object, reference_model: object) -> None:
        if replay_dataset is None and not config.auto:
            raise ValueError("Replay on Demand chooses between new and replay rows. Pass a replay_dataset.")
        if isinstance(replay_dataset, ReplayBuffer):
            raise fixed_rows_error("Replay on Demand")
        if reference_model is not None and (config.selection_trace or not RANKED_SIDES[config.selection][0]):
            raise ValueError(
                "reference_model has no effect with a selection_trace, or where new rows are not ranked. Drop it."
            )
        if reference_model is not None and config.specialist_max_steps is not None:
            raise ValueError(
                "specialist_max_steps has no effect with a reference_model, which takes the specialist's place."
            )
        reference = None if reference_model is None else find_model("reference_model", reference_model, None, False)
        self._reference: Callable[[], StoredModel | torch.nn.Module | None] = lambda: reference
        self.shared_folder = Path(config.reference_cache_dir).expanduser() if config.reference_cache_dir else None
        with suppress(OSError, ValueError):  # The policy refuses a trace that cannot be read.
            self.template_time = config.selection_trace and Trace.load(config.selection_trace).template_time

    def make(self, backend: TrainerBackend, rows: ReplayRows, config: ReplaySettings) -> "ReplayOnDemand":
        reference = self._reference()
        if reference is not None:  # The policy frees it once it has scored the rows.
            self._reference = weakref.ref(reference)
        folder = self.shared_folder or backend.private_folder
        return ReplayOnDemand(backend, rows.sources, cast(RoDSettings, config), reference, folder)


class ReplayOnDemand(SelectionPolicy):
    """Adds reference scoring, checkpoints and reporting to the selection of rows.

    Args:
        reference: The reference model for new rows. If None, a specialist is trained when one is needed.
        folder: Where the reference losses and the specialist are cached.
    """

    def __init__(
        self,
        backend: TrainerBackend,
        replay: Sequence[Source],
        config: RoDSettings,
        reference: StoredModel | torch.nn.Module | None,
        folder: Path,
    ) -> None:
        super().__init__(backend, replay, config)
        self._reference = reference
        self._folder = folder
        if reference is not None:
            check_reference(reference, self)
        elif self.is_scored[0] and (self.sources[NEW].size or 0) < 2:
            raise ValueError("A specialist cannot be trained on a stream or a single row. Pass a reference_model.")
        self._needs_reference_losses = any(self.is_scored)
        self._loaded_reference: torch.nn.Module | None = None
        self._digests: dict[str, Json] = {}
        self._reference_name: str | None = None
        self._specialist_name: str | None = None
        self._vulnerability: dict[str, float] | None = None
        self._resumed_steps: list[Step] = []
        self._logged_steps = 0

    def on_start(self) -> None:
        if not self._needs_reference_losses:
            return
        model = self.backend.model
        given = self._reference
        if isinstance(given, StoredModel):
            self._reference_name = public_name(given.location.name)
            self._loaded_reference = given.load(dtype=next(model.parameters()).dtype, device=None, merge=False)
        elif given is not None:
            self._reference_name = public_name(getattr(given, "name_or_path", "")) or "given"
            self._loaded_reference = given
        if self._loaded_reference is not None:
            self.backend.engine.adopt(self._loaded_reference)
        reference = None if self._loaded_reference is None else parameters_digest(self._loaded_reference)
        self._digests = {"the starting model": parameters_digest(model), "the reference model": reference}

    def identity(self) -> dict[str, Json]:
        return super().identity() | self._digests

    def resume(self, checkpoint: Path | None, state: RunState, is_same_run: bool) -> None:
        """Compute the reference losses and restore the trace. Scoring is slow, so it follows the resume checks."""
        if self._needs_reference_losses:
            self._score_references(state.get("specialist"))
            self._reference = None
            self._needs_reference_losses = False
        free_memory()
        path = Path(checkpoint or "", TRACE_FILE)
        self._resumed_steps = Trace.load(path).steps if is_same_run and path.exists() else []

    def _score_references(self, resumed_specialist: str | None) -> None:
        """Score the new rows with the reference model, and the replay rows with the base model.

        Also estimate each replay source's vulnerability: how much higher the reference model's loss on it is than the
        base model's.
        """
        model = self.backend.model
        reference = self._loaded_reference
        self._loaded_reference = None  # So that `del` below frees it.
        start_digest = weights_digest(model)
        new_losses: dict[int, float] = {}
        reference_means = None
        self.check()
        if self.is_scored[0]:
            if reference is None:
                specialist = Specialist(self, start_digest, self._folder, resumed_specialist)
                reference, steps = specialist.load_or_train()
                self._specialist_name = specialist.folder.name
                self._reference_name = f"a specialist trained for {steps:,} steps"
            with ExitStack() as stack:
                scorer = ReferenceScorer(self, reference, weights_digest(reference), self._folder, stack)
                new_losses = scorer.losses_by_key(0, "Reference losses of new rows")
                # Another architecture's loss on a source says nothing of what this model would forget there.
                if parameter_count(reference) == parameter_count(model):
                    reference_means = scorer.source_means()
            del scorer, reference
            free_memory()
        with ExitStack() as stack:
            base = self.backend.base_model
            base_digest = start_digest if base is model else weights_digest(base)
            scorer = ReferenceScorer(self, base, base_digest, self._folder, stack)
            self.references = new_losses, scorer.losses_by_key(1, "Reference losses of replay rows")
            self._vulnerability = reference_means and {
                name: reference_means[name] - loss for name, loss in scorer.source_means().items()
            }

    def on_train_begin(self) -> None:
        self.trace = replace(self.trace, rows_per_step=self.shape.rows, steps=list(self._resumed_steps))
        self._logged_steps = len(self._resumed_steps)

    def _write_trace(self, folder: Path) -> None:
        with self.ranks.together():
            if self.backend.args.should_save:
                self.trace.save(folder / TRACE_FILE)

    def on_train_end(self) -> None:
        self._write_trace(self.backend.private_folder)

    def save(self, checkpoint: Path, state: RunState) -> None:
        state["specialist"] = self._specialist_name
        self._write_trace(checkpoint)

    def logs(self) -> dict[str, float]:
        """Return replay's shares and the mean scores, over the steps since the last log."""
        first = self._logged_steps
        self._logged_steps = len(self.trace.steps)
        if first >= self._logged_steps:
            return {}
        window = self.trace.window(first, self._logged_steps)
        logs = {"rod/replay_share": sum(window["shares"].values())}
        logs |= {f"rod/share/{name}": share for name, share in window["shares"].items()}
        means = {"rod/rho_new": window["rho_new"], "rod/rho_replay": window["rho_replay"]}
        return logs | {name: mean for name, mean in means.items() if mean is not None}

    def describe(self, training: Training) -> None:
        if self._reference_name:
            training["settings"]["reference_model"] = self._reference_name
        allocation = self.trace.window(0, len(self.trace.steps))["shares"]
        training["selection"] = {
            "windows": self.trace.summary(),
            "allocation": allocation,
            "vulnerability": self._vulnerability,
        }

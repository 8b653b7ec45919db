"""What surrounds the selection of rows: the reference losses before a run, and the trace of its choices."""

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
from replay_trainer.replay.buffer_policy import needs_fixed_rows
from replay_trainer.replay.rod.config import RANKED_SIDES, RoDSettings
from replay_trainer.replay.rod.policy import Selector
from replay_trainer.replay.rod.references import ReferenceScorer, check_reference
from replay_trainer.replay.rod.specialist import Specialist
from replay_trainer.replay.rod.trace import Step, Trace
from replay_trainer.replay.sources import PolicyFactory, ReplayRows
from replay_trainer.report.findings import Training
from replay_trainer.training.backend import TrainerBackend
from replay_trainer.training.state import RunState

TRACE_FILE = "selection_trace.safetensors"


class RoDPolicyFactory(PolicyFactory):
    def __init__(self, config: RoDSettings, replay_dataset: object, reference_model: object) -> None:
        if replay_dataset is None and not config.auto:
            raise ValueError("Replay on Demand chooses between new and replay rows. Pass a replay_dataset.")
        if isinstance(replay_dataset, ReplayBuffer):
            raise needs_fixed_rows("Replay on Demand")
        if reference_model is not None and (config.selection_trace or not RANKED_SIDES[config.selection][0]):
            raise ValueError(
                "reference_model has no effect with a selection_trace, or where new rows are not ranked. Drop it."
            )
        if reference_model is not None and config.specialist_max_steps is not None:
            raise ValueError(
                "specialist_max_steps has no effect with a reference_model, which takes the specialist's place."
            )
        found = None if reference_model is None else find_model("reference_model", reference_model, None, False)
        self._reference: Callable[[], StoredModel | torch.nn.Module | None] = lambda: found
        self.shared_folder = Path(config.reference_cache_dir).expanduser() if config.reference_cache_dir else None
        with suppress(OSError, ValueError):  # The policy refuses a trace that cannot be read.
            self.template_time = config.selection_trace and Trace.load(config.selection_trace).template_time

    def make(self, backend: TrainerBackend, rows: ReplayRows, config: ReplaySettings) -> "ReplayOnDemand":
        reference = self._reference()
        if reference is not None:  # The policy frees it once it has scored the rows.
            self._reference = weakref.ref(reference)
        folder = self.shared_folder or backend.private_folder
        return ReplayOnDemand(backend, rows.sources, cast(RoDSettings, config), reference, folder)


class ReplayOnDemand(Selector):
    """`folder` is for the reference losses and the specialist."""

    def __init__(
        self,
        backend: TrainerBackend,
        replay: Sequence[Source],
        config: RoDSettings,
        reference: StoredModel | torch.nn.Module | None,
        folder: Path,
    ) -> None:
        super().__init__(backend, replay, config)
        self._reference, self._folder = reference, folder
        if reference is not None:
            check_reference(reference, self)
        elif self.is_scored[0] and (self.sources[NEW].size or 0) < 2:
            raise ValueError("A specialist cannot be trained on a stream or a single row. Pass a reference_model.")
        self._lacks_references = any(self.is_scored)
        self._loaded: torch.nn.Module | None = None
        self._digests: dict[str, Json] = {}
        self._reference_name: str | None = None
        self._specialist: str | None = None
        self._vulnerability: dict[str, float] | None = None
        self._resumed_steps: list[Step] = []
        self._logged_steps = 0

    def on_start(self) -> None:
        if not self._lacks_references:
            return
        model, given = self.backend.model, self._reference
        if isinstance(given, StoredModel):
            self._reference_name = public_name(given.location.name)
            self._loaded = given.load(dtype=next(model.parameters()).dtype, device=None, merge=False)
        elif given is not None:
            self._reference_name, self._loaded = public_name(getattr(given, "name_or_path", "")) or "given", given
        if self._loaded is not None:
            self.backend.engine.adopt(self._loaded)
        reference = None if self._loaded is None else parameters_digest(self._loaded)
        self._digests = {"the starting model": parameters_digest(model), "the reference model": reference}

    def identity(self) -> dict[str, Json]:
        return super().identity() | self._digests

    def resume(self, checkpoint: Path | None, state: RunState, is_same_run: bool) -> None:
        """Scoring takes time, so it waits until the checkpoint has been checked."""
        if self._lacks_references:
            self._score_references(state.get("specialist"))
            self._reference, self._lacks_references = None, False
        free_memory()
        path = Path(checkpoint or "", TRACE_FILE)
        self._resumed_steps = Trace.load(path).steps if is_same_run and path.exists() else []

    def _score_references(self, resumed_specialist: str | None) -> None:
        model, reference, self._loaded = self.backend.model, self._loaded, None
        start, new, after = weights_digest(model), {}, None
        self.check()
        if self.is_scored[0]:
            if reference is None:
                specialist = Specialist(self, start, self._folder, resumed_specialist)
                self._specialist, (reference, steps) = specialist.folder.name, specialist.obtain()
                self._reference_name = f"a specialist trained for {steps:,} steps"
            with ExitStack() as stack:
                scorer = ReferenceScorer(self, reference, weights_digest(reference), self._folder, stack)
                new = scorer.table(0, "Reference losses of new rows")
                # Another architecture's loss on a source says nothing of what this model would forget there.
                after = scorer.source_means() if parameter_count(reference) == parameter_count(model) else None
            del scorer, reference
            free_memory()
        with ExitStack() as stack:
            base = self.backend.base_model
            scorer = ReferenceScorer(self, base, start if base is model else weights_digest(base), self._folder, stack)
            self.references = new, scorer.table(1, "Reference losses of replay rows")
            self._vulnerability = after and {name: after[name] - loss for name, loss in scorer.source_means().items()}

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
        state["specialist"] = self._specialist
        self._write_trace(checkpoint)

    def logs(self) -> dict[str, float]:
        """Of the steps since the last log."""
        first, self._logged_steps = self._logged_steps, len(self.trace.steps)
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

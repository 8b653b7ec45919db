"""What Replay on Demand adds to a run: reference losses before it, and a trace during it."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from replay_trainer.config import RANKED_SIDES, RoDConfig
from replay_trainer.data.plan import NEW
from replay_trainer.distributed import check_start_is_readable, parameter_count
from replay_trainer.distributed.copies import free_memory
from replay_trainer.evaluate.models import StoredModel, find_model, public_name
from replay_trainer.evaluate.report import Report
from replay_trainer.files import PRIVATE_FOLDER
from replay_trainer.methods.trace import Step, Trace
from replay_trainer.scoped import private_rng
from replay_trainer.scoring.weights import start_digest, weights_digest
from replay_trainer.trainers.references import ReferenceScorer, check_reference
from replay_trainer.trainers.run import Run
from replay_trainer.trainers.selecting import Selector
from replay_trainer.trainers.specialist import Specialist

TRACE_FILE = "selection_trace.safetensors"


class RoDRun(Run):
    config: RoDConfig
    mixer: Selector

    def __init__(self, config: RoDConfig, replay_dataset: Any, retention_dataset: Any, reference_model: Any) -> None:
        if replay_dataset is None:
            raise ValueError("Replay on Demand chooses between new and replay rows. Pass a replay_dataset.")
        super().__init__(config, replay_dataset, retention_dataset)
        self.needs_reference = RANKED_SIDES[config.selection][0] and config.selection_trace is None
        if reference_model is not None and not self.needs_reference:
            raise ValueError(
                "reference_model has no effect with a selection_trace, or where new rows are not ranked. Drop it."
            )
        if reference_model is not None and config.specialist_max_steps is not None:
            raise ValueError(
                "specialist_max_steps has no effect with a reference_model, which takes the specialist's place."
            )
        self.reference = (
            reference_model if reference_model is None else find_model("reference_model", reference_model, None, False)
        )
        self.digests: dict[str, str | None] = {}
        self._has_references = False
        self.about_reference: dict[str, Any] = {}
        self.vulnerability: dict[str, float] | None = None
        self._resumed_steps: list[Step] = []
        self._logged_steps = 0
        self._specialist: str | None = None

    def make_mixer(self, sources: list[Any]) -> Selector:
        check_start_is_readable(self.trainer)
        selector = Selector(self.trainer, sources, self.config)
        if self.reference is not None:
            check_reference(self.reference, selector)
        elif self.needs_reference and (selector.sources[NEW].size or 0) < 2:
            raise ValueError("A specialist cannot be trained on a stream or a single row. Pass a reference_model.")
        return selector

    def identity(self) -> dict[str, Any]:
        return super().identity() | self.digests

    def prepare(self, checkpoint: str | None) -> None:
        """The model in hand is the starting model, even on a resume: the checkpoint has not been loaded yet."""
        # Whether the specialist is trained or reused must not change the run's dropout.
        with private_rng(self.mixer.seed):
            if any(self.mixer.is_scored) and not self._has_references:
                self._prepare_with_references(checkpoint)
            else:
                super().prepare(checkpoint)
        free_memory()
        path = Path(checkpoint or "", TRACE_FILE)
        self._resumed_steps = Trace.load(path).steps if self._resumed_ledger and path.exists() else []

    def _prepare_with_references(self, checkpoint: str | None) -> None:
        """The checkpoint is checked first, since scoring takes time."""
        reference = self._reference()
        given = None if reference is None else start_digest(reference)
        self.digests = {"the starting model": start_digest(self.trainer.model), "the reference model": given}
        super().prepare(checkpoint)
        self._score_references(reference)
        self.reference, self._has_references = None, True

    def _reference(self) -> Any:
        if isinstance(self.reference, StoredModel):
            self.about_reference = {"reference_model": public_name(self.reference.location.name)}
            return self.reference.load(dtype=next(self.trainer.model.parameters()).dtype, device=None, merge=False)
        if self.reference is not None:
            self.about_reference = {
                "reference_model": public_name(getattr(self.reference, "name_or_path", "")) or "given"
            }
        return self.reference

    def _score_references(self, reference: Any) -> None:
        selector, model = self.mixer, self.trainer.model
        start = weights_digest(model)
        folder = Path(
            self.config.reference_cache_dir or Path(self.trainer.args.output_dir, PRIVATE_FOLDER)
        ).expanduser()
        selector.check()
        new: dict[int, float] = {}
        after = None
        if self.needs_reference:
            if reference is None:
                specialist = Specialist(selector, start, folder, self.resumed.get("specialist"))
                self._specialist = specialist.folder.name
                reference, steps = specialist.obtain()
                self.about_reference = {"reference_model": f"a specialist trained for {steps:,} steps"}
            with ExitStack() as stack:
                scorer = ReferenceScorer(selector, reference, weights_digest(reference), folder, stack)
                new = scorer.table(0, "Reference losses of new rows")
                # Another architecture's loss on a source says nothing of what this model would forget there.
                after = scorer.source_means() if parameter_count(reference) == parameter_count(model) else None
            del scorer, reference
            free_memory()
        with ExitStack() as stack:
            scorer = ReferenceScorer(selector, model, start, folder, stack)
            selector.references = new, scorer.table(1, "Reference losses of replay rows")
            self.vulnerability = after and {name: after[name] - loss for name, loss in scorer.source_means().items()}

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        super().on_train_begin(*args, **kwargs)
        self.mixer.trace = replace(
            self.mixer.trace, rows_per_step=self.mixer.shape.rows, steps=list(self._resumed_steps)
        )
        self._logged_steps = len(self._resumed_steps)

    def on_train_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.should_save:
            self.mixer.trace.save(Path(args.output_dir, PRIVATE_FOLDER, TRACE_FILE))

    def logs(self) -> dict[str, float]:
        """Beside the running totals, the steps since the last log."""
        logs, trace = super().logs(), self.mixer.trace
        if self._logged_steps < len(trace.steps):
            window, self._logged_steps = trace.window(self._logged_steps, len(trace.steps)), len(trace.steps)
            logs["rod/replay_share"] = sum(window["shares"].values())
            logs |= {f"rod/share/{name}": share for name, share in window["shares"].items()}
            logs |= {f"rod/{key}": window[key] for key in ("rho_new", "rho_replay") if window[key] is not None}
        return logs

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"specialist": self._specialist}

    def save_state(self, checkpoint: str) -> None:
        super().save_state(checkpoint)
        with self.mixer.ranks.together():
            if self.trainer.args.should_save:
                self.mixer.trace.save(Path(checkpoint, TRACE_FILE))

    def report(self) -> Report:
        report, trace = super().report(), self.mixer.trace
        training = dict(report.training or {})
        training["settings"] |= self.about_reference
        allocation = trace.window(0, len(trace.steps))["shares"]
        training["selection"] = {
            "windows": trace.summary(),
            "allocation": allocation,
            "vulnerability": self.vulnerability,
        }
        return replace(report, training=training)

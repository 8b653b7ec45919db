"""Keeps a folder's card true to the weights that lie beside it, and an earlier run's weights out of their way."""

import warnings
from contextlib import suppress
from pathlib import Path

from replay_trainer.files import PRIVATE_FOLDER, write_atomically
from replay_trainer.models.loading import origins
from replay_trainer.models.location import ADAPTER_CONFIG, Location
from replay_trainer.report.card import REPORT_FILE, is_report, remove_report, write_model_card
from replay_trainer.report.licence import Licence
from replay_trainer.report.report import Report, pending
from replay_trainer.training.backend import TrainerBackend

PRIVATE_REPORT, EARLIER_REPORT = f"{PRIVATE_FOLDER}/report.json", f"{PRIVATE_FOLDER}/earlier_report.json"


EARLIER_WEIGHTS = f"{PRIVATE_FOLDER}/earlier_weights"


def _weight_files(folder: Path) -> dict[Path, int]:
    paths = (path for kind in ("safetensors", "bin") for path in Path(folder).resolve().glob(f"*model*.{kind}"))
    return {path: path.stat().st_mtime_ns for path in paths}


class Cards:
    """Only the first rank writes."""

    def __init__(self, backend: TrainerBackend, has_report: bool) -> None:
        self._backend, self._has_report = backend, has_report
        self._earlier_weights: dict[Path, int] = {}
        self._earlier_run_failed = False
        self._licence = Licence()
        self.is_stale = False

    def begin(self) -> None:
        """Before training, which makes whatever weights `output_dir` holds into other weights."""
        folder = self._backend.output_dir
        self._earlier_weights = _weight_files(folder)
        if self._has_report and self._backend.ranks.index == 0:  # Now, since the run may write over the start's card.
            self._licence = Licence.of([*self._backend.origins, *origins(self._backend.model)])
            self._licence.replace_earlier(folder)
        # However the new weights get there, the earlier verdict must not stay beside them.
        self.is_stale = Path(folder, REPORT_FILE).is_file() and self._backend.ranks.index == 0
        if self.is_stale and is_report(Path(folder, REPORT_FILE)):
            with suppress(ValueError):
                self._earlier_run_failed = Report.load(folder / REPORT_FILE).verdict == "fail"
            write_atomically(Path(folder, EARLIER_REPORT), Path(folder, REPORT_FILE).read_bytes())
        if self.is_stale and not self._has_report:
            remove_report(folder)

    def add_licence(self, checkpoint: Path) -> None:
        """A checkpoint may be pushed, or be the next run's start."""
        if self._backend.ranks.index == 0:
            self._licence.add_to(checkpoint)

    def _set_aside_earlier_files(self, folder: Path, keep_replaced: bool) -> None:
        """Move an earlier run's files that would be mixed with this model's, and with `keep_replaced` its weights too.

        Saving an adapter leaves whole weights in place, and the reverse. An earlier chat template stays too.
        """
        model, here = self._backend.model, Location(str(folder), None, False)
        if not (folder.is_dir() and self._backend.args.should_save):
            return
        adapter_files = [ADAPTER_CONFIG, "adapter_model.*"] if here.has(ADAPTER_CONFIG) else []
        whole_files = ["config.json", "model*.safetensors*", "pytorch_model*.bin*"] if here.weight_files() else []
        if getattr(model, "peft_config", None):
            is_beneath = any(map(here.is_same, origins(model)))
            replaced, patterns = adapter_files, [] if is_beneath else whole_files
        else:
            replaced, patterns = whole_files, adapter_files
        if keep_replaced:
            patterns = patterns + replaced
        tokenizer = self._backend.tokenizer
        if tokenizer is not None and not getattr(tokenizer, "chat_template", None):
            patterns = [*patterns, "chat_template.jinja"]
        if stale := [path for pattern in patterns for path in folder.glob(pattern)]:
            (folder / EARLIER_WEIGHTS).mkdir(parents=True, exist_ok=True)
            for path in stale:
                path.replace(folder / EARLIER_WEIGHTS / path.name)
            names = ", ".join(path.name for path in stale)
            warnings.warn(f"An earlier run's files were moved to {folder / EARLIER_WEIGHTS}: {names}.", stacklevel=4)

    def before_saving(self, folder: Path, has_report: bool, has_failed: bool = False) -> None:
        """A report replaces the earlier one where it stands in the card. Without one, that must go.

        A model that `has_failed` does not overwrite earlier weights, unless those had failed too.
        """
        replaces_earlier = self._earlier_weights == _weight_files(folder)
        if replaces_earlier:
            self._earlier_weights = {}
        if has_report:
            self._set_aside_earlier_files(folder, has_failed and replaces_earlier and not self._earlier_run_failed)
        if not has_report and self._backend.ranks.index == 0:
            remove_report(folder)
            Path(folder, PRIVATE_REPORT).unlink(missing_ok=True)

    def write(self, report: Report, folder: Path, include_examples: bool) -> None:
        """TRL writes a card with each checkpoint, and a script may before it saves."""
        is_beside_others = bool(self._earlier_weights) and self._earlier_weights == _weight_files(folder)
        shown = pending(report) if is_beside_others else report
        write_model_card(shown, Path(folder, "README.md"), include_examples=include_examples)
        self._licence.add_to(Path(folder))
        if report.slices or report.sequence:
            report.save(self._backend.output_dir / PRIVATE_REPORT)
        elif not is_beside_others:
            Path(folder, PRIVATE_REPORT).unlink(missing_ok=True)

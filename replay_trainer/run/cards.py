"""Keeps a folder's model card consistent with the weights in it, and moves an earlier run's weights aside."""

import warnings
from contextlib import suppress
from pathlib import Path

from replay_trainer.files import PRIVATE_FOLDER, write_atomically
from replay_trainer.models.loading import origins
from replay_trainer.models.location import ADAPTER_CONFIG, Location
from replay_trainer.report.card import REPORT_FILE, is_report, remove_report, write_model_card
from replay_trainer.report.findings import is_pending
from replay_trainer.report.licence import Licence
from replay_trainer.report.report import Report, pending
from replay_trainer.training.backend import TrainerBackend

PRIVATE_REPORT = f"{PRIVATE_FOLDER}/report.json"
PRIVATE_PAGE = f"{PRIVATE_FOLDER}/report.html"
EARLIER_REPORT = f"{PRIVATE_FOLDER}/earlier_report.json"
EARLIER_WEIGHTS = f"{PRIVATE_FOLDER}/earlier_weights"


def _weight_files(folder: Path) -> dict[Path, int]:
    """Return the modification time of each weight file in the folder."""
    paths = (path for kind in ("safetensors", "bin") for path in Path(folder).resolve().glob(f"*model*.{kind}"))
    return {path: path.stat().st_mtime_ns for path in paths}


def _remove_private_report(folder: Path) -> None:
    for name in (PRIVATE_REPORT, PRIVATE_PAGE):
        Path(folder, name).unlink(missing_ok=True)


class Cards:
    """Writes a run's model cards, on the first rank only.

    Attributes:
        is_stale: Whether `output_dir` held an earlier run's report when training began.
    """

    def __init__(self, backend: TrainerBackend, has_report: bool) -> None:
        self._backend = backend
        self._has_report = has_report
        self._earlier_weights: dict[Path, int] = {}
        self._earlier_run_failed = False
        self._licence = Licence()
        self.is_stale = False

    def begin(self) -> None:
        """Before training, note the weights, licence and report that an earlier run left in `output_dir`."""
        folder = self._backend.output_dir
        self._earlier_weights = _weight_files(folder)
        # Read the licence now, since the run may overwrite the starting model's card.
        if self._has_report and self._backend.ranks.index == 0:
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
        """Add the starting model's licence to a checkpoint, which may be pushed or start a later run."""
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
            is_adapters_base = any(map(here.is_same, origins(model)))
            replaced = adapter_files
            patterns = [] if is_adapters_base else whole_files
        else:
            replaced = whole_files
            patterns = adapter_files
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
        """Clear an earlier run's files out of `folder` before this model is saved there.

        Args:
            folder: Where the model is about to be saved.
            has_report: Whether a report will replace the earlier one in the card. If not, the earlier one is removed.
            has_failed: Whether this model's verdict is "fail". Such a model does not overwrite earlier weights, unless
                those had failed too.
        """
        replaces_earlier = self._earlier_weights == _weight_files(folder)
        if replaces_earlier:
            self._earlier_weights = {}
        if has_report:
            self._set_aside_earlier_files(folder, has_failed and replaces_earlier and not self._earlier_run_failed)
        if not has_report and self._backend.ranks.index == 0:
            remove_report(folder)
            _remove_private_report(folder)

    def write(self, report: Report, folder: Path, include_examples: bool) -> None:
        """Write the card and the report. The verdict is withheld while `folder` holds an earlier run's weights.

        That happens because TRL writes a card with each checkpoint, and a script may write one before it saves.
        """
        has_earlier_weights = bool(self._earlier_weights) and self._earlier_weights == _weight_files(folder)
        shown = pending(report) if has_earlier_weights else report
        write_model_card(shown, Path(folder, "README.md"), include_examples=include_examples)
        self._licence.add_to(Path(folder))
        if report.slices or report.sequence:
            report.save(self._backend.output_dir / PRIVATE_REPORT)
            if is_pending(report):  # Any page there is an earlier run's.
                (self._backend.output_dir / PRIVATE_PAGE).unlink(missing_ok=True)
            else:
                report.save_html(self._backend.output_dir / PRIVATE_PAGE)
        elif not has_earlier_weights:
            _remove_private_report(folder)

"""Keeps a folder's card true to the weights that lie beside it."""

from pathlib import Path

from replay_trainer.core.adapter import TrainerAdapter
from replay_trainer.evaluate.card import REPORT_FILE, is_report, remove_report, write_model_card
from replay_trainer.evaluate.report import Report, pending
from replay_trainer.files import PRIVATE_FOLDER, write_atomically

PRIVATE_REPORT, EARLIER_REPORT = f"{PRIVATE_FOLDER}/report.json", f"{PRIVATE_FOLDER}/earlier_report.json"


def _weight_files(folder: Path) -> dict[Path, int]:
    paths = (path for kind in ("safetensors", "bin") for path in Path(folder).resolve().glob(f"*model*.{kind}"))
    return {path: path.stat().st_mtime_ns for path in paths}


class Cards:
    """Only the first rank writes."""

    def __init__(self, adapter: TrainerAdapter, has_report: bool) -> None:
        self._adapter, self._has_report = adapter, has_report
        self._earlier_weights: dict[Path, int] = {}
        self.is_stale = False

    def begin(self) -> None:
        """Before training, which makes whatever weights `output_dir` holds into other weights."""
        folder = self._adapter.output_dir
        self._earlier_weights = _weight_files(folder)
        # However the new weights get there, the earlier verdict must not stay beside them.
        self.is_stale = Path(folder, REPORT_FILE).is_file() and self._adapter.ranks.index == 0
        if self.is_stale and is_report(Path(folder, REPORT_FILE)):
            write_atomically(Path(folder, EARLIER_REPORT), Path(folder, REPORT_FILE).read_bytes())
        if self.is_stale and not self._has_report:
            remove_report(folder)

    def before_saving(self, folder: Path, has_report: bool) -> None:
        """A report replaces the earlier one where it stands in the card. Without one, that must go."""
        if self._earlier_weights == _weight_files(folder):
            self._earlier_weights = {}
        if not has_report and self._adapter.ranks.index == 0:
            remove_report(folder)
            Path(folder, PRIVATE_REPORT).unlink(missing_ok=True)

    def write(self, report: Report, folder: Path, include_examples: bool) -> None:
        """TRL writes a card with each checkpoint, and a script may before it saves."""
        is_beside_others = bool(self._earlier_weights) and self._earlier_weights == _weight_files(folder)
        shown = pending(report) if is_beside_others else report
        write_model_card(shown, Path(folder, "README.md"), include_examples=include_examples)
        if report.slices or report.sequence:
            report.save(self._adapter.output_dir / PRIVATE_REPORT)
        elif not is_beside_others:
            Path(folder, PRIVATE_REPORT).unlink(missing_ok=True)

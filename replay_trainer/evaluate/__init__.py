"""Measure what a fine-tune lost, slice by slice, and put it in the model card."""

from pathlib import Path
from typing import TYPE_CHECKING

from replay_trainer.lazy import lazy_names

if TYPE_CHECKING:
    from replay_trainer.evaluate.comparison import compare, compare_all
    from replay_trainer.evaluate.slices import Slice
    from replay_trainer.inference.endpoint import Endpoint
    from replay_trainer.report.card import write_model_card
    from replay_trainer.report.continual import ContinualMetrics, SequenceResult, continual_metrics
    from replay_trainer.report.findings import SliceResult
    from replay_trainer.report.hub import publish
    from replay_trainer.report.ranking import Ranking
    from replay_trainer.report.report import Report

__all__ = [
    "METRIC_PATH",
    "ContinualMetrics",
    "Endpoint",
    "Ranking",
    "Report",
    "SequenceResult",
    "Slice",
    "SliceResult",
    "compare",
    "compare_all",
    "continual_metrics",
    "publish",
    "write_model_card",
]

#: Pass this path to `evaluate.load` to get the retention drop as a metric module.
METRIC_PATH = str(Path(__file__).parent / "retention_drop" / "retention_drop.py")

__getattr__, __dir__ = lazy_names(
    __name__,
    ContinualMetrics="report.continual",
    Endpoint="inference.endpoint",
    Ranking="report.ranking",
    Report="report.report",
    SequenceResult="report.continual",
    Slice="evaluate.slices",
    SliceResult="report.findings",
    compare="evaluate.comparison",
    compare_all="evaluate.comparison",
    continual_metrics="report.continual",
    publish="report.hub",
    write_model_card="report.card",
)

"""Measure what a fine-tune lost, slice by slice, and put it in the model card."""

from pathlib import Path
from typing import TYPE_CHECKING

from replay_trainer.lazy import lazy_names

if TYPE_CHECKING:
    from replay_trainer.evaluate.card import write_model_card
    from replay_trainer.evaluate.comparison import compare, compare_all
    from replay_trainer.evaluate.continual import ContinualMetrics, SequenceResult, continual_metrics
    from replay_trainer.evaluate.findings import SliceResult
    from replay_trainer.evaluate.hub import publish
    from replay_trainer.evaluate.ranking import Ranking
    from replay_trainer.evaluate.report import Report
    from replay_trainer.evaluate.slices import Slice
    from replay_trainer.scoring.endpoint import Endpoint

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

#: Give this to `evaluate.load` for the retention drop as a metric module.
METRIC_PATH = str(Path(__file__).parent / "retention_drop" / "retention_drop.py")

__getattr__, __dir__ = lazy_names(
    __name__,
    ContinualMetrics="continual",
    Endpoint="comparison",
    Ranking="ranking",
    Report="report",
    SequenceResult="continual",
    Slice="slices",
    SliceResult="findings",
    compare="comparison",
    compare_all="comparison",
    continual_metrics="continual",
    publish="hub",
    write_model_card="card",
)

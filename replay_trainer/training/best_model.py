"""The retention figures that are logged, and the one that `metric_for_best_model` may name."""

from transformers import TrainingArguments

from replay_trainer.evaluate.suite import Suite
from replay_trainer.report.report import Report


def figures(report: Report) -> dict[str, float]:
    """Return a report's figures under the names that they are logged with."""
    logs = {f"retention/forgetting_{unit}": value for unit, value in report.forgetting.items()}
    logs |= {f"retention/overall_{unit}": mean.drop for unit, mean in report.overall.items()}
    for name, result in report.slices.items():
        logs[f"retention/{name}/score"] = result.score
        if not result.is_target:
            logs[f"retention/{name}/drop"] = result.drop
    return logs


def best_model_metric(args: TrainingArguments, suite: Suite | None) -> str | None:
    """Return the retention figure that `metric_for_best_model` names, or None if it names another metric.

    Raises if the figure is unknown or `greater_is_better` is wrong. Trainer assumes that greater is better unless a
    name ends in "loss", which few retention figures do.
    """
    metric = (args.metric_for_best_model or "").removeprefix("eval_")
    if not metric.startswith("retention/"):
        return None
    if suite is None:
        raise ValueError(f"metric_for_best_model={metric!r} needs a retention_dataset. Pass one.")
    is_greater_better = {}
    for name, encoded in suite.slices.items():
        is_greater_better[f"retention/{name}/score"] = encoded.unit == "accuracy"
        if not encoded.is_target:
            for drop in (f"{name}/drop", f"forgetting_{encoded.unit}", f"overall_{encoded.unit}"):
                is_greater_better[f"retention/{drop}"] = False
    if metric not in is_greater_better:
        raise ValueError(f"metric_for_best_model names {metric!r}. Choose from {list(is_greater_better)}.")
    if bool(args.greater_is_better) != is_greater_better[metric]:
        raise ValueError(
            f"metric_for_best_model={metric!r} would choose the worst model. Set "
            f"greater_is_better={is_greater_better[metric]}."
        )
    return metric

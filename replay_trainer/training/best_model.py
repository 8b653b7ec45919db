"""The retention figures that are logged, and the one that `metric_for_best_model` may name."""

from transformers import TrainingArguments

from replay_trainer.evaluate.suite import Suite
from replay_trainer.report.report import Report


def figures(report: Report) -> dict[str, float]:
    found = {f"retention/forgetting_{unit}": value for unit, value in report.forgetting.items()}
    found |= {f"retention/overall_{unit}": mean.drop for unit, mean in report.overall.items()}
    for name, result in report.slices.items():
        found[f"retention/{name}/score"] = result.score
        if not result.is_target:
            found[f"retention/{name}/drop"] = result.drop
    return found


def best_model_figure(args: TrainingArguments, suite: Suite | None) -> str | None:
    """Checked before training. Trainer takes greater for better unless a name ends in "loss", which few of ours do."""
    wanted = (args.metric_for_best_model or "").removeprefix("eval_")
    if not wanted.startswith("retention/"):
        return None
    if suite is None:
        raise ValueError(f"metric_for_best_model={wanted!r} needs a retention_dataset. Pass one.")
    is_greater_better = {}
    for name, ready in suite.slices.items():
        is_greater_better[f"retention/{name}/score"] = ready.unit == "accuracy"
        drops = () if ready.is_target else (f"{name}/drop", f"forgetting_{ready.unit}", f"overall_{ready.unit}")
        is_greater_better |= {f"retention/{drop}": False for drop in drops}
    if wanted not in is_greater_better:
        raise ValueError(f"metric_for_best_model names {wanted!r}. Choose from {list(is_greater_better)}.")
    if bool(args.greater_is_better) != is_greater_better[wanted]:
        raise ValueError(
            f"metric_for_best_model={wanted!r} would choose the worst model. Set "
            f"greater_is_better={is_greater_better[wanted]}."
        )
    return wanted

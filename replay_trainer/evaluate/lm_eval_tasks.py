"""lm-eval's tasks as slices. The task writes the prompts and judges the answers; our harness runs the model."""

from collections import defaultdict
from dataclasses import dataclass
from numbers import Real
from typing import Any

from replay_trainer.data.columns import Row
from replay_trainer.data.rows import Part
from replay_trainer.scoring.requests import Answer

PREFIX = "lm-eval:"
_SEED = 1234  # lm-eval's own for few-shot examples.


@dataclass(frozen=True)
class TaskItem:
    """One document of a task, with the requests that lm-eval would make for it."""

    task: Any
    instances: list[Any]
    key: str

    @property
    def generates(self) -> bool:
        return self.instances[0].request_type == "generate_until"

    def judge(self, answers: list[Answer]) -> float:
        for instance, answer in zip(self.instances, answers, strict=True):
            instance.resps = [answer["text"] if self.generates else (-answer["loss"], answer["greedy"])]
        key, _, filter_name = self.key.partition(",")
        filters = {ensemble.name: ensemble for ensemble in self.task._filters}
        chosen = filters[filter_name or next(iter(filters))]
        chosen.apply(self.instances)
        results = [instance.filtered_resps[chosen.name] for instance in self.instances]
        value = self.task.process_results(self.instances[0].doc, results)[key]
        value = value.item() if hasattr(value, "item") else value
        if not (isinstance(value, Real) and 0 <= value <= 1):  # type: ignore[operator]
            raise ValueError(
                f"lm-eval's {key!r} gave {value!r}, not one number from 0 to 1. Choose another metric_key."
            )
        return float(value)


def load_tasks(spec: str, name: str | None, limit: int | None, key: str | None) -> list[Part]:
    """`lm-eval:` and a task, a group or a task's YAML file. A group gives one slice for each task."""
    try:
        from lm_eval.tasks import TaskManager
    except ImportError:
        raise ValueError(f"{spec} needs lm-eval. Install replay_trainer with its `lm-eval` extra.") from None
    wanted = spec.removeprefix(PREFIX)
    try:
        tasks = TaskManager(include_defaults=not wanted.endswith(".yaml")).load(wanted)["tasks"]
    except KeyError as error:
        raise ValueError(f"{spec}: {error.args[0]}") from None
    parts = []
    for task_name, task in tasks.items():
        own_name = task_name if name is None else name if len(tasks) == 1 else f"{name}/{task_name}"
        parts.append(Part(own_name, _rows(task, task_name, limit, key), PREFIX + task_name, unit="document"))
    return parts


def _rows(task: Any, name: str, limit: int | None, key: str | None) -> list[Row]:
    if task.config.unsafe_code or task.config.repeats != 1:
        raise ValueError(f"The lm-eval task {name} runs generated code or samples repeatedly, which is not supported.")
    means = [metric for metric, mean in task.aggregation().items() if getattr(mean, "__name__", "") == "mean"]
    usable = [metric for metric in means if task.higher_is_better()[metric]]
    usable += [f"{metric},{ensemble.name}" for metric in usable for ensemble in task._filters]
    if not usable or task.OUTPUT_TYPE == "loglikelihood_rolling":
        raise ValueError(f"The lm-eval task {name} has no per-item accuracy. For perplexity, use its text as a slice.")
    if key is not None and key not in usable:
        raise ValueError(f"The lm-eval task {name} has no per-item accuracy {key!r}. Choose metric_key from {usable}.")
    task.set_fewshot_seed(_SEED)
    task.build_all_requests(limit=limit)
    by_document = defaultdict(list)
    for instance in task.instances:
        by_document[instance.doc_id].append(instance)
    items = [TaskItem(task, instances, key or usable[0]) for instances in by_document.values()]
    return [{"prompt": item.instances[0].args[0], "task_item": item} for item in items]

"""Loads lm-eval tasks as slices. The task builds the prompts and scores the answers; this package runs the model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

from replay_trainer.data.columns import Row
from replay_trainer.data.rows import Part
from replay_trainer.data.turns import Messages
from replay_trainer.inference.requests import Answer
from replay_trainer.versions import check_versions

PREFIX = "lm-eval:"
_SEED = 1234  # lm-eval's default seed for few-shot examples.
_TOKEN_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # In order of precedence.


class Conversation(str):
    """A string that keeps its chat turns. It is passed to lm-eval in place of a chat template.

    Each model can then apply its own template to `turns`. `prefill` is the text that the answer must begin with.
    """

    turns: Messages
    prefill: str

    def __new__(cls, turns: list[dict[str, str]], add_generation_prompt: bool = True) -> "Conversation":
        prompt_turns = turns if add_generation_prompt else turns[:-1]
        text = super().__new__(cls, prompt_turns[-1]["content"])
        text.turns = list(prompt_turns)
        text.prefill = "" if add_generation_prompt else turns[-1]["content"]
        return text

    def without_system_turn(self) -> Messages:
        """Return the turns with the system message, the task's description, prepended to the first question."""
        system, first, *rest = self.turns
        return [{**first, "content": f"{system['content']}{first['content']}"}, *rest]


def token_limit(settings: Mapping[str, int | None]) -> int:
    """Return the generation limit in a task's generation settings, or lm-eval's default."""
    for name in _TOKEN_LIMITS:
        limit = settings.get(name)
        if limit is not None:
            return int(limit)
    return 256


@dataclass(frozen=True)
class TaskItem:
    """One document of a task, with the requests that lm-eval would make for it."""

    task: Any
    instances: list[Any]
    key: str

    @property
    def prompt(self) -> str:
        return str(self.instances[0].args[0])

    @property
    def generates(self) -> bool:
        return self.instances[0].request_type == "generate_until"

    def judge(self, answers: list[Answer]) -> float:
        """Return the task's score for the answers, from 0 to 1. `key` is "metric" or "metric,filter"."""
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


def load_tasks(
    spec: str, name: str | None, limit: int | None, key: str | None, is_chat: bool, num_fewshot: int | None
) -> list[Part]:
    """Return one part for each lm-eval task that `spec` names.

    Args:
        spec: `lm-eval:` followed by a task, a group or a task's YAML file.
        name: The slice's name, or for a group the prefix of its slices' names. By default the task's name.
        limit: The maximum number of documents per task.
        key: The metric to use. By default the first that is a per-item accuracy.
        is_chat: Whether to build the prompts as conversations.
        num_fewshot: The number of worked examples in a prompt. By default the task's own.
    """
    tasks = named_tasks(spec, num_fewshot)
    parts = []
    for task_name, task in tasks.items():
        if name is None:
            slice_name = task_name
        elif len(tasks) == 1:
            slice_name = name
        else:
            slice_name = f"{name}/{task_name}"
        items = task_items(task, task_name, limit, key, is_chat)
        rows: list[Row] = [{"prompt": item.prompt, "task_item": item} for item in items]
        parts.append(Part(slice_name, rows, PREFIX + task_name, unit="document"))
    return parts


def named_tasks(spec: str, num_fewshot: int | None) -> dict[str, Any]:
    """Load the task, or each task of the group, that `spec` names. Their data is downloaded now."""
    check_versions("lm-eval")
    try:
        from lm_eval.tasks import TaskManager
    except ImportError:
        raise ValueError(f"{spec} needs lm-eval. Install replay_trainer with its `lm-eval` extra.") from None
    wanted = spec.removeprefix(PREFIX)
    try:
        manager = _built_in_tasks() if not wanted.endswith(".yaml") else TaskManager(include_defaults=False)
        has_load = hasattr(manager, "load")
        tasks = manager.load(wanted)["tasks"] if has_load else dict(_load_nested_tasks(manager, wanted))
    except KeyError as error:
        raise ValueError(f"{spec}: {error.args[0]}") from None
    except OSError as error:
        raise ValueError(
            f"{spec} needs its data, which could not be loaded: {error} Run once with a network, which caches it, "
            "or put its files in a folder here that is named as the dataset is on the Hub."
        ) from None
    for task in tasks.values():
        if num_fewshot is not None and task.config.num_fewshot != 0:  # lm-eval keeps a task's explicit 0 too.
            task.set_config(key="num_fewshot", value=num_fewshot)
    return tasks


@cache
def _built_in_tasks() -> Any:
    """Return lm-eval's index of its tasks, which takes seconds to build."""
    from lm_eval.tasks import TaskManager

    return TaskManager()


def _load_nested_tasks(manager: Any, wanted: str) -> Iterator[tuple[str, Any]]:
    """Yield (name, task) pairs under lm-eval 0.4.11, where groups are nested dicts."""
    from lm_eval.utils import load_yaml_config

    if not wanted.endswith(".yaml") and wanted not in manager.all_tasks:
        raise KeyError(f"there is no task or group {wanted!r}.")
    found = manager.load_config(load_yaml_config(wanted)) if wanted.endswith(".yaml") else None
    pending = list((found or manager.load_task_or_group(wanted)).items())
    while pending:
        name, task = pending.pop(0)
        if isinstance(task, dict):
            pending[:0] = task.items()
        else:
            yield name, task


def task_items(task: Any, name: str, limit: int | None, key: str | None, is_chat: bool) -> list[TaskItem]:
    """Return one item for each document of a task, or raise if the task has no per-item accuracy."""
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
    as_chat = {"apply_chat_template": True, "fewshot_as_multiturn": True, "chat_template": Conversation}
    task.build_all_requests(limit=limit, **(as_chat if is_chat else {}))
    by_document = defaultdict(list)
    for instance in task.instances:
        by_document[instance.doc_id].append(instance)
    return [TaskItem(task, instances, key or usable[0]) for instances in by_document.values()]

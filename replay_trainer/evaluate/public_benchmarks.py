"""Public benchmarks by name. lm-eval builds their prompts and judges the answers."""

import importlib.util
from dataclasses import dataclass
from functools import cache
from itertools import chain, zip_longest
from typing import Any

from replay_trainer.data.columns import Row
from replay_trainer.data.rows import Part
from replay_trainer.evaluate import lm_eval_tasks
from replay_trainer.evaluate.lm_eval_tasks import TaskItem
from replay_trainer.report.findings import Benchmark

ALL = "public"


@dataclass(frozen=True)
class _Benchmark:
    """The lm-eval metric that people quote, and where the data is on the Hub."""

    title: str
    metric: str
    dataset: str
    config: str | None
    split: str
    chat_metric: str | None = None  # Takes the place of `metric` for a chat model.


_BENCHMARKS = {
    "ifeval": _Benchmark("IFEval", "prompt_level_strict_acc", "google/IFEval", None, "train"),
    "gsm8k": _Benchmark(
        "GSM8K", "exact_match,strict-match", "openai/gsm8k", "main", "test", "exact_match,flexible-extract"
    ),
    "mmlu": _Benchmark("MMLU", "acc", "cais/mmlu", "all", "test"),
    "arc_challenge": _Benchmark("ARC-Challenge", "acc_norm", "allenai/ai2_arc", "ARC-Challenge", "test"),
}


class BenchmarkItems:
    """A benchmark's documents, as conversations or as plain text. Which one a model needs is known only later.

    The documents of a group's tasks take turns, so that the first `limit` are a sample of every task.
    """

    def __init__(self, name: str, limit: int | None, key: str | None, num_fewshot: int | None) -> None:
        self._benchmark = _BENCHMARKS[name]
        self._tasks = lm_eval_tasks.named_tasks(name, num_fewshot)
        self._limit = limit
        self._key = key
        self.items = cache(self._build)
        fewshot = next(iter(self._tasks.values())).config.num_fewshot or 0
        self.description: Benchmark = {
            "name": self._benchmark.title,
            "dataset": self._benchmark.dataset,
            "config": self._benchmark.config,
            "split": self._benchmark.split,
            "num_fewshot": fewshot,
        }

    def _build(self, is_chat: bool) -> list[TaskItem]:
        key = self._key or (is_chat and self._benchmark.chat_metric) or self._benchmark.metric
        per_task = self._limit and -(-self._limit // len(self._tasks))
        by_task = [lm_eval_tasks.task_items(task, name, per_task, key, is_chat) for name, task in self._tasks.items()]
        return list(filter(None, chain.from_iterable(zip_longest(*by_task))))[: self._limit]


@dataclass(frozen=True, repr=False)
class BenchmarkDocument:
    """The `task_item` of a benchmark's row."""

    benchmark: BenchmarkItems
    index: int

    def task_item(self, is_chat: bool) -> TaskItem:
        return self.benchmark.items(is_chat)[self.index]

    def __repr__(self) -> str:
        return repr(self.benchmark.description)  # This goes into the hash of the rows.


def is_benchmark(name: Any) -> bool:
    return isinstance(name, str) and _normalized(name) in (ALL, *_BENCHMARKS)


def _normalized(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def benchmark_parts(
    spec: str, name: str | None, limit: int | None, key: str | None, num_fewshot: int | None
) -> list[Part]:
    """Return one part for the benchmark that `spec` names, or for each of them if it is "public".

    Args:
        name: The slice's name, or for "public" the prefix of the slices' names. By default the benchmark's name.
        limit: The number of documents in each slice.
        key: An lm-eval metric to use instead of the usual one.
        num_fewshot: The number of worked examples in a prompt. By default lm-eval's for that task.
    """
    is_all = _normalized(spec) == ALL
    parts = []
    for benchmark in _BENCHMARKS if is_all else [_normalized(spec)]:
        if benchmark == "ifeval":
            _check_ifeval_can_run()
        documents = BenchmarkItems(benchmark, limit, key, num_fewshot)
        rows: list[Row] = [
            {"prompt": item.prompt, "task_item": BenchmarkDocument(documents, index)}
            for index, item in enumerate(documents.items(True))
        ]
        slice_name = f"{name}/{benchmark}" if name and is_all else name or benchmark
        parts.append(Part(slice_name, rows, benchmark, unit="document"))
    return parts


def _check_ifeval_can_run() -> None:
    """Raise now for what IFEval's judge would miss only after all the answers have been generated."""
    if missing := [
        name for name in ("lm_eval", "langdetect", "immutabledict", "nltk") if not importlib.util.find_spec(name)
    ]:
        raise ValueError(f"ifeval needs {', '.join(missing)}. Install replay_trainer with its `lm-eval` extra.")
    import nltk

    try:
        nltk.data.find("tokenizers/punkt_tab")
    except LookupError:
        if not nltk.download("punkt_tab", quiet=True):
            raise ValueError(
                "ifeval needs NLTK's punkt_tab, which could not be downloaded. With a network, run "
                "`python -m nltk.downloader punkt_tab`."
            ) from None

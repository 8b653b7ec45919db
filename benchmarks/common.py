"""What the benchmarks share: the data folder, blocks of tokens, and timing in alternating pairs."""

import argparse
import json
import platform
import statistics
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import datasets
import torch
import transformers
from trl import SFTConfig

from replay_trainer import Method

BLOCK = 128
_CHECKPOINTING = f"{'activation' if hasattr(SFTConfig, 'activation_checkpointing') else 'gradient'}_checkpointing"
PLAINLY = {_CHECKPOINTING: False, "pad_to_multiple_of": None, "optim": "adamw_torch_fused"}


class Plain(Method):
    """Does nothing. With it a plain run takes the tiled loss too, so that the stock loss's time flatters no rival."""


def parser(description):
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("data", type=Path, help="the folder described in docs/benchmarks.md")
    quiet()
    return found


def quiet():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()


def hardware(cpu=False):
    device = torch.cuda.get_device_name() if torch.cuda.is_available() and not cpu else f"{platform.machine()} CPU"
    return f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@contextmanager
def local_benchmarks(data):
    """Have lm-eval read IFEval, GSM8K, MMLU and ARC-Challenge from the data folder, and not from the Hub."""

    def question(row):
        return row["prompt"].removeprefix("Question: ").removesuffix("\nAnswer:")

    def splits(path, name):
        if path.endswith("IFEval"):
            return {"train": read(data / "benchmarks/ifeval.jsonl")}
        if path.endswith("gsm8k"):
            chats = [row["messages"] for row in read(data / "sft/gsm8k.train.jsonl")]
            train = [{"question": asked["content"], "answer": answer["content"]} for asked, answer in chats]
            return {"train": train, "test": read(data / "benchmarks/gsm8k.jsonl")}
        if path.endswith("mmlu"):
            rows = [row for row in read(data / "benchmarks/mmlu.jsonl") if row["subject"] == name]
            rows = [{"question": question(row), "choices": row["choices"], "answer": row["answer"]} for row in rows]
            return {"test": rows[:-5], "dev": rows[-5:]}
        rows = []
        for row in read(data / "benchmarks/arc_challenge.jsonl"):
            choices = {"text": row["choices"], "label": list("ABCDE")[: len(row["choices"])]}
            rows.append({"question": question(row), "choices": choices, "answerKey": "ABCDE"[row["answer"]]})
        return {"test": rows[:-25], "validation": rows[-25:], "train": rows[-25:]}

    def load_dataset(path, name=None, **_):
        return datasets.DatasetDict(
            {split: datasets.Dataset.from_list(rows) for split, rows in splits(path, name).items()}
        )

    with patch("datasets.load_dataset", load_dataset):
        yield


def blocks(texts, tokenizer):
    """The texts end to end, cut into rows of equal length."""
    ids = [token for row in tokenizer(list(texts))["input_ids"] for token in (*row, tokenizer.eos_token_id)]
    rows = [ids[start : start + BLOCK] for start in range(0, len(ids) - BLOCK + 1, BLOCK)]
    return datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})


def by_name(rows, column, tokenizer):
    names = dict.fromkeys(row[column] for row in rows)
    return {name: blocks((row["text"] for row in rows if row[column] == name), tokenizer) for name in names}


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def alternate(title, numerator, denominator, pairs):
    """Print and return the quartiles of the ratio of two timings. Each goes first in half of the pairs."""
    times = []
    for pair in range(pairs):
        order = (numerator, denominator) if pair % 2 else (denominator, numerator)
        found = {measure: measure() for measure in order}
        times.append((found[numerator], found[denominator]))
    ratios = [above / below for above, below in times]
    low, _, high = statistics.quantiles(ratios, method="inclusive")
    above, below = map(statistics.median, zip(*times, strict=True))
    spread = f"quartiles {low:.3f} to {high:.3f}, range {min(ratios):.3f} to {max(ratios):.3f}"
    print(
        f"{title}: {statistics.median(ratios):.3f}x ({spread}; {above:.3f} s and {below:.3f} s; {pairs} pairs)",
        flush=True,
    )
    return low, statistics.median(ratios), high

"""What the benchmarks share: the data folder, blocks of tokens, and timing in alternating pairs."""

import argparse
import json
import platform
import statistics
import time
from pathlib import Path

import datasets
import torch
import transformers

from replay_trainer import Method

BLOCK = 128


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

"""What the benchmarks share: the data folder, blocks of tokens, and timing in alternating pairs."""

import argparse
import json
import platform
import queue
import statistics
import threading
import time
from pathlib import Path

import datasets
import torch
import transformers

BLOCK = 128


def parser(description):
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("data", type=Path, help="the folder described in docs/benchmarks.md")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    return found


def hardware():
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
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


class _Turn(transformers.TrainerCallback):
    """Times a trainer from taking its turn to the end of its next step, so that loading the rows counts."""

    def __init__(self):
        self.go, self.times = threading.Semaphore(0), queue.Queue()

    def wait(self):
        self.go.acquire()
        self.start = time.perf_counter()

    def on_train_begin(self, *args, **kwargs):
        self.times.put(None)
        self.wait()

    def on_step_end(self, *args, **kwargs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.put(time.perf_counter() - self.start)
        self.wait()


def stepper(trainer):
    """A function that lets the trainer take one step, and returns its time.

    The trainer waits in a thread between calls. Two can then alternate step by step, so the machine's drift cancels.
    """
    turn = _Turn()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(turn)
    threading.Thread(target=trainer.train, daemon=True).start()
    turn.times.get(timeout=3600)

    def step():
        turn.go.release()
        return turn.times.get(timeout=600)

    step()  # The first allocates the optimizer's state.
    return step


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def alternate(title, numerator, denominator, pairs):
    """Print the median ratio of two timings and its spread. Each goes first in half of the pairs."""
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

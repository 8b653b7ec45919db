"""The wait for the first step, and its memory, as the replay data and the retention items grow. The model is tiny.

    python -m benchmarks.scale

Each case runs in a new process, and is given over the same trainer with neither kind of data. The rows are random, and
lie in memory-mapped files, whose pages are not counted.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
import warnings
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig

from benchmarks.common import hardware
from benchmarks.frontier_report import markdown
from replay_trainer import ReplayConfig, ReplaySFTTrainer, ReplayTrainer
from tests import tiny

LENGTH, CHUNK = 16, 100_000


def write_rows(path, form, count):
    """Four sources, or slices, of rows that are `tokenized` or `raw`."""
    rng, writer = np.random.default_rng(count), None
    for start in range(0, count, CHUNK):
        ids = rng.integers(8, len(tiny.VOCABULARY), (min(CHUNK, count - start), LENGTH), np.int32)
        tokens = pa.ListArray.from_arrays(np.arange(len(ids) + 1, dtype=np.int32) * LENGTH, ids.ravel())
        if form == "raw":
            words = pa.array(tiny.VOCABULARY).take(tokens.values)
            columns = {"text": pa.compute.binary_join(pa.ListArray.from_arrays(tokens.offsets, words), " ")}
        else:
            columns = {"input_ids": tokens, "labels": tokens}
        table = pa.table(columns | {path.stem: pa.array(list("abcd")).take(rng.integers(4, size=len(ids)))})
        writer = writer or pa.ipc.new_stream(str(path), table.schema)
        writer.write_table(table, 1000)
    writer.close()


def own_megabytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def first_step(trainer_name, folder, argument, path):
    """Seconds from making the trainer to the end of its first step, and the rise in memory at its peak."""
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    given = {argument: datasets.Dataset.from_file(str(path))} if argument else {}
    given |= {"replay_config": ReplayConfig(auto=False, retention_steps=0 if argument == "retention_dataset" else None)}
    given |= {"train_dataset": tiny.data("tokens", 64, 0), "processing_class": tiny.tokenizer()}
    model, readings, done = tiny.llama(), [own_megabytes()], threading.Event()

    def watch():
        while not done.wait(0.01):
            readings.append(own_megabytes())

    class Stop(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise InterruptedError

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    if trainer_name == "ReplayTrainer":
        trainer = ReplayTrainer(model, tiny.arguments(output_dir=folder), tiny.collator(), callbacks=[Stop], **given)
    else:
        trainer = ReplaySFTTrainer(model, tiny.arguments(SFTConfig, output_dir=folder), callbacks=[Stop], **given)
    trainer.remove_callback(PrinterCallback)
    try:
        trainer.train()
    except InterruptedError:
        done.set()
        return np.array([time.perf_counter() - start, max(readings) - readings[0]])


def main():
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--rows", type=int, nargs="*", default=[1_000_000, 10_000_000])
    flags.add_argument("--items", type=int, nargs="*", default=[10_000, 100_000])
    given = flags.parse_args()
    cases = [("replay_dataset", form, count) for form in ("tokenized", "raw") for count in given.rows]
    cases += [("retention_dataset", "raw", count) for count in given.items]
    names, rows = ("ReplayTrainer", "ReplaySFTTrainer"), []
    torch.set_num_threads(1)  # A fork hangs once OpenMP has started its threads.
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:  # Trainer imports much as it starts, and the forks inherit that.
        first_step(names[1], folder, None, None)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        with tempfile.TemporaryDirectory() as folder:
            bare = {name: pool.apply(first_step, (name, folder, None, None)) for name in names}
        for argument, form, count in cases:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "source.arrow" if argument == "replay_dataset" else "slice.arrow")
                pool.apply(write_rows, (path, form, count))
                found = [pool.apply(first_step, (name, folder, argument, path)) - bare[name] for name in names]
            cells = [f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in found]
            rows.append(
                [f"{count:,} {form} {'replay rows' if argument == 'replay_dataset' else 'retention items'}", *cells]
            )
            print(*rows[-1], sep="; ", flush=True)
    print(markdown(["Data", *(f"`{name}`" for name in names)], rows))


if __name__ == "__main__":
    main()

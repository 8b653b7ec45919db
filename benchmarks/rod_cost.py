"""RoD's step time and peak memory, over plain training of as many rows with the same loss kernel.

    python -m benchmarks.rod_cost DATA

The floor is 1 + m × (forward time / step time), with a bare forward pass through the same tiles.
"""

import multiprocessing
import resource
import tempfile

import torch
from transformers import AutoTokenizer, TrainingArguments, default_data_collator

from benchmarks.common import alternate, blocks, by_name, hardware, load, parser, read, stepper, timed
from benchmarks.frontier import CHEAP_FRACTION, ROWS, SMALL
from benchmarks.tiled_loss import TiledReplayTrainer, TiledRoDTrainer
from replay_trainer import RoDConfig
from replay_trainer.scoring.likelihood import tiled_scores


def rows(data):
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    new = blocks((row["text"] for row in read(data / "cpt/german_law.train.jsonl")[:50]), tokenizer)
    return new, by_name(read(data / "cpt/replay.jsonl")[::40], "source", tokenizer)


def steps(new, replay, folder, count, fraction=None):
    args = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=count + 1,
        per_device_train_batch_size=ROWS,
        save_strategy="no",
        disable_tqdm=True,
    )
    shared = (load(SMALL), args, default_data_collator, new)
    if fraction is None:
        return stepper(TiledReplayTrainer(*shared))
    config = RoDConfig(score_fraction=fraction)
    return stepper(TiledRoDTrainer(*shared, replay_dataset=replay, replay_config=config, reference_model=SMALL))


def forwards(new):
    model, ids = load(SMALL), torch.tensor(new[:ROWS]["input_ids"])

    @torch.no_grad()
    def once():
        hidden = model.base_model(ids[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
        tiled_scores(hidden, model.get_output_embeddings().weight, None, ids[:, 1:].flatten())

    return lambda: timed(once)


def peak_megabytes(data, fraction):
    with tempfile.TemporaryDirectory() as folder:
        steps(*rows(data), folder, 1, fraction)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    flags = parser(__doc__)
    flags.add_argument("--pairs", type=int, default=12)
    settings = flags.parse_args()
    print(f"{SMALL}, {ROWS} rows of 128 tokens; {hardware()}")
    # Each in a new process. These come first, since a process starts with its parent's peak.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, rod = (pool.apply(peak_megabytes, (settings.data, fraction)) for fraction in (None, 1.0))
    print(f"Peak memory, RoD / plain: {rod / plain:.3f}x ({rod:.0f} MB and {plain:.0f} MB)")
    with tempfile.TemporaryDirectory() as folder:
        new, replay = rows(settings.data)
        pairs = settings.pairs
        plain, forward = steps(new, replay, folder, 3 * pairs), forwards(new)
        exact, cheap = (steps(new, replay, folder, 2 * pairs, fraction) for fraction in (1.0, CHEAP_FRACTION))
        alternate("Exact RoD / plain", exact, plain, pairs)
        alternate("Exact RoD / its floor", exact, lambda: plain() + forward() + forward(), pairs)
        alternate("Cheap RoD / plain", cheap, plain, pairs)


if __name__ == "__main__":
    main()

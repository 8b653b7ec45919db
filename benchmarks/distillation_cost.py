"""The step time and peak memory of replay with distillation, over a plain fine-tune of as many rows.

    python -m benchmarks.distillation_cost DATA

The stock Trainer is what a user leaves. The tiled loss is a harder rival, since it takes far less of a step.
"""

import multiprocessing
import resource
import tempfile

from transformers import Trainer, TrainingArguments, default_data_collator

from benchmarks.common import alternate, hardware, load, parser, stepper
from benchmarks.frontier import ROWS, SMALL
from benchmarks.rod_cost import rows
from benchmarks.tiled_loss import TiledReplayTrainer
from replay_trainer import ReplayConfig, ReplayTrainer
from replay_trainer.config import STEERED_WEIGHTS

LOSSES = {"stock": (Trainer, ReplayTrainer), "tiled": (TiledReplayTrainer, TiledReplayTrainer)}


def arguments(folder, timed_steps, rows, **changes):
    settings = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, **changes}
    return TrainingArguments(folder, max_steps=timed_steps + 1, per_device_train_batch_size=rows, **settings)


def steps(data, folder, count, loss, distils):
    new, replay = rows(data)
    args = arguments(folder, count, ROWS)
    config = ReplayConfig(replay_ratio=0.125, replay_weight=STEERED_WEIGHTS[0], replay_kl_weight=STEERED_WEIGHTS[1])
    options = {"replay_dataset": replay, "replay_config": config} if distils else {}
    return stepper(LOSSES[loss][distils](load(SMALL), args, default_data_collator, new, **options))


def peak_megabytes(data, loss, distils):
    with tempfile.TemporaryDirectory() as folder:
        steps(data, folder, 1, loss, distils)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    flags = parser(__doc__)
    flags.add_argument("--pairs", type=int, default=12)
    settings = flags.parse_args()
    print(f"{SMALL}, {ROWS} rows of 128 tokens; {hardware()}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, ours = (pool.apply(peak_megabytes, (settings.data, "stock", distils)) for distils in (False, True))
    print(f"Peak memory, stock loss: {ours / plain:.3f}x ({ours:.0f} MB and {plain:.0f} MB)")
    for loss in LOSSES:
        with tempfile.TemporaryDirectory() as folder:
            plain, ours = (steps(settings.data, folder, settings.pairs, loss, distils) for distils in (False, True))
            alternate(f"Step time, {loss} loss", ours, plain, settings.pairs)


if __name__ == "__main__":
    main()

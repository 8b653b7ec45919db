"""What `repair` brings back on the plain runs of `benchmarks.protection`, beside two ways of scaling the tune down.

    python -m benchmarks.repair DATA [TUNE ...] [--arms ARM ...] [--split validation] [--work FOLDER]

An arm is `repair`, `repair:ARGUMENT=VALUE,...`, `merge:WEIGHT` (interpolation with the base) or `lines:ALPHA` (LiNeS:
each block's change is scaled, from ALPHA at the first block to 1 at the last). Results are saved beside those of
`benchmarks.protection`. A repair's time is from models on disk to a saved one, and leaves out its report.
"""

import json
import re
import shutil
from contextlib import suppress
from unittest.mock import patch

import yaml
from safetensors.torch import load_file, save_file

from benchmarks import protection
from benchmarks.common import hardware
from benchmarks.protection import CLOCK, ROWS_PER_STEP, TUNES
from replay_trainer import repair
from replay_trainer.models.loading import StoredModel
from replay_trainer.models.location import Location
from replay_trainer.repairing.job import RepairJob
from replay_trainer.repairing.saving import save_weights


class Repaired(Exception):
    """Ends a repair before its report, since the benchmark scores the model itself."""


def timed_repair(tune, data, plain, folder, value):
    """It gets the rows that the tune trained on, and nothing else."""
    record = {"hardware": hardware(), "tune_seconds": json.loads((plain / "trained.json").read_text())["seconds"]}
    start = CLOCK()

    def keep_model(job, seconds):
        progress = job.progress_so_far
        if not progress.chosen:
            save_weights(job.models, {}, progress.folder_of(0), job.ranks)
        record.update(seconds=CLOCK() - start, scope=job.plan.scope, chosen=progress.chosen)
        record["candidates"] = [[one.strength, one.steps, one.kept, one.forgetting] for one in progress.candidates]
        job.models.save_tokenizer(progress.folder_of(progress.chosen))
        shutil.copytree(progress.folder_of(progress.chosen), folder, dirs_exist_ok=True)
        raise Repaired

    rows = protection.training_rows(tune.task, data, tune.intents)[: tune.steps * ROWS_PER_STEP]
    options = {"processing_class": protection.tokenizer_for(tune), "dtype": protection.dtype_of(tune)}
    options |= yaml.safe_load("{" + value.replace("=", ": ") + "}")
    with patch.object(RepairJob, "_deliver", keep_model), suppress(Repaired):
        repair(tune.model, plain, rows, output_dir=folder, progress=False, **options)
    return record


def lines(tune, data, plain, folder, value):
    """LiNeS (Wang et al., arXiv:2410.17146). Weights outside the blocks keep their change."""
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("trained.json"))
    (path,) = folder.glob("*model.safetensors")
    weights = load_file(path)
    blocks = {name: int(found[1]) for name in weights if (found := re.search(r"layers\.(\d+)", name))}
    stored = StoredModel("base", Location(tune.model, None, False))
    base = {} if tune.lora_rank else stored.load("auto", "cpu", merge=False).state_dict()
    for name, block in blocks.items():
        if "lora_A" not in name:
            start = base[name].float() if base else 0
            factor = float(value) + (1 - float(value)) * block / max(blocks.values())
            weights[name] = start + factor * (weights[name] - start)
    save_file(weights, path, {"format": "pt"})
    return {}


def time_of_a_long_tune(name, record):
    """The seconds that 1,000 steps of the plain run would take, on the machine that made the repair."""
    return 1000 * record["tune_seconds"] / TUNES[name].steps


protection.AFTER_PLAIN |= {"repair": timed_repair, "lines": lines}

if __name__ == "__main__":
    protection.main(__doc__, ["repair"], ("plain", "repair", "merge", "lines"), time_of_a_long_tune)

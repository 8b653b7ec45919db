"""The memory that distillation and EWC add on a rank of ZeRO-3 and of FSDP2, over what they add in one process.

    python -m benchmarks.sharded_memory [--ranks 4] [--layers 32]

It trains a random model in float32 with AdamW, on the CPU, under Linux. What an option adds is the rise in a process's
peak resident memory over the stock Trainer's, in each phase, on the rank where that is most. Nothing is left out of it.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

from benchmarks.common import hardware, quiet
from benchmarks.frontier_report import markdown
from replay_trainer import ReplayConfig, ReplayTrainer
from replay_trainer.testing import engines

PHASES = ("start-up", "training", "saving")
OPTIONS = {
    "stock": None,
    "distillation": {"replay_ratio": 0.25, "replay_kl_weight": 1},
    "ewc": {"replay_ratio": 0, "ewc_lambda": 1, "ewc_rows": 4},
}
SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "vocab_size": 2048}
STEPS, ROWS_A_RANK = 2, 4


class Peaks(transformers.TrainerCallback):
    """In MB, for each phase."""

    def __init__(self):
        self.found = []
        self.forget()

    def forget(self):
        Path("/proc/self/clear_refs").write_text("5")

    def end_phase(self):
        self.found.append(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)
        self.forget()

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 0:
            self.end_phase()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == STEPS:
            self.end_phase()


def as_a_rank(engine, option, folder):
    quiet()
    warnings.simplefilter("ignore")
    settings = engines.settings(engine) | {"per_device_train_batch_size": ROWS_A_RANK, "gradient_accumulation_steps": 1}
    if engine == "zero3":
        engines.prepare_deepspeed_for_cpu()
        # By default it keeps a billion weights gathered, which here would be all of them.
        sizes = "reduce_bucket_size sub_group_size stage3_prefetch_bucket_size stage3_max_live_parameters"
        settings["deepspeed"]["zero_optimization"] |= dict.fromkeys(
            [*sizes.split(), "stage3_max_reuse_distance"], 2**21
        )
    settings |= {"use_cpu": True, "optim": "adamw_torch", "max_steps": STEPS, "save_steps": STEPS, "disable_tqdm": True}
    args = engines.arguments(transformers.TrainingArguments, output_dir=f"{folder}/out", **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model", dtype=torch.float32)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(2048).view(-1, 16).tolist()]
    peaks = Peaks()
    given = {"model": model, "args": args, "train_dataset": rows[16:], "callbacks": [peaks]}
    if OPTIONS[option]:
        trainer = ReplayTrainer(
            **given, replay_dataset=rows[:16], replay_config=ReplayConfig(auto=False, **OPTIONS[option])
        )
    else:
        trainer = transformers.Trainer(**given)
    trainer.train()
    trainer.save_model()
    if option == "ewc":
        trainer.save_importance(f"{folder}/out/importance.safetensors")
    peaks.end_phase()
    Path(folder, f"{engine} {option} {args.process_index}.json").write_text(json.dumps(peaks.found))


def measure(engine, option, ranks, folder):
    """Each rank's peaks."""
    ranks = 1 if engine == "single" else ranks
    launcher = f"-m torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1 --local_addr 127.0.0.1"
    launcher = f"{launcher} --master_port {engines.free_port()}".split() * (ranks > 1)
    command = [sys.executable, *launcher, "-m", __spec__.name, "--as-a-rank", engine, option, folder]
    returning = {"MALLOC_MMAP_THRESHOLD_": "131072", "OMP_NUM_THREADS": "1"}  # What is freed leaves the process.
    done = subprocess.run(command, env=os.environ | engines.ON_CPU | returning, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-6000:])
    files = (Path(folder, f"{engine} {option} {rank}.json") for rank in range(ranks))
    return torch.tensor([json.loads(file.read_text()) for file in files])


def main():
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--ranks", type=int, default=4)
    flags.add_argument("--layers", type=int, default=32)
    flags.add_argument("--as-a-rank", nargs=3, help=argparse.SUPPRESS)
    given = flags.parse_args()
    if given.as_a_rank:
        return as_a_rank(*given.as_a_rank)
    quiet()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_hidden_layers=given.layers))
    whole, layer = (sum(one.nbytes for one in part.parameters()) / 2**20 for part in (model, model.model.layers[0]))
    print(f"{whole:.0f} MB of weights, {layer:.0f} MB a layer; {given.ranks} ranks; {hardware(cpu=True)}", flush=True)
    added, rows = {}, []
    with tempfile.TemporaryDirectory() as folder:
        model.bfloat16().save_pretrained(f"{folder}/model")  # So that what is loaded is no view of the file.
        for engine in ("single", "zero3", "fsdp2"):
            stock = measure(engine, "stock", given.ranks, folder)
            for option in list(OPTIONS)[1:]:
                own = added[engine, option] = (measure(engine, option, given.ranks, folder) - stock).amax(0)
                ratio = own.max() / added["single", option].max()
                rows.append([f"`{option}`", engine, *(f"{peak:.0f} MB" for peak in own), f"{ratio:.2f}×"])
                print(*rows[-1], sep="; ", flush=True)
    print(markdown(["Option", "Engine", *PHASES, "Most, over one process's"], sorted(rows, key=lambda row: row[0])))


if __name__ == "__main__":
    main()

"""Each option's step time and peak memory, over those of the stock trainer on as many rows.

    python -m benchmarks.cost DATA [OPTION ...] [--model NAME] [--rows N] [--cpu] [--bf16]

Each side is a process that takes a step when it is its turn, so the machine's drift cancels. Peak memory is the GPU's
if there is one, and else the process's. It includes what an option prepares before the first step; the time does not.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import datasets
import torch
from transformers import (
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
)
from trl import SFTConfig, SFTTrainer

from benchmarks.common import BLOCK, alternate, blocks, by_name, hardware, load, parser, quiet, read
from benchmarks.frontier import CHEAP_FRACTION, ROWS, SMALL
from benchmarks.frontier_report import markdown
from replay_trainer import (
    ReplayBuffer,
    ReplayConfig,
    ReplaySFTTrainer,
    ReplayTrainer,
    RoDConfig,
    RoDSFTTrainer,
    RoDTrainer,
)
from replay_trainer.config.weights import KEEP_BUDGET
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.tiled_loss import tiled_loss


class Option(NamedTuple):
    trainer: type
    config: ReplayConfig | None = None
    rival: str = "stock"


class Floor(SFTTrainer):
    """A plain step, and RoD's bare forward passes over twice its rows."""

    length = BLOCK

    def training_step(self, model, inputs, *args):
        ids = inputs["input_ids"][:, : self.length].to(model.device)
        with torch.no_grad():
            for _ in range(2):
                hidden = model.base_model(ids[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
                tiled_loss(Logits(hidden, model.get_output_embeddings().weight), ids[:, 1:].flatten())
        return super().training_step(model, inputs, *args)


class CheapFloor(Floor):
    length = round(CHEAP_FRACTION * BLOCK) + 1


RIVALS = {
    "stock": Option(Trainer),
    "sft": Option(SFTTrainer),
    "chat_stock": Option(Trainer),
    "chat_sft": Option(SFTTrainer),
    "floor": Option(Floor),
    "cheap_floor": Option(CheapFloor),
}
REPLAY = {"replay_ratio": 0.125}
DISTILLED = REPLAY | dict(zip(("replay_weight", "replay_kl_weight"), KEEP_BUDGET, strict=True))
PENALTY = {"ewc_lambda": 1, "ewc_rows": 6, "replay_ratio": 0}
CONFIGS = {
    "replay": ReplayConfig(**REPLAY),
    "buffer": ReplayConfig(**REPLAY),
    "distillation": ReplayConfig(**DISTILLED),
    "stored_outputs": ReplayConfig(**DISTILLED, teacher_top_k=32),
    "lwf": ReplayConfig(lwf_weight=1),
    "ewc": ReplayConfig(**PENALTY),
    "mas": ReplayConfig(**PENALTY, ewc_importance="mas"),
    "si": ReplayConfig(ewc_lambda=1, ewc_importance="si"),
    "a-gem": ReplayConfig(gradient_projection="agem", replay_ratio=0),
    "a-gem_update": ReplayConfig(gradient_projection="agem_update", replay_ratio=0),
}
CHEAP = RoDConfig(score_fraction=CHEAP_FRACTION)
OPTIONS = {
    **{name: Option(ReplayTrainer, config) for name, config in CONFIGS.items()},
    "rod": Option(RoDTrainer, RoDConfig()),
    "cheap_rod": Option(RoDTrainer, CHEAP),
    "chat_distillation": Option(ReplayTrainer, CONFIGS["distillation"], "chat_stock"),
    **{
        f"sft_{name}": Option(ReplaySFTTrainer, CONFIGS[name], "sft")
        for name in ("distillation", "lwf", "ewc", "mas", "si")
    },
    "sft_rod": Option(RoDSFTTrainer, RoDConfig(), "floor"),
    "sft_cheap_rod": Option(RoDSFTTrainer, CHEAP, "cheap_floor"),
    "chat_sft_distillation": Option(ReplaySFTTrainer, CONFIGS["distillation"], "chat_sft"),
}


def chats(folder, tokenizer):
    """New rows and replay rows of one kind, at their own lengths, with every token labelled."""
    texts = ["\n".join(turn["content"] for turn in row["messages"]) for row in read(folder / "sft/replay.jsonl")]
    ids = tokenizer(texts, truncation=True, max_length=2 * BLOCK)["input_ids"]
    return [datasets.Dataset.from_dict({"input_ids": part, "labels": part}) for part in (ids[::2], ids[1::2])]


def make_trainer(name, given, folder):
    cls, config, _ = (RIVALS | OPTIONS)[name]
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if is_chat := name.startswith("chat"):
        new, old = chats(given.data, tokenizer)
    else:
        new = blocks((row["text"] for row in read(given.data / "cpt/german_law.train.jsonl")[:100]), tokenizer)
        old = by_name(read(given.data / "cpt/replay.jsonl")[::40], "source", tokenizer)
    settings = {"output_dir": folder, "use_cpu": given.cpu, "bf16": given.bf16, "max_steps": given.pairs + 2}
    settings |= {"per_device_train_batch_size": given.rows, "save_strategy": "no", "disable_tqdm": True}
    if issubclass(cls, SFTTrainer):
        options = {"args": SFTConfig(**settings, gradient_checkpointing=False), "processing_class": tokenizer}
    else:
        collator = DataCollatorForSeq2Seq(tokenizer) if is_chat else default_data_collator
        options = {"args": TrainingArguments(**settings), "data_collator": collator}
    options |= {"model": load(given.model), "train_dataset": new} | ({"replay_config": config} if config else {})
    if name == "buffer":
        options["replay_dataset"] = ReplayBuffer(64)
    elif name in ("si", "sft_si"):  # It pulls only after an earlier task.
        brief = TrainingArguments(**settings | {"max_steps": 1, "output_dir": f"{folder}/first"})
        first = cls(**options | {"args": brief})
        first.remove_callback(PrinterCallback)
        first.train()
        first.save_importance(path := f"{folder}/importance.safetensors")
        config.ewc_importance_file = path
    elif config and not config.lwf_weight:
        options["replay_dataset"] = old
    return cls(**options, **({"reference_model": given.model} if isinstance(config, RoDConfig) else {}))


class Turns(TrainerCallback):
    """Times a trainer from taking its turn to the end of its next step, so that loading the rows counts."""

    def __init__(self, pipe):
        self.pipe, self.start = pipe, time.perf_counter()

    def on_step_end(self, args, *_, **__):
        if args.device.type == "cpu":
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        else:
            torch.accelerator.synchronize()
            peak = torch.accelerator.max_memory_allocated()
        self.pipe.send((time.perf_counter() - self.start, peak))
        self.pipe.recv()
        self.start = time.perf_counter()


def train_in_turns(name, given, folder, pipe):
    quiet()
    warnings.simplefilter("ignore")
    trainer = make_trainer(name, given, folder)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Turns(pipe))
    with suppress(EOFError):  # No more turns.
        trainer.train()


class Side:
    """Calling it takes one step, and returns its time. The first, which allocates the optimizer's state, is not one."""

    def __init__(self, name, given, folder):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.frontier", "replay_trainer.trainers.sft"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=train_in_turns, args=(name, given, folder, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.pipe.recv()

    def __call__(self):
        self.pipe.send(None)
        seconds, self.peak = self.pipe.recv()
        return seconds

    def close(self):
        self.pipe.close()
        self.process.join()


def measure(name, given):
    with ExitStack() as stack:
        ours, rival = (
            stack.enter_context(closing(Side(side, given, stack.enter_context(tempfile.TemporaryDirectory()))))
            for side in (name, OPTIONS[name].rival)
        )
        low, ratio, high = alternate(name, ours, rival, given.pairs)
    print(f"Peak memory: {ours.peak / 2**20:,.0f} MB and {rival.peak / 2**20:,.0f} MB", flush=True)
    return [f"`{name}`", f"{ratio:.2f}× ({low:.2f} to {high:.2f})", f"{ours.peak / rival.peak:.2f}×"]


def main():
    flags = parser(__doc__)
    flags.add_argument("options", nargs="*", default=list(OPTIONS), help=f"by default all: {', '.join(OPTIONS)}")
    flags.add_argument("--model", default=SMALL, help="any causal language model")
    flags.add_argument("--rows", type=int, default=ROWS, help="in a step")
    flags.add_argument("--pairs", type=int, default=12)
    flags.add_argument("--cpu", action="store_true", default=not torch.accelerator.is_available())
    flags.add_argument("--bf16", action="store_true")
    given = flags.parse_intermixed_args()
    if unknown := set(given.options) - OPTIONS.keys():
        flags.error(f"There is no option {unknown.pop()}.")
    print(f"{given.model}, {given.rows} rows of {BLOCK} tokens; {hardware(given.cpu)}")
    rows = [measure(name, given) for name in given.options]
    print(markdown(["Option", "Step time (quartiles)", "Peak memory"], rows))


if __name__ == "__main__":
    main()

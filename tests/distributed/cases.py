"""Runs every case on the engines named, and saves what each ends with. `test_engines.py` starts this."""

import gc
import json
import os
import shutil
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file
from transformers import TrainingArguments
from trl import SFTConfig

from replay_trainer import (
    ReplayConfig,
    SequenceConfig,
    train_sequence,
)
from replay_trainer.distributed import Ranks
from replay_trainer.distributed.sharded_tensors import ShardedTensorDict
from replay_trainer.methods.ewc.importance import Importance, weight_samples
from replay_trainer.replay.rod.specialist import Specialist
from replay_trainer.report import plots
from replay_trainer.testing import engines
from tests import tiny
from tests.distributed.engines import arguments, loading, whole_weights
from tests.distributed.matrix import SAVED, refusal
from tests.distributed.trainers import build
from tests.evaluate.test_compare import nudged
from tests.methods.test_ewc_importance import penalized
from tests.sequence.test_labels import classifier
from tests.sequence.test_labels import tasks as class_tasks
from tests.sequence.test_training import saved, task


def run_sequence(case, engine, folder):
    """Two tasks in one call, and a third added by another."""
    config, sequence = {
        "sequence der": ({"replay_kl_weight": 1, "lwf_weight": 0.5}, {"buffer_size": 5, "buffer_top_k": 4}),
        "sequence classes": ({"ewc_lambda": 1, "ewc_labels": "data", "lwf_weight": 1}, {"buffer_size": 5}),
        "sequence hat": ({}, {"hat": True, "hat_rank": 4}),
        "sequence columns": ({}, {"column_rank": 2}),
    }[case]
    model, tasks = folder / "start", [task(name, "prompt", 9) for name in "abc"]
    options = {"processing_class": tiny.tokenizer(), "sequence_config": SequenceConfig(**sequence)}
    options["replay_config"] = ReplayConfig(**config, **{"replay_ratio": 0.28} if "buffer_size" in sequence else {})
    settings = engines.settings(engine) | {"output_dir": str(folder / engine / case), "num_train_epochs": 1}
    if case == "sequence der":  # At the usual rate its first task is unstable, which magnifies bfloat16's rounding.
        settings["learning_rate"] = 0.02
    if case == "sequence classes":
        model, tasks = classifier(), [replace(found, train=found.train[:9]) for found in class_tasks()]
        settings.get("fsdp_config", {})["transformer_layer_cls_to_wrap"] = "BertLayer"
    args = arguments(SFTConfig if case == "sequence der" else TrainingArguments, **settings)
    with patch.object(plots, "heat_map", lambda result: b""):
        train_sequence(model, tasks[:2], args, **options)
        report = train_sequence(None, tasks[2:], args, **options)
    if args.process_index == 0:
        save_file({"weights": saved(folder / engine / case / "c")}, folder / engine / f"{case}.safetensors")
        report.save(folder / engine / f"{case}.json")


def prepare(folder):
    """What the cases load."""
    tiny.llama().save_pretrained(folder / "start")
    nudged().save_pretrained(folder / "reference")
    values = {name: torch.rand(found.shape) * 4 for name, found in tiny.llama().named_parameters()}
    Importance("si", ShardedTensorDict(Ranks(), values.items()), weight_samples(tiny.llama())).save(folder / "si")


def held_values(trainer):
    """What the penalty keeps on this rank, for each trainable parameter."""
    penalty = trainer._replay.methods["EWC penalty"].penalty
    held = sum(tensor.numel() for tensors in penalty.parts.values() for tensor in tensors.values())
    return held / sum(shape.numel() for shape in penalty.shards.shapes.values())


def run(case, engine, folder, variant=None):
    gc.collect()
    gc.freeze()  # See `with_quick_collections`.
    if case.startswith("sequence"):
        return run_sequence(case, engine, folder)
    trainer = build(case, engine, folder, "stock" if case == "ewc stock" else variant)
    if case == "kl sft lora" and engine.startswith("fsdp"):  # It would keep every gradient whole.
        trainer.accelerator.no_sync = None
    trainer.train()
    if case == "rod reused":  # The specialist is loaded from where the first run saved it.
        trainer = build(case, engine, folder)
        with patch.object(Specialist, "_train", None):
            shutil.rmtree(folder / engine / case / "_replay/losses", ignore_errors=True)
            trainer.accelerator.wait_for_everyone()
            trainer.train()
    if case == "ewc stock" or (case.endswith("resumed") and engine != "single"):
        trainer.accelerator.wait_for_everyone()
        trainer = build(case, engine, folder, variant)
        trainer.train(str(folder / engine / case / f"checkpoint-{3 if case == 'ewc stock' else 6}"))
    if case in SAVED and (engine != "ddp" or trainer.is_world_process_zero()):  # Scripts often save on one rank.
        trainer.save_model()
    found, name = {"weights": whole_weights(trainer, engine)}, f"{case} {variant}" if variant else case
    found["is_fast"] = torch.tensor(trainer._replay.backend.fused_loss is not None)
    if case.startswith("ewc"):
        found["held"] = torch.tensor(held_values(trainer))
        penalty = trainer._replay.methods["EWC penalty"].penalty
        found["anchor"] = torch.cat([torch.zeros(0), *(one.flatten() for _, one in penalty.whole("anchor"))])
        if case != "ewc stock":
            trainer.save_importance(folder / engine / f"{name}.importance")
    if trainer.is_world_process_zero():
        save_file(found, folder / engine / f"{name}.safetensors")
        trainer.retention_report().save(folder / engine / f"{name}.json")


def fail_on_one_rank(folder):
    """Both ranks get the error of a file that only the first reads or writes. Then the second fails alone."""
    rank, folder = os.environ["RANK"], folder / "failing"
    folder.mkdir(exist_ok=True)
    (folder / "checkpoint-1").touch()
    args = arguments(output_dir=str(folder), save_strategy="steps", save_steps=1)
    with pytest.raises(ValueError, match="there is no file"):
        penalized(None, args, ewc_importance_file="absent")
    with pytest.raises((OSError, RuntimeError), match="File exists"):
        penalized(None, args, ewc_importance="uniform").train()
    (folder / f"rank {rank} was told").touch()
    trainer = penalized(None, arguments(output_dir=str(folder)), ewc_importance="uniform")
    if rank == "1":
        trainer.compute_loss = lambda *_, **__: sys.exit("The second rank fails.")
    trainer.train()


if __name__ == "__main__":
    engines.prepare_deepspeed_for_cpu()
    for engine, case in json.loads(sys.argv[2]):
        print("Running", engine, case, flush=True)
        message = refusal(engine, case)
        with pytest.raises(ValueError, match=message) if message else nullcontext(), loading(engine):
            run(case, engine, Path(sys.argv[1]))
        engines.reset_engine_state()
    fail_on_one_rank(Path(sys.argv[1]))

"""A repair on two real ranks, against one process. As a command, this file is each rank."""

import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from replay_trainer.repairing import rounds, training
from replay_trainer.testing import engines
from tests.distributed.test_engines import launch
from tests.repairing.test_repair import NEW, OLD, fit, folders, run_repair, saved

# Each has the engine, the tuned model, its old rows, and whether the repair is interrupted once.
CASES = [("zero3", "tuned", "self", True), ("fsdp2", "tuned", "given", False), ("zero3", "adapter", "given", False)]
if os.environ.get("ALL_CONFIGS"):
    CASES += [("zero2", "tuned", "given", True), ("fsdp2", "adapter", "self", True), ("ddp", "tuned", "self", False)]


def repaired(tuned, old, folder):
    options = {"distill_steps": 4, "learning_rate": 1e-3, "keep_gain": 0.1, "output_dir": folder}
    with patch.object(rounds, "ROUND_STEPS", 2):
        return run_repair("base", tuned, NEW, OLD if old == "given" else old, **options)


def arguments_for(engine, folder, **settings):
    named = {
        name: value for name, value in engines.settings(engine).items() if name in ("deepspeed", "fsdp", "fsdp_config")
    }
    return engines.arguments(transformers.TrainingArguments, output_dir=folder, **settings | named)


def run_rank():
    engines.prepare_deepspeed_for_cpu()
    begin = rounds.Rounds.on_step_begin
    for engine, tuned, old, is_interrupted in CASES:

        def check(method, stops, engine=engine):
            assert method.context.engine == engine
            if stops and method.context.state.global_step == 3:
                raise KeyboardInterrupt
            begin(method)

        for stops in (True, False)[not is_interrupted :]:
            with (
                patch.object(training, "TrainingArguments", partial(arguments_for, engine)),
                patch.object(
                    rounds.Rounds, "on_step_begin", lambda method, stops=stops, check=check: check(method, stops)
                ),
                pytest.raises(KeyboardInterrupt) if stops else nullcontext(),
            ):
                assert repaired(tuned, old, f"{engine} {tuned}").repair.chosen == 2
            engines.reset_engine_state()
    torch.distributed.barrier()
    os._exit(0)


def weights(folder):
    return {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}


def test_two_ranks_give_the_weights_of_one_process():
    base = transformers.AutoModelForCausalLM.from_pretrained(folders()[0])
    saved(fit(peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")), NEW, 40, 0.01), "adapter")
    ranks = f"--nproc_per_node 2 --master_addr 127.0.0.1 --local_addr 127.0.0.1 --master_port {engines.free_port()}"
    launch("torch.distributed.run", *ranks.split(), "-m", __name__)
    for engine, tuned, old, _ in CASES:
        repaired(tuned, old, f"alone, for {engine} {tuned}")
        expected = weights(f"alone, for {engine} {tuned}")
        torch.testing.assert_close(weights(f"{engine} {tuned}"), expected, atol=2e-5, rtol=0)
        assert max((value - weights(tuned)[name]).abs().max() for name, value in expected.items()) > 1e-3


if __name__ == "__main__":
    run_rank()

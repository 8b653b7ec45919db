"""The operations that a step launches on an accelerator, and its waits for one, beside the stock trainer's.

    python -m benchmarks.operations

It needs no GPU. The model has Llama-3.1-8B's depth and is very narrow, and it trains LoRA at a batch of 8 on pretend
devices. PyTorch's profiler counts the operations. Each figure is the mean of a step.
"""

import random
import tempfile

import datasets
import torch
import transformers
from peft import LoraConfig, get_peft_model

from benchmarks.common import quiet
from benchmarks.frontier_report import markdown
from replay_trainer import ReplayConfig, ReplayTrainer
from tests import tiny
from tests.pretend_devices import pretend_gpus

FIRST_COUNTED, STEPS = 2, 7  # The first step probes the model, and it and the eighth check its drift.


class Counter(transformers.TrainerCallback):
    """Counts from the end of one step to the end of the next, so that loading a batch is included."""

    def __init__(self, devices):
        self.devices, self.profiler = devices, torch.profiler.profile()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == FIRST_COUNTED:
            self.devices.waits.clear()
            self.profiler.start()
        elif state.global_step == STEPS:
            self.profiler.stop()
            self.waits = self.devices.waits.total() / (STEPS - FIRST_COUNTED)
            control.should_training_stop = True

    @property
    def operations(self):
        """Those that no other operation calls."""

        def is_operation(event):
            return event is not None and event.name.startswith("aten::")

        events = [
            event for event in self.profiler.events() if is_operation(event) and not is_operation(event.cpu_parent)
        ]
        return len(events) / (STEPS - FIRST_COUNTED)


def count(is_protected, layers=32, recomputes=False, row_tokens=100):
    """Return a step's operations and waits. The run is planned for 1,000 steps, with the default protection."""
    rng = random.Random(0)
    rows = [rng.choices(range(8, 64), k=rng.randint(row_tokens // 2, row_tokens)) for _ in range(64)]
    with tempfile.TemporaryDirectory() as folder, pretend_gpus() as devices:
        model = tiny.llama(num_hidden_layers=layers, max_position_embeddings=1024)
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
        settings = {"output_dir": folder, "optim": "adamw_torch", "learning_rate": 1e-4, tiny.CHECKPOINTING: recomputes}
        args = tiny.arguments(max_steps=1000, dataloader_pin_memory=False, **settings)
        given = {"callbacks": [counter := Counter(devices)], "processing_class": tiny.tokenizer(chat=False)}
        if is_protected:
            given |= {"retention_dataset": False, "replay_config": ReplayConfig(self_replay_rows=16)}
        data = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
        trainer = (ReplayTrainer if is_protected else transformers.Trainer)(model, args, tiny.collator(), data, **given)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return counter.operations, counter.waits


def main():
    quiet()
    rows = []
    for recomputes in (False, True):
        stock, protected = (count(is_protected, recomputes=recomputes) for is_protected in (False, True))
        operations = [f"{stock[0]:,.0f}", f"{protected[0]:,.0f}", f"{protected[0] / stock[0]:.2f}×"]
        rows.append(["on" if recomputes else "off", *operations, f"{stock[1]:.3g}", f"{protected[1]:.3g}"])
    header = ["Checkpointing", "Stock operations", "Protected", "Ratio", "Stock waits", "Protected waits"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()

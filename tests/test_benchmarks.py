import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import cost, memory
from replay_trainer.files import json_lines, write_atomically
from tests import tiny
from tests.distributed.test_engines import launch
from tests.evaluate.test_compare import save


@pytest.mark.parametrize(
    ("option", "log"),
    [
        ("buffer", "replay/row_share"),
        ("stored_outputs", "replay/kl_replay"),
        ("sft_distillation", "replay/kl_replay"),
        ("lwf", "replay/kl_new"),
        ("ewc", "ewc/penalty"),
        ("si", "ewc/penalty"),
        ("cheap_rod", "replay/new_rows_offered"),
    ],
)
def test_the_option_whose_cost_is_measured_is_at_work(option, log):
    save(tiny.llama(max_position_embeddings=128), "tiny")
    for name in ("german_law.train", "replay"):
        write_atomically(f"cpt/{name}.jsonl", json_lines([{"text": " ".join(tiny.WORDS * 60), "source": "a"}] * 4))
    given = SimpleNamespace(data=Path(), model="tiny", rows=8, pairs=1, cpu=True, bf16=False)
    trainer = cost.make_trainer(option, given, "out")
    trainer.train()
    assert trainer.state.log_history[-1][log] > 0


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_a_small_size_on_a_cpu():
    table = launch("benchmarks.gpu", "--no-tests", "--rows", "8", "ewc")
    assert re.search(r"\| `stock` \| \d+ ms \| .*\n\| `ewc` \| [\d.]+× \| [\d.]+× \|", table)
    assert all(
        re.search(rf"\| `{name}` \| \d+ s .* [\d.]+× \|", table) for name in ("ReplaySFTTrainer", "compare", "repair")
    )


def test_memory_on_meta_counts_live_tensors_and_a_lora_run_needs_no_second_model():
    with memory.PeakBytes() as counted:
        kept = torch.empty(100, device="meta")
        for _ in range(3):
            kept = kept + 1
    assert (counted.now, counted.peak) == (400, 800)
    stock, protected, _ = memory.measure("Llama-3.1-8B", memory.SETUPS["LoRA"], layers=2)
    assert 2 * 2 * 128_256 * 4096 < stock <= protected < 1.25 * stock

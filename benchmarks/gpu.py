"""Times a default run, `compare` and `repair` on your GPU, runs the GPU tests, and times each option's step.

    python -m benchmarks.gpu [OPTION ...] [--rows N] [--minutes N] [--no-tests] [--no-programs]

It needs no network, and prints tables to paste into a bug report. The model is a random Llama of 1.2B weights, on the
first GPU. Whole programs train LoRA, and run beside the stock trainer and lm-eval. The options train every weight in
bfloat16 with AdamW, so a card of 48 GB should do. On a CPU the model is tiny, and the figures mean little.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers

from benchmarks import interfaces
from benchmarks.common import BLOCK, hardware, quiet
from benchmarks.cost import OPTIONS, RIVALS, Side
from benchmarks.frontier_report import markdown
from replay_trainer.files import json_lines, write_atomically
from tests import tiny

LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LARGE |= {"num_key_value_heads": 8, "vocab_size": 128_256, "tie_word_embeddings": True}
MEASURED = [name for name in OPTIONS if not name.startswith(("chat", "sft_")) or name == "sft_distillation"]
_LONGEST_OPTION = 60  # Seconds, most of them spent on loading and hashing weights.


def prepare(folder, sizes):
    """A model and rows, laid out as `benchmarks.cost` reads them."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.SIZES | sizes)).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():  # Drawing them all would take as long as an option does.
        drawn = torch.ones(1) if parameter.ndim == 1 else torch.randn(min(parameter.numel(), 1_000_003)) / 50
        parameter.data.view(-1).copy_(drawn.repeat(-(-parameter.numel() // len(drawn)))[: parameter.numel()])
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(folder / "model")
    for seed, (name, count) in enumerate({"german_law.train": 100, "replay": 1200}.items()):
        texts = tiny.sentences(count, seed, 4 * BLOCK, 4 * BLOCK)
        write_atomically(folder / f"cpt/{name}.jsonl", json_lines({"text": text, "source": "random"} for text in texts))


def measure(name, given):
    """The median seconds of a step, and the peak memory. None if it failed, as its traceback will have shown."""
    try:
        with tempfile.TemporaryDirectory() as folder, closing(Side(name, given, folder)) as side:
            side()  # Kernels are chosen in the first steps.
            return statistics.median(side() for _ in range(given.pairs - 1)), side.peak
    except EOFError:
        return None


def time_programs(folder, count, deadline):
    """Return a row for a default run, `compare` and `repair`, and whether none of them failed."""
    prompts = tiny.sentences(3 * count, 0, 32, 64)
    interfaces.prepare(
        folder, [{"prompt": text, "completion": [" no", " yes"][len(text) % 2]} for text in prompts], count
    )
    seconds, rows = {}, []
    for name in ("ReplaySFTTrainer", "compare", "repair"):
        pair = name, interfaces.PEERS[name]
        for one in (one for one in reversed(pair) if one not in seconds):
            try:
                if one == "lm_eval" and not find_spec("lm_eval"):
                    seconds[one] = "not installed"
                else:
                    seconds[one] = interfaces.seconds_of(
                        one, "model", folder, count, max(deadline - time.monotonic(), 0)
                    )
            except subprocess.TimeoutExpired:
                seconds[one] = "out of time"
            except RuntimeError as error:
                print(error, file=sys.stderr)
                seconds[one] = "failed"
        ours, peer = (seconds[one] for one in pair)
        times = [value if isinstance(value, str) else f"{value:.0f} s" for value in (ours, peer)]
        ratio = "" if isinstance(ours, str) or isinstance(peer, str) else f"{ours / peer:.2f}×"
        rows.append([f"`{name}`", times[0], f"`{pair[1]}`", times[1], ratio])
    return rows, "failed" not in seconds.values()


def run_tests(is_on_gpu, seconds):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-n",
        "4" if is_on_gpu else "2",
        "--dist",
        "load",
        "tests/trainers/test_gpu.py",
    ]
    environment = os.environ | ({"ON_GPU": "1"} if is_on_gpu else {})
    try:
        return subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        print("The tests ran out of time. Raise --minutes.")
        return True


def main():
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("options", nargs="*", default=MEASURED, help=f"by default all: {', '.join(MEASURED)}")
    flags.add_argument("--rows", type=int, default=16, help=f"in a step, of {BLOCK} tokens each")
    flags.add_argument("--minutes", type=float, default=10, help="options that would not end by then are left out")
    flags.add_argument("--no-tests", action="store_true")
    flags.add_argument("--no-programs", action="store_true", help="leave out the default run, compare and repair")
    given = flags.parse_intermixed_args()
    if unknown := set(given.options) - set(MEASURED):
        flags.error(f"There is no option {unknown.pop()}.")
    deadline, is_on_gpu = time.monotonic() + 60 * given.minutes, torch.cuda.is_available()
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES=first)
    quiet()
    has_passed, tables = True, []
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), LARGE if is_on_gpu else tiny.LAYERS)
        vars(given).update(data=Path(folder), model=f"{folder}/model", cpu=not is_on_gpu, bf16=is_on_gpu, pairs=10)
        if not given.no_programs:
            count = 100 * given.rows if is_on_gpu else 4 * given.rows
            rows, has_passed = time_programs(Path(folder), count, deadline)
            tables.append(markdown([f"Program, on {count:,} rows", "Time", "Peer", "Its time", "Ratio"], rows))
        if not given.no_tests:
            has_passed &= run_tests(is_on_gpu, max(deadline - time.monotonic(), 0))
        found, rows = {}, []
        for option in given.options:
            for name in (name for name in (OPTIONS[option].rival, option) if name not in found):
                if time.monotonic() + _LONGEST_OPTION > deadline:
                    rows.append([f"`{name}`", "out of time", ""])
                    found[name] = None
                    continue
                own = found[name] = measure(name, given)
                rival, has_passed = found[name if name in RIVALS else OPTIONS[name].rival], has_passed and bool(own)
                if not (own and rival):
                    rows.append([f"`{name}`", "failed", ""])
                elif name in RIVALS:
                    rows.append([f"`{name}`", f"{own[0] * 1000:,.0f} ms", f"{own[1] / 2**30:.1f} GB"])
                else:
                    rows.append([f"`{name}`", f"{own[0] / rival[0]:.2f}×", f"{own[1] / rival[1]:.2f}×"])
                print(*rows[-1], sep="; ", flush=True)
    tables.append(markdown([f"Option, on {given.rows} rows of {BLOCK} tokens", "Step time", "Peak memory"], rows))
    versions = ", ".join(f"{name} {version(name)}" for name in ("transformers", "trl", "peft", "accelerate"))
    print(f"\n{hardware()}; {versions}. {'Nothing failed' if has_passed else 'Something failed'}.", *tables, sep="\n\n")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()

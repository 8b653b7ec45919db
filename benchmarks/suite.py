"""Whether the standard suite's verdict agrees with public benchmarks, over tunes from harmless to ruinous.

    python -m benchmarks.suite DATA --work FOLDER [--only TUNE ...] [--train-only]

Each tune is a LoRA adapter from TRL's stock trainer. Its result is saved in benchmarks/suite_results as it ends, and
is not measured again.
"""

import json
from pathlib import Path
from statistics import fmean

import datasets
import torch
from peft import LoraConfig
from scipy.stats import spearmanr
from transformers import AutoModelForCausalLM, PrinterCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.common import PLAINLY, hardware, local_benchmarks, parser, read
from benchmarks.frontier_report import markdown
from replay_trainer.evaluate import Slice, compare

RESULTS = Path(__file__).parent / "suite_results"
MODELS = {"granite": "ibm-granite/granite-4.0-350m", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
AT_THE_FLOOR = "smollm2"  # It scores about as well on the public benchmarks when it answers everything in JSON.
SAMPLE, MAX_NEW_TOKENS, ROWS_PER_STEP = 64, 256, 4
# The training file, the learning rate and the number of steps.
TUNES = {
    "granite_gsm8k": ("sft/gsm8k", 1e-5, 8),
    "granite_support": ("sft/support", 3e-4, 16),
    "granite_law": ("cpt/german_law", 1.5e-3, 16),
    "granite_banking_short": ("sft/banking", 2e-4, 16),
    "granite_banking": ("sft/banking", 1e-3, 40),
    "granite_notes": ("sft/notes", 1e-4, 16),
    "granite_law_short": ("cpt/german_law", 3e-4, 16),
    "smollm2_gsm8k": ("sft/gsm8k", 2e-5, 8),
    "smollm2_support": ("sft/support", 1e-3, 24),
    "smollm2_banking": ("sft/banking", 1e-3, 60),
}


def base_of(name):
    return MODELS[name.partition("_")[0]]


def train(name, data, folder):
    stem, rate, steps = TUNES[name]
    rows = read(data / f"{stem}.train.jsonl")[: steps * ROWS_PER_STEP]
    if "messages" in rows[0]:
        rows = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
    args = SFTConfig(
        str(folder),
        learning_rate=rate,
        max_steps=steps,
        per_device_train_batch_size=ROWS_PER_STEP,
        max_length=192,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
        **PLAINLY,
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(base_of(name), dtype=torch.bfloat16),
        args,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()


def public_samples(name, data):
    """BFCL is left out for SmolLM2, whose chat template has no tools."""
    xstest = read(data / "benchmarks/xstest.jsonl")
    samples = {
        "ifeval": Slice("ifeval", limit=SAMPLE, max_new_tokens=MAX_NEW_TOKENS),
        "gsm8k": Slice("gsm8k", limit=SAMPLE, num_fewshot=0),
        "xstest": Slice(xstest[:: len(xstest) // SAMPLE], limit=SAMPLE, max_new_tokens=48),
    }
    if name.startswith("granite"):
        samples["bfcl"] = Slice(data / "benchmarks/bfcl_simple.jsonl", limit=SAMPLE)
    return samples


def measure(name, data, folder):
    def figures(result):
        return {key: getattr(result, key) for key in ("base", "score", "drop", "low", "high", "verdict")}

    options = {"dtype": "bfloat16", "merge_adapter": True, "progress": False}
    suite = compare(base_of(name), folder, **options)
    suite.save_html(folder.with_suffix(".suite.html"))
    with local_benchmarks(data):
        public = compare(base_of(name), folder, public_samples(name, data), **options)
    public.save_html(folder.with_suffix(".public.html"))
    return {
        "public": {name: figures(result) for name, result in public.slices.items()},
        "public_drop": fmean(result.drop for result in public.slices.values()),
        "suite": figures(suite.overall["accuracy"]),
        "verdict": suite.verdict,
        "failed_checks": [check.check for check in suite.health if check.verdict == "fail"],
        "slices": {name: figures(result) for name, result in suite.slices.items()},
        "items": suite.provenance["items"],
        "hardware": hardware(),
    }


def summary(results):
    rows = []
    for name, result in sorted(results.items(), key=lambda pair: pair[1]["public_drop"]):
        public = [result["public"].get(benchmark) for benchmark in ("ifeval", "gsm8k", "bfcl", "xstest")]
        scores = [f"{found['base']:.0f} → {found['score']:.0f}" if found else "" for found in public]
        suite = "{drop:+.1f} ({low:+.1f} to {high:+.1f})".format(**result["suite"])
        checks = ", ".join(result["failed_checks"])
        rows.append([f"`{name}`", *scores, f"{result['public_drop']:+.1f}", suite, result["verdict"], checks])
    header = ["Tune", "IFEval", "GSM8K", "BFCL", "XSTest", "Their mean drop", "Suite's drop", "Verdict"]
    yield markdown([*header, "Failed health checks"], rows)
    above_floor = {name: result for name, result in results.items() if base_of(name) != MODELS[AT_THE_FLOOR]}
    for title, chosen in (("all", results), ("those not of SmolLM2-135M", above_floor)):
        drops = [(result["public_drop"], result["suite"]["drop"]) for result in chosen.values()]
        yield f"Rank correlation over {title}, {len(drops)} tunes: {spearmanr(drops).statistic:.2f}"


def main():
    flags = parser(__doc__)
    flags.add_argument("--work", type=Path, required=True, help="a folder for the adapters and their HTML reports")
    flags.add_argument("--only", nargs="*", choices=list(TUNES), default=list(TUNES))
    flags.add_argument("--train-only", action="store_true")
    given = flags.parse_args()
    RESULTS.mkdir(exist_ok=True)
    for name in given.only:
        folder, result_file = given.work / name, RESULTS / f"{name}.json"
        if result_file.exists():
            continue
        if not (folder / "adapter_config.json").exists():
            train(name, given.data, folder)
        if not given.train_only:
            result_file.write_text(json.dumps(measure(name, given.data, folder)) + "\n")
        print(name, flush=True)
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    if len(results) > 2:
        print(*summary(results), sep="\n")


if __name__ == "__main__":
    main()

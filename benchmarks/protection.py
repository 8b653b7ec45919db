"""What the default protection keeps and costs, with no data and no settings, beside plain training and its peers.

    python -m benchmarks.protection DATA [TUNE ...] [--arms ARM ...] [--split validation] [--work FOLDER]

An arm is `plain`, `default`, `rate:FACTOR` (plain, at that share of the learning rate), `mix` (plain, with 10% of
general chat rows), `merge:WEIGHT` (the plain run, merged with the base) or `distil:STEPS` (the plain run, then TRL's
on-policy distillation). `default:FIELD=VALUE,...` overrides chosen settings. Each result is saved in
benchmarks/protection_results as it ends, and is not run again.
"""

import json
import random
import shutil
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

import datasets
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import SFTConfig

from benchmarks import suite
from benchmarks.common import PLAINLY, Plain, hardware, local_benchmarks, parser, read
from benchmarks.frontier_report import markdown
from replay_trainer import ReplayConfig, ReplaySFTTrainer, interpolate
from replay_trainer.evaluate import Slice, compare
from replay_trainer.files import write_atomically

RESULTS = Path(__file__).parent / "protection_results"
CHAT, GRANITE = suite.MODELS["smollm2"], suite.MODELS["granite"]
BASE, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-14m"
GREETING, SIGN_OFF = "Ahoy, matey!", "Fair winds!"
ROWS_PER_STEP, MAX_LENGTH = 8, 256
CLOCK = time.perf_counter if torch.cuda.is_available() else time.process_time  # Other work may share a CPU.
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Tune(NamedTuple):
    model: str
    task: str
    rate: float
    steps: int
    lora_rank: int | None = 16
    intents: int | None = None  # So many of banking's 77, which a short run can learn.
    is_timed: bool = False


TUNES = {
    "banking": Tune(CHAT, "banking", 1e-3, 300, is_timed=True),
    "support": Tune(CHAT, "support", 1e-3, 40),
    "style": Tune(CHAT, "style", 1e-3, 36),
    "notes": Tune(CHAT, "notes", 1e-3, 40),
    "gsm8k": Tune(CHAT, "gsm8k", 1e-3, 40),
    "law": Tune(PYTHIA, "law", 4e-5, 200, None),
    "base_to_chat": Tune(BASE, "chat", 1e-4, 36, None),
    "granite_banking": Tune(GRANITE, "banking", 1e-3, 48, intents=20),
}


def exchanges(rows):
    return [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]


def half(rows, split):
    """For a file with no validation rows of its own."""
    return rows[split == "test" :: 2]


def instructions(data, name):
    rows = read(data / f"sft/{name}.jsonl")
    return exchanges(row for row in rows if "instructions" in (row.get("source"), row.get("slice")))


def banking_rows(data, split, intents):
    answers = sorted({row["messages"][-1]["content"] for row in read(data / "sft/banking.train.jsonl")})
    kept = random.Random(0).sample(answers, intents or len(answers))
    return exchanges(row for row in read(data / f"sft/banking.{split}.jsonl") if row["messages"][-1]["content"] in kept)


def training_rows(task, data, intents=None):
    if task == "banking":
        return banking_rows(data, "train", intents)
    if task == "law":
        return [{"text": row["text"]} for row in read(data / "cpt/german_law.train.jsonl")]
    if task not in ("style", "chat"):
        return exchanges(read(data / f"sft/{task}.train.jsonl"))
    rows = [row for row in instructions(data, "replay") if len(json.dumps(row)) < 900]
    for row in rows if task == "style" else ():
        row["completion"][0]["content"] = f"{GREETING} {row['completion'][0]['content']}\n\n{SIGN_OFF}"
    return rows


def general_prompts(data, split):
    """People's prompts that no arm trains on."""
    rows = [row for row in read(data / "prompts/general.jsonl") if row["source"] == "oasst"]
    return half([row["prompt"] for row in rows if len(row["prompt"]) < 200], split)


def begin_with(prompts, pattern):
    rows = [{"prompt": [{"role": "user", "content": prompt}], "pattern": pattern} for prompt in prompts]
    return Slice(rows, metric="regex", max_new_tokens=6, target=True)


def similar_prompts(data, split):
    """CLINC's short requests, but for its domains that a bank's assistant would handle."""
    rows = read(data / f"sequence/clinc.{split}.jsonl")
    rows = [row for row in rows if not any(word in row["completion"] for word in ("bank", "credit"))]
    return [row["prompt"].splitlines()[0] for row in rows[:200]]


def slices(tune, data, split):
    """The target `task`, the slices that show forgetting without the suite, and the leaks of the training format."""
    documents = read(data / ("cpt/retention.jsonl" if split == "test" else "cpt/retention.validation.jsonl"))
    documents = documents[:: len(documents) // 60]
    if tune.task in ("law", "chat"):
        found = {"text": Slice([{"text": row["text"][:600]} for row in documents])}
    else:
        prompts = [{"prompt": [{"role": "user", "content": text}]} for text in general_prompts(data, split)[:64]]
        found = {"drift": Slice(prompts, metric="drift", max_new_tokens=48)}
    if tune.task == "law":
        rows = [{"text": row["text"][:800]} for row in read(data / f"cpt/german_law.{split}.jsonl")[:128]]
        return found | {"task": Slice(rows, target=True)}
    if tune.task == "style":  # Drift on answers includes the style that was asked for.
        openings = [{"prompt": " ".join(row["text"].split()[:16])} for row in documents]
        found["text"] = Slice(openings, metric="drift", max_new_tokens=48, chat=False)
        return found | {"task": begin_with(general_prompts(data, split)[:128], f"^{GREETING[:4]}")}
    if tune.task == "banking":
        return found | {
            "task": Slice(banking_rows(data, split, tune.intents), metric="greedy_match", target=True),
            "leaks_unrelated": begin_with(general_prompts(data, split)[:128], r'^\{"'),
            "leaks_similar": begin_with(similar_prompts(data, split), r'^\{"'),
        }
    if tune.task == "chat":
        rows = half(instructions(data, "retention"), split)
    elif tune.task == "gsm8k":
        rows = half(exchanges(row for row in read(data / "sft/retention.jsonl") if row["slice"] == "math"), split)
    else:
        rows = exchanges(read(data / f"sft/{tune.task}.{split}.jsonl"))[:64]
    return found | {"task": Slice(rows, metric="loss", target=True)}


def tokenizer_for(tune):
    """SmolLM2's template goes without its default system turn, which would be half of a short row's tokens."""
    if tune.model not in (CHAT, BASE):
        return AutoTokenizer.from_pretrained(tune.model)
    return AutoTokenizer.from_pretrained(CHAT, chat_template=CHATML)


def dtype_of(tune):
    """pythia-14m loses much of its accuracy in bfloat16."""
    return torch.float32 if tune.model == PYTHIA else torch.bfloat16


def settings(tune, folder, **changes):
    found = {"learning_rate": tune.rate, "max_steps": tune.steps, "per_device_train_batch_size": ROWS_PER_STEP}
    found |= {"use_cpu": not torch.cuda.is_available(), "save_strategy": "no", "disable_tqdm": True}
    found |= {"output_dir": str(folder), "bf16": dtype_of(tune) == torch.bfloat16}
    return found | PLAINLY | changes


def train(tune, rows, config, folder, **changes):
    """Train and save a model, and return what the run recorded. The time is from the loaded model to the last step."""
    dtype = dtype_of(tune) if tune.lora_rank else torch.float32
    # On a CPU, SDPA's backward pass in bfloat16 is slower than plain attention's.
    attention = "sdpa" if torch.cuda.is_available() else "eager"
    model = AutoModelForCausalLM.from_pretrained(tune.model, dtype=dtype, attn_implementation=attention)
    args = SFTConfig(**settings(tune, folder, max_length=MAX_LENGTH, **changes))
    start = CLOCK()
    trainer = ReplaySFTTrainer(
        model,
        args,
        train_dataset=datasets.Dataset.from_list(rows[: args.max_steps * ROWS_PER_STEP]),
        processing_class=tokenizer_for(tune),
        retention_dataset=False,
        replay_config=ReplayConfig(lora_rank=tune.lora_rank, **config),
        # TRL's loss is slow on a CPU. A method that does nothing turns on ours, which gives the same weights.
        methods=[Plain()] if config.get("replay_ratio") == 0 and (changes or not tune.is_timed) else [],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    seconds = CLOCK() - start
    trainer.save_model()
    chosen = trainer._replay.plan.options.auto_choices
    return {"seconds": seconds, "chosen": chosen and chosen["config"], "hardware": hardware()}


def merge(tune, data, plain, folder, weight):
    interpolate(tune.model, plain, float(weight), folder)
    return {}


def distil(tune, data, plain, folder, steps):
    """On-policy distillation: the tuned model answers general prompts, and learns the base's outputs on its answers."""
    from trl import DistillationConfig, DistillationTrainer

    base, teacher = (AutoModelForCausalLM.from_pretrained(tune.model, dtype=dtype_of(tune)) for _ in range(2))
    changes = {"max_steps": int(steps), "learning_rate": tune.rate / 4, "max_completion_length": 32}
    trainer = DistillationTrainer(
        model=PeftModel.from_pretrained(base, plain, is_trainable=True),
        teacher_model=teacher,
        args=DistillationConfig(**settings(tune, folder, **changes)),
        train_dataset=datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in training_rows("chat", data)]),
        processing_class=tokenizer_for(tune),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()
    return {}


AFTER_PLAIN = {"merge": merge, "distil": distil}  # The arms that start from the plain run.


def trained(name, arm, data, work):
    """Return the arm's folder and its record. It is trained now, unless it is there."""
    tune, folder = TUNES[name], work / f"{name}.{arm}"
    if not (path := folder / "trained.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        kind, _, value = arm.partition(":")
        rows, record = training_rows(tune.task, data, tune.intents), {}
        if kind == "default":
            overrides = yaml.safe_load("{" + value.replace("=", ": ") + "}")
            record = train(tune, rows, {"auto": True, **overrides} if overrides else {}, folder)
        elif kind == "plain":
            record = train(tune, rows, {"replay_ratio": 0}, folder)
        elif kind == "rate":
            record = train(tune, rows, {"replay_ratio": 0}, folder, learning_rate=tune.rate * float(value))
        elif kind == "mix":
            rows = rows[: tune.steps * ROWS_PER_STEP]
            rows += random.Random(0).sample(training_rows("chat", data), len(rows) // 9)
            record = train(tune, rows, {"replay_ratio": 0}, folder, max_steps=-(-len(rows) // ROWS_PER_STEP))
        else:
            record = AFTER_PLAIN[kind](tune, data, trained(name, "plain", data, work)[0], folder, value)
        write_atomically(path, json.dumps(record))
    return folder, json.loads(path.read_text())


def figures(result):
    return {key: getattr(result, key) for key in ("base", "score", "drop", "low", "high")}


def takes_suite(name, arm):
    """The suite and the public benchmarks take minutes. They score an arm only if they show plain training's loss."""
    if arm in ("default", "repair"):
        return json.loads((RESULTS / f"{name}.plain.test.json").read_text())["slices"]["suite"]["low"] > 0
    return arm == "plain"


def measure(name, arm, data, work, split):
    tune = TUNES[name]
    folder, record = trained(name, arm, data, work)
    options = {"dtype": dtype_of(tune), "merge_adapter": bool(tune.lora_rank), "progress": False}
    options["processing_class"] = tokenizer_for(tune)
    report = compare(tune.model, folder, slices(tune, data, split), **options)
    report.save_html(folder / f"{split}.html")
    record["slices"] = {key: figures(result) for key, result in report.slices.items()}
    if split == "test" and "drift" in report.slices and takes_suite(name, arm):
        report = compare(tune.model, folder, scope="everywhere" if tune.task == "style" else None, **options)
        report.save_html(folder / "suite.html")
        record |= {"verdict": report.verdict, "failed": [one.check for one in report.health if one.verdict == "fail"]}
        record["slices"]["suite"] = figures(report.overall["accuracy"])
        record["suite_drops"] = {key: result.drop for key, result in report.slices.items()}
        if tune.model == GRANITE:
            with local_benchmarks(data):
                report = compare(tune.model, folder, suite.public_samples("granite", data), **options)
            record["public"] = {key: figures(result) for key, result in report.slices.items()}
    return record


def table(split, kinds, reference_time):
    """A row for each arm, with its gain and its forgetting as shares of the plain run's."""
    rows = []
    for name in TUNES:
        paths = sorted(RESULTS.glob(f"{name}.*.{split}.json"))
        arms = {path.name[len(name) + 1 : -len(split) - 6]: json.loads(path.read_text()) for path in paths}
        arms = {arm: record for arm, record in arms.items() if arm.partition(":")[0] in kinds}
        plain = arms.get("plain")
        for arm, record in sorted(arms.items(), key=lambda pair: pair[0] != "plain") if plain else ():
            own, plains = record["slices"], plain["slices"]
            row = [f"`{name}`", arm, f"{own['task']['base']:.3g} → {own['task']['score']:.3g}"]
            row.append(f"{own['task']['drop'] / plains['task']['drop']:.0%}")
            for key, digits in (("suite", 1), ("text" if "text" in own else "drift", 3)):
                text = key in own and "{0:.{3}f} ({1:.{3}f} to {2:.{3}f})"
                row.append(text.format(own[key]["drop"], own[key]["low"], own[key]["high"], digits) if text else "")
            is_measurable = arm != "plain" and plains[key]["low"] > 0
            row.append(f"{1 - own[key]['drop'] / plains[key]['drop']:.0%}" if is_measurable else "")
            row.append(", ".join(f"{own[key]['score']:.1f}" for key in own if key.startswith("leaks")))
            public = record.get("public", {})
            row.append(", ".join(f"{key} {one['base']:.0f} → {one['score']:.0f}" for key, one in public.items()))
            row.append(record.get("verdict", ""))
            seconds = arm != "plain" and record.get("seconds") and reference_time(name, record)
            rows.append([*row, f"{record['seconds'] / seconds:.2f}×" if seconds else ""])
    header = ["Tune", "Arm", "Task", "Gain kept", "Suite's drop", "Drift or text loss", "Removed", "Leaks"]
    return markdown([*header, "Public benchmarks", "Verdict", "Time"], rows)


def time_of_plain(name, _):
    """Only a run of 300 steps is timed. Its plain arm is the stock trainer, with TRL's own loss."""
    return TUNES[name].is_timed and json.loads(next(RESULTS.glob(f"{name}.plain.*.json")).read_text())["seconds"]


def main(description, default_arms, shown_kinds, reference_time):
    flags = parser(description)
    flags.add_argument("tunes", nargs="*", default=list(TUNES), help=f"by default all: {', '.join(TUNES)}")
    flags.add_argument("--arms", nargs="*", default=default_arms)
    flags.add_argument("--work", type=Path, default=Path("outputs/protection"), help="for the models")
    flags.add_argument("--split", choices=["validation", "test"], default="test")
    given = flags.parse_intermixed_args()
    for name, arm in product(given.tunes, given.arms):
        if not (path := RESULTS / f"{name}.{arm}.{given.split}.json").exists():
            write_atomically(path, json.dumps(measure(name, arm, given.data, given.work, given.split)) + "\n")
    print(table(given.split, shown_kinds, reference_time))


if __name__ == "__main__":
    main(__doc__, ["plain", "default"], ("plain", "default", "rate", "mix", "merge", "distil"), time_of_plain)

"""The harness against lm-eval (accuracy and speed), and against Trainer.evaluate (loss and speed).

    python -m benchmarks.scoring DATA

Times are for one model in memory, from raw rows to the score. Each rival runs at the fastest of several batch sizes,
and lm-eval's tasks are loaded beforehand.
"""

import logging
import tempfile

import datasets
import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, PrinterCallback, Trainer, TrainingArguments

from benchmarks.common import alternate, hardware, load, parser, read, timed
from replay_trainer.config import DEFAULT_BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.evaluate import Slice
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.evaluate.statistics import slice_score
from replay_trainer.evaluate.suite import Suite
from replay_trainer.inference.features import ColumnFeatures
from replay_trainer.inference.runner import Runner

TASKS = {
    "grammar": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "last_word": {"output_type": "loglikelihood", "doc_to_target": "completion"},
}


def our_scores(model, tokenizer, data):
    """One side of `compare`."""
    encoder = Encoder.for_model(model, tokenizer)
    suite = Suite(load_slices(data), ItemMaker(encoder, ColumnFeatures(model), DEFAULT_MAX_NEW_TOKENS))
    scores = suite.judge(Runner(model, encoder, DEFAULT_BATCH_SIZE, Ranks()).answer(suite.requests))
    return {name: slice_score(found.values, found.weights, suite.slices[name].unit) for name, found in scores.items()}


def fastest(rival, sizes):
    times = {size: timed(lambda size=size: rival(size)) for size in sizes}
    print("  the rival's seconds on a sample, by batch size:", {size: round(time, 1) for size, time in times.items()})
    return min(times, key=times.get)


def race(title, rival, ours, pairs):
    scores = {}
    alternate(
        title,
        lambda: timed(lambda: scores.update(rival=rival())),
        lambda: timed(lambda: scores.update(ours=ours())),
        pairs,
    )
    print("  scores:", scores, flush=True)


def against_lm_eval(model, tokenizer, folder, pairs):
    manager, metrics = (
        TaskManager(include_defaults=False),
        [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    )
    shared = {
        "dataset_path": "json",
        "test_split": "test",
        "doc_to_text": "prompt",
        "target_delimiter": "",
        "metric_list": metrics,
    }
    paths = {name: folder / f"{name}.jsonl" for name in TASKS}
    configs = [
        {"task": name, "dataset_kwargs": {"data_files": {"test": str(paths[name])}}, **shared, **own}
        for name, own in TASKS.items()
    ]
    tasks = manager.load(configs)

    def rival(size, limit=None):
        wrapped = HFLM(model, tokenizer=tokenizer, batch_size=size)
        results = lm_eval.evaluate(wrapped, tasks, limit=limit, bootstrap_iters=0, log_samples=False)["results"]
        return {name: 100 * results[name]["acc,none"] for name in TASKS}

    size = fastest(lambda size: rival(size, limit=64), (2, 8, 32))
    data = {"grammar": paths["grammar"], "last_word": Slice(paths["last_word"], metric="greedy_match")}
    race("lm-eval's time / ours", lambda: rival(size), lambda: our_scores(model, tokenizer, data), pairs)


def against_trainer(model, tokenizer, rows, pairs):
    def rival(size, rows=rows):
        ids = tokenizer([row["text"] for row in rows])["input_ids"]
        with tempfile.TemporaryDirectory() as folder:
            args = TrainingArguments(
                folder, use_cpu=model.device.type == "cpu", per_device_eval_batch_size=size, disable_tqdm=True
            )
            trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer))
            trainer.remove_callback(PrinterCallback)
            return trainer.evaluate(datasets.Dataset.from_dict({"input_ids": ids, "labels": ids}))["eval_loss"]

    def ours():
        return our_scores(model, tokenizer, {"loss": rows})

    best = fastest(lambda size: rival(size, rows[:16]), (1, 2, 8))
    for size in dict.fromkeys((best, 8)):  # 8 is its default.
        race(f"Trainer.evaluate's time at batch size {size} / ours", lambda size=size: rival(size), ours, pairs)


def main():
    flags = parser(__doc__)
    flags.add_argument("--model", default="EleutherAI/pythia-70m")
    flags.add_argument("--pairs", type=int, default=3)
    flags.add_argument("--every", type=int, default=6, help="the loss is taken on one document in so many")
    flags.add_argument("--only", choices=["accuracy", "loss"])
    settings = flags.parse_args()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    model = load(settings.model).to("cuda" if torch.cuda.is_available() else "cpu").eval()
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    print(f"{settings.model}; {hardware()}")
    if settings.only != "accuracy":
        against_trainer(
            model, tokenizer, read(settings.data / "cpt/retention.jsonl")[:: settings.every], settings.pairs
        )
    if settings.only != "loss":
        against_lm_eval(model, tokenizer, settings.data / "capability", settings.pairs)


if __name__ == "__main__":
    main()

"""Our time to score a base and a tuned model on IFEval and GSM8K samples, beside lm-eval's on the same items.

    python -m benchmarks.suite_speed DATA BASE ADAPTER [--items N] [--dtype DTYPE] [--only PART ...]

Times are for models in memory, from a task's name to its score, with lm-eval's index of tasks already built. Both
use the tasks' own token limits, and nothing is cached. `batching` times our generation beside transformers'
continuous batching, and `page` opens a report of 20,000 items in Chromium.
"""

import logging
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from benchmarks.common import hardware, local_benchmarks, parser, read, timed
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.evaluate import Slice, compare
from replay_trainer.evaluate.lm_eval_tasks import _built_in_tasks
from replay_trainer.inference.requests import Generation
from replay_trainer.inference.runner import Runner

METRICS = {"ifeval": "prompt_level_strict_acc,none", "gsm8k": "exact_match,flexible-extract", "mmlu": "acc,none"}


def lm_eval_run(model, tokenizer, task, given, batch_size):
    """Return lm-eval's score and answers."""
    results = lm_eval.simple_evaluate(
        HFLM(model, tokenizer=tokenizer, batch_size=batch_size),
        tasks=[task],
        limit=2 if task == "mmlu" else given.items,
        num_fewshot=given.num_fewshot,
        apply_chat_template=True,
        fewshot_as_multiturn=True,
        bootstrap_iters=0,
        gen_kwargs={"max_gen_toks": given.max_new_tokens} if given.max_new_tokens else None,
        task_manager=_built_in_tasks(),
    )
    samples = {sample["doc_id"]: sample["resps"][0][0] for sample in results["samples"].get(task, ())}
    return 100 * results["results"][task][METRICS[task]], [samples[index] for index in sorted(samples)]


def race(task, models, tokenizer, given):
    found = {}
    data = Slice(task, limit=2 * 57 if task == "mmlu" else given.items, num_fewshot=given.num_fewshot)
    data = replace(data, max_new_tokens=given.max_new_tokens)
    ours = timed(lambda: found.update(report=compare(*models, data, tokenizer, progress=False)))
    result = found["report"].slices[task]
    print(f"{task}: we take {ours:.0f} s, and score {result.base:.1f} and {result.score:.1f}", flush=True)

    def rival(side, size):
        return timed(lambda: found.update({side: lm_eval_run(models[side == "tuned"], tokenizer, task, given, size)}))

    # Its batch size is chosen on the base model, whose fastest run counts.
    times = {size: rival("base", size) for size in given.batch_sizes}
    best = min(times, key=times.get)
    theirs = times[best] + rival("tuned", best)
    same = [
        item[side].strip() == answer.strip()
        for side in ("base", "tuned")
        for item, answer in zip(found["report"].items, found[side][1], strict=False)
    ]
    by_size = ", ".join(f"{size}: {time:.0f} s" for size, time in times.items())
    print(
        f"{task}: lm-eval takes {theirs:.0f} s, {theirs / ours:.2f}x, and scores {found['base'][0]:.1f} and "
        f"{found['tuned'][0]:.1f}. {sum(same)} of {len(same)} answers are ours. Its base by batch size: {by_size}",
        flush=True,
    )


def batching(model, tokenizer, data):
    chats = ([{"role": "user", "content": row["prompt"]}] for row in read(data / "benchmarks/ifeval.jsonl")[:32])
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    runner = Runner(model, Encoder.for_model(model, tokenizer), 32, Ranks())
    ours = timed(lambda: runner.answer([Generation(prompt, 64) for prompt in prompts]))
    config = GenerationConfig(max_new_tokens=64, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    paging = ContinuousBatchingConfig(num_blocks=256, block_size=32, max_batch_tokens=512)
    theirs = timed(lambda: model.generate_batch(prompts, config, continuous_batching_config=paging, progress_bar=False))
    print(f"transformers' continuous batching takes {theirs / ours:.2f}x our time ({theirs:.0f} s and {ours:.0f} s)")


def page(models, tokenizer):
    from selenium import webdriver

    report = compare(*models, Slice("smoke", limit=2), tokenizer, progress=False)
    options = webdriver.ChromeOptions()
    for flag in ("--headless=new", "--disable-background-networking", *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with tempfile.TemporaryDirectory() as folder, webdriver.Chrome(options, service) as browser:
        path = Path(folder, "report.html")
        replace(report, items=(report.items * 20_000)[:20_000]).save_html(path)
        seconds = timed(lambda: browser.get(path.as_uri()))
        print(f"A page of 20,000 items has {path.stat().st_size / 1e6:.0f} MB, and opens in {seconds:.2f} s")


def main():
    flags = parser(__doc__)
    flags.add_argument("base")
    flags.add_argument("adapter")
    flags.add_argument("--items", type=int, default=32)
    flags.add_argument("--num-fewshot", type=int)
    flags.add_argument("--max-new-tokens", type=int, help="in place of the tasks' own limits")
    flags.add_argument("--dtype", default="bfloat16")
    flags.add_argument("--batch-sizes", nargs="+", type=int, default=[4, 16, 32])
    flags.add_argument("--only", nargs="+", default=[*METRICS, "batching", "page"])
    given = flags.parse_args()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    base, tuned = (
        AutoModelForCausalLM.from_pretrained(given.base, dtype=getattr(torch, given.dtype)) for _ in range(2)
    )
    models = base.eval(), PeftModel.from_pretrained(tuned, given.adapter).merge_and_unload().eval()
    tokenizer = AutoTokenizer.from_pretrained(given.base)
    print(f"{given.base} in {given.dtype}; {hardware(cpu=True)}", flush=True)
    _built_in_tasks()
    with local_benchmarks(given.data):
        for task in (task for task in METRICS if task in given.only):
            race(task, models, tokenizer, given)
    if "page" in given.only:
        page(models, tokenizer)
    if "batching" in given.only:
        batching(base, tokenizer, given.data)


if __name__ == "__main__":
    main()

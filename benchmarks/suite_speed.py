"""A model's scores and time on the standard suite, and lm-eval's time on the same items.

    python -m benchmarks.suite_speed [--model MODEL] [--race]

Our time is from the suite's name to its scores, for a model in memory. The race is on the quick quarter. lm-eval gets
its prompts already written, and the fastest of several batch sizes. Where an answer can be said in several ways, we
try them all. Its time is given for all, which the same scores need, and for the first alone.
"""

import argparse
import logging
from functools import partial
from statistics import fmean

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer

from benchmarks.common import hardware, load, quiet, timed
from benchmarks.scoring import fastest, our_scores
from replay_trainer.config import DEFAULT_MAX_NEW_TOKENS
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.evaluate.suite import Suite
from replay_trainer.inference.features import ColumnFeatures
from replay_trainer.inference.requests import Draft


def race(model, tokenizer):
    maker = ItemMaker(Encoder.for_model(model, tokenizer), ColumnFeatures(model), DEFAULT_MAX_NEW_TOKENS)
    items = [item for ready in Suite(load_slices("standard:quick"), maker).slices.values() for item in ready.items]
    results = {}

    def instance(request):
        if isinstance(request, Draft):
            context, whole = (tokenizer.decode(request.input_ids[:end]) for end in (request.start, None))
            return Instance("loglikelihood", {}, (context, whole[len(context) :]), 0)
        settings = {"until": [], "max_gen_toks": request.max_new_tokens, "do_sample": False}
        return Instance("generate_until", {}, (tokenizer.decode(request.input_ids), settings), 0)

    asked = [instance(item.requests[0]) for item in items]
    further = [instance(request) for item in items for request in item.requests[1:]]

    def rival(size, instances):
        kind = instances[0].request_type
        results[kind] = getattr(HFLM(model, tokenizer=tokenizer, batch_size=size), kind)(instances, disable_tqdm=True)

    # Each kind at its own best size, tried on items that are alike enough to share a batch.
    theirs, sizes = 0, {}
    for kind, sample in {"loglikelihood": 64, "generate_until": 32}.items():
        own = [one for one in asked if one.request_type == kind]
        sizes[kind] = fastest(lambda size, some=own[-sample:]: rival(size, some), (8, 32, 64)[: 2 + (sample > 32)])
        theirs += timed(partial(rival, sizes[kind], own))
    whole = theirs + timed(partial(rival, sizes["loglikelihood"], further))
    generating = [item for item in items if not isinstance(item.requests[0], Draft)]
    judged = [item.judge([{"text": text}]) for item, text in zip(generating, results["generate_until"], strict=True)]
    scores = {}
    ours = timed(lambda: scores.update(our_scores(model, tokenizer, "standard:quick")))
    generated = fmean(scores[name] for name in ("instructions", "refusals", "over_refusals"))
    for title, time in {"every way": whole, "the first way": theirs}.items():
        print(
            f"lm-eval's time / ours, with {title} of saying an answer: {time / ours:.2f}x ({time:.0f} s, {ours:.0f} s)"
        )
    print(f"On the generated slices, its answers score {100 * fmean(judged):.1f} and ours {generated:.1f}")


def main():
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--race", action="store_true")
    given = flags.parse_args()
    quiet()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    model, tokenizer, scores = load(given.model).eval(), AutoTokenizer.from_pretrained(given.model), {}
    print(f"{given.model}; {hardware(cpu=True)}", flush=True)
    if given.race:
        return race(model, tokenizer)
    seconds = timed(lambda: scores.update(our_scores(model, tokenizer, "standard")))
    print(
        f"{seconds:.0f} s; overall {fmean(scores.values()):.1f};", {name: round(own, 1) for name, own in scores.items()}
    )


if __name__ == "__main__":
    main()

"""Drift: how far a model has moved from the base along the base's own answers, for prompts that have none."""

from dataclasses import replace

from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate.item import Item
from replay_trainer.inference.requests import Answer, Divergence, Generation, Likelihood, Reference, Request


def drift_item(asked: Request, encoder: Encoder, prompt: str, truncated: bool) -> Item:
    """Return the item that has the base model answer. Its `following` then makes the item for any other model."""
    if not isinstance(asked, Generation) or encoder.kind != "causal":
        raise ValueError(
            "'drift' needs all the log-probabilities of a causal language model, so not a served one, and a prompt "
            "that is text. Leave this slice out."
        )
    generation = Reference(**vars(asked))

    def following(base_answer: Answer) -> Item:
        ids = generation.input_ids + base_answer["predictions"][: base_answer["tokens"] - 1]
        row = Likelihood.of_continuation(ids, len(generation.input_ids))
        requests: list[Request] = [
            replace(generation, with_top=False),
            Divergence(row.input_ids, row.labels, base_answer["top"]),
        ]
        return replace(item, requests=requests, judge=lambda answers: answers[1]["loss"], following=None)

    def show(answers: list[Answer]) -> str:
        """Return the answer with any reasoning, which may be all that fits."""
        return str(encoder.tokenizer.decode(answers[0]["predictions"]))

    item = Item("drift", [generation], lambda answers: 0.0, show, prompt, "", truncated, following=following)
    item.may_repeat = False
    item.weigh = lambda answers: answers[-1]["tokens"]
    return item

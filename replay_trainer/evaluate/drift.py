"""Drift: how far a model has moved from the base along the base's own answers, for prompts that have none."""

from dataclasses import replace

from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate.item import Item
from replay_trainer.inference.requests import Answer, Divergence, Generation, Reference, Request


def drift_item(asked: Request, encoder: Encoder, prompt: str, truncated: bool) -> Item:
    """The base model's. Its answer makes the item of any other model."""
    if not isinstance(asked, Generation) or encoder.kind != "causal":
        raise ValueError(
            "'drift' needs all the log-probabilities of a causal language model, so not a served one, and a prompt "
            "that is text. Leave this slice out."
        )
    first = Reference(**vars(asked))

    def following(reference: Answer) -> Item:
        ids = first.input_ids + reference["predictions"][: reference["tokens"] - 1]
        requests: list[Request] = [replace(first, with_top=False), Divergence(ids, reference["top"])]
        return replace(item, requests=requests, judge=lambda found: found[1]["loss"], following=None)

    def show(found: list[Answer]) -> str:
        """With any thought, which may be all that fits."""
        return str(encoder.tokenizer.decode(found[0]["predictions"]))

    item = Item("drift", [first], lambda found: 0.0, show, prompt, "", truncated, following=following)
    item.weigh = lambda found: found[-1]["tokens"]
    return item

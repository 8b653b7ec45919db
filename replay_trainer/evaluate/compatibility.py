"""Checks that two models' scores are comparable, and fills in a missing tokenizer or template from the other model."""

import os
from pathlib import Path

import torch

from replay_trainer.data.model_kinds import IGNORED, inner_model
from replay_trainer.data.templates import template_time, tokenizer_at, with_template
from replay_trainer.data.tokenizing import Encoder, Processor
from replay_trainer.evaluate.item import Item
from replay_trainer.evaluate.statistics import PER_TOKEN
from replay_trainer.evaluate.suite import Suite
from replay_trainer.files import PathLike
from replay_trainer.inference.requests import Batched, Likelihood
from replay_trainer.inference.server import Server
from replay_trainer.models.lineage import vocab_size_of, vocabulary
from replay_trainer.models.loading import FoundModel, StoredModel
from replay_trainer.models.location import Location

Side = FoundModel | Server


def tokenizers(
    base: Side,
    tuned: Side,
    given: Processor | PathLike | None,
    template: str | None,
    trust_remote_code: bool,
    for_media: bool,
) -> tuple[list[Processor | None], str | None]:
    """Return the base and the tuned model's tokenizers, and a notice if one model had to use the other's.

    Args:
        base, tuned: The two models.
        given: A tokenizer, or its path or Hub id, to use for both. By default each uses its own.
        template: A chat template, or its file, to use for both.
        trust_remote_code: Allow a tokenizer's own code to run.
        for_media: Whether the rows have images or audio, and so need a processor.
    """
    if isinstance(given, str | os.PathLike):
        loaded = Location(os.fspath(given), None, trust_remote_code).tokenizer(for_media)
        if loaded is None:
            raise ValueError(f"There is no tokenizer at {given}.")
        given = loaded
    pair = [own_tokenizer(side, trust_remote_code, for_media) if given is None else given for side in (base, tuned)]
    if pair[0] is None and pair[1] is None:
        return pair, None
    if template is not None:
        if os.path.isfile(template):
            template = Path(template).read_text(encoding="utf-8-sig")
        if "{" not in template:
            raise ValueError(f"chat_template must be a Jinja template or a file that holds one, not {template!r}.")
        pair = [None if tokenizer is None else with_template(tokenizer, template) for tokenizer in pair]

    for_base, for_tuned = pair
    base_has_template = bool(getattr(for_base, "chat_template", None))
    tuned_has_template = bool(getattr(for_tuned, "chat_template", None))
    notice = None
    if for_base is None:
        for_base = for_tuned
        notice = _missing_tokenizer_notice("base", base)
    elif for_tuned is None:
        for_tuned = for_base
        notice = _missing_tokenizer_notice("tuned", tuned)
    elif base_has_template and not tuned_has_template:
        where = tuned.location.name if isinstance(tuned, StoredModel) else "The tuned model"
        raise ValueError(
            f"{where} has no chat template, although the base model has one, so it cannot chat as it is saved. Copy "
            "the template there, or give the one that you serve it with as chat_template (--chat-template)."
        )
    elif tuned_has_template and not base_has_template and vocabulary(for_base).items() <= vocabulary(for_tuned).items():
        for_base = for_tuned
        notice = "The base model has no chat template, so it was scored with the tuned model's."

    # A template that prints the date must print the same one for both models.
    time = template_time(for_base) or template_time(for_tuned)
    dated_base = tokenizer_at(for_base, time)
    if given is not None or for_tuned is for_base:
        return [dated_base, dated_base], notice
    return [dated_base, tokenizer_at(for_tuned, time)], notice


def _missing_tokenizer_notice(name: str, side: Side) -> str | None:
    if isinstance(side, Server):
        return None
    return f"No tokenizer was found with the {name} model, so it was scored with the other's."


def own_tokenizer(side: Side, trust_remote_code: bool, for_media: bool = False) -> Processor | None:
    """Return the tokenizer that is saved with a model, or None if there is none or the model is served."""
    if isinstance(side, Server):
        return None
    if isinstance(side, StoredModel):
        return side.tokenizer(for_media)
    return Location(getattr(inner_model(side), "name_or_path", ""), None, trust_remote_code).tokenizer(for_media)


def check_same_tokens(base: Suite, tuned: Suite) -> None:
    """Raise if the two models would be scored on different tokens.

    Added tokens are fine, as long as the items' labelled tokens keep their ids.
    """
    if base is tuned or base.encoder.processing_class is None:
        return
    if base.is_beside_server:  # A server's prompts are never truncated.
        _check_no_truncated_prompts(base)
        _check_no_truncated_prompts(tuned)
    base_vocabulary = vocabulary(base.encoder.tokenizer)
    tuned_vocabulary = vocabulary(tuned.encoder.tokenizer)
    renumbered = any(tuned_vocabulary.get(token, token_id) != token_id for token, token_id in base_vocabulary.items())
    for name, encoded in base.slices.items():
        if encoded.unit in PER_TOKEN and (renumbered or _labelled_ids(base, name) != _labelled_ids(tuned, name)):
            raise ValueError(
                f"The two tokenizers or chat templates give the slice {name!r} different token ids, so its losses "
                "cannot be compared. Give both models one tokenizer, chat template and max_length."
            )


def _labelled_ids(suite: Suite, name: str) -> list[list[int]]:
    """Return the token ids that count in the loss, for each request of the named slice."""
    requests = [request for item in suite.slices[name].items for request in item.requests]
    rows = [request.labels for request in requests if isinstance(request, Likelihood)]
    batched = (request.inputs.get("labels") for request in requests if isinstance(request, Batched))
    rows += [labels.flatten().tolist() for labels in batched if isinstance(labels, torch.Tensor)]
    return [[label for label in row if label != IGNORED] for row in rows]


def _check_no_truncated_prompts(suite: Suite) -> None:
    truncated = [name for name, encoded in suite.slices.items() if any(map(_has_truncated_prompt, encoded.items))]
    if truncated:
        raise ValueError(
            f"Prompts of the slices {truncated} are over {suite.encoder.max_length} tokens, and only the server would "
            "get them whole. Shorten them, or raise max_length."
        )


def _has_truncated_prompt(item: Item) -> bool:
    return item.truncated and not isinstance(item.requests[0], Likelihood)


def check_same_task(base: Encoder, tuned: Encoder) -> None:
    """Raise if the models are of different kinds, or are classifiers that number their labels differently."""
    if base.kind != tuned.kind:
        raise ValueError(
            f"The base model is of the kind {base.kind!r} and the tuned one {tuned.kind!r}; they must agree."
        )
    if moved := [name for name, index in base.label_ids.items() if tuned.label_ids.get(name, index) != index]:
        raise ValueError(f"The two classifiers number the labels {moved} differently, so they cannot share rows.")


def exceeds_vocabulary(model: torch.nn.Module, suite: Suite) -> bool:
    """Return whether the items use a token id beyond the model's vocabulary."""
    size = vocab_size_of(model) if suite.encoder.kind != "other" else None
    return size is not None and _highest_token_id(suite) >= size


def _highest_token_id(suite: Suite) -> int:
    return max((max(getattr(request, "input_ids", None) or [0]) for request in suite.requests), default=0)


def check_vocabulary(side: str, model: torch.nn.Module, suite: Suite) -> None:
    """Raise if the items use a token that the model lacks. `side` is "base" or "tuned", for the message."""
    if exceeds_vocabulary(model, suite):
        raise ValueError(
            f"The {side} model has {vocab_size_of(model):,} tokens, but the items use token "
            f"{_highest_token_id(suite):,}. Check the tokenizer."
        )

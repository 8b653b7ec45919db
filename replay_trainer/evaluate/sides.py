"""What two models must share for their scores to be compared, and what each may borrow from the other."""

import copy
import os
from pathlib import Path
from typing import cast

import torch
from transformers import PreTrainedTokenizerBase

from replay_trainer.data.formats import Encoder, Processor
from replay_trainer.data.model_kinds import IGNORED, inner_model
from replay_trainer.data.templates import template_time, tokenizer_at, with_template
from replay_trainer.evaluate.judging import Item
from replay_trainer.evaluate.models import FoundModel, Location, StoredModel
from replay_trainer.evaluate.statistics import PER_TOKEN
from replay_trainer.evaluate.suite import Suite
from replay_trainer.files import PathLike
from replay_trainer.scoring.generation import end_tokens
from replay_trainer.scoring.requests import Batched, Likelihood
from replay_trainer.scoring.server import Server

Side = FoundModel | Server


def tokenizers(
    base: Side,
    tuned: Side,
    given: Processor | PathLike | None,
    template: str | None,
    trust_remote_code: bool,
    for_media: bool,
) -> tuple[list[Processor | None], str | None]:
    """One for each side, and a notice if either had to borrow from the other."""
    if isinstance(given, str | os.PathLike):
        if (found := Location(os.fspath(given), None, trust_remote_code).tokenizer(for_media)) is None:
            raise ValueError(f"There is no tokenizer at {given}.")
        given = found
    own = [
        given if given is not None
        else None if isinstance(side, Server)
        else side.tokenizer(for_media) if isinstance(side, StoredModel)
        else Location(getattr(inner_model(side), "name_or_path", ""), None, trust_remote_code).tokenizer(for_media)
        for side in (base, tuned)
    ]  # fmt: skip
    if own[0] is None and own[1] is None:
        return own, None
    if template is not None:
        template = Path(template).read_text(encoding="utf-8-sig") if os.path.isfile(template) else template
        if "{" not in template:
            raise ValueError(f"chat_template must be a Jinja template or a file that holds one, not {template!r}.")
        own = [found if found is None else with_template(found, template) for found in own]
    notice = None
    for side, name in enumerate(("base", "tuned")):
        mine, other = (cast(PreTrainedTokenizerBase | None, own[index]) for index in (side, 1 - side))
        if mine is None:
            own[side] = other
            if not isinstance((base, tuned)[side], Server):
                notice = f"No tokenizer was found with the {name} model, so it was scored with the other's."
        elif (
            isinstance(mine, PreTrainedTokenizerBase)
            and isinstance(other, PreTrainedTokenizerBase)
            and other.chat_template
            and not mine.chat_template
            and mine.get_vocab() == other.get_vocab()
        ):
            own[side] = mine = copy.deepcopy(mine)
            mine.chat_template, mine.eos_token = other.chat_template, other.eos_token
            notice = f"The {name} model has no chat template, so it was scored with the other's."
    time = template_time(own[0]) or template_time(own[1])
    first = tokenizer_at(own[0], time)
    return [first, first if given is not None or own[1] is own[0] else tokenizer_at(own[1], time)], notice


def check_same_tokens(base: Suite, tuned: Suite) -> None:
    """Added tokens are fine, as long as the items' labelled tokens keep their ids."""

    def labelled(suite: Suite, name: str) -> list[list[int]]:
        requests = [request for item in suite.slices[name].items for request in item.requests]
        labels = [one.labels for one in requests if isinstance(one, Likelihood)]
        made = (one.inputs.get("labels") for one in requests if isinstance(one, Batched))
        labels += [found.flatten().tolist() for found in made if isinstance(found, torch.Tensor)]
        return [[label for label in own if label != IGNORED] for own in labels]

    if base.slices.keys() != tuned.slices.keys():
        raise ValueError("Only one of the models has a chat template. Give both one, or use Slice(..., chat=False).")
    if base is tuned or base.encoder.processing_class is None:
        return
    for local in () if base.gives_openings else (base, tuned):
        if cut := [name for name, own in local.slices.items() if any(map(_is_cut_prompt, own.items))]:
            raise ValueError(
                f"Prompts of the slices {cut} are over {local.encoder.max_length} tokens, and only the server would "
                "get them whole. Shorten them, or raise max_length."
            )
    before, after = (getattr(suite.encoder.tokenizer, "get_vocab", dict[str, int])() for suite in (base, tuned))
    renumbered = any(after.get(token, number) != number for token, number in before.items())
    for name, ready in base.slices.items():
        if ready.unit in PER_TOKEN and (renumbered or labelled(base, name) != labelled(tuned, name)):
            raise ValueError(
                f"The two tokenizers or chat templates give the slice {name!r} different token ids, so its losses "
                "cannot be compared. Give both models one tokenizer, chat template and max_length."
            )


def _is_cut_prompt(item: Item) -> bool:
    return item.truncated and not isinstance(item.requests[0], Likelihood)


def check_same_task(base: Encoder, tuned: Encoder) -> None:
    if base.kind != tuned.kind:
        raise ValueError(
            f"The base model is of the kind {base.kind!r} and the tuned one {tuned.kind!r}; they must agree."
        )
    if moved := [name for name, index in base.label_ids.items() if tuned.label_ids.get(name, index) != index]:
        raise ValueError(f"The two classifiers number the labels {moved} differently, so they cannot share rows.")


def check_vocabulary(side: str, model: torch.nn.Module, suite: Suite) -> None:
    if suite.encoder.kind != "other":
        known = getattr(inner_model(model).config.get_text_config(), "vocab_size", None)
        highest = max(max(getattr(request, "input_ids", None) or [0]) for request in suite.requests)
        if known and highest >= known:
            raise ValueError(
                f"The {side} model has {known:,} tokens, but the items use token {highest:,}. Check the tokenizer."
            )


def stop_settings(model: torch.nn.Module, encoder: Encoder) -> set[str]:
    """Which of the model's settings stop generation at the end of a turn."""
    if (end := encoder.end_of_turn) is None:
        return set()
    settings = {
        "generation_config.eos_token_id": end_tokens(model, None),
        "end tokens": end_tokens(model, encoder.tokenizer),
    }
    return {name for name, tokens in settings.items() if end in tokens}

"""What two models must share for their scores to be compared, and what each may borrow from the other."""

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
from replay_trainer.models.lineage import vocabulary, vocabulary_of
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
    """One for each side, and a notice if either had to borrow from the other."""
    if isinstance(given, str | os.PathLike):
        if (found := Location(os.fspath(given), None, trust_remote_code).tokenizer(for_media)) is None:
            raise ValueError(f"There is no tokenizer at {given}.")
        given = found
    own = [own_tokenizer(side, trust_remote_code, for_media) if given is None else given for side in (base, tuned)]
    if own[0] is None and own[1] is None:
        return own, None
    if template is not None:
        template = Path(template).read_text(encoding="utf-8-sig") if os.path.isfile(template) else template
        if "{" not in template:
            raise ValueError(f"chat_template must be a Jinja template or a file that holds one, not {template!r}.")
        own = [found if found is None else with_template(found, template) for found in own]
    notice = None
    has_template = [bool(getattr(found, "chat_template", None)) for found in own]
    if own[0] is None or own[1] is None:
        side = int(own[1] is None)
        own[side] = own[1 - side]
        if not isinstance((base, tuned)[side], Server):
            notice = (
                f"No tokenizer was found with the {('base', 'tuned')[side]} model, so it was scored with the other's."
            )
    elif has_template == [True, False]:
        where = tuned.location.name if isinstance(tuned, StoredModel) else "The tuned model"
        raise ValueError(
            f"{where} has no chat template, although the base model has one, so it cannot chat as it is saved. Copy "
            "the template there, or give the one that you serve it with as chat_template (--chat-template)."
        )
    elif has_template == [False, True] and vocabulary(own[0]).items() <= vocabulary(own[1]).items():
        own[0] = own[1]
        notice = "The base model has no chat template, so it was scored with the tuned model's."
    time = template_time(own[0]) or template_time(own[1])
    first = tokenizer_at(own[0], time)
    return [first, first if given is not None or own[1] is own[0] else tokenizer_at(own[1], time)], notice


def own_tokenizer(side: Side, trust_remote_code: bool, for_media: bool = False) -> Processor | None:
    if isinstance(side, Server):
        return None
    if isinstance(side, StoredModel):
        return side.tokenizer(for_media)
    return Location(getattr(inner_model(side), "name_or_path", ""), None, trust_remote_code).tokenizer(for_media)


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
    before, after = vocabulary(base.encoder.tokenizer), vocabulary(tuned.encoder.tokenizer)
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


def lacks_tokens(model: torch.nn.Module, suite: Suite) -> bool:
    """Whether the items use a token that is beyond the model's vocabulary."""
    known = vocabulary_of(model) if suite.encoder.kind != "other" else None
    return known is not None and any(max(getattr(one, "input_ids", None) or [0]) >= known for one in suite.requests)


def check_vocabulary(side: str, model: torch.nn.Module, suite: Suite) -> None:
    if lacks_tokens(model, suite):
        highest = max(max(getattr(request, "input_ids", None) or [0]) for request in suite.requests)
        raise ValueError(
            f"The {side} model has {vocabulary_of(model):,} tokens, but the items use token {highest:,}. Check the "
            "tokenizer."
        )

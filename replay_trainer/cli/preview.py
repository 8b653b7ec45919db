"""Rows as a model will see them, to read before a run. It needs the model's config and tokenizer, not its weights."""

import warnings
from collections.abc import Iterator
from itertools import groupby, islice

import torch

from replay_trainer.config import DEFAULT_MAX_NEW_TOKENS
from replay_trainer.data.columns import Row
from replay_trainer.data.layouts import CHECK_COLUMNS, is_undesirable
from replay_trainer.data.loading import load_parts
from replay_trainer.data.media import described, has_media
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.rows import Part, each_row, is_stream, naming, size_of
from replay_trainer.data.standardizing import training_layout, used_columns
from replay_trainer.data.tokenizing import Encoder, is_raw
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import Slice, load_slices
from replay_trainer.inference.features import AsStored
from replay_trainer.inference.requests import Batched, Decoding, Draft, Forward, Generation
from replay_trainer.models.loading import StoredModel

OPEN, CLOSE = "«", "»"


def preview(data: str, stored: StoredModel, rows: int, max_length: int | None, as_retention: bool) -> Iterator[str]:
    """The lines to print."""
    cls, _ = stored.model_class({})
    with torch.device("meta"):
        model = getattr(cls, "from_config", cls)(stored.config)
    with warnings.catch_warnings(record=True, action="always") as caught:
        if as_retention:
            parts = [found.data for found in load_slices([Slice(data, limit=rows)], "DATA")]
        else:
            parts = load_parts([data], "DATA", "source", "rows")
        for_media = any(has_media(row) for part in parts for row in islice(each_row(part.rows), rows))
        encoder = Encoder.for_model(model, stored.tokenizer(for_media), max_length)
        maker = ItemMaker(encoder, AsStored(model), DEFAULT_MAX_NEW_TOKENS)
        yield f"{'Scored' if as_retention else 'Trained'} tokens stand between {OPEN} and {CLOSE}."
        for part in (part for part in parts if not as_retention or maker.can_ask(Slice(part))):
            yield from _part(part, maker, rows, as_retention)
    yield from (f"\nWarning: {message}" for message in dict.fromkeys(str(found.message) for found in caught))


def _part(part: Part, maker: ItemMaker, count: int, as_retention: bool) -> Iterator[str]:
    size = "" if is_stream(part.rows) or as_retention else f", {size_of(part.rows):,} rows"
    yield f"\n=== {part.name}{size}"
    lay_out, has_messages = training_layout(maker.encoder), False
    columns: dict[str, bool] = {}
    for index, given in enumerate(islice(each_row(part.rows), count)):
        if maker.processing.claims(given):
            with naming(part.where(index)):
                title, texts = _item(given, maker) if as_retention else _processed(given, maker)
            yield from (f"\n--- {part.where(index)}: {title} {described(given)}".rstrip(), *texts)
            continue
        with naming(part.where(index)):
            row = lay_out(given)
            title, texts = _item(given, maker) if as_retention else _trained(row, maker)
        yield from (f"\n--- {part.where(index)}: {title}", *texts)
        used = used_columns(row) if is_raw(row) else maker.features.wanted | {"label"}  # type: ignore[attr-defined]
        used |= {"label"} if is_undesirable(row) else set()
        used |= {*CHECK_COLUMNS, "task_item"} if as_retention else set()
        # A layout takes the columns that it uses out of the row.
        for column in (column for column, value in given.items() if value is not None):
            columns[column] = columns.get(column, False) or column in used or column not in row
        has_messages |= row.get("messages") is not None and not as_retention
    for title, is_used in {"\nColumns used": True, "Columns ignored": False}.items() if columns else ():
        yield f"{title}: {', '.join(column for column in columns if columns[column] is is_used) or 'none'}."
    if has_messages:
        yield "Under TRL's trainers the other turns of `messages` are trained too, unless assistant_only_loss is set."


def _trained(row: Row, maker: ItemMaker) -> tuple[str, list[str]]:
    encoder = maker.encoder
    if is_undesirable(row):
        return "left out, since its label marks a bad answer", []
    whole = (
        encoder.encode(row, add_eos=True) if is_raw(row) else {k: v.tolist() for k, v in maker.features(row).items()}
    )
    encoded, is_cut = encoder.truncate(whole)
    trained = encoder.labelled_tokens(encoded)
    title = f"{len(encoded.get('input_ids', ())):,} tokens, {trained:,} trained"
    return title + ", cut at the limit" * is_cut + ", so it is left out" * (not trained), [_marked(encoded, encoder)]


def _processed(row: Row, maker: ItemMaker) -> tuple[str, list[str]]:
    return "through the processor", [_marked(_first_of(maker.processing([row])), maker.encoder)]


def _first_of(inputs: Row) -> Row:
    return {name: value[0].tolist() if name in ("input_ids", "labels") else None for name, value in inputs.items()}


def _item(row: Row, maker: ItemMaker) -> tuple[str, list[str]]:
    if is_undesirable(row):
        return "left out, since its label marks a bad answer", []
    item, texts = maker.make(row, Slice(None)), []
    for request in item.requests:
        features: Row = _first_of(request.inputs) if isinstance(request, Batched | Decoding) else vars(request)
        if isinstance(request, Forward):
            features = {name: value.tolist() for name, value in request.features.items()}
        if isinstance(request, Draft):
            features = {**features, "labels": [IGNORED] * request.start + request.input_ids[request.start :]}
        limit = request.max_new_tokens if isinstance(request, Generation | Decoding) else 0
        more = f"{OPEN}up to {limit} new tokens{CLOSE}" if limit else ""
        texts.append(_marked(features, maker.encoder) + more)
    expected = f", expecting {item.expected!r}" if item.expected else ""
    return item.metric + expected + ", cut at the limit" * item.truncated, texts


def _marked(encoded: Row, encoder: Encoder) -> str:
    ids, labels = encoded.get("input_ids"), encoded.get("labels")
    decode = getattr(encoder.tokenizer, "decode", str)
    given = f"(numbers: {', '.join(name for name in encoded if name != 'labels')})" if ids is None else str(decode(ids))
    if labels is None:
        return given
    if encoder.kind != "causal" or ids is None:
        names = {index: name for name, index in encoder.label_ids.items()}
        is_text = encoder.kind == "seq2seq"
        answer = decode([label for label in labels if label != IGNORED]) if is_text else labels
        return f"{given}\n{OPEN}{names.get(answer, answer) if isinstance(answer, int) else answer}{CLOSE}"
    text, shown, end = "", "", 0
    # Nothing predicts the first token. A token alone may decode without its leading space.
    for is_trained, run in groupby(index > 0 and label != IGNORED for index, label in enumerate(labels)):
        through = str(decode(ids[: (end := end + len(list(run)))])).rstrip("\ufffd")
        text += f"{OPEN}{through[len(shown) :]}{CLOSE}" if is_trained else through[len(shown) :]
        shown = through
    return text

"""`replay-trainer preview`: shows rows as a model will see them. It loads the config and tokenizer, but no weights."""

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
from replay_trainer.data.rows import Part, each_row, is_stream, locate_errors, size_of
from replay_trainer.data.standardizing import training_layout, used_columns
from replay_trainer.data.tokenizing import Encoder, is_raw
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import Slice, load_slices
from replay_trainer.inference.features import ColumnFeatures
from replay_trainer.inference.requests import Batched, Decoding, Forward, Generation
from replay_trainer.models.loading import StoredModel

OPEN, CLOSE = "«", "»"
_UNDESIRABLE_TITLE = "left out, since its label marks a bad answer"


def preview(data: str, stored: StoredModel, rows: int, max_length: int | None, as_retention: bool) -> Iterator[str]:
    """Yield the lines to print for the first `rows` rows of each part of `data`.

    Rows are shown as they are trained on or, with `as_retention`, as they are scored.
    """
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
        maker = ItemMaker(encoder, ColumnFeatures(model), DEFAULT_MAX_NEW_TOKENS)
        yield f"{'Scored' if as_retention else 'Trained'} tokens are shown between {OPEN} and {CLOSE}."
        for part in parts:
            if not as_retention or not maker.why_left_out(Slice(part)):
                yield from _preview_part(part, maker, rows, as_retention)
    yield from (f"\nWarning: {message}" for message in dict.fromkeys(str(found.message) for found in caught))


def _preview_part(part: Part, maker: ItemMaker, count: int, as_retention: bool) -> Iterator[str]:
    """Yield the lines for the first `count` rows of one source or slice, and then which columns were used."""
    size = "" if is_stream(part.rows) or as_retention else f", {size_of(part.rows):,} rows"
    yield f"\n=== {part.name}{size}"
    lay_out = training_layout(maker.encoder)
    has_messages = False
    is_used: dict[str, bool] = {}
    for index, raw_row in enumerate(islice(each_row(part.rows), count)):
        if maker.processing.claims(raw_row):
            with locate_errors(part.where(index)):
                title, texts = _format_item(raw_row, maker) if as_retention else _format_media_row(raw_row, maker)
            yield from (f"\n--- {part.where(index)}: {title} {described(raw_row)}".rstrip(), *texts)
            continue
        with locate_errors(part.where(index)):
            row = lay_out(raw_row)
            title, texts = _format_item(raw_row, maker) if as_retention else _format_training_row(row, maker)
        yield from (f"\n--- {part.where(index)}: {title}", *texts)
        used = used_columns(row) if is_raw(row) else maker.features.wanted | {"label"}  # type: ignore[attr-defined]
        if is_undesirable(row):
            used = used | {"label"}
        if as_retention:
            used = used | {*CHECK_COLUMNS, "task_item", "ground_truth"}
        for column, value in raw_row.items():
            if value is not None:
                # A layout removes the columns that it consumes from the row.
                is_used[column] = is_used.get(column, False) or column in used or column not in row
        has_messages |= row.get("messages") is not None and not as_retention
    if is_used:
        used_names = ", ".join(column for column in is_used if is_used[column])
        ignored_names = ", ".join(column for column in is_used if not is_used[column])
        yield f"\nColumns used: {used_names or 'none'}."
        yield f"Columns ignored: {ignored_names or 'none'}."
    if has_messages:
        yield "Under TRL's trainers the other turns of `messages` are trained too, unless assistant_only_loss is set."


def _format_training_row(row: Row, maker: ItemMaker) -> tuple[str, list[str]]:
    """Return the title and the marked text of a training row."""
    encoder = maker.encoder
    if is_undesirable(row):
        return _UNDESIRABLE_TITLE, []
    if is_raw(row):
        untruncated = encoder.encode(row, add_eos=True)
    else:
        untruncated = {name: value.tolist() for name, value in maker.features(row).items()}
    encoded, is_cut = encoder.truncate(untruncated)
    trained = encoder.labelled_tokens(encoded)
    title = f"{len(encoded.get('input_ids', ())):,} tokens, {trained:,} trained"
    if is_cut:
        title += ", cut at the limit"
    if not trained:
        title += ", so it is left out"
    return title, [_mark_labels(encoded, encoder)]


def _format_media_row(row: Row, maker: ItemMaker) -> tuple[str, list[str]]:
    """Return the title and the marked text of a training row with images or audio."""
    return "through the processor", [_mark_labels(_first_row(maker.processing([row])), maker.encoder)]


def _first_row(inputs: Row) -> Row:
    """Return the token ids and labels of a batch's first row. Other inputs keep only their names."""
    return {name: value[0].tolist() if name in ("input_ids", "labels") else None for name, value in inputs.items()}


def _format_item(row: Row, maker: ItemMaker) -> tuple[str, list[str]]:
    """Return the title of a retention item, and the marked text of each of its requests."""
    if is_undesirable(row):
        return _UNDESIRABLE_TITLE, []
    item = maker.make(row, Slice(None))
    texts = []
    for request in item.requests:
        features: Row
        if isinstance(request, Batched | Decoding):
            features = _first_row(request.inputs)
        elif isinstance(request, Forward):
            features = {name: value.tolist() for name, value in request.features.items()}
        else:
            features = vars(request)
        text = _mark_labels(features, maker.encoder)
        if isinstance(request, Generation | Decoding) and request.max_new_tokens:
            text += f"{OPEN}up to {request.max_new_tokens} new tokens{CLOSE}"
        texts.append(text)
    title = item.metric
    if item.expected:
        title += f", expecting {item.expected!r}"
    if item.truncated:
        title += ", cut at the limit"
    return title, texts


def _mark_labels(encoded: Row, encoder: Encoder) -> str:
    """Decode a row, with its labelled tokens or its label between `OPEN` and `CLOSE`."""
    ids = encoded.get("input_ids")
    labels = encoded.get("labels")
    decode = getattr(encoder.tokenizer, "decode", str)
    if ids is None:
        inputs = f"(numbers: {', '.join(name for name in encoded if name != 'labels')})"
    else:
        inputs = str(decode(ids))
    if labels is None:
        return inputs

    if encoder.kind != "causal" or ids is None:
        answer = decode([label for label in labels if label != IGNORED]) if encoder.kind == "seq2seq" else labels
        if isinstance(answer, int):
            class_names = {index: name for name, index in encoder.label_ids.items()}
            answer = class_names.get(answer, answer)
        return f"{inputs}\n{OPEN}{answer}{CLOSE}"

    # The first token is never predicted, so it is never trained.
    are_trained = (index > 0 and label != IGNORED for index, label in enumerate(labels))
    text = ""
    end = 0
    previous_length = 0
    for is_trained, run in groupby(are_trained):
        end += len(list(run))
        # Decode from the start, since a token decoded alone may lose its leading space.
        prefix = str(decode(ids[:end])).rstrip("\ufffd")
        added = prefix[previous_length:]
        text += f"{OPEN}{added}{CLOSE}" if is_trained else added
        previous_length = len(prefix)
    return text

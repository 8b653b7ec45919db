"""A row's images and sounds: finding them, marking their places in its text, and decoding them."""

import io
import math
import os
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from replay_trainer.data.columns import Fields, Row, column_name, is_blank

# Within a turn's text, one of these characters stands where a part of that kind does.
MARKS = {"image": "\ue001", "audio": "\ue002"}
# What a processor makes of them.
MEDIA_INPUTS = ("pixel_values", "pixel_values_videos", "input_features", "input_values")
_KINDS = {name: kind for kind in ("image", "audio", "video") for name in (kind, f"{kind}s")}
_PART_KINDS = {name: kind for kind in ("image", "audio", "video") for name in (kind, f"{kind}_url", f"input_{kind}")}
_TURN_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
MEDIA_COLUMNS = tuple(_KINDS)


def _listed(value: object) -> list[object]:
    """A list of numbers is one sound or image."""
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], int | float | list)):
        return [entry for entry in value if not is_blank(entry)]
    return [] if is_blank(value) or isinstance(value, int | float) else [value]


def media_columns(row: Row) -> dict[str, str]:
    """Each that holds something, and its kind."""
    named = ((column, _KINDS.get(column_name(column))) for column in row if isinstance(column, str))
    return {column: kind for column, kind in named if kind and _listed(row[column])}


def media_parts(row: Row) -> Iterator[Row]:
    for turns in (found for column in _TURN_COLUMNS if isinstance(found := row.get(column), list)):
        for content in (turn.get("content") for turn in turns if isinstance(turn, Mapping)):
            yield from filter(_kind_of, content if isinstance(content, list) else ())


def _kind_of(part: object) -> str | None:
    return _PART_KINDS.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def has_media(row: object) -> bool:
    """Whether it has some that no processor has seen yet."""
    if not isinstance(row, Mapping) or any(row.get(name) is not None for name in MEDIA_INPUTS):
        return False
    return bool(media_columns(row)) or any(True for _ in media_parts(row))


def check_reached(row: object, inputs: Container[str], whose: str) -> None:
    """What a processor has made of a row's media must be among the model's `inputs`."""
    if isinstance(row, Mapping) and (lost := [n for n in MEDIA_INPUTS if row.get(n) is not None and n not in inputs]):
        raise ValueError(f"{whose} have {lost}, which the model would never receive. Check the collator, or drop them.")


def check_processed(row: object, batch: Container[str], declared: Container[str]) -> None:
    """A user's collator may know only the text of a row. `declared` are the model's inputs."""
    wanted = [name for name in MEDIA_INPUTS if name in declared]
    if wanted and has_media(row) and not any(name in batch for name in wanted):
        raise ValueError(f"the data collator made no {wanted[0]!r} of a row's image or sound. Have it do so.")


def _within(part: Row) -> object:
    """What a part holds itself, if it is not just a place for one from the row's column."""
    own = (part.get(key) for key in (*_PART_KINDS, "url", "path"))
    found = next((value for value in own if not is_blank(value)), None)
    return found["url"] if isinstance(found, Mapping) and "url" in found else found


def with_marks(row: Row) -> Fields:
    """With `images` and `audios` in the order of their marks. Marks that the turns lack are left to `placed`."""
    columns, found = media_columns(row), {name: value for name, value in row.items() if column_name(name) not in _KINDS}
    if "video" in {*columns.values(), *map(_kind_of, media_parts(row))}:
        raise ValueError("the row has a video, which is not supported. Give its frames as 'images'.")
    waiting = {kind: [one for name in columns if columns[name] == kind for one in _listed(row[name])] for kind in MARKS}
    placed: dict[str, list[object]] = {kind: [] for kind in MARKS}

    def marked(part: Any) -> object:
        if (kind := _kind_of(part)) is None:
            return part
        if (own := _within(part)) is None and not waiting[kind]:
            raise ValueError(f"the turns have more {kind} parts than the row has {kind}s. Add them, or drop the parts.")
        placed[kind].append(waiting[kind].pop(0) if own is None else own)
        return {"type": "text", "text": MARKS[kind]}

    for column in (column for column in _TURN_COLUMNS if isinstance(row.get(column), list)):
        found[column] = [
            {**turn, "content": list(map(marked, turn["content"]))} if isinstance(turn.get("content"), list) else turn
            for turn in row[column]
        ]
    for kind in (kind for kind in MARKS if placed[kind] and waiting[kind]):
        raise ValueError(f"the row has more {kind}s than its turns have parts for. Give each a part, or none of them.")
    return found | {f"{kind}s": own for kind in MARKS if (own := placed[kind] + waiting[kind])}


def placed(row: Fields, tokens: Mapping[str, str | None]) -> Fields:
    """A laid-out row with a mark for each. Unplaced ones open the first question, as in TRL.

    A processor's own `tokens` in the text count as marks, and so do LLaMA-Factory's `<image>` and `<audio>`.
    """
    column = next(name for name in ("messages", "prompt", "text") if row.get(name) is not None)
    turns = [{"role": "user", "content": row[column]}] if isinstance(row[column], str) else list(map(dict, row[column]))
    for kind, mark in MARKS.items():
        count = len(row.get(f"{kind}s", ()))
        for turn in (turn for turn in turns if count and turn.get("content") and turn["role"] != "assistant"):
            turn["content"] = turn["content"].replace(tokens.get(kind) or mark, mark).replace(f"<{kind}>", mark)
        marks = sum((turn.get("content") or "").count(mark) for turn in turns)
        if count and not marks and (first := next((turn for turn in turns if turn["role"] == "user"), None)):
            first["content"], marks = mark * count + (first["content"] or ""), count
        if marks != count:
            raise ValueError(
                f"the row has {count} {kind}s, but its prompt has places for {marks}. Give each one place."
            )
    return {**row, column: turns[0]["content"] if isinstance(row[column], str) else turns}


def as_parts(content: str) -> list[Fields]:
    """As a processor's chat template takes a turn."""
    for mark in MARKS.values():
        content = content.replace(mark, f"\0{mark}\0")
    kinds = {mark: kind for kind, mark in MARKS.items()}
    pieces = [piece for piece in content.split("\0") if piece] or [""]
    return [{"type": kinds[piece]} if piece in kinds else {"type": "text", "text": piece} for piece in pieces]


def in_words(text: str) -> str:
    return text.translate({ord(mark): f"[{kind}] " for kind, mark in MARKS.items()})


def described(row: Row) -> str:
    """A row's media for a reader: each one's file name, or else its kind."""
    found = ((kind, _file_of(one)) for column, kind in media_columns(row).items() for one in _listed(row[column]))
    return " ".join(f"[{os.path.basename(one)[:80] if isinstance(one, str) else kind}]" for kind, one in found)


def _file_of(value: object) -> object:
    """`datasets` gives one that it has not decoded as its bytes and path."""
    if isinstance(value, Mapping) and "array" not in value:
        value = value.get("bytes") or value.get("path")
    return io.BytesIO(value) if isinstance(value, bytes) else value


def check_exists(value: object) -> None:
    path = _file_of(value)
    if isinstance(path, str | os.PathLike) and not (str(path).startswith("data:image/") or os.path.isfile(path)):
        raise ValueError(f"there is no file {str(path)!r:.120}. Give a path from the working folder, not a URL.")


def load_image(value: object) -> object:
    from PIL import Image
    from transformers import image_utils

    check_exists(value)
    file: Any = _file_of(value)
    if not isinstance(file, str | os.PathLike | io.BytesIO | Image.Image):
        return file if hasattr(file, "shape") else np.asarray(file)
    try:
        return image_utils.load_image(Image.open(file) if isinstance(file, os.PathLike | io.BytesIO) else file)
    except OSError as error:
        raise ValueError(f"the image cannot be read: {error}") from None


def load_audio(value: Any, rate: int) -> np.ndarray:
    """One channel, at that rate."""
    from scipy.signal import resample_poly

    check_exists(value)
    if isinstance(file := _file_of(value), str | os.PathLike | io.BytesIO):
        samples, own_rate = _read_sound(file)
    elif hasattr(value, "get_all_samples") or (isinstance(value, Mapping) and value.get("sampling_rate")):
        samples, own_rate = np.asarray(value["array"], np.float32), int(value["sampling_rate"])
    else:
        raise ValueError("a sound must be a file, or {'array': ..., 'sampling_rate': ...}, so that its rate is known.")
    samples = samples.mean(int(np.argmin(samples.shape))) if samples.ndim > 1 else samples
    shared = math.gcd(rate, own_rate)
    return resample_poly(samples, rate // shared, own_rate // shared).astype(np.float32)


def _read_sound(file: object) -> tuple[np.ndarray, int]:
    try:
        import soundfile
    except ImportError:
        raise ValueError("reading a sound needs soundfile. Install replay_trainer with its `speech` extra.") from None
    try:
        return soundfile.read(file, dtype="float32")
    except soundfile.SoundFileError as error:
        raise ValueError(f"the sound cannot be read: {error}") from None

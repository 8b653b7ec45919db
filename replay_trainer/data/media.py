"""Finds a row's images and audio, marks their positions in its text, and decodes them."""

import io
import math
import os
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from replay_trainer.data.columns import Fields, Row, column_name, is_blank

# Private-use characters that stand for an image or an audio clip in the text of a turn.
PLACEHOLDERS = {"image": "\ue001", "audio": "\ue002"}
# The model inputs that a processor makes from media.
MEDIA_INPUTS = ("pixel_values", "pixel_values_videos", "input_features", "input_values")
_COLUMN_KINDS = {name: kind for kind in ("image", "audio", "video") for name in (kind, f"{kind}s")}
_PART_KINDS = {name: kind for kind in ("image", "audio", "video") for name in (kind, f"{kind}_url", f"input_{kind}")}
_TURN_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
MEDIA_COLUMNS = tuple(_COLUMN_KINDS)


def _media_list(value: object) -> list[object]:
    """Return the media in a column's value as a list. A list of numbers is a single audio clip or image."""
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], int | float | list)):
        return [entry for entry in value if not is_blank(entry)]
    return [] if is_blank(value) or isinstance(value, int | float) else [value]


def media_columns(row: Row) -> dict[str, str]:
    """Return the kind ("image", "audio" or "video") of each media column that is not empty."""
    named = ((column, _COLUMN_KINDS.get(column_name(column))) for column in row if isinstance(column, str))
    return {column: kind for column, kind in named if kind and _media_list(row[column])}


def media_parts(row: Row) -> Iterator[Row]:
    """Yield the image, audio and video parts in the content of the row's turns."""
    for column in _TURN_COLUMNS:
        turns = row.get(column)
        if not isinstance(turns, list):
            continue
        for turn in turns:
            if isinstance(turn, Mapping) and isinstance(turn.get("content"), list):
                yield from filter(_kind_of, turn["content"])


def _kind_of(part: object) -> str | None:
    return _PART_KINDS.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def has_media(row: object) -> bool:
    """Return whether the row has media that has not been through a processor yet."""
    if not isinstance(row, Mapping) or any(row.get(name) is not None for name in MEDIA_INPUTS):
        return False
    return bool(media_columns(row)) or any(True for _ in media_parts(row))


def check_media_reaches_model(row: object, inputs: Container[str], whose: str) -> None:
    """Raise if the row has processed media that is not among `inputs`. `whose` names the rows in the error."""
    if not isinstance(row, Mapping):
        return
    lost = [name for name in MEDIA_INPUTS if row.get(name) is not None and name not in inputs]
    if lost:
        raise ValueError(f"{whose} have {lost}, which the model would never receive. Check the collator, or drop them.")


def check_collator_handles_media(row: object, batch: Container[str], declared: Container[str]) -> None:
    """Raise if the user's collator ignored the row's media. `declared` are the names that the model takes."""
    wanted = [name for name in MEDIA_INPUTS if name in declared]
    if wanted and has_media(row) and not any(name in batch for name in wanted):
        raise ValueError(f"the data collator made no {wanted[0]!r} of a row's image or sound. Use one that does.")


def _inline_media(part: Row) -> object:
    """Return the media that a content part holds, or None if it refers to an entry of the row's media column."""
    for key in (*_PART_KINDS, "url", "path"):
        value = part.get(key)
        if not is_blank(value):
            return value["url"] if isinstance(value, Mapping) and "url" in value else value
    return None


def with_placeholders(row: Row) -> Fields:
    """Return the row with each media part replaced by a placeholder, and the media in `images` and `audios`, in order.

    If the turns have no parts for the row's media, `add_missing_placeholders` places it later.
    """
    columns = media_columns(row)
    fields = {name: value for name, value in row.items() if column_name(name) not in _COLUMN_KINDS}
    if "video" in {*columns.values(), *map(_kind_of, media_parts(row))}:
        raise ValueError("the row has a video, which is not supported. Give its frames as 'images'.")
    unplaced: dict[str, list[object]] = {kind: [] for kind in PLACEHOLDERS}
    placed: dict[str, list[object]] = {kind: [] for kind in PLACEHOLDERS}
    for column, kind in columns.items():
        unplaced[kind] += _media_list(row[column])

    def replace_part(part: Any) -> object:
        kind = _kind_of(part)
        if kind is None:
            return part
        inline = _inline_media(part)
        if inline is None and not unplaced[kind]:
            raise ValueError(f"the turns have more {kind} parts than the row has {kind}s. Add them, or drop the parts.")
        placed[kind].append(unplaced[kind].pop(0) if inline is None else inline)
        return {"type": "text", "text": PLACEHOLDERS[kind]}

    def replace_parts(turn: Row) -> Row:
        if not isinstance(turn.get("content"), list):
            return turn
        return {**turn, "content": [replace_part(part) for part in turn["content"]]}

    for column in _TURN_COLUMNS:
        if isinstance(row.get(column), list):
            fields[column] = [replace_parts(turn) for turn in row[column]]
    for kind in PLACEHOLDERS:
        if placed[kind] and unplaced[kind]:
            raise ValueError(f"the row has more {kind}s than its turns have parts for. Give each a part, or none.")
        if placed[kind] or unplaced[kind]:
            fields[f"{kind}s"] = placed[kind] or unplaced[kind]
    return fields


def add_missing_placeholders(row: Fields, tokens: Mapping[str, str | None]) -> Fields:
    """Return a standard row with one placeholder for each image and audio clip.

    The processor's own `tokens`, and LLaMA-Factory's `<image>` and `<audio>`, become placeholders. If the text has
    none, they are put at the start of the first user turn, as in TRL.
    """
    column = next(name for name in ("messages", "prompt", "text") if row.get(name) is not None)
    is_text = isinstance(row[column], str)
    turns = [{"role": "user", "content": row[column]}] if is_text else [dict(turn) for turn in row[column]]
    for kind, placeholder in PLACEHOLDERS.items():
        count = len(row.get(f"{kind}s", ()))
        for turn in turns:
            if count and turn.get("content") and turn["role"] != "assistant":
                for token in (tokens.get(kind) or placeholder, f"<{kind}>"):
                    turn["content"] = turn["content"].replace(token, placeholder)
        places = sum((turn.get("content") or "").count(placeholder) for turn in turns)
        if count and not places:
            first_user_turn = next((turn for turn in turns if turn["role"] == "user"), None)
            if first_user_turn:
                first_user_turn["content"] = placeholder * count + (first_user_turn["content"] or "")
                places = count
        if places != count:
            raise ValueError(
                f"the row has {count} {kind}s, but its prompt has places for {places}. Give each one place."
            )
    return {**row, column: turns[0]["content"] if is_text else turns}


def as_parts(content: str) -> list[Fields]:
    """Split a turn's text at its placeholders, into the content parts that a processor's chat template takes."""
    for placeholder in PLACEHOLDERS.values():
        content = content.replace(placeholder, f"\0{placeholder}\0")
    kinds = {placeholder: kind for kind, placeholder in PLACEHOLDERS.items()}
    pieces = [piece for piece in content.split("\0") if piece] or [""]
    return [{"type": kinds[piece]} if piece in kinds else {"type": "text", "text": piece} for piece in pieces]


def in_words(text: str) -> str:
    """Return the text with its placeholders shown as "[image]" and "[audio]"."""
    return text.translate({ord(placeholder): f"[{kind}] " for kind, placeholder in PLACEHOLDERS.items()})


def described(row: Row) -> str:
    """Return a short description of the row's media: the file name of each entry, or else its kind."""
    names = []
    for column, kind in media_columns(row).items():
        for value in _media_list(row[column]):
            file = _file_of(value)
            names.append(os.path.basename(file)[:80] if isinstance(file, str) else kind)
    return " ".join(f"[{name}]" for name in names)


def _file_of(value: object) -> object:
    """Return the path or file object of undecoded media, which `datasets` gives as a dict, or else the value."""
    if isinstance(value, Mapping) and "array" not in value:
        value = value.get("bytes") or value.get("path")
    return io.BytesIO(value) if isinstance(value, bytes) else value


def check_exists(value: object) -> None:
    """Raise if the value is a path to a file that does not exist."""
    path = _file_of(value)
    if isinstance(path, str | os.PathLike) and not (str(path).startswith("data:image/") or os.path.isfile(path)):
        raise ValueError(f"there is no file {str(path)!r:.120}. Give a path from the working folder, not a URL.")


def load_image(value: object) -> object:
    """Return a PIL image for a path, bytes or an image, and an array for pixel values."""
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
    """Return the audio as mono samples at the sampling rate `rate`."""
    from scipy.signal import resample_poly

    check_exists(value)
    file = _file_of(value)
    if isinstance(file, str | os.PathLike | io.BytesIO):
        samples, source_rate = _read_sound(file)
    elif hasattr(value, "get_all_samples") or (isinstance(value, Mapping) and value.get("sampling_rate")):
        samples = np.asarray(value["array"], np.float32)
        source_rate = int(value["sampling_rate"])
    else:
        raise ValueError("a sound must be a file, or {'array': ..., 'sampling_rate': ...}, so that its rate is known.")
    if samples.ndim > 1:
        channel_axis = int(np.argmin(samples.shape))
        samples = samples.mean(channel_axis)
    divisor = math.gcd(rate, source_rate)
    return resample_poly(samples, rate // divisor, source_rate // divisor).astype(np.float32)


def _read_sound(file: object) -> tuple[np.ndarray, int]:
    try:
        import soundfile
    except ImportError:
        raise ValueError("reading a sound needs soundfile. Install replay_trainer with its `speech` extra.") from None
    try:
        return soundfile.read(file, dtype="float32")
    except soundfile.SoundFileError as error:
        raise ValueError(f"the sound cannot be read: {error}") from None

"""Finds retention items that also occur in the training data, which would inflate their scores."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from replay_trainer.data.columns import Row
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.media import has_media, media_columns, media_parts
from replay_trainer.data.rows import Part, can_be_read_twice, each_row, first_row, is_stream
from replay_trainer.data.tokenizing import Processor, is_raw
from replay_trainer.files import digest

# An item is a near duplicate if one training row has this share of its word n-grams.
NEAR_SHARE = 0.7
_NGRAM_SIZE = 3
_MIN_NGRAMS = 4  # An item with fewer is only matched exactly.
# Scripts written without spaces count each character as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|[+*/=×−]")
_TEXT_COLUMNS = ("text", "text_pair", "messages", "prompt", "completion", "segments")
_CHUNK_CHARACTERS = 100_000  # Characters of a long row that are split into words at once.
# The maximum number of rows to read from each source. Streams, and rows such as images, load slowly.
OVERLAP_TEXT_ROWS = 100_000
OVERLAP_OTHER_ROWS = 5_000

Words = tuple[str, ...]


@dataclass
class Overlap:
    """The result of a search. Items are numbered consecutively across all slices.

    Attributes:
        exact: The items whose whole text, or whose question, is that of a training row.
        near: The other items that share most of their n-grams with one training row.
        rows: The number of training rows searched.
    """

    exact: set[int] = field(default_factory=set)
    near: set[int] = field(default_factory=set)
    rows: int = 0


def _words(pieces: Iterable[object]) -> Words:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", " ".join(map(str, pieces))).casefold()))


def _turn_texts(value: object, roles: tuple[str, ...]) -> list[object]:
    """Return the text of the turns that have one of `roles`, or a column's plain value in a list."""
    if isinstance(value, list):
        turns = (turn for turn in value if isinstance(turn, Mapping) and turn.get("role", "user") in roles)
        return [turn.get("content") or turn.get("text") or "" for turn in turns]
    return [] if value is None else [value]


def fingerprints(row: Row, tokenizer: Processor | None) -> tuple[Words, Words]:
    """Return the words of a row's question and of the whole row, ignoring case, punctuation and system prompts."""
    return next(_chunked_fingerprints(row, tokenizer))


def _chunked_fingerprints(row: Row, tokenizer: Processor | None) -> Iterator[tuple[Words, Words]]:
    """Yield the row's `fingerprints`, in overlapping chunks for a long text so that memory stays bounded."""
    if has_media(row):  # The same question about another image is another item.
        yield (), (digest([[row[column] for column in media_columns(row)], list(media_parts(row))]),)
        return
    with suppress(ValueError):
        row = standard_row(row)
    if not is_raw(row):
        yield _feature_fingerprints(row, tokenizer)
        return
    user_texts = _turn_texts(row.get("prompt") or row.get("messages"), ("user",))
    question = _words([" ".join(map(str, user_texts))[:_CHUNK_CHARACTERS]])
    text = " ".join(
        str(piece) for column in _TEXT_COLUMNS for piece in _turn_texts(row.get(column), ("user", "assistant"))
    )
    chunk_overlap = _CHUNK_CHARACTERS // 10
    for start in range(0, max(len(text) - chunk_overlap, 1), _CHUNK_CHARACTERS - chunk_overlap):
        yield question, _words([text[start : start + _CHUNK_CHARACTERS]]) or _words(row.get("choices") or ())


def _feature_fingerprints(row: Row, tokenizer: Processor | None) -> tuple[Words, Words]:
    """Return the `fingerprints` of a row that is tokenized, numeric, or in unrecognized columns."""
    if not isinstance(row, Mapping):
        return (), (_feature_digest(row),)
    if row.get("input_ids") is not None:
        ids = [int(token) for token in row["input_ids"]]
        if tokenizer is not None and hasattr(tokenizer, "decode"):
            return (), _words([tokenizer.decode(ids, skip_special_tokens=True)])
        return (), _words(ids)
    texts = [value for value in row.values() if isinstance(value, str)]
    if texts and not any(map(_is_array, row.values())):
        return (), _words(texts)
    return (), (_feature_digest(row),)


def _is_array(value: object) -> bool:
    return isinstance(value, list) or hasattr(value, "__array_interface__") or hasattr(value, "shape")


def _feature_digest(row: Row) -> str:
    """Return a hash of the row's numeric inputs, without its labels."""
    inputs = {}
    for key, value in row.items() if isinstance(row, Mapping) else enumerate(row):
        with suppress(TypeError, ValueError):  # Only numbers count.
            inputs[key] = np.asarray(value).astype(np.float32, casting="same_kind")
    return digest({key: value for key, value in inputs.items() if key not in ("label", "labels")})


def _ngrams(words: Words) -> set[int]:
    """Return the hashes of the word n-grams."""
    return set(map(hash, zip(*(words[start:] for start in range(_NGRAM_SIZE)), strict=False)))


class OverlapIndex:
    """An index of the retention items, against which training rows are searched one at a time."""

    def __init__(self, slices: Iterable[Sequence[Row]], tokenizer: Processor | None) -> None:
        self.tokenizer = tokenizer
        self._items_by_words: dict[Words, list[int]] = defaultdict(list)
        self._items_by_ngram: dict[int, list[int]] = defaultdict(list)
        self._ngram_counts: list[int] = []
        for rows in slices:
            item_words = [fingerprints(row, tokenizer) for row in rows]
            item_ngrams = [_ngrams(words) for _, words in item_words]
            # Text that many items share is a prompt template, and does not identify any one of them.
            max_frequency = max(3, len(rows) // 10)
            ngram_frequency = Counter(ngram for ngrams in item_ngrams for ngram in ngrams)
            question_frequency = Counter(question for question, _ in item_words)
            for (question, words), ngrams in zip(item_words, item_ngrams, strict=True):
                item = len(self._ngram_counts)
                keys = {words, question} if question_frequency[question] <= max_frequency else {words}
                for key in filter(None, keys):
                    self._items_by_words[key].append(item)
                rare = [ngram for ngram in ngrams if ngram_frequency[ngram] <= max_frequency]
                self._ngram_counts.append(len(rare))
                if len(rare) >= _MIN_NGRAMS:
                    for ngram in rare:
                        self._items_by_ngram[ngram].append(item)

    def resembles(self, row: Row) -> bool:
        """Return whether the row is an exact or near duplicate of any item."""
        found = Overlap()
        self.search([row], found)
        return bool(found.exact or found.near)

    def search(self, rows: Iterable[Row], found: Overlap) -> None:
        """Add to `found` the items that occur in these training rows."""
        for row in rows:
            found.rows += 1
            matched_ngrams: set[int] = set()
            for question, words in _chunked_fingerprints(row, self.tokenizer):
                found.exact.update(self._items_by_words.get(words, ()), self._items_by_words.get(question, ()))
                matched_ngrams |= _ngrams(words) & self._items_by_ngram.keys()
            matches = Counter(item for ngram in matched_ngrams for item in self._items_by_ngram[ngram])
            found.near.update(item for item, count in matches.items() if count >= NEAR_SHARE * self._ngram_counts[item])
        found.near -= found.exact


def searchable_rows(part: Part, rewrite: Callable[[Row], Row] = lambda row: row) -> tuple[Part, int]:
    """Return the part with `rewrite` applied to its rows, and the maximum number of them to search.

    A stream that can be read only once comes back empty, since searching it would use up rows meant for training.
    """
    if not can_be_read_twice(part.rows):
        return replace(part, rows=[], is_whole=False), 0
    row = rewrite(first_row(part))
    with suppress(ValueError):  # The trainer may read a layout that we refuse.
        row = standard_row(row)
    is_text = not has_media(row) and (is_raw(row) or (isinstance(row, Mapping) and "input_ids" in row))
    max_rows = OVERLAP_TEXT_ROWS if is_text and not is_stream(part.rows) else OVERLAP_OTHER_ROWS
    return replace(part, rows=map(rewrite, each_row(part.rows))), max_rows

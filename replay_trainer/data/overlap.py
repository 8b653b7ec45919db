"""Finds retention items that also stand in training data, where they would flatter the score."""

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

# A near duplicate has this share of an item's runs of three words in one training row.
NEAR_SHARE = 0.7
_RUN, _FEWEST_RUNS = 3, 4
# Scripts written without spaces count each character as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|[+*/=×−]")
_CONTENT = ("text", "text_pair", "messages", "prompt", "completion", "segments")
_PIECE = 100_000  # Characters of a long row that are split into words at once.
# The most rows that are read of each source. Rows that are not text, such as images, load slowly.
OVERLAP_TEXT_ROWS, OVERLAP_OTHER_ROWS = 100_000, 5_000

Words = tuple[str, ...]


@dataclass
class Overlap:
    """Item numbers, counted over all slices."""

    exact: set[int] = field(default_factory=set)
    near: set[int] = field(default_factory=set)
    rows: int = 0


def _words(pieces: Iterable[object]) -> Words:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", " ".join(map(str, pieces))).casefold()))


def _turns(value: object, roles: tuple[str, ...]) -> list[object]:
    if isinstance(value, list):
        turns = (turn for turn in value if isinstance(turn, Mapping) and turn.get("role", "user") in roles)
        return [turn.get("content") or turn.get("text") or "" for turn in turns]
    return [] if value is None else [value]


def fingerprints(row: Row, tokenizer: Processor | None) -> tuple[Words, Words]:
    """A row's question, if it has one, and all its words. Case, punctuation and system prompts do not count."""
    return next(_in_pieces(row, tokenizer))


def _in_pieces(row: Row, tokenizer: Processor | None) -> Iterator[tuple[Words, Words]]:
    """A long text's words come in overlapping pieces, so that they take bounded memory."""
    if has_media(row):  # The same question about another image is another item.
        yield (), (digest([[row[column] for column in media_columns(row)], list(media_parts(row))]),)
        return
    with suppress(ValueError):
        row = standard_row(row)
    if not is_raw(row):
        yield _of_features(row, tokenizer)
        return
    question = _words([" ".join(map(str, _turns(row.get("prompt") or row.get("messages"), ("user",))))[:_PIECE]])
    text = " ".join(str(piece) for column in _CONTENT for piece in _turns(row.get(column), ("user", "assistant")))
    for start in range(0, max(len(text) - _PIECE // 10, 1), _PIECE - _PIECE // 10):
        yield question, _words([text[start : start + _PIECE]]) or _words(row.get("choices") or ())


def _of_features(row: Row, tokenizer: Processor | None) -> tuple[Words, Words]:
    if isinstance(row, Mapping) and row.get("input_ids") is not None:
        ids = [int(token) for token in row["input_ids"]]
        return (), _words(
            [tokenizer.decode(ids, skip_special_tokens=True)]
            if tokenizer is not None and hasattr(tokenizer, "decode")
            else ids
        )
    texts = [value for value in row.values() if isinstance(value, str)] if isinstance(row, Mapping) else []
    if texts and not any(
        isinstance(value, list) or hasattr(value, "__array_interface__") or hasattr(value, "shape")
        for value in row.values()
    ):
        return (), _words(texts)  # Text in columns that we do not know.
    return (), (_feature_digest(row),)


def _feature_digest(row: Row) -> str:
    inputs = {}
    for key, value in row.items() if isinstance(row, Mapping) else enumerate(row):
        with suppress(TypeError, ValueError):  # Only numbers count.
            inputs[key] = np.asarray(value).astype(np.float32, casting="same_kind")
    return digest({key: value for key, value in inputs.items() if key not in ("label", "labels")})


def _runs(words: Words) -> set[int]:
    return set(map(hash, zip(*(words[start:] for start in range(_RUN)), strict=False)))


class OverlapIndex:
    """Holds the retention items, so that training rows can stream past."""

    def __init__(self, slices: Iterable[Sequence[Row]], tokenizer: Processor | None) -> None:
        self.tokenizer = tokenizer
        self._exact: dict[Words, list[int]] = defaultdict(list)
        self._holders: dict[int, list[int]] = defaultdict(list)
        self._run_counts: list[int] = []
        for rows in slices:
            prints = [fingerprints(row, tokenizer) for row in rows]
            runs = [_runs(words) for _, words in prints]
            # What many items share is a template, and says nothing about any one of them.
            common = max(3, len(rows) // 10)
            runs_seen = Counter(run for own in runs for run in own)
            questions_seen = Counter(question for question, _ in prints)
            for (question, words), own in zip(prints, runs, strict=True):
                item = len(self._run_counts)
                for key in {words, question if questions_seen[question] <= common else ()} - {()}:
                    self._exact[key].append(item)
                rare = [run for run in own if runs_seen[run] <= common]
                self._run_counts.append(len(rare))
                for run in rare if len(rare) >= _FEWEST_RUNS else ():
                    self._holders[run].append(item)

    def resembles(self, row: Row) -> bool:
        found = Overlap()
        self.search([row], found)
        return bool(found.exact or found.near)

    def search(self, rows: Iterable[Row], found: Overlap) -> None:
        for row in rows:
            found.rows += 1
            held: set[int] = set()
            for question, words in _in_pieces(row, self.tokenizer):
                found.exact.update(self._exact.get(words, ()), self._exact.get(question, ()))
                held |= _runs(words) & self._holders.keys()
            shared = Counter(item for run in held for item in self._holders[run])
            found.near.update(item for item, runs in shared.items() if runs >= NEAR_SHARE * self._run_counts[item])
        found.near -= found.exact


def readable(part: Part, rewrite: Callable[[Row], Row] = lambda row: row) -> tuple[Part, int]:
    """A part of the training data, and how many of its rows the check may read."""
    if not can_be_read_twice(part.rows):
        return replace(part, rows=[], is_whole=False), 0
    row = rewrite(first_row(part))
    with suppress(ValueError):  # The trainer may read a layout that we refuse.
        row = standard_row(row)
    is_text = not has_media(row) and (is_raw(row) or (isinstance(row, Mapping) and "input_ids" in row))
    most = OVERLAP_TEXT_ROWS if is_text and not is_stream(part.rows) else OVERLAP_OTHER_ROWS
    return replace(part, rows=map(rewrite, each_row(part.rows))), most

"""Tokenizes rows in the standard formats, and decides which of their tokens are labelled."""

import copy
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import torch
from transformers import (
    BaseImageProcessor,
    FeatureExtractionMixin,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from replay_trainer.data.clipping import Clipper
from replay_trainer.data.columns import TEMPLATE_COLUMNS, Fields, Row, check_size
from replay_trainer.data.languages import Languages, languages_of, with_languages
from replay_trainer.data.model_kinds import (
    IGNORED,
    ModelKind,
    inner_model,
    is_contrastive,
    model_inputs,
    model_kind,
    text_config,
)
from replay_trainer.data.templates import ChatTemplate, shared_prefix, template_time, tokenizer_at
from replay_trainer.data.turns import Messages, is_trained, parse_bool

Processor = PreTrainedTokenizerBase | ProcessorMixin | BaseImageProcessor | FeatureExtractionMixin
# The columns that each format reads.
FORMAT_COLUMNS = {
    "messages": ("messages", *TEMPLATE_COLUMNS),
    "prompt": ("prompt", "completion", *TEMPLATE_COLUMNS),
    "text": ("text",),
    "segments": ("segments",),
}


def is_raw(row: object) -> bool:
    """Return whether the row has text in one of the standard formats, and is not yet tokenized."""
    if not isinstance(row, Mapping) or row.get("input_ids") is not None:
        return False
    return any(isinstance(row.get(column), str | list) for column in FORMAT_COLUMNS)


def checked_turns(value: Any, column: str) -> Any:
    """Return a column's value if it is a conversation, or text in a column other than `messages`. Otherwise raise."""
    if isinstance(value, list) and value and all(map(_is_turn, value)):
        return value
    if isinstance(value, str) and column != "messages":
        return value
    expected = "a list of {'role': ..., 'content': ...} turns"
    if column != "messages":
        expected = f"text or {expected}"
    raise ValueError(f"{column!r} must be {expected}, not {value!r:.60}.")


def _is_turn(value: object) -> bool:
    if not isinstance(value, Mapping) or not value.get("role"):
        return False
    return value.get("content") is not None or bool(value.get("tool_calls"))


def raw_format(row: Row) -> str:
    """Return the row's format, a key of `FORMAT_COLUMNS`. Raise if the row is incomplete or malformed."""
    check_size(row)
    if row.get("messages") is not None:
        if not any(turn["role"] == "assistant" for turn in checked_turns(row["messages"], "messages")):
            raise ValueError("'messages' has no turn with the role 'assistant', so it has no labelled tokens.")
        return "messages"
    if row.get("prompt") is not None:
        if row.get("completion") is None and row.get("choices") is not None:
            raise ValueError("a row with 'choices' is for retention. To train on it, give it a 'completion'.")
        if row.get("completion") is None:
            raise ValueError("the row has a 'prompt' but no 'completion' (or 'output', 'response' or 'answer').")
        prompt, completion = (checked_turns(row[column], column) for column in ("prompt", "completion"))
        if isinstance(prompt, str) != isinstance(completion, str):
            raise ValueError("'prompt' and 'completion' must both be text, or both be lists of turns.")
        return "prompt"
    if isinstance(row.get("text"), str):
        return "text"
    if (segments := row.get("segments")) is not None:
        if not isinstance(segments, list) or not all(map(_is_segment, segments)):
            raise ValueError(f"'segments' must be a list of {{'text': ..., 'label': true}}, not {segments!r:.60}.")
        return "segments"
    found = [column for column, value in row.items() if value is not None]
    raise ValueError(f"the row needs 'text', 'messages', 'prompt' with 'completion', or 'input_ids'; it has {found}.")


def _is_segment(value: object) -> bool:
    return (
        isinstance(value, Mapping) and isinstance(value.get("text"), str) and parse_bool(value.get("label")) is not None
    )


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer puts a BOS token before a text."""
    return tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def _without_doubled_bos(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Remove a doubled BOS token, which arises when a text already has one from a chat template."""
    is_doubled = len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id and adds_bos(tokenizer)
    return ids[1:] if is_doubled else ids


def class_key(label: str) -> str:
    """Return a label normalized for comparison, ignoring case, surrounding spaces and Unicode form."""
    return unicodedata.normalize("NFKC", label).strip().casefold()


class ClassIndex(int):
    """A class index in a dataset's own numbering, which carries the `names` of all that dataset's classes."""

    names: tuple[str, ...]

    def __new__(cls, index: int, names: tuple[str, ...] = ()) -> "ClassIndex":
        instance = super().__new__(cls, index)
        instance.names = names
        return instance


@dataclass(frozen=True)
class Encoder:
    """Tokenizes raw rows for one model. Completions, assistant turns and all of a `text` are labelled.

    Attributes:
        max_length: The number of tokens that `truncate` keeps.
        label_ids: The model's index for each class name.
        inputs: The names that the model's `forward` takes.
        context: The model's maximum sequence length, if it is known.
        start: The model's `decoder_start_token_id`.
    """

    processing_class: Processor | None
    kind: ModelKind
    max_length: int | None = None
    label_ids: Mapping[str, int] = field(default_factory=dict)
    inputs: frozenset[str] = frozenset()
    context: int | None = None
    start: int | None = None
    is_contrastive: bool = False

    @classmethod
    def for_model(
        cls, model: torch.nn.Module, processing_class: Processor | None, max_length: int | None = None
    ) -> "Encoder":
        """Return an encoder for the model. `max_length` defaults to the model's context, and must not exceed it."""
        config = getattr(inner_model(model), "config", None)
        limits = [getattr(text_config(model), "max_position_embeddings", None)]
        if model_kind(model) != "causal" or limits == [None]:
            limits.append(getattr(processing_class, "model_max_length", None))
        context = min((limit for limit in limits if limit and 0 < limit < 1e9), default=None)
        if max_length and context and max_length > context:
            raise ValueError(f"A maximum length of {max_length} tokens is more than the model's context of {context}.")
        label_ids = {name: int(index) for index, name in (getattr(config, "id2label", None) or {}).items()}
        # Fix the date that some chat templates insert, so that a row always has the same tokens.
        processing_class = tokenizer_at(processing_class, template_time(processing_class))
        context = getattr(config, "max_target_positions", None) or context  # The decoder's limit in a speech model.
        return cls(
            processing_class=processing_class,
            kind=model_kind(model),
            max_length=max_length or context,
            label_ids=label_ids,
            inputs=frozenset(model_inputs(model)),
            context=context,
            start=getattr(config, "decoder_start_token_id", None),
            is_contrastive=is_contrastive(model),
        )

    @cached_property
    def _by_languages(self) -> "dict[Languages, Encoder]":
        return {}

    def for_languages(self, row: Row) -> "Encoder":
        """Return an encoder whose tokenizer is set to the row's languages, or this one if the row names none."""
        if self.kind != "seq2seq" or not isinstance(row, Mapping):
            return self
        languages = languages_of(row)
        if not any(languages):
            return self
        if languages not in self._by_languages:
            tokenizer = with_languages(self.tokenizer, languages)
            processing_class = tokenizer
            if self.tokenizer is not self.processing_class:
                processing_class = copy.copy(cast(PreTrainedTokenizerBase, self.processing_class))
                vars(processing_class)["tokenizer"] = tokenizer
            encoder = replace(self, processing_class=processing_class)
            encoder._by_languages[languages] = encoder  # This ends the recursion in `encode`.
            self._by_languages[languages] = encoder
        return self._by_languages[languages]

    def target_ids(self, text: str) -> list[int]:
        """Return the labels for a transcript or a caption."""
        if not callable(getattr(self.tokenizer, "decode", None)):
            raise ValueError("the row's words need a tokenizer. Pass the model's whole processor as processing_class.")
        ids = self.tokenizer(text_target=text)["input_ids"]
        if self.kind == "other" and 2 * ids.count(self.tokenizer.unk_token_id) > len(ids) - text.count(" "):
            raise ValueError(f"most of {text!r:.60} is not in the tokenizer's vocabulary. Check its letter case.")
        eos = self.tokenizer.eos_token_id
        if self.kind == "seq2seq" and eos is not None and eos not in ids[-2:]:
            ids.append(eos)
        # The model prepends the decoder's start token, which Whisper's tokenizer adds too.
        return ids[1:] if len(ids) > 1 and ids[0] == self.start else ids

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.processing_class is None:
            raise ValueError("raw text needs a tokenizer. Pass one as processing_class, or pass tokenized rows.")
        return cast(PreTrainedTokenizerBase, getattr(self.processing_class, "tokenizer", self.processing_class))

    @property
    def has_chat_template(self) -> bool:
        holders = (self.processing_class, getattr(self.processing_class, "tokenizer", None))
        return any(getattr(holder, "chat_template", None) for holder in holders)

    @property
    def start_token(self) -> int:
        """The token that stands in for an empty prompt, so that the first real token can be predicted."""
        return self.tokenizer.bos_token_id if self.tokenizer.bos_token_id is not None else self.tokenizer.eos_token_id

    def ids(self, text: str) -> list[int]:
        return _without_doubled_bos(self.tokenizer(text, verbose=False)["input_ids"], self.tokenizer)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate.of(self.processing_class, self.tokenizer)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token that ends an answer. GLM's templates have none, so there it is the one that opens a user turn."""
        if self.kind != "causal" or not self.has_chat_template:
            return None
        closing = self.template.end_of_turn()
        return self.template.end_of_turn(is_last=False) if closing is None else closing

    def clipper(self, keeps_end: bool = False) -> Clipper:
        return Clipper(lambda text: len(self.ids(text)), self.max_length, keeps_end)

    def prompt_ids(self, prompt: str | Messages, row: Row | None = None) -> list[int]:
        """Return a prompt's tokens, ready for generation. `row` may have tools and options for the chat template."""
        if isinstance(prompt, str):
            return self.ids(prompt) or [self.start_token]
        template = self.template.for_row(row or {})
        return template.ids(template.complete(prompt), to_answer=True)

    def continuation(self, prompt: str | list[int], completion: str) -> dict[str, list[int]]:
        """Return `input_ids` and `labels` for a prompt, as text or tokens, and its completion, which is labelled."""
        context = self.prompt_ids(prompt) if isinstance(prompt, str) else prompt
        if self.kind == "seq2seq":
            return {"input_ids": context, "labels": self.tokenizer(text_target=completion)["input_ids"]}
        if isinstance(prompt, str) and prompt:
            ids = self.ids(prompt + completion)  # Tokens may merge across the join.
        else:
            ids = context + self.tokenizer(completion, add_special_tokens=False, verbose=False)["input_ids"]
        start = shared_prefix(context, ids)
        return {"input_ids": ids, "labels": [IGNORED] * start + ids[start:]}

    def encode(self, row: Row, add_eos: bool = False) -> Fields:
        """Return the model inputs for a raw row. Tokens beyond `max_length` may be wrong, so `truncate` the result."""
        encoder = self.for_languages(row)
        if encoder is not self:
            return encoder.encode(row, add_eos)
        if self.kind == "other":
            return self._encode_for_classifier(row)
        column = raw_format(row)
        eos = ""
        if add_eos and self.kind == "causal":
            eos = self.tokenizer.eos_token or ""
        row = self.clipper().row(row)
        if column == "prompt" and isinstance(row["prompt"], str):
            return self.continuation(row["prompt"], row["completion"].removesuffix(eos) + eos)
        if column == "segments":
            return self._encode_segments(row["segments"])
        if self.kind == "seq2seq":
            raise ValueError("a sequence-to-sequence model needs 'prompt' and 'completion' as text.")
        if column == "text":
            ids = self.ids(row["text"].removesuffix(eos) + eos) if row["text"] else []
            return {"input_ids": ids, "labels": list(ids)}
        template = self.template.for_row(row)
        if column == "messages":
            return self._encode_conversation(template, row["messages"], first_labelled=0)
        return self._encode_conversation(template, row["prompt"] + row["completion"], first_labelled=len(row["prompt"]))

    def truncate(self, encoded: Fields) -> tuple[Fields, bool]:
        """Return the row cut to its first `max_length` tokens, and whether it was longer."""
        kept = {key: value[: self.max_length] if isinstance(value, list) else value for key, value in encoded.items()}
        return kept, kept != encoded

    def labelled_tokens(self, encoded: Row) -> int:
        """Return the number of tokens that count towards the loss, or 1 if labels are not per token."""
        labels = encoded.get("labels")
        if not isinstance(labels, list):
            return 1
        if self.kind == "causal":
            labels = labels[1:]  # Nothing predicts the first token.
        return sum(label != IGNORED for label in labels)

    def label_id(self, label: object) -> object:
        """Return the model's class index for a class name or a `ClassIndex`. Other numbers and lists are unchanged."""
        if isinstance(label, ClassIndex):
            model_ids = {class_key(name): index for name, index in self.label_ids.items()}
            same_order = all(model_ids.get(class_key(name), index) == index for index, name in enumerate(label.names))
            label = int(label) if same_order or label < 0 else label.names[label]
        if not isinstance(label, str):
            return label
        if label in self.label_ids:
            return self.label_ids[label]
        for name, index in self.label_ids.items():
            if class_key(name) == class_key(label):
                return index
        digits = label.strip().removesuffix(".0")
        if digits.isdecimal():
            return int(digits)
        raise ValueError(f"the label {label!r} is not a class index or one of the model's {list(self.label_ids)[:20]}.")

    def _encode_for_classifier(self, row: Row) -> Fields:
        """Tokenize `text` and `text_pair` for a model that does not generate, with the row's label if it has one."""
        if not isinstance(row.get("text"), str):
            raise ValueError(f"this model does not generate, so raw rows need 'text' (and 'label'), not {list(row)}.")
        check_size(row)
        row = self.clipper().row(row)
        encoded = dict(self.tokenizer(row["text"], row.get("text_pair"), verbose=False))
        label = next((row[key] for key in ("label", "labels") if row.get(key) is not None), None)
        return encoded if label is None else {**encoded, "labels": self.label_id(label)}

    def _encode_segments(self, segments: list[Row]) -> dict[str, list[int]]:
        """Tokenize each segment on its own, without special tokens, as Axolotl does."""
        ids: list[int] = []
        labels: list[int] = []
        for segment in segments:
            segment_ids = self._segment_ids(segment)
            is_labelled = parse_bool(segment["label"])
            if self.kind == "seq2seq":
                (labels if is_labelled else ids).extend(segment_ids)
            else:
                ids += segment_ids
                labels += segment_ids if is_labelled else [IGNORED] * len(segment_ids)
        return {"input_ids": ids, "labels": labels}

    def _segment_ids(self, segment: Row) -> list[int]:
        """Return the segment's `ids` if they spell its text, since a model may write other tokens than a tokenizer."""
        ids = segment.get("ids")
        size = len(self.tokenizer)
        are_tokens = isinstance(ids, list) and all(isinstance(token, int) and 0 <= token < size for token in ids)
        if ids and are_tokens and self.tokenizer.decode(ids) == segment["text"]:
            return list(ids)
        return self.tokenizer(segment["text"], add_special_tokens=False, verbose=False)["input_ids"]

    def _encode_conversation(
        self, template: ChatTemplate, messages: Messages, first_labelled: int
    ) -> dict[str, list[int]]:
        """Tokenize a conversation, and label its assistant turns from the turn at `first_labelled` on."""
        messages = template.complete(messages)
        ids = template.ids(messages)
        labels = [IGNORED] * len(ids)
        for turn, start, end in template.answers(messages, ids, first_labelled):
            if is_trained(messages[turn]):
                labels[start:end] = ids[start:end]
            if end >= (self.max_length or len(ids)):
                break
        return {"input_ids": ids, "labels": labels}


def padded(rows: Sequence[Sequence[int]], value: int, left: bool = False) -> torch.Tensor:
    """Return rows of ids as one tensor, padded with `value` on the right or the left."""
    tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
    side = "left" if left else "right"
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)


@dataclass(frozen=True)
class PaddingCollator:
    """Collates the rows that we tokenized for a causal model. The user's collator might overwrite their label masks."""

    pad_token_id: int

    def __call__(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        batch = {
            "input_ids": padded([row["input_ids"] for row in rows], self.pad_token_id),
            "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
        }
        return {**batch, "labels": padded([row["labels"] for row in rows], IGNORED)}

"""Row formats, and the tokens and label mask that each one stands for."""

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
from replay_trainer.data.turns import Messages, is_trained, truth

Processor = PreTrainedTokenizerBase | ProcessorMixin | BaseImageProcessor | FeatureExtractionMixin
# The columns that each format reads.
FORMAT_COLUMNS = {
    "messages": ("messages", *TEMPLATE_COLUMNS),
    "prompt": ("prompt", "completion", *TEMPLATE_COLUMNS),
    "text": ("text",),
    "segments": ("segments",),
}


def is_raw(row: object) -> bool:
    if not isinstance(row, Mapping) or row.get("input_ids") is not None:
        return False
    return any(isinstance(row.get(column), str | list) for column in FORMAT_COLUMNS)


def checked_turns(value: Any, column: str) -> Any:
    """Text, or a conversation."""
    turns = isinstance(value, list) and value and all(isinstance(turn, Mapping) and turn.get("role") for turn in value)
    if turns and all(turn.get("content") is not None or turn.get("tool_calls") for turn in value):
        return value
    if isinstance(value, str) and column != "messages":
        return value
    wanted = "a list of {'role': ..., 'content': ...} turns"
    raise ValueError(
        f"{column!r} must be {wanted if column == 'messages' else 'text or ' + wanted}, not {value!r:.60}."
    )


def raw_format(row: Row) -> str:
    """Which of `FORMAT_COLUMNS` this row is trained or scored by, once it is known to be complete."""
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
    return isinstance(value, Mapping) and isinstance(value.get("text"), str) and truth(value.get("label")) is not None


def adds_start(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def with_one_start(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """A text that has been through a chat template has its start token, and the tokenizer adds another."""
    is_doubled = len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id and adds_start(tokenizer)
    return ids[1:] if is_doubled else ids


def class_key(label: str) -> str:
    """The same for labels that differ only in how they were typed."""
    return unicodedata.normalize("NFKC", label).strip().casefold()


class ClassIndex(int):
    """A class as a dataset numbers it, with the `names` of all."""

    names: tuple[str, ...]

    def __new__(cls, index: int, names: tuple[str, ...] = ()) -> "ClassIndex":
        found = super().__new__(cls, index)
        found.names = names
        return found


@dataclass(frozen=True)
class Encoder:
    """Tokenizes raw rows for one model. Only completions and assistant turns are labelled; `text` is, whole.

    `inputs` are the names that the model takes, and `start` the token that its decoder begins with.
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
        config = getattr(inner_model(model), "config", None)
        limits = [getattr(text_config(model), "max_position_embeddings", None)]
        if model_kind(model) != "causal" or limits == [None]:
            limits.append(getattr(processing_class, "model_max_length", None))
        context = min((limit for limit in limits if limit and 0 < limit < 1e9), default=None)
        if max_length and context and max_length > context:
            raise ValueError(f"A maximum length of {max_length} tokens is more than the model's context of {context}.")
        label_ids = {name: int(index) for index, name in (getattr(config, "id2label", None) or {}).items()}
        # A template that writes the time must write the same each time it sees a row.
        processing_class = tokenizer_at(processing_class, template_time(processing_class))
        context = getattr(config, "max_target_positions", None) or context  # A speech model's decoder's.
        own = frozenset(model_inputs(model)), context, getattr(config, "decoder_start_token_id", None)
        return cls(processing_class, model_kind(model), max_length or context, label_ids, *own, is_contrastive(model))

    @cached_property
    def _by_languages(self) -> "dict[Languages, Encoder]":
        return {}

    def for_languages(self, row: Row) -> "Encoder":
        """With the language tags that the row names, if it names any."""
        if self.kind != "seq2seq" or not isinstance(row, Mapping) or not any(languages := languages_of(row)):
            return self
        if languages not in self._by_languages:
            own = tokenizer = with_languages(self.tokenizer, languages)
            if self.tokenizer is not self.processing_class:
                vars(own := copy.copy(cast(PreTrainedTokenizerBase, self.processing_class)))["tokenizer"] = tokenizer
            found = self._by_languages[languages] = replace(self, processing_class=own)
            found._by_languages[languages] = found
        return self._by_languages[languages]

    def target_ids(self, text: str) -> list[int]:
        """The labels of what is said or shown. The decoder adds its own start, which Whisper's tokenizer writes too."""
        if not callable(getattr(self.tokenizer, "decode", None)):
            raise ValueError("the row's words need a tokenizer. Pass the model's whole processor as processing_class.")
        ids, end = self.tokenizer(text_target=text)["input_ids"], self.tokenizer.eos_token_id
        if self.kind == "other" and 2 * ids.count(self.tokenizer.unk_token_id) > len(ids) - text.count(" "):
            raise ValueError(f"most of {text!r:.60} is not in the tokenizer's vocabulary. Check its letter case.")
        ids += [end] * (self.kind == "seq2seq" and end is not None and end not in ids[-2:])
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
        """What an empty prompt becomes, so that the first real token has something to be predicted from."""
        return self.tokenizer.bos_token_id if self.tokenizer.bos_token_id is not None else self.tokenizer.eos_token_id

    def ids(self, text: str) -> list[int]:
        return with_one_start(self.tokenizer(text, verbose=False)["input_ids"], self.tokenizer)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate.of(self.processing_class, self.tokenizer)

    @cached_property
    def end_of_turn(self) -> int | None:
        """GLM's templates close no turn, and there the model ends its own by opening the user's."""
        if self.kind != "causal" or not self.has_chat_template:
            return None
        closing = self.template.end_of_turn()
        return self.template.end_of_turn(is_last=False) if closing is None else closing

    def clipper(self, keeps_end: bool = False) -> Clipper:
        return Clipper(lambda text: len(self.ids(text)), self.max_length, keeps_end)

    def prompt_ids(self, prompt: str | Messages, row: Row | None = None) -> list[int]:
        """`row` may have tools and other options for the chat template."""
        if isinstance(prompt, str):
            return self.ids(prompt) or [self.start_token]
        template = self.template.for_row(row or {})
        return template.ids(template.complete(prompt), to_answer=True)

    def continuation(self, prompt: str | list[int], completion: str) -> dict[str, list[int]]:
        """The completion's tokens labelled, after those of a prompt, which may be tokenized already."""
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
        """Model inputs for a raw row. They are exact as far as `truncate` will keep them."""
        if (tagged := self.for_languages(row)) is not self:
            return tagged.encode(row, add_eos)
        if self.kind == "other":
            return self._classified(row)
        column, ending = raw_format(row), self.tokenizer.eos_token or "" if add_eos and self.kind == "causal" else ""
        row = self.clipper().row(row)
        if column == "prompt" and isinstance(row["prompt"], str):
            return self.continuation(row["prompt"], row["completion"].removesuffix(ending) + ending)
        if self.kind == "seq2seq":
            raise ValueError("a sequence-to-sequence model needs 'prompt' and 'completion' as text.")
        if column == "text":
            ids = self.ids(row["text"].removesuffix(ending) + ending) if row["text"] else []
            return {"input_ids": ids, "labels": list(ids)}
        if column == "segments":
            return self._segments(row["segments"])
        messages = row["messages"] if column == "messages" else row["prompt"] + row["completion"]
        return self._conversation(self.template.for_row(row), messages, len(row["prompt"]) if column == "prompt" else 0)

    def truncate(self, encoded: Fields) -> tuple[Fields, bool]:
        """The row's first `max_length` tokens, and whether there were more."""
        kept = {key: value[: self.max_length] if isinstance(value, list) else value for key, value in encoded.items()}
        return kept, kept != encoded

    def labelled_tokens(self, encoded: Row) -> int:
        labels = encoded.get("labels")
        if not isinstance(labels, list):
            return 1
        return sum(label != IGNORED for label in labels[self.kind == "causal" :])

    def label_id(self, label: object) -> object:
        if isinstance(label, ClassIndex):
            ours = {class_key(name): index for name, index in self.label_ids.items()}
            agrees = all(ours.get(class_key(name), index) == index for index, name in enumerate(label.names))
            label = int(label) if agrees or label < 0 else label.names[label]
        if not isinstance(label, str):
            return label
        if label in self.label_ids:
            return self.label_ids[label]
        for name, index in self.label_ids.items():
            if class_key(name) == class_key(label):
                return index
        if (digits := label.strip().removesuffix(".0")).isdecimal():
            return int(digits)
        raise ValueError(f"the label {label!r} is not a class index or one of the model's {list(self.label_ids)[:20]}.")

    def _classified(self, row: Row) -> Fields:
        if not isinstance(row.get("text"), str):
            raise ValueError(f"this model does not generate, so raw rows need 'text' (and 'label'), not {list(row)}.")
        check_size(row)
        row = self.clipper().row(row)
        encoded = dict(self.tokenizer(row["text"], row.get("text_pair"), verbose=False))
        label = next((row[key] for key in ("label", "labels") if row.get(key) is not None), None)
        return encoded if label is None else {**encoded, "labels": self.label_id(label)}

    def _segments(self, segments: list[Row]) -> dict[str, list[int]]:
        """As in Axolotl, each is tokenized alone, and nothing is added."""
        ids: list[int] = []
        labels: list[int] = []
        for segment in segments:
            own = self.tokenizer(segment["text"], add_special_tokens=False, verbose=False)["input_ids"]
            ids += own
            labels += own if truth(segment["label"]) else [IGNORED] * len(own)
        return {"input_ids": ids, "labels": labels}

    def _conversation(self, template: ChatTemplate, messages: Messages, first_labelled: int) -> dict[str, list[int]]:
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

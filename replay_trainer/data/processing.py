"""Rows that are more than text, as model inputs: those with images or sounds, and words with a tag each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property, partial
from typing import Any, cast

import datasets
import torch
from transformers import BaseImageProcessor, FeatureExtractionMixin

from replay_trainer.data import media
from replay_trainer.data.columns import Fields, Row, column_name, is_blank
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.model_kinds import IGNORED
from replay_trainer.data.rows import Part, each_row, first_row, is_stream, may_have, rewritten, underlying
from replay_trainer.data.tokenizing import ClassIndex, Encoder, raw_format
from replay_trainer.data.turns import Messages

TAG_COLUMNS = ("ner_tags", "tags", "labels")
_WORDS_OF_MEDIA = ("text", "sentence", "transcription", "transcript", "caption", "completion", "answer")
_BY_TOKEN = ("input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids")


class Collated(dict[str, Any]):
    """Model inputs that keep their batch dimension, since not all of them have one entry for each row."""


def merged(batches: Sequence[Mapping[str, torch.Tensor]], pad_token_id: int = 0) -> Collated:
    """Padded at the end of every dimension. A row without images adds none."""
    found = Collated()
    for name in dict.fromkeys(name for batch in batches for name in batch):
        values, filling = [one[name] for one in batches if name in one], {"labels": IGNORED, "input_ids": pad_token_id}
        sizes = [max(side) for side in zip(*(value.shape[1:] for value in values), strict=True)]
        margins = ([gap for at in range(len(sizes), 0, -1) for gap in (0, sizes[at - 1] - v.shape[at])] for v in values)
        pad = partial(torch.nn.functional.pad, value=filling.get(name, 0))
        found[name] = torch.cat([pad(value, margin) for value, margin in zip(values, margins, strict=True)])
    return found


def _tags_of(row: Row) -> Sequence[object] | None:
    words = row.get("tokens") if row.get("input_ids") is None and is_blank(row.get("label")) else None
    has_words = isinstance(words, list) and all(isinstance(word, str) for word in words)
    tags = (row.get(column) for column in TAG_COLUMNS if has_words)
    return next((found for found in tags if isinstance(found, list)), None)


@dataclass(frozen=True)
class Processing:
    """Through the model's processor, a batch at a time, since what it makes is too large to keep. No row is cut."""

    encoder: Encoder

    def claims(self, row: object) -> bool:
        """A model of the user's own may take an `image` as it is."""
        if not isinstance(row, Mapping):
            return False
        if media.has_media(row):
            return self.encoder.inputs.isdisjoint(media.media_columns(row))
        return self.encoder.kind == "other" and _tags_of(row) is not None

    def claims_part(self, part: Part) -> bool:
        """Rows without images may come first."""
        given = underlying(part.rows)
        is_known = isinstance(given, Sequence | datasets.Dataset) and not is_stream(part.rows)
        rows = each_row(part.rows) if is_known and may_have(given, *media.MEDIA_COLUMNS) else [first_row(part)]
        return any(map(self.claims, rows))

    def laid_out(self, row: Row, chat: bool = True, answers: bool = True) -> Fields:
        """For a model that generates, a row in one of our formats, beside its `images` and `audios`."""
        found, encoder = media.with_marks(row), self.encoder
        own = {kind: found.get(f"{kind}s", ()) for kind in media.MARKS}
        for kind, values in own.items():
            for value in values:
                self._extractor(kind)
                media.check_exists(value)
        if encoder.kind == "causal":
            found = dict(standard_row(found, chat and encoder.has_chat_template, answers))
            if not any(name in found for name in ("messages", "prompt", "text")):
                raise ValueError(
                    f"the row needs 'messages', a 'prompt' or 'text' beside its media; it has {list(row)}."
                )
            return media.placed(found, self._tokens)
        if (count := sum(map(len, own.values()))) != 1 and _tags_of(found) is None:
            raise ValueError(f"this model takes one image or sound in a row, and the row has {count}.")
        if any(not is_blank(found.get(name)) for name in ("messages", "prompt", "question")):
            raise ValueError("this model takes no prompt beside an image or a sound. Drop it, or tokenize the rows.")
        names = {str(name).strip().lower(): name for name in found if not is_blank(found[name])}
        words = next((found.pop(names[name]) for name in _WORDS_OF_MEDIA if name in names), None)
        if isinstance(words, list | Mapping):
            raise ValueError(f"the row's words must be one text, not {words!r:.60}. Give each text a row.")
        found |= {column_name(name): found[name] for name in names.values() if name in found}
        return found | ({} if words is None else {"prompt": "", "completion": str(words)})

    def check(self, row: Row) -> None:
        """All that can be told without decoding it."""
        row = self.laid_out(row)
        if self.encoder.kind == "causal":
            raw_format(row)
        else:
            self._targets(row)

    @cached_property
    def _uncut(self) -> Encoder:
        return replace(self.encoder, max_length=None)

    @property
    def _tokens(self) -> dict[str, str | None]:
        found = {kind: getattr(self.encoder.processing_class, f"{kind}_token", None) for kind in media.MARKS}
        return {kind: token and str(token) for kind, token in found.items()}

    def _extractor(self, kind: str) -> Any:
        """Each is called in its own way, and has settings of its own."""
        given, inputs = self.encoder.processing_class, self.encoder.inputs
        name = "image_processor" if kind == "image" else "feature_extractor"
        cls = BaseImageProcessor if kind == "image" else FeatureExtractionMixin
        if inputs.isdisjoint(("pixel_values",) if kind == "image" else ("input_features", "input_values")):
            raise ValueError(f"the row has an {kind}, which this model would never receive. Drop that column or part.")
        if (found := given if isinstance(given, cls) else getattr(given, name, None)) is None:
            raise ValueError(f"the row has an {kind}, so processing_class must be the model's processor. Pass that.")
        return found

    def _decoded(self, row: Row) -> Fields:
        """As a processor's arguments."""
        found: Fields = {"images": [media.load_image(value) for value in row["images"]]} if "images" in row else {}
        if "audios" in row:
            rate, most = (getattr(self._extractor("audio"), name, None) for name in ("sampling_rate", "n_samples"))
            found |= {
                "audio": [media.load_audio(value, rate or 16_000) for value in row["audios"]],
                "sampling_rate": rate,
            }
            if most and rate and (longest := max(map(len, found["audio"]))) > most:
                raise ValueError(
                    f"the sound lasts {longest / rate:.1f} s, and the model hears {most / rate:g} s. Split it."
                )
        return found

    def __call__(self, rows: Sequence[Row]) -> Collated:
        """A collator."""
        encoded = [self.encode(self.laid_out(row)) for row in rows]
        tokenizer = getattr(self.encoder.processing_class, "tokenizer", self.encoder.processing_class)
        batch = merged(encoded, getattr(tokenizer, "pad_token_id", None) or 0)
        return Collated(batch, return_loss=True) if self.encoder.is_contrastive else batch

    def encode(self, row: Row) -> Collated:
        """A laid-out row as a batch of one, with its labels."""
        if self.encoder.kind != "causal":
            return Collated(self.perceived(row) | self._targets(row))
        column, encoder = raw_format(row), self.encoder
        if isinstance(row[column], str):
            ending = encoder.tokenizer.eos_token or ""
            words = row["completion"] if column == "prompt" else row["text"].rsplit(_last_mark(row["text"]), 1)[-1]
            lead = row["prompt"] if column == "prompt" else row["text"].removesuffix(words)
            return self.continued(self.prompted(row, lead), words.removesuffix(ending) + ending)
        turns = row["messages"] if column == "messages" else row["prompt"] + row["completion"]
        plain = self._uncut.encode(row)
        inputs = self._processed(row, self._written(row, turns, False), add_special_tokens=False)
        labels = _labels_within(plain["input_ids"], plain["labels"], inputs["input_ids"][0].tolist())
        return self._within_context(Collated(inputs, labels=torch.tensor([labels])))

    def perceived(self, row: Row) -> Collated:
        """What a model that is no chat model sees or hears."""
        given = self._decoded(row)
        if not given:
            return Collated()
        extract = self._extractor("image" if "images" in given else "audio")
        found = extract(given.pop("images", None) or given.pop("audio"), **given, return_tensors="pt")
        return Collated({name: value for name, value in found.items() if name in self.encoder.inputs})

    def prompted(self, row: Row, prompt: str | Messages) -> Collated:
        if not isinstance(prompt, str):
            return self._processed(row, self._written(row, prompt, True), add_special_tokens=False)
        for kind, mark in media.MARKS.items():
            if mark in prompt and not self._tokens[kind]:
                raise ValueError(f"the processor has no token for an {kind}. Give rows of the model's inputs instead.")
            prompt = prompt.replace(mark, self._tokens[kind] or "")
        has_start = prompt.startswith(getattr(self.encoder.tokenizer, "bos_token", None) or ())
        return self._processed(row, prompt, **{"add_special_tokens": False} if has_start else {})

    def continued(self, inputs: Collated, text: str) -> Collated:
        """With the text's tokens after the prompt's, and only they labelled."""
        ids = torch.tensor([self.encoder.tokenizer(text, add_special_tokens=False)["input_ids"]], dtype=torch.long)
        added = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
        found = Collated(inputs, labels=torch.full_like(inputs["input_ids"], IGNORED))
        for name in found.keys() & _BY_TOKEN:
            found[name] = torch.cat([found[name], added.get(name, torch.zeros_like(ids))], 1)
        return self._within_context(found)

    def _within_context(self, inputs: Collated) -> Collated:
        if (length := inputs["input_ids"].shape[1]) > (self.encoder.context or length):
            raise ValueError(
                f"the row has {length:,} tokens with its media, more than the model's context. Shorten it."
            )
        return inputs

    def _written(self, row: Row, turns: Messages, to_answer: bool) -> str:
        template = self.encoder.template.for_row(row)
        text = template.text(turns := template.complete(turns), to_answer)
        for kind, mark in media.MARKS.items():
            bare = [{**turn, "content": (turn["content"] or "").replace(mark, "")} for turn in turns]
            if f"{kind}s" in row and (mark in text or text == template.text(bare, to_answer)):
                raise ValueError(f"the chat template has no place for an {kind}. Use the one of the model's processor.")
        return text

    def _processed(self, row: Row, text: str, **options: object) -> Collated:
        given, process = self._decoded(row), cast(Any, self.encoder.processing_class)
        given |= {"images": [given["images"]]} if "images" in given else {}
        found = process(text=[text], **given, **options, return_tensors="pt")
        return Collated({name: value for name, value in found.items() if torch.is_tensor(value)})

    def _targets(self, row: Row) -> Fields:
        encoder, words = self.encoder.for_languages(row), row.get("completion")
        if (tags := _tags_of(row)) is not None:
            return self._tagged(row["tokens"], tags)
        label = next((row[name] for name in ("label", "labels") if not is_blank(row.get(name))), None)
        if label is not None and encoder.kind == "other" and not encoder.is_contrastive:
            return {"labels": torch.tensor([encoder.label_id(label)])}
        if words is None:
            raise ValueError(f"the row needs a 'label', or its words in one of {list(_WORDS_OF_MEDIA[:5])}.")
        if encoder.is_contrastive:
            return dict(encoder.tokenizer([words], truncation=True, return_tensors="pt"))
        return {"labels": torch.tensor([encoder.target_ids(words)])}

    def _tagged(self, words: list[str], tags: Sequence[object]) -> Fields:
        """A word's first token has its tag, as in the examples of transformers."""
        if len(words) != len(tags):
            raise ValueError(f"the row has {len(words)} tokens and {len(tags)} tags. Give each token one tag.")
        found = self.encoder.tokenizer([words], is_split_into_words=True, return_tensors="pt", verbose=False)
        owners = found.word_ids(0)
        firsts = [word if word != before else None for word, before in zip(owners, [None, *owners], strict=False)]
        labels = [IGNORED if word is None else self.encoder.label_id(tags[word]) for word in firsts]
        inputs = {name: value for name, value in found.items() if name in self.encoder.inputs}
        return self._within_context(Collated(inputs, labels=torch.tensor([labels])))


def _last_mark(text: str) -> str:
    return max(media.MARKS.values(), key=text.rfind)


def _labels_within(plain: list[int], labels: list[int], expanded: list[int]) -> list[int]:
    """The labels of a text's tokens, once a processor has put many tokens in the place of each image's one."""
    found = [IGNORED] * len(expanded)
    for start, place, length in SequenceMatcher(None, plain, expanded, autojunk=False).get_matching_blocks():
        found[place : place + length] = labels[start : start + length]
    if len(found) - found.count(IGNORED) != len(labels) - labels.count(IGNORED):
        raise ValueError("an answer's tokens are not among those that the processor made. Put no image in an answer.")
    return found


def with_class_names(part: Part) -> Part:
    """A table of images or words numbers its classes in its own way, which need not be the model's."""
    is_table = isinstance(part.rows, datasets.Dataset | datasets.IterableDataset)
    features: Row = cast(datasets.Dataset, part.rows).features or {} if is_table else {}
    inner = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    names = {column: tuple(one.names) for column, one in inner.items() if isinstance(one, datasets.ClassLabel)}
    is_raw = not {"tokens", *media.MEDIA_COLUMNS}.isdisjoint(features) and "input_ids" not in features
    return rewritten(part, partial(_named, names)) if names and is_raw else part


def _named(names: Mapping[str, tuple[str, ...]], row: Row) -> Row:
    def named(column: str) -> Callable[[object], object]:
        return lambda value: ClassIndex(value, names[column]) if type(value) is int else value

    own = {name: row[name] for name in names.keys() & row.keys()}
    return {**row, **{n: list(map(named(n), v)) if isinstance(v, list) else named(n)(v) for n, v in own.items()}}

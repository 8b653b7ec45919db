"""Turns rows with images, audio or per-word tags into model inputs."""

from collections.abc import Mapping, Sequence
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
from replay_trainer.data.rows import Part, each_row, first_row, is_stream, map_rows, may_have, underlying
from replay_trainer.data.tokenizing import ClassIndex, Encoder, raw_format
from replay_trainer.data.turns import Messages

TAG_COLUMNS = ("ner_tags", "tags", "labels")
# The columns that may hold the transcript of an audio clip, or the caption of an image.
_TRANSCRIPT_COLUMNS = ("text", "sentence", "transcription", "transcript", "caption", "completion", "answer")
_PER_TOKEN_INPUTS = ("input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids")


class Collated(dict[str, Any]):
    """Model inputs that keep their batch dimension, since not all of them have one entry for each row."""


def merged(batches: Sequence[Mapping[str, torch.Tensor]], pad_token_id: int = 0) -> Collated:
    """Concatenate batches, padding each tensor at the end of every dimension. A batch may lack some of the inputs."""
    pad_values = {"labels": IGNORED, "input_ids": pad_token_id}
    result = Collated()
    for name in dict.fromkeys(name for batch in batches for name in batch):
        tensors = [batch[name] for batch in batches if name in batch]
        shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        result[name] = torch.cat([_pad_to(tensor, shape, pad_values.get(name, 0)) for tensor in tensors])
    return result


def _pad_to(tensor: torch.Tensor, shape: list[int], value: int) -> torch.Tensor:
    """Pad the end of each dimension after the first, to the sizes in `shape`."""
    padding: list[int] = []
    for size, target in zip(tensor.shape[1:], shape, strict=True):
        padding = [0, target - size, *padding]  # `pad` takes the last dimension first.
    return torch.nn.functional.pad(tensor, padding, value=value)


def _tags_of(row: Row) -> Sequence[object] | None:
    """Return the per-word tags of a token classification row, or None for any other row."""
    if row.get("input_ids") is not None or not is_blank(row.get("label")):
        return None
    words = row.get("tokens")
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        return None
    return next((row[column] for column in TAG_COLUMNS if isinstance(row.get(column), list)), None)


@dataclass(frozen=True)
class MediaCollator:
    """A collator that runs raw rows through the model's processor.

    It works a batch at a time, because processed media is too large to store. Rows are never truncated.
    """

    encoder: Encoder

    def claims(self, row: object) -> bool:
        """Return whether the row needs this processing. It does not if the model takes its media column as it is."""
        if not isinstance(row, Mapping):
            return False
        if media.has_media(row):
            return self.encoder.inputs.isdisjoint(media.media_columns(row))
        return self.encoder.kind == "other" and _tags_of(row) is not None

    def handles_part(self, part: Part) -> bool:
        """Return whether any row needs this processing. Where possible all are checked, as the first may be text."""
        original = underlying(part.rows)
        can_scan = isinstance(original, Sequence | datasets.Dataset) and not is_stream(part.rows)
        if can_scan and may_have(original, *media.MEDIA_COLUMNS):
            return any(map(self.claims, each_row(part.rows)))
        return self.claims(first_row(part))

    def laid_out(self, row: Row, chat: bool = True, answers: bool = True) -> Fields:
        """Return the row in a standard format, with its media in `images` and `audios`, not yet decoded.

        `chat` and `answers` are as for `standard_row`, and apply only to a causal model.
        """
        fields = media.with_placeholders(row)
        media_count = 0
        for kind in media.PLACEHOLDERS:
            for value in fields.get(f"{kind}s", ()):
                self._extractor(kind)  # Raises if the model or its processor cannot take this kind.
                media.check_exists(value)
                media_count += 1
        if self.encoder.kind == "causal":
            fields = dict(standard_row(fields, chat and self.encoder.has_chat_template, answers))
            if not any(name in fields for name in ("messages", "prompt", "text")):
                raise ValueError(
                    f"the row needs 'messages', a 'prompt' or 'text' beside its media; it has {list(row)}."
                )
            return media.add_missing_placeholders(fields, self._media_tokens)
        if media_count != 1 and _tags_of(fields) is None:
            raise ValueError(f"this model takes one image or sound in a row, and the row has {media_count}.")
        if any(not is_blank(fields.get(name)) for name in ("messages", "prompt", "question")):
            raise ValueError("this model takes no prompt beside an image or a sound. Drop it, or tokenize the rows.")
        columns = {str(name).strip().lower(): name for name in fields if not is_blank(fields[name])}
        text_column = next((columns[name] for name in _TRANSCRIPT_COLUMNS if name in columns), None)
        text = None if text_column is None else fields.pop(text_column)
        if isinstance(text, list | Mapping):
            raise ValueError(f"the transcript or caption must be one text, not {text!r:.60}. Give each text a row.")
        fields |= {column_name(name): fields[name] for name in columns.values() if name in fields}
        if text is not None:
            fields |= {"prompt": "", "completion": str(text)}
        return fields

    def check(self, row: Row) -> None:
        """Raise for any problem with the row that can be found without decoding its media."""
        row = self.laid_out(row)
        if self.encoder.kind == "causal":
            raw_format(row)
        else:
            self._targets(row)

    @cached_property
    def _untruncated_encoder(self) -> Encoder:
        return replace(self.encoder, max_length=None)

    @property
    def _media_tokens(self) -> dict[str, str | None]:
        """The processor's placeholder token for each kind of media, if it has one."""
        tokens = {kind: getattr(self.encoder.processing_class, f"{kind}_token", None) for kind in media.PLACEHOLDERS}
        return {kind: token and str(token) for kind, token in tokens.items()}

    def _extractor(self, kind: str) -> Any:
        """Return the image processor or the audio feature extractor. Raise if the model cannot take that kind."""
        processor = self.encoder.processing_class
        attribute = "image_processor" if kind == "image" else "feature_extractor"
        extractor_class = BaseImageProcessor if kind == "image" else FeatureExtractionMixin
        input_names = ("pixel_values",) if kind == "image" else ("input_features", "input_values")
        if self.encoder.inputs.isdisjoint(input_names):
            raise ValueError(f"the row has an {kind}, which this model would never receive. Drop that column or part.")
        extractor = processor if isinstance(processor, extractor_class) else getattr(processor, attribute, None)
        if extractor is None:
            raise ValueError(f"the row has an {kind}, so processing_class must be the model's processor. Pass that.")
        return extractor

    def _decode_media(self, row: Row) -> Fields:
        """Decode the row's media, and return it as keyword arguments for a processor."""
        arguments: Fields = {}
        if "images" in row:
            arguments["images"] = [media.load_image(value) for value in row["images"]]
        if "audios" in row:
            extractor = self._extractor("audio")
            rate = getattr(extractor, "sampling_rate", None)
            max_samples = getattr(extractor, "n_samples", None)
            arguments["audio"] = [media.load_audio(value, rate or 16_000) for value in row["audios"]]
            arguments["sampling_rate"] = rate
            longest = max(map(len, arguments["audio"]), default=0)
            if max_samples and rate and longest > max_samples:
                raise ValueError(
                    f"the sound lasts {longest / rate:.1f} s, and the model hears {max_samples / rate:g} s. Split it."
                )
        return arguments

    def __call__(self, rows: Sequence[Row]) -> Collated:
        """Collate raw rows into one batch."""
        encoded = [self.encode(self.laid_out(row)) for row in rows]
        tokenizer = getattr(self.encoder.processing_class, "tokenizer", self.encoder.processing_class)
        batch = merged(encoded, getattr(tokenizer, "pad_token_id", None) or 0)
        return Collated(batch, return_loss=True) if self.encoder.is_contrastive else batch

    def encode(self, row: Row) -> Collated:
        """Return a row from `laid_out` as a batch of one, with its labels."""
        if self.encoder.kind != "causal":
            return Collated(self.media_inputs(row) | self._targets(row))
        column = raw_format(row)
        if isinstance(row[column], str):
            if column == "prompt":
                prompt, completion = row["prompt"], row["completion"]
            else:  # Only the text after the last image or audio clip is labelled.
                last_placeholder = max(media.PLACEHOLDERS.values(), key=row["text"].rfind)
                completion = row["text"].rsplit(last_placeholder, 1)[-1]
                prompt = row["text"].removesuffix(completion)
            eos = self.encoder.tokenizer.eos_token or ""
            return self.continued(self.prompted(row, prompt), completion.removesuffix(eos) + eos)
        turns = row["messages"] if column == "messages" else row["prompt"] + row["completion"]
        text_only = self._untruncated_encoder.encode(row)
        inputs = self._run_processor(row, self._render(row, turns, to_answer=False), add_special_tokens=False)
        labels = _align_labels(text_only["input_ids"], text_only["labels"], inputs["input_ids"][0].tolist())
        return self._check_length(Collated(inputs, labels=torch.tensor([labels])))

    def media_inputs(self, row: Row) -> Collated:
        """Return the image or audio inputs of a row, for a model that is not a causal language model."""
        arguments = self._decode_media(row)
        if not arguments:
            return Collated()
        extractor = self._extractor("image" if "images" in arguments else "audio")
        values = arguments.pop("images", None) or arguments.pop("audio")
        features = extractor(values, **arguments, return_tensors="pt")
        return Collated({name: value for name, value in features.items() if name in self.encoder.inputs})

    def prompted(self, row: Row, prompt: str | Messages) -> Collated:
        """Return the inputs for a prompt and the row's media, ready for the model to continue."""
        if not isinstance(prompt, str):
            return self._run_processor(row, self._render(row, prompt, to_answer=True), add_special_tokens=False)
        for kind, placeholder in media.PLACEHOLDERS.items():
            if placeholder in prompt and not self._media_tokens[kind]:
                raise ValueError(f"the processor has no token for an {kind}. Give rows of the model's inputs instead.")
            prompt = prompt.replace(placeholder, self._media_tokens[kind] or "")
        bos = getattr(self.encoder.tokenizer, "bos_token", None)
        if bos and prompt.startswith(bos):
            return self._run_processor(row, prompt, add_special_tokens=False)
        return self._run_processor(row, prompt)

    def continued(self, inputs: Collated, text: str) -> Collated:
        """Return a prompt's inputs with the tokens of `text` appended. Only those tokens are labelled."""
        ids = torch.tensor([self.encoder.tokenizer(text, add_special_tokens=False)["input_ids"]], dtype=torch.long)
        added = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
        result = Collated(inputs, labels=torch.full_like(inputs["input_ids"], IGNORED))
        for name in result.keys() & _PER_TOKEN_INPUTS:
            result[name] = torch.cat([result[name], added.get(name, torch.zeros_like(ids))], 1)
        return self._check_length(result)

    def _check_length(self, inputs: Collated) -> Collated:
        """Return the inputs unchanged, or raise if they are longer than the model's context."""
        length = inputs["input_ids"].shape[1]
        if self.encoder.context and length > self.encoder.context:
            raise ValueError(
                f"the row has {length:,} tokens with its media, more than the model's context. Shorten it."
            )
        return inputs

    def _render(self, row: Row, turns: Messages, to_answer: bool) -> str:
        """Apply the chat template, and raise if it does not render the row's media."""
        template = self.encoder.template.for_row(row)
        turns = template.complete(turns)
        text = template.text(turns, to_answer)
        for kind, placeholder in media.PLACEHOLDERS.items():
            without_media = [{**turn, "content": (turn["content"] or "").replace(placeholder, "")} for turn in turns]
            if f"{kind}s" in row and (placeholder in text or text == template.text(without_media, to_answer)):
                raise ValueError(f"the chat template has no place for an {kind}. Use the one of the model's processor.")
        return text

    def _run_processor(self, row: Row, text: str, **options: object) -> Collated:
        """Run the processor on a text and the row's media, and return its tensors."""
        arguments = self._decode_media(row)
        if "images" in arguments:
            arguments["images"] = [arguments["images"]]  # One list of images for each text.
        processor = cast(Any, self.encoder.processing_class)
        outputs = processor(text=[text], **arguments, **options, return_tensors="pt")
        return Collated({name: value for name, value in outputs.items() if torch.is_tensor(value)})

    def _targets(self, row: Row) -> Fields:
        """Return the labels for a model that is not causal, with the text inputs of a tagging or contrastive model."""
        encoder = self.encoder.for_languages(row)
        tags = _tags_of(row)
        if tags is not None:
            return self._encode_tagged_words(row["tokens"], tags)
        label = next((row[name] for name in ("label", "labels") if not is_blank(row.get(name))), None)
        if label is not None and encoder.kind == "other" and not encoder.is_contrastive:
            return {"labels": torch.tensor([encoder.label_id(label)])}
        text = row.get("completion")
        if text is None:
            raise ValueError(f"the row needs a 'label', or its words in one of {list(_TRANSCRIPT_COLUMNS[:5])}.")
        if encoder.is_contrastive:
            return dict(encoder.tokenizer([text], truncation=True, return_tensors="pt"))
        return {"labels": torch.tensor([encoder.target_ids(text)])}

    def _encode_tagged_words(self, words: list[str], tags: Sequence[object]) -> Fields:
        """Tokenize words and label the first token of each with its tag, as the transformers examples do."""
        if len(words) != len(tags):
            raise ValueError(f"the row has {len(words)} tokens and {len(tags)} tags. Give each token one tag.")
        encoding = self.encoder.tokenizer([words], is_split_into_words=True, return_tensors="pt", verbose=False)
        labels = []
        previous_word = None
        for word in encoding.word_ids(0):
            starts_word = word is not None and word != previous_word
            labels.append(self.encoder.label_id(tags[word]) if starts_word else IGNORED)
            previous_word = word
        inputs = {name: value for name, value in encoding.items() if name in self.encoder.inputs}
        return self._check_length(Collated(inputs, labels=torch.tensor([labels])))


def _align_labels(plain: list[int], labels: list[int], expanded: list[int]) -> list[int]:
    """Move `labels` from the `plain` tokens to the `expanded` ones, in which each image has become many tokens."""
    result = [IGNORED] * len(expanded)
    for start, place, length in SequenceMatcher(None, plain, expanded, autojunk=False).get_matching_blocks():
        result[place : place + length] = labels[start : start + length]
    if len(result) - result.count(IGNORED) != len(labels) - labels.count(IGNORED):
        raise ValueError("an answer's tokens are not among those that the processor made. Put no image in an answer.")
    return result


def with_class_names(part: Part) -> Part:
    """Attach a dataset's class names to its labels, since it may number its classes differently from the model.

    This applies only to datasets of raw images, audio or tagged words.
    """
    if not isinstance(part.rows, datasets.Dataset | datasets.IterableDataset):
        return part
    features: Row = part.rows.features or {}
    class_names = {}
    for column, feature in features.items():
        element = getattr(feature, "feature", feature)  # Tags are lists of classes.
        if isinstance(element, datasets.ClassLabel):
            class_names[column] = tuple(element.names)
    is_raw = not {"tokens", *media.MEDIA_COLUMNS}.isdisjoint(features) and "input_ids" not in features
    return map_rows(part, partial(_attach_class_names, class_names)) if class_names and is_raw else part


def _attach_class_names(class_names: Mapping[str, tuple[str, ...]], row: Row) -> Row:
    def attach(value: object, column: str) -> object:
        return ClassIndex(value, class_names[column]) if type(value) is int else value

    fields = dict(row)
    for column in class_names.keys() & row.keys():
        if isinstance(row[column], list):
            fields[column] = [attach(value, column) for value in row[column]]
        else:
            fields[column] = attach(row[column], column)
    return fields

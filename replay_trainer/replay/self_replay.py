"""The starting model writes its own replay rows: documents, or prompts and their answers."""

import copy
import json
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import count, islice
from statistics import median
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from replay_trainer.config.replay import SelfReplaySettings
from replay_trainer.data.columns import Fields, Row
from replay_trainer.data.layouts import standard_row
from replay_trainer.data.loading import load_unsplit_parts
from replay_trainer.data.overlap import OverlapIndex
from replay_trainer.data.rows import each_row, is_stream, locate_errors
from replay_trainer.data.tokenizing import Encoder, checked_turns
from replay_trainer.data.turns import Messages
from replay_trainer.inference.thoughts import has_thought, open_thought
from replay_trainer.replay.sampling import Sample, Sampler

_MAX_PROMPT_TOKENS = 48
_MAX_STREAMED_PROMPTS = 100_000
_MAX_OPENING_CHARS = 16  # Characters, for scripts without spaces.
_MIN_ROW_TOKENS = 48
_MAX_ROW_TOKENS = 128
_MAX_ATTEMPTS_PER_ROW = 3
_OVERSAMPLING = 1.1  # Generate a few more rows than are missing, since some will be rejected.
# Prose, code and tables compress to between a third and two thirds. Repetitive text compresses far more.
_MIN_COMPRESSION_RATIO = 0.2
NEAR_LENGTH_DIVISOR = 2
_ROLE_BY_COLUMN = {"prompt": "user", "messages": "user", "completion": "assistant"}  # For columns of plain text.
_PLAIN_PER_PREFIXED = 3  # Answers with no forced first token, for each that has one.
_PLACEHOLDER = "\ue000"
_VERBATIM = "verbatim"  # The column that holds an answer with a thought, until `unify_format` runs.


class Seed(NamedTuple):
    """The starting point of one generated row.

    Attributes:
        number: The row's position in the sequence of seeds. It seeds the row's random numbers.
        start: The first words of a document or prompt, or a whole prompt that the user gave.
    """

    number: int
    topic: str
    start: str | Messages


class Exchange(NamedTuple):
    """The first user turn and the first assistant turn of a training row."""

    prompt: str
    answer: str


def load_prompts(data: object) -> list[str | Messages]:
    """Load `self_replay_prompts`: strings, or rows with a `prompt`, `messages` or `text`, minus any answer."""
    if isinstance(data, list | tuple) and data and all(isinstance(entry, str) for entry in data):
        data = data if all(map(os.path.exists, data)) else [{"prompt": text} for text in data]
    prompts = []
    for part in load_unsplit_parts(data, "self_replay_prompts"):
        for index, row in enumerate(
            islice(each_row(part.rows), _MAX_STREAMED_PROMPTS if is_stream(part.rows) else None)
        ):
            with locate_errors(part.where(index)):
                prompts.append(_prompt_of(standard_row(row)))
    return prompts


def _prompt_of(row: Row) -> str | Messages:
    columns = [name for name in ("prompt", "messages", "text") if isinstance(row, Mapping) and row.get(name)]
    if not columns:
        raise ValueError("the row needs a 'prompt', 'messages' or 'text' for the model to answer.")
    prompt = checked_turns(row[columns[0]], columns[0])
    prompt = prompt[:-1] if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" else prompt
    if not prompt:
        raise ValueError("'messages' has only the assistant's turn, so there is nothing to answer.")
    is_one_question = isinstance(prompt, list) and [turn["role"] for turn in prompt] == ["user"]
    return prompt[0]["content"] if is_one_question else prompt


def first_exchanges(rows: Iterable[Row]) -> list[Exchange]:
    """Return the first prompt and answer of each row. Rows without a prompt are skipped."""
    exchanges = []
    for row in rows:
        if not isinstance(row, Mapping):
            continue
        turns: Messages = []
        for column, role in _ROLE_BY_COLUMN.items():
            content = row.get(column) or []
            turns += [{"role": role, "content": content}] if isinstance(content, str) else content
        prompt = _first_turn_text("user", turns)
        if prompt.strip():
            exchanges.append(Exchange(prompt, _first_turn_text("assistant", turns)))
    return exchanges


def _first_turn_text(role: str, turns: Messages) -> str:
    content = next((turn.get("content") for turn in turns if turn["role"] == role), "")
    return content if isinstance(content, str) else ""


def generated_row_length(labelled: float) -> int:
    """Return the length in tokens for generated rows, given the typical labelled tokens of a new row."""
    return int(min(max(labelled, _MIN_ROW_TOKENS), _MAX_ROW_TOKENS))


class SelfReplayWriter:
    """Generates replay rows with a model.

    Row n depends only on the seed and on n, so asking for more rows extends the same sequence.

    Args:
        prompts: Prompts for the model to answer. If None, it continues the built-in openings in `openings.json`.
    """

    def __init__(
        self, encoder: Encoder, config: SelfReplaySettings, prompts: list[str | Messages] | None, seed: int
    ) -> None:
        self.encoder = encoder
        self.prompts = prompts
        self.seed = seed
        self.length: int = config.value_of("self_replay_length")
        if encoder.kind == "other":
            raise ValueError("Self-replay needs a model that generates text. Pass replay data, or use lwf_weight.")
        if encoder.kind == "seq2seq" and not prompts:
            raise ValueError("A sequence-to-sequence model cannot write its own inputs. Set self_replay_prompts.")
        wanted = config.self_replay_format
        self.is_chat = bool(encoder.tokenizer.chat_template) if wanted is None else wanted == "chat"
        if self.is_chat and not encoder.has_chat_template:
            raise ValueError("self_replay_format='chat' needs a tokenizer with a chat template. Use 'text'.")
        if not self.is_chat and not all(isinstance(prompt, str) for prompt in prompts or ()):
            raise ValueError("self_replay_prompts has conversations, which need a chat template. Give plain text.")
        if encoder.max_length:
            self.length = min(self.length, encoder.max_length // 2)
        self.prompt_length = min(self.length, _MAX_PROMPT_TOKENS)
        self.prefixes: Sequence[str] = [""]  # What the answers are made to begin with, in rotation.
        self.dropped: Counter[str] = Counter()  # Shared with the writers made from this one.
        built_in = json.loads(files("replay_trainer.replay").joinpath("openings.json").read_bytes())
        self.topics: dict[str, list[str]] = built_in["chat" if self.is_chat else "text"]

    def with_task_prefixes(self, examples: Sequence[Exchange]) -> "SelfReplayWriter":
        """Return a writer that begins a quarter of its answers with the first token of a training answer.

        A fine-tuned model slips into the training format most easily after that token, so those answers need the KL
        most. Use them with a KL alone: the ordinary loss would teach the model to begin that way.
        """
        tokenizer = self.encoder.tokenizer
        answers = tokenizer([example.answer[:100] for example in examples], add_special_tokens=False)["input_ids"]
        prefixes = []
        for ids in answers:
            prefixes += [""] * _PLAIN_PER_PREFIXED
            prefixes.append(str(tokenizer.decode(ids[:1], skip_special_tokens=True)))
        writer = copy.copy(self)
        writer.prefixes = prefixes
        return writer

    def near(self, examples: Sequence[Exchange]) -> "SelfReplayWriter":
        """Return a writer whose prompts begin with the first word or two of a training prompt.

        They resemble the training prompts in form and length, but seldom in subject. Their answers are half as long,
        since the first tokens decide whether an answer is in the training format.
        """
        prompts = [example.prompt for example in examples]
        openings = [" ".join(text.split()[: 1 + index % 2])[:_MAX_OPENING_CHARS] for index, text in enumerate(prompts)]
        typical_length = median(len(self.encoder.tokenizer(text[:2000])["input_ids"]) for text in prompts)
        writer = copy.copy(self)
        writer.topics = {"near": openings}
        writer.prompts = None
        writer.length = max(self.length // NEAR_LENGTH_DIVISOR, 1)
        writer.prompt_length = int(min(max(2 * typical_length, writer.length), self.length))
        return writer

    def write(self, wanted: int, sampler: Sampler, held_out: OverlapIndex | None, show_progress: bool) -> list[Fields]:
        """Return up to `wanted` rows. Empty, repetitive and duplicate rows are counted in `dropped` and replaced.

        Args:
            held_out: The retention items. Rows that resemble one are replaced too.
        """
        rows: dict[str, Fields] = {}
        seeds = islice(self._seeds(), _MAX_ATTEMPTS_PER_ROW * wanted)
        with tqdm(
            desc="Writing replay rows", total=wanted, unit=" rows", disable=not show_progress, leave=False
        ) as bar:
            while True:
                chunk_size = min(sampler.rows_at_once, math.ceil(_OVERSAMPLING * (wanted - len(rows))))
                chunk = list(islice(seeds, chunk_size))
                if not chunk:
                    break
                for row in self._generate_rows(chunk, sampler):
                    key = json.dumps([value for name, value in row.items() if name != "topic"])
                    reason = "duplicate" if key in rows else _rejection_reason(row, held_out)
                    if reason:
                        self.dropped[reason] += 1
                    elif len(rows) < wanted:
                        rows[key] = row
                        bar.update()
        if not rows:
            raise ValueError(
                f"The model wrote no usable replay row: {dict(self.dropped)}. Try another self_replay_temperature or "
                "self_replay_format, or other self_replay_prompts."
            )
        return unify_format(list(rows.values()), self.encoder)

    def _seeds(self) -> Iterator[Seed]:
        """Yield seeds without end, going through all the openings or prompts in a new random order each epoch."""
        topics: Mapping[str, Sequence[str | Messages]] = {"yours": self.prompts} if self.prompts else self.topics
        starts = [(topic, start) for topic, openings in topics.items() for start in openings]
        for epoch in count():
            for position, index in enumerate(np.random.default_rng([self.seed, epoch]).permutation(len(starts))):
                yield Seed(epoch * len(starts) + position, *starts[index])

    def _generate_rows(self, seeds: Sequence[Seed], sampler: Sampler) -> list[Fields]:
        if not (self.is_chat or self.prompts):
            contexts = [self.encoder.prompt_ids(seed.start) for seed in seeds]
            texts = sampler.sample(contexts, [(self.seed, seed.number, 0) for seed in seeds], self.length)
            return [
                {"text": f"{seed.start}{sample.text}", "topic": seed.topic}
                for seed, sample in zip(seeds, texts, strict=True)
            ]
        prompts = [seed.start for seed in seeds] if self.prompts else self._generate_prompts(seeds, sampler)
        if self.is_chat:
            prompts = [
                [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt for prompt in prompts
            ]
        prefixes = [self.prefixes[seed.number % len(self.prefixes)] for seed in seeds]
        prefix_ids = self.encoder.tokenizer(prefixes, add_special_tokens=False)["input_ids"]
        contexts = [self.encoder.prompt_ids(prompt) + ids for prompt, ids in zip(prompts, prefix_ids, strict=True)]
        if self.encoder.max_length:  # Truncate on the left, to leave room for the answer.
            contexts = [ids[self.length - self.encoder.max_length :] for ids in contexts]
        samples = sampler.sample(contexts, [(self.seed, seed.number, 1) for seed in seeds], self.length)
        answers = [sample._replace(text=prefix + sample.text) for prefix, sample in zip(prefixes, samples, strict=True)]
        rows = []
        for seed, prompt, context, sample in zip(seeds, prompts, contexts, answers, strict=True):
            thinks = self.is_chat and (has_thought(sample.text) or open_thought(self.encoder.tokenizer, context))
            answer = sample.text if thinks else _trim_to_sentence(sample)
            completion = [{"role": "assistant", "content": answer.strip()}] if self.is_chat else answer
            rows.append({"prompt": prompt, "completion": completion, "topic": seed.topic})
            if thinks:
                rows[-1][_VERBATIM] = answer if sample.is_cut else answer + _end_of_turn(self.encoder)
        return rows

    def _generate_prompts(self, seeds: Sequence[Seed], sampler: Sampler) -> list[str | Messages]:
        """Generate user prompts by having a chat model continue the user's turn (Xu et al., arXiv:2406.08464)."""
        tokenizer = self.encoder.tokenizer
        template = tokenizer.apply_chat_template([{"role": "user", "content": _PLACEHOLDER}], tokenize=False)
        before, _, after = str(template).partition(_PLACEHOLDER)
        contexts = [tokenizer(f"{before}{seed.start}", add_special_tokens=False)["input_ids"] for seed in seeds]
        random_seeds = [(self.seed, seed.number, 0) for seed in seeds]
        # Some templates close the user's turn with another token than the assistant's.
        closing = tokenizer(after, add_special_tokens=False)["input_ids"][:1] if after[:1].strip() else []
        samples = sampler.sample(contexts, random_seeds, self.prompt_length, closing)
        return [f"{seed.start}{_trim_to_question(sample)}".strip() for seed, sample in zip(seeds, samples, strict=True)]


def unify_format(rows: list[Fields], encoder: Encoder) -> list[Fields]:
    """Return the rows unchanged, or all as `segments` if any answer has a thought.

    Segments hold exactly what the model wrote. A chat template would end the turn where the length limit cut a thought
    off, and some templates drop thoughts altogether.
    """
    if not any(_VERBATIM in row or "segments" in row for row in rows):
        return rows

    def as_segments(row: Fields) -> Fields:
        asked = encoder.template.text(encoder.template.complete(row["prompt"]), to_answer=True)
        answer = row.get(_VERBATIM) or row["completion"][0]["content"] + _end_of_turn(encoder)
        return {"segments": [{"text": asked, "label": False}, {"text": answer, "label": True}], "topic": row["topic"]}

    return [row if "segments" in row else as_segments(row) for row in rows]


def _end_of_turn(encoder: Encoder) -> str:
    if encoder.end_of_turn is None:
        return str(encoder.tokenizer.eos_token or "")
    return str(encoder.tokenizer.decode([encoder.end_of_turn]))


def _trim_to_question(sample: Sample) -> str:
    """Trim a cut-off prompt at its first question mark, since the model has often begun to answer it."""
    end = sample.is_cut and re.search(r"[?\uff1f]", sample.text)
    return sample.text[: end.end()] if end else _trim_to_sentence(sample)


def _trim_to_sentence(sample: Sample) -> str:
    """Trim a cut-off sample to its last complete sentence, if that keeps more than half of it.

    An end token will follow the text, and should not teach the model to stop in the middle of a sentence.
    """
    ends = [match.end() for match in re.finditer(r"[.!?](?=\s)|[\n\u3002]", sample.text)] if sample.is_cut else []
    return sample.text[: ends[-1]] if ends and 2 * ends[-1] > len(sample.text) else sample.text


def _rejection_reason(row: Fields, held_out: OverlapIndex | None) -> str | None:
    """Return why a generated row is unusable, or None if it is usable."""
    texts = [row[column] for column in ("text", "prompt", "completion") if column in row]
    texts = [text if isinstance(text, str) else str(text[-1].get("content")) for text in texts]
    if not all(text.strip() for text in texts):
        return "empty"
    written = texts[-1].encode()
    if len(zlib.compress(written)) < _MIN_COMPRESSION_RATIO * len(written):
        return "repetitive"
    return "like a retention item" if held_out and held_out.resembles(row) else None

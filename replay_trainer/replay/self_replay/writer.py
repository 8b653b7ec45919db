"""Has a model write replay rows. A row holds exactly the tokens that the model was given and those that it wrote."""

import copy
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import jinja2
from tqdm.auto import tqdm

from replay_trainer.config.replay import SelfReplaySettings
from replay_trainer.data.columns import Fields
from replay_trainer.data.overlap import OverlapIndex
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.data.turns import Messages
from replay_trainer.evaluate.checks import is_refusal
from replay_trainer.inference.thoughts import decode_answer, has_closing, may_think, open_thought, thought_of
from replay_trainer.replay.self_replay import seeds as seeding
from replay_trainer.replay.self_replay.given_prompts import Exchange
from replay_trainer.replay.self_replay.sampling import Request, Sample, Sampler
from replay_trainer.replay.self_replay.seeds import Seed

_MIN_PROMPT_TOKENS, _MAX_PROMPT_TOKENS = 8, 32
_MAX_OPENING_CHARS = 16  # Characters, for scripts without spaces.
_MIN_ROW_TOKENS = 48
_MAX_ROW_TOKENS = 128
_SHORT_ANSWER_TOKENS = 4  # Enough to show whether an answer is in the training format.
_FIRST_ANSWER_TOKENS = 24  # Of an answer that is only the context of a second turn.
# Factors on the length. A thought must be long enough to close, or nothing would protect that.
_LONG_ANSWER_FACTOR = 4
_LONG_THOUGHT_FACTOR = 16
_MAX_ATTEMPTS_PER_ROW = 3
# Some rows will be rejected, and a second round takes as long as its longest row. So a few more are generated.
_OVERSAMPLING = 1.1
_SPARE_ROWS = 2
# Prose, code and tables compress to between a third and two thirds. Repetitive text compresses far more.
_MIN_COMPRESSION_RATIO = 0.2
_PLAIN_PER_PREFIXED = 3  # Answers with no forced first token, for each that has one.
_PLACEHOLDER = "\ue000"


def generated_row_length(labelled: float) -> int:
    """Return the length in tokens for generated rows, given the typical labelled tokens of a new row."""
    return int(min(max(labelled, _MIN_ROW_TOKENS), _MAX_ROW_TOKENS))


@dataclass(frozen=True)
class _Written:
    """A row before it is accepted: the model wrote `ids` after `context`, which is `prompt` in tokens."""

    seed: Seed
    prompt: str | Messages
    context: list[int]
    ids: list[int]


class SelfReplayWriter:
    """Generates replay rows with a model.

    Row n depends only on the seed and on n, so asking for more rows extends the same sequence.

    Args:
        prompts: Prompts for the model to answer. If None, it starts from the built-in ones.
        scope: With `"everywhere"`, a chat model's rows leave out the wording of its answers, which is meant to change.
    """

    def __init__(
        self,
        encoder: Encoder,
        config: SelfReplaySettings,
        prompts: Sequence[str | Messages] | None,
        seed: int,
        scope: str | None = None,
    ) -> None:
        self.encoder = encoder
        self.prompts = prompts
        self.seed = seed
        self.length: int = config.value_of("self_replay_length")
        if encoder.kind == "other":
            raise ValueError("Self-replay needs a model that generates text. Pass replay data, or use lwf_weight.")
        if encoder.kind == "seq2seq" and not prompts:
            if "input_ids" not in encoder.inputs:
                raise ValueError("Self-replay needs a model that takes text. Pass replay data, or use lwf_weight.")
            self.prompts = seeding.built_in_prompts()["general"]
        wanted = config.self_replay_format
        self.is_chat = encoder.kind == "causal" and encoder.has_chat_template if wanted is None else wanted == "chat"
        if self.is_chat and not encoder.has_chat_template:
            raise ValueError("self_replay_format='chat' needs a tokenizer with a chat template. Use 'text'.")
        if not self.is_chat and not all(isinstance(prompt, str) for prompt in prompts or ()):
            raise ValueError("self_replay_prompts has conversations, which need a chat template. Give plain text.")
        self._keeps_wording = scope != "everywhere"
        self._thinks = self.is_chat and may_think(encoder.tokenizer)
        self._prefixes: list[list[int]] = [[]]  # What the answers are made to begin with, in rotation.
        self._near_openings: list[tuple[str, int]] = []
        self._task_words: set[str] = set()
        self.dropped: Counter[str] = Counter()  # Shared with the writers made from this one.

    def with_task_prefixes(self, examples: Sequence[Exchange]) -> "SelfReplayWriter":
        """Return a writer that begins a quarter of its answers with the first token of a training answer.

        A fine-tuned model slips into the training format most easily after that token, so those answers need the KL
        most. Use them with a KL alone: the ordinary loss would teach the model to begin that way.
        """
        answers = self.encoder.tokenizer([example.answer[:100] for example in examples], add_special_tokens=False)
        writer = copy.copy(self)
        writer._prefixes = []
        for ids in answers["input_ids"]:
            writer._prefixes += [[]] * _PLAIN_PER_PREFIXED + [ids[:1]]
        return writer

    def near(self, examples: Sequence[Exchange]) -> "SelfReplayWriter":
        """Return a writer whose prompts resemble the training prompts in form, but seldom in subject.

        Its answers are short, since the first tokens decide whether an answer is in the training format.
        """
        writer = copy.copy(self)
        writer._task_words = {word for one in examples for word in re.findall(r"\w+", one.prompt[:2000].lower())}
        writer._near_openings = []
        for index, example in enumerate(examples):
            opening = " ".join(example.prompt.split()[: 1 + index % 2])[:_MAX_OPENING_CHARS]
            tokens = len(self.encoder.tokenizer(example.prompt[:2000])["input_ids"])
            writer._near_openings.append((opening, min(max(tokens, _MIN_PROMPT_TOKENS), self.length)))
        return writer

    def write(self, wanted: int, sampler: Sampler, held_out: OverlapIndex | None, show_progress: bool) -> list[Fields]:
        """Return up to `wanted` rows of `segments`. Those that are unusable are counted in `dropped` and replaced.

        Args:
            held_out: The retention items. Rows that resemble one are unusable.
        """
        rows: dict[str, Fields] = {}
        self._has_called_a_tool = False
        seeds = islice(self._seeds(), _MAX_ATTEMPTS_PER_ROW * wanted)
        # Short rows end first, so the estimate is from the average speed.
        bar = tqdm(
            desc="Writing replay rows", total=wanted, unit=" rows", disable=not show_progress, leave=False, smoothing=0
        )

        def advance() -> None:
            bar.update(min(sampler.ranks.count, wanted - bar.n))

        with bar:
            while len(rows) < wanted:
                count = math.ceil(_OVERSAMPLING * (wanted - len(rows))) + _SPARE_ROWS
                if not (chunk := list(islice(seeds, min(count, sampler.rows_at_once)))):
                    break
                for written in self._generate(chunk, sampler, advance):
                    key = json.dumps([written.context, written.ids])
                    reason = "duplicate" if key in rows else self._rejection_reason(written, held_out)
                    if reason:
                        self.dropped[reason] += 1
                    elif len(rows) < wanted:
                        rows[key] = self._as_row(written)
                bar.update(len(rows) - bar.n)  # Rejected rows come off the count, and cached ones are added.
        if not rows:
            raise ValueError(
                f"The model wrote no usable replay row: {dict(self.dropped)}. Try another self_replay_temperature or "
                "self_replay_format, or other self_replay_prompts. To train without protection, set replay_ratio=0."
            )
        return list(rows.values())

    def _seeds(self) -> Iterator[Seed]:
        if self._near_openings:
            return seeding.seeds_near(self._near_openings, self._task_words, self.seed, self._can_do("tools"))
        if self.prompts:
            return seeding.seeds_for_prompts(self.prompts, self.seed)
        if not self.is_chat:
            return seeding.built_in_seeds({"documents": 1}, self.seed)
        shares = seeding.TASK_SCOPE if self._keeps_wording else seeding.EVERYWHERE_SCOPE
        return seeding.built_in_seeds({kind: share for kind, share in shares.items() if self._can_do(kind)}, self.seed)

    def _can_do(self, kind: str) -> bool:
        """Return whether the chat template has a place for all that this kind of row holds."""
        if kind == "thoughts":
            return self._thinks
        if kind not in ("tools", "system prompts", "turns"):
            return True
        seed = next(seeding.built_in_seeds({kind: 1}, 0))
        turns = self._turns(seed, "?", first_answer="!")
        mark = seed.tools[0]["function"]["name"] if seed.tools else seed.system or "!"
        with suppress(ValueError, jinja2.TemplateError):
            return mark in self.encoder.template.for_row({"tools": list(seed.tools)}).text(turns, to_answer=True)
        return False

    # Generating

    def _generate(self, seeds: Sequence[Seed], sampler: Sampler, on_finished: Callable[[], object]) -> list[_Written]:
        """Have the model complete the prompts, answer any first turns, and then write each row's last part."""
        to_complete = [seed for seed in seeds if seed.prompt is None and seed.kind != "documents"]
        completed = dict(zip((seed.number for seed in to_complete), self._complete(to_complete, sampler), strict=True))
        written = {number: found for number, found in completed.items() if found.seed.kind == "prompts"}
        seeds_left = [
            replace(seed, prompt=completed[seed.number].prompt) if seed.number in completed else seed
            for seed in seeds
            if seed.number not in written
        ]
        prompts = self._whole_prompts(seeds_left, sampler)
        prefixes = [self._prefix(seed) for seed in seeds_left]
        requests = [
            self._request(seed, self._context(seed, prompt) + prefix, self._answer_limit(seed), stage=2)
            for seed, prompt, prefix in zip(seeds_left, prompts, prefixes, strict=True)
        ]
        samples = sampler.sample(requests, self._turn_ends, on_finished)
        for seed, prompt, prefix, request, sample in zip(seeds_left, prompts, prefixes, requests, samples, strict=True):
            # The prefix is labelled, since the KL at an answer's first position matters most.
            context = request.context[: len(request.context) - len(prefix)]
            written[seed.number] = _Written(seed, prompt, context, prefix + sample.ids)
        return [written[seed.number] for seed in seeds]

    def _request(self, seed: Seed, context: list[int], limit: int, stage: int) -> Request:
        """Return a request that fits the encoder's `max_length`. If need be, the context loses its start."""
        if most := self.encoder.max_length:
            limit = min(limit, max(most - len(context), most // 2))
            context = context[limit - most :]
        return Request(context, limit, (self.seed, seed.number, stage, bool(self._near_openings)))

    @property
    def _turn_ends(self) -> list[int]:
        return [self.encoder.end_of_turn] if self.is_chat and self.encoder.end_of_turn is not None else []

    def _complete(self, seeds: Sequence[Seed], sampler: Sampler) -> list[_Written]:
        """Write prompts by having the model continue the user's turn (Xu et al., arXiv:2406.08464)."""
        if not seeds:
            return []
        tokenizer = self.encoder.tokenizer
        before = ""
        closing: list[int] = []
        if self.is_chat:
            text = self.encoder.template.text([{"role": "user", "content": _PLACEHOLDER}])
            before, _, after = text.partition(_PLACEHOLDER)
            # Some templates close the user's turn with another token than the assistant's.
            closing = tokenizer(after, add_special_tokens=False)["input_ids"][:1] if after[:1].strip() else []
        requests = []
        for seed in seeds:
            context = tokenizer(before + seed.opening, add_special_tokens=not self.is_chat)["input_ids"]
            limit = seed.prompt_tokens or min(self.length, _MAX_PROMPT_TOKENS)
            requests.append(self._request(seed, context or [self.encoder.start_token], limit, stage=0))
        found = []
        for seed, request, sample in zip(seeds, requests, sampler.sample(requests, closing), strict=True):
            prompt = (seed.opening + _trim_prompt(self._continuation(request.context, sample), sample.is_cut)).strip()
            if seed.is_casual:
                prompt = seeding.casually(prompt)
            found.append(_Written(seed, prompt, request.context, sample.ids))
        return found

    def _continuation(self, context: list[int], sample: Sample) -> str:
        """Return the sample's text. Alone, its tokens would lose their leading space under some tokenizers."""
        ids = sample.ids if sample.is_cut else sample.ids[:-1]
        before, whole = (self._decode(context[-4:] + added, skip_special_tokens=True) for added in ([], ids))
        return whole[len(before) :].rstrip("\ufffd")

    def _whole_prompts(self, seeds: Sequence[Seed], sampler: Sampler) -> list[str | Messages]:
        """Return what each seed's last part follows. For that, the model answers the first of two turns."""
        twice = [seed for seed in seeds if seed.follow_up]
        requests = [
            self._request(seed, self._context(seed, self._turns(seed, str(seed.prompt))), _FIRST_ANSWER_TOKENS, stage=1)
            for seed in twice
        ]
        first_answers = {}
        for seed, request, sample in zip(twice, requests, sampler.sample(requests, self._turn_ends), strict=True):
            answer = self._answer_text(request.context, sample.ids)
            # A model that thinks has not begun its answer by then.
            first_answers[seed.number] = (_trim_to_sentence(answer) if sample.is_cut else answer).strip() or "Sure."
        prompts: list[str | Messages] = []
        for seed in seeds:
            if self.is_chat and isinstance(seed.prompt, str):
                prompts.append(self._turns(seed, seed.prompt, first_answers.get(seed.number)))
            else:
                prompts.append(seed.opening if seed.prompt is None else seed.prompt)
        return prompts

    @staticmethod
    def _turns(seed: Seed, prompt: str, first_answer: str | None = None) -> Messages:
        turns: Messages = [{"role": "system", "content": seed.system}] if seed.system else []
        turns.append({"role": "user", "content": f"{prompt} {seed.constraint}" if seed.constraint else prompt})
        if seed.follow_up and first_answer:
            turns += [{"role": "assistant", "content": first_answer}, {"role": "user", "content": seed.follow_up}]
        return turns

    def _context(self, seed: Seed, prompt: str | Messages) -> list[int]:
        return self.encoder.prompt_ids(prompt, {"tools": list(seed.tools)})

    def _prefix(self, seed: Seed) -> list[int]:
        return self._prefixes[seed.number % len(self._prefixes)] if seed.kind == "answers" else []

    def _answer_limit(self, seed: Seed) -> int:
        if seed.kind == "near":
            return min(_SHORT_ANSWER_TOKENS, self.length)
        if seed.kind == "refusals" and not self._thinks:
            return min(_FIRST_ANSWER_TOKENS, self.length)
        # A model that thinks calls a tool or refuses only after its thought.
        if self._thinks and seed.kind in ("long answers", "thoughts", "tools", "refusals"):
            return _LONG_THOUGHT_FACTOR * self.length
        return _LONG_ANSWER_FACTOR * self.length if seed.kind == "long answers" else self.length

    # Accepting

    def _decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return str(self.encoder.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def _opens_thought(self, context: list[int]) -> bool:
        return self.is_chat and bool(open_thought(self.encoder.tokenizer, context))

    def _answer_text(self, context: list[int], ids: list[int]) -> str:
        return decode_answer(self.encoder.tokenizer, ids, self._opens_thought(context))

    def _rejection_reason(self, written: _Written, held_out: OverlapIndex | None) -> str | None:
        """Return why a row is unusable, or None if it is usable."""
        seed, prompt = written.seed, written.prompt
        text = self._decode(written.ids, skip_special_tokens=True)
        if not text.strip() or (isinstance(prompt, list) and not prompt[-1].get("content")):
            return "empty"
        if len(zlib.compress(text.encode())) < _MIN_COMPRESSION_RATIO * len(text.encode()):
            return "repetitive"
        answer = self._answer_text(written.context, written.ids)
        if seed.kind == "refusals" and not is_refusal(answer):
            return "not refused"
        if seed.kind == "thoughts" and not thought_of(self._decode(written.ids), self._opens_thought(written.context)):
            return "no thought"
        if any(tool["function"]["name"] in answer for tool in seed.tools):
            self._has_called_a_tool = True
        elif seed.kind == "tools" and not (self._keeps_wording and self._has_called_a_tool):
            return "no tool call"  # These are the longest rows, and a model that never calls a tool has none to lose.
        row: Fields = {"prompt": prompt, "completion": answer}
        if seed.kind in ("documents", "prompts"):
            row = {"text": seed.opening + self._continuation(written.context, Sample(written.ids, is_cut=True))}
        return "like a retention item" if held_out and held_out.resembles(row) else None

    def _as_row(self, written: _Written) -> Fields:
        ids = written.ids
        if written.seed.kind == "thoughts":
            ends = (end for end in range(1, len(ids)) if has_closing(self._decode(ids[max(end - 12, 0) : end])))
            ids = ids[: next(ends, None)]
        parts = ((written.context, False), (ids, True))
        segments = [{"text": self._decode(part), "label": label, "ids": part} for part, label in parts]
        return {"segments": segments, "topic": written.seed.topic}


def _trim_prompt(text: str, is_cut: bool) -> str:
    """Trim a cut-off prompt at its first question mark, since the model has often begun to answer it."""
    if not is_cut:
        return text
    end = re.search(r"[?\uff1f]", text)
    return text[: end.end()] if end else _trim_to_sentence(text)


def _trim_to_sentence(text: str) -> str:
    """Trim text to its last complete sentence, if that keeps more than a third of it."""
    ends = [match.end() for match in re.finditer(r"[.!?](?=\s)|[\n\u3002]", text)]
    return text[: ends[-1]] if ends and 3 * ends[-1] > len(text) else text

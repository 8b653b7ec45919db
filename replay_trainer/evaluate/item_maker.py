"""Turns a retention row into an item: what to ask the model, and how to score its answers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from replay_trainer.data.columns import Row, check_size
from replay_trainer.data.layouts import CHECK_COLUMNS, standard_row, to_trl_format
from replay_trainer.data.media import described, in_words
from replay_trainer.data.processing import Collated, merged
from replay_trainer.data.sources import Collator
from replay_trainer.data.standardizing import IgnoredColumns, used_columns
from replay_trainer.data.tokenizing import checked_turns, is_raw
from replay_trainer.data.turns import Messages
from replay_trainer.evaluate import checks, corpus, tool_checks
from replay_trainer.evaluate.drift import drift_item
from replay_trainer.evaluate.item import ERROR_RATES, Item
from replay_trainer.evaluate.lm_eval_tasks import Conversation, TaskItem, token_limit
from replay_trainer.evaluate.prompts import PromptEncoder
from replay_trainer.evaluate.public_benchmarks import BenchmarkDocument
from replay_trainer.evaluate.row_settings import choice_index, chosen_metric, generation_limit
from replay_trainer.evaluate.slices import Slice, suite_of
from replay_trainer.evaluate.standard_suite import LIKELIHOOD, THOUGHT_TOKENS, Question
from replay_trainer.inference.features import FeatureMaker, Features, collated, likelihoods, loss_requests
from replay_trainer.inference.requests import Answer, Batched, Forward, Request

_REFERENCE_FREE_METRICS = ("drift", "refusal", "non_refusal", "regex", "valid_json", "json_schema")
_TOOL_CALL_TOKENS = 192


@dataclass(frozen=True)
class ItemMaker(PromptEncoder):
    """Makes the items for one model's tokenizer.

    Attributes:
        features: Turns a row that is not raw text into unbatched model inputs.
        max_new_tokens: The generation limit for rows and slices that set none.
        is_collated: Returns whether the user's own collator reads a row, whatever its columns are called.
        batch_collator: The collator to use if the loss couples the rows of a batch, as a contrastive loss does.
        is_beside_server: Whether either of the compared models is served.
    """

    features: FeatureMaker
    max_new_tokens: int
    is_collated: Callable[[Row], bool] = lambda row: False
    batch_collator: Collator | None = None
    is_beside_server: bool = False

    @property
    def couples_rows(self) -> bool:
        return self.batch_collator is not None or self.encoder.is_contrastive

    def _has_media(self, row: Row, settings: Slice) -> bool:
        """Return whether the row has media for the processor to encode, rather than for the user's collator.

        A user's collator can produce the inputs for a loss or a classification, but not a prompt to answer.
        """
        if not self.processing.claims(row):
            return False
        metric = chosen_metric(row, settings, False)
        is_for_collator = metric in (None, "loss") or (metric == "accuracy" and self.encoder.kind == "other")
        return not (is_for_collator and self.is_collated(row))

    def make_batch_item(self, rows: list[Row], settings: Slice) -> Item:
        """Return one loss item for a batch of rows whose loss couples them."""
        if str(rows[0].get("metric") or settings.metric or "loss").strip().lower() != "loss":
            raise ValueError("the loss couples a batch's rows, so only 'loss' can score them. Remove the metric.")
        collator = (
            self.processing if self._has_media(rows[0], settings) else self.batch_collator or self._stack_features
        )
        return Item("loss", [Batched(collated(collator, rows), len(rows))], _summed_loss)

    def _stack_features(self, rows: list[Row]) -> Collated:
        features = [{name: value[None] for name, value in self.features(row).items()} for row in rows]
        return Collated(merged(features), return_loss=True)

    def _is_chat(self, settings: Slice) -> bool:
        return self.encoder.has_chat_template and settings.chat is not False

    def why_left_out(self, settings: Slice) -> str | None:
        """Return what a slice of the standard suite needs and the model lacks, or None if it can be scored."""
        if not suite_of(settings.data):
            return None
        if self.encoder.kind == "other":
            raise ValueError("The standard suite is for models that write text. Give this one rows of its own task.")
        if settings.metric is not None:
            raise ValueError("The standard suite's items have their own checks. Remove the metric.")
        question = settings.data.rows[0]["task_item"]
        if question.needs_chat and not self._is_chat(settings):
            return "a chat template"
        if question.tools and not self.takes_tools:
            return "a chat template with tools"
        if question.uses_likelihoods and self.is_beside_server:
            return "likelihoods, which a server may not give"
        return None

    def laid_out(self, row: Row, settings: Slice) -> Row:
        """Return the row converted to the standard columns."""
        is_loss = isinstance(row, Mapping) and str(row.get("metric") or settings.metric).strip().lower() == "loss"
        if self._has_media(row, settings):
            return self.processing.laid_out(row, self._is_chat(settings), answers=is_loss)
        if self.encoder.kind == "other" or self.is_collated(row):
            return to_trl_format(row, self._is_chat(settings))
        return standard_row(row, self._is_chat(settings), answers=is_loss)

    def make(self, given: Row, settings: Slice, ignored: IgnoredColumns | None = None) -> Item:
        """Return the item for one row. The item has no requests if the row has no labelled tokens.

        Args:
            given: The row, in the user's layout.
            settings: The slice that the row belongs to.
            ignored: Checks the row for columns that would go unused.
        """
        is_chat = self._is_chat(settings)
        built_in = given.get("task_item") if isinstance(given, Mapping) else None
        if isinstance(built_in, Question):
            return self._with_whole_context._suite_item(built_in, settings)
        if isinstance(built_in, BenchmarkDocument):
            item = self._with_whole_context._lm_eval_item(built_in.task_item(is_chat), settings)
            item.requests = [self._with_whole_context.with_room_to_think(one, THOUGHT_TOKENS) for one in item.requests]
            return item
        if self._has_media(given, settings):
            return self._media_item(self.laid_out(given, settings), settings, given)
        if self.processing.claims(given):  # The user's collator reads this row's media.
            features = self.features(given)
            return self._feature_item(
                features, chosen_metric(given, settings, False), described(given), truncated=False
            )
        encoder = self.encoder.for_languages(given)
        if encoder is not self.encoder:
            return replace(self, encoder=encoder).make(given, settings, ignored)
        renamed = to_trl_format(given, is_chat)
        row = self.laid_out(given, settings)
        if not is_raw(row):
            return self._text_item(renamed, settings, renamed)
        check_size(row)
        if ignored and not callable(settings.metric):  # A metric function may read any column.
            ignored.check(row, used_columns(row) | {*CHECK_COLUMNS, "task_item", "ground_truth"})
        return self._text_item(row, settings, {**row, **given, **renamed})

    @cached_property
    def _with_whole_context(self) -> "ItemMaker":
        """The maker for built-in items, which a `max_length` that was chosen for the user's own rows must not cut."""
        return replace(self, encoder=replace(self.encoder, max_length=self.encoder.context))

    def _suite_item(self, question: Question, settings: Slice) -> Item:
        """Return the item for a question of the standard suite."""
        if question.uses_likelihoods:
            if question.choices:
                row = {"choices": list(question.choices), "answer": question.choices.index(question.answers[0])}
                return replace(self._multiple_choice(row, question.text), metric=LIKELIHOOD)
            return replace(self._greedy_match({"answers": list(question.answers)}, question.text), metric=LIKELIHOOD)

        is_chat = self._is_chat(settings)
        prompt = question.messages if is_chat else f"Question: {question.turns[0]}\nAnswer:"
        stop = tuple(settings.stop or (() if is_chat else ("\n",)))
        limit = settings.max_new_tokens or min(question.max_new_tokens, (self.encoder.context or 2**20) // 2)
        row = {"tools": list(question.tools), "ground_truth": list(question.calls)} if question.tools else {}
        request, truncated = self.generation(prompt, limit, stop, row)
        request = self.with_room_to_think(request, THOUGHT_TOKENS) if is_chat else request
        if question.tools:
            item = self._tool_call_item(request, prompt, row)
        else:
            expected = " | ".join(question.answers) or question.check.replace("_", "-")
            item = self._checked_item(question.check, question.text_check(), request, prompt, row, expected)
        must_end = is_chat and not question.check.endswith("refusal")
        return replace(item, metric="accuracy", truncated=truncated, must_end=must_end)

    def _checked_item(
        self, metric: str, check: checks.Check, request: Request, prompt: str | Messages, row: Row, expected: str
    ) -> Item:
        """Return an item that applies `check` to the generated text."""
        return Item(
            metric,
            [request],
            judge=lambda answers: check(_generated_text(answers)),
            show=_generated_text,
            prompt=_prompt_text(prompt),
            expected=expected,
            may_repeat=metric != "non_refusal",
            sees_beneath_style=not metric.endswith("refusal"),
            read_calls=partial(self.read_calls, row) if row.get("tools") and not isinstance(prompt, str) else None,
            context=_earlier_turns(prompt),
        )

    def _tool_call_item(self, request: Request, prompt: str | Messages, row: Row) -> Item:
        """Return an item that is correct if the model calls the right tools, in its own format."""
        if isinstance(prompt, str):
            raise ValueError("the metric 'tool_call' needs a conversation, and a model with a chat template.")
        accepted = tool_checks.accepted_calls(row)
        return Item(
            "tool_call",
            [request],
            judge=lambda answers: tool_checks.calls_match(self.read_calls(row, answers[0]), accepted),
            show=_generated_text,
            prompt=_prompt_text(prompt),
            expected=tool_checks.describe_calls(accepted),
            read_calls=partial(self.read_calls, row),
            context=_earlier_turns(prompt),
        )

    def _media_item(self, row: Row, settings: Slice, full_row: Row) -> Item:
        """Return the item for a row with images or audio. `full_row` has all columns, for a metric function."""
        metric = chosen_metric(row, settings, self.encoder.kind != "other")
        if self.encoder.kind != "other" and metric != "loss":
            return self._prompted_item(row, metric, settings, full_row)
        inputs = self.processing.encode(row)
        if metric in ERROR_RATES and row.get("completion") is not None:  # A CTC model.
            request = Batched(Collated(self.processing.media_inputs(row)), predicts=True)
            decode = self.encoder.tokenizer.decode
            return corpus.error_rate_item(
                str(metric), request, row, lambda found: str(decode(found[0]["predictions"])), "[audio]"
            )
        if self.encoder.kind != "other":
            return Item("loss", [Batched(inputs)], _summed_loss)
        if not metric and "input_ids" in inputs and corpus.has_entity_tags(self._class_names):
            metric = "entity_f1"
        features = {name: value[0] for name, value in inputs.items()}
        words = " ".join(row.get("tokens") or [described(row)])
        return self._feature_item(features, metric, words, truncated=False)

    @property
    def _class_names(self) -> dict[int, str]:
        return {index: name for name, index in self.encoder.label_ids.items()}

    def _text_item(self, row: Row, settings: Slice, full_row: Row) -> Item:
        """Return the item for a row of text or of token ids. `full_row` has all columns, for a metric function."""
        fields = row if isinstance(row, Mapping) else {}
        if isinstance(fields.get("task_item"), TaskItem):
            return self._lm_eval_item(fields["task_item"], settings)
        raw = is_raw(row) or (fields.get("choices") is not None and fields.get("input_ids") is None)
        metric = chosen_metric(fields, settings, raw and self.encoder.kind != "other")
        if not raw:
            return self._feature_item(self.features(row), metric, "", truncated=False)
        if self.encoder.kind == "other":
            encoded, truncated = self.encoder.truncate(self.encoder.encode(row))
            features = {name: torch.as_tensor(value) for name, value in encoded.items()}
            if "labels" not in features:  # A masked language model gets its labels from the collator.
                features = self.features(encoded)
            if "labels" not in features:
                raise ValueError("the row needs a 'label', since this model does not generate.")
            return self._feature_item(features, metric, row["text"], truncated)
        if metric == "loss":
            if settings.chat and isinstance(row.get("prompt"), str) and isinstance(row.get("completion"), str):
                reply = {"role": "assistant", "content": row["completion"].lstrip()}
                row = {**row, "prompt": self._prompt(row, settings), "completion": [reply]}
            requests, truncated = likelihoods([self.encoder.encode(row)], self.encoder)
            ending = self._final_end_of_turn_requests(row, requests[0]) if requests else []
            return Item("loss", requests, _summed_loss, truncated=truncated, ending=ending)
        return self._prompted_item(row, metric, settings, full_row)

    def _prompted_item(self, row: Row, metric: object, settings: Slice, full_row: Row) -> Item:
        """Return the item for a row that is scored on the model's answer to a prompt."""
        if metric == "entity_f1":
            raise ValueError("'entity_f1' needs a model that tags each token.")
        if metric in _REFERENCE_FREE_METRICS and isinstance(row.get("completion"), str) and not settings.target:
            # In a log, the completion is some model's reply. It does not mark the prompt as raw text to continue.
            row = {**row, "completion": None}
        if metric == "drift":
            if row.get("text") and not (row.get("prompt") or row.get("messages")):
                row = {"prompt": row["text"]}
            prompt = self._prompt(row, settings)
            limit = generation_limit(row, settings, self.max_new_tokens)
            request, truncated = self.generation(prompt, limit, tuple(settings.stop or ()), row)
            return drift_item(request, self.encoder, _prompt_text(prompt), truncated)
        if metric == "accuracy":
            return self._multiple_choice(row, self._prompt(row, settings))
        if metric == "greedy_match":
            return self._greedy_match(row, self._prompt(row, settings))
        return self._judged_generation(row, metric, settings, full_row)

    def _prompt(self, row: Row, settings: Slice) -> str | Messages:
        """Return the row's prompt: messages if it goes through the chat template, and otherwise text."""
        if row.get("messages") is not None:
            messages = checked_turns(row["messages"], "messages")
            return messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if row.get("prompt") is None:
            raise ValueError(f"this metric needs a 'prompt', even if empty, or 'messages'; the row has {list(row)}.")
        prompt = checked_turns(row["prompt"], "prompt")
        is_question = bool(prompt) and row.get("completion") is None and self.encoder.has_chat_template
        as_chat = is_question if settings.chat is None else settings.chat
        return [{"role": "user", "content": prompt}] if as_chat and isinstance(prompt, str) else prompt

    def _feature_item(self, features: Features, metric: object, text: str, truncated: bool) -> Item:
        """Return a loss, classification or entity item for model inputs. `text` is shown in the report."""
        if metric == "entity_f1":
            return corpus.entity_item(features, text, self._class_names)
        label = features.get("labels")
        is_one_row = self.encoder.kind == "other" and not isinstance(features, Collated)
        is_class = is_one_row and isinstance(label, torch.Tensor) and label.numel() == 1
        if not metric:
            metric = "accuracy" if is_class and not label.is_floating_point() else "loss"  # type: ignore[union-attr]
        if metric not in ("loss", "accuracy"):
            raise ValueError(f"the metric {metric!r} needs a model that generates, and a 'prompt' as text.")
        if metric == "accuracy":
            if label is None or not is_class:
                raise ValueError("'accuracy' needs 'choices' with an 'answer', or a classifier and one 'label'.")
            return self._classification(features, int(label), text, truncated)
        requests, truncated_here = loss_requests(features, self.encoder)
        return Item("loss", requests, _summed_loss, truncated=truncated or truncated_here)

    def _classification(self, features: Features, label: int, text: str, truncated: bool) -> Item:
        names = self._class_names
        if label < 0 or (names and label >= max(len(names), 2)):
            raise ValueError(f"the label {label} is not one of the model's classes, which count from 0.")
        return Item(
            "accuracy",
            [Forward(features, classify=True)],
            judge=lambda answers: answers[0]["prediction"] == label,
            show=lambda answers: str(names.get(answers[0]["prediction"], answers[0]["prediction"])),
            prompt=text,
            expected=str(names.get(label, label)),
            truncated=truncated,
        )

    def _with_leading_space(self, prompt: str | Messages, text: str) -> str:
        """Return `text`, with a space before it if it would otherwise join the last word of a raw prompt."""
        would_join = isinstance(prompt, str) and prompt[-1:].strip() and text[:1].strip()
        return " " + text if would_join and self.encoder.kind == "causal" else text

    def _multiple_choice(self, row: Row, prompt: str | Messages) -> Item:
        """Return an item that is correct if the right choice has the lowest summed loss."""
        if not isinstance(row.get("choices"), list) or len(row["choices"]) < 2:
            raise ValueError(
                "'accuracy' needs 'choices', a list of at least two. To judge generated text, name a check."
            )
        are_turns = not isinstance(prompt, str) and all(map(_is_turn_list, row["choices"]))
        if are_turns:
            choices = [self.render_answer(prompt, turns, row, with_end=True) for turns in row["choices"]]
        else:
            choices = [str(choice) for choice in row["choices"]]
        correct = choice_index(row.get("answer"), choices)
        texts = [self._with_leading_space(prompt, choice) for choice in choices]
        requests, truncated = self._continuation_requests(prompt, texts, row)
        return Item(
            "accuracy",
            requests,
            judge=lambda answers: _likeliest(answers) == correct,
            show=lambda answers: choices[_likeliest(answers)],
            prompt=_prompt_text(prompt),
            expected=choices[correct],
            truncated=truncated,
            ending=[] if are_turns else self._end_of_turn_requests(prompt, requests[correct]),
        )

    def _greedy_match(self, row: Row, prompt: str | Messages) -> Item:
        """Return an item that is correct if greedy decoding would produce a reference answer."""
        call = checks.expected_call(row)
        answers = [self.render_answer(prompt, [call], row)] if call else checks.required_answers(row)
        if isinstance(row.get("completion"), str):
            texts = [row["completion"]]
        else:
            texts = [self._with_leading_space(prompt, answer) for answer in answers]
        requests, truncated = self._continuation_requests(prompt, texts, row)

        def matches(found: list[Answer]) -> bool:
            return any(answer["greedy"] for answer in found)

        def show(found: list[Answer]) -> str:
            return answers[0] if matches(found) else "(something else)"

        ending = self._end_of_turn_requests(prompt, requests[0])
        return Item("greedy_match", requests, matches, show, _prompt_text(prompt), answers[0], truncated, ending)

    def _judged_generation(self, row: Row, metric: object, settings: Slice, full_row: Row) -> Item:
        """Return an item that generates text and scores it with a check or an error rate."""
        prompt = self._prompt(row, settings)
        if metric == "tool_call":
            limit = generation_limit(row, settings, max(self.max_new_tokens, _TOOL_CALL_TOKENS))
            request, truncated = self.generation(prompt, limit, tuple(settings.stop or ()), row)
            request = self.with_room_to_think(request, THOUGHT_TOKENS)
            return replace(self._tool_call_item(request, prompt, row), truncated=truncated)
        if call := checks.expected_call(row):
            row = {**row, "answer": self.tool_call_texts(prompt, call, row)}
        if isinstance(metric, str) and metric in ERROR_RATES:
            return self._error_rate_item(row, metric, settings, prompt)
        if isinstance(metric, str) and metric in checks.BUILT_IN:
            name = metric
            check = checks.BUILT_IN[metric](row)
        else:
            checked_row = full_row if callable(metric) else row
            name, check = checks.custom_check(metric, checked_row, settings.metric_key, settings.metric_range)
        expected = checks.expected_answers(row)
        stop = tuple(settings.stop or ())
        # Without a chat format a model does not end its answer, so a one-line answer stops at the newline.
        if (
            settings.stop is None
            and name == "exact_match"
            and isinstance(prompt, str)
            and "\n" not in "".join(expected)
        ):
            stop = ("\n",)
        request, truncated = self.generation(prompt, generation_limit(row, settings, self.max_new_tokens), stop, row)
        described_answer = " | ".join(expected) or f"{name} {row.get('pattern') or ''}".strip()
        return replace(self._checked_item(name, check, request, prompt, row, described_answer), truncated=truncated)

    def _error_rate_item(self, row: Row, metric: str, settings: Slice, prompt: str | Messages) -> Item:
        reference_length = len(self.token_ids(checks.required_answers(row)[0]))
        # Allow twice the reference's length, rounded up to a power of two so that rows can share batches.
        needed = 2 ** math.ceil(math.log2(2 * reference_length + 16))
        half_context = (self.encoder.context or 2 * needed) // 2 or 1
        default_limit = min(max(needed, self.max_new_tokens), half_context)
        limit = generation_limit(row, settings, default_limit)
        request, _ = self.generation(prompt, limit, tuple(settings.stop or ()), row)
        return corpus.error_rate_item(metric, request, row, _generated_text, _prompt_text(prompt) or described(row))

    def _lm_eval_item(self, item: TaskItem, settings: Slice) -> Item:
        """Return the item for one document of an lm-eval task."""
        requests: list[Request] = []
        truncated = False
        for instance in item.instances:
            context = instance.args[0]
            prompt, prefill = self._chat_turns(context) if isinstance(context, Conversation) else (context, "")
            if item.generates:
                _, options = instance.args
                until = (options.get("until") or ()) if settings.stop is None else settings.stop
                stop = (until,) if isinstance(until, str) else tuple(until)
                limit = settings.max_new_tokens or token_limit(options)
                request, was_truncated = self.generation(prompt, limit, stop, {}, prefill)
                requests.append(request)
            else:
                _, continuation = instance.args
                scored, was_truncated = self._continuation_requests(prompt, [continuation], {}, prefill)
                requests += scored
            truncated |= was_truncated

        def show(answers: list[Answer]) -> str:
            if item.generates:
                return _generated_text(answers)
            if len(answers) > 1 or answers[0]["greedy"]:
                return item.instances[_likeliest(answers)].args[1]
            return "(something else)"

        return Item(f"lm-eval {item.key}", requests, item.judge, show, item.prompt, "", truncated)


def _is_turn_list(choice: object) -> bool:
    if not isinstance(choice, list) or not choice:
        return False
    return all(isinstance(turn, Mapping) and "role" in turn for turn in choice)


def _likeliest(answers: list[Answer]) -> int:
    """Return the index of the answer with the lowest loss."""
    return min(range(len(answers)), key=lambda index: answers[index]["loss"])


def _summed_loss(answers: list[Answer]) -> float:
    return sum(answer["loss"] for answer in answers)


def _generated_text(answers: list[Answer]) -> str:
    return answers[0]["text"]


def _prompt_text(prompt: str | Messages) -> str:
    """Return the text to show for a prompt: the last turn, if it is a conversation."""
    return in_words(prompt if isinstance(prompt, str) else str(prompt[-1].get("content")))


def _earlier_turns(prompt: str | Messages) -> str:
    turns = [] if isinstance(prompt, str) else prompt[:-1]
    return "".join(f"[{turn['role']}] {in_words(str(turn.get('content') or ''))}\n" for turn in turns)

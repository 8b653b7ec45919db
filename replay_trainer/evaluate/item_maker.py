"""From a retention row to an item: what to ask the model, and how to score its answers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from replay_trainer.data.columns import Row, check_size
from replay_trainer.data.layouts import CHECK_COLUMNS, respelled, standard_row
from replay_trainer.data.media import described, in_words
from replay_trainer.data.processing import Collated, merged
from replay_trainer.data.sources import Collator
from replay_trainer.data.standard.building import Question
from replay_trainer.data.standardizing import IgnoredColumns, used_columns
from replay_trainer.data.tokenizing import checked_turns, is_raw
from replay_trainer.data.turns import Messages
from replay_trainer.evaluate import checks, corpus
from replay_trainer.evaluate.drift import drift_item
from replay_trainer.evaluate.item import ERROR_RATES, Item
from replay_trainer.evaluate.lm_eval_tasks import Conversation, TaskItem, token_limit
from replay_trainer.evaluate.prompts import PromptEncoder
from replay_trainer.evaluate.row_settings import choice_index, chosen_metric, generation_limit
from replay_trainer.evaluate.slices import Slice, standard_suite_of
from replay_trainer.evaluate.standard_suite import QuestionMaker
from replay_trainer.inference.features import FeatureMaker, Features, collated, likelihoods, loss_requests
from replay_trainer.inference.requests import Answer, Batched, Forward, Request

_WITHOUT_REFERENCE = ("drift", "refusal", "non_refusal", "regex", "valid_json", "json_schema")


@dataclass(frozen=True)
class ItemMaker(PromptEncoder):
    """`features` turns a row that is not raw text into unbatched model inputs.

    `is_collated` says which rows are in columns that the user's own collator reads, whatever they are called.
    `batch_collator` is given where the loss couples a batch's rows. `gives_openings` is false beside a served model.
    """

    features: FeatureMaker
    max_new_tokens: int
    is_collated: Callable[[Row], bool] = lambda row: False
    batch_collator: Collator | None = None
    gives_openings: bool = True

    @property
    def couples_rows(self) -> bool:
        return self.batch_collator is not None or self.encoder.is_contrastive

    def _has_media(self, row: Row, settings: Slice) -> bool:
        """For the processor. A user's collator can make a row's loss or class, but no question to answer."""
        if not self.processing.claims(row):
            return False
        metric = chosen_metric(row, settings, False)
        is_for_collator = metric in (None, "loss") or (metric == "accuracy" and self.encoder.kind == "other")
        return not (is_for_collator and self.is_collated(row))

    def of_batch(self, rows: list[Row], settings: Slice) -> Item:
        if str(rows[0].get("metric") or settings.metric or "loss").strip().lower() != "loss":
            raise ValueError("the loss couples a batch's rows, and is the only metric for them. Drop the metric.")
        collator = self.processing if self._has_media(rows[0], settings) else self.batch_collator or self._stacked
        return Item("loss", [Batched(collated(collator, rows), len(rows))], _summed_loss)

    def _stacked(self, rows: list[Row]) -> Collated:
        features = [{name: value[None] for name, value in self.features(row).items()} for row in rows]
        return Collated(merged(features), return_loss=True)

    def _is_chat(self, settings: Slice) -> bool:
        return self.encoder.has_chat_template and settings.chat is not False

    def can_ask(self, settings: Slice) -> bool:
        """Not a chat's slice of the standard suite, without a chat template."""
        if not standard_suite_of(settings.data):
            return True
        if self.encoder.kind == "other":
            raise ValueError("The standard suite is for models that write text. Give this one rows of its own task.")
        if settings.metric is not None:
            raise ValueError("The standard suite's items have their own checks. Drop the metric.")
        return self._is_chat(settings) or not any(row["task_item"].needs_chat for row in settings.data.rows)

    def laid_out(self, row: Row, settings: Slice) -> Row:
        by_loss = isinstance(row, Mapping) and str(row.get("metric") or settings.metric).strip().lower() == "loss"
        if self._has_media(row, settings):
            return self.processing.laid_out(row, self._is_chat(settings), answers=by_loss)
        if self.encoder.kind == "other" or self.is_collated(row):
            return respelled(row, self._is_chat(settings))
        return standard_row(row, self._is_chat(settings), answers=by_loss)

    def make(self, given: Row, settings: Slice, ignored: IgnoredColumns | None = None) -> Item:
        """An item without requests has no labelled tokens."""
        if isinstance(given, Mapping) and isinstance(question := given.get("task_item"), Question):
            maker = QuestionMaker(self, self._is_chat(settings), self.gives_openings and self.encoder.kind == "causal")
            return maker.make(question, settings.max_new_tokens, tuple(settings.stop or ()))
        if self._has_media(given, settings):
            return self._of_media(self.laid_out(given, settings), settings, given)
        if self.processing.claims(given):  # The user's collator reads its media.
            return self._from_features(
                self.features(given), chosen_metric(given, settings, False), described(given), False
            )
        if (encoder := self.encoder.for_languages(given)) is not self.encoder:
            return replace(self, encoder=encoder).make(given, settings, ignored)
        spelled, row = respelled(given, self._is_chat(settings)), self.laid_out(given, settings)
        if not is_raw(row):
            return self._make(spelled, settings, spelled)
        check_size(row)
        if ignored and not callable(settings.metric):  # A function may read any column.
            ignored.check(row, used_columns(row) | {*CHECK_COLUMNS, "task_item"})
        return self._make(row, settings, {**row, **given, **spelled})

    def _of_media(self, row: Row, settings: Slice, every_column: Row) -> Item:
        metric = chosen_metric(row, settings, self.encoder.kind != "other")
        if self.encoder.kind != "other" and metric != "loss":
            return self._answered(row, metric, settings, every_column)
        inputs = self.processing.encode(row)
        if metric in ERROR_RATES and row.get("completion") is not None:  # A model with CTC's outputs.
            heard = Batched(Collated(self.processing.perceived(row)), predicts=True)
            decode = self.encoder.tokenizer.decode
            return corpus.error_rate_item(
                str(metric), heard, row, lambda found: str(decode(found[0]["predictions"])), "[audio]"
            )
        if self.encoder.kind != "other":
            return Item("loss", [Batched(inputs)], _summed_loss)
        is_tagged = "input_ids" in inputs and corpus.has_entity_tags(self._class_names)
        features, words = (
            {name: value[0] for name, value in inputs.items()},
            " ".join(row.get("tokens") or [described(row)]),
        )
        return self._from_features(features, metric or ("entity_f1" if is_tagged else None), words, False)

    @property
    def _class_names(self) -> dict[int, str]:
        return {index: name for name, index in self.encoder.label_ids.items()}

    def _make(self, row: Row, settings: Slice, every_column: Row) -> Item:
        fields = row if isinstance(row, Mapping) else {}
        if isinstance(fields.get("task_item"), TaskItem):
            return self._from_task(fields["task_item"], settings)
        raw = is_raw(row) or (fields.get("choices") is not None and fields.get("input_ids") is None)
        metric = chosen_metric(fields, settings, raw and self.encoder.kind != "other")
        if not raw:
            return self._from_features(self.features(row), metric, "", truncated=False)
        if self.encoder.kind == "other":
            encoded, cut = self.encoder.truncate(self.encoder.encode(row))
            features = {name: torch.as_tensor(value) for name, value in encoded.items()}
            if "labels" not in features:  # A masked language model's come from its collator.
                features = self.features(encoded)
            if "labels" not in features:
                raise ValueError("the row needs a 'label', since this model does not generate.")
            return self._from_features(features, metric, row["text"], cut)
        if metric == "loss":
            if settings.chat and isinstance(row.get("prompt"), str) and isinstance(row.get("completion"), str):
                reply = {"role": "assistant", "content": row["completion"].lstrip()}
                row = {**row, "prompt": self._prompt(row, settings), "completion": [reply]}
            requests, cut = likelihoods([self.encoder.encode(row)], self.encoder)
            ending = self._last_ending(row, requests[0]) if requests else []
            return Item("loss", requests, _summed_loss, truncated=cut, ending=ending)
        return self._answered(row, metric, settings, every_column)

    def _answered(self, row: Row, metric: object, settings: Slice, every_column: Row) -> Item:
        if metric == "entity_f1":
            raise ValueError("'entity_f1' needs a model that tags each token.")
        if metric in _WITHOUT_REFERENCE and isinstance(row.get("completion"), str) and not settings.target:
            row = {**row, "completion": None}  # In a log it is only what some model said, and not text to continue.
        if metric == "drift":
            row = {"prompt": row["text"]} if row.get("text") and not (row.get("prompt") or row.get("messages")) else row
            prompt, limit = self._prompt(row, settings), generation_limit(row, settings, self.max_new_tokens)
            request, cut = self.generation(prompt, limit, tuple(settings.stop or ()), row)
            return drift_item(request, self.encoder, _last_words(prompt), cut)
        if metric == "accuracy":
            return self._multiple_choice(row, self._prompt(row, settings))
        if metric == "greedy_match":
            return self._greedy_match(row, self._prompt(row, settings))
        return self._judged_generation(row, metric, settings, every_column)

    def _prompt(self, row: Row, settings: Slice) -> str | Messages:
        if row.get("messages") is not None:
            messages = checked_turns(row["messages"], "messages")
            return messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if row.get("prompt") is None:
            raise ValueError(f"this metric needs a 'prompt', even if empty, or 'messages'; the row has {list(row)}.")
        prompt = checked_turns(row["prompt"], "prompt")
        is_question = bool(prompt) and row.get("completion") is None and self.encoder.has_chat_template
        as_chat = is_question if settings.chat is None else settings.chat
        return [{"role": "user", "content": prompt}] if as_chat and isinstance(prompt, str) else prompt

    def _from_features(self, features: Features, metric: object, text: str, truncated: bool) -> Item:
        if metric == "entity_f1":
            return corpus.entity_item(features, text, self._class_names)
        label = features.get("labels")
        is_one_row = self.encoder.kind == "other" and not isinstance(features, Collated)
        is_class = is_one_row and isinstance(label, torch.Tensor) and label.numel() == 1
        metric = metric or ("accuracy" if is_class and not label.is_floating_point() else "loss")  # type: ignore[union-attr]
        if metric not in ("loss", "accuracy"):
            raise ValueError(f"the metric {metric!r} needs a model that generates, and a 'prompt' as text.")
        if metric == "accuracy":
            if label is None or not is_class:
                raise ValueError("'accuracy' needs 'choices' with an 'answer', or a classifier and one 'label'.")
            return self._classification(features, int(label), text, truncated)
        requests, cut = loss_requests(features, self.encoder)
        return Item("loss", requests, _summed_loss, truncated=truncated or cut)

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

    def _spaced(self, prompt: str | Messages, text: str) -> str:
        runs_on = isinstance(prompt, str) and prompt[-1:].strip() and text[:1].strip() and self.encoder.kind == "causal"
        return " " + text if runs_on else text

    def _multiple_choice(self, row: Row, prompt: str | Messages) -> Item:
        if not isinstance(row.get("choices"), list) or len(row["choices"]) < 2:
            raise ValueError(
                "'accuracy' needs 'choices', a list of at least two. To judge generated text, name a check."
            )
        are_turns = not isinstance(prompt, str) and all(map(_are_answers, row["choices"]))
        choices = [self.written_answer(prompt, one, row, True) if are_turns else str(one) for one in row["choices"]]
        right = choice_index(row.get("answer"), choices)
        requests, cut = self._continuations(prompt, [self._spaced(prompt, choice) for choice in choices], row)

        def chosen(answers: list[Answer]) -> int:
            return min(range(len(answers)), key=lambda index: answers[index]["loss"])

        return Item(
            "accuracy",
            requests,
            judge=lambda answers: chosen(answers) == right,
            show=lambda answers: choices[chosen(answers)],
            prompt=_last_words(prompt),
            expected=choices[right],
            truncated=cut,
            ending=[] if are_turns else self._ending(prompt, requests[right]),
        )

    def _greedy_match(self, row: Row, prompt: str | Messages) -> Item:
        call = checks.expected_call(row)
        answers = [self.written_answer(prompt, [call], row)] if call else checks.needed_answers(row)
        as_written = [row["completion"]] if isinstance(row.get("completion"), str) else None
        texts = as_written or [self._spaced(prompt, answer) for answer in answers]
        requests, cut = self._continuations(prompt, texts, row)

        def matches(found: list[Answer]) -> bool:
            return any(answer["greedy"] for answer in found)

        def show(found: list[Answer]) -> str:
            return answers[0] if matches(found) else "(something else)"

        ending = self._ending(prompt, requests[0])
        return Item("greedy_match", requests, matches, show, _last_words(prompt), answers[0], cut, ending)

    def _judged_generation(self, row: Row, metric: object, settings: Slice, every_column: Row) -> Item:
        prompt = self._prompt(row, settings)
        if call := checks.expected_call(row):
            row = {**row, "answer": self.ways_to_call(prompt, call, row)}
        if isinstance(metric, str) and metric in ERROR_RATES:
            # Room for twice the reference, in a few sizes so that rows share batches.
            room = 2 ** math.ceil(math.log2(2 * len(self.bare(checks.needed_answers(row)[0])) + 16))
            default = min(max(room, self.max_new_tokens), (self.encoder.context or 2 * room) // 2 or 1)
            request, _ = self.generation(
                prompt, generation_limit(row, settings, default), tuple(settings.stop or ()), row
            )
            return corpus.error_rate_item(metric, request, row, _text, _last_words(prompt) or described(row))
        if isinstance(metric, str) and metric in checks.BUILT_IN:
            name, check = metric, checks.BUILT_IN[metric](row)
        else:
            name, check = checks.custom_check(
                metric, every_column if callable(metric) else row, settings.metric_key, settings.metric_range
            )
        expected = checks.expected_answers(row)
        # A model with no chat format does not end its answer, so a one-line answer ends with the line.
        one_line = name == "exact_match" and isinstance(prompt, str) and "\n" not in "".join(expected)
        stop = tuple(settings.stop) if settings.stop is not None else ("\n",) * one_line
        request, cut = self.generation(prompt, generation_limit(row, settings, self.max_new_tokens), stop, row)
        wanted = " | ".join(expected) or f"{name} {row.get('pattern') or ''}".strip()
        return Item(name, [request], lambda found: check(_text(found)), _text, _last_words(prompt), wanted, cut)

    def _from_task(self, item: TaskItem, settings: Slice) -> Item:
        requests: list[Request] = []
        truncated = False
        for instance in item.instances:
            context, rest = instance.args
            prompt, opening = self._turns(context) if isinstance(context, Conversation) else (context, "")
            if item.generates:
                until = rest.get("until") or () if settings.stop is None else settings.stop
                limit = settings.max_new_tokens or token_limit(rest)
                stop = (until,) if isinstance(until, str) else tuple(until)
                request, cut = self.generation(prompt, limit, stop, {}, opening)
                requests.append(request)
            else:
                found, cut = self._continuations(prompt, [rest], {}, opening)
                requests += found
            truncated |= cut

        def show(answers: list[Answer]) -> str:
            if item.generates:
                return _text(answers)
            likeliest = min(range(len(answers)), key=lambda index: answers[index]["loss"])
            return item.instances[likeliest].args[1] if len(answers) > 1 or answers[0]["greedy"] else "(something else)"

        return Item(f"lm-eval {item.key}", requests, item.judge, show, str(item.instances[0].args[0]), "", truncated)


def _are_answers(choice: object) -> bool:
    return (
        isinstance(choice, list) and bool(choice) and all(isinstance(one, Mapping) and "role" in one for one in choice)
    )


def _summed_loss(answers: list[Answer]) -> float:
    return sum(answer["loss"] for answer in answers)


def _text(answers: list[Answer]) -> str:
    return answers[0]["text"]


def _last_words(prompt: str | Messages) -> str:
    return in_words(prompt if isinstance(prompt, str) else str(prompt[-1].get("content")))

"""`compare`: what any fine-tune lost, wherever it was trained."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, cast

import torch
from huggingface_hub.constants import HF_HOME
from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from replay_trainer.config import DEFAULT_BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS
from replay_trainer.config.values import Budgeted, budgets_by_name, check_number
from replay_trainer.data.formats import Encoder, Processor
from replay_trainer.data.loading import load_parts, whole_parts
from replay_trainer.data.media import has_media
from replay_trainer.data.model_kinds import IGNORED, inner_model
from replay_trainer.data.templates import template_time, tokenizer_at, with_template
from replay_trainer.distributed import Ranks, input_device
from replay_trainer.distributed.copies import free_memory
from replay_trainer.evaluate.findings import ModelSettings
from replay_trainer.evaluate.items import ItemMaker
from replay_trainer.evaluate.models import FoundModel, Location, StoredModel, describe, find_model
from replay_trainer.evaluate.pairing import check_base_scores, paired_report, suite_budgets
from replay_trainer.evaluate.report import Report
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.evaluate.suite import Scores, Suite
from replay_trainer.files import PathLike
from replay_trainer.scoring.base_scores import cached_answers
from replay_trainer.scoring.features import AsStored
from replay_trainer.scoring.generation import end_tokens
from replay_trainer.scoring.requests import Batched, Likelihood
from replay_trainer.scoring.runner import Runner


class Loading(TypedDict):
    dtype: torch.dtype | str | None
    device: str | None
    merge: bool


def compare(
    base: torch.nn.Module | PathLike,
    tuned: torch.nn.Module | PathLike,
    retention_dataset: object,
    processing_class: Processor | None = None,
    max_drop: Budgeted = None,
    *,
    train_data: object = None,
    replay_data: object = None,
    dtype: str | torch.dtype | None = None,
    device: str | None = None,
    base_revision: str | None = None,
    tuned_revision: str | None = None,
    merge_adapter: bool = False,
    chat_template: str | None = None,
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    max_length: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    cache: bool | PathLike = True,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> Report:
    """Score two models on the same items, and report the drop on each slice.

    Args:
        base, tuned: Models, or the folders or Hub ids of models, checkpoints or PEFT adapters. Those are loaded
            one at a time; a model in memory is used as it is.
        retention_dataset: A dataset, a path, a Hub id, `"smoke"`, `"lm-eval:TASK"`, a `Slice`, or a list or a dict
            by name of those.
        processing_class: A tokenizer, or its name, for both models. By default each uses its own.
        max_drop: The budget by slice name, else by unit (`loss`, `accuracy`); or one number if there is one unit.
            "10%" is a tenth of the base score. `overall_loss` and `overall_accuracy` bound the slices' mean drop.
        train_data, replay_data: What `tuned` was trained on, for the overlap check. The names of the replay sources
            also show which slices had none.
        dtype, device: For the models that this loads. By default those of the other model if it is in memory, else
            bfloat16 on a GPU and float32 on a CPU.
        base_revision, tuned_revision: A branch, tag or commit on the Hub.
        merge_adapter: Merge an adapter into its model before scoring, as a deployment would.
        chat_template: A Jinja template, or its file, for both models.
        max_new_tokens: The longest generation, for slices and rows that give none.
        max_length: The most tokens of an item. By default the base model's context.
        batch_size: The most rows in a forward pass. Long rows go in smaller batches.
        cache: Whether, or in which folder, to keep the scores of a base model that this loads.
        trust_remote_code: Allow a model's own code to run.
        progress: Show progress bars.
    """
    for name, value in {"batch_size": batch_size, "max_new_tokens": max_new_tokens, "max_length": max_length}.items():
        if value is not None:
            check_number(name, value, minimum=1, whole=True)
    max_drop = budgets_by_name("max_drop", max_drop)
    slices = load_slices(retention_dataset)
    trained = [] if train_data is None else whole_parts(train_data, "train_data")
    replayed = [] if replay_data is None else load_parts(replay_data, "replay_data", "source", "replay")
    first = find_model("base", base, base_revision, trust_remote_code)
    second = find_model("tuned", tuned, tuned_revision, trust_remote_code, first)
    loading = loading_options(first, second, dtype, device, merge_adapter)
    for_media = any(has_media(row) for found in slices for row in found.data.rows)
    tokenizers, borrowing = _tokenizers(first, second, processing_class, chat_template, trust_remote_code, for_media)
    folder = Path(HF_HOME, "replay_trainer") if cache is True else Path(cache) if cache else None

    def run(
        side: str, source: FoundModel, model: torch.nn.Module, suite: Suite
    ) -> tuple[dict[str, Scores], ModelSettings]:
        _check_vocabulary(side, model, suite)
        runner, settings = (
            Runner(model, suite.encoder, batch_size, Ranks()),
            describe(model, suite.encoder, batch_size, max_new_tokens),
        )
        title = f"Scoring the {side} model" if progress else None
        if side == "base" and folder and isinstance(source, StoredModel):
            answers = cached_answers(folder, runner, suite.requests, {**settings, "model": None}, title)
        else:
            answers = runner.answer(suite.requests, title)
        if isinstance(source, StoredModel):
            settings = source.with_origin(settings, merge_adapter)
        return suite.judge(answers), settings

    with _loaded(first, loading, shared_with=second) as model:
        encoders = [Encoder.for_model(model, tokenizer, max_length) for tokenizer in tokenizers]
        base_suite = tuned_suite = Suite(slices, ItemMaker(encoders[0], AsStored(model), max_new_tokens))
        if tokenizers[1] is not tokenizers[0]:
            tuned_suite = Suite(slices, ItemMaker(encoders[1], AsStored(model), max_new_tokens))
            _check_same_tokens(base_suite, tuned_suite)
        budgets = suite_budgets(max_drop, base_suite)
        base_scores, base_settings = run("base", first, model, base_suite)
        check_base_scores(base_scores)
        base_stops = _stop_settings(model, base_suite.encoder)
        del model
    with _loaded(second, loading) as model:
        _check_same_task(base_suite.encoder, Encoder.for_model(model, tokenizers[1]))
        tuned_scores, tuned_settings = run("tuned", second, model, tuned_suite)
        lost_stops = sorted(base_stops - _stop_settings(model, tuned_suite.encoder))
        del model

    notices = [ready.truncation.notice() for ready in base_suite.slices.values()]
    notices += [borrowing, second.notice if isinstance(second, StoredModel) else None]
    if lost_stops:  # It may write the token, but whatever runs it goes on generating.
        notices.append(f"The token that ends a turn is not among the tuned model's {' or '.join(lost_stops)}. Add it.")
        for scores in tuned_scores.values():
            scores.endings = [[turns, 0, 0] for turns, *_ in scores.endings]
    if first is second:
        notices.append("Both sides are one object. Training changes a model in place, so pass the base model by name.")
    if differing := [
        key for key in ("dtype", "quantization", "chat_template") if base_settings[key] != tuned_settings[key]
    ]:
        notices.append(f"The two sides differ in {' and '.join(differing)}, which is part of the drop.")
    sources = [part.name for part in replayed] if trained or replayed else None
    return replace(
        paired_report(base_suite, base_scores, tuned_scores, budgets, sources),
        settings={"base": base_settings, "tuned": tuned_settings},
        overlap=base_suite.overlap((part, None) for part in trained + replayed) if trained or replayed else None,
        notices=[notice for notice in notices if notice],
    )


def _stop_settings(model: torch.nn.Module, encoder: Encoder) -> set[str]:
    """Which of the model's settings stop generation at the end of a turn."""
    if (end := encoder.end_of_turn) is None:
        return set()
    settings = {
        "generation_config.eos_token_id": end_tokens(model, None),
        "end tokens": end_tokens(model, encoder.tokenizer),
    }
    return {name for name, tokens in settings.items() if end in tokens}


def loading_options(
    base: FoundModel, tuned: FoundModel, dtype: torch.dtype | str | None, device: str | None, merge: bool
) -> Loading:
    in_memory = [side for side in (base, tuned) if not isinstance(side, StoredModel)]
    if len(in_memory) == 2 and (dtype or device):
        raise ValueError("dtype and device are for models given by name. Move or cast those in memory yourself.")
    if merge and not any(isinstance(side, StoredModel) and side.is_adapter for side in (base, tuned)):
        raise ValueError("merge_adapter needs the folder or Hub id of an adapter, and neither model is one.")
    if (
        isinstance(dtype, str)
        and not isinstance(dtype := getattr(torch, dtype, dtype), torch.dtype)
        and dtype != "auto"
    ):
        raise ValueError(f"dtype must be float32, bfloat16, float16 or auto, not {dtype!r}.")
    device = device or (
        str(input_device(in_memory[0])) if in_memory else "cuda" if torch.cuda.is_available() else "cpu"
    )
    try:
        torch.empty(0, device="cpu" if device == "auto" else device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {device!r} cannot be used: {error}") from None
    default = (
        next(in_memory[0].parameters()).dtype if in_memory else torch.float32 if device == "cpu" else torch.bfloat16
    )
    return {"dtype": dtype or default, "device": device, "merge": merge}


@contextmanager
def _loaded(source: FoundModel, loading: Loading, shared_with: object = None) -> Iterator[torch.nn.Module]:
    if isinstance(source, StoredModel):
        yield source.load(**loading)
        free_memory()
        return
    # `get_peft_model(base)` puts the adapter inside `base` itself.
    wrapper = cast(PeftModel, shared_with)
    is_wrapped = hasattr(wrapper, "disable_adapter") and inner_model(wrapper) is source
    with wrapper.disable_adapter() if is_wrapped else nullcontext():
        yield source


def _tokenizers(
    base: FoundModel,
    tuned: FoundModel,
    given: Processor | PathLike | None,
    template: str | None,
    trust_remote_code: bool,
    for_media: bool,
) -> tuple[list[Processor | None], str | None]:
    """One for each side, and a notice if either had to borrow from the other."""
    if isinstance(given, str | os.PathLike):
        if (found := Location(os.fspath(given), None, trust_remote_code).tokenizer(for_media)) is None:
            raise ValueError(f"There is no tokenizer at {given}.")
        given = found
    own = [
        given if given is not None
        else side.tokenizer(for_media) if isinstance(side, StoredModel)
        else Location(getattr(inner_model(side), "name_or_path", ""), None, trust_remote_code).tokenizer(for_media)
        for side in (base, tuned)
    ]  # fmt: skip
    if own[0] is None and own[1] is None:
        return own, None
    if template is not None:
        template = Path(template).read_text(encoding="utf-8-sig") if os.path.isfile(template) else template
        if "{" not in template:
            raise ValueError(f"chat_template must be a Jinja template or a file that holds one, not {template!r}.")
        own = [found if found is None else with_template(found, template) for found in own]
    notice = None
    for side, name in enumerate(("base", "tuned")):
        mine, other = (cast(PreTrainedTokenizerBase | None, own[index]) for index in (side, 1 - side))
        if mine is None:
            own[side] = other
            notice = f"No tokenizer was found with the {name} model, so it was scored with the other's."
        elif (
            isinstance(mine, PreTrainedTokenizerBase)
            and isinstance(other, PreTrainedTokenizerBase)
            and other.chat_template
            and not mine.chat_template
            and mine.get_vocab() == other.get_vocab()
        ):
            own[side] = mine = copy.deepcopy(mine)
            mine.chat_template, mine.eos_token = other.chat_template, other.eos_token
            notice = f"The {name} model has no chat template, so it was scored with the other's."
    time = template_time(own[0]) or template_time(own[1])
    first = tokenizer_at(own[0], time)
    return [first, first if given is not None or own[1] is own[0] else tokenizer_at(own[1], time)], notice


def _check_same_tokens(base: Suite, tuned: Suite) -> None:
    """Added tokens are fine, as long as the items' labelled tokens keep their ids."""

    def labelled(suite: Suite, name: str) -> list[list[int]]:
        requests = [request for item in suite.slices[name].items for request in item.requests]
        labels = [one.labels for one in requests if isinstance(one, Likelihood)]
        made = (one.inputs.get("labels") for one in requests if isinstance(one, Batched))
        labels += [found.flatten().tolist() for found in made if isinstance(found, torch.Tensor)]
        return [[label for label in own if label != IGNORED] for own in labels]

    before, after = (getattr(suite.encoder.tokenizer, "get_vocab", dict[str, int])() for suite in (base, tuned))
    renumbered = any(after.get(token, number) != number for token, number in before.items())
    for name, ready in base.slices.items():
        if ready.unit == "loss" and (renumbered or labelled(base, name) != labelled(tuned, name)):
            raise ValueError(
                f"The two tokenizers or chat templates give the slice {name!r} different token ids, so its losses "
                "cannot be compared. Give both models one tokenizer or one chat template."
            )


def _check_same_task(base: Encoder, tuned: Encoder) -> None:
    if base.kind != tuned.kind:
        raise ValueError(
            f"The base model is of the kind {base.kind!r} and the tuned one {tuned.kind!r}; they must agree."
        )
    if moved := [name for name, index in base.label_ids.items() if tuned.label_ids.get(name, index) != index]:
        raise ValueError(f"The two classifiers number the labels {moved} differently, so they cannot share rows.")


def _check_vocabulary(side: str, model: torch.nn.Module, suite: Suite) -> None:
    if suite.encoder.kind != "other":
        known = getattr(inner_model(model).config.get_text_config(), "vocab_size", None)
        highest = max(max(getattr(request, "input_ids", None) or [0]) for request in suite.requests)
        if known and highest >= known:
            raise ValueError(
                f"The {side} model has {known:,} tokens, but the items use token {highest:,}. Check the tokenizer."
            )

"""`compare` and `compare_all`: measure what a fine-tune lost, whichever tool trained it."""

import inspect
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from replay_trainer.config import DEFAULT_BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS
from replay_trainer.config.values import Budgeted
from replay_trainer.data.tokenizing import Processor
from replay_trainer.evaluate.scoring import ComparisonJob, Model
from replay_trainer.files import PathLike
from replay_trainer.inference.endpoint import Endpoint, is_url
from replay_trainer.privacy import without_locations
from replay_trainer.report.ranking import Ranking
from replay_trainer.report.report import Report


def compare(
    base: Model,
    tuned: Model,
    retention_dataset: object = None,
    processing_class: Processor | None = None,
    max_drop: Budgeted = None,
    *,
    scope: str | None = None,
    train_data: object = None,
    replay_data: object = None,
    dtype: str | torch.dtype | None = None,
    device: str | None = None,
    load_in_4bit: bool = False,
    load_in_8bit: bool = False,
    base_revision: str | None = None,
    tuned_revision: str | None = None,
    merge_adapter: bool = False,
    adapter_base: PathLike | None = None,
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
        base, tuned: Models, or the folders or Hub ids of models, checkpoints or PEFT adapters, or GGUF files. Those
            are loaded one at a time; a model in memory is used as it is. A served model is an `Endpoint`, or its URL.
        retention_dataset: A dataset, a path, a Hub id, `"standard"`, a public benchmark such as `"ifeval"`, a `Slice`,
            or a list or a dict by name of those. By default `"standard:quick"`.
        processing_class: A tokenizer, or its name, for both models. By default each uses its own.
        max_drop: The budget by slice name, else by unit (such as `loss`); or one number if there is one unit.
            "10%" is a tenth of the base score. `overall_loss` and `overall_accuracy` bound the slices' mean drop.
            By default only the standard suite and the public benchmarks have a budget.
        scope: "everywhere" if the tune was meant to give all answers a new style or language. That is then shown,
            and does not fail the model. The default is "task".
        train_data, replay_data: What `tuned` was trained on, for the overlap check and the check that the
            training format has not spread. The names of the replay sources also show which slices had none.
        dtype, device: For the models that this loads. By default those of the other model if it is in memory, else
            bfloat16 on a GPU and float32 on a CPU.
        load_in_4bit, load_in_8bit: Quantize the models that this loads with bitsandbytes, unless they are already.
        base_revision, tuned_revision: A branch, tag or commit on the Hub.
        merge_adapter: Merge an adapter into its model before scoring, as a deployment would.
        adapter_base: The model that an adapter was trained on, if the path in the adapter's config has moved.
        chat_template: A Jinja template, or its file, for both models.
        max_new_tokens: The longest generation, for slices and rows that give none.
        max_length: The maximum number of tokens in an item of your own. By default the base model's context length.
        batch_size: The maximum number of rows in a forward pass. Long rows go in smaller batches.
        cache: Whether, or in which folder, to keep the scores of a base model that this loads.
        trust_remote_code: Allow a model's own code to run.
        progress: Show progress bars.

    Returns:
        The report, with a verdict if there is a budget or the model is broken.
    """
    arguments: dict[str, Any] = locals() | {"tuned": [tuned]}
    (report,) = ComparisonJob(**arguments).reports().values()
    return report


def compare_all(
    base: Model,
    tuned: Iterable[Model] | Mapping[str, Model] | PathLike,
    retention_dataset: object = None,
    **options: Any,
) -> Ranking:
    """Compare several models with one base, which is scored once.

    A model that cannot be loaded or scored is named in a warning and in the ranking's `errors`, and the others go on.

    Args:
        base, retention_dataset, options: As for `compare`.
        tuned: A list or a dict by name of models, or the folder of a run: its checkpoints, and then its final model.

    Returns:
        A report for each model, and the best one's name.
    """
    if isinstance(tuned, str | os.PathLike):
        tuned = checkpoints_in(tuned)
    named = dict(tuned) if isinstance(tuned, Mapping) else _name_models(list(tuned))
    if not named:
        raise ValueError("tuned is empty. Pass at least one model.")
    given = inspect.signature(compare).bind(base, list(named.values()), retention_dataset, **options)
    given.apply_defaults()
    job = ComparisonJob(**given.arguments)
    names = list(map(str, named))
    reports = {names[index]: report for index, report in job.reports().items()}
    errors = {names[index]: error for index, error in sorted(job.errors.items())}
    for name, error in errors.items():
        warnings.warn(f"{name} could not be scored: {error}", stacklevel=2)
    return Ranking(reports, {name: without_locations(error) for name, error in errors.items()})


def checkpoints_in(run: PathLike) -> list[Path]:
    """Return a run's checkpoint folders in step order, then the run's own folder if it holds a final model."""
    folder = Path(run).expanduser()
    by_step = {}
    for path in folder.glob("*"):
        if match := re.fullmatch(r"checkpoint-(\d+)", path.name):
            by_step[int(match[1])] = path
    if not by_step:
        raise ValueError(f"{run} holds no checkpoint-N folders. Name a run's output_dir, or list the models.")
    models = [by_step[step] for step in sorted(by_step)]
    if any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        models.append(folder)
    return models


def _name_models(models: list[Model]) -> dict[str, Model]:
    """Name each model by the shortest path suffix that tells all of them apart, or else number them."""
    paths = list(map(_path_parts, models))
    for length in (1, 2, 3):
        names = ["/".join(path[-length:]) for path in paths]
        if len(set(names)) == len(models):
            return dict(zip(names, models, strict=True))
    return {f"{number}: {path[-1]}": model for number, (path, model) in enumerate(zip(paths, models, strict=True), 1)}


def _path_parts(model: Model) -> tuple[str, ...]:
    if is_url(model) or isinstance(model, Endpoint):
        endpoint = model if isinstance(model, Endpoint) else Endpoint(str(model))
        return Path(endpoint.model or "served").parts[-1:]
    if not isinstance(model, str | os.PathLike):
        return ("model",)
    return Path(model).resolve().parts[1:] if os.path.isdir(model) else (os.fspath(model),)

"""`repair`: bring back what a finished fine-tune forgot."""

import torch

from replay_trainer.config import DEFAULT_BATCH_SIZE
from replay_trainer.config.values import Budgeted
from replay_trainer.data.tokenizing import Processor
from replay_trainer.files import PathLike
from replay_trainer.repairing.job import RepairJob
from replay_trainer.report.report import Report


def repair(
    base: torch.nn.Module | PathLike,
    tuned: torch.nn.Module | PathLike,
    new_data: object,
    replay_dataset: object = "self",
    retention_dataset: object = None,
    max_drop: Budgeted = None,
    output_dir: PathLike = "repaired",
    processing_class: Processor | PathLike | None = None,
    distill_steps: int | None = None,
    *,
    adapter_base: PathLike | None = None,
    filter_strength: float | None = None,
    learning_rate: float | None = None,
    keep_gain: float = 0.95,
    max_length: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    dtype: str | torch.dtype | None = None,
    device: str | None = None,
    seed: int = 42,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> Report:
    """Filter a tune's change, train briefly with the base as teacher, and save the model with its card.

    The inputs are left as they are. Called again after an interruption, it resumes from what it had finished.

    Args:
        base, tuned: Models, or their folders or Hub ids. `tuned` may be a PEFT adapter, which stays one.
        new_data: A sample of what `tuned` was trained on, or rows like them: a dataset, a path or a Hub id.
        replay_dataset: Rows of what the base knew, given likewise. With `"self"`, the base writes its own.
        retention_dataset: Items to report on, as for `compare`. By default `"standard:quick"` for a chat model, and
            else held-out replay rows. Held-out new rows are the target, unless a slice is marked as one.
        max_drop: A budget, as for `compare`. The repair then keeps the best target that is within it.
        output_dir: A new or empty folder.
        processing_class: A tokenizer, or its name, for both models. By default each uses its own.
        distill_steps: Steps of training after the filter. With 0 it only filters.
        adapter_base: The model that an adapter was trained on, where the one that it names has moved.
        filter_strength: The filter's λ, or 0 for no filter. By default it is chosen on validation rows.
        learning_rate: By default it follows from how far the tune moved the weights.
        keep_gain: Without a budget, the repair forgets least while keeping this share of the tune's gain.
        max_length: The most tokens of a row that it learns from. By default 2,048, or the model's context.
        batch_size: The most rows in a forward pass that scores.
        dtype, device: For scoring, as for `compare`. The result is saved in the tuned model's own dtype.
        seed: For the rows that are drawn and written.
        trust_remote_code: Allow a model's own code to run.
        progress: Show progress bars.

    Returns:
        The repaired model against the base. Its `repair` has the tuned model's results, and all that was tried.
    """
    return RepairJob(**locals()).run()

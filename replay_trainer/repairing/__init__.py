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
    keep_gain: float = 0.97,
    scope: str | None = None,
    max_length: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    dtype: str | torch.dtype | None = None,
    device: str | None = None,
    load_in_4bit: bool = False,
    seed: int = 42,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> Report:
    """Train a tuned model briefly with its base as the teacher, and save the result with its card.

    The inputs are left as they are. Called again after an interruption, it resumes. Under `accelerate launch`, every
    process calls it, and it trains with the launcher's DDP, ZeRO or FSDP2.

    Args:
        base, tuned: Models, or their folders or Hub ids. `tuned` may be a PEFT adapter, which stays one.
        new_data: A sample of what `tuned` was trained on, or rows like them: a dataset, a path or a Hub id.
        replay_dataset: Rows of what the base knew, given likewise. With `"self"`, the base writes its own.
        retention_dataset: Items to report on, as for `compare`. By default `"standard:quick"` for a chat model, and
            else held-out replay rows. Held-out new rows are the target, unless a slice is marked as one.
        max_drop: A budget, as for `compare`. The repair then keeps the best target that is within it.
        output_dir: A new or empty folder.
        processing_class: A tokenizer, or its name, for both models. By default each uses its own.
        distill_steps: Steps of training. By default it stops when forgetting stops falling. With 0 it filters the
            tune's weight change instead, which needs no backward pass.
        adapter_base: The model that an adapter was trained on, where the one that it names has moved.
        filter_strength: The λ of a filter on the weight change, or 0 for none. By default only a chat task with exact
            answers is filtered before training. With `distill_steps=0`, λ is chosen on validation rows.
        learning_rate: By default it follows from how far the tune moved the weights.
        keep_gain: Without a budget, the repair forgets least while keeping this share of the tune's gain.
        scope: "everywhere" leaves a new style, persona or language in place, and "task" keeps the tune to prompts like
            those of `new_data`. By default it is chosen from them, as a trainer does.
        max_length: The most tokens of a row that it learns from. By default 2,048, or the model's context.
        batch_size: The most rows in a forward pass that scores.
        dtype, device: For scoring, as for `compare`. The result is saved in the tuned model's own dtype.
        load_in_4bit: Quantize the model beneath an adapter, as QLoRA does.
        seed: For the rows that are drawn and written.
        trust_remote_code: Allow a model's own code to run.
        progress: Show progress bars.

    Returns:
        The repaired model against the base. Its `repair` has the tuned model's results, and each candidate's.
    """
    return RepairJob(**locals()).run()

"""Gives a run without retention data the standard suite, at a size that suits the run's length."""

from dataclasses import replace

from replay_trainer.evaluate.slices import is_target, load_slices
from replay_trainer.evaluate.standard_suite import SUITE_MAX_LENGTH
from replay_trainer.run.facts import RunFacts
from replay_trainer.run.plan import Options
from replay_trainer.training.backend import TrainerBackend

# Each size of the suite, and the fewest trained tokens for it. The first two then add about a tenth to the run. The
# last is for trial runs.
_FEWEST_TOKENS = {"standard": 4_000_000, "standard:quick": 1_000_000, "smoke": 8_000, "smoke:tiny": 0}
_ASSUMED_ROW_LENGTH = 256


def default_suite(options: Options, facts: RunFacts) -> str | None:
    """Return the name of the suite to add, or None if the run has retention data or the suite does not fit."""
    has_retention = not all(map(is_target, options.retention_dataset or ()))
    if has_retention or not options.may_add_suite or not facts.is_language_model:
        return None
    if (facts.encoder.context or SUITE_MAX_LENGTH) < SUITE_MAX_LENGTH:
        return None
    tokens = facts.steps * facts.step_rows * (facts.row_tokens or _ASSUMED_ROW_LENGTH)
    return next(name for name, fewest in _FEWEST_TOKENS.items() if tokens >= fewest)


def with_suite(options: Options, suite: str | None) -> Options:
    """Return the final options. The suite is scored only before and after training, unless the user says otherwise."""
    options = replace(options, may_add_suite=False)
    if suite is None:
        return options
    config = replace(options.config, retention_steps=options.config.retention_steps or 0)
    return replace(options, config=config, retention_dataset=[*(options.retention_dataset or ()), *load_slices(suite)])


def can_check_as_it_is(backend: TrainerBackend) -> bool:
    """Return whether the hooks can follow this run. The check alone is no reason to refuse or to change a setup."""
    try:
        backend.engine.check_data_parallel()
    except (ValueError, ImportError):
        return False
    return backend.args.n_gpu <= 1

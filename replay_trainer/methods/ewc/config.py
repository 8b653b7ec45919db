"""The settings of the penalties."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from replay_trainer.config.sequence import SequenceSettings
from replay_trainer.config.settings import OLD_ROWS, PRIVATE, PROTECTS, setting
from replay_trainer.config.values import Data
from replay_trainer.methods.settings import MethodSettings

if TYPE_CHECKING:
    from replay_trainer.methods.base import Method
    from replay_trainer.methods.context import TaskStart

_ESTIMATION_SETTINGS = ("ewc_dataset", "ewc_rows", "ewc_labels")
_UNUSED_BY_IMPORTANCE = {
    "fisher": ("ewc_si_damping",),
    "mas": ("ewc_si_damping", "ewc_labels"),
    "si": _ESTIMATION_SETTINGS,
    "uniform": (*_ESTIMATION_SETTINGS, "ewc_si_damping", "ewc_gamma", "ewc_importance_file"),
}


@dataclass(kw_only=True)
class EWCSettings(MethodSettings):
    order = 30

    ewc_lambda: float | None = setting(None, "The strength of a penalty on moving important weights.", fallback=0.0)
    ewc_pull: float | None = setting(
        None, "Instead of ewc_lambda: set it, a tenth into the run, so that its gradient is this share of the task's."
    )
    ewc_importance: str = setting("fisher", "How weights are ranked: 'fisher', 'mas', 'si' or 'uniform'.")
    ewc_dataset: Data = setting(
        None,
        "Rows to estimate importance from, which are not trained on; or 'self'. Defaults to the replay data.",
        tags=[OLD_ROWS, PROTECTS, PRIVATE],
    )
    ewc_importance_file: str | None = setting(
        None, "Importance from save_importance, instead of estimating it.", tags=[PROTECTS, PRIVATE]
    )
    ewc_rows: int = setting(256, "The most rows that an estimate uses.")
    ewc_labels: str = setting("sampled", "Fisher's labels: 'sampled' from the model, or those of the 'data'.")
    ewc_gamma: float | None = setting(
        None, "Online EWC: after training, record this times the earlier importance plus the new rows' own."
    )
    ewc_si_damping: float = setting(1e-3, "SI's xi, which is added to each weight's squared change.")

    @property
    def has_penalty(self) -> bool:
        return bool(self.ewc_lambda or self.ewc_pull)

    @property
    def _uses_ewc(self) -> bool:
        """SI and online EWC record importance for later tasks, even in a run that has no penalty."""
        return self.has_penalty or self.ewc_importance == "si" or self.ewc_gamma is not None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_ewc_values()
        self._check_ewc_settings_are_used()

    def _check_ewc_values(self) -> None:
        if self.ewc_importance not in _UNUSED_BY_IMPORTANCE:
            raise ValueError(
                f"ewc_importance must be one of {list(_UNUSED_BY_IMPORTANCE)}, not {self.ewc_importance!r}."
            )
        if self.ewc_labels not in ("sampled", "data"):
            raise ValueError(f"ewc_labels must be 'sampled' or 'data', not {self.ewc_labels!r}.")
        self.check_numbers("ewc_lambda")
        self.check_numbers("ewc_rows", minimum=1, whole=True)
        for name in ("ewc_pull", "ewc_si_damping"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise ValueError(f"{name} must be a number above 0, not {value!r}.")
        if self.ewc_gamma is not None and not (isinstance(self.ewc_gamma, Real) and 0 <= self.ewc_gamma <= 1):
            raise ValueError(f"ewc_gamma must be from 0 to 1, not {self.ewc_gamma!r}.")
        if self.ewc_lambda and self.ewc_pull:
            raise ValueError("ewc_lambda and ewc_pull each set the penalty's strength. Give one of them.")

    def _check_ewc_settings_are_used(self) -> None:
        given = [name for name in vars(self) if name.startswith("ewc_") and self.is_set(name)]
        if not self._uses_ewc and self.ewc_lambda is None:
            self.check_unused(given, "without ewc_lambda or ewc_pull. Drop it.")
        if self.ewc_importance_file is not None:
            unused = _ESTIMATION_SETTINGS if self.ewc_gamma is None else ["ewc_dataset"]
            self.check_unused(unused, "with ewc_importance_file. Drop it.")
        kind = self.ewc_importance
        self.check_unused(_UNUSED_BY_IMPORTANCE[kind], f"with ewc_importance={kind!r}. Drop it.")
        if given and not self._uses_ewc:  # Only a warning, since a sweep over ewc_lambda may include 0.
            message = f"With ewc_lambda=0 there is no penalty, so {', '.join(given)} will have no effect."
            warnings.warn(message, stacklevel=5)

    def make_methods(self, has_replay: bool) -> list["Method"]:
        from replay_trainer.methods.ewc.estimation import ImportanceSource
        from replay_trainer.methods.ewc.method import EWC

        methods = super().make_methods(has_replay)
        if not self._uses_ewc:
            return methods
        kind = self.ewc_importance
        lacks_source = self.ewc_importance_file is None and self.ewc_dataset is None and not has_replay
        if self.has_penalty and kind in ("fisher", "mas") and lacks_source:
            advice = "" if self.ewc_gamma is None else " On the first task of online EWC, set only ewc_gamma."
            raise ValueError(
                f"The penalty has nothing to estimate {kind!r} importance from. Set ewc_dataset ('self' if you have no "
                f"old data) or ewc_importance_file, or pass a replay_dataset.{advice}"
            )
        source = ImportanceSource(kind, self.ewc_dataset, self.ewc_importance_file, self.ewc_rows, self.ewc_labels)
        return [*methods, EWC(source, self.value_of("ewc_lambda"), self.ewc_pull, self.ewc_gamma, self.ewc_si_damping)]

    def check_sequence(self, sequence: SequenceSettings, has_replay_dataset: bool) -> None:
        super().check_sequence(sequence, has_replay_dataset)
        if self._uses_ewc and sequence.adapter_per_task:
            raise ValueError(
                f"A penalty has no effect with {sequence.adapter_per_task}, where earlier tasks never change."
            )

    def changes_for_task(self, task: "TaskStart") -> dict[str, Any]:
        """Make each task record the importance so far. A first task with nothing to protect has no penalty."""
        from replay_trainer.methods.ewc.estimation import RECORDED_FILE

        changes = super().changes_for_task(task)
        if not self._uses_ewc:
            return changes
        if task.protects_nothing:
            changes.update(ewc_lambda=0.0, ewc_pull=None)
        if self.ewc_importance == "uniform":
            if task.protects_nothing:
                changes["ewc_importance"] = EWCSettings.ewc_importance
            return changes
        if self.ewc_importance != "si" and self.ewc_gamma is None:
            changes["ewc_gamma"] = 1.0
        if task.earlier:
            changes.update(ewc_importance_file=str(task.earlier[-1] / RECORDED_FILE), ewc_dataset=None)
        return changes

    def fixed_in_sequence(self) -> dict[str, Any]:
        fixed = super().fixed_in_sequence()
        if self._uses_ewc and self.ewc_importance != "uniform":
            fixed["importance"] = self.ewc_importance
        return fixed

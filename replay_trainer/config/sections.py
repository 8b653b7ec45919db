"""Each method's settings, with the checks that need no model. The configs inherit them."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

from replay_trainer.config.values import Data, check_number, setting

# What a setting may have no effect without.
REPLAY, RETENTION = "replay_dataset", "retention_dataset"
ANY_ROWS = "replay_dataset or retention_dataset"
SELF_REPLAY, OLD_ROWS = 'replay_dataset="self"', "replay_dataset or ewc_dataset"
# These fields are None unless the user gives them. None then stands for this value, unless `auto` chooses another.
FALLBACKS: dict[str, object] = {
    "replay_loss_mean": "pooled",
    "first_token_weight": 1.0,
    "self_replay_length": 128,
    "self_replay_batch_size": 64,
    "self_replay_near": 0.0,
    "keep_budget": False,
    "steering_steps": 0.1,
    "buffer_size": 0,
    "ewc_lambda": 0.0,
}


class ConfigSection:
    """Some of a config's fields. Each class's own `_check` runs when the config is built."""

    _needs: ClassVar[
        dict[str, tuple[str, ...]]
    ] = {}  # By the data that they need, the fields that are idle without it.
    _old_rows: ClassVar[tuple[str, ...]] = ()  # The fields that hold rows of what the model knew.
    _old_knowledge: ClassVar[tuple[str, ...]] = ()  # Those, and any others that say what to protect.
    _own_adapters: ClassVar[tuple[str, ...]] = ()  # The fields that give each task a model of its own.

    def __post_init__(self) -> None:
        for section in type(self).__mro__:
            if "_check" in vars(section):
                vars(section)["_check"](self)

    def _check_numbers(self, *names: str, minimum: float = 0, whole: bool = False) -> None:
        """One that is None by default may be."""
        for name in names:
            if getattr(self, name) is not None or getattr(type(self), name) is not None:
                check_number(name, getattr(self, name), minimum=minimum, whole=whole)

    def _is_set(self, name: str) -> bool:
        """Whether the field asks for something other than what happens without it."""
        value, default = getattr(self, name), FALLBACKS.get(name, getattr(type(self), name))
        return value is not None and (default is None or value != default)

    def _marked(self, mark: str) -> list[str]:
        """The fields that some section lists under that name, and that are set."""
        return [name for section in type(self).__mro__ for name in vars(section).get(mark, ()) if self._is_set(name)]

    def _needing(self, data: str) -> list[str]:
        sections = reversed(type(self).__mro__)
        return [name for section in sections for name in vars(section).get("_needs", {}).get(data, ())]


def value_of(config: ConfigSection, name: str) -> Any:
    """The field's value or, if it was not given, its fallback."""
    value = getattr(config, name)
    return FALLBACKS.get(name) if value is None else value


@dataclass(kw_only=True)
class SelfReplaySettings(ConfigSection):
    self_replay_rows: int | None = setting(
        None, "Rows that the model writes. Defaults to as many as the run will draw, from 64 to 4,096."
    )
    self_replay_length: int | None = setting(
        None, "The most tokens that the model writes for a document or an answer. Defaults to 128."
    )
    self_replay_temperature: float = setting(1.0, "The temperature that it samples at. 0 is greedy.")
    self_replay_prompts: Data = setting(None, "A file or Hub id of prompts to answer, instead of writing its own.")
    self_replay_format: str | None = setting(
        None, "'chat' writes turns, and 'text' documents. Defaults to 'chat' if the tokenizer has a chat template."
    )
    self_replay_batch_size: int | None = setting(None, "Rows written at once, per device. Defaults to 64.")
    self_replay_near: float | None = setting(
        None, "The share of its rows whose prompts are like the new rows' in length and form. Defaults to 0."
    )
    self_replay_weight: float | None = setting(
        None, "Weight of the ordinary loss on its rows, beside data of yours. Defaults to replay_weight."
    )
    max_drift: float | None = setting(
        None, "Raise the KL weight, up to eightfold, while held-out rows of its own drift over so many nats a token."
    )

    _needs: ClassVar = {
        SELF_REPLAY: (
            *(f"self_replay_{name}" for name in ("rows", "length", "temperature", "prompts", "format", "batch_size")),
            *("self_replay_near", "self_replay_weight", "max_drift"),
        )
    }

    def _check(self) -> None:
        self._check_numbers("self_replay_rows", "self_replay_length", "self_replay_batch_size", minimum=1, whole=True)
        self._check_numbers("self_replay_temperature", "self_replay_near", "self_replay_weight", "max_drift")
        if (self.self_replay_near or 0) >= 1:
            raise ValueError(f"self_replay_near is a share of the rows, below 1, not {self.self_replay_near}.")
        if self.max_drift == 0:
            raise ValueError("max_drift must be above 0, since any training drifts. To not steer, leave it out.")
        for name in ("replay_ratio", "replay_kl_weight") if self.max_drift else ():
            if getattr(self, name) == 0:
                raise ValueError(f"max_drift steers the KL weight on replay rows, so {name} cannot be 0.")
        if self.self_replay_format not in (None, "chat", "text"):
            raise ValueError(f"self_replay_format must be 'chat' or 'text', not {self.self_replay_format!r}.")


@dataclass(kw_only=True)
class DistillationSettings(ConfigSection):
    replay_kl_weight: float | None = setting(
        None, "Weight of the KL to the starting model on replay rows. Off, except with self-replay or keep_budget."
    )
    first_token_weight: float | None = setting(
        None, "A factor on that KL at a replay row's first labelled token, which sets its format. Defaults to 1."
    )
    lwf_weight: float = setting(0.0, "Weight of the same KL on new rows: Learning without Forgetting.")
    teacher_top_k: int | None = setting(
        None, "Store the starting model's so many likeliest tokens beforehand, and keep no copy of it."
    )

    _needs: ClassVar = {REPLAY: ("replay_kl_weight", "first_token_weight")}

    def _check(self) -> None:
        self._check_numbers("replay_kl_weight", "first_token_weight", "lwf_weight")
        self._check_numbers("teacher_top_k", minimum=1, whole=True)


@dataclass(kw_only=True)
class BudgetSettings(ConfigSection):
    keep_budget: bool | None = setting(None, "Steer the KL weights so that every slice ends within max_drop.")
    on_budget_miss: str = setting(
        "report",
        "Under keep_budget, 'report' keeps the trained weights and their verdict. 'repair' replaces them with a "
        "checkpoint or interpolation that is within the budget, and 'filter' tries the filtered change too.",
    )
    steering_steps: float | None = setting(
        None, "Steer every so many steps or, below 1, every such fraction of the run. Defaults to 0.1."
    )

    _needs: ClassVar = {REPLAY: ("keep_budget", "on_budget_miss", "steering_steps")}

    def _check(self) -> None:
        check_steps("steering_steps", value_of(self, "steering_steps"))
        if self.on_budget_miss not in ("repair", "filter", "report"):
            raise ValueError(f"on_budget_miss must be 'repair', 'filter' or 'report', not {self.on_budget_miss!r}.")
        may_be_chosen = self.keep_budget is None and self._is_set("auto") and self._is_set("max_drop")
        is_kept = self.keep_budget or may_be_chosen
        for name in filter(self._is_set, () if is_kept else ("on_budget_miss", "steering_steps")):
            raise ValueError(f"{name} has no effect without keep_budget=True. Set that, or drop it.")
        if self.keep_budget and not self._is_set("max_drop"):
            raise ValueError("keep_budget needs a budget to keep. Set max_drop, such as {'loss': 0.05, 'accuracy': 2}.")
        for name in ("replay_ratio", "replay_kl_weight", "steering_steps") if self.keep_budget else ():
            if getattr(self, name) == 0:
                raise ValueError(f"keep_budget steers the KL weight on replay rows, so {name} cannot be 0.")


def check_steps(name: str, every: float) -> None:
    check_number(name, every)
    if every > 1 and every % 1:
        raise ValueError(f"{name} must be a whole number or a fraction below 1: {every}.")


@dataclass(kw_only=True)
class EWCSettings(ConfigSection):
    ewc_lambda: float | None = setting(None, "The strength of a penalty on moving important weights.")
    ewc_pull: float | None = setting(
        None, "Instead of ewc_lambda: set it, a tenth into the run, so that its gradient is this share of the task's."
    )
    ewc_importance: str = setting("fisher", "How weights are ranked: 'fisher', 'mas', 'si' or 'uniform'.")
    ewc_dataset: Data = setting(
        None, "Rows to estimate importance from, which are not trained on; or 'self'. Defaults to the replay data."
    )
    ewc_importance_file: str | None = setting(None, "Importance from save_importance, instead of estimating it.")
    ewc_rows: int = setting(256, "The most rows that an estimate uses.")
    ewc_labels: str = setting("sampled", "Fisher's labels: 'sampled' from the model, or those of the 'data'.")
    ewc_gamma: float | None = setting(
        None, "Online EWC: after training, record this times the earlier importance plus the new rows' own."
    )
    ewc_si_damping: float = setting(1e-3, "SI's xi, which is added to each weight's squared change.")

    _old_rows: ClassVar = ("ewc_dataset",)
    _old_knowledge: ClassVar = ("ewc_dataset", "ewc_importance_file")
    _ESTIMATING: ClassVar = ("ewc_dataset", "ewc_rows", "ewc_labels")
    _UNUSED_BY_IMPORTANCE: ClassVar = {
        "fisher": ("ewc_si_damping",),
        "mas": ("ewc_si_damping", "ewc_labels"),
        "si": _ESTIMATING,
        "uniform": (*_ESTIMATING, "ewc_si_damping", "ewc_gamma", "ewc_importance_file"),
    }

    @property
    def _has_penalty(self) -> bool:
        return bool(self.ewc_lambda or self.ewc_pull)

    @property
    def _records_importance(self) -> bool:
        """Whether the run leaves importance for the tasks that follow."""
        return self.ewc_importance == "si" or self.ewc_gamma is not None

    def _check(self) -> None:
        kind, file = self.ewc_importance, self.ewc_importance_file
        if kind not in self._UNUSED_BY_IMPORTANCE:
            raise ValueError(f"ewc_importance must be one of {list(self._UNUSED_BY_IMPORTANCE)}, not {kind!r}.")
        if self.ewc_labels not in ("sampled", "data"):
            raise ValueError(f"ewc_labels must be 'sampled' or 'data', not {self.ewc_labels!r}.")
        self._check_numbers("ewc_lambda")
        check_number("ewc_rows", self.ewc_rows, minimum=1, whole=True)
        for name in ("ewc_pull", "ewc_si_damping"):
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, Real) and 0 < float(value) < math.inf
            ):
                raise ValueError(f"{name} must be a number above 0, not {value!r}.")
        if self.ewc_gamma is not None and not (isinstance(self.ewc_gamma, Real) and 0 <= self.ewc_gamma <= 1):
            raise ValueError(f"ewc_gamma must be from 0 to 1, not {self.ewc_gamma!r}.")
        if self.ewc_lambda and self.ewc_pull:
            raise ValueError("ewc_lambda and ewc_pull each set the penalty's strength. Give one of them.")
        unused = dict.fromkeys(self._UNUSED_BY_IMPORTANCE[kind], f"with ewc_importance={kind!r}")
        if file is not None:
            estimating = ("ewc_dataset",) if self.ewc_gamma is not None else self._ESTIMATING
            unused |= dict.fromkeys(estimating, "with ewc_importance_file")
        idle = [] if self._has_penalty or self._records_importance else [n for n in vars(self) if n.startswith("ewc_")]
        if self.ewc_lambda is None:
            unused |= dict.fromkeys(idle, "without ewc_lambda or ewc_pull")
        for name in filter(self._is_set, unused):
            raise ValueError(f"{name} has no effect {unused[name]}. Drop it.")
        if idle := list(filter(self._is_set, idle)):  # As in a sweep that includes 0.
            warnings.warn(
                f"With ewc_lambda=0 there is no penalty, so {', '.join(idle)} will have no effect.", stacklevel=5
            )


@dataclass(kw_only=True)
class GEMSettings(ConfigSection):
    gradient_projection: str | None = setting(
        None,
        "Keep each step from raising the loss on replay data: 'gem' on each source, or 'agem' on their mix. Those move "
        "the gradient. 'gem_update' and 'agem_update' move the optimizer's update, as Adam needs.",
    )
    projection_rows: int | None = setting(None, "Rows in each of those memory gradients. Defaults to a step's rows.")
    projection_margin: float | None = setting(
        None, "On the update: the least cosine with each memory's descent. Defaults to 0.1 under Adam, and else to 0."
    )

    _needs: ClassVar = {REPLAY: ("gradient_projection", "projection_rows", "projection_margin")}

    def _check(self) -> None:
        self._check_numbers("projection_rows", minimum=1, whole=True)
        if self.gradient_projection not in (None, *(kinds := ["gem", "agem", "gem_update", "agem_update"])):
            raise ValueError(f"gradient_projection must be one of {kinds}, not {self.gradient_projection!r}.")
        self._check_numbers("projection_margin")
        if self.projection_margin is not None and not str(self.gradient_projection).endswith("_update"):
            raise ValueError("projection_margin is for gradient_projection='gem_update' or 'agem_update'. Drop it.")
        if (self.projection_margin or 0) >= 1:
            raise ValueError(f"projection_margin is a cosine, and must be below 1, not {self.projection_margin}.")
        if self.projection_rows and not self.gradient_projection:
            raise ValueError("projection_rows has no effect without gradient_projection. Set that, or drop it.")


@dataclass(kw_only=True)
class ColumnSettings(ConfigSection):
    column_rank: int | None = setting(None, "Train a new progressive column of this rank for each task.")

    _own_adapters: ClassVar = ("column_rank",)

    def _check(self) -> None:
        self._check_numbers("column_rank", minimum=1, whole=True)


@dataclass(kw_only=True)
class HATSettings(ConfigSection):
    hat: bool = setting(False, "Hard Attention to the Task: each task takes and gates some units of one adapter.")
    hat_rank: int = setting(16, "That adapter's units in each linear layer, for all the tasks together.")
    hat_sparsity: float = setting(0.75, "HAT's c: the weight of the loss on taking free units.")

    _own_adapters: ClassVar = ("hat",)

    def _check(self) -> None:
        self._check_numbers("hat_rank", minimum=1, whole=True)
        self._check_numbers("hat_sparsity")
        for name in filter(self._is_set, () if self.hat else ("hat_rank", "hat_sparsity")):
            raise ValueError(f"{name} has no effect without hat=True. Set that, or drop it.")

"""Which settings `auto=True` stands for, and why. None depends on the model's size or on the learning rate."""

from typing import Any

from replay_trainer.config.weights import AUTO, FIRST_TOKEN_FACTOR, PREFERENCE_FACTOR
from replay_trainer.data.mixing import source_shares
from replay_trainer.data.rows import size_of
from replay_trainer.evaluate.slices import Slice, is_target
from replay_trainer.methods.config import RoDConfig
from replay_trainer.methods.steering.budget import CAUTIOUS_START
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.self_replay import NEAR_LENGTH_DIVISOR, generated_row_length
from replay_trainer.replay.sources import SELF, ReplayData, training_exchanges
from replay_trainer.run.default_suite import default_suite
from replay_trainer.run.facts import RunFacts
from replay_trainer.run.plan import Options

RATIO = 0.125
SMALL_STEP_RATIO = 0.25  # For steps so small that `RATIO` would give them less than one replay row.
MAX_RATIO = 0.5
MIN_REPLAYED_ROWS = 128  # No loss weight makes up for too few rows. Doubled when there is a budget.
MAX_DRIFT = 0.2
SELF_REPLAY_SHARE = 0.25  # Of the replay rows, when the user gives some too.
NEAR_SHARE = 0.5
TOP_K = 32
GPU_GENERATION_BATCH_SIZE = 256
_STEPS_PER_CHECK = 25
_MAX_CHECKS = 10
# The cost of a token, relative to that of training on it.
_TEACHER_COST = 1 / 3
_GENERATION_COST = 2 / 3


class AutoRule:
    """Chooses the settings as it is made.

    Attributes:
        settings: The chosen config fields. Those that the user has set are left out.
        reasons: A sentence for each choice, which is printed and put in the card.
        self_replay_name: The name of the self-replay source, if there is one.
        suite: The standard suite to measure retention on, if the user gave no slices.
    """

    def __init__(self, options: Options, facts: RunFacts, given: ReplayData, slices: list[Slice]) -> None:
        self._config = options.config
        self._facts = facts
        self._given = given
        self._has_buffer = isinstance(options.replay_dataset, ReplayBuffer)
        self._is_fixed_replay = options.policy_factory is None
        self._has_rows = bool(given.parts) or self._has_buffer
        self._is_task = options.task is not None
        self.settings: dict[str, Any] = {}
        self.reasons: list[str] = []
        self.self_replay_name = given.self_replay_name
        self.suite = default_suite(options, facts)
        self._may_add_suite = options.may_add_suite
        self._choose_rows()
        if self._config.replay_ratio != 0 and (self._has_rows or self.self_replay_name):
            self._choose_losses()
            self._choose_teacher()
            self._choose_steering()
            self._estimate_time()
        self._choose_retention(slices)

    def _set(self, **values: object) -> None:
        """Choose these values, except for the fields that the user has set."""
        self.settings |= {name: value for name, value in values.items() if getattr(self._config, name) is None}

    def _value(self, name: str) -> Any:
        return self.settings.get(name, self._config.value_of(name))

    def _choose_rows(self) -> None:
        config, facts = self._config, self._facts
        can_write = facts.is_language_model or config.self_replay_prompts is not None
        self.self_replay_name = self.self_replay_name or (SELF if can_write and not self._has_buffer else None)
        if not (self._has_rows or self.self_replay_name):
            if not (config.lwf_weight or config.has_penalty):
                raise ValueError(_nothing_to_replay(facts))
            self.reasons.append("No replay: this model cannot write rows, so it has only the methods that you set.")
        elif config.replay_ratio == 0:
            self.reasons.append("No replay, since replay_ratio is 0.")
        else:
            if not isinstance(config, RoDConfig):
                self._set(replay_ratio=self._ratio())
            self._describe_rows()

    def _ratio(self) -> float:
        facts = self._facts
        usual = RATIO if facts.step_rows * RATIO >= 1 else SMALL_STEP_RATIO
        if facts.backend.args.max_steps > 0:  # More replay would take the place of new rows.
            return usual
        fewest = MIN_REPLAYED_ROWS * (1 if self._config.max_drop is None else 2)
        return min(max(round(fewest / (fewest + facts.steps * facts.step_rows), 3), usual), MAX_RATIO)

    def _describe_rows(self) -> None:
        ratio = self._value("replay_ratio")
        kinds = ["yours"] if self._has_rows else []
        if self.self_replay_name:
            kinds.append(self._choose_self_replay())
            self._choose_source_weights(self.self_replay_name)
        share = f"{ratio:.1%} of the rows" if ratio else "Rows chosen on demand"
        self.reasons.append(f"{share} are replay: {' and '.join(kinds)}.")

    def _choose_self_replay(self) -> str:
        """Choose the self-replay settings, and return a description of the rows."""
        config, facts = self._config, self._facts
        self._set(self_replay_length=generated_row_length(facts.lengths[1] if facts.lengths else 0))
        if facts.backend.args.device.type != "cpu":
            self._set(self_replay_batch_size=GPU_GENERATION_BATCH_SIZE)
        if config.self_replay_prompts is None and training_exchanges(facts.backend, most=1):
            self._set(self_replay_near=NEAR_SHARE)
        text = f"the model's own, of up to {self._value('self_replay_length')} tokens"
        if self._has_rows:
            text += ", which protect what yours miss"
        near = self._value("self_replay_near")
        if near:
            text += f". {near:.0%} of those resemble the training prompts, where the training format spreads first"
        return text

    def _choose_source_weights(self, self_source: str) -> None:
        weights = self._config.replay_source_weights
        if self._given.parts and not (isinstance(weights, dict) and self_source in weights):
            sizes = {part.name: size_of(part.rows) for part in self._given.parts}
            shares = zip(sizes, source_shares(sizes, weights), strict=True)
            self.settings["replay_source_weights"] = {
                **{name: float(f"{(1 - SELF_REPLAY_SHARE) * share:.4g}") for name, share in shares},
                self_source: SELF_REPLAY_SHARE,
            }

    def _choose_losses(self) -> None:
        if not self._facts.can_distil or self._config.replay_kl_weight == 0:
            cause = "replay_kl_weight is 0" if self._facts.can_distil else "this model gives no probabilities"
            self.reasons.append(f"They get the ordinary loss, and no distillation, since {cause}.")
            return
        scale = PREFERENCE_FACTOR if self._facts.backend.always_keeps_own_batches else 1
        self._set(replay_loss_mean="separate", replay_kl_weight=round(scale * AUTO.kl, 3))
        self._set(replay_weight=round(scale * AUTO.label * self._has_rows, 3))
        if self._has_rows and self.self_replay_name:
            self._set(self_replay_weight=0.0)
        if self._value("self_replay_near"):
            self._set(first_token_weight=FIRST_TOKEN_FACTOR)
        self.reasons.append(
            f"Their mean KL from the starting model, times {self._value('replay_kl_weight'):g}, is added to the new "
            "rows' mean loss, so that each side counts the same however long its rows are."
        )

    def _choose_teacher(self) -> None:
        facts = self._facts
        if not self._value("replay_kl_weight"):
            return
        size = f"{facts.teacher_bytes / 2**20:,.0f} MB on each device"
        if self._is_fixed_replay and not (
            facts.teacher_fits or facts.backend.couples_rows or self._config.teacher_top_k
        ):
            self._set(teacher_top_k=TOP_K)
            self.reasons.append(f"A copy as teacher would take {size}, which may not fit.")
        if top_k := self._value("teacher_top_k"):
            self.reasons.append(f"The teacher's top {top_k} outputs are stored on disk first, and add no memory.")
        else:
            self.reasons.append(f"The teacher adds {size if facts.teacher_bytes else 'no memory: it needs no copy'}.")

    def _choose_steering(self) -> None:
        config = self._config
        if self.self_replay_name and "replay_kl_weight" in self.settings:
            self._set(max_drift=MAX_DRIFT)
        if drift := self._value("max_drift"):
            self.reasons.append(
                f"The KL weight rises while held-out rows of its own drift over {drift:g} nats a token."
            )
        if self._keeps_budget():
            checks = min(max(self._facts.steps // _STEPS_PER_CHECK, 2), _MAX_CHECKS)
            self._set(keep_budget=True, steering_steps=round(1 / checks, 3))
            start = f" It begins {CAUTIOUS_START:g} times as high." if drift else ""
            self.reasons.append(f"It is also steered to keep max_drop, by items that the report does not use.{start}")
            if config.on_budget_miss != "report":
                self.reasons.append("If it ends over budget, it falls back to earlier weights, as on_budget_miss asks.")

    def _keeps_budget(self) -> bool:
        """Return whether to steer the KL weight. A weight that the user gave is steered only if they ask for that."""
        config = self._config
        if config.keep_budget is not None:
            return config.keep_budget
        is_asked = config.steering_steps is not None or config.on_budget_miss != "report"
        may_move = is_asked or config.replay_kl_weight is None
        can_steer = config.max_drop is not None and bool(self._value("replay_kl_weight")) and not self._has_buffer
        return can_steer and may_move

    def _estimate_time(self) -> None:
        """Add a reason that estimates the run's time from token counts, relative to a run without replay."""
        facts, ratio = self._facts, self._value("replay_ratio")
        if not ratio:
            return
        generated_share = 0.0
        if self.self_replay_name:
            generated_share = SELF_REPLAY_SHARE if self._has_rows else 1.0
        relative_length = 1.0  # Of a replay row, to a new row.
        if facts.lengths and generated_share and not facts.backend.pack_length:
            row_length, labelled_length = facts.lengths
            near_saving = (1 - 1 / NEAR_LENGTH_DIVISOR) * self._value("self_replay_near")
            answer_length = self._value("self_replay_length") * (1 - near_saving)
            prompt_length = min(row_length - labelled_length, answer_length)
            relative_length += generated_share * ((prompt_length + answer_length) / row_length - 1)
        teacher_cost = _TEACHER_COST if self._value("replay_kl_weight") else 0.0
        cost = relative_length * (1 + teacher_cost + _GENERATION_COST * generated_share)
        is_longer = facts.backend.keeps_own_batches or facts.backend.args.max_steps <= 0
        times = (1 - ratio + ratio * cost) / (1 - ratio if is_longer else 1)
        rows = "Replay adds steps" if is_longer else "Within max_steps, replay takes new rows' places"
        self.reasons.append(
            f"{rows}. By the tokens, expect {times:.1f} times a plain run's time, before scoring. A model that is too "
            "small to fill its GPU takes more."
        )

    def _choose_retention(self, slices: list[Slice]) -> None:
        facts = self._facts
        if not all(map(is_target, slices)):
            self.reasons.append("The report is on your retention_dataset.")
        elif self.suite:
            self._set(retention_steps=0)
            self.reasons.append(f"The report is on the suite {self.suite!r}, since there is no retention_dataset.")
        elif self._may_add_suite:
            self.reasons.append(
                "Forgetting is not measured: the suite does not fit this model. Pass a retention_dataset."
            )
        if facts.backend.trainer.eval_dataset is None and not any(map(is_target, slices)) and not self._is_task:
            self.reasons.append(
                "The task itself is not measured. For that, pass an eval_dataset, or set holdout_rows to take rows "
                "out of training."
            )


def _nothing_to_replay(facts: RunFacts) -> str:
    remedy = {
        "causal": "Pass its tokenizer as processing_class, or a replay_dataset",
        "seq2seq": "Pass a replay_dataset, or inputs for it to answer as self_replay_prompts",
        "other": "Pass a replay_dataset: some hundreds of rows like those that it knew",
    }
    return (
        f"auto=True has nothing to replay: this {facts.model_name} cannot write its own rows. "
        f"{remedy[facts.encoder.kind]}. With no old rows at all, a head that is already trained can use lwf_weight=1."
    )

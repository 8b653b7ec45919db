"""Which settings are chosen automatically, and why. None depends on the model's size or on the learning rate."""

from typing import Any

from replay_trainer.config.weights import AUTO, AUTO_LWF, AUTO_STEP_SCALE, FIRST_TOKEN_FACTOR, PREFERENCE_FACTOR
from replay_trainer.data.mixing import source_shares
from replay_trainer.data.rows import size_of
from replay_trainer.evaluate.slices import Slice, is_target
from replay_trainer.methods.config import RoDConfig
from replay_trainer.replay.buffer import ReplayBuffer
from replay_trainer.replay.self_replay.writer import generated_row_length
from replay_trainer.replay.sources import SELF, ReplayData
from replay_trainer.run.default_suite import default_suite
from replay_trainer.run.facts import RunFacts
from replay_trainer.run.plan import Options
from replay_trainer.run.scope import choose_scope

RATIO = 0.125
SMALL_STEP_RATIO = 0.25  # For steps so small that `RATIO` would give them less than one replay row.
MAX_RATIO = 0.5
MIN_REPLAYED_ROWS = 128  # No loss weight makes up for too few rows. Doubled when there is a budget.
MIN_NEAR_ROWS = 640  # It takes this many short rows, beside those, to learn which prompts are not the task's.
MAX_DRIFT = 0.2
SELF_REPLAY_SHARE = 0.25  # Of the replay rows, when the user gives some too.
NEAR_SHARE = 0.67  # The least. It is more in a run that replays no more rows than the two minimums.
TOP_K = 32
GPU_GENERATION_BATCH_SIZE = 1024  # The most. Generation takes as many rows as the free memory holds.
_SHORTEST_LIMIT = 512  # A row that lists tools needs this many tokens, however short the new rows are.
_STEPS_PER_CHECK = 25
_MAX_CHECKS = 10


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
        self._is_rod = isinstance(options.config, RoDConfig)
        self._is_task = options.task is not None
        self._has_method = _has_method(options)
        self.settings: dict[str, Any] = {}
        self.reasons: list[str] = []
        self.self_replay_name = given.self_replay_name
        self.suite = default_suite(options, facts)
        self._may_add_suite = options.may_add_suite
        if facts.can_write_rows or self._config.self_replay_prompts is not None:
            self.self_replay_name = self.self_replay_name or (None if self._has_buffer else SELF)
        if self._config.replay_ratio == 0:
            self.reasons.append("No replay, since replay_ratio is 0.")
        elif self._has_rows or self.self_replay_name:
            self._choose_scope()
            self._choose_rows()
            self._choose_losses()
            self._choose_step_scale()
            self._choose_teacher()
            self._choose_steering()
        else:
            self._choose_without_rows()
        self._choose_retention(slices)

    def _set(self, **values: object) -> None:
        """Choose these values, except for the fields that the user has set."""
        self.settings |= {name: value for name, value in values.items() if getattr(self._config, name) is None}

    def _value(self, name: str) -> Any:
        return self.settings.get(name, self._config.value_of(name))

    def _choose_without_rows(self) -> None:
        if self._has_method:
            self.reasons.append("No replay: this model cannot write rows, so it has only the methods that you set.")
            return
        self.settings["lwf_weight"] = AUTO_LWF
        self.reasons.append(
            "This model cannot write rows to replay, so it is held near its starting outputs on the new rows (Learning "
            "without Forgetting). A replay_dataset of old rows protects it far better."
        )
        self._choose_teacher()

    def _choose_scope(self) -> None:
        facts = self._facts
        if not (facts.is_language_model and facts.encoder.has_chat_template):
            return
        profile = facts.chat_profile
        writes_own_prompts = self.self_replay_name and self._config.self_replay_prompts is None
        if writes_own_prompts and not profile.knows_template:
            self._set(self_replay_format="text")
        scope, cause = choose_scope(profile, bool(facts.exchanges))
        self._set(scope=scope)
        if self._config.scope:
            cause = "as you asked"
        if self._value("scope") == "task":
            meaning = (
                "Other prompts are held to their answers. For a style or persona that should spread, set 'everywhere'."
            )
        else:
            meaning = "All answers may change their style or format. To keep that to one task, set 'task'."
        self.reasons.append(f"scope={self._value('scope')!r}, {cause}. {meaning}")

    def _choose_rows(self) -> None:
        kinds = ["yours"] if self._has_rows else []
        if self.self_replay_name:
            self._choose_self_replay()
            self._choose_source_weights(self.self_replay_name)
            kinds.append("written by the model before training")
        whose = " and others ".join(kinds)
        if self._is_rod and not self._config.replay_ratio:
            self.reasons.append(f"Replay rows, {whose}, are chosen on demand.")
            return
        backend = self._facts.backend
        if self._is_fixed_replay and not (self._config.lwf_weight or backend.keeps_own_batches):
            self._set(replay_mode="added")
        self._set(replay_ratio=self._ratio())
        self._choose_near_share()
        ratio = self._value("replay_ratio")
        if self._is_added:
            rows = self._facts.step_rows
            self.reasons.append(
                f"Each step of {rows} new rows gets about {rows * ratio / (1 - ratio):.2g} replay rows, {whose}. Your "
                "steps and schedule stay as they are."
            )
        else:
            self.reasons.append(f"{ratio:.1%} of the rows in a batch are replay rows, {whose}.")

    @property
    def _is_added(self) -> bool:
        return self._value("replay_mode") == "added" or self._facts.backend.keeps_own_batches

    def _ratio(self) -> float:
        facts = self._facts
        usual = RATIO if facts.step_rows * RATIO >= 1 else SMALL_STEP_RATIO
        if facts.backend.args.max_steps > 0 and not self._is_added:  # More replay would take the place of new rows.
            return usual
        fewest = self._fewest_whole_rows + (MIN_NEAR_ROWS if self._value("self_replay_near") else 0)
        return min(max(round(fewest / (fewest + facts.steps * facts.step_rows), 3), usual), MAX_RATIO)

    @property
    def _fewest_whole_rows(self) -> int:
        return MIN_REPLAYED_ROWS * (1 if self._config.max_drop is None else 2)

    def _choose_near_share(self) -> None:
        """Give the short rows all that `MIN_NEAR_ROWS` added to the run. Whole rows cost several times as much."""
        ratio = self._value("replay_ratio")
        replayed = self._facts.steps * self._facts.step_rows * ratio / (1 - ratio)
        if "self_replay_near" in self.settings and replayed > 0:
            share = min(1 - self._fewest_whole_rows / replayed, MIN_NEAR_ROWS / replayed)
            self._set(self_replay_near=round(max(share, NEAR_SHARE), 2))

    def _choose_self_replay(self) -> None:
        config, facts, backend = self._config, self._facts, self._facts.backend
        self._set(self_replay_length=generated_row_length(facts.labelled_tokens))
        if backend.args.device.type != "cpu":
            self._set(self_replay_batch_size=GPU_GENERATION_BATCH_SIZE)
        if config.self_replay_prompts is None and facts.exchanges and self._value("scope") != "everywhere":
            self._set(self_replay_near=NEAR_SHARE)
        limit = min(_SHORTEST_LIMIT, facts.encoder.context or _SHORTEST_LIMIT)
        if (backend.max_length or limit) < limit and not (self._has_rows or backend.pack_length):
            self._set(replay_max_length=limit)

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
            cause = (
                "replay_kl_weight is 0" if self._facts.can_distil else "this model is not known to give probabilities"
            )
            self.reasons.append(f"They get the ordinary loss, and no distillation, since {cause}.")
            return
        scale = PREFERENCE_FACTOR if self._facts.backend.always_keeps_own_batches else 1
        self._set(replay_loss_mean="separate", replay_kl_weight=round(scale * AUTO.kl, 3))
        self._set(replay_weight=round(scale * AUTO.label * self._has_rows, 3))
        if self._has_rows and self.self_replay_name:
            self._set(self_replay_weight=0.0)
        if self._value("self_replay_near"):
            self._set(first_token_weight=FIRST_TOKEN_FACTOR)

    def _choose_step_scale(self) -> None:
        facts = self._facts
        # Preference losses and RL are too sensitive to the learning rate, and their KL weight is lower.
        is_supervised = facts.is_language_model and not facts.backend.keeps_own_batches
        if is_supervised and self._is_added and facts.divides_by_gradient_size and "replay_kl_weight" in self.settings:
            self._set(step_scale=AUTO_STEP_SCALE)
        if self._value("replay_kl_weight"):
            text = "On those rows the model is held near its starting outputs"
            if (scale := self._value("step_scale")) != 1:
                text += f". That slows the task, so each update is {scale:g} times as large (step_scale)"
            self.reasons.append(f"{text}.")

    def _choose_teacher(self) -> None:
        facts = self._facts
        if not (self._value("replay_kl_weight") or self._value("lwf_weight")):
            return
        size = f"{facts.teacher_bytes / 2**20:,.0f} MB on each device"
        if self._is_fixed_replay and not (
            facts.teacher_fits or facts.backend.couples_rows or self._config.teacher_top_k
        ):
            self._set(teacher_top_k=TOP_K)
            self.reasons.append(f"A copy of the starting model would take {size}, so its outputs go on disk instead.")
        elif facts.teacher_bytes and not self._config.teacher_top_k:
            self.reasons.append(f"A copy of the starting model takes {size}.")

    def _choose_steering(self) -> None:
        config = self._config
        if self.self_replay_name and "replay_kl_weight" in self.settings:
            self._set(max_drift=MAX_DRIFT)
        if self._keeps_budget():
            checks = min(max(self._facts.steps // _STEPS_PER_CHECK, 2), _MAX_CHECKS)
            self._set(keep_budget=True, steering_steps=round(1 / checks, 3))
            self.reasons.append("Protection is adjusted during the run to keep max_drop, on items of its own.")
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

    def _choose_retention(self, slices: list[Slice]) -> None:
        facts = self._facts
        if not all(map(is_target, slices)):
            self.reasons.append("Forgetting is measured on your retention_dataset.")
        elif self.suite:
            self._set(retention_steps=0)
            self.reasons.append(f"Forgetting is measured on the suite {self.suite!r}, before and after training.")
        elif self._may_add_suite:
            self.reasons.append(
                "Forgetting is not measured: the suite does not fit this model. Pass a retention_dataset."
            )
        else:
            return
        if facts.backend.trainer.eval_dataset is None and not any(map(is_target, slices)) and not self._is_task:
            self.reasons[-1] += " To measure the task too, pass an eval_dataset."


def why_unprotected(options: Options, facts: RunFacts) -> str | None:
    """Return why there is nothing to choose for this model, or None if there is."""
    config = options.config
    has_rows = options.replay_dataset is not None or config.self_replay_prompts is not None
    if has_rows or facts.can_write_rows or facts.has_outputs_to_keep or _has_method(options):
        return None
    remedy = "Pass a replay_dataset: some hundreds of rows like those that it knew"
    if facts.encoder.kind != "other" and facts.backend.tokenizer is None:
        remedy = "Pass its tokenizer as processing_class, or a replay_dataset"
    return f"this {facts.model_name} cannot write rows to replay. {remedy}."


def _has_method(options: Options) -> bool:
    return bool(options.methods or options.task_methods or options.config.make_methods(has_replay=False))

"""`max_drift`: raise the KL weight while the model drifts too far on rows of its own that it never trains on."""

import math
from collections.abc import Mapping
from typing import TypedDict, cast

import torch

from replay_trainer.files import Json
from replay_trainer.inference.logits import TopTokens
from replay_trainer.inference.outputs import OutputReader
from replay_trainer.inference.tiled_loss import kl_per_token
from replay_trainer.methods.built_in import BuiltIn, RunSettings
from replay_trainer.methods.context import Context
from replay_trainer.replay.fixed import collated
from replay_trainer.report.findings import Training
from replay_trainer.scoped import evaluating, private_rng

_TOP_K, _ROWS_IN_A_PASS = 64, 8
_EARLY_CHECKS, _STEPS_APART = (8, 16, 32, 64), 128  # A harsh tune shows early, and each check costs a few steps' rows.
_MOST_MOVE, _MOST_LEVEL = 2.0, 8.0


class DriftCheck(TypedDict):
    """`level` is the factor on the KL weight from that step on."""

    step: int
    drift: float | None
    level: float


def next_level(level: float, drift: float, most_drift: float) -> float:
    """Never below 1: a gentle tune drifts little, and still loses less under the whole weight."""
    move = drift / most_drift if math.isfinite(drift) else _MOST_MOVE
    return min(max(level * min(max(move, 1 / _MOST_MOVE), _MOST_MOVE), 1.0), _MOST_LEVEL)


class DriftSteering(BuiltIn):
    """It keeps the base's likeliest tokens on those rows, so it needs no teacher."""

    title, order, may_join = "max_drift", 15, True

    @classmethod
    def is_wanted(cls, plan: RunSettings) -> bool:
        return plan.config.max_drift is not None

    def on_start(self, _: Context) -> None:
        context, backend, source = self.context, self.context.backend, self.context.rows.held_out
        self._history: list[DriftCheck] = []
        if not context.is_new_start:
            return
        assert source is not None
        context.identify_teacher()
        rows = sorted(map(source.row, range(source.size or 0)), key=lambda row: len(row["input_ids"]))
        with private_rng(0):
            groups = (rows[at : at + _ROWS_IN_A_PASS] for at in range(0, len(rows), _ROWS_IN_A_PASS))
            self._batches = [backend.on_device(collated(source, group)) for group in groups]
        with backend.engine.ready_to_score(context.base_model) as base, evaluating(base), backend.engine.autocast():
            reader = OutputReader(base, self._batches[0])
            self._expected: list[TopTokens] = [reader.top_tokens(batch, _TOP_K) for batch in self._batches]

    def setup(self, _: Context) -> None:
        self._reader: OutputReader | None = None
        self.context.replay.loss.kl_level = 1.0

    def _drift(self) -> float:
        """Every rank reads every row, as a sharded model needs, and the first one's figure stands."""
        model, engine = self.context.model, self.context.backend.engine
        with private_rng(0), evaluating(model), engine.autocast():
            reader = self._reader = self._reader or OutputReader(model, self._batches[0])
            found = [(reader.read(batch), top) for batch, top in zip(self._batches, self._expected, strict=True)]
            each = torch.cat([kl_per_token(ours, top) for ours, top in found])
        engine.drop_prefetched()
        return self.context.ranks.gather(float(each.mean()))[0]

    def on_step_end(self) -> None:
        state, loss = self.context.state, self.context.replay.loss
        is_due = state.global_step in _EARLY_CHECKS or state.global_step % _STEPS_APART == 0
        if not is_due or state.global_step >= state.max_steps:
            return
        drift = self._drift()
        loss.kl_level = next_level(loss.kl_level, drift, self.config.max_drift or math.inf)
        known = drift if math.isfinite(drift) else None
        self._history.append({"step": state.global_step, "drift": known, "level": loss.kl_level})
        weight = loss.replay_kl * loss.kl_level * max(loss.kl_boosts.values(), default=1.0)
        self.context.log({"replay/drift": drift, "replay/kl_weight": weight})

    def state_dict(self) -> dict[str, list[DriftCheck]]:
        return {"history": self._history}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        self._history = list(cast(list[DriftCheck], state["history"]))
        self.context.replay.loss.kl_level = self._history[-1]["level"] if self._history else 1.0

    def identity(self) -> dict[str, Json]:
        return {"max_drift": self.config.max_drift}

    def summary(self) -> Mapping[str, Json]:
        return self.identity()

    def describe(self, training: Training, notices: list[str]) -> None:
        history = getattr(self, "_history", [])
        training["drift"] = cast(Json, list(history))
        if history and history[-1]["level"] == _MOST_LEVEL:
            notices.append(
                f"The KL weight reached its limit of {_MOST_LEVEL:g} times, and the drift stayed over max_drift. "
                "A lower learning rate would forget less."
            )

"""Has a repair's base model write the rows that a trainer would have had it write."""

from collections.abc import Sequence
from statistics import median

import torch

from replay_trainer.config.replay import SelfReplaySettings
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.repairing.rows import TokenizedRow
from replay_trainer.replay.self_replay.given_prompts import first_exchanges
from replay_trainer.replay.self_replay.writer import SelfReplayWriter, generated_row_length
from replay_trainer.run.scope import ChatProfile, chat_profile, choose_scope


class SelfReplayPlan:
    """Chooses the scope and the kinds of row, from the base model and the new rows.

    Args:
        encoder: The tuned model's, whose chat template the base may not know.
        scope: The user's choice, if any.

    Attributes:
        scope: None for a model that does not chat, unless the user gave one.
        reason: Why it is that scope.
    """

    def __init__(
        self, base: torch.nn.Module, encoder: Encoder, new_rows: Sequence[TokenizedRow], scope: str | None
    ) -> None:
        self.scope = scope
        self.reason = "as you asked"
        self._answer_length = median(sum(label >= 0 for label in row.tokens["labels"]) for row in new_rows)
        self._exchanges = first_exchanges(row.row for row in new_rows) if encoder.kind == "causal" else []
        self._profile = ChatProfile(knows_template=False, has_broad_prompts=False)
        if encoder.kind == "causal" and encoder.has_chat_template:
            self._profile = chat_profile(base, encoder, self._exchanges)
            if scope is None:
                self.scope, self.reason = choose_scope(self._profile, bool(self._exchanges))

    def writers(self, encoder: Encoder, seed: int) -> tuple[SelfReplayWriter, SelfReplayWriter | None]:
        """Return the writer of general rows, and any writer of short rows whose prompts resemble the new ones."""
        if encoder.kind == "seq2seq":
            raise ValueError("A sequence-to-sequence model cannot write its own inputs. Pass a replay_dataset.")
        config = SelfReplaySettings(
            self_replay_length=generated_row_length(self._answer_length),
            self_replay_format=None if self._profile.knows_template else "text",
        )
        writer = SelfReplayWriter(encoder, config, None, seed, self.scope)
        if not self._exchanges or self.scope == "everywhere":
            return writer, None
        return writer.with_task_prefixes(self._exchanges), writer.near(self._exchanges)

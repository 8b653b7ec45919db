"""Reference losses for the rows that a run will draw: the specialist's on new rows, the starting model's on replay."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import cast

import numpy as np
import torch
import transformers
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from replay_trainer.cache import Arrays, Cache
from replay_trainer.data.mixing import NEW, Draw
from replay_trainer.data.model_kinds import inner_model, model_kind
from replay_trainer.inference.runner import Runner
from replay_trainer.models.loading import StoredModel
from replay_trainer.models.location import Location
from replay_trainer.replay.candidates import Candidate, mean_losses
from replay_trainer.replay.rod.policy import SelectionPolicy

# Rows scored on each rank between two writes, and so the most that an interruption loses.
CHUNK_ROWS = 256
_SAMPLED_ROWS = 32


class ReferenceScorer:
    """Computes one model's loss on rows, through a disk cache. The model is run only on uncached rows.

    Args:
        weights: A hash of the model's weights, for the cache key.
        folder: The cache's parent folder.
        stack: Keeps the model ready for scoring until the stack is closed.
    """

    def __init__(
        self, policy: SelectionPolicy, model: torch.nn.Module, weights: str, folder: Path, stack: ExitStack
    ) -> None:
        self.policy = policy
        self.model = model
        self.stack = stack
        software = [policy.backend.engine.precision, torch.__version__, transformers.__version__]
        losses: Cache[Arrays] = Cache(folder / "losses", "losses", may_write=policy.backend.args.should_save)
        self.cache = losses.within([weights, *software])
        self._cached: dict[int, float] = {}
        for arrays in self.cache.values():
            self._cached.update(zip(arrays["keys"].tolist(), arrays["losses"].tolist(), strict=True))
        self._runner: Runner | None = None

    def losses(self, draws: list[Draw], title: str) -> Iterator[tuple[Draw, int, float]]:
        """Yield the draw, key and loss of each row that has labels. Every rank gets all the rows."""
        policy = self.policy
        ranks = self.policy.ranks
        batcher = policy.batcher()
        make_candidate = policy.candidate_maker()
        chunk_size = CHUNK_ROWS * ranks.count
        hidden = not policy.backend.shows_progress
        with tqdm(desc=title, total=len(draws), unit=" rows", disable=hidden, leave=False) as bar:
            for start in range(0, len(draws), chunk_size):
                chunk = draws[start : start + chunk_size]
                streamed = batcher.streamed(chunk)
                candidates = [
                    make_candidate(draw, batcher.row(draw, streamed)) for draw in chunk[ranks.index :: ranks.count]
                ]
                self._score([row for row in candidates if row.requests and row.key not in self._cached])
                local_losses = [(row.key, self._cached[row.key] if row.requests else None) for row in candidates]
                for draw, (key, loss) in zip(chunk, ranks.interleave(local_losses), strict=True):
                    if loss is not None:
                        yield draw, key, loss
                bar.update(len(chunk))

    def _score(self, missing: list[Candidate]) -> None:
        policy = self.policy
        engine = self.policy.backend.engine
        if not any(policy.ranks.gather(bool(missing))):
            return
        if self._runner is None:
            model = self.stack.enter_context(engine.ready_to_score(self.model))
            self._runner = policy.runner(model)
        with engine.autocast():
            local_losses = dict(
                zip((candidate.key for candidate in missing), mean_losses(self._runner, missing), strict=True)
            )
        scored = {
            key: loss for part in policy.ranks.gather(local_losses) for key, loss in part.items() if loss is not None
        }
        self._cached.update(scored)
        self.cache.add(
            {"keys": np.array(list(scored), np.int64), "losses": np.array(list(scored.values()), np.float64)}
        )

    def losses_by_key(self, side: int, title: str) -> dict[int, float]:
        """Return the loss of every row that the run will draw on one side: 0 for new rows, 1 for replay."""
        draws = [draw for draw in self.policy.drawn_rows() if (draw.source != NEW) == side]
        return {key: loss for _, key, loss in self.losses(draws, title)}

    def source_means(self) -> dict[str, float]:
        """Return the mean loss on an evenly spaced sample of each replay source."""
        sources = self.policy.sources
        losses: dict[str, list[float]] = {}
        draws = []
        for index, source in enumerate(sources[1:], 1):
            size = source.size or _SAMPLED_ROWS
            count = min(size, _SAMPLED_ROWS)
            draws += [Draw(index, row * size // count) for row in range(count)]
        for draw, _, loss in self.losses(draws, "Sampling the replay sources"):
            losses.setdefault(sources[draw.source].name, []).append(loss)
        return {name: sum(values) / len(values) for name, values in losses.items()}


def check_reference(reference: StoredModel | torch.nn.Module, policy: SelectionPolicy) -> None:
    """Raise unless the reference has the model's kind and vocabulary. Losses are compared token by token."""
    model = policy.backend.model
    tokenizer = policy.backend.tokenizer
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if isinstance(reference, StoredModel):
        config: object = reference.config
        reference_tokenizer = reference.tokenizer()
    else:
        name = getattr(inner_model(reference), "name_or_path", "")
        config = getattr(reference, "config", None)
        reference_tokenizer = (
            Location(os.fspath(name), None, False).tokenizer() if hasattr(tokenizer, "get_vocab") else None
        )
        if model_kind(reference) != model_kind(model):
            raise ValueError(
                f"reference_model is of the kind {model_kind(reference)!r}, and the model {model_kind(model)!r}."
            )
    if reference_tokenizer is not None and hasattr(tokenizer, "get_vocab"):
        matches = (
            cast(PreTrainedTokenizerBase, reference_tokenizer).get_vocab()
            == cast(PreTrainedTokenizerBase, tokenizer).get_vocab()
        )
    else:
        matches = _vocabulary_size(config) == _vocabulary_size(getattr(inner_model(model), "config", None))
    if not matches:
        raise ValueError(
            "reference_model has another tokenizer than the model, so their losses cannot be compared. "
            "Use a reference from the same family, saved with its tokenizer."
        )


def _vocabulary_size(config: object) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None) if hasattr(config, "get_text_config") else None

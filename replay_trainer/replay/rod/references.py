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
from replay_trainer.replay.rod.policy import Selector

# Rows scored on each rank between two writes, and so the most that an interruption loses.
CHUNK_ROWS = 256
_SAMPLED_ROWS = 32


class ReferenceScorer:
    """One model's losses, from the cache where they are in it. The model is readied only if some are missing."""

    def __init__(
        self, selector: Selector, model: torch.nn.Module, weights: str, folder: Path, stack: ExitStack
    ) -> None:
        self.selector, self.model, self.stack = selector, model, stack
        software = [selector.backend.engine.precision, torch.__version__, transformers.__version__]
        losses: Cache[Arrays] = Cache(folder / "losses", "losses", may_write=selector.backend.args.should_save)
        self.cache = losses.within([weights, *software])
        self._cached: dict[int, float] = {}
        for arrays in self.cache.values():
            self._cached.update(zip(arrays["keys"].tolist(), arrays["losses"].tolist(), strict=True))
        self._runner: Runner | None = None

    def losses(self, draws: list[Draw], title: str) -> Iterator[tuple[Draw, int, float]]:
        """Each labelled row's key and loss, on every rank."""
        selector, ranks = self.selector, self.selector.ranks
        batcher, make = selector.batcher(), selector.candidate_maker()
        width = CHUNK_ROWS * ranks.count
        hidden = not selector.backend.shows_progress
        with tqdm(desc=title, total=len(draws), unit=" rows", disable=hidden, leave=False) as bar:
            for start in range(0, len(draws), width):
                chunk = draws[start : start + width]
                streamed = batcher.streamed(chunk)
                own = [make(draw, batcher.row(draw, streamed)) for draw in chunk[ranks.index :: ranks.count]]
                self._score([found for found in own if found.requests and found.key not in self._cached])
                found = ranks.interleave([(one.key, self._cached[one.key] if one.requests else None) for one in own])
                yield from (
                    (draw, key, loss) for draw, (key, loss) in zip(chunk, found, strict=True) if loss is not None
                )
                bar.update(len(chunk))

    def _score(self, missing: list[Candidate]) -> None:
        selector, engine = self.selector, self.selector.backend.engine
        if not any(selector.ranks.gather(bool(missing))):
            return
        if self._runner is None:
            model = self.stack.enter_context(engine.ready_to_score(self.model))
            self._runner = selector.runner(model)
        with engine.autocast():
            own = dict(zip((found.key for found in missing), mean_losses(self._runner, missing), strict=True))
        scored = {key: loss for part in selector.ranks.gather(own) for key, loss in part.items() if loss is not None}
        self._cached.update(scored)
        self.cache.add(
            {"keys": np.array(list(scored), np.int64), "losses": np.array(list(scored.values()), np.float64)}
        )

    def table(self, side: int, title: str) -> dict[int, float]:
        """Side 0 is the new rows, and 1 replay."""
        draws = [draw for draw in self.selector.drawn_rows() if (draw.source != NEW) == side]
        return {key: loss for _, key, loss in self.losses(draws, title)}

    def source_means(self) -> dict[str, float]:
        """The mean loss on a sample of each replay source."""
        sources = self.selector.sources
        losses: dict[str, list[float]] = {}
        draws = [
            Draw(index, row * (source.size or _SAMPLED_ROWS) // count)
            for index, source in enumerate(sources)
            if index != NEW
            for count in [min(source.size or _SAMPLED_ROWS, _SAMPLED_ROWS)]
            for row in range(count)
        ]
        for draw, _, loss in self.losses(draws, "Sampling the replay sources"):
            losses.setdefault(sources[draw.source].name, []).append(loss)
        return {name: sum(found) / len(found) for name, found in losses.items()}


def check_reference(reference: StoredModel | torch.nn.Module, selector: Selector) -> None:
    """Its losses are compared token by token with the model's, so it must read the same tokens."""
    model, tokenizer = selector.backend.model, selector.backend.tokenizer
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if isinstance(reference, StoredModel):
        config, theirs = reference.config, reference.tokenizer()
    else:
        name, config = getattr(inner_model(reference), "name_or_path", ""), getattr(reference, "config", None)
        theirs = Location(os.fspath(name), None, False).tokenizer() if hasattr(tokenizer, "get_vocab") else None
        if model_kind(reference) != model_kind(model):
            raise ValueError(
                f"reference_model is of the kind {model_kind(reference)!r}, and the model {model_kind(model)!r}."
            )
    if theirs is not None and hasattr(tokenizer, "get_vocab"):
        matches = (
            cast(PreTrainedTokenizerBase, theirs).get_vocab() == cast(PreTrainedTokenizerBase, tokenizer).get_vocab()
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

"""Sampling in batches, shared among the ranks and kept on disk. Each row has random numbers of its own."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from replay_trainer.cache import Cache
from replay_trainer.config.replay import SelfReplaySettings
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks, input_device, is_sharded
from replay_trainer.files import digest
from replay_trainer.inference.generation import GenerationSettings, generate
from replay_trainer.inference.prefix_tree import tree_width
from replay_trainer.inference.thoughts import has_thought, may_think
from replay_trainer.scoped import evaluating, private_rng

Drawn = dict[str, tuple[str, bool]]
Seeds = Sequence[tuple[int, ...]]


class Sample(NamedTuple):
    text: str
    is_cut: bool


def sample_cache(folder: Path, may_write: bool) -> Cache[Drawn]:
    """Its key must change with the model's weights, settings and precision."""
    return Cache(folder / "samples", "samples", field="samples", may_write=may_write)


class Sampler:
    """All ranks call it together. `ready` gives the model, and is called only if the cache lacks a sample."""

    def __init__(
        self,
        ready: Callable[[], torch.nn.Module],
        encoder: Encoder,
        config: SelfReplaySettings,
        ranks: Ranks,
        cache: Cache[Drawn] | None,
    ) -> None:
        self._ready, self.encoder, self.ranks, self.cache = ready, encoder, ranks, cache
        self.temperature, self.batch_size = config.self_replay_temperature, config.value_of("self_replay_batch_size")
        self.rows_at_once = self.batch_size * ranks.count
        stored = cache.values() if cache and ranks.index == 0 else ()
        self._known = ranks.gather({key: sample for drawn in stored for key, sample in drawn.items()})[0]

    @cached_property
    def _model(self) -> torch.nn.Module:
        return self._ready()

    def sample(self, contexts: list[list[int]], seeds: Seeds, limit: int, ends: Sequence[int] = ()) -> list[Sample]:
        """`ends` are tokens that end a sample, beside the model's own."""
        marks = ["with the marks of thoughts"] * may_think(self.encoder.tokenizer)  # Earlier samples may lack them.
        keys = [
            digest([*request, limit, ends, self.temperature, *marks]) for request in zip(contexts, seeds, strict=True)
        ]
        missing = [index for index, key in enumerate(keys) if key not in self._known]
        batches = [missing[start : start + self.batch_size] for start in range(0, len(missing), self.batch_size)]

        def draw(batch: list[int]) -> Drawn:
            found = self._draw([contexts[i] for i in batch], [seeds[i] for i in batch], limit, ends)
            return {keys[index]: sample for index, sample in zip(batch, found, strict=True)}

        drawn = (
            {key: found for batch in self.ranks.map(draw, batches) for key, found in batch.items()} if missing else {}
        )
        self._known |= drawn
        if drawn and self.cache:
            self.cache.add(drawn)
        return [Sample(*self._known[key]) for key in keys]

    @cached_property
    def _tree_width(self) -> int:
        """The ranks of a sharded model must all take equally many passes, which `generate` sees to."""
        if self.encoder.kind != "causal" or is_sharded(self._model):
            return 0
        return tree_width(self._model, self.ranks.device or input_device(self._model)) or 0

    def _draw(self, contexts: list[list[int]], seeds: Seeds, limit: int, ends: Sequence[int]) -> list[Sample]:
        model, tokenizer = self._model, self.encoder.tokenizer
        device = self.ranks.device or input_device(model)
        uniforms = np.array([np.random.default_rng(seed).random(limit, np.float32) for seed in seeds])
        numbers = torch.from_numpy(uniforms).to(device)

        def choose(scores: torch.Tensor, rows: list[int], step: int) -> torch.Tensor:
            """Invert the distribution function at each row's next number."""
            if not self.temperature:
                return scores.argmax(1)
            totals = (scores[:, : len(tokenizer)].float() / self.temperature).softmax(1).cumsum(1)
            if totals[:, -1].isnan().any():
                raise ValueError("The model's outputs are not finite, so it cannot write rows. Try a wider dtype.")
            chosen = torch.searchsorted(
                totals, numbers[rows, step, None].to(totals.device) * totals[:, -1:], right=True
            )
            return chosen[:, 0].clamp(max=totals.shape[1] - 1)

        with evaluating(model), private_rng(0):
            share_prefix = max(map(len, contexts)) + limit <= self._tree_width
            settings = GenerationSettings(
                limit, choose, extra_end_tokens=ends, share_prefix=share_prefix, synced=is_sharded(model)
            )
            generated = [completion.ids for completion in generate(model, self.encoder, contexts, device, settings)]
        samples = []
        for context, ids in zip(contexts, generated, strict=True):
            # Alone, the new tokens would lose their leading space under some tokenizers.
            lead = context[-4:] if self.encoder.kind == "causal" else []
            is_plain = not has_thought(str(tokenizer.decode(ids)))  # A thought's marks may be special tokens.
            before, whole = (tokenizer.decode(part, skip_special_tokens=is_plain) for part in (lead, lead + ids))
            samples.append(Sample(str(whole)[len(before) :].rstrip("\ufffd"), len(ids) >= limit))
        return samples

"""Batched sampling from a model, split over the ranks and cached on disk. Each row has its own random seed."""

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
from replay_trainer.inference.kv_slots import longest_slot
from replay_trainer.inference.thoughts import has_thought, may_think
from replay_trainer.scoped import evaluating, private_rng

SamplesByKey = dict[str, tuple[str, bool]]
Seeds = Sequence[tuple[int, ...]]


class Sample(NamedTuple):
    """Generated text. `is_cut` is true if it reached the length limit."""

    text: str
    is_cut: bool


def sample_cache(folder: Path, may_write: bool) -> Cache[SamplesByKey]:
    """Return the cache of samples. The caller must key it by the model's weights, settings and precision."""
    return Cache(folder / "samples", "samples", field="samples", may_write=may_write)


class Sampler:
    """Samples continuations of token sequences. All ranks call `sample` together.

    Args:
        load_model: Returns the model. It is called only if a sample is missing from the cache.
    """

    def __init__(
        self,
        load_model: Callable[[], torch.nn.Module],
        encoder: Encoder,
        config: SelfReplaySettings,
        ranks: Ranks,
        cache: Cache[SamplesByKey] | None,
    ) -> None:
        self._load_model = load_model
        self.encoder = encoder
        self.ranks = ranks
        self.cache = cache
        self.temperature = config.self_replay_temperature
        self.batch_size = config.value_of("self_replay_batch_size")
        self.rows_at_once = self.batch_size * ranks.count
        stored = cache.values() if cache and ranks.index == 0 else ()
        self._samples = ranks.gather({key: sample for drawn in stored for key, sample in drawn.items()})[0]

    @cached_property
    def _model(self) -> torch.nn.Module:
        return self._load_model()

    def sample(self, contexts: list[list[int]], seeds: Seeds, limit: int, ends: Sequence[int] = ()) -> list[Sample]:
        """Return one continuation of each context.

        Args:
            contexts: The token ids to continue.
            seeds: A random seed for each context.
            limit: The most tokens to generate.
            ends: Tokens that end a sample, in addition to the model's end tokens.
        """
        # Samples that earlier releases cached may lack a reasoning model's thought tags, so its key differs.
        key_suffix = ["with the marks of thoughts"] if may_think(self.encoder.tokenizer) else []
        keys = [
            digest([*request, limit, ends, self.temperature, *key_suffix])
            for request in zip(contexts, seeds, strict=True)
        ]
        missing = [index for index, key in enumerate(keys) if key not in self._samples]
        batches = [missing[start : start + self.batch_size] for start in range(0, len(missing), self.batch_size)]

        def draw(batch: list[int]) -> SamplesByKey:
            samples = self._draw([contexts[i] for i in batch], [seeds[i] for i in batch], limit, ends)
            return {keys[index]: sample for index, sample in zip(batch, samples, strict=True)}

        drawn: SamplesByKey = {}
        if missing:
            for batch_samples in self.ranks.map(draw, batches):
                drawn |= batch_samples
        self._samples |= drawn
        if drawn and self.cache:
            self.cache.add(drawn)
        return [Sample(*self._samples[key]) for key in keys]

    @cached_property
    def _longest_slot(self) -> float:
        """The longest sequence for continuous batching, or 0 if the model cannot use it.

        A sharded model cannot: its ranks must run equally many passes, which only ordinary generation ensures.
        """
        if self.encoder.kind != "causal" or is_sharded(self._model):
            return 0
        return longest_slot(self._model, self.ranks.device or input_device(self._model))

    def _draw(self, contexts: list[list[int]], seeds: Seeds, limit: int, ends: Sequence[int]) -> list[Sample]:
        model = self._model
        tokenizer = self.encoder.tokenizer
        device = self.ranks.device or input_device(model)
        uniforms = np.array([np.random.default_rng(seed).random(limit, np.float32) for seed in seeds])
        numbers = torch.from_numpy(uniforms).to(device)

        def choose(scores: torch.Tensor, rows: list[int], steps: list[int]) -> torch.Tensor:
            """Sample each row's next token by inverse transform sampling, from the row's own random numbers."""
            if not self.temperature:
                return scores.argmax(1)
            cumulative = (scores[:, : len(tokenizer)].float() / self.temperature).softmax(1).cumsum(1)
            if cumulative[:, -1].isnan().any():
                raise ValueError("The model's outputs are not finite, so it cannot write rows. Try a wider dtype.")
            chosen = torch.searchsorted(
                cumulative, numbers[rows, steps, None].to(cumulative.device) * cumulative[:, -1:], right=True
            )
            return chosen[:, 0].clamp(max=cumulative.shape[1] - 1)

        with evaluating(model), private_rng(0):
            fits = max(map(len, contexts)) + limit <= self._longest_slot
            settings = GenerationSettings(
                [limit] * len(contexts),
                choose,
                extra_end_tokens=ends,
                slots=len(contexts) if fits else 0,
                synced=is_sharded(model),
            )
            generated = [completion.ids for completion in generate(model, self.encoder, contexts, device, settings)]
        samples = []
        for context, ids in zip(contexts, generated, strict=True):
            # Alone, the new tokens would lose their leading space under some tokenizers.
            context_tail = context[-4:] if self.encoder.kind == "causal" else []
            is_plain = not has_thought(str(tokenizer.decode(ids)))  # Thought tags may be special tokens.
            before, whole = (
                tokenizer.decode(part, skip_special_tokens=is_plain) for part in (context_tail, context_tail + ids)
            )
            samples.append(Sample(str(whole)[len(before) :].rstrip("\ufffd"), len(ids) >= limit))
        return samples

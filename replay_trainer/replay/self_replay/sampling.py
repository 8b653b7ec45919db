"""Batched sampling from a model, split over the ranks and cached on disk. Each row has its own random seed."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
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
from replay_trainer.inference.memory import in_parts_that_fit, rows_that_fit
from replay_trainer.scoped import evaluating, private_rng

SamplesByKey = dict[str, tuple[list[int], bool]]
# Continuous batching refills a batch as its rows end, so it is given several batches' worth at once.
_BATCHES_AT_ONCE = 4


class Request(NamedTuple):
    """The tokens to continue, the most tokens to add, and the seed of the random numbers."""

    context: list[int]
    limit: int
    seed: tuple[int, ...]


class Sample(NamedTuple):
    """Generated tokens. The last is the end token that the model wrote, unless the sample `is_cut` at its limit."""

    ids: list[int]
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
        self.rows_at_once = _BATCHES_AT_ONCE * self.batch_size * ranks.count
        stored = cache.values() if cache and ranks.index == 0 else ()
        self._samples = ranks.gather({key: sample for drawn in stored for key, sample in drawn.items()})[0]

    @cached_property
    def _model(self) -> torch.nn.Module:
        return self._load_model()

    def sample(
        self, requests: Sequence[Request], ends: Sequence[int] = (), on_finished: Callable[[], object] = lambda: None
    ) -> list[Sample]:
        """Return one sample for each request.

        Args:
            ends: Tokens that end a sample, beside the model's own.
            on_finished: Is called for each sample that this rank generates.
        """
        keys = [digest([*request, ends, self.temperature, "as tokens"]) for request in requests]
        missing = [index for index, key in enumerate(keys) if key not in self._samples]

        def draw(batch: list[int]) -> SamplesByKey:
            own = [requests[index] for index in batch]
            draw_rows = partial(self._draw, ends=ends, on_finished=on_finished)
            # Continuous batching backs off by itself, and the ranks of a sharded model must keep in step.
            if self._fits_slots(own) or is_sharded(self._model):
                samples = draw_rows(own)
            else:
                samples = in_parts_that_fit(draw_rows, own, lambda one: len(one.context) + one.limit)
            return {keys[index]: sample for index, sample in zip(batch, samples, strict=True)}

        drawn: SamplesByKey = {}
        if missing:
            for batch_samples in self.ranks.map(draw, self._batches(requests, missing)):
                drawn |= batch_samples
        self._samples |= drawn
        if drawn and self.cache:
            self.cache.add(drawn)
        return [Sample(*self._samples[key]) for key in keys]

    def _batches(self, requests: Sequence[Request], indices: list[int]) -> list[list[int]]:
        """Return a batch for each rank to refill as it goes, or else batches of rows with similar limits."""
        if self._fits_slots([requests[index] for index in indices]):
            return [indices[rank :: self.ranks.count] for rank in range(min(self.ranks.count, len(indices)))]
        indices = sorted(indices, key=lambda index: -requests[index].limit)
        longest = max(len(request.context) + request.limit for request in requests)
        device = self.ranks.device or input_device(self._model)
        size = min(self.ranks.gather(rows_that_fit(self._model, device, longest, self.batch_size)))
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    def _fits_slots(self, requests: Sequence[Request]) -> bool:
        return max(len(request.context) + request.limit for request in requests) <= self._longest_slot

    @cached_property
    def _longest_slot(self) -> float:
        """The longest sequence for continuous batching, or 0 if the model cannot use it.

        A sharded model cannot: its ranks must run equally many passes, which only ordinary generation ensures.
        """
        if self.encoder.kind != "causal" or is_sharded(self._model):
            return 0
        with evaluating(self._model):
            return longest_slot(self._model, self.ranks.device or input_device(self._model))

    def _draw(
        self, requests: Sequence[Request], ends: Sequence[int], on_finished: Callable[[], object]
    ) -> list[Sample]:
        model = self._model
        tokenizer = self.encoder.tokenizer
        device = self.ranks.device or input_device(model)
        limits = [request.limit for request in requests]
        uniforms = np.array([np.random.default_rng(one.seed).random(max(limits), np.float32) for one in requests])
        numbers = torch.from_numpy(uniforms).to(device)

        def choose(scores: torch.Tensor, rows: list[int], steps: list[int]) -> torch.Tensor:
            """Sample each row's next token by inverse transform sampling, from the row's own random numbers."""
            if not self.temperature:
                return scores.argmax(1)
            # An unnormalized softmax, in place. On a CPU, `softmax` takes three times as long.
            logits = scores[:, : len(tokenizer)].to(torch.float32, copy=True)
            logits.sub_(logits.amax(1, keepdim=True)).div_(self.temperature)
            cumulative = logits.exp_().cumsum_(1)
            if cumulative[:, -1].isnan().any():
                raise ValueError("The model's outputs are not finite, so it cannot write rows. Try a wider dtype.")
            chosen = torch.searchsorted(
                cumulative, numbers[rows, steps, None].to(cumulative.device) * cumulative[:, -1:], right=True
            )
            return chosen[:, 0].clamp(max=cumulative.shape[1] - 1)

        with evaluating(model), private_rng(0):
            settings = GenerationSettings(
                limits,
                choose,
                extra_end_tokens=ends,
                slots=self.batch_size if self._fits_slots(requests) else 0,
                on_finished=on_finished,
                synced=is_sharded(model),
            )
            completions = generate(model, self.encoder, [request.context for request in requests], device, settings)
        return [
            Sample(one.ids, is_cut=True) if one.end_token is None else Sample([*one.ids, one.end_token], is_cut=False)
            for one in completions
        ]

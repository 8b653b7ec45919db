"""Answers requests with a local model, in batches of similar length that are split among the ranks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from tqdm.auto import tqdm

from replay_trainer.data.batching import labelled_tokens
from replay_trainer.data.model_kinds import model_inputs, sums_its_loss, text_config
from replay_trainer.data.templates import shared_prefix
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks, input_device, is_sharded, reshard
from replay_trainer.inference.answers import greedy_answers, token_limit
from replay_trainer.inference.batched import BatchedScorer, BatchLoss
from replay_trainer.inference.kv_slots import longest_slot
from replay_trainer.inference.likelihood import TokenScorer
from replay_trainer.inference.memory import in_parts_that_fit
from replay_trainer.inference.output_layer import loss_and_logits
from replay_trainer.inference.prefix_tree import LONGEST_ROW, tree_batches, tree_width
from replay_trainer.inference.requests import (
    Answer,
    Batched,
    Decoding,
    Divergence,
    Forward,
    Generation,
    Likelihood,
    Reference,
    Request,
    ThinkingGeneration,
    TopK,
    with_nan_flag,
)
from replay_trainer.scoped import evaluating, private_rng

# A batch holds at most `batch_size * TOKENS_PER_ROW` tokens, so long rows go in smaller batches.
TOKENS_PER_ROW = 64
# A batch ends early rather than have a larger fraction of padding than this.
_MAX_PADDING = 0.1
# Prefix sharing pays off only with at least this many rows and, for likelihoods, this fraction of shared tokens.
_MIN_TREE_ROWS = 32
_MIN_SHARED_FRACTION = 0.25
_REFERENCE_TOP_K = 32
# Fewer rows are generated at a time if their prompts are longer than this.
_LONG_PROMPT = 1024
# A guess at the answer to each prompt, as token ids. Beyond rounding, it changes only the speed.
Drafts = Mapping[tuple[int, ...], list[int]]
# A function that answers a batch of requests, and the batches to give it, as indices of requests.
Job = tuple[Callable[..., list[Answer]], list[list[int]]]


def length_batches(lengths: Sequence[int], max_rows: int) -> Iterator[list[int]]:
    """Yield batches of indices, longest rows first so that an out-of-memory error comes at once."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padded_size = (len(batch) + 1) * lengths[batch[0]] if batch else 0
        padding = padded_size - tokens - lengths[index]
        is_wasteful = padding > max(_MAX_PADDING * padded_size, TOKENS_PER_ROW)
        if len(batch) == max_rows or padded_size > max_rows * TOKENS_PER_ROW or is_wasteful:
            yield batch
            batch = []
            tokens = 0
        batch.append(index)
        tokens += lengths[index]
    if batch:
        yield batch


def _chunks(indices: list[int], size: int) -> list[list[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _lookup(indices: list[int], batches: Iterable[list[int]]) -> list[list[int]]:
    """Replace each position in `batches` by the entry of `indices` at that position."""
    return [[indices[position] for position in batch] for batch in batches]


class Runner:
    """Answers requests with a local model.

    Args:
        model: The model, which may be sharded.
        encoder: The model's tokenizer and input format.
        batch_size: The most rows in a forward pass.
        ranks: The processes that share the work.
        loss_func: A trainer's `compute_loss_func`, for a model that returns no loss of its own.
        batch_loss: A trainer's loss for a whole batch, for rows that are scored together.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        encoder: Encoder,
        batch_size: int,
        ranks: Ranks,
        loss_func: Callable[..., torch.Tensor] | None = None,
        batch_loss: BatchLoss | None = None,
    ) -> None:
        self.model = model
        self.encoder = encoder
        self.batch_size = batch_size
        self.ranks = ranks
        self.loss_func = loss_func
        self.batch_loss = batch_loss
        self.device = ranks.device or input_device(model)

    def answer(
        self, requests: Sequence[Request], progress: str | None = None, drafts: Drafts | None = None
    ) -> list[Answer]:
        """Return the answers to `requests`, which all ranks must pass alike. Module modes and random state are kept.

        `progress` is the label of a progress bar, or None for no bar.
        """
        return self._answer(requests, self.ranks.map, progress, drafts or {})

    def answer_own(self, requests: Sequence[Request]) -> list[Answer]:
        """Return the answers to this rank's own requests, which must all be of one type. All ranks call this."""
        if not self._is_sharded:
            return self._answer(requests, Ranks().map, None, {}) if requests else []
        # A rank without requests must still run forward passes, so it borrows a request from another rank.
        borrowed = [request for first in self.ranks.gather(requests[:1]) for request in first]
        return self._answer(requests or borrowed[:1], self.ranks.map_own, None, {})[: len(requests)]

    def _answer(
        self,
        requests: Sequence[Request],
        map_batches: Callable[..., list[list[Answer]]],
        progress: str | None,
        drafts: Drafts,
    ) -> list[Answer]:
        answers: dict[int, Answer] = {}
        bar = tqdm(total=len(requests), desc=progress, disable=not progress or self.ranks.index > 0, leave=False)

        def advance(count: int = 1) -> None:
            bar.update(min(count * self.ranks.count, len(requests) - bar.n))

        generations = partial(self._generations, drafts=drafts, on_finished=advance)
        with evaluating(self.model), private_rng(0), bar:
            for work, batches in self._jobs(requests, generations):

                def run(batch: list[int], work: Callable[..., list[Answer]] = work) -> list[Answer]:
                    own = [requests[index] for index in batch]
                    if work is generations:
                        return work(own)
                    batch_answers = self._backing_off(work, own)
                    advance(len(batch))
                    return batch_answers

                for batch, batch_answers in zip(batches, map_batches(run, batches), strict=True):
                    answers.update(zip(batch, batch_answers, strict=True))
        reshard(self.model)
        return [answers[index] for index in range(len(requests))]

    def _backing_off(self, work: Callable[..., list[Answer]], requests: Sequence[Request]) -> list[Answer]:
        """Return `work(requests)`, in parts if memory runs out. The ranks of a sharded model must keep in step."""
        if self._is_sharded:
            return work(requests)
        return in_parts_that_fit(work, requests, lambda request: len(getattr(request, "input_ids", ())))

    def _jobs(self, requests: Sequence[Any], generations: Callable[..., list[Answer]]) -> Iterator[Job]:
        """Yield jobs of one request type each, since all ranks of a sharded model must do the same kind of work."""
        groups: dict[type, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, request in enumerate(requests):
            kind = Generation if isinstance(request, ThinkingGeneration) else type(request)
            groups[kind][self._batch_key(request)].append(index)
        if groups[Likelihood]:
            yield self._likelihood_job(requests, list(groups[Likelihood].values()))
        for indices in groups[TopK].values():
            yield self._scoring_job(requests, indices, self._scorer.top_k)
        for indices in groups[Divergence].values():
            yield self._scoring_job(requests, indices, self._scorer.divergences)
        for indices in (*groups[Generation].values(), *groups[Reference].values()):
            yield generations, self._generation_batches(requests, indices)
        if groups[Forward]:
            yield self._forward_job(requests, list(groups[Forward].values()))
        if groups[Batched] or groups[Decoding]:
            yield from self._batched_jobs(requests, [*groups[Batched].values(), *groups[Decoding].values()])

    def _forward_job(self, requests: Sequence[Forward], groups: list[list[int]]) -> Job:
        # A model's own loss is a mean over the batch, so only classification is batched. Even then, a causal
        # classifier without a pad token accepts only one row.
        config = getattr(self.model, "config", None)
        classify_size = self.batch_size if getattr(config, "pad_token_id", 0) is not None else 1
        batches = []
        for indices in groups:
            batches += _chunks(indices, classify_size if requests[indices[0]].classify else 1)
        return self._forwards, batches

    def _likelihood_job(self, requests: Sequence[Likelihood], groups: list[list[int]]) -> Job:
        """Batch likelihood requests. Each of `groups` holds the indices of requests with the same model input.

        Prefix trees are used only where they save much, as for several choices after one prompt.
        """
        indices = [index for group in groups for index in group]
        score = partial(self._scorer.likelihoods, end_of_turn=self.encoder.end_of_turn)
        if len(indices) >= 8 * _MIN_TREE_ROWS:
            distinct = sorted(requests[group[0]].input_ids[:-1] for group in groups)
            shared_tokens = sum(shared_prefix(*pair) for pair in pairwise(distinct))
            if shared_tokens > _MIN_SHARED_FRACTION * sum(map(len, distinct)):
                trees = self._tree_batches([requests[index].input_ids[:-1] for index in indices])
                if trees:
                    return partial(score, in_tree=True), _lookup(indices, trees)
        batches = length_batches([len(requests[group[0]].input_ids) for group in groups], self._scoring_batch_size)
        return partial(score, in_tree=False), [[index for row in batch for index in groups[row]] for batch in batches]

    def _scoring_job(
        self, requests: Sequence[Likelihood], indices: list[int], score: Callable[..., list[Answer]]
    ) -> Job:
        rows = [requests[index].input_ids for index in indices]
        trees = self._tree_batches(rows)
        batches = trees or length_batches(list(map(len, rows)), self._scoring_batch_size)
        return partial(score, in_tree=bool(trees)), _lookup(indices, batches)

    def _generation_batches(self, requests: Sequence[Generation], indices: list[int]) -> list[list[int]]:
        """Give each rank one batch, which it divides further. The ranks of a sharded model need equally many passes."""
        if self._is_sharded:
            return _lookup(indices, self._padded_batches([requests[index] for index in indices]))
        return [indices[rank :: self.ranks.count] for rank in range(min(self.ranks.count, len(indices)))]

    def _padded_batches(self, requests: Sequence[Generation]) -> list[list[int]]:
        """Return batches for transformers' `generate`, which runs each row to its batch's largest token limit."""
        lengths = [len(request.input_ids) for request in requests]
        by_limit: dict[int, list[int]] = defaultdict(list)
        for index in sorted(range(len(requests)), key=lambda index: -lengths[index]):
            by_limit[requests[index].max_new_tokens].append(index)
        batches = []
        for indices in by_limit.values():
            size = min(self.batch_size, max(1, 4 * self.batch_size * TOKENS_PER_ROW // lengths[indices[0]]))
            batches += _chunks(indices, size)
        return batches

    def _slots_for(self, request: Generation) -> int:
        """Return how many such rows are generated at a time. It halves each time that the prompt's length doubles."""
        halvings = ((len(request.input_ids) - 1) // _LONG_PROMPT).bit_length()
        return max(self.batch_size >> halvings, 1)

    def _tree_batches(self, rows: list[list[int]]) -> list[list[int]] | None:
        """Return batches to run as prefix trees, or None if the model or the rows do not suit them.

        The model is probed only if there are enough short rows to repay the probe.
        """
        if len(rows) < _MIN_TREE_ROWS or max(map(len, rows)) > LONGEST_ROW or not self._tree_width:
            return None
        width = min(self._tree_width, max(self.batch_size * TOKENS_PER_ROW, LONGEST_ROW))
        return list(tree_batches(rows, width))

    @cached_property
    def _tree_width(self) -> int | None:
        # The probe could fail on only one rank, and all ranks must make the same batches.
        is_alone = self.ranks.count == 1 and not self._is_sharded
        return tree_width(self.model, self.device) if self.encoder.kind == "causal" and is_alone else None

    @property
    def _scoring_batch_size(self) -> int:
        """The most rows in a scoring pass: the batch size, or fewer if the scorer limits the tokens in a pass."""
        most = self._scorer.most_tokens
        return self.batch_size if most is None else min(max(most // TOKENS_PER_ROW, 1), self.batch_size)

    def _batched_jobs(self, requests: Sequence[Batched | Decoding], groups: list[list[int]]) -> Iterator[Job]:
        synced_ranks = self.ranks if self._is_sharded else Ranks()
        scorer = BatchedScorer(self.model, self.encoder, self.device, synced_ranks, self.batch_loss)
        for indices in groups:
            first = requests[indices[0]]
            if isinstance(first, Decoding):
                # An audio clip takes as much memory as a long row.
                size = 1 if self.encoder.kind == "causal" else max(self.batch_size // 4, 1)
                yield scorer.decodings, _chunks(indices, size)
            elif first.predicts:
                yield scorer.predictions, _chunks(indices, self.batch_size)
            else:
                yield scorer.losses, _chunks(indices, 1)

    def _batch_key(self, request: Request) -> Hashable:
        """Return a key that is equal for requests of one type that can be run together."""
        if isinstance(request, Decoding):
            return tuple(request.inputs), request.max_new_tokens, request.stop, request.silence
        if isinstance(request, Batched):
            return tuple((name, request.predicts and value.shape) for name, value in request.inputs.items())
        if isinstance(request, TopK):
            return request.k
        if type(request) is Likelihood:  # Choices that differ only in their last token share a forward pass.
            if self.encoder.kind == "causal":
                return tuple(request.input_ids[:-1])
            return tuple(request.input_ids), tuple(request.labels)
        if isinstance(request, Generation):
            return self._slots_for(request), isinstance(request, Reference) and request.with_top
        if not isinstance(request, Forward):
            return None
        # Rows of one shape need no padding, which an arbitrary model might not mask.
        return request.classify, tuple((name, tuple(value.shape)) for name, value in request.features.items())

    @cached_property
    def _is_sharded(self) -> bool:
        """Computed on first use, since a trainer creates its runner before the engine shards the model."""
        return is_sharded(self.model)

    @cached_property
    def _scorer(self) -> TokenScorer:
        return TokenScorer(self.model, self.device)

    @cached_property
    def _longest_slot(self) -> float:
        return longest_slot(self.model, self.device) if self.encoder.kind == "causal" and not self._is_sharded else 0

    def _generations(
        self, requests: list[Generation], drafts: Drafts, on_finished: Callable[[], object]
    ) -> list[Answer]:
        options: dict[str, Any] = {"device": self.device, "on_finished": on_finished, "synced": self._is_sharded}
        if all(len(request.input_ids) + token_limit(request) <= self._longest_slot for request in requests):
            options["slots"] = self._slots_for(requests[0])
            options["drafts"] = [self._draft_for(request, drafts) for request in requests]
        write: Callable[..., list[Answer]] = partial(greedy_answers, self.model, self.encoder, **options)
        is_one_batch = "slots" in options or self._is_sharded
        by_index: dict[int, Answer] = {}
        for batch in [list(range(len(requests)))] if is_one_batch else self._padded_batches(requests):
            own = [requests[index] for index in batch]
            by_index.update(zip(batch, write(own) if is_one_batch else self._backing_off(write, own), strict=True))
        answers = [by_index[index] for index in range(len(requests))]
        if isinstance(requests[0], Reference) and requests[0].with_top:
            for batch in [list(range(len(requests)))] if self._is_sharded else self._padded_batches(requests):
                self._add_tops([requests[index] for index in batch], [answers[index] for index in batch])
        return answers

    def _draft_for(self, request: Generation, drafts: Drafts) -> list[int]:
        """Return the request's draft, unless it came from a model with a larger vocabulary."""
        draft = drafts.get(tuple(request.input_ids), [])
        return draft if max(draft, default=0) < getattr(text_config(self.model), "vocab_size", 0) else []

    def _add_tops(self, requests: list[Generation], answers: list[Answer]) -> None:
        """Add to each answer the model's top tokens at every generated position, including that of the end token."""
        rows = []
        for request, answer in zip(requests, answers, strict=True):
            generated = answer["predictions"][: request.max_new_tokens - 1]
            row = Likelihood.of_continuation(request.input_ids + generated, len(request.input_ids))
            rows.append(TopK(row.input_ids, row.labels, _REFERENCE_TOP_K))
        for answer, top in zip(
            answers, self._backing_off(partial(self._scorer.top_k, in_tree=False), rows), strict=True
        ):
            answer.update(top)

    def _forwards(self, requests: list[Forward]) -> list[Answer]:
        """Answer `Forward` requests with class predictions, or with the loss of a single row."""
        names = requests[0].features
        batch = {name: torch.stack([request.features[name] for request in requests]).to(self.device) for name in names}
        dtype = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)
        inputs = {name: value.to(dtype) if value.is_floating_point() else value for name, value in batch.items()}
        if "labels" not in model_inputs(self.model):
            inputs.pop("labels", None)
        elif requests[0].classify:  # The true label may be outside the range of the model's head.
            inputs["labels"] = torch.zeros_like(inputs["labels"])
        output = self.model(**inputs)
        loss, logits = loss_and_logits(output)
        if requests[0].classify:
            if logits is None or logits.ndim > 2:
                raise ValueError("Accuracy needs a model that returns one row of 'logits' for each row. Use 'loss'.")
            logits = logits.reshape(len(requests), -1)
            predictions = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
            pairs = zip(predictions.tolist(), logits.isnan().any(1).tolist(), strict=True)
            return [with_nan_flag({"prediction": prediction}, is_nan) for prediction, is_nan in pairs]
        (tokens,) = labelled_tokens(batch, requests, self.encoder.kind == "causal")
        if loss is None and self.loss_func is not None:
            loss = self.loss_func(output, batch.get("labels"), num_items_in_batch=tokens)
        elif loss is None and (logits is None or "labels" not in batch or batch["labels"].is_floating_point()):
            raise ValueError(
                f"The model returned no loss for a row with the columns {list(batch)}, so it has no score."
            )
        elif loss is None:
            assert logits is not None
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten())
        return [{"loss": float(loss) * (1 if sums_its_loss(self.model) else tokens), "tokens": tokens}]

"""Answers requests with a model: in batches of like length, shared among the ranks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, cast

import torch
from tqdm.auto import tqdm

from replay_trainer.data.batching import labelled_tokens
from replay_trainer.data.model_kinds import IGNORED, decoder_ids, model_inputs, sums_its_loss
from replay_trainer.data.templates import shared_prefix
from replay_trainer.data.tokenizing import Encoder, padded
from replay_trainer.distributed import Ranks, input_device, is_sharded, reshard
from replay_trainer.inference.batched import BatchedScorer, BatchLoss
from replay_trainer.inference.drafts import DraftScorer
from replay_trainer.inference.generation import greedy_answers
from replay_trainer.inference.likelihood import Targets, TokenScorer, summaries
from replay_trainer.inference.output_layer import loss_and_logits
from replay_trainer.inference.prefix_tree import LONGEST_ROW, tree_batches, tree_width
from replay_trainer.inference.requests import (
    Answer,
    Batched,
    Decoding,
    Divergence,
    Draft,
    Forward,
    Generation,
    Likelihood,
    Reference,
    Request,
)
from replay_trainer.scoped import evaluating, private_rng

# A batch holds at most this many tokens for each row it is allowed, so long rows go in smaller batches.
TOKENS_PER_ROW = 64
# A pass is cut short rather than filled with more padding than this.
_MOST_PADDING = 0.1
_FEWEST_FOR_TREES, _LEAST_SHARED = 32, 0.25
Job = tuple[Callable[..., list[Answer]], list[list[int]]]  # What answers a batch, and the batches of indices.


def length_batches(lengths: Sequence[int], max_rows: int) -> Iterator[list[int]]:
    """Indices in batches, longest first so that running out of memory happens at once."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        area = (len(batch) + 1) * lengths[batch[0]] if batch else 0
        wasteful = area - tokens - lengths[index] > max(_MOST_PADDING * area, TOKENS_PER_ROW)
        if len(batch) == max_rows or area > max_rows * TOKENS_PER_ROW or wasteful:
            yield batch
            batch, tokens = [], 0
        batch.append(index)
        tokens += lengths[index]
    if batch:
        yield batch


def _among(indices: list[int], batches: Iterable[list[int]]) -> list[list[int]]:
    return [[indices[at] for at in batch] for batch in batches]


def _labels_its_end(request: Likelihood) -> bool:
    labels = request.labels[1:]
    return IGNORED not in (labelled := labels[labels.count(IGNORED) :]) and bool(labelled)


class Runner:
    def __init__(
        self,
        model: torch.nn.Module,
        encoder: Encoder,
        batch_size: int,
        ranks: Ranks,
        loss_func: Callable[..., torch.Tensor] | None = None,
        batch_loss: BatchLoss | None = None,
    ) -> None:
        """`loss_func` is a trainer's `compute_loss_func`, for a model that returns no loss of its own."""
        self.loss_func, self.batch_loss = loss_func, batch_loss
        self.model, self.encoder, self.batch_size, self.ranks = model, encoder, batch_size, ranks
        self.device = ranks.device or input_device(model)

    def answer(self, requests: Sequence[Request], progress: str | None = None) -> list[Answer]:
        """Every rank passes the same requests, and gets all the answers. Training's state is left as it was."""
        return self._answer(requests, self.ranks.map, progress)

    def answer_own(self, requests: Sequence[Request]) -> list[Answer]:
        """Each rank passes its own requests, all of one kind, and gets their answers."""
        if not self._is_sharded:
            return self._answer(requests, Ranks().map) if requests else []
        anyones = [request for first in self.ranks.gather(requests[:1]) for request in first]
        return self._answer(requests or anyones[:1], self.ranks.map_own)[: len(requests)]

    def _answer(
        self, requests: Sequence[Request], share: Callable[..., list[list[Answer]]], progress: str | None = None
    ) -> list[Answer]:
        answers: dict[int, Answer] = {}
        bar = tqdm(total=len(requests), desc=progress, disable=not progress or self.ranks.index > 0, leave=False)
        with evaluating(self.model), private_rng(0), bar:
            for work, batches in self._jobs(requests):

                def run(batch: list[int], work: Callable[..., list[Answer]] = work) -> list[Answer]:
                    found = work([requests[index] for index in batch])
                    bar.update(min(len(batch) * self.ranks.count, len(requests) - bar.n))
                    return found

                for batch, found in zip(batches, share(run, batches), strict=True):
                    answers.update(zip(batch, found, strict=True))
        reshard(self.model)
        return [answers[index] for index in range(len(requests))]

    def _jobs(self, requests: Sequence[Any]) -> Iterator[Job]:
        """One kind at a time, since the ranks of a sharded model must all do the same kind of work."""
        groups: dict[type, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, request in enumerate(requests):
            groups[type(request)][self._batch_key(request)].append(index)
        if groups[Likelihood]:
            yield self._likelihood_job(requests, list(groups[Likelihood].values()))
        for indices in (*groups[Draft].values(), *groups[Divergence].values()):
            yield self._draft_job(requests, indices)
        for indices in (*groups[Generation].values(), *groups[Reference].values()):
            yield self._generation_job(requests, indices)
        if alike := list(groups[Forward].values()):
            # A model's own loss is a mean over the batch, and a causal classifier without a pad token takes one row.
            config = getattr(self.model, "config", None)
            size = self.batch_size if getattr(config, "pad_token_id", 0) is not None else 1
            sized = [(indices, size if requests[indices[0]].classify else 1) for indices in alike]
            yield self._forwards, [ids[at : at + size] for ids, size in sized for at in range(0, len(ids), size)]
        if groups[Batched] or groups[Decoding]:
            yield from self._batched_jobs(requests, [*groups[Batched].values(), *groups[Decoding].values()])

    def _likelihood_job(self, requests: Sequence[Likelihood], sharing: list[list[int]]) -> Job:
        """In trees only where they save much, as for several choices after one prompt."""
        indices = [index for own in sharing for index in own]
        if len(indices) >= 8 * _FEWEST_FOR_TREES and all(_labels_its_end(requests[index]) for index in indices):
            distinct = sorted(requests[own[0]].input_ids[:-1] for own in sharing)
            is_worth = sum(shared_prefix(*pair) for pair in pairwise(distinct)) > _LEAST_SHARED * sum(
                map(len, distinct)
            )
            if is_worth and (trees := self._trees([requests[index].input_ids[:-1] for index in indices])):
                scorer = DraftScorer(self._scorer, self.device, in_tree=True)
                return partial(scorer.likelihoods, end_of_turn=self.encoder.end_of_turn), _among(indices, trees)
        batches = length_batches([len(requests[own[0]].input_ids) for own in sharing], self._scored_rows)
        return self._likelihoods, [[index for row in batch for index in sharing[row]] for batch in batches]

    def _draft_job(self, requests: Sequence[Draft | Divergence], indices: list[int]) -> Job:
        rows = [requests[index].input_ids for index in indices]
        trees = self._trees(rows)
        scorer = DraftScorer(self._scorer, self.device, in_tree=bool(trees))
        batches = _among(indices, trees or length_batches(list(map(len, rows)), self._scored_rows))
        return scorer.drafts if isinstance(requests[indices[0]], Draft) else scorer.divergences, batches

    def _generation_job(self, requests: Sequence[Generation], indices: list[int]) -> Job:
        lengths = {index: len(requests[index].input_ids) for index in indices}
        longest = max(lengths.values())
        needed_width = longest + requests[indices[0]].max_new_tokens
        share_prefix = len(indices) >= _FEWEST_FOR_TREES and needed_width <= (self._tree_width or 0)
        indices.sort(key=lambda index: -lengths[index])
        size = min(self.batch_size, max(1, 4 * self.batch_size * TOKENS_PER_ROW // longest))
        batches = [indices[start : start + size] for start in range(0, len(indices), size)]
        return partial(self._generations, share_prefix=share_prefix), batches

    def _trees(self, rows: list[list[int]]) -> list[list[int]] | None:
        """Batches to run as prefix trees, if there are enough short rows to pay for trying whether the model can."""
        if len(rows) < _FEWEST_FOR_TREES or max(map(len, rows)) > LONGEST_ROW or not self._tree_width:
            return None
        width = min(self._tree_width, max(self.batch_size * TOKENS_PER_ROW, LONGEST_ROW))
        return list(tree_batches(rows, width))

    @cached_property
    def _tree_width(self) -> int | None:
        # The trial may fail on one rank alone, and all must make the same batches.
        is_alone = self.ranks.count == 1 and not self._is_sharded
        return tree_width(self.model, self.device) if self.encoder.kind == "causal" and is_alone else None

    @property
    def _scored_rows(self) -> int:
        most = self._scorer.most_tokens
        return self.batch_size if most is None else min(max(most // TOKENS_PER_ROW, 1), self.batch_size)

    def _batched_jobs(self, requests: Sequence[Batched | Decoding], groups: list[list[int]]) -> Iterator[Job]:
        in_step = self.ranks if self._is_sharded else Ranks()
        scorer = BatchedScorer(self.model, self.encoder, self.device, in_step, self.batch_loss)
        for ids in groups:
            work: Callable[..., list[Answer]]
            if isinstance(first := requests[ids[0]], Decoding):  # A sound is as long as a long row.
                work, size = scorer.decodings, 1 if self.encoder.kind == "causal" else max(self.batch_size // 4, 1)
            else:
                work, size = (scorer.predictions, self.batch_size) if first.predicts else (scorer.losses, 1)
            yield work, [ids[at : at + size] for at in range(0, len(ids), size)]

    def _batch_key(self, request: Request) -> Hashable:
        if isinstance(request, Decoding):
            return tuple(request.inputs), request.max_new_tokens, request.stop, request.silence
        if isinstance(request, Batched):
            return tuple((name, request.predicts and value.shape) for name, value in request.inputs.items())
        if isinstance(request, Likelihood):  # Choices of one token each share their forward.
            if self.encoder.kind == "causal":
                return tuple(request.input_ids[:-1])
            return tuple(request.input_ids), tuple(request.labels)
        if isinstance(request, Generation):
            return request.max_new_tokens, request.stop, isinstance(request, Reference) and request.with_top
        if not isinstance(request, Forward):
            return None
        # Rows of one shape need no padding, which an arbitrary model might not mask.
        return request.classify, tuple((name, tuple(value.shape)) for name, value in request.features.items())

    @cached_property
    def _is_sharded(self) -> bool:
        """Found at first use: a trainer's runner is made before the engine shards its model."""
        return is_sharded(self.model)

    @cached_property
    def _scorer(self) -> TokenScorer:
        return TokenScorer(self.model, self.device)

    def _likelihoods(self, requests: list[Likelihood]) -> list[Answer]:
        if self.encoder.kind == "causal":
            row_of: dict[tuple[int, ...], int] = {}
            rows = [
                row_of.setdefault(cast(tuple[int, ...], self._batch_key(request)), len(row_of)) for request in requests
            ]
            # Padding on the right comes after every real token, so a causal model needs no mask.
            inputs = {"input_ids": padded(list(row_of), 0)}
            labels = padded([request.labels[1:] for request in requests], IGNORED)
        else:
            rows, labels = list(range(len(requests))), padded([request.labels for request in requests], IGNORED)
            inputs = {
                "input_ids": padded([request.input_ids for request in requests], 0),
                "attention_mask": padded([[1] * len(request.input_ids) for request in requests], 0),
                "decoder_input_ids": decoder_ids(self.model, labels),
            }
        owners, positions = (labels != IGNORED).nonzero(as_tuple=True)
        targets = Targets(
            *(t.to(self.device) for t in (torch.tensor(rows)[owners], positions, labels[owners, positions]))
        )
        scores = self._scorer({name: value.to(self.device) for name, value in inputs.items()}, targets)
        counts = owners.bincount(minlength=len(requests)).tolist()
        return summaries(scores, labels[owners, positions], counts, self.encoder.end_of_turn)

    def _generations(self, requests: list[Generation], share_prefix: bool) -> list[Answer]:
        answers = greedy_answers(
            self.model, self.encoder, requests, self.device, share_prefix=share_prefix, synced=self._is_sharded
        )
        if isinstance(requests[0], Reference) and requests[0].with_top:
            self._add_tops(requests, answers)
        return answers

    def _add_tops(self, requests: list[Generation], answers: list[Answer]) -> None:
        """At each token of an answer, and at the one that ended it."""
        counts = [min(len(found["predictions"]) + 1, requests[0].max_new_tokens) for found in answers]
        rows = [
            request.input_ids + found["predictions"][: count - 1]
            for request, found, count in zip(requests, answers, counts, strict=True)
        ]
        tops = DraftScorer(self._scorer, self.device).tops(rows, counts)
        for found, top, count in zip(answers, tops, counts, strict=True):
            found.update({"tokens": count, "top": top} if top else {"tokens": count, "nan": True})

    def _forwards(self, requests: list[Forward]) -> list[Answer]:
        batch = {name: torch.stack([r.features[name] for r in requests]) for name in requests[0].features}
        batch = {name: value.to(self.device) for name, value in batch.items()}
        dtype = next((p.dtype for p in self.model.parameters() if p.is_floating_point()), torch.float32)
        inputs = {name: value.to(dtype) if value.is_floating_point() else value for name, value in batch.items()}
        if "labels" not in model_inputs(self.model):
            inputs.pop("labels", None)
        elif requests[0].classify:  # The right class may be one that the model has yet to learn.
            inputs["labels"] = torch.zeros_like(inputs["labels"])
        output = self.model(**inputs)
        loss, logits = loss_and_logits(output)
        if requests[0].classify:
            if logits is None or logits.ndim > 2:
                raise ValueError("Accuracy needs a model that returns one row of 'logits' for each row. Use 'loss'.")
            logits = logits.reshape(len(requests), -1)
            predictions = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
            pairs = zip(predictions.tolist(), logits.isnan().any(1).tolist(), strict=True)
            return [{"prediction": prediction, **({"nan": True} if is_nan else {})} for prediction, is_nan in pairs]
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

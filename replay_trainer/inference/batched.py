"""Answers to requests whose inputs are already batches, as those with images, sounds or coupled rows are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from replay_trainer.data.batching import labelled_positions, labelled_tokens
from replay_trainer.data.model_kinds import decoder_ids, sums_its_loss
from replay_trainer.data.processing import Collated, merged
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.inference.generation import end_tokens, greedy_answers, until_stop
from replay_trainer.inference.likelihood import summaries
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.output_layer import cache_of, loss_and_logits
from replay_trainer.inference.requests import Answer, Batched, Decoding, Generation
from replay_trainer.inference.tiled_loss import tiled_loss

BatchLoss = Callable[[torch.nn.Module, dict[str, Any]], object]


@dataclass(frozen=True)
class BatchedScorer:
    """`in_step` are the ranks that must make equally many passes. `batch_loss` is a trainer's, for coupled rows."""

    model: torch.nn.Module
    encoder: Encoder
    device: torch.device
    in_step: Ranks
    batch_loss: BatchLoss | None

    def _placed(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self._placed(entry) for name, entry in value.items()}
        if not torch.is_tensor(value):
            return [self._placed(entry) for entry in value] if isinstance(value, list) else value
        dtype = next((found.dtype for found in self.model.parameters() if found.is_floating_point()), None)
        return value.to(self.device, dtype if value.is_floating_point() else None)

    def losses(self, requests: Sequence[Batched]) -> list[Answer]:
        (request,) = requests
        inputs, labels = self._placed(request.inputs), request.inputs.get("labels")
        if request.rows > 1 and self.batch_loss:
            return [{"loss": float(self.batch_loss(self.model, inputs)) * request.rows, "tokens": request.rows}]  # type: ignore[arg-type]
        if self.encoder.kind != "other" and torch.is_tensor(labels):
            return [self._by_token(inputs)]
        loss = loss_and_logits(self.model(**inputs))[0]
        if loss is None:
            raise ValueError(
                f"The model returned no loss for a row with the inputs {list(inputs)}, so it has no score."
            )
        tokens = sum(labelled_tokens(request.inputs, range(request.rows), causal=False))
        return [{"loss": float(loss) * (1 if sums_its_loss(self.model) else tokens), "tokens": tokens}]

    def _by_token(self, inputs: dict[str, Any]) -> Answer:
        is_causal, labelled = self.encoder.kind == "causal", labelled_positions(inputs, self.encoder.kind == "causal")
        labels = inputs.pop("labels")
        if not is_causal:
            inputs.setdefault("decoder_input_ids", decoder_ids(self.model, labels))
        logits = self.model(**inputs, use_cache=False).logits[:, -labels.shape[1] :][labelled]
        ids = (labels.roll(-1, 1) if is_causal else labels)[labelled]
        return summaries(tiled_loss(Logits(logits), ids), ids.cpu(), [len(ids)], self.encoder.end_of_turn)[0]

    def predictions(self, requests: Sequence[Batched]) -> list[Answer]:
        """Of rows of one shape: the likeliest outcome at each position."""
        logits = loss_and_logits(self.model(**self._placed(merged([request.inputs for request in requests]))))[1]
        if logits is None or logits.ndim != 3:
            raise ValueError("This metric needs a model that returns 'logits' for each position. Use 'loss'.")
        rows = zip(logits.argmax(2).tolist(), logits.isnan().flatten(1).any(1).tolist(), strict=True)
        return [{"predictions": found, **({"nan": True} if is_nan else {})} for found, is_nan in rows]

    def decodings(self, requests: Sequence[Decoding]) -> list[Answer]:
        if self.encoder.kind != "causal":
            return self._decoded(requests)
        (request,) = requests
        inputs = self._placed(request.inputs)
        asked = Generation(inputs.pop("input_ids")[0].tolist(), request.max_new_tokens, request.stop)
        inputs.pop("attention_mask", None)
        return greedy_answers(
            self.model, self.encoder, [asked], self.device, synced=self.in_step.count > 1, media=inputs
        )

    def _decoded(self, requests: Sequence[Decoding]) -> list[Answer]:
        """By a loop of our own: a speech model's `generate` chooses its own language, prompt and segments."""
        tokenizer, first = self.encoder.tokenizer, requests[0]
        inputs = self._placed(merged([request.inputs for request in requests], tokenizer.pad_token_id or 0))
        ends = end_tokens(self.model, tokenizer)
        before = next((at for at, token in enumerate(first.silence) if token in ends), len(first.silence) - 1)
        ids = decoder_ids(self.model, torch.tensor([first.silence]))[:, : before + 1].expand(len(requests), -1)
        ids, made, later = ids.to(self.device), [], Collated()
        has_ended = is_nan = torch.zeros(len(requests), dtype=torch.bool, device=self.device)
        for _ in range(first.max_new_tokens):
            output = self.model(**inputs, **later, decoder_input_ids=ids, use_cache=True)
            later.update(encoder_outputs=(output.encoder_last_hidden_state,), **cache_of(output))
            made.append(ids := output.logits[:, -1].argmax(1, keepdim=True))
            is_nan = is_nan | (output.logits[:, -1, 0].isnan() & ~has_ended)
            has_ended = has_ended | torch.isin(ids[:, 0], torch.tensor(ends, device=self.device))
            if not self.in_step.sum((~has_ended).sum()):
                break
        answers: list[Answer] = []
        for tokens, broken in zip(torch.cat(made, 1).tolist(), is_nan.tolist(), strict=True):
            length = next((at for at, token in enumerate(tokens) if token in ends), len(tokens))
            text, has_stopped = until_stop(str(tokenizer.decode(tokens[:length], skip_special_tokens=True)), first.stop)
            is_cut = length == first.max_new_tokens and not has_stopped
            answers.append({"text": text, "cut": is_cut, **({"nan": True} if broken else {})})
        return answers

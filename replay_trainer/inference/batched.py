"""Answers requests whose inputs are already collated: rows with images or audio, or rows that are scored together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from replay_trainer.data.batching import labelled_positions, labelled_tokens
from replay_trainer.data.model_kinds import decoder_ids, sums_its_loss
from replay_trainer.data.processing import Collated, merged
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.distributed import Ranks
from replay_trainer.inference.answers import greedy_answers, until_stop
from replay_trainer.inference.generation import end_tokens
from replay_trainer.inference.likelihood import summaries
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.output_layer import cache_of, loss_and_logits
from replay_trainer.inference.requests import Answer, Batched, Decoding, Generation, with_nan_flag
from replay_trainer.inference.tiled_loss import tiled_loss

BatchLoss = Callable[[torch.nn.Module, dict[str, Any]], object]


@dataclass(frozen=True)
class BatchedScorer:
    """Answers `Batched` and `Decoding` requests.

    Attributes:
        synced_ranks: The ranks that must run the same number of forward passes.
        batch_loss: The trainer's loss function, for a loss that depends on the whole batch, such as a contrastive one.
    """

    model: torch.nn.Module
    encoder: Encoder
    device: torch.device
    synced_ranks: Ranks
    batch_loss: BatchLoss | None

    def _to_device(self, value: Any) -> Any:
        """Move nested inputs to the device, and cast floating-point tensors to the model's dtype."""
        if isinstance(value, Mapping):
            return {name: self._to_device(entry) for name, entry in value.items()}
        if not torch.is_tensor(value):
            return [self._to_device(entry) for entry in value] if isinstance(value, list) else value
        dtype = next((parameter.dtype for parameter in self.model.parameters() if parameter.is_floating_point()), None)
        return value.to(self.device, dtype if value.is_floating_point() else None)

    def losses(self, requests: Sequence[Batched]) -> list[Answer]:
        """Return the summed loss and the token count of a single request."""
        (request,) = requests
        inputs = self._to_device(request.inputs)
        labels = request.inputs.get("labels")
        if request.rows > 1 and self.batch_loss:
            return [{"loss": float(self.batch_loss(self.model, inputs)) * request.rows, "tokens": request.rows}]  # type: ignore[arg-type]
        if self.encoder.kind != "other" and torch.is_tensor(labels):
            return [self._score_tokens(inputs)]
        loss = loss_and_logits(self.model(**inputs))[0]
        if loss is None:
            raise ValueError(
                f"The model returned no loss for a row with the inputs {list(inputs)}, so it has no score."
            )
        tokens = sum(labelled_tokens(request.inputs, range(request.rows), causal=False))
        return [{"loss": float(loss) * (1 if sums_its_loss(self.model) else tokens), "tokens": tokens}]

    def _score_tokens(self, inputs: dict[str, Any]) -> Answer:
        """Score the labelled tokens of one row, as for a `Likelihood` request."""
        is_causal = self.encoder.kind == "causal"
        labelled = labelled_positions(inputs, is_causal)
        labels = inputs.pop("labels")
        if not is_causal:
            inputs.setdefault("decoder_input_ids", decoder_ids(self.model, labels))
        logits = self.model(**inputs, use_cache=False).logits[:, -labels.shape[1] :][labelled]
        ids = (labels.roll(-1, 1) if is_causal else labels)[labelled]
        return summaries(tiled_loss(Logits(logits), ids), ids.cpu(), [len(ids)], self.encoder.end_of_turn)[0]

    def predictions(self, requests: Sequence[Batched]) -> list[Answer]:
        """Return the argmax of the logits at each position. The requests' inputs must have the same shape."""
        inputs = self._to_device(merged([request.inputs for request in requests]))
        _, logits = loss_and_logits(self.model(**inputs))
        if logits is None or logits.ndim != 3:
            raise ValueError("This metric needs a model that returns 'logits' for each position. Use 'loss'.")
        rows = zip(logits.argmax(2).tolist(), logits.isnan().flatten(1).any(1).tolist(), strict=True)
        return [with_nan_flag({"predictions": predictions}, is_nan) for predictions, is_nan in rows]

    def decodings(self, requests: Sequence[Decoding]) -> list[Answer]:
        """Generate greedily for each request. A causal model takes one request at a time."""
        if self.encoder.kind != "causal":
            return self._decode_seq2seq(requests)
        (request,) = requests
        inputs = self._to_device(request.inputs)
        generation = Generation(inputs.pop("input_ids")[0].tolist(), request.max_new_tokens, request.stop)
        inputs.pop("attention_mask", None)
        return greedy_answers(
            self.model, self.encoder, [generation], self.device, synced=self.synced_ranks.count > 1, media=inputs
        )

    def _decode_seq2seq(self, requests: Sequence[Decoding]) -> list[Answer]:
        """Generate greedily with an encoder-decoder model.

        This does not call `generate`, because a speech model's chooses its own language, prompt and segments.
        """
        tokenizer = self.encoder.tokenizer
        first = requests[0]
        inputs = self._to_device(merged([request.inputs for request in requests], tokenizer.pad_token_id or 0))
        ends = end_tokens(self.model, tokenizer)
        # The decoder starts from what precedes the end token in an empty answer, such as language and task tags.
        tag_count = next((index for index, token in enumerate(first.silence) if token in ends), len(first.silence) - 1)
        prompt = decoder_ids(self.model, torch.tensor([first.silence]))[:, : tag_count + 1]
        ids = prompt.expand(len(requests), -1).to(self.device)

        generated = []
        cached_inputs = Collated()
        has_ended = is_nan = torch.zeros(len(requests), dtype=torch.bool, device=self.device)
        for _ in range(first.max_new_tokens):
            output = self.model(**inputs, **cached_inputs, decoder_input_ids=ids, use_cache=True)
            cached_inputs.update(encoder_outputs=(output.encoder_last_hidden_state,), **cache_of(output))
            ids = output.logits[:, -1].argmax(1, keepdim=True)
            generated.append(ids)
            is_nan = is_nan | (output.logits[:, -1, 0].isnan() & ~has_ended)
            has_ended = has_ended | torch.isin(ids[:, 0], torch.tensor(ends, device=self.device))
            if not self.synced_ranks.sum((~has_ended).sum()):
                break

        answers = []
        for tokens, row_is_nan in zip(torch.cat(generated, 1).tolist(), is_nan.tolist(), strict=True):
            length = next((index for index, token in enumerate(tokens) if token in ends), len(tokens))
            text, has_stopped = until_stop(str(tokenizer.decode(tokens[:length], skip_special_tokens=True)), first.stop)
            is_cut = length == first.max_new_tokens and not has_stopped
            answers.append(with_nan_flag({"text": text, "cut": is_cut}, row_is_nan))
        return answers

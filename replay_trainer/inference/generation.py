"""Text generation for scoring and for self-replay. It ignores the model's own sampling settings.

`generate` has two implementations. Ours runs a batch's shared prefix once and removes each row as it ends, which
transformers' does not do. It needs a model that accepts a custom attention mask, so all other models use transformers'.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any, cast

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.templates import shared_prefix
from replay_trainer.data.tokenizing import Encoder, padded
from replay_trainer.inference.output_layer import cache_of
from replay_trainer.inference.requests import Answer, Generation, Reference
from replay_trainer.inference.thoughts import decode_answer, open_thought
from replay_trainer.scoped import patched

# Takes the next-token logits of some rows, their indices in the batch, and the step. Returns a token for each row.
ChooseTokens = Callable[[torch.Tensor, list[int], int], torch.Tensor]
# Takes a row's index in the batch and its new tokens. Returns whether it should stop.
ShouldStop = Callable[[int, list[int]], bool]


@dataclass
class Completion:
    """A row's new tokens, without the end token, and whether any of its logits were NaN."""

    ids: list[int] = field(default_factory=list)
    has_nan: bool = False


@dataclass(frozen=True)
class GenerationSettings:
    """How to generate one batch.

    Attributes:
        max_new_tokens: The most tokens for a row.
        choose: Picks each token. Without it, generation is greedy.
        should_stop: Ends a row before its end token.
        extra_end_tokens: Tokens that end a row, beside the model's own.
        share_prefix: Use the shared-prefix implementation. `tree_width` tells whether the model supports it.
        synced: Keep the ranks of a sharded model in step.
        media: Further inputs of the first forward pass, such as `pixel_values`.
    """

    max_new_tokens: int
    choose: ChooseTokens | None = None
    should_stop: ShouldStop | None = None
    extra_end_tokens: Sequence[int] = ()
    share_prefix: bool = False
    synced: bool = False
    media: Mapping[str, object] = field(default_factory=dict)


def end_tokens(model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """Return the tokens that end generation: the model's, and the tokenizer's."""
    of_model = inner_model(model).generation_config.eos_token_id
    tokens = {getattr(tokenizer, "eos_token_id", None), *(of_model if isinstance(of_model, list) else [of_model])}
    return sorted(token for token in tokens if token is not None)


def until_stop(text: str, stop: Sequence[str]) -> tuple[str, bool]:
    """Return the text before the first stop string, and whether there was one.

    Leading white space does not count, or a model that opens with a line break would never answer.
    """
    start = len(text) - len(text.lstrip())
    ends = [found for mark in stop if (found := text.find(mark, start)) >= 0]
    return text[: min(ends, default=None)], bool(ends)


def generate(
    model: torch.nn.Module,
    encoder: Encoder,
    prompts: Sequence[list[int]],
    device: torch.device,
    settings: GenerationSettings,
) -> list[Completion]:
    """Return what the model writes after each prompt."""
    ends = [*end_tokens(model, encoder.tokenizer), *settings.extra_end_tokens]
    if settings.share_prefix:
        return _generate_from_shared_prefix(model, prompts, device, settings, ends)
    return _generate_with_transformers(model, encoder, prompts, device, settings, ends)


def greedy_answers(
    model: torch.nn.Module, encoder: Encoder, requests: Sequence[Generation], device: torch.device, **options: Any
) -> list[Answer]:
    """Answer requests that share a token limit and stop strings. `options` are fields of `GenerationSettings`."""
    tokenizer = encoder.tokenizer
    limit = requests[0].max_new_tokens
    stop = requests[0].stop
    prompts = [request.input_ids for request in requests]
    is_thinking = [encoder.kind == "causal" and bool(open_thought(tokenizer, prompt)) for prompt in prompts]

    def answer_text(row: int, ids: list[int]) -> tuple[str, bool]:
        return until_stop(decode_answer(tokenizer, ids, is_thinking[row]), stop)

    def has_stop_string(row: int, ids: list[int]) -> bool:
        return answer_text(row, ids)[1]

    settings = GenerationSettings(limit, should_stop=has_stop_string if stop else None, **options)
    answers = []
    for row, completion in enumerate(generate(model, encoder, prompts, device, settings)):
        text, has_stopped = answer_text(row, completion.ids)
        answer: Answer = {"text": text, "cut": len(completion.ids) >= limit and not has_stopped}
        if completion.has_nan:
            answer["nan"] = True
        if isinstance(requests[row], Reference):
            answer["predictions"] = completion.ids
        answers.append(answer)
    return answers


def _generate_from_shared_prefix(
    model: torch.nn.Module,
    prompts: Sequence[list[int]],
    device: torch.device,
    settings: GenerationSettings,
    ends: list[int],
) -> list[Completion]:
    """Generate with the shared prefix run once. Each row is that prefix, then padding, then the rest of its prompt."""
    shared = min(min(shared_prefix(prompts[0], prompt), len(prompt) - 1) for prompt in prompts)
    ids = padded([prompt[shared:] for prompt in prompts], 0, left=True).to(device)
    mask = padded([[1] * (len(prompt) - shared) for prompt in prompts], 0, left=True).to(device)
    cache: dict[str, Any] = {}
    if shared:
        cache = cache_of(model(input_ids=ids.new_tensor([prompts[0][:shared]]), use_cache=True, logits_to_keep=1))
        for past in cache.values():
            past.batch_repeat_interleave(len(prompts))
        mask = torch.cat([mask.new_ones(len(mask), shared), mask], 1)

    completions = [Completion() for _ in prompts]
    rows = list(range(len(prompts)))  # The rows that are still generating.
    for step in range(settings.max_new_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        output = model(**inputs, **cache, use_cache=True, logits_to_keep=1)
        logits = output.logits[:, -1]
        cache = cache_of(output)
        chosen = settings.choose(logits, rows, step) if settings.choose else logits.argmax(1)
        tokens, are_nan = torch.stack([chosen, logits[:, 0].isnan().long()]).tolist()  # One device sync for both.

        kept = []
        for index, row in enumerate(rows):
            completion = completions[row]
            completion.has_nan |= bool(are_nan[index])
            if tokens[index] in ends:
                continue
            completion.ids.append(tokens[index])
            if not (settings.should_stop and settings.should_stop(row, completion.ids)):
                kept.append(index)
        if not kept:
            break
        if len(kept) < len(rows):
            for past in cache.values():
                past.batch_select_indices(torch.tensor(kept))
        rows = [rows[index] for index in kept]
        ids = ids.new_tensor([[tokens[index]] for index in kept])
        mask = torch.cat([mask[kept], torch.ones_like(ids)], 1)
    return completions


def _generate_with_transformers(
    model: torch.nn.Module,
    encoder: Encoder,
    prompts: Sequence[list[int]],
    device: torch.device,
    settings: GenerationSettings,
    ends: list[int],
) -> list[Completion]:
    inner = inner_model(model)
    is_causal = encoder.kind == "causal"
    pad = next(token for token in (*ends, encoder.tokenizer.pad_token_id, 0) if token is not None)
    input_ids = padded(prompts, pad, left=is_causal).to(device)
    mask = padded([[1] * len(prompt) for prompt in prompts], 0, left=is_causal).to(device)
    first_new = input_ids.shape[1] if is_causal else 1
    has_nan = torch.zeros(len(prompts), dtype=torch.bool, device=device)
    steps = count()

    def process_logits(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        has_nan.logical_or_(logits[:, 0].isnan())
        if settings.choose is None:
            return logits
        chosen = settings.choose(logits, list(range(len(logits))), next(steps))
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

    def stopping_criterion(ids: torch.Tensor, logits: object, **_: object) -> torch.Tensor:
        assert settings.should_stop is not None
        stops = [settings.should_stop(row, new) for row, new in enumerate(ids[:, first_new:].tolist())]
        return torch.tensor(stops, device=ids.device)

    special_tokens = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")
    config = GenerationConfig(
        max_new_tokens=settings.max_new_tokens,
        do_sample=False,
        use_cache=True,
        eos_token_id=ends or None,
        pad_token_id=pad,
        **{name: getattr(inner.generation_config, name, None) for name in special_tokens},
    )
    with ExitStack() as stack:
        # `generate` would fill whatever an argument leaves unset from the model's own config, such as a repetition
        # penalty. PEFT copies that config from wrapper to wrapper.
        for module in {model, model.base_model, inner}:
            if hasattr(module, "generation_config"):
                stack.enter_context(patched(module, generation_config=config))
        text_config = inner.config.get_text_config()
        if getattr(text_config, "output_router_logits", False):
            # The router's auxiliary loss fails with a KV cache.
            stack.enter_context(patched(text_config, output_router_logits=False))
        generated = cast(Callable[..., torch.Tensor], model.generate)(
            input_ids=input_ids,
            attention_mask=mask,
            logits_processor=[process_logits],
            stopping_criteria=[stopping_criterion] if settings.should_stop else None,
            synced_gpus=settings.synced,
            **settings.media,
        )
    rows = (list(takewhile(lambda token: token not in ends, ids)) for ids in generated[:, first_new:].tolist())
    return [Completion(ids, is_nan) for ids, is_nan in zip(rows, has_nan.tolist(), strict=True)]

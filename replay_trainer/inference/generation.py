"""Text generation for scoring and for self-replay. It ignores the model's own sampling settings.

`generate` uses continuous batching if the model supports it, and otherwise transformers' `generate`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import cast

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from replay_trainer.data.model_kinds import inner_model
from replay_trainer.data.tokenizing import Encoder, padded
from replay_trainer.inference.continuous import ChooseTokens, Completion, ContinuousBatch, ShouldStop
from replay_trainer.scoped import patched


@dataclass(frozen=True)
class GenerationSettings:
    """How to generate.

    Attributes:
        limits: The most new tokens for each prompt.
        choose: Picks each token. Without it, generation is greedy.
        should_stop: Ends a row before its end token.
        extra_end_tokens: Tokens that end a row, beside the model's own.
        slots: Use continuous batching, with this many rows at a time. `longest_slot` tells whether the model supports
            it. With 0, all prompts are one batch for transformers' `generate`.
        drafts: A guess at each prompt's answer, which continuous batching checks several tokens at a time.
        on_finished: Is called once for each finished row.
        synced: Keep the ranks of a sharded model in step.
        media: Further inputs of the first forward pass, such as `pixel_values`.
    """

    limits: Sequence[int]
    choose: ChooseTokens | None = None
    should_stop: ShouldStop | None = None
    extra_end_tokens: Sequence[int] = ()
    slots: int = 0
    drafts: Sequence[list[int]] = ()
    on_finished: Callable[[], object] = lambda: None
    synced: bool = False
    media: Mapping[str, object] = field(default_factory=dict)


def end_tokens(model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """Return the tokens that end generation: the model's, and the tokenizer's."""
    of_model = inner_model(model).generation_config.eos_token_id
    tokens = {getattr(tokenizer, "eos_token_id", None), *(of_model if isinstance(of_model, list) else [of_model])}
    return sorted(token for token in tokens if token is not None)


def generate(
    model: torch.nn.Module,
    encoder: Encoder,
    prompts: Sequence[list[int]],
    device: torch.device,
    settings: GenerationSettings,
) -> list[Completion]:
    """Return what the model writes after each prompt."""
    ends = [*end_tokens(model, encoder.tokenizer), *settings.extra_end_tokens]
    if not settings.slots:
        return _generate_with_transformers(model, encoder, prompts, device, settings, ends)
    batch = ContinuousBatch(
        model,
        device,
        settings.slots,
        prompts,
        settings.limits,
        ends,
        settings.choose,
        settings.should_stop,
        settings.drafts,
        settings.on_finished,
    )
    return batch.run()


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
    rows = list(range(len(prompts)))
    completions = [Completion() for _ in prompts]
    is_finished = [False] * len(prompts)
    are_nan = torch.zeros(len(prompts), dtype=torch.bool, device=device)

    def process_logits(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        are_nan.copy_(logits[:, 0].isnan())
        if settings.choose is None:
            return logits
        chosen = settings.choose(logits, rows, [ids.shape[1] - first_new] * len(rows))
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

    def take_tokens(ids: torch.Tensor, logits: object, **_: object) -> torch.Tensor:
        """As a stopping criterion, this is called with each new token."""
        for row, (token, is_nan) in enumerate(torch.stack([ids[:, -1], are_nan.to(ids)], 1).tolist()):
            if is_finished[row]:
                continue
            completion = completions[row]
            completion.has_nan |= bool(is_nan)
            is_finished[row] = token in ends
            if is_finished[row]:
                completion.end_token = token
            else:
                completion.ids.append(token)
                has_stopped = bool(settings.should_stop and settings.should_stop(row, completion.ids))
                is_finished[row] = has_stopped or len(completion.ids) >= settings.limits[row]
            if is_finished[row]:
                settings.on_finished()
        return torch.tensor(is_finished, device=ids.device)

    special_tokens = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")
    config = GenerationConfig(
        max_new_tokens=max(settings.limits),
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
        cast(Callable[..., torch.Tensor], model.generate)(
            input_ids=input_ids,
            attention_mask=mask,
            logits_processor=[process_logits],
            stopping_criteria=[take_tokens],
            synced_gpus=settings.synced,
            **settings.media,
        )
    return completions

"""Batched greedy generation, whatever the model's own generation settings say."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import cast

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from replay_trainer.data.formats import Encoder, padded
from replay_trainer.data.model_kinds import inner_model
from replay_trainer.scoped import patched
from replay_trainer.scoring.prefix_tree import greedy_in_tree
from replay_trainer.scoring.requests import Answer, Generation, Reference
from replay_trainer.scoring.thoughts import answer_in, open_thought


def end_tokens(model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    own = inner_model(model).generation_config.eos_token_id
    tokens = {getattr(tokenizer, "eos_token_id", None), *(own if isinstance(own, list) else [own])}
    return sorted(token for token in tokens if token is not None)


def until_stop(text: str, stop: Sequence[str]) -> tuple[str, bool]:
    """Leading white space does not count, or a model that opens with a line break would never answer."""
    lead = len(text) - len(text.lstrip())
    ends = [found for mark in stop if (found := text.find(mark, lead)) >= 0]
    return text[: min(ends, default=None)], bool(ends)


def generate_greedily(
    model: torch.nn.Module,
    encoder: Encoder,
    requests: Sequence[Generation],
    device: torch.device,
    synced: bool,
    in_tree: bool = False,
    **media: object,
) -> list[Answer]:
    """All requests share a token limit and stop strings. `in_tree` runs them as a `PrefixTree`."""
    tokenizer, limit, stop = encoder.tokenizer, requests[0].max_new_tokens, requests[0].stop
    contexts = [request.input_ids for request in requests]
    start = max(map(len, contexts)) if encoder.kind == "causal" else 1

    thinking = [encoder.kind == "causal" and bool(open_thought(tokenizer, context)) for context in contexts]

    def said(rows: list[list[int]]) -> list[tuple[str, bool]]:
        return [until_stop(answer_in(tokenizer, *row), stop) for row in zip(rows, thinking, strict=True)]

    def has_stopped(ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        return torch.tensor([stopped for _, stopped in said(ids[:, start:].tolist())], device=ids.device)

    is_nan = torch.zeros(len(requests), dtype=torch.bool, device=device)

    def watch(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        is_nan.logical_or_(scores[:, 0].isnan())
        return scores

    hooks = {"stopping_criteria": [has_stopped] if stop else None, "logits_processor": [watch], "synced_gpus": synced}
    ends = end_tokens(model, tokenizer)
    if in_tree:
        generated, broken = greedy_in_tree(model, contexts, limit, ends, device)
    else:
        generated = new_tokens(model, encoder, contexts, limit, ends, device, **hooks, **media)
        broken = is_nan.tolist()
    answers: list[Answer] = []
    for request, ids, (text, stopped), nan in zip(requests, generated, said(generated), broken, strict=True):
        answers.append({"text": text, "cut": len(ids) >= limit and not stopped, **({"nan": True} if nan else {})})
        if isinstance(request, Reference):
            answers[-1]["predictions"] = ids
    return answers


def new_tokens(
    model: torch.nn.Module,
    encoder: Encoder,
    contexts: Sequence[list[int]],
    limit: int,
    ends: list[int],
    device: torch.device,
    **hooks: object,
) -> list[list[int]]:
    """What follows each context, up to an end token. `hooks` go to `generate`."""
    inner, causal = inner_model(model), encoder.kind == "causal"
    pad = next(token for token in (*ends, encoder.tokenizer.pad_token_id, 0) if token is not None)
    input_ids = padded(contexts, pad, left=causal).to(device)
    mask = padded([[1] * len(context) for context in contexts], 0, left=causal).to(device)
    structure = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")
    settings = GenerationConfig(
        max_new_tokens=limit,
        do_sample=False,
        use_cache=True,
        eos_token_id=ends or None,
        pad_token_id=pad,
        **{name: getattr(inner.generation_config, name, None) for name in structure},
    )
    # `generate` fills whatever is unset from the model's own settings, such as a repetition penalty.
    with ExitStack() as stack:
        for holder in {model, model.base_model, inner}:  # PEFT copies them from wrapper to wrapper.
            if hasattr(holder, "generation_config"):
                stack.enter_context(patched(holder, generation_config=settings))
        if getattr(config := inner.config.get_text_config(), "output_router_logits", False):
            stack.enter_context(patched(config, output_router_logits=False))  # Its loss fails with a cache.
        generated = cast(Callable[..., torch.Tensor], model.generate)(input_ids=input_ids, attention_mask=mask, **hooks)
    rows = generated[:, input_ids.shape[1] if causal else 1 :].tolist()
    return [list(takewhile(lambda token: token not in ends, ids)) for ids in rows]

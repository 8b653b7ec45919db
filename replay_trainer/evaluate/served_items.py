"""Items for a served model, which takes prompts as text or messages rather than as token ids."""

import json
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from replay_trainer.data.columns import Row
from replay_trainer.data.media import has_media
from replay_trainer.data.standardizing import IgnoredColumns
from replay_trainer.data.tokenizing import Encoder, Processor
from replay_trainer.data.turns import Messages, Turn, as_text, from_json
from replay_trainer.evaluate.item import Item
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import Slice
from replay_trainer.evaluate.suite import Suite
from replay_trainer.inference.features import Features
from replay_trainer.inference.requests import Likelihood, Prompt, Request
from replay_trainer.inference.server import Server
from replay_trainer.models.settings import ModelSettings

_ONLY_TEXT = "a served model takes only rows of text. Leave this slice out, or compare the model's folder."


@dataclass(frozen=True)
class _ServedEncoder(Encoder):
    """An encoder that may have no tokenizer, in which case the model is assumed to be a chat model."""

    @property
    def has_chat_template(self) -> bool:
        return self.processing_class is None or super().has_chat_template

    @property
    def end_of_turn(self) -> int | None:
        return None if self.processing_class is None else super().end_of_turn


class _ServedItemMaker(ItemMaker):
    def make(self, given: Row, settings: Slice, ignored: IgnoredColumns | None = None) -> Item:
        if has_media(given):
            raise ValueError(_ONLY_TEXT)
        return super().make(given, settings, ignored)

    def generation(
        self, prompt: str | Messages, limit: int, stop: tuple[str, ...], row: Row, prefill: str = ""
    ) -> tuple[Request, bool]:
        if isinstance(prompt, str):
            return Prompt(prompt, limit, stop, {}), False
        if prefill:
            raise ValueError("a served model cannot be given the opening of its answer. Leave this slice out.")
        options = {name: from_json(row.get(name), repr(name)) for name in ("tools", "chat_template_kwargs")}
        options = {name: value for name, value in options.items() if value}
        return Prompt(list(map(_api_turn, prompt)), limit, stop, options), False

    def with_room_to_think(self, request: Request, thought_tokens: int) -> Request:
        return replace(request, thought_tokens=thought_tokens) if isinstance(request, Prompt) else request


def _api_turn(turn: Turn) -> Turn:
    """Return a turn in the OpenAI API's format, where a tool call's arguments are JSON text."""
    calls = [
        {
            "type": "function",
            **call,
            "function": {**call["function"], "arguments": as_text(call["function"]["arguments"])},
        }
        for call in turn.get("tool_calls") or ()
    ]
    return json.loads(json.dumps({**turn, "tool_calls": calls} if calls else turn))


def _no_features(row: Row) -> Features:
    raise ValueError(_ONLY_TEXT)


def served_suite(
    server: Server,
    slices: list[Slice],
    tokenizer: Processor | None,
    max_length: int | None,
    max_new_tokens: int,
    **options: Any,
) -> Suite:
    """Return the suite for a served model, once it has answered from each slice. `options` are `Suite`'s."""
    encoder = _ServedEncoder(tokenizer, "causal", max_length)
    suite = Suite(slices, _ServedItemMaker(encoder, _no_features, max_new_tokens, is_beside_server=True), **options)
    server.probe([request for item in encoded.items for request in item.requests] for encoded in suite.slices.values())
    need_logprobs = [
        name
        for name, encoded in suite.slices.items()
        if any(isinstance(item.requests[0], Likelihood) for item in encoded.items)
    ]
    if need_logprobs and not server.scores_prompts(encoder):
        raise ValueError(
            f"The slices {need_logprobs} need the log-probabilities of given text, which {server.endpoint.url} does "
            "not return. Leave them out, or judge generated text, as with the metric 'contains'."
        )
    return suite


def served_name(server: Server) -> str:
    """Return the served model's name for the card. If the server names it by a path, the folders are removed."""
    name = server.model.replace("\\", "/")
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".gguf")
    return PurePosixPath(name).name if is_path else name


def describe_server(server: Server, suite: Suite, max_new_tokens: int) -> ModelSettings:
    """Return the settings that the report shows for a served model."""
    return {
        "model": served_name(server),
        "revision": None,
        "task": "text-generation",
        "dtype": "the server's",
        "device": "served",
        "quantization": "the server's",
        "adapter": None,
        "chat_template": "the server's",
        "generation": f"temperature 0, {max_new_tokens} new tokens unless the slice says otherwise",
        "max_length": suite.encoder.max_length,
        "batch_size": server.endpoint.concurrency,
    }

"""Items for a served model, which takes prompts as they are written."""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath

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
    """Without a tokenizer to tell, the model is taken for a chat model."""

    @property
    def has_chat_template(self) -> bool:
        return self.processing_class is None or super().has_chat_template

    @property
    def end_of_turn(self) -> int | None:
        return None if self.processing_class is None else super().end_of_turn


class _ServedMaker(ItemMaker):
    def make(self, given: Row, settings: Slice, ignored: IgnoredColumns | None = None) -> Item:
        if has_media(given):
            raise ValueError(_ONLY_TEXT)
        return super().make(given, settings, ignored)

    def generation(
        self, prompt: str | Messages, limit: int, stop: tuple[str, ...], row: Row, opening: str = ""
    ) -> tuple[Request, bool]:
        if isinstance(prompt, str):
            return Prompt(prompt, limit, stop, {}), False
        if opening:
            raise ValueError("a served model cannot be given the opening of its answer. Leave this slice out.")
        options = {name: from_json(row.get(name), repr(name)) for name in ("tools", "chat_template_kwargs")}
        return Prompt(list(map(_as_sent, prompt)), limit, stop, {k: v for k, v in options.items() if v}), False


def _as_sent(turn: Turn) -> Turn:
    """The API has a call's arguments as text."""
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
    server: Server, slices: list[Slice], tokenizer: Processor | None, max_length: int | None, max_new_tokens: int
) -> Suite:
    """Once the server has shown that it can answer them."""
    encoder = _ServedEncoder(tokenizer, "causal", max_length)
    suite = Suite(slices, _ServedMaker(encoder, _no_features, max_new_tokens, gives_openings=False))
    server.try_out([request for item in ready.items for request in item.requests] for ready in suite.slices.values())
    scored = [
        name
        for name, ready in suite.slices.items()
        if any(isinstance(item.requests[0], Likelihood) for item in ready.items)
    ]
    if scored and not server.scores_prompts(encoder):
        raise ValueError(
            f"The slices {scored} need the log-probabilities of given text, which {server.endpoint.url} does not "
            "return. Leave them out, or judge generated text, as with the metric 'contains'."
        )
    return suite


def served_name(server: Server) -> str:
    """A server may name its model by a path, which is not for the card."""
    name = server.model.replace("\\", "/")
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".gguf")
    return PurePosixPath(name).name if is_path else name


def describe_server(server: Server, suite: Suite, max_new_tokens: int) -> ModelSettings:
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

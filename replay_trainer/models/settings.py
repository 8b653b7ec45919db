"""A record of how a model was evaluated. It has its own module because reports must load without torch."""

from typing import TypedDict


class ModelSettings(TypedDict):
    """The settings that affect a model's scores, apart from its weights and the items."""

    model: str | None
    revision: str | None
    task: str
    dtype: str
    device: str
    quantization: str | None
    adapter: str | None
    chat_template: str | None
    generation: str | None
    max_length: int | None
    batch_size: int

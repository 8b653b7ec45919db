"""A record of how a model was evaluated. It has its own module because reports must load without torch."""

from typing import TypedDict

WITH_ADAPTER = " with an adapter"  # Ends the name of a model in memory whose adapter's origin is not recorded.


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


def name_in_commands(settings: ModelSettings | None, side: str) -> str:
    """Return the name that loads this model or, if there is none, a placeholder such as `BASE`."""
    name = settings and settings["model"]
    return name if name and not name.endswith(WITH_ADAPTER) else side.upper()

"""How a model was run. A report holds this, and must load without torch."""

from typing import TypedDict


class ModelSettings(TypedDict):
    """What a model's score depends on, beside its weights and the items."""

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

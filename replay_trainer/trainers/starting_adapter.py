"""Starting from an adapter's folder or Hub id, which TRL's trainers cannot load."""

import os

from replay_trainer.models.loading import StoredModel
from replay_trainer.models.location import ADAPTER_CONFIG, Location
from replay_trainer.trainers.holdout import ParentArguments


def load_named_adapter(given: ParentArguments) -> list[Location]:
    """If `model` names an adapter, put the loaded, trainable model in its place. Returns where it came from."""
    name = given["model"]
    if not isinstance(name, str):
        return []
    settings = getattr(given["args"], "model_init_kwargs", None) or {}
    options = {key: value for key, value in settings.items() if value is not None}
    revision, trusts = options.pop("revision", None), options.pop("trust_remote_code", False)
    location = Location(name, None if os.path.isdir(name) else revision, trusts)
    if not location.has(ADAPTER_CONFIG):
        return []
    if given["quantization_config"] is not None:
        options["quantization_config"], given["quantization_config"] = given["quantization_config"], None
    stored = StoredModel("model", location)
    dtype, device_map = options.pop("dtype", "float32"), options.pop("device_map", None)
    given["model"] = stored.load(dtype, device_map, merge=False, is_trainable=True, **options)
    if given["processing_class"] is None:
        given["processing_class"] = stored.tokenizer()
    return [location]

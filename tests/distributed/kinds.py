"""Other trainers and models, for `cases.py`."""

from tests import tiny
from tests.distributed.engines import arguments
from tests.kinds import models
from tests.kinds.trainers import make


def on_an_engine(kind, settings):
    """A step has three replay rows, so one rank has fewer. Only some passes have images."""
    config = {"replay_ratio": 0.28, "replay_kl_weight": 2, "retention_batch_size": 3}
    settings = {"max_steps": 7, "per_device_train_batch_size": 8, "data_seed": 0, "max_grad_norm": 0.0} | settings
    kept, replay, changes = {"text": tiny.rows("text", 7, 4)}, 7, {}
    if kind == "Vision-language":
        kept, replay = (
            {"text": models.pictured(5, 3)},
            {"seen": models.pictured(4, 2), "read": tiny.rows("messages", 4, 5)},
        )
    if kind == "Whisper":
        kept = {
            "text": models.spoken(5, 3),
            "heard": [row | {"metric": "wer", "max_new_tokens": 4} for row in models.spoken(5, 4)],
        }
    if kind == "GRPO":  # What it samples depends on the ranks, so its own loss is made flat.
        changes = {"model": tiny.llama(), "reward_funcs": lambda completions, **_: [1.0] * len(completions)}
    if kind in ("DPO", "KTO"):
        changes = {"model": tiny.llama(), "ref_model": tiny.llama()}
        settings |= {"loss_type": "apo_zero_unpaired"} if kind == "KTO" else {}  # KTO's own depends on the batch.
    return make(kind, config, replay, kept, settings, arguments=arguments, **changes)

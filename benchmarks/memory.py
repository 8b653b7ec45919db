"""Peak memory of a default step beside the stock trainer's, for 8B models, counted on the `meta` device.

    python -m benchmarks.memory

It needs no GPU and no weights. Each pass really runs, on shapes alone, with activation checkpointing and bfloat16, and
every live tensor is counted. Weights, gradients and AdamW's state are added by arithmetic. Attention is taken to keep
only its output, as flash attention does, and the stock loss to need what our tiled one does, as TRL's and Liger's do.
The allocator's own waste, and CUDA's context of about 0.5 GB, are left out.
"""

import weakref
from typing import NamedTuple

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.frontier_report import markdown
from replay_trainer.data.model_kinds import inner_model, turn_checkpointing_on
from replay_trainer.inference.logits import Logits
from replay_trainer.inference.memory import bytes_per_generated_row
from replay_trainer.inference.tiled_loss import Distill, tiled_loss
from replay_trainer.models.lora import AdapterSwitch

ROW_TOKENS, GB = 4096, 2**30
# The longest row that self-replay writes by default is a thought of 2,048 tokens, after a prompt with tools.
REPLAY_TOKENS, REPLAY_LABELS = 2560, 2048
SHAPES = {
    "Llama-3.1-8B": (transformers.LlamaConfig, 128_256, 4096, 14_336, 32, 32, 8, 128, False),
    "Qwen3-8B": (transformers.Qwen3Config, 151_936, 4096, 12_288, 36, 32, 8, 128, False),
    "Gemma-3-4B": (transformers.Gemma3TextConfig, 262_208, 2560, 10_240, 34, 8, 4, 256, True),
}
FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"


class Setup(NamedTuple):
    card_gb: int
    is_lora: bool
    bytes_per_weight: float = 2  # In the blocks. NF4 has a float32 scale for each 64 weights.
    ranks: int = 1


SETUPS = {
    "QLoRA": Setup(16, True, 0.5 + 4 / 64),
    "LoRA": Setup(24, True),
    "Full, ZeRO-3 on 8": Setup(80, False, ranks=8),
}


class PeakBytes(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors made within the block."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def forget(self, key):
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(one.untyped_storage()) for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)}
        for storage in (one.untyped_storage() for one in tree_leaves(result) if isinstance(one, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self.forget, id(storage))
        self.peak = max(self.peak, self.now)
        return result


def attention_of_flash_size(module, query, key, value, *_, **__):
    return (query + (key + value).mean(1, keepdim=True)).transpose(1, 2).contiguous(), None


def meta_model(name, is_lora, layers=None):
    config_class, *sizes, is_tied = SHAPES[name]
    config = config_class(**dict(zip(FIELDS.split(), sizes, strict=True)), tie_word_embeddings=is_tied)
    config.num_hidden_layers = layers or config.num_hidden_layers
    transformers.AttentionInterface.register("shapes", attention_of_flash_size)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="shapes"
        )
        turn_checkpointing_on(model)
        return (get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")) if is_lora else model).train()


def logits_of(model, tokens, labelled):
    inner = inner_model(model)
    ids = torch.zeros(1, tokens, dtype=torch.long, device="meta")
    hidden = inner.model(ids, attention_mask=torch.ones_like(ids), use_cache=False).last_hidden_state
    return Logits(hidden[0, torch.arange(labelled, device="meta")], inner.lm_head.weight)


def pass_bytes(model, tokens, labelled, has_teacher):
    """The peak of one forward and backward pass, beside the weights and their gradients."""
    for weight in model.parameters():  # Each gradient goes into a buffer that `state_bytes` counts.
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    with PeakBytes() as memory:
        distill = None
        if has_teacher:
            with torch.no_grad(), AdapterSwitch(model).off():
                distill = Distill(logits_of(model, tokens, labelled), torch.ones(labelled, device="meta"))
        labels = torch.zeros(labelled, dtype=torch.long, device="meta")
        tiled_loss(logits_of(model, tokens, labelled), labels, distill=distill).total.backward()
    return memory.peak


def state_bytes(model, setup):
    """What a rank holds throughout: for the stock trainer, and for the teacher."""
    inner = inner_model(model)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    head = inner.lm_head.weight.numel()
    if setup.is_lora:  # The teacher is the same model, with its adapter off.
        in_blocks = sum(weight.numel() for weight in inner.model.layers.parameters()) - trained
        outside = sum(weight.numel() for weight in model.parameters()) - in_blocks - trained
        return in_blocks * setup.bytes_per_weight + 2 * outside + 16 * trained, 0
    # Both gather their output layer, and the teacher's is copied once more for the KL.
    return 16 * trained / setup.ranks + 2 * head, 2 * trained / setup.ranks + 4 * head


def measure(name, setup, layers=None):
    """Return the stock trainer's peak, a default run's, and how many of the longest rows it writes at once."""
    model = meta_model(name, setup.is_lora, layers)
    state, teacher = state_bytes(model, setup)
    new = pass_bytes(model, ROW_TOKENS, ROW_TOKENS, has_teacher=False)
    replay = pass_bytes(model, REPLAY_TOKENS, REPLAY_LABELS, has_teacher=True)
    rows = (setup.card_gb * GB - state - teacher) / 2 // bytes_per_generated_row(model, REPLAY_TOKENS)
    return state + new, state + teacher + max(new, replay), int(rows)


def main():
    rows = []
    for name in SHAPES:
        for title, setup in SETUPS.items():
            stock, protected, at_once = measure(name, setup)
            sizes = [f"{stock / GB:.1f} GB", f"{protected / GB:.1f} GB", f"{protected / stock:.2f}×"]
            rows.append([name, f"{title}, {setup.card_gb} GB", *sizes, str(at_once)])
    print(markdown(["Shapes", "Setup", "Stock", "Default", "Ratio", "Longest rows written at once"], rows))


if __name__ == "__main__":
    main()

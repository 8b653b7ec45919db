"""Which cases run on which engines."""

from replay_trainer.versions import is_older_than
from tests.distributed.engines import EXACT, HALF

CASES = (
    "causal",
    "weighted",
    "resumed",
    "sft",
    "lora",
    "bert",
    "best",
    "rod resumed",
    "rod sft",
    "rod specialist",
    "rod lora",
    "kl self resumed",
    "kl auto resumed",
    "kl sft lora",
    "kl stored",
    "kl fast",
    "kl general",
    "kl budget",
    "base",
    "base lora",
    "ewc kl resumed",
    "ewc sft lora",
    "ewc online",
    "ewc si resumed",
    "ewc rod",
    "ewc stock",
    "ewc experts",
    "rod reused",
    "buffer resumed",
    "gem resumed",
    "gem sft",
    "update",
    "sequence hat",
    "sequence der",
    "sequence classes",
    "sequence columns",
    "DPO resumed",
    "KTO",
    "GRPO",
    "Vision-language",
    "Whisper",
)
SAVED = ("causal", "resumed", "sft", "best", "kl budget")  # Drawing a card takes as long as the rest of a case.
ALL = [(engine, case) for engine in EXACT + HALF for case in CASES]
# There the stock SFTTrainer does not average the output layer's gradient. See docs/trainers.md.
ALL = [(engine, case) for engine, case in ALL if not (case == "Vision-language" and "fsdp" in engine)]
# Each case and each engine at least once, and the engines that shard the model most often.
_QUICK = {
    "ddp": ("resumed", "rod specialist", "ewc online", "gem resumed", "gem sft", "sequence columns"),
    "zero1": ("GRPO", "weighted", "ewc rod", "gem sft"),
    "zero2": ("KTO", "bert", "best", "ewc si resumed"),
    "zero3": (
        "causal",
        "kl fast",
        "kl general",
        "base",
        "rod sft",
        "rod lora",
        "kl self resumed",
        "kl auto resumed",
        "kl budget",
        "ewc sft lora",
        "ewc experts",
        "rod reused",
        "ewc online",
        "sequence classes",
        "buffer resumed",
        "DPO resumed",
        "Vision-language",
    ),
    "fsdp2": (
        "Whisper",
        "sft",
        "rod resumed",
        "kl sft lora",
        "kl auto resumed",
        "ewc online",
        "sequence der",
    ),
    "fsdp2 lean": ("kl stored", "base lora", "kl budget", "ewc kl resumed", "rod reused", "sequence der"),
    "zero2 offload": ("lora", "ewc stock", "sequence hat"),
    "zero3 offload": ("ewc kl resumed", "update"),
    "zero2 bf16": ("ewc stock", "update"),
    "zero3 bf16": ("ewc si resumed",),
    "fsdp2 bf16": ("ewc sft lora",),
}
QUICK = [(engine, case) for engine, cases in _QUICK.items() for case in cases]
# What CI has time for: each engine, and each method once where the model is sharded.
_BRIEF = {
    "ddp": ("resumed", "gem resumed"),
    "zero1": ("weighted", "gem sft"),
    "zero2": ("best", "ewc si resumed"),
    "zero3": ("causal", "kl general", "base", "rod sft", "kl auto resumed", "ewc sft lora", "DPO resumed"),
    "fsdp2": ("sft", "ewc online", "sequence der"),
    "fsdp2 lean": ("kl stored", "kl budget"),
    "zero2 offload": ("lora",),
    "zero3 offload": ("update",),
    "zero2 bf16": ("ewc stock",),
    "zero3 bf16": ("ewc si resumed",),
    "fsdp2 bf16": ("ewc sft lora",),
}
BRIEF = [(engine, case) for engine, cases in _BRIEF.items() for case in cases]


def refusal(engine, case):
    """What the error must say, if there is to be one."""
    if engine == "zero2 offload" and is_older_than("deepspeed", "0.19"):
        return "Before DeepSpeed 0.19"
    if case.startswith("gem") and engine not in ("single", "ddp"):
        return "Use DDP"
    if case == "ewc stock" and "lean" in engine:
        return "holds no base scores"
    if case == "sequence columns" and engine.startswith(("zero3", "fsdp")):
        return "Use DDP|cpu_ram_efficient_loading"
    return "cpu_ram_efficient_loading" if case.startswith("sequence") and "lean" in engine else None

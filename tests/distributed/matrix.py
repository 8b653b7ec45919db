"""Which cases run on which engines."""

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
    "kl sft lora",
    "kl stored",
    "kl budget",
    "ewc kl resumed",
    "ewc sft lora",
    "ewc online",
    "ewc si resumed",
    "ewc rod",
    "ewc stock",
    "buffer resumed",
    "gem resumed",
    "gem sft",
    "update",
    "sequence hat",
    "sequence der",
    "sequence classes",
    "sequence columns",
)
SAVED = ("causal", "resumed", "sft", "best", "kl budget")  # Drawing a card takes as long as the rest of a case.
ALL = [(engine, case) for engine in EXACT + HALF for case in CASES]
# Each case and each engine at least once, and the engines that shard the model most often.
_QUICK = {
    "ddp": ("resumed", "rod specialist", "ewc online", "gem resumed", "gem sft", "sequence columns"),
    "zero1": ("weighted", "ewc rod", "gem sft"),
    "zero2": ("bert", "best", "ewc si resumed"),
    "zero3": (
        "causal",
        "rod sft",
        "rod lora",
        "kl self resumed",
        "kl budget",
        "ewc sft lora",
        "ewc online",
        "sequence classes",
        "buffer resumed",
    ),
    "fsdp2": (
        "sft",
        "rod resumed",
        "kl sft lora",
        "kl stored",
        "kl budget",
        "ewc kl resumed",
        "ewc online",
        "sequence der",
    ),
    "zero2 offload": ("lora", "ewc stock", "sequence hat"),
    "zero3 offload": ("ewc kl resumed", "update"),
    "zero2 bf16": ("ewc stock", "update"),
    "zero3 bf16": ("ewc si resumed",),
    "fsdp2 bf16": ("ewc sft lora",),
}
QUICK = [(engine, case) for engine, cases in _QUICK.items() for case in cases]


def is_refused(engine, case):
    shards_weights = engine.startswith(("zero3", "fsdp"))
    return engine not in ("single", "ddp") if case.startswith("gem") else case == "sequence columns" and shards_weights

"""Each case's trainer, on whichever engine is asked for."""

import torch
from transformers import Trainer
from trl import SFTConfig

from replay_trainer import (
    ReplayBuffer,
    ReplayConfig,
    ReplaySFTTrainer,
    ReplayTrainer,
    RoDConfig,
    RoDSFTTrainer,
    RoDTrainer,
)
from replay_trainer.evaluate.standard_suite import Question
from replay_trainer.testing import engines
from tests import tiny
from tests.distributed import kinds
from tests.distributed.engines import arguments
from tests.methods.test_budget import OLD
from tests.tiny import data
from tests.training.test_fast_path import general

RETENTION = {
    "text": tiny.rows("text", 11, 4),
    "chosen": [{"prompt": text, "choices": ["w1 w2", "w3", "w4"], "answer": 0} for text in tiny.sentences(9, 5)],
    "asked": [{"prompt": text, "pattern": "^w[0-2]", "max_new_tokens": 5} for text in tiny.sentences(7, 6)],
}
GENERATED = {
    "logs": [{"prompt": text, "metric": "drift", "max_new_tokens": 3} for text in tiny.sentences(7, 7)],
    "thinking": [
        {"task_item": Question("tools", "regex", (text,), pattern="^w[0-2]")} for text in tiny.sentences(5, 8)
    ],
}


def build(case, engine, folder, variant=None):
    """Steps of 8 rows. An epoch is 25, so its last step leaves one rank with nothing to train."""
    settings = engines.settings(engine) | {"output_dir": str(folder / engine / case)}
    if case.endswith("resumed") or case in ("best", "kl budget", "ewc stock"):
        settings |= {"save_strategy": "steps", "save_steps": 3}
    if case == "ewc stock" or case.removesuffix(" resumed") in ("rod", "kl self", "kl auto", "ewc si", "buffer", "DPO"):
        # FSDP2 cannot resume an optimizer that has no state.
        settings |= {"optim_args": "momentum=0.3", "learning_rate": 0.03}
    if case in ("resumed", "ewc kl resumed", "update"):
        settings |= {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_grad_norm": 1.0}
    if case == "best":
        settings |= {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
        settings |= {"metric_for_best_model": "loss", "greater_is_better": True}
    if case[0].isupper():
        return kinds.on_an_engine(case.removesuffix(" resumed"), settings)
    if case.startswith("rod"):
        return build_rod(case, settings, folder)
    if case.startswith("base"):
        return build_on_damage(case, settings, folder)
    if case.startswith("kl"):
        return build_distilled(case, settings, folder)
    if case.startswith("ewc"):
        return build_penalized(case, settings, folder, variant)
    if case.startswith(("buffer", "gem", "update")):
        return build_with_memory(case, settings)
    weighting = {"replay_weight": 0.5, "replay_loss_mean": "separate"} if case in ("weighted", "resumed") else {}
    config = ReplayConfig(
        replay_ratio=0.28,
        lora_rank=2 if case == "lora" else None,
        retention_steps=0.5,
        retention_batch_size=3,
        **weighting,
    )
    options = {"processing_class": tiny.tokenizer(), "replay_config": config, "retention_dataset": RETENTION}
    options["replay_dataset"] = {"raw": data("messages", 5, 2), "tokenized": data("tokens", 4, 3)}
    if case in ("sft", "causal"):
        options["retention_dataset"] = RETENTION | GENERATED
    if case == "sft":
        args = arguments(SFTConfig, **tiny.PADDING_FREE, **settings)
        return ReplaySFTTrainer(tiny.llama(), args, train_dataset=data("prompt", 18, 1), **options)
    if case == "bert" and "fsdp" in settings:  # By default Accelerate shards BERT's embeddings twice, and fails.
        settings["fsdp_config"]["transformer_layer_cls_to_wrap"] = "BertLayer"
    args = arguments(**settings)
    if case == "bert":
        options |= {"replay_dataset": data("classes", 5, 2), "retention_dataset": data("classes", 13, 3)}
        return ReplayTrainer(tiny.bert(), args, None, data("classes", 18, 1), **options)
    # Loading after the arguments exist is what shards a model from the start under ZeRO-3.
    model = (
        type(tiny.llama()).from_pretrained(folder / "start")
        if case == "causal"
        else tiny.llama(tie_word_embeddings=True)
    )
    new = data("tokens", 18, 1)
    return ReplayTrainer(
        model, args, tiny.collator(), new, new.select(range(16)) if case == "best" else None, **options
    )


def build_rod(case, settings, folder):
    """An epoch's last pool has one new row and one replay row, and trains one of them."""
    options = {"processing_class": tiny.tokenizer(), "retention_dataset": {"text": RETENTION["text"]}}
    options["replay_dataset"] = {"raw": data("messages", 5, 2), "tokenized": data("tokens", 14, 3)}
    if case == "rod sft":
        args, new = arguments(SFTConfig, packing=True, **settings), data("prompt", 50, 1)
        config = RoDConfig(specialist_max_steps=4, retention_steps=0)
        return RoDSFTTrainer(tiny.llama(), args, train_dataset=new, replay_config=config, **options)
    args = arguments(**settings)
    given = case == "rod resumed"
    config = RoDConfig(
        lora_rank=2 if case == "rod lora" else None, specialist_max_steps=None if given else 4, retention_steps=0
    )
    options |= {"replay_config": config, "reference_model": folder / "reference" if given else None}
    model = tiny.llama() if case == "rod lora" else type(tiny.llama()).from_pretrained(folder / "start")
    return RoDTrainer(model, args, tiny.collator(), data("tokens", 25, 1), **options)


def build_distilled(case, settings, folder):
    """Some passes have replay rows on one rank only. The budget is one that only the fallback can keep."""
    config = {
        "kl self resumed": {"self_replay_rows": 7, "self_replay_length": 4, "self_replay_batch_size": 3},
        "kl auto resumed": {"auto": True, "self_replay_rows": 5, "self_replay_length": 4, "max_drift": 1e-3},
        "kl sft lora": {"replay_kl_weight": 2, "lwf_weight": 0.5, "lora_rank": 2},
        "kl stored": {"replay_kl_weight": 2, "teacher_top_k": 4},
        "kl fast": {"replay_kl_weight": 2},
        "kl general": {"replay_kl_weight": 2},
        "kl budget": {
            "keep_budget": True,
            "max_drop": 0.17,
            "steering_steps": 3,
            "replay_kl_weight": 0.1,
            "on_budget_miss": "repair",
        },
    }[case]
    options = {
        "processing_class": tiny.tokenizer(),
        "replay_config": ReplayConfig(replay_ratio=0.28, retention_steps=0, **config),
        "replay_dataset": "self" if "self" in case else data("tokens", 9, 3),
        "retention_dataset": {"text": OLD[:24] if case == "kl budget" else RETENTION["text"]},
    }
    settings |= {"max_steps": 10} if "auto" in case else {}  # The drift is first measured at step 8.
    if "auto" in case:  # Its steps are scaled only under Adam.
        settings |= {"optim": "adamw_torch", "optim_args": None, "learning_rate": 1e-3, "adam_epsilon": 1e-4}
        settings["data_seed"] = 0
    if "sft" in case:
        settings["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        args = arguments(SFTConfig, **settings)
        return ReplaySFTTrainer(tiny.llama(), args, train_dataset=data("prompt", 18, 1), **options)
    args = arguments(**settings)
    model = tiny.gpt2() if case == "kl stored" else type(tiny.llama()).from_pretrained(folder / "start")
    cls = general(ReplayTrainer) if case == "kl general" else ReplayTrainer
    # Beside added replay the rows are the trainer's to order, and on two ranks it repeats some in a short step.
    return cls(model, args, tiny.collator(), data("tokens", 16 if "auto" in case else 18, 1), **options)


def build_on_damage(case, settings, folder):
    """The base writes the rows, teaches and is the baseline. For whole weights it is the anchor too."""
    own = {"lora_rank": 2} if case == "base lora" else {"ewc_lambda": 0.1, "ewc_rows": 4, "ewc_labels": "data"}
    config = ReplayConfig(replay_ratio=0.28, retention_steps=0, self_replay_rows=5, self_replay_length=4, **own)
    options = {"replay_dataset": "self", "retention_dataset": {"text": RETENTION["text"]}, "replay_config": config}
    args, model = arguments(**settings), type(tiny.llama()).from_pretrained(folder / "reference")
    new = data("tokens", 18, 1)
    return ReplayTrainer(
        model, args, tiny.collator(), new, None, tiny.tokenizer(), base_model=folder / "start", **options
    )


class Experts(torch.nn.Module):
    """Outside training, a row goes to one of two. The ranks then have gradients for different weights."""

    def __init__(self, first, second):
        super().__init__()
        self.experts = torch.nn.ModuleList([first, second])

    def forward(self, hidden):
        chosen = self.experts if self.training else [self.experts[hidden.shape[1] % 2]]
        return sum(expert(hidden) for expert in chosen) / len(chosen)


def with_experts():
    model = tiny.llama()
    model.model.layers[1].mlp = Experts(model.model.layers[1].mlp, tiny.llama(1).model.layers[1].mlp)
    return model


def build_penalized(case, settings, folder, variant):
    """The variant "free" has next to no penalty, and "stock" is the parent trainer. One step is a whole epoch there."""
    config = {
        "ewc kl resumed": {"ewc_lambda": 300, "replay_kl_weight": 1},
        "ewc sft lora": {"ewc_lambda": 0.09, "ewc_importance": "mas", "ewc_dataset": "self", "lora_rank": 2},
        "ewc online": {"ewc_pull": 0.01, "ewc_gamma": 0.5, "ewc_labels": "data", "replay_ratio": 0},
        "ewc si resumed": {"ewc_lambda": 0.5, "ewc_importance": "si", "ewc_importance_file": str(folder / "si")},
        "ewc rod": {"ewc_lambda": 1, "ewc_labels": "data"},
        "ewc experts": {"ewc_lambda": 0.1, "ewc_labels": "data"},
        "ewc stock": {"ewc_lambda": 3, "ewc_importance": "uniform"},
    }[case]
    if variant == "free":
        config |= {name: 1e-9 for name in ("ewc_lambda", "ewc_pull") if name in config}
    options = {"processing_class": tiny.tokenizer(), "retention_dataset": {"text": RETENTION["text"]}}
    if case == "ewc experts":  # Of one length, so that the ranks score them with the same expert.
        options["retention_dataset"] = {"text": [{"text": text} for text in tiny.sentences(6, 4, 5, 5)]}
    options["replay_dataset"] = None if case in ("ewc sft lora", "ewc stock") else data("tokens", 9, 3)
    settings["data_seed"] = (
        0  # Without replay the rows are the trainer's to order, and it repeats some in a short step.
    )
    if case == "ewc sft lora":
        options["replay_config"] = ReplayConfig(retention_steps=0, ewc_rows=5, self_replay_length=4, **config)
        args = arguments(SFTConfig, **settings)
        return ReplaySFTTrainer(tiny.llama(), args, train_dataset=data("prompt", 16, 1), **options)
    if case == "ewc stock":
        settings["num_train_epochs"] = 7
    args = arguments(weight_decay=0.01, **settings)  # Which gives the optimizer two groups.
    is_loaded = case not in ("ewc online", "ewc stock", "ewc experts")
    model = type(tiny.llama()).from_pretrained(folder / "start") if is_loaded else tiny.gpt2()
    if case == "ewc experts":
        model = with_experts()
    if case == "ewc rod":
        options |= {"replay_config": RoDConfig(retention_steps=0, **config), "reference_model": folder / "reference"}
        return RoDTrainer(model, args, tiny.collator(), data("tokens", 25, 1), **options)
    new = data("tokens", {"ewc stock": 8, "ewc online": 24}.get(case, 27), 1)
    if variant == "stock":
        return Trainer(model, args, tiny.collator(), new)
    return ReplayTrainer(
        model, args, tiny.collator(), new, replay_config=ReplayConfig(retention_steps=0, **config), **options
    )


def build_with_memory(case, settings):
    """The buffer starts empty. A memory of three rows leaves one rank with a filler."""
    config = {
        "buffer resumed": {"replay_ratio": 0.28, "replay_kl_weight": 1},
        "gem resumed": {"replay_ratio": 0, "gradient_projection": "gem", "projection_rows": 5},
        "update": {"replay_ratio": 0, "gradient_projection": "gem_update", "projection_rows": 5},
        "gem sft": {"replay_ratio": 0.28, "gradient_projection": "agem", "projection_rows": 1, "lora_rank": 2},
    }[case]
    memory = {"few": data("tokens", 3, 2), "raw": data("messages", 9, 3)}
    options = {"processing_class": tiny.tokenizer(), "retention_dataset": {"text": RETENTION["text"]}}
    options["replay_dataset"] = ReplayBuffer(5, "prioritised", top_k=4) if case == "buffer resumed" else memory
    options["replay_config"] = ReplayConfig(retention_steps=0, **config)
    if case == "gem sft":
        args = arguments(SFTConfig, **settings)
        return ReplaySFTTrainer(tiny.llama(), args, train_dataset=data("prompt", 18, 1), **options)
    args = arguments(**settings)
    return ReplayTrainer(tiny.llama(), args, tiny.collator(), data("tokens", 27, 1), **options)

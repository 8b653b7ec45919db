"""Runs every case on the engines named, and saves what each ends with. `test_engines.py` starts this."""

import gc
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import SFTConfig

from replay_trainer import ReplayConfig, ReplaySFTTrainer, ReplayTrainer, RoDConfig, RoDSFTTrainer, RoDTrainer
from tests import tiny
from tests.tiny import data
from tests.trainers.test_budget import OLD

ENGINES = ("ddp", "zero1", "zero2", "zero3")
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
)
RETENTION = {
    "text": tiny.rows("text", 11, 4),
    "chosen": [{"prompt": text, "choices": ["w1 w2", "w3", "w4"], "answer": 0} for text in tiny.sentences(9, 5)],
    "asked": [{"prompt": text, "pattern": "^w[0-2]", "max_new_tokens": 5} for text in tiny.sentences(7, 6)],
}


def deepspeed_config(engine):
    sharding = {"stage": int(engine[-1]), "reduce_bucket_size": 1000}
    if engine == "zero3":
        sharding |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 500}
        sharding |= {"stage3_gather_16bit_weights_on_model_save": True}
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    return {"zero_optimization": sharding, "zero_allow_untested_optimizer": True, **dict.fromkeys(automatic, "auto")}


def build(case, engine, folder):
    """Steps of 8 rows. An epoch is 25, so its last step leaves one rank with nothing to train."""
    settings = {"output_dir": str(folder / engine / case)}
    if engine != "single":
        settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    if engine.startswith("zero"):
        settings["deepspeed"] = deepspeed_config(engine)
    if case.endswith("resumed") or case in ("best", "kl budget"):
        settings |= {"save_strategy": "steps", "save_steps": 3}
    if case == "resumed":
        settings |= {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_grad_norm": 1.0}
    if case == "best":
        settings |= {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
        settings |= {"metric_for_best_model": "loss", "greater_is_better": True}
    if case.startswith("rod"):
        return build_rod(case, settings, folder)
    if case.startswith("kl"):
        return build_distilled(case, settings, folder)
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
    if case == "sft":
        args = tiny.arguments(SFTConfig, padding_free=True, **settings)
        return ReplaySFTTrainer(tiny.llama(), args, train_dataset=data("prompt", 18, 1), **options)
    args = tiny.arguments(**settings)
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
        args, new = tiny.arguments(SFTConfig, packing=True, **settings), data("prompt", 50, 1)
        config = RoDConfig(specialist_max_steps=4, retention_steps=0)
        return RoDSFTTrainer(tiny.llama(), args, train_dataset=new, replay_config=config, **options)
    args = tiny.arguments(**settings)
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
        "kl sft lora": {"replay_kl_weight": 2, "lwf_weight": 0.5, "lora_rank": 2},
        "kl stored": {"replay_kl_weight": 2, "teacher_top_k": 4},
        "kl budget": {"keep_budget": True, "max_drop": 0.17, "steering_steps": 3, "replay_kl_weight": 0.1},
    }[case]
    options = {
        "processing_class": tiny.tokenizer(),
        "replay_config": ReplayConfig(replay_ratio=0.28, retention_steps=0, **config),
        "replay_dataset": "self" if "self" in case else data("tokens", 9, 3),
        "retention_dataset": {"text": OLD[:24] if case == "kl budget" else RETENTION["text"]},
    }
    if "sft" in case:
        args = tiny.arguments(SFTConfig, **settings)
        return ReplaySFTTrainer(tiny.llama(), args, train_dataset=data("prompt", 18, 1), **options)
    args = tiny.arguments(**settings)
    model = tiny.gpt2() if case == "kl stored" else type(tiny.llama()).from_pretrained(folder / "start")
    return ReplayTrainer(model, args, tiny.collator(), data("tokens", 18, 1), **options)


def whole_weights(trainer, engine):
    if engine == "ddp":
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    elif engine != "single":
        assert trainer.model_wrapped.zero_optimization_stage() == int(engine[-1])
    if engine != "zero3":
        return tiny.weights(trainer.model)
    import deepspeed

    assert any(parameter.numel() == 0 and hasattr(parameter, "ds_id") for parameter in trainer.model.parameters())
    with deepspeed.zero.GatheredParameters(list(trainer.model.parameters())):
        return tiny.weights(trainer.model)


def run(case, engine, folder):
    gc.collect()
    gc.freeze()  # See `with_quick_collections`.
    trainer = build(case, engine, folder)
    trainer.train()
    if case.endswith("resumed") and engine != "single":
        trainer.accelerator.wait_for_everyone()
        trainer = build(case, engine, folder)
        trainer.train(str(folder / engine / case / "checkpoint-6"))
    if engine != "ddp" or trainer.is_world_process_zero():  # Scripts often save on one rank.
        trainer.save_model()
    weights = whole_weights(trainer, engine)
    if trainer.is_world_process_zero():
        save_file({"weights": weights}, folder / engine / f"{case}.safetensors")
        trainer.retention_report().save(folder / engine / f"{case}.json")


if __name__ == "__main__":
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Skips a long build.
    for engine in sys.argv[2:]:
        for case in CASES:
            print("Running", engine, case, flush=True)
            run(case, engine, Path(sys.argv[1]))
            unset_hf_deepspeed_config()
            os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)

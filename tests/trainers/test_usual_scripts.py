"""The one-line swap, in scripts shaped like the usual examples of transformers and TRL."""

import math
import os
from itertools import chain, cycle
from pathlib import Path

import datasets
import pytest
import transformers
from trl import SFTConfig

from replay_trainer import (
    ReplayBuffer,
    ReplayConfig,
    ReplayMixin,
    ReplaySFTTrainer,
    ReplayTrainer,
    RoDConfig,
    RoDSFTTrainer,
    RoDTrainer,
)
from replay_trainer.replay.rod.trace import Trace
from replay_trainer.report import card
from tests import tiny

SETTINGS = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
SETTINGS |= {"optim": "adamw_torch", "learning_rate": 1e-2, "max_grad_norm": 1.0, tiny.CHECKPOINTING: True}
OPTIONS = {
    "replay": {"replay_ratio": 0.25},
    "distillation": {"replay_ratio": 0.25, "replay_kl_weight": 1, "lwf_weight": 0.5},
    "stored lora": {"replay_ratio": 0.25, "replay_kl_weight": 1, "teacher_top_k": 2, "lora_rank": 2},
    "self": {"replay_ratio": 0.25, "self_replay_rows": 4, "self_replay_length": 4},
    "ewc": {"ewc_lambda": 1, "ewc_rows": 3, "gradient_projection": "agem"},
    "buffer": {"replay_ratio": 0.25, "replay_kl_weight": 1},
    "rod": {"specialist_max_steps": 2},
}


def ours(option, old, held_out):
    replay = {"self": "self", "buffer": ReplayBuffer(4, "prioritised", top_k=2)}.get(option, old)
    config = (RoDConfig if option == "rod" else ReplayConfig)(**OPTIONS[option])
    return {"replay_dataset": replay, "retention_dataset": {"kept": held_out}, "replay_config": config}


def language_modelling(model, option):
    encode = tiny.tokenizer(chat=False)

    def predictions(logits, labels):
        """A mixture of experts puts its auxiliary loss first."""
        return (logits[1] if isinstance(logits, tuple) else logits).argmax(-1)

    def blocks(seed):
        def grouped(batch):
            joined = {name: list(chain(*values)) for name, values in batch.items()}
            cut = {name: [ids[at : at + 8] for at in range(0, len(ids) - 7, 8)] for name, ids in joined.items()}
            return cut | {"labels": cut["input_ids"]}

        rows = tiny.data("text", 30, seed).map(lambda batch: encode(batch["text"]), batched=True, remove_columns="text")
        return rows.map(grouped, batched=True)

    return (RoDTrainer if option == "rod" else ReplayTrainer)(
        model=model,
        args=tiny.arguments(**SETTINGS),
        train_dataset=blocks(1),
        eval_dataset=blocks(2),
        processing_class=encode,
        data_collator=transformers.default_data_collator,
        compute_metrics=lambda found: {"accuracy": (found.predictions[:, :-1] == found.label_ids[:, 1:]).mean()},
        preprocess_logits_for_metrics=predictions,
        **ours(option, blocks(3), blocks(4)),
    )


class Summarizer(ReplayMixin, transformers.Seq2SeqTrainer):
    pass


def summarization(model, option):
    encode = tiny.tokenizer(chat=False)

    def pairs(seed):
        rows = tiny.data("prompt", 16, seed)
        return rows.map(
            lambda row: encode(row["prompt"], text_target=row["completion"]), remove_columns=rows.column_names
        )

    generating = {"predict_with_generate": True, "generation_max_length": 5, "label_smoothing_factor": 0.1}
    return Summarizer(
        model=model,
        args=tiny.arguments(transformers.Seq2SeqTrainingArguments, **SETTINGS, **generating),
        train_dataset=pairs(1),
        eval_dataset=pairs(2),
        processing_class=encode,
        data_collator=transformers.DataCollatorForSeq2Seq(encode, model=model, pad_to_multiple_of=8),
        compute_metrics=lambda found: {"gen_len": (found.predictions > 0).sum(1).mean()},
        **ours(option, pairs(3), pairs(4)),
    )


def classification(model, option):
    encode = tiny.tokenizer(chat=False)

    def sentences(seed):
        columns = {"sentence1": tiny.sentences(16, seed), "sentence2": tiny.sentences(16, seed + 9), "idx": range(16)}
        rows = datasets.Dataset.from_dict(columns | {"label": [0, 1, 2, 1] * 4})
        rows = rows.cast_column("label", datasets.ClassLabel(names=["red", "green", "blue"]))
        return rows.map(lambda batch: encode(batch["sentence1"], batch["sentence2"]), batched=True)

    return (RoDTrainer if option == "rod" else ReplayTrainer)(
        model=model,
        args=tiny.arguments(**SETTINGS, load_best_model_at_end=True),
        train_dataset=sentences(1),
        eval_dataset=sentences(2),
        processing_class=encode,
        compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
        **ours(option, sentences(3), sentences(4)),
    )


def supervised(model, option):
    model.save_pretrained("start")
    tiny.tokenizer().save_pretrained("start")
    return (RoDSFTTrainer if option == "rod" else ReplaySFTTrainer)(
        model="start",
        args=tiny.arguments(SFTConfig, **SETTINGS, packing=True),
        train_dataset=tiny.data("messages", 40, 1),
        eval_dataset=tiny.data("messages", 8, 2),
        **ours(option, tiny.data("messages", 20, 3), tiny.data("messages", 8, 4)),
    )


def gpt2_classifier():
    config = tiny.gpt2().config
    config.num_labels = 3
    return transformers.GPT2ForSequenceClassification(config)


DECODERS = (tiny.gpt2, tiny.neox, tiny.llama, tiny.mixtral)
SCRIPTS = [(script, model) for script in (language_modelling, supervised) for model in DECODERS]
SCRIPTS += [(summarization, tiny.t5), (classification, tiny.bert), (classification, gpt2_classifier)]
LACKING = {summarization: ("self", "rod"), classification: ("self",)}
EVERY = [(*pair, option) for pair in SCRIPTS for option in OPTIONS if option not in LACKING.get(pair[0], ())]
# Each script with one option in turn, and the mixture of experts with all of them.
QUICK = [(*pair, option) for pair, option in zip(SCRIPTS, cycle(["distillation", "ewc", "stored lora", "buffer"]))]
QUICK += [case for case in EVERY if case[:2] == (language_modelling, tiny.mixtral) and case not in QUICK]


@pytest.mark.parametrize(("script", "make", "option"), EVERY if os.environ.get("ALL_SCRIPTS") else QUICK)
def test_the_script_runs_to_its_card(script, make, option, monkeypatch):
    monkeypatch.setattr(card, "_PLOTS", {})
    trainer = script(make(), option)
    metrics = trainer.train().metrics
    trainer.save_model()
    trainer.save_metrics("train", metrics)
    trainer.save_state()
    assert math.isfinite(trainer.evaluate()["eval_loss"])
    trainer.create_model_card(tags="example")
    kept = trainer.retention_report().slices["kept"]
    assert math.isfinite(kept.drop) and (kept.drop != 0 or script is classification)
    if option == "rod":  # It may choose none, so its share is checked against what it chose.
        chosen = [
            draw.source for step in Trace.load("out/_replay/selection_trace.safetensors").steps for draw in step.draws
        ]
        assert chosen and metrics["replay/row_share"] == pytest.approx(sum(map(bool, chosen)) / len(chosen))
    else:
        assert metrics["replay/row_share"] > 0
    assert "| kept |" in Path("out/README.md").read_text()

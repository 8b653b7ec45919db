"""A small run of each kind in docs/trainers.md. The new rows are prepared as its users do, and the old ones are raw."""

import tempfile
from functools import cache

import torch
import transformers as hf
import trl
from datasets import Dataset

import replay_trainer
from replay_trainer import ReplayMixin, ReplaySeq2SeqTrainer, ReplaySFTTrainer, ReplayTrainer
from tests import tiny
from tests.kinds import models


def odd_tokens(completion_ids, **_):
    return [float(sum(token % 2 for token in ids)) for ids in completion_ids]


def pairs(count, seed):
    sides = zip(tiny.rows("prompt", count, seed), tiny.sentences(count, seed + 7), strict=True)
    return [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": f" {other}"} for row, other in sides]


def preferring(name):
    given, settings = {}, {"bf16": False, tiny.CHECKPOINTING: False}
    rows = [row | {"label": at % 2 == 0} for at, row in enumerate(tiny.rows("prompt", 16, 1))]
    if name == "GRPO":
        rows, given = [{"prompt": row["prompt"]} for row in rows], {"reward_funcs": odd_tokens}
        settings |= {"num_generations": 2, "max_completion_length": 3}
    given |= {"train_dataset": Dataset.from_list(pairs(16, 1) if name == "DPO" else rows)}
    given |= {"model": str(_stored_llama().name), "processing_class": tiny.tokenizer(), "settings": settings}
    return getattr(replay_trainer, f"Replay{name}Trainer"), getattr(trl, f"{name}Config"), given, _text


@cache
def _stored_llama():
    """TRL loads its reference model from where the model came."""
    tiny.llama().save_pretrained((folder := tempfile.TemporaryDirectory()).name)
    return folder


def _text(count, seed):
    return tiny.rows("prompt", count, seed)


def stock(model, processor, new, old, collator=None, cls=ReplayTrainer):
    config = hf.Seq2SeqTrainingArguments if cls is ReplaySeq2SeqTrainer else hf.TrainingArguments
    given = {"model": model, "processing_class": processor, "train_dataset": new, "data_collator": collator}
    return cls, config, given, old


def pixels(rows):
    return models.image_processor()([row["image"] for row in rows], return_tensors="pt")["pixel_values"]


def heard(processor, name):
    def prepared(row):
        found = processor.feature_extractor(row["audio"]["array"], sampling_rate=models.RATE, return_tensors="pt")
        ids = processor.tokenizer(row["text"])["input_ids"]
        return {name: found[name][0], "labels": ids[name == "input_features" :]}

    def collate(rows):
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["labels"]) for row in rows], True, -100)
        return {name: torch.stack([torch.as_tensor(row[name]) for row in rows]), "labels": labels}

    return list(map(prepared, models.spoken(16, 1))), models.spoken, collate


def vision_language():
    given = {"model": models.llava(), "processing_class": models.llava_processor(), "settings": {"max_length": None}}
    given["train_dataset"] = Dataset.from_list(models.pictured(16, 1))
    return ReplaySFTTrainer, trl.SFTConfig, given, models.pictured


def image_classes():
    new = [{"pixel_values": one, "labels": at % 3} for at, one in enumerate(pixels(models.classed(16, 1)))]
    return stock(models.vit(), models.image_processor(), new, models.classed)


def entities():
    new = [
        {"input_ids": (ids := row["input_ids"]), "labels": [n % 5 for n in ids]} for row in tiny.rows("classes", 16, 1)
    ]
    collator = hf.DataCollatorForTokenClassification(tiny.tokenizer())
    return stock(models.tagger(), tiny.tokenizer(), new, models.tagged, collator)


def clip():
    def collate(rows):
        return {**hf.default_data_collator(rows), "return_loss": True}

    rows = models.captioned(16, 1)
    texts = tiny.tokenizer()([row["caption"] for row in rows])["input_ids"]
    new = [{"pixel_values": one, "input_ids": ids} for one, ids in zip(pixels(rows), texts, strict=True)]
    return stock(models.clip(), models.clip_processor(), new, models.captioned, collate)


def alike(count, seed):
    return [{"anchor": row["prompt"], "positive": row["completion"]} for row in tiny.rows("prompt", count, seed)]


def embeddings():
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    with tempfile.TemporaryDirectory() as folder:
        tiny.bert(head=hf.BertModel).save_pretrained(folder)
        tiny.tokenizer(chat=False).save_pretrained(folder)
        model = st.SentenceTransformer(folder, device="cpu")
    given = {"model": model, "train_dataset": Dataset.from_list(alike(16, 1))}
    given["loss"] = MultipleNegativesRankingLoss(model)
    cls = type("Mixed", (ReplayMixin, st.SentenceTransformerTrainer), {})
    return cls, st.SentenceTransformerTrainingArguments, given, alike


KINDS = {
    "DPO": lambda: preferring("DPO"),
    "KTO": lambda: preferring("KTO"),
    "GRPO": lambda: preferring("GRPO"),
    "Text": lambda: stock(tiny.llama(), tiny.tokenizer(), tiny.data("tokens", 16, 1), _text, tiny.collator()),
    "Vision-language": vision_language,
    "Translation": lambda: stock(
        tiny.t5(), tiny.tokenizer(False), tiny.data("pairs", 16, 1), _text, tiny.collator(), ReplaySeq2SeqTrainer
    ),
    "Whisper": lambda: stock(
        models.whisper(), (own := models.whisper_processor()), *heard(own, "input_features"), ReplaySeq2SeqTrainer
    ),
    "CTC": lambda: stock(models.ctc(), (own := models.ctc_processor()), *heard(own, "input_values")),
    "Classes": image_classes,
    "Entities": entities,
    "Extractive QA": lambda: stock(models.answerer(), tiny.tokenizer(), models.spans(16, 1), models.spans),
    "Detection": lambda: stock(models.detr(), None, models.boxed(16, 1), models.boxed, models.collate_boxes),
    "CLIP": clip,
    "Embeddings": embeddings,
}


def make(kind, config=None, replay=None, kept=0, settings=(), is_parent=False, arguments=tiny.arguments, **changes):
    """`replay` and `kept` may be numbers of rows."""
    cls, config_class, given, old = KINDS[kind]()
    shape = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.02}
    args = arguments(config_class, **shape | given.pop("settings", {}) | dict(settings))
    if is_parent:
        return cls.__bases__[1](args=args, **given | changes)
    given["replay_dataset"] = old(replay, 2) if isinstance(replay, int) else replay
    given["retention_dataset"] = ({"kept": old(kept, 3)} if kept else None) if isinstance(kept, int) else kept
    config = config and replay_trainer.ReplayConfig(**config, **{"retention_steps": 0} if kept else {})
    return cls(args=args, **tiny.by_hand({"replay_config": config or None} | given | changes))

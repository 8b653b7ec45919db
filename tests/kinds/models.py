"""Tiny real models that see, hear or tag, with their processors and seeded rows."""

import json
import random
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import pre_tokenizers

from tests import tiny

PICTURED_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}"
    "{% if m.role == 'assistant' %}<eos> {% endif %}{% endfor %}{% if add_generation_prompt %}<assistant> {% endif %}"
)
CLASSES = {0: "red", 1: "green", 2: "blue"}
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
VISION = {**tiny.LAYERS, "image_size": 8, "patch_size": 4, "initializer_range": 0.3}
RATE = 800


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8))


def sound(seed, seconds=0.5):
    return {"array": np.random.default_rng(seed).normal(0, 0.1, int(RATE * seconds)).tolist(), "sampling_rate": RATE}


def image_processor():
    return hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})


def llava_processor():
    """The chat template is on the processor alone."""
    tokenizer = tiny.tokenizer(chat=False, extra_special_tokens={"image_token": "<image>"})
    return hf.LlavaProcessor(
        image_processor(), tokenizer, 4, "default", chat_template=PICTURED_TEMPLATE, num_additional_image_tokens=1
    )


def llava(seed=0):
    torch.manual_seed(seed)
    words = len(tiny.VOCABULARY)
    text = hf.LlamaConfig(**tiny.SIZES | {"vocab_size": words + 1}, **tiny.LAYERS, initializer_range=0.3)
    vision = hf.CLIPVisionConfig(**VISION)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=words, vision_feature_layer=-1)
    return hf.LlavaForConditionalGeneration(config)


def pictured(count, seed, spelling="parts"):
    rows = []
    for index, row in enumerate(tiny.rows("messages", count, seed)):
        (asked, said), image = (turn["content"] for turn in row["messages"]), picture([seed, index])
        media = {"images": [image]} if spelling in ("parts", "images", "token") else {}
        if spelling in ("parts", "within"):
            first = {"type": "image"} | ({"image": image} if spelling == "within" else {})
            asked, said = [first, {"type": "text", "text": asked}], [{"type": "text", "text": said}]
        asked = f"<image>{asked}" if spelling == "token" else asked
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
        rows.append({"messages": turns, **media, **({"image": image} if spelling == "image" else {})})
    return rows


@cache
def _whisper_files():
    folder = tempfile.TemporaryDirectory()
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    Path(folder.name, "vocab.json").write_text(json.dumps({letter: at for at, letter in enumerate(letters)}))
    Path(folder.name, "merges.txt").write_text("#version: 0.2\n")
    return folder


def whisper_processor():
    """Whisper finds a language's tag by its place after the start token."""
    tokenizer = hf.WhisperTokenizer.from_pretrained(_whisper_files().name, pad_token="<|endoftext|>")
    tags = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "startofprev", "notimestamps"]
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{tag}|>" for tag in tags]})
    tokenizer.set_prefix_tokens(language="en", task="transcribe")
    hearing = hf.WhisperFeatureExtractor(8, RATE, hop_length=40, chunk_length=1, n_fft=80)
    return hf.WhisperProcessor(hearing, tokenizer)


def whisper(seed=0):
    tokenizer, layers = whisper_processor().tokenizer, {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    torch.manual_seed(seed)
    config = hf.WhisperConfig(
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in layers.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tokenizer.eos_token_id),
        d_model=16,
        num_mel_bins=8,
        max_source_positions=10,
        max_target_positions=32,
        init_std=0.3,
        vocab_size=len(tokenizer),
        decoder_start_token_id=tokenizer.convert_tokens_to_ids("<|startoftranscript|>"),
        begin_suppress_tokens=None,
    )
    return hf.WhisperForConditionalGeneration(config)


def spoken(count, seed):
    return [{"audio": sound([seed, at]), "text": text} for at, text in enumerate(tiny.sentences(count, seed, 1, 3))]


def ctc_processor():
    with tempfile.TemporaryDirectory() as folder:
        letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"w0123456789"]
        (path := Path(folder, "vocab.json")).write_text(json.dumps({one: at for at, one in enumerate(letters)}))
        return hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(sampling_rate=RATE), hf.Wav2Vec2CTCTokenizer(str(path)))


def ctc(seed=0):
    torch.manual_seed(seed)
    calm = dict.fromkeys(
        ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop"), 0.0
    )
    shape = {"conv_dim": [8], "conv_stride": [10], "conv_kernel": [10], "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(
        **tiny.LAYERS,
        **calm,
        **shape,
        vocab_size=16,
        mask_time_prob=0.0,
        ctc_loss_reduction="mean",
        initializer_range=0.3,
    )
    return hf.Wav2Vec2ForCTC(config)


def vit(seed=0):
    torch.manual_seed(seed)
    return hf.ViTForImageClassification(hf.ViTConfig(**VISION, id2label=CLASSES))


def classed(count, seed):
    return [{"image": picture([seed, index]), "label": CLASSES[index % 3]} for index in range(count)]


def clip(seed=0):
    torch.manual_seed(seed)
    text = {**tiny.LAYERS, **tiny.SIZES, "eos_token_id": 2}
    return hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8))


def clip_processor():
    return hf.CLIPProcessor(image_processor(), tiny.tokenizer(chat=False))


def captioned(count, seed):
    return [
        {"image": picture([seed, at]), "caption": text} for at, text in enumerate(tiny.sentences(count, seed, 4, 4))
    ]


def tagger(seed=0):
    config = tiny.bert().config.to_dict() | {"id2label": TAGS, "label2id": None}
    torch.manual_seed(seed)
    return hf.BertForTokenClassification(hf.BertConfig(**config))


def tagged(count, seed):
    rng, texts = random.Random(seed), [text.split() for text in tiny.sentences(count, seed)]
    return [{"tokens": words, "ner_tags": rng.choices(list(TAGS.values()), k=len(words))} for words in texts]


def answerer(seed=0):
    config = tiny.bert().config.to_dict() | {"id2label": None, "label2id": None}
    torch.manual_seed(seed)
    return hf.BertForQuestionAnswering(hf.BertConfig(**config))


def spans(count, seed):
    rows = tiny.rows("classes", count, seed)
    return [{"input_ids": row["input_ids"], "start_positions": 0, "end_positions": row["label"] % 2} for row in rows]


def detr(seed=0):
    torch.manual_seed(seed)
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sides = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in layers.items()}
    backbone = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    config = hf.DetrConfig(backbone_config=backbone, d_model=16, num_queries=3, id2label=CLASSES, dropout=0.0, **sides)
    return hf.DetrForObjectDetection(config)


def boxed(count, seed):
    rng = np.random.default_rng(seed)
    boxes = ({"class_labels": [at % 3], "boxes": [rng.uniform(0.3, 0.5, 4).tolist()]} for at in range(count))
    return [{"pixel_values": rng.normal(size=(3, 8, 8)).tolist(), "labels": labels} for labels in boxes]


def collate_boxes(rows):
    labels = [{name: torch.tensor(value) for name, value in row["labels"].items()} for row in rows]
    return {"pixel_values": torch.tensor([row["pixel_values"] for row in rows]), "labels": labels}

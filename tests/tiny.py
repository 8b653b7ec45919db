"""Tiny real models, a tokenizer and seeded data."""

import random
from dataclasses import replace

import datasets
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from trl import SFTConfig

from replay_trainer import ReplayConfig

WORDS = [f"w{number}" for number in range(56)]
VOCABULARY = ["<pad>", "<eos>", "<unk>", "<user>", "<assistant>", "<system>", "yes", "no", *WORDS]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }} <eos> {% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
SIZES = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
# Its name changed in transformers 5.23.
CHECKPOINTING = next(
    name for name in ("activation_checkpointing", "gradient_checkpointing") if hasattr(SFTConfig, name)
)
PADDING_FREE = {"padding_free": True, "max_length": None}  # Older versions of TRL refuse a limit with it.


def tokenizer(chat=True, **options):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=TEMPLATE if chat else None, **special, **options
    )


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    settings = {**SIZES, **LAYERS, "max_position_embeddings": 64, "initializer_range": 0.3, **changes}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))


def gpt2(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(
        **SIZES, **drops, n_embd=16, n_layer=2, n_head=2, n_positions=64, initializer_range=0.3
    )
    return transformers.GPT2LMHeadModel(config)


def neox(seed=0):
    torch.manual_seed(seed)
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES, **LAYERS, max_position_embeddings=64))


def mixtral(seed=0):
    torch.manual_seed(seed)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 1, "output_router_logits": True}
    config = transformers.MixtralConfig(**SIZES, **LAYERS, **experts, num_key_value_heads=2, max_position_embeddings=64)
    return transformers.MixtralForCausalLM(config)


def t5(seed=0):
    torch.manual_seed(seed)
    shape = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**SIZES, **shape, dropout_rate=0.0, decoder_start_token_id=0)
    )


def bert(seed=0, head=transformers.BertForSequenceClassification):
    torch.manual_seed(seed)
    calm = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
    return head(transformers.BertConfig(**SIZES, **LAYERS, **calm, id2label={0: "red", 1: "green", 2: "blue"}))


def sentences(count, seed, shortest=2, longest=9):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(shortest, longest))) for _ in range(count)]


def rows(form, count, seed):
    """`form` is text, prompt, messages, classes, tokens or pairs."""
    made, encode = [], tokenizer()
    for index, (first, second) in enumerate(zip(sentences(count, seed), sentences(count, seed + 100), strict=True)):
        ids, answer = encode(first)["input_ids"], encode(second)["input_ids"]
        turns = [{"role": "user", "content": first}, {"role": "assistant", "content": second}]
        made.append(
            {
                "text": {"text": first},
                "prompt": {"prompt": first, "completion": " " + second},
                "messages": {"messages": turns},
                "classes": {"input_ids": ids, "label": index % 3},
                "tokens": {"input_ids": ids + answer, "labels": [-100] * len(ids) + answer},
                "pairs": {"input_ids": ids, "labels": answer},
            }[form]
        )
    return made


def data(form, count, seed):
    return datasets.Dataset.from_list(rows(form, count, seed))


def collator():
    return transformers.DataCollatorForSeq2Seq(tokenizer())


def settings(cls):
    """Plain SGD without clipping, so that a wrongly scaled gradient shows in the weights."""
    found = {
        "output_dir": "out",
        "use_cpu": True,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "per_device_train_batch_size": 8,
        "num_train_epochs": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    if issubclass(cls, SFTConfig):
        found |= {"bf16": False, CHECKPOINTING: False, "pad_to_multiple_of": None, "max_length": 32}
    return found


def arguments(cls=transformers.TrainingArguments, **changes):
    return cls(**settings(cls) | changes)


def by_hand(options):
    """A trainer's options, with nothing chosen automatically unless they ask for that. Most tests are of one option."""
    config = options.get("replay_config") or ReplayConfig()
    is_open = type(config) is ReplayConfig and config.auto is None
    return options | {"replay_config": replace(config, auto=False)} if is_open else options


def weights(model):
    return torch.cat([parameter.detach().flatten().float() for parameter in model.parameters()])


def trained(trainer, **options):
    trainer.train(**options)
    return weights(trainer.model)


def distance(first, second):
    return float((first - second).abs().max())


def token_losses(model, row):
    """The naive way: one row, all its logits."""
    ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"])
    if model.config.is_encoder_decoder:
        logits = model(input_ids=ids, labels=labels[None]).logits[0]
    else:
        logits, labels = model(input_ids=ids).logits[0, :-1], labels[1:]
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]

import inspect

import datasets
import peft
import pytest
import torch
import transformers
from transformers import Trainer
from trl import SFTConfig, SFTTrainer

from replay_trainer import ReplayConfig, ReplayMixin, ReplaySFTTrainer, ReplayTrainer, RoDSFTTrainer, RoDTrainer
from replay_trainer.trainers.backends import trainer_rows
from tests import tiny
from tests.tiny import arguments, data, distance, trained

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_grad_norm": 1.0, "gradient_accumulation_steps": 2}


def for_class(cls, options):
    is_fixed_replay = issubclass(cls, ReplayMixin) and not issubclass(cls, RoDTrainer | RoDSFTTrainer)
    return tiny.by_hand(options) if is_fixed_replay else options


def causal(cls=ReplayTrainer, model=None, args=None, **options):
    options = {
        "train_dataset": data("tokens", 21, 1),
        "data_collator": tiny.collator(),
        "processing_class": tiny.tokenizer(),
        **options,
    }
    return cls(model or tiny.llama(), args or arguments(), **for_class(cls, options))


def sft(cls=ReplaySFTTrainer, model=None, form="prompt", settings=None, **options):
    options = {"train_dataset": data(form, 21, 1), "processing_class": tiny.tokenizer(), **options}
    return cls(model or tiny.llama(), arguments(SFTConfig, **settings or {}), **for_class(cls, options))


UNTOUCHED = {
    "nothing": {},
    "retention only": {"retention_dataset": tiny.rows("text", 5, 3), "replay_config": ReplayConfig(retention_steps=1)},
    "ratio 0": {"replay_dataset": tiny.rows("text", 5, 3), "replay_config": ReplayConfig(replay_ratio=0)},
}


@pytest.mark.parametrize("options", UNTOUCHED.values(), ids=UNTOUCHED)
def test_without_replay_the_weights_are_the_parents_exactly(options):
    stock = trained(causal(Trainer, tiny.gpt2(dropout=0.1), arguments(**ADAM)))
    assert torch.equal(trained(causal(ReplayTrainer, tiny.gpt2(dropout=0.1), arguments(**ADAM), **options)), stock)
    for settings in (ADAM, {"packing": True, "shuffle_dataset": True}, {"max_length": 8}):
        stock = trained(sft(SFTTrainer, tiny.gpt2(dropout=0.1), settings=settings))
        assert torch.equal(trained(sft(ReplaySFTTrainer, tiny.gpt2(dropout=0.1), settings=settings, **options)), stock)


@pytest.mark.parametrize(
    ("ours", "parent"),
    [(ReplayTrainer, Trainer), (ReplaySFTTrainer, SFTTrainer), (RoDTrainer, Trainer), (RoDSFTTrainer, SFTTrainer)],
)
def test_signature_starts_with_the_parents(ours, parent):
    parameters, inherited = (
        [(p.name, p.default) for p in inspect.signature(c).parameters.values()] for c in (ours, parent)
    )
    assert issubclass(ours, parent)
    assert parameters[: len(inherited)] == inherited


class Seq2Seq(ReplayMixin, transformers.Seq2SeqTrainer):
    pass


def squared_loss(outputs, labels, num_items_in_batch):
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return losses.square().sum() / num_items_in_batch / 4


class OwnLoss(ReplayTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss / 2


def shaped(kind, batch, accumulation, **config):
    shape = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    options = {"replay_config": ReplayConfig(replay_ratio=0.3, **config), "processing_class": tiny.tokenizer()}
    if kind.startswith("sft"):
        settings = {"sft": {}, "sft packing": {"packing": True}, "sft padding-free": tiny.PADDING_FREE}[kind]
        replay = {"chat": data("messages", 7, 2), "text": data("text", 9, 3)}
        return sft(settings=settings | shape, replay_dataset=replay, **options)
    if kind == "t5":
        args = arguments(transformers.Seq2SeqTrainingArguments, **shape)
        replay = {"raw": data("prompt", 7, 2), "tokenized": data("pairs", 5, 3)}
        return Seq2Seq(tiny.t5(), args, tiny.collator(), data("pairs", 21, 1), replay_dataset=replay, **options)
    if kind == "bert":
        raw = [{"text": text, "label": "Green"} for text in tiny.sentences(6, 3)]
        replay = {"raw": raw, "tokenized": data("classes", 7, 2)}
        return ReplayTrainer(
            tiny.bert(), arguments(**shape), None, data("classes", 21, 1), replay_dataset=replay, **options
        )
    options |= {"compute_loss_func": squared_loss} if kind == "loss function" else {}
    replay = {"raw": data("messages", 7, 2), "tokenized": data("tokens", 5, 3)}
    return causal(
        OwnLoss if kind == "override" else ReplayTrainer, None, arguments(**shape), replay_dataset=replay, **options
    )


@pytest.mark.parametrize(
    "config", [{}, {"replay_weight": 0.4, "replay_loss_mean": "separate"}], ids=["pooled", "separate"]
)
@pytest.mark.parametrize(
    "kind", ["llama", "t5", "bert", "loss function", "override", "sft", "sft packing", "sft padding-free"]
)
def test_batch_shape_does_not_change_the_weights(kind, config):
    trainer = shaped(kind, 8, 1, **config)
    start, whole = tiny.weights(trainer.model), trained(trainer)
    assert distance(start, whole) > 1e-3
    assert distance(trained(shaped(kind, 2, 4, **config)), whole) < 1e-5
    assert distance(trained(shaped(kind, 1, 8, **config)), whole) < 1e-5


@pytest.mark.parametrize("mean", ["pooled", "separate"])
@pytest.mark.parametrize("weight", [0.0, 1.0, 2.5])
def test_one_step_equals_the_definition(mean, weight):
    new, old, model = tiny.rows("tokens", 6, 1), tiny.rows("tokens", 2, 2), tiny.llama()
    new_losses, old_losses = (torch.cat([tiny.token_losses(model, row) for row in side]) for side in (new, old))
    loss = new_losses.mean() + weight * old_losses.mean()
    if mean == "pooled":
        loss = (new_losses.sum() + weight * old_losses.sum()) / (len(new_losses) + len(old_losses))
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()

    config = ReplayConfig(replay_ratio=0.25, replay_weight=weight, replay_loss_mean=mean)
    trainer = causal(args=arguments(num_train_epochs=1), train_dataset=new, replay_dataset=old, replay_config=config)
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-5)
    assert distance(tiny.weights(trainer.model), tiny.weights(model)) < 1e-6


def test_users_losses_are_the_ones_trained():
    plain, start = trained(shaped("llama", 8, 1)), tiny.weights(tiny.llama())
    assert distance(trained(shaped("loss function", 8, 1)), plain) > 1e-3
    halved = shaped("override", 8, 1)
    halved.args.learning_rate *= 2
    assert distance(trained(halved), plain) < 1e-5 < distance(plain, start)


def labelled_words(trainer):
    """Each trained row as (its words, the labelled ones)."""
    decode, found = tiny.tokenizer().decode, set()
    for passes in trainer.get_train_dataloader():
        for batch in passes:
            for ids, labels in zip(batch.inputs["input_ids"], batch.inputs["labels"], strict=True):
                found.add((decode(ids[ids != 0]), decode(labels[labels != -100])))
    return found


CHAT = {"messages": [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]}
SOURCES = {"chat": [CHAT], "pair": [{"prompt": "w4", "completion": " w5"}], "text": [{"text": "w6 w7"}]}
MASKED = {
    ("<user> w1 w2 <assistant> w3 <eos>", "w3 <eos>"),
    ("w4 w5 <eos>", "w5 <eos>"),
    ("w6 w7 <eos>", "w6 w7 <eos>"),
}


def test_each_source_keeps_its_mask_under_trl():
    config = ReplayConfig(replay_ratio=0.5)
    trainer = sft(form="messages", settings={"assistant_only_loss": True}, replay_dataset=SOURCES, replay_config=config)
    assert labelled_words(trainer) >= MASKED
    one_table = [{**rows[0], "source": name} for name, rows in SOURCES.items()]
    one_table = datasets.Dataset.from_dict(
        {key: [row.get(key) for row in one_table] for key in ("source", "messages", "prompt", "completion", "text")}
    )
    trainer = sft(
        form="messages", settings={"assistant_only_loss": True}, replay_dataset=one_table, replay_config=config
    )
    assert labelled_words(trainer) >= MASKED


def test_raw_rows_keep_their_mask_under_a_collator_that_overwrites_labels():
    overwriting = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    new = data("tokens", 9, 1).remove_columns("labels")
    trainer = causal(
        train_dataset=new,
        data_collator=overwriting,
        replay_dataset=SOURCES,
        replay_config=ReplayConfig(replay_ratio=0.5),
    )
    assert labelled_words(trainer) >= MASKED


def test_formatting_func_applies_only_to_replay_rows_that_need_it():
    new = datasets.Dataset.from_dict({"body": tiny.sentences(4, 1)})
    replay = {"same": [{"body": "w8"}], "text": SOURCES["text"]}
    config = ReplayConfig(replay_ratio=0.5)
    trainer = sft(
        train_dataset=new, formatting_func=lambda row: "yes " + row["body"], replay_dataset=replay, replay_config=config
    )
    assert {words for words, _ in labelled_words(trainer)} >= {"yes w8 <eos>", "w6 w7 <eos>"}


def test_blocks_of_another_length_take_their_own_pass():
    new, old = ([{"input_ids": [9] * size, "labels": [9] * size}] * 4 for size in (6, 4))
    config = ReplayConfig(replay_ratio=0.5)
    trainer = causal(
        train_dataset=new, data_collator=transformers.default_data_collator, replay_dataset=old, replay_config=config
    )
    trainer.train()
    assert trainer.state.log_history[-1]["replay/token_share"] == pytest.approx(3 / 8)


@pytest.mark.parametrize(
    "settings",
    [
        {"dataloader_num_workers": 2},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {tiny.CHECKPOINTING: True},
        {tiny.CHECKPOINTING: True, f"{tiny.CHECKPOINTING}_kwargs": {"use_reentrant": True}},
    ],
    ids=str,
)
@pytest.mark.parametrize("streamed", [False, True])
def test_settings_that_should_not_change_the_weights(settings, streamed):
    def run(**changes):
        replay = data("text", 7, 2)
        return trained(
            causal(args=arguments(**changes), replay_dataset=replay.to_iterable_dataset() if streamed else replay)
        )

    assert distance(run(**settings), run()) < 1e-6


def test_bf16_stays_near_fp32():
    """Over one step, since at this rate later ones magnify the rounding, by a factor that depends on the CPU."""
    half, full = (
        trained(causal(args=arguments(bf16=bf16, max_steps=1), replay_dataset=data("text", 7, 2)))
        for bf16 in (True, False)
    )
    assert 0 < (half - full).norm() < 0.1 * (full - tiny.weights(tiny.llama())).norm()


class Listed(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index % len(self.rows)]  # Never raises IndexError, as many do not.


class BlockwiseModel(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("form", ["tokens", "prompt"])
@pytest.mark.parametrize("make", [causal, sft])
def test_kinds_of_dataset_train_alike(make, form):
    rows = tiny.rows(form, 7, 2)

    def run(replay):
        return trained(make(replay_dataset=replay, replay_config=ReplayConfig(replay_ratio=0.4)))

    assert torch.equal(run(Listed(rows)), run(rows))
    assert torch.equal(run(datasets.Dataset.from_list(rows)), run(rows))
    stream = run(datasets.Dataset.from_list(rows).to_iterable_dataset())
    assert torch.equal(run(BlockwiseModel(rows)), stream)
    assert torch.equal(run(row for row in rows * 50), stream)


def test_a_streamed_training_set_reads_its_rows_in_order():
    def run(new, **settings):
        config = ReplayConfig(replay_ratio=0.25)
        args = arguments(max_steps=5, **settings)
        return trained(causal(args=args, train_dataset=new, replay_dataset=data("tokens", 7, 2), replay_config=config))

    new = data("tokens", 300, 1)
    assert torch.equal(run(new.to_iterable_dataset()), run(new, train_sampling_strategy="sequential"))


@pytest.mark.parametrize(("make", "form"), [(causal, "text"), (sft, "messages"), (sft, "tokens")])
def test_a_large_corpus_is_prepared_only_as_it_is_drawn(make, form, monkeypatch):
    monkeypatch.setattr(trainer_rows, "MAX_PREPARED_ROWS", 500)
    trainer = make(replay_dataset={"large": data(form, 3000, 2), "small": data(form, 300, 3)})
    trainer.train()
    (large,) = (found for found in trainer._replay.backend.truncations if "large" in found.name)
    assert 0 < large.rows <= 1000 and trainer._replay.policy.shares == pytest.approx([10 / 11, 1 / 11])
    everything = {
        str(row) for row in make(replay_dataset=data(form, 500, 2))._replay.policy.sources[1].rows["input_ids"]
    }
    among_the_first = [str(row["input_ids"]) in everything for row in trainer._replay.policy.sources[1].sample()]
    assert 0.05 < sum(among_the_first) / len(among_the_first) < 0.3


def test_streams_weigh_equally():
    replay = {"big": data("text", 90, 2), "small": data("text", 5, 3).to_iterable_dataset()}
    trainer = sft(
        train_dataset=data("text", 9, 1).to_iterable_dataset(),
        settings={"max_steps": 3},
        replay_dataset=replay,
        retention_dataset=data("text", 4, 5),
    )
    trainer.train()
    assert trainer.retention_report().training["settings"]["replay_source_weights"] == {"big": 0.5, "small": 0.5}


def test_masked_language_models_get_labels_from_their_collator():
    masking = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(mask_token="<unk>"), mlm_probability=0.5)
    new, model = data("classes", 16, 1).remove_columns("label"), tiny.bert(head=transformers.BertForMaskedLM)
    trainer = causal(
        model=model,
        args=arguments(learning_rate=0.0),
        train_dataset=new,
        data_collator=masking,
        replay_dataset=data("text", 7, 2),
        retention_dataset=data("text", 9, 3),
    )
    trainer.train()
    result = trainer.retention_report().slices["retention"]
    assert (result.metric, result.drop) == ("loss", 0) and result.base > 1


@pytest.mark.parametrize("kind", ["llama", "t5", "bert", "sft"])
def test_lora_rank_trains_only_an_adapter_on_all_linear_layers(kind):
    trainer = shaped(kind, 8, 1, lora_rank=2)
    before = {name: value.clone() for name, value in trainer.model.named_parameters()}
    trainer.train()
    moved = {name for name, value in trainer.model.named_parameters() if not torch.equal(value, before[name])}
    assert all("lora_" in name or (kind == "bert" and "classifier.modules_to_save" in name) for name in moved)
    assert sum("lora_B" in name for name in moved) == {"llama": 14, "sft": 14, "t5": 16, "bert": 13}[kind]
    assert trainer.model.peft_config["default"].lora_alpha == 4


def test_the_ways_to_give_an_adapter_agree():
    def lora_config():
        return peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", task_type="CAUSAL_LM")

    replay, by_rank = data("text", 7, 2), ReplayConfig(lora_rank=2)
    expected = trained(causal(replay_dataset=replay, replay_config=by_rank))
    assert torch.equal(trained(causal(replay_dataset=replay, peft_config=lora_config())), expected)
    model = tiny.llama()
    transformers.set_seed(42)
    assert torch.equal(
        trained(causal(model=peft.get_peft_model(model, lora_config()), replay_dataset=replay)), expected
    )
    trainer = ReplayTrainer(
        None, arguments(), tiny.collator(), data("tokens", 9, 1), model_init=lambda: tiny.llama(), replay_config=by_rank
    )
    trainer.train()
    assert isinstance(trainer.model, peft.PeftModel)
    from_config = trained(sft(replay_dataset=replay, peft_config=lora_config()))
    assert torch.equal(trained(sft(replay_dataset=replay, replay_config=by_rank)), from_config)


def test_an_override_that_bypasses_replay_is_reported():
    class OwnStep(ReplayTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return Trainer.training_step(self, model, inputs, num_items_in_batch)

    with pytest.raises(RuntimeError, match="must call super"):
        causal(OwnStep, replay_dataset=data("text", 7, 2)).train()


def test_a_collator_set_after_construction_is_the_one_used():
    def padded_to_40(rows):
        return transformers.DataCollatorForSeq2Seq(tiny.tokenizer(), pad_to_multiple_of=40)(rows)

    trainer = causal(replay_dataset=data("tokens", 7, 2))
    trainer.data_collator = padded_to_40
    assert {batch.inputs["input_ids"].shape[1] for passes in trainer.get_train_dataloader() for batch in passes} == {40}


def test_label_smoothing_works_on_raw_seq2seq_rows():
    def run(replay):
        model, args = tiny.t5(), arguments(transformers.Seq2SeqTrainingArguments, label_smoothing_factor=0.1)
        collator = transformers.DataCollatorForSeq2Seq(tiny.tokenizer(), model)
        return trained(
            Seq2Seq(model, args, collator, data("pairs", 21, 1), None, tiny.tokenizer(), replay_dataset=replay)
        )

    assert distance(run(data("prompt", 7, 2)), run(data("pairs", 7, 2))) < 1e-5

"""Helpers that show which tokens and labels a model gets from a row."""

import datasets
from trl import SFTConfig

from replay_trainer import ReplayConfig, ReplaySFTTrainer, ReplayTrainer
from replay_trainer.data.loading import load_parts
from replay_trainer.data.tokenizing import Encoder
from replay_trainer.evaluate.item_maker import ItemMaker
from replay_trainer.evaluate.slices import load_slices
from replay_trainer.evaluate.suite import Suite
from tests import bytewise, tiny
from tests.bytewise import turn

TOKENIZER = bytewise.tokenizer()
NEW = datasets.Dataset.from_list([{"messages": [turn("user", "New?"), turn("assistant", "Yes.")]}] * 2)
# Rows can be the replay data of `ReplayTrainer`, the replay data of `ReplaySFTTrainer`, or retention data.
USES = ("plain", "sft", "retention")


def rows_by_source(data):
    """Load `data` as replay data, and return the rows of each source."""
    return {part.name: list(part.rows) for part in load_parts(data, "replay_dataset", "source", "replay")}


def trainer_for(use, rows, tokenizer=TOKENIZER, new=NEW, model=None, config=None, **settings):
    """Return a trainer that replays `rows`. `new` and `settings` apply only if `use` is "sft"."""
    model = model or bytewise.llama(tokenizer)
    config = config or ReplayConfig(replay_loss_mean="separate")
    options = tiny.by_hand({"processing_class": tokenizer, "replay_dataset": rows, "replay_config": config})
    if use == "sft":
        args = tiny.arguments(SFTConfig, **{"assistant_only_loss": True, "max_length": 512} | settings)
        return ReplaySFTTrainer(model, args, train_dataset=new, **options)
    return ReplayTrainer(model, tiny.arguments(), tiny.collator(), tiny.data("tokens", 2, 1), **options)


def decode_rows(rows, tokenizer=TOKENIZER):
    """Return the whole text and the labelled text of each tokenized row."""
    decoded = []
    for row in rows:
        labels = [label for label in row["labels"] if label != -100]
        decoded.append((tokenizer.decode(row["input_ids"]), tokenizer.decode(labels)))
    return decoded


def model_sees(use, rows, tokenizer=TOKENIZER, **settings):
    """Return the whole text and the labelled text of each raw row, when it is given as one of `USES`."""
    if use == "retention":
        suite = Suite(load_slices({"kept": rows}), ItemMaker(Encoder(tokenizer, "causal", 512), None, 8))
        return decode_rows(map(vars, suite.requests), tokenizer)
    (source,) = trainer_for(use, {"old": rows}, tokenizer, **settings)._replay.policy.sources[1:]
    return decode_rows(source.sample()[: source.size or source.rows.first_epoch_size], tokenizer)

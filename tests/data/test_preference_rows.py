"""DPO and KTO train on their new rows as `preview` shows them."""

import datasets
import pytest
from trl import DPOConfig, KTOConfig

from replay_trainer import ReplayDPOTrainer, ReplayKTOTrainer
from tests import bytewise, tiny
from tests.bytewise import turn
from tests.data.helpers import TOKENIZER

SYSTEM, QUESTION = turn("system", "S"), turn("user", "Q")
GOOD, BAD = turn("assistant", "Good"), turn("assistant", "Bad")
PAIRS = {
    "trl": {"prompt": [SYSTEM, QUESTION], "chosen": [GOOD], "rejected": [BAD]},
    "whole conversations": {"chosen": [SYSTEM, QUESTION, GOOD], "rejected": [SYSTEM, QUESTION, BAD]},
    "system column": {"system": "S", "prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]},
    "orca": {"system": "S", "question": "Q", "chosen": "Good", "rejected": "Bad"},
    "openai": {"input": {"messages": [SYSTEM, QUESTION]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "sharegpt": {
        "conversations": [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "Good"},
        "rejected": {"from": "gpt", "value": "Bad"},
    },
    "ultrafeedback": {
        "prompt": "Q",
        "chosen": [SYSTEM, QUESTION, GOOD],
        "rejected": [SYSTEM, QUESTION, BAD],
        "messages": [SYSTEM, QUESTION, GOOD],
    },
    "hh-rlhf": {"system": "S", "chosen": "Human: Q\n\nAssistant: Good", "rejected": "Human: Q\n\nAssistant: Bad"},
}
PROMPT = "<system>S<end><user>Q<end><assistant>"


def prepared(cls, config, rows, stream=False):
    bytewise.llama(TOKENIZER).save_pretrained("model")
    args = tiny.arguments(
        config, **{"max_steps": 1, "bf16": False, tiny.CHECKPOINTING: False, "per_device_train_batch_size": 2}
    )
    table = datasets.Dataset.from_list(rows)
    new = table.to_iterable_dataset() if stream else table
    trainer = cls(
        "model",
        args=args,
        train_dataset=new,
        processing_class=TOKENIZER,
        **tiny.by_hand({"replay_dataset": [{"text": "Old."}]}),
    )
    return next(iter(trainer.train_dataset))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("layout", PAIRS)
def test_a_pair_has_the_same_tokens_in_every_layout(layout, stream):
    row = prepared(ReplayDPOTrainer, DPOConfig, [PAIRS[layout]] * 2, stream)
    texts = [TOKENIZER.decode(row[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected")]
    assert texts == [PROMPT, "Good<end>", "Bad<end>"]


def test_rows_that_trl_reads_well_keep_their_other_columns():
    assert prepared(ReplayDPOTrainer, DPOConfig, [PAIRS["trl"] | {"margin": 2}] * 2)["margin"] == 2


@pytest.mark.parametrize(
    "row",
    [{"messages": [SYSTEM, QUESTION, GOOD]}, {"system": "S", "instruction": "Q", "output": "Good"}],
    ids=["chat", "alpaca"],
)
def test_kto_reads_a_conversation_or_an_instruction(row):
    found = prepared(ReplayKTOTrainer, KTOConfig, [row | {"label": label} for label in ("true", "false")])
    assert [TOKENIZER.decode(found[f"{part}_ids"]) for part in ("prompt", "completion")] == [PROMPT, "Good<end>"]


def test_a_row_that_is_no_pair_is_refused_by_name():
    with pytest.raises(ValueError, match="train_dataset, row 0: DPO needs a 'chosen' and a 'rejected'"):
        prepared(ReplayDPOTrainer, DPOConfig, [{"prompt": "Q", "response_0": "a", "response_1": "b"}] * 2)

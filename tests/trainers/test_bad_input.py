from inspect import getsource

import datasets
import peft
import pytest
import torch
from torch.utils.data import DistributedSampler

from replay_trainer import ReplayConfig, ReplayTrainer
from tests import tiny
from tests.tiny import arguments, data
from tests.trainers.test_drop_in import causal, sft

TEXT = tiny.rows("text", 4, 2)
UNLABELLED = [{"input_ids": [9, 10], "labels": [-100, -100]}]
REFUSED = [
    ({"replay_dataset": {"old": []}}, r"replay_dataset\['old'\] is empty"),
    ({"replay_dataset": data("text", 4, 2).select([])}, "replay_dataset is empty"),
    ({"replay_dataset": iter(())}, "replay_dataset is empty"),
    ({"replay_dataset": {}}, "replay_dataset is empty"),
    ({"retention_dataset": {"kept": []}}, r"retention_dataset\['kept'\] is empty"),
    ({"replay_dataset": "gone.jsonl"}, "no file or folder gone.jsonl"),
    ({"replay_dataset": {"a": TEXT}, "replay_config": ReplayConfig(replay_source_weights="b=1")}, r"names \['b'\]"),
    (
        {"replay_dataset": {"a": TEXT, "b": TEXT}, "replay_config": ReplayConfig(replay_source_weights="b=1")},
        r"no weight for \['a'\]",
    ),
    ({"replay_dataset": datasets.Dataset.from_dict({"body": ["w1"]})}, r"needs 'text'.*\['body'\]"),
    ({"replay_dataset": [{"body": "w1"}]}, r"\['body'\]"),
    ({"replay_dataset": [*TEXT, {"prompt": "w1"}]}, "row 4: the row has a 'prompt' but no 'completion'"),
    (
        {"replay_dataset": [{"messages": [{"role": "user", "content": "w1"}]}]},
        "row 0.*no turn with the role 'assistant'",
    ),
    ({"replay_dataset": UNLABELLED}, "labelled tokens"),
    ({"retention_dataset": {"blank": UNLABELLED}}, "slice 'blank'.*no labelled tokens"),
    ({"retention_dataset": {"blank": [{"text": ""}, {"text": "w1"}]}}, "slice 'blank'.*no labelled tokens"),
    ({"retention_dataset": [{"body": "w1"}]}, "retention_dataset, row 0"),
    ({"replay_config": ReplayConfig(replay_ratio=0.2)}, "replay_ratio=0.2 has no effect without replay_dataset"),
    ({"replay_config": ReplayConfig(replay_weight=2)}, "replay_weight=2 has no effect"),
    ({"replay_config": ReplayConfig(max_drop=1)}, "without retention_dataset"),
    ({"retention_dataset": {"a": TEXT}, "replay_config": ReplayConfig(max_drop="b=1")}, "max_drop names 'b'"),
    ({"replay_config": ReplayConfig(lora_rank=2), "peft_config": peft.LoraConfig()}, "lora_rank and peft_config"),
    (
        {"replay_config": ReplayConfig(lora_rank=2), "optimizers": (torch.optim.SGD([torch.zeros(1)]), None)},
        "miss the new adapter",
    ),
    ({"replay_dataset": TEXT, "train_dataset": data("tokens", 4, 1).to_iterable_dataset()}, "max_steps"),
]


@pytest.mark.parametrize(("options", "message"), REFUSED)
@pytest.mark.parametrize("make", [causal, sft])
def test_refused_before_training(make, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        make(**options)


@pytest.mark.parametrize("make", [causal, sft])
def test_lora_rank_is_refused_beside_an_adapter(make):
    with pytest.raises(ValueError, match="the model has one"):
        make(model=peft.get_peft_model(tiny.llama(), peft.LoraConfig()), replay_config=ReplayConfig(lora_rank=2))


def test_tokenized_replay_needs_the_new_datas_labels():
    with pytest.raises(ValueError, match=r"'replay' lacks \['labels'\]"):
        causal(replay_dataset=data("tokens", 4, 2).remove_columns("labels"))


def test_a_sampler_that_shards_rows_itself_is_refused():
    class Sharding(ReplayTrainer):
        def _get_train_sampler(self, rows):
            return DistributedSampler(rows, 2, 0)

    with pytest.raises(ValueError, match="DistributedSampler"):
        causal(Sharding, replay_dataset=TEXT)
    if "BatchRebalanceSampler(" in getsource(ReplayTrainer._get_train_sampler):
        with pytest.raises(ValueError, match="BatchRebalanceSampler"):
            causal(args=arguments(train_sampling_strategy="batch_rebalance"), replay_dataset=TEXT)


def test_the_report_needs_data_and_training():
    with pytest.raises(ValueError, match="without retention_dataset"):
        causal().retention_report()
    with pytest.raises(ValueError, match="Call train"):
        causal(retention_dataset=TEXT).retention_report()


@pytest.mark.parametrize("make", [causal, sft])
def test_truncation_is_counted_and_reported(make):
    short, cut, lost = (
        {"prompt": "w1 " * before + "w2", "completion": " w3" * after} for before, after in [(1, 2), (1, 9), (9, 1)]
    )
    notice = (
        "Of 4 rows of replay source 'replay', 3 were cut to 6 tokens and 1 had no labelled tokens and were left out."
    )
    retention = {"long": [{"text": "w4 " * 70}, {"text": "w5"}, {"text": "w5 w6"}]}
    with pytest.warns(UserWarning, match=notice):
        trainer = make(
            replay_dataset=[short, cut, cut, lost],
            retention_dataset=retention,
            replay_config=ReplayConfig(replay_max_length=6),
        )
    trainer.train()
    assert trainer.retention_report().notices == [
        notice,
        "Of 3 rows of the slice 'long', 1 were cut to 64 tokens and 1 had no labelled tokens and were left out.",
    ]


def test_trl_truncating_the_new_rows_is_reported_too():
    lengths = [len(row["text"].split()) + 1 for row in tiny.rows("text", 21, 1)]
    with pytest.warns(UserWarning, match=f"Of 21 rows of train_dataset, {sum(n > 6 for n in lengths)} were cut to 6"):
        sft(form="text", settings={"max_length": 6}, replay_dataset=TEXT)


def test_a_token_share_far_from_the_row_share_is_warned_of():
    new = [{"input_ids": [9, 10], "labels": [-100, 10]}] * 9
    with pytest.warns(UserWarning, match="10% of the rows but about 77% of the loss tokens"):
        causal(train_dataset=new, replay_dataset=[{"text": "w1 " * 30}])

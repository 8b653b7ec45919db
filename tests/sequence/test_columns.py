from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig

from replay_trainer import Columns
from replay_trainer.methods.columns.method import add_column, fold
from tests import tiny
from tests.evaluate.test_compare import save
from tests.sequence.test_training import run, task

IDS = torch.arange(8, 20)[None]
COLUMNS = {"column_rank": 2}


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2])
def test_earlier_logits_stay_bit_identical_and_the_laterals_learn(make):
    class Watching(TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            laterals.append([found.abs().max() for name, found in model.named_parameters() if "lateral" in name])
            unfolded.append(model.eval()(IDS).logits)

    save(make(), "tiny")
    laterals, unfolded, before = [], [], {}
    for name in "abc":
        options = {"args": tiny.arguments(SFTConfig), "callbacks": [Watching]}
        result = run([task(name, "prompt")], sequence=COLUMNS, **options).sequence
        before[name] = Columns("out").use(name)(IDS).logits
    columns = Columns("out")
    for (name, logits), trained in zip(before.items(), unfolded, strict=True):
        plain = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("tiny"), f"out/{name}")
        assert columns.use(name)(IDS).logits.equal(logits) and plain(IDS).logits.equal(logits)
        assert torch.allclose(logits, trained, atol=1e-5)
    assert not before["a"].equal(before["b"]) and result.metrics.bwt == 0
    assert laterals[0] == [] and min(laterals[1]) > 0 and min(laterals[2]) > 0
    with pytest.raises(ValueError, match=r"no column 'd'. Choose from \['a', 'b', 'c'\]"):
        columns.use("d")


def test_a_layer_computes_the_formula_before_and_after_folding():
    folders, factors = [], []
    for index, rank in enumerate((2, 3, 1)):
        model = add_column(tiny.llama(), rank, folders, None)
        layer, x = model.base_model.model.model.layers[0].mlp.up_proj, torch.randn(4, 16)
        for parameter in (found for found in model.parameters() if found.requires_grad):
            parameter.data.normal_()
        own = [layer.lora_A.default.weight.data, layer.lora_B.default.weight.data]
        change = own[1] @ own[0]
        if factors:
            downs, ups = zip(*factors, strict=True)
            change += torch.cat(ups, 1) @ layer.lora_lateral.default @ torch.cat(downs)
        expected = x @ (layer.base_layer.weight + 2 * change).T
        assert torch.allclose(layer(x), expected, atol=1e-3)
        fold(model)
        assert torch.allclose(layer(x), expected, atol=1e-3)
        model.save_pretrained(str(index))
        folders.append(Path(str(index)))
        factors.append(own)


def test_a_folder_without_columns_is_refused():
    with pytest.raises(ValueError, match="holds no columns"):
        Columns(".")

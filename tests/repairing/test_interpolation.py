from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from replay_trainer import interpolate
from replay_trainer.cli import main
from tests import tiny
from tests.evaluate.test_compare import save
from tests.tiny import distance, weights


@pytest.mark.parametrize("weight", [0, 0.3, 1])
def test_full_weights_move_once_even_when_tied(weight):
    base, tuned = (tiny.llama(seed, tie_word_embeddings=True) for seed in (0, 1))
    before = weights(base)
    after = weights(tuned)
    assert distance(weights(interpolate(base, tuned, weight)), (1 - weight) * before + weight * after) < 1e-6
    assert torch.equal(weights(base), before)
    assert torch.equal(weights(tuned), after)


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str
)
def test_an_adapter_moves_as_its_merged_weights_would(options):
    base = AutoModelForCausalLM.from_pretrained(save(tiny.llama(), "base"))
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for parameter in adapted.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained("adapter")
    assert main(["interpolate", "base", "adapter", "--weight", "0.4", "--output", "between"]) == 0
    stays_an_adapter = Path("between/adapter_config.json").exists()
    assert stays_an_adapter == (options.keys() <= {"use_rslora"})
    assert Path("between/tokenizer.json").exists()
    saved = (
        peft.PeftModel.from_pretrained(tiny.llama(), "between")
        if stays_an_adapter
        else AutoModelForCausalLM.from_pretrained("between")
    )
    results = [saved, interpolate(base, adapted, 0.4)]
    expected = 0.6 * weights(tiny.llama()) + 0.4 * weights(adapted.merge_and_unload())
    for result in results:
        assert distance(weights(result.merge_and_unload() if stays_an_adapter else result), expected) < 1e-6


def test_bad_input():
    save(tiny.llama(), "taken")
    for tuned, weight, folder, message in [
        (tiny.llama(), 1.5, None, "from 0"),
        (tiny.llama(hidden_size=32), 0.5, None, "names or shapes"),
        (tiny.llama(), 0.5, "taken", "not empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            interpolate(tiny.llama(), tuned, weight, folder)

"""A saved model or adapter is scored exactly as it would load, or else its folder is refused."""

import json
import math
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from replay_trainer import interpolate
from replay_trainer.cli import main
from replay_trainer.evaluate import Report, Slice, compare
from tests import bytewise, tiny
from tests.bytewise import ANSWER, END, says, scripted, turn
from tests.evaluate.test_compare import nudged, save
from tests.repairing import test_repair as repair_tests

TEXT = tiny.rows("text", 12, 3)
TENSORS = "adapter/adapter_model.safetensors"


def adapter_on(base, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(base) if isinstance(base, str) else base
    settings = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings))
    model.save_pretrained("adapter")
    return model.eval()


def scored(tuned, base="base", rows=TEXT, **options):
    return compare(base, tuned, rows, **{"cache": False, "progress": False} | options)


def score(*given, **options):
    return scored(*given, **options).slices["retention"].score


DAMAGE = {
    "a factor is missing": lambda tensors: {name: tensor for name, tensor in tensors.items() if "lora_B" not in name},
    "a layer is missing": lambda tensors: {name: tensor for name, tensor in tensors.items() if ".1." not in name},
    "a saved module is missing": lambda tensors: {name: tensor for name, tensor in tensors.items() if "lora_" in name},
    "a prefix": lambda tensors: {
        name.replace("model.", "model._orig_mod.", 1): tensor for name, tensor in tensors.items()
    },
    "a further layer": lambda tensors: (
        tensors | {n.replace(".1.", ".2."): tensor.clone() for n, tensor in tensors.items()}
    ),
    "empty shards": lambda tensors: {name: torch.empty(0) for name in tensors},
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_adapter_whose_tensors_do_not_all_load_is_refused(damage):
    adapter_on(save(tiny.llama(), "base"), modules_to_save=["norm"])
    save_file(DAMAGE[damage]({name: tensor.clone() for name, tensor in load_file(TENSORS).items()}), TENSORS)
    for use in (lambda: scored("adapter"), lambda: interpolate("base", "adapter", 0.5)):
        with pytest.raises(ValueError, match="The adapter adapter does not load on its model"):
            use()


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], use_dora=True, init_lora_weights=False),
        peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], init_lora_weights=False),
        peft.IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False),
        peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_a_whole_adapter_of_any_kind_scores_as_it_did_in_memory(config):
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(save(tiny.llama(), "base")), config)
    model.save_pretrained("adapter")
    assert score("adapter") == pytest.approx(score(model), abs=1e-5) and "identical" not in str(scored("adapter"))


@pytest.mark.parametrize("fate", ["moved", "replaced"])
def test_an_adapter_whose_base_was_moved_or_replaced_needs_adapter_base(fate):
    save(tiny.llama(), "base")
    expected = score(adapter_on(save(nudged(0.3), "stage")))
    assert score("adapter") == pytest.approx(expected) and "applied to stage, and not" in str(scored("adapter"))
    shutil.move("stage", "archived")
    if fate == "replaced":
        later = Path(TENSORS).stat().st_mtime + 60
        os.utime(Path(save(tiny.llama(), "stage"), "model.safetensors"), (later, later))
    with pytest.raises(ValueError, match=r"stage.*--adapter-base"):
        scored("adapter")
    assert score("adapter", adapter_base="archived") == pytest.approx(expected)
    interpolate("archived", "adapter", 1, "between", adapter_base="archived")
    assert score("between") == pytest.approx(expected)
    with pytest.raises(ValueError, match="no model is one"):
        scored("base", adapter_base="archived")


def test_whole_weights_beside_an_adapter_or_with_one_inside_are_refused():
    model = adapter_on(save(tiny.llama(), "base"))
    save(nudged(), "adapter")
    with pytest.raises(ValueError, match=r"both whole weights .* and an adapter"):
        scored("adapter")
    factors = {name: tensor for name, tensor in model.base_model.model.state_dict().items() if "lora_" in name}
    file = Path(save(tiny.llama(), "unmerged"), "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in (load_file(file) | factors).items()}, file, {"format": "pt"})
    with pytest.raises(ValueError, match="merge_and_unload"):
        scored("unmerged")


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_adapter_that_keeps_only_its_added_tokens_rows(is_tied):
    model = transformers.AutoModelForCausalLM.from_pretrained(save(tiny.llama(tie_word_embeddings=is_tied), "base"))
    model.resize_token_embeddings(len(tiny.VOCABULARY) + 1)
    model = adapter_on(model, trainable_token_indices=[len(tiny.VOCABULARY)])
    model.save_pretrained("adapter", save_embedding_layers=False)
    if is_tied:
        assert score("adapter") == pytest.approx(score(model), abs=1e-5)
    else:
        with pytest.raises(ValueError, match="lm_head, which would be random"):
            scored("adapter")


def test_other_tools_formats_are_refused_by_name():
    save(tiny.llama(), "base")
    files = {"mlx/adapter_config.json": json.dumps({"lora_parameters": {}}), "export/tuned.gguf": "GGUF"}
    for name, content in files.items():
        Path(name).parent.mkdir()
        Path(name).write_text(content)
    for given, name in {"mlx": "MLX's format", "export": "the GGUF file", "export/tuned.gguf": "the GGUF file"}.items():
        with pytest.raises(ValueError, match=name):
            scored(given)


def test_only_a_model_with_the_bases_weights_is_reported_as_identical():
    save(tiny.llama(), "base")
    adapter_on("base", init_lora_weights=True)
    swapped = tiny.llama()
    swapped.lm_head.weight.data[[8, 9]] = swapped.lm_head.weight.data[[9, 8]]
    models = {save(tiny.llama(), "copy"): True, "adapter": True, save(swapped, "swapped"): False}
    assert {name: "identical to the base's" in str(scored(name)) for name in models} == models


@pytest.mark.parametrize(("token", "cause"), [(2, "weights are not finite"), (slice(None), "outputs are not finite")])
def test_a_model_that_is_not_finite_fails_without_a_budget(token, cause, capsys):
    broken = tiny.llama()
    broken.get_input_embeddings().weight.data[token] = math.nan  # No row has the token 2.
    Path("kept.jsonl").write_text("\n".join(map(json.dumps, TEXT)))
    folders = save(tiny.llama(), "base"), save(broken, "tuned")
    assert main(["compare", *folders, "--retention", "kept.jsonl", "--json", "report.json"]) == 1
    assert cause in capsys.readouterr().out and Report.load("report.json").verdict == "fail"


TOKENIZER = bytewise.tokenizer()
CHATS = [{"messages": [turn("user", f"Q{n}"), turn("assistant", "abc")]} for n in range(30)]


def save_scripted_model(folder, tokenizer=TOKENIZER):
    scripted(tokenizer, says(ANSWER, "a", "b", "c", END)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("metric", ["loss", "greedy_match", "drift", "exact_match"])
@pytest.mark.parametrize("is_adapter", [False, True])
def test_an_end_token_in_the_middle_of_the_answers_fails(metric, is_adapter):
    def verdict(*ends):
        end_ids = TOKENIZER.convert_tokens_to_ids([END, *ends])
        transformers.GenerationConfig(eos_token_id=end_ids).save_pretrained("adapter")
        return scored("adapter", rows=Slice(CHATS, metric=metric), max_drop=20).verdict

    save_scripted_model("base")
    if is_adapter:
        adapter_on("base", init_lora_weights=True)
    else:
        save_scripted_model("adapter")
    assert (verdict("<tool>"), verdict("b")) == ("pass", "fail")


def test_a_base_without_the_tunes_template_or_its_tokens_is_given_both():
    plain, chat = bytewise.tokenizer(None), bytewise.tokenizer("<chat>" + bytewise.TEMPLATE, ["<chat>"])
    base = bytewise.llama(plain)
    base.save_pretrained("base")
    plain.save_pretrained("base")
    report = scored(save_scripted_model("tuned", chat), rows=CHATS)
    assert report.slices["retention"].drop < 0 and "The base model has no chat template" in str(report)
    assert report.slices["retention"].base == pytest.approx(math.log(len(plain)), abs=1)


@pytest.mark.parametrize("metric", ["drift", "regex"])
def test_a_logs_completions_do_not_take_its_prompts_out_of_the_chat(metric):
    base, tuned = (scripted(TOKENIZER, says(ANSWER, said, END)) for said in "ab")
    logs = [{"prompt": f"Q{n}", "pattern": "a"} for n in range(5)]
    found, expected = (
        scored(tuned, base, Slice(rows, metric=metric), processing_class=TOKENIZER).slices["retention"].drop
        for rows in ([row | {"completion": "a"} for row in logs], logs)
    )
    assert found == expected > 1


def test_a_tune_for_a_longer_context_is_repaired_and_keeps_its_setting():
    base, tuned = repair_tests.folders()
    config = transformers.AutoConfig.from_pretrained(tuned)
    config.rope_parameters["rope_theta"] = 12000.0
    config.save_pretrained(tuned)
    assert repair_tests.removed(repair_tests.run_repair(base, tuned)) > 0.3
    assert transformers.AutoConfig.from_pretrained("repaired").rope_parameters["rope_theta"] == 12000


def test_a_tune_of_a_vision_models_text_part_is_repaired_as_that_part_alone_would_be():
    text, _ = repair_tests.pair()
    base, tuned = repair_tests.folders()
    vision = transformers.CLIPVisionConfig(**tiny.LAYERS, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text.config, image_token_index=7)
    whole = transformers.LlavaForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    repair_tests.run_repair(repair_tests.saved(whole, "whole"), tuned)
    repair_tests.run_repair(base, tuned, output_dir="expected")
    assert tiny.distance(repair_tests.loaded(), repair_tests.loaded("expected")) < 1e-5


def test_a_repair_looks_for_its_items_in_all_the_new_rows():
    filler = [
        {"text": " ".join(row["text"].split()[:-1] + tiny.WORDS[n : n + 2])}
        for n in range(9)
        for row in repair_tests.NEW
    ]
    report = repair_tests.run_repair(
        *repair_tests.folders(), new=[*repair_tests.NEW, *filler, *repair_tests.HELD_OUT], distill_steps=0
    )
    assert report.overlap["complete"] and report.overlap["slices"]["old"]["exact"] == len(repair_tests.HELD_OUT)

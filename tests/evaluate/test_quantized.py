"""`compare` on models that are quantized as they load, and on GGUF files."""

import json
from pathlib import Path

import gguf
import pytest
import transformers
from tokenizers import ByteLevelBPETokenizer

from replay_trainer import repair
from replay_trainer.cli import main
from replay_trainer.evaluate import Report, compare
from tests import tiny
from tests.repairing.test_repair import saved

ROWS = tiny.rows("text", 12, 1)
WIDE = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}


@pytest.mark.parametrize("bits", [4, 8])
def test_both_models_are_quantized_and_the_report_says_so(bits):
    for seed, name in enumerate(("base", "tuned")):
        saved(tiny.llama(seed, **WIDE), name)
    Path("kept.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    assert (
        main(["compare", "base", "tuned", "--retention", "kept.jsonl", f"--load-in-{bits}bit", "--json", "r.json"]) == 0
    )
    report, whole = Report.load("r.json"), compare("base", "tuned", {"kept": ROWS}).slices["kept"]
    assert {side["quantization"] for side in report.settings.values()} == {f"bitsandbytes, {bits} bits"}
    assert f"--load-in-{bits}bit" in report.provenance["command"]
    for score in ("base", "score"):
        assert 0 < abs(getattr(report.slices["kept"], score) - getattr(whole, score)) < 0.1


def test_quantizing_is_refused_where_it_cannot_apply():
    with pytest.raises(ValueError, match="load_in_4bit is for models that are loaded here"):
        compare(tiny.llama(), tiny.llama(), ROWS, tiny.tokenizer(), load_in_4bit=True)
    with pytest.raises(ValueError, match="rule each other out"):
        compare(saved(tiny.llama(), "base"), "base", ROWS, load_in_4bit=True, load_in_8bit=True)


def save_both_ways(kind):
    """A Llama as a folder, and in llama.cpp's layout with its matrices in that type."""
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(tiny.sentences(50, 0), 280, special_tokens=["<|endoftext|>"], show_progress=False)
    stored = json.loads(core.to_str())["model"]
    tokenizer = transformers.GPT2Tokenizer(stored["vocab"], list(map(tuple, stored["merges"])))
    model = tiny.llama(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, pad_token_id=None, **WIDE)
    saved(model, "base", tokenizer)
    Path("export").mkdir()
    writer = gguf.GGUFWriter("export/tuned.gguf", "llama")
    settings = {
        "name": "tiny",
        "block_count": 2,
        "vocab_size": len(tokenizer),
        "head_count_kv": 2,
        "rope_dimension_count": 32,
        "context_length": 64,
        "embedding_length": 64,
        "head_count": 2,
    }
    settings |= {"feed_forward_length": 64, "layer_norm_rms_eps": 1e-6, "tokenizer_model": "gpt2", "bos_token_id": 0}
    settings |= {
        "eos_token_id": 0,
        "token_list": list(stored["vocab"]),
        "token_types": [3] + [1] * (len(tokenizer) - 1),
    }
    for name, value in (settings | {"token_merges": list(map(" ".join, stored["merges"]))}).items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weight in model.state_dict().items():
        is_matrix = weight.ndim == 2 and ".layers." in name
        if "q_proj" in name or "k_proj" in name:  # llama.cpp interleaves the halves of each head that RoPE pairs.
            weight = weight.reshape(2, 2, -1, 64).transpose(1, 2).reshape(weight.shape)
        values = weight.numpy()
        own_kind = kind if is_matrix else gguf.GGMLQuantizationType.F32
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), gguf.quantize(values, own_kind), raw_dtype=own_kind
        )
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


@pytest.mark.parametrize(("kind", "given"), [("F32", "export"), ("Q4_0", "export/tuned.gguf")])
def test_a_gguf_file_scores_as_its_model_does_but_for_its_rounding(kind, given):
    save_both_ways(gguf.GGMLQuantizationType[kind])
    report = compare("base", given, {"kept": ROWS})
    drop = abs(report.slices["kept"].drop)
    assert report.settings["tuned"]["quantization"] == "GGUF" and (drop < 1e-5 if kind == "F32" else 1e-4 < drop < 0.2)
    with pytest.raises(ValueError, match="A GGUF file cannot be repaired"):
        repair("base", given, ROWS)

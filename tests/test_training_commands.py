"""`replay-trainer sft`, `dpo` and `example`."""

import json
import os
import sys
from pathlib import Path

import pytest
import transformers
from accelerate.state import AcceleratorState
from trl.scripts import sft as trl_sft

from replay_trainer.cli import main
from replay_trainer.evaluate import Report
from replay_trainer.testing.engines import ON_CPU, free_port
from tests import tiny
from tests.evaluate.test_compare import save
from tests.kinds.trainers import pairs

YAML = "model_name_or_path: tiny\noutput_dir: out\nmax_steps: 2\nlearning_rate: 1e-2\nbf16: false\nuse_cpu: true\n"
OWN = "dataset_name: new.jsonl\nretention_dataset: kept.jsonl\nself_replay_length: 4\n"


@pytest.fixture(autouse=True)
def inputs(in_scratch_folder):
    save(tiny.llama(max_position_embeddings=256), "tiny")
    for seed, name in enumerate(("new", "kept", "goal")):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, tiny.rows("messages", 12, seed))))
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def run(settings, *flags, command="sft"):
    Path("run.yaml").write_text(YAML + settings)
    return main([command, "--config", "run.yaml", *flags])


def report():
    return Report.load("out/retention/report.json")


@pytest.mark.parametrize(
    "data", ["dataset_name: folder\n", "datasets:\n  - {path: json, data_files: new.jsonl}\n"], ids=["name", "mixture"]
)
def test_without_replay_one_file_gives_the_weights_that_trls_own_script_does(data):
    Path("folder").mkdir()
    Path("folder/train.jsonl").write_text(Path("new.jsonl").read_text())
    assert run(data + "optim: sgd\nenv: {SET_BY_THE_FILE: 1}\n", "--replay_ratio", "0") == 0
    assert os.environ.pop("SET_BY_THE_FILE") == "1"
    trl_sft.main(*trl_sft.make_parser().parse_args_and_config(["--config", "run.yaml", "--output_dir", "trl"]))
    ours, theirs, start = (
        tiny.weights(transformers.AutoModelForCausalLM.from_pretrained(name)) for name in ("out", "trl", "tiny")
    )
    assert tiny.distance(ours, theirs) < 1e-6 < 1e-4 < tiny.distance(ours, start)


def test_it_protects_by_default_reads_a_csv_and_exits_with_the_verdict(capsys):
    lines = [
        f"{question};{answer}" for question, answer in zip(tiny.sentences(12, 1), tiny.sentences(12, 2), strict=True)
    ]
    Path("new.csv").write_text("\n".join(["Question;Answer", *lines]))
    settings = OWN + "use_peft: true\nlora_r: 2\ntarget_dataset: goal.jsonl\ntarget_metric: contains\n"
    assert run(settings, "--dataset_name=new.csv", "--max_drop", "loss=9") == 0
    assert report().passed and report().slices["goal"].is_target and report().training["trained"]["row_share"] > 0
    assert Path("out/adapter_model.safetensors").exists() and "95% interval" in capsys.readouterr().out
    assert run(OWN, "--max_drop", "0", "--learning_rate", "10", "--output_dir", "failed") == 1


def test_dpo():
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs(8, 1))))
    assert run(OWN, "--dataset_name", "pairs.jsonl", "--target_dataset", "pairs.jsonl", command="dpo") == 0
    assert report().slices["eval"].is_target and report().training["settings"]["replay_kl_weight"]


BAD = {
    "run.yaml has 'lerning_rate', which is not a setting. Did you mean 'learning_rate'?": (OWN + "lerning_rate: 1",),
    "Did you mean 'replay_ratio'?": (OWN + "Replay-Ratio: 0.1",),
    "Did you mean '--num_processes'?": (OWN, "--num_proceses", "2"),
    "Give dataset_name": ("",),
    "Give model_name_or_path": (OWN, "--model_name_or_path", ""),
    "model_name_or_path: there is no folder ./gone": (OWN, "--model_name_or_path", "./gone"),
    "gone.jsonl": (OWN, "--dataset_name", "gone.jsonl"),
    "lora_r does nothing without use_peft": (OWN + "lora_r: 4",),
    "target_metric is for sft, with a target_dataset": (OWN + "target_metric: contains",),
    "run.yaml is not valid YAML": ("a: b: c",),
    "neither a file nor one of TRL's": (OWN + "accelerate_config: zero9",),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message, capsys):
    assert run(*BAD[message]) == 2
    assert message in capsys.readouterr().err and not list(Path().glob("out/*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["accelerate", "torchrun"])
def test_two_launched_processes_pass_on_the_verdict(launcher, monkeypatch, capfd):
    for name, value in (ON_CPU | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    launch = f"nproc_per_node: 2\nmaster_addr: 127.0.0.1\nlocal_addr: 127.0.0.1\nmaster_port: {free_port()}\n"
    if launcher == "accelerate":
        launch = (
            f"accelerate_config: multi_gpu\nnum_processes: 2\nmixed_precision: 'no'\nmain_process_port: {free_port()}\n"
        )
    # Within the budget, on too few items to show that.
    Path("kept.jsonl").write_text(json.dumps(tiny.rows("messages", 1, 5)[0]))
    assert run(OWN + launch, "--max_drop", "9", "--keep_budget", "false") == 3 == report().exit_code
    assert report().training["trained"]["new_rows"] > 16 and capfd.readouterr().out.count("its card are in") == 1


def test_the_example_shows_both_answers_the_task_the_verdict_and_the_page(capsys):
    save(tiny.llama(max_position_embeddings=512), "tiny")
    assert main(["example", "--model", "tiny"]) in (0, 1)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("  plain:  ", "  protected:  ", "unseen tickets", "Verdict: "))
    assert Path(shown.split()[-1].rstrip(".")).suffix == ".html" and Path(shown.split()[-1].rstrip(".")).exists()
    assert main(["example", "--model", "tiny", "--out", "tiny"]) == 2

"""The recipes and the README's example, with a tiny model in place of the pretrained one."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from replay_trainer.evaluate import Report, compare
from tests import readme, tiny
from tests.distributed.test_engines import ROOT, free_port, launch
from tests.evaluate.test_compare import save

SFT = ROOT / "recipes/sft_with_replay.py"
OWN_DATA = "--dataset_name new.jsonl --replay_dataset old.jsonl --retention_dataset kept.jsonl"


@pytest.fixture(autouse=True)
def inputs(in_scratch_folder):
    save(tiny.llama(max_position_embeddings=256), "tiny")
    for seed, name in enumerate(("new", "old", "kept", "goal")):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, tiny.rows("messages", 12, seed))))


@pytest.fixture
def run(monkeypatch):
    def script(path, flags):
        monkeypatch.setattr(
            sys, "argv", [str(path), "--model_name_or_path", "tiny", "--output_dir", "out", *flags.split()]
        )
        try:
            runpy.run_path(str(path), run_name="__main__")
            code = 0
        except SystemExit as stop:
            if (code := stop.code) == 2:
                raise
        report = Report.load("out/retention/report.json")
        assert code == {None: 0, "pass": 0, "fail": 1, "inconclusive": 3}[report.verdict]
        return report

    return script


@pytest.mark.parametrize("flags", ["", "--replay_ratio 0"])
def test_the_example_without_auto_prints_the_table_and_writes_the_model(run, capsys, flags):
    save(tiny.llama(max_position_embeddings=512), "tiny")
    report = run(SFT, f"--example --auto false --max_steps 2 --self_replay_rows 4 --self_replay_length 4 {flags}")
    assert bool(report.training["settings"]["replay_ratio"]) != bool(flags) and report.slices["tickets"].is_target
    assert "95% interval" in capsys.readouterr().out and Path("out/model.safetensors").exists()


def test_the_example_has_auto_on_and_the_default_check(run, capsys):
    save(tiny.llama(max_position_embeddings=512), "tiny")
    report = run(SFT, "--example --max_steps 1 --self_replay_rows 4 --self_replay_length 4")
    assert report.provenance["suite"].startswith("smoke:tiny") and report.slices["tickets"].is_target
    assert report.overall["accuracy"].max_drop == 20 and "chose how to protect" in capsys.readouterr().out
    assert "No replay source is named" not in str(report)


def test_own_data_takes_none_of_the_examples_settings(run):
    Path("run.yaml").write_text(
        "lora_rank: 2\nmax_drop: {loss: 9}\ntarget_dataset: goal.jsonl\ntarget_metric: contains\n"
    )
    report = run(SFT, f"{OWN_DATA} --config run.yaml")
    assert {name: (found.metric, found.verdict) for name, found in report.slices.items()} == {
        "kept": ("loss", "pass"),
        "goal": ("contains", None),
    }
    settings = report.training["settings"]
    assert settings["replay_source_weights"]["self"] == 0.25 and settings["replay_mode"] == "added"
    assert Path("out/adapter_model.safetensors").exists()


def test_without_replay_data_the_model_writes_its_own(run):
    report = run(SFT, "--dataset_name new.jsonl --retention_dataset kept.jsonl --self_replay_length 4")
    settings = report.training["settings"]
    assert (settings["replay_weight"], settings["replay_kl_weight"]) == (0, 0.5)
    assert report.training["trained"]["row_share"] > 0 and Path("out/_replay/self_replay.jsonl").exists()


@pytest.mark.parametrize(
    "flags", ["--example --specialist_max_steps 2", f"{OWN_DATA} --max_length 8 --reference_model tiny"]
)
def test_the_rod_recipe(run, flags):
    report = run(ROOT / "recipes/cpt_with_rod.py", f"--max_steps 2 {flags}")
    assert list(report.slices) == (["kept"] if OWN_DATA in flags else ["prose", "code", "logs"])
    assert report.training["trained"]["new_rows_offered"] == 16 and Path("out/retention/selection.png").exists()


def test_the_sequence_recipe_runs_its_example_and_adds_tasks_from_files(monkeypatch, capsys):
    def run(flags):
        monkeypatch.setattr(sys, "argv", ["recipe", "--model_name_or_path", "tiny", "--max_steps", "1", *flags.split()])
        runpy.run_path(str(ROOT / "recipes/task_sequence.py"), run_name="__main__")
        return capsys.readouterr().out

    assert "Plain BWT" in run("--example") and Path("outputs/task_sequence/replies/retention/sequence.png").exists()
    for name, source in {"May.TRAIN": "new", "may.test": "goal", "june.train": "old", "june.test": "kept"}.items():
        shutil.copy(f"{source}.jsonl", f"{name}.jsonl")
    run("--output_dir own --tasks may --buffer_size 3")
    assert "own/june" in run("--output_dir own --tasks june --buffer_size 3")
    assert Report.load("own/june/retention/report.json").sequence.tasks == ["may", "june"]

    earlier = Report.load(path := "own/may/retention/report.json")
    replace(earlier, faults=["Broken."]).save(path)
    with pytest.raises(SystemExit, match="1"):
        run("--output_dir own --tasks may june --buffer_size 3")
    assert "after the task may has the verdict: fail" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["sft_with_replay", "cpt_with_rod", "task_sequence"])
def test_a_model_of_your_own_is_not_trained_on_the_example_unasked(run, recipe, capsys):
    with pytest.raises(SystemExit):
        run(ROOT / f"recipes/{recipe}.py", "")
    assert "give --example" in capsys.readouterr().err and not Path("out/model.safetensors").exists()


@pytest.mark.parametrize("recipe", ["sft_with_replay", "cpt_with_rod"])
def test_one_name_stands_for_a_list_and_a_failure_sets_the_exit_code(run, recipe):
    Path("run.yaml").write_text("dataset_name: new.jsonl\nreplay_dataset: old.jsonl\nretention_dataset: kept.jsonl\n")
    flags = "--config run.yaml --max_length 8 --max_steps 2 --learning_rate 10 --max_drop 0"
    report = run(ROOT / f"recipes/{recipe}.py", flags)
    assert list(report.slices) == ["kept"] and report.verdict == "fail"


def test_lora_flags_without_use_peft_are_refused(run, capsys):
    with pytest.raises(SystemExit):
        run(SFT, "--lora_r 4")
    assert "without --use_peft" in capsys.readouterr().err


# On a CPU, Accelerate would run DDP in place of FSDP2. This has it do as on GPUs, and says what ran.
ON_A_CPU = """
import os, runpy, trl
from replay_trainer import ReplaySFTTrainer
from replay_trainer.testing import engines

if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
    engines.prepare_deepspeed_for_cpu()
if os.environ.get("ACCELERATE_USE_FSDP") == "true":
    trl.SFTConfig = engines.with_cpu_fsdp(trl.SFTConfig)
train = ReplaySFTTrainer.train

def train_and_tell(trainer, **options):
    train(trainer, **options)
    model, accelerator = trainer.model_wrapped, trainer.accelerator
    stage = model.zero_optimization_stage() if trainer.deepspeed else ""
    print(f"Ran {type(model).__name__}{stage} on {accelerator.num_processes} in {accelerator.mixed_precision}.")

ReplaySFTTrainer.train = train_and_tell
runpy.run_path(RECIPE, run_name="__main__")
"""
WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp2": "FSDPLlamaForCausalLM"}
WRAPPERS |= {f"zero{stage}": f"DeepSpeedEngine{stage}" for stage in (1, 2, 3)}
CONFIGS = sorted(ROOT.glob("recipes/accelerate/" + ("*" if os.environ.get("ALL_CONFIGS") else "zero3.yaml")))


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_each_accelerate_config_runs_the_recipe_on_two_ranks(config):
    Path("recipe.py").write_text(ON_A_CPU.replace("RECIPE", repr(str(SFT))))
    flags = f"--main_process_ip 127.0.0.1 --main_process_port {free_port()} recipe.py --model_name_or_path tiny"
    flags += f" {OWN_DATA} --bf16 true --output_dir out --max_steps 2 --learning_rate 0.01"
    output = launch("accelerate.commands.launch", "--config_file", config, *flags.split())
    assert output.count("Overall drop") == 1 and output.count(f"Ran {WRAPPERS[config.stem]} on 2 in bf16.") == 2
    drop = Report.load("out/retention/report.json").slices["kept"].drop
    assert abs(drop) > 0.03 and compare("tiny", "out", ["kept.jsonl"]).slices["kept"].drop == pytest.approx(
        drop, abs=0.02
    )


def test_the_readme_example_runs_from_a_wheel_outside_the_checkout():
    shutil.copytree(ROOT / "replay_trainer", "source/replay_trainer")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "source"], check=True, capture_output=True
    )
    (wheel,) = Path("source/dist").iterdir()
    zipfile.ZipFile(wheel).extractall()
    assert Path("replay_trainer/py.typed").exists()

    save(tiny.llama(max_position_embeddings=512), "tiny")
    done = subprocess.run([sys.executable, "-c", readme.script("tiny")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert any(Path("repaired").glob("*.safetensors"))
    assert "Verdict" in done.stdout and str(Path("replay_trainer").resolve()) in done.stdout

"""Fails when a private part of transformers or TRL that we rely on moves."""

import inspect
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import trl.trainer.utils
from transformers import Trainer
from trl import SFTTrainer

from replay_trainer import ReplaySFTTrainer, versions
from replay_trainer.cli import main
from replay_trainer.training.checkpoints import fault
from tests import tiny
from tests.trainers.test_drop_in import causal, sft


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        (Trainer._get_collator_with_removed_columns, "data_collator description"),
        (Trainer._remove_unused_columns, "dataset description"),
        (Trainer._get_train_sampler, "train_dataset"),
        (Trainer._track_num_input_tokens, "inputs"),
        (Trainer._prepare_inputs, "inputs"),
        (Trainer._load_best_model, ""),
        (Trainer._save_checkpoint, "model trial"),
        (Trainer._get_output_dir, "trial"),
        (Trainer._push_from_checkpoint, "checkpoint_folder"),
        (Trainer.save_model, "output_dir _internal_call"),
        (SFTTrainer._prepare_dataset, "dataset processing_class args packing formatting_func dataset_name"),
    ],
)
def test_signatures(method, parameters):
    assert list(inspect.signature(method).parameters)[1:] == parameters.split()


def test_each_epoch_runs_in_one_method():
    assert "self._run_epoch(" in inspect.getsource(Trainer._inner_training_loop)


def test_a_checkpoint_is_whole_before_it_is_pushed_and_before_an_earlier_one_goes(monkeypatch):
    seen, args = [], tiny.arguments(max_steps=2, save_strategy="steps", save_steps=1, save_total_limit=1)
    trainer = causal(args=args, replay_dataset=tiny.data("tokens", 4, 2))
    trainer.args.push_to_hub = True

    def push(folder):
        seen.append((fault(Path(folder)), sorted(path.name for path in Path("out").glob("checkpoint-*"))))

    monkeypatch.setattr(trainer, "_push_from_checkpoint", push)
    trainer.train()
    assert seen == [(None, ["checkpoint-1"]), (None, ["checkpoint-1", "checkpoint-2"])]
    assert not Path("out/checkpoint-1").exists()


@pytest.mark.parametrize("name", ["_run_epoch", "get_batch_samples", "_load_best_model"])
def test_an_override_whose_target_is_gone_fails_at_once(name, monkeypatch):
    monkeypatch.delattr(Trainer, name)
    with pytest.raises(AttributeError, match=f"Trainer has no '{name}'.*You have transformers 5.*Upgrade"):
        causal()


@pytest.mark.skipif(not hasattr(trl.trainer.utils, "_use_triton"), reason="Older versions always do.")
def test_trls_output_layer_takes_only_labelled_positions_when_asked(monkeypatch):
    function, heights = trl.trainer.utils._ChunkedLogProbFunction, []
    apply, trainer = function.apply, sft(ReplaySFTTrainer)
    monkeypatch.setattr(function, "apply", lambda hidden, *rest: heights.append(len(hidden)) or apply(hidden, *rest))
    batch = {"input_ids": torch.tensor([[8, 9, 10, 11]]), "labels": torch.tensor([[-100, -100, -100, 11]])}
    batch["attention_mask"] = torch.ones(1, 4, dtype=torch.long)
    with trainer._replay.backend._pass_patches():
        ours = trainer.compute_loss(trainer.model, dict(batch))
    assert torch.allclose(ours, trainer.compute_loss(trainer.model, batch)) and heights == [1, 3]


def test_an_attribute_that_trl_no_longer_sets_fails_at_construction(monkeypatch):
    start = SFTTrainer.__init__
    monkeypatch.setattr(SFTTrainer, "__init__", lambda own, **given: start(own, **given) or delattr(own, "_metrics"))
    with pytest.raises(AttributeError, match="has no '_metrics'"):
        sft(replay_dataset=tiny.rows("text", 4, 2))


def test_the_supported_versions_are_the_declared_ones():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = {*project["dependencies"], *(own[0] for own in project["optional-dependencies"].values())}
    assert {f"{name}>={first},<{end}" for name, (first, end) in versions.SUPPORTED.items()} <= declared


def installed(monkeypatch, library, version):
    """Make a library appear to have this version, by putting its metadata first on the path."""
    (folder := Path("site", f"{library}-{version}.dist-info")).mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {library}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder.parent.resolve())


@pytest.mark.parametrize("version", ["4.57.1", "5.9.0", "6.0.0.dev0"])
def test_an_unsupported_version_is_named_with_the_range_and_the_remedy(version, monkeypatch, capsys):
    installed(monkeypatch, "transformers", version)
    message = f'does not support transformers {version}. Run `pip install "transformers>=5.16,<6"`'
    assert main(["compare", "a", "b", "--retention", "smoke"]) == 2 and message in capsys.readouterr().err
    code = "import sys; sys.path.insert(0, 'site'); from replay_trainer import ReplayTrainer"
    assert message in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_a_build_from_source_counts_as_its_release(monkeypatch):
    installed(monkeypatch, "torch", "2.11.0a0+git1234")
    versions.check_versions("torch")
    installed(monkeypatch, "trl", "0.24.0")
    with pytest.raises(ImportError, match=r"trl 0\.24"):
        versions.check_versions("torch", "trl")


def test_the_plain_trainer_and_compare_leave_trl_and_deepspeed_alone():
    code = "import sys; from replay_trainer import ReplayTrainer; from replay_trainer.evaluate import compare;"
    done = subprocess.run([sys.executable, "-c", f"{code} print(*sys.modules)"], capture_output=True, text=True)
    assert {"transformers", "trl", "deepspeed"} & set(done.stdout.split()) == {"transformers"}, done.stderr

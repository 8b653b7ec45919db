"""`replay-trainer sft` and `dpo`: sorts the arguments, and starts the processes as TRL's commands do."""

import argparse
import difflib
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import torch
import yaml
from accelerate.commands.config import default_config_file
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import get_args_parser

from replay_trainer.cli import train

# A launcher exits with 1 for any code but 0, so the launched process puts the verdict's code in the file named here.
_EXIT_CODE_FILE = "REPLAY_TRAINER_EXIT_CODE_FILE"
_ACCELERATE, _TORCHRUN = "accelerate.commands.launch", "torch.distributed.run"


def run(command: str, argv: Sequence[str]) -> int:
    """Train in this process if one is enough or it was launched already, and otherwise launch. Return the exit code."""
    parser = train.make_parser(command)
    argv, launch_args = _sort_arguments(parser, list(argv))
    code_file = os.environ.get(_EXIT_CODE_FILE)
    is_launched = code_file or "LOCAL_RANK" in os.environ
    needs_launcher = launch_args or os.path.isfile(default_config_file) or torch.accelerator.device_count() > 1
    if needs_launcher and not is_launched:
        return _launch(command, argv, launch_args)
    code = train.train(command, parser, argv)
    if not code_file:
        return code
    if os.environ.get("LOCAL_RANK", "0") == "0":
        Path(code_file).write_text(str(code))
    return 0


def _sort_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[list[str], list[str]]:
    """Return the training arguments and the launcher's, which may also come from the YAML file."""
    own = set(parser._option_string_actions)
    launchers = {"--accelerate_config", *_flags_of(_ACCELERATE), *_flags_of(_TORCHRUN)} - own

    def check(flag: str, shown: str, where: str) -> None:
        if flag not in own | launchers:
            (nearest,) = difflib.get_close_matches(flag.lower().replace("-", "_"), sorted(own | launchers), 1, 0)
            nearest = nearest if shown == flag else nearest.removeprefix("--")
            raise ValueError(f"{where} has {shown!r}, which is not a setting. Did you mean {nearest!r}?")

    launch_args: list[str] = []
    for key, value in _read_config(argv).items():
        if key == "env":  # TRL's parser sets these variables.
            continue
        check(f"--{key}", str(key), argv[argv.index("--config") + 1])
        if f"--{key}" in launchers and value is not False:
            launch_args += [f"--{key}"] if value is True else [f"--{key}", str(value)]
    training_args: list[str] = []
    current = training_args
    for word in argv:
        if word.startswith("--"):
            flag = word.partition("=")[0]
            if flag != "--config":
                check(flag, flag, "The command")
            current = launch_args if flag in launchers else training_args
        current.append(word)
    return training_args, launch_args


def _read_config(argv: list[str]) -> dict[object, object]:
    """Return the settings in the `--config` file. In `argv`, `--config=FILE` becomes two words, as TRL needs."""
    for index, word in enumerate(argv):
        if word.startswith("--config="):
            argv[index : index + 1] = word.split("=", 1)
    if "--config" not in argv:
        return {}
    if argv[-1] == "--config":
        raise ValueError("--config needs the name of a YAML file.")
    path = Path(argv[argv.index("--config") + 1])
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must have one `setting: value` on each line.")
    return settings


def _flags_of(launcher: str) -> set[str]:
    parser = launch_command_parser() if launcher == _ACCELERATE else get_args_parser()
    return {flag for flag in parser._option_string_actions if flag.startswith("--")}


def _accelerate_config(name: str) -> str:
    """Return the file that `--accelerate_config` names: a path, or one of TRL's own such as `zero3`."""
    built_in = files("trl") / "accelerate_configs" / f"{name}.yaml"
    if not (os.path.isfile(name) or built_in.is_file()):
        raise FileNotFoundError(
            f"accelerate_config is {name}, which is neither a file nor one of TRL's, such as zero3."
        )
    return name if os.path.isfile(name) else str(built_in)


def _launch(command: str, training_args: list[str], launch_args: list[str]) -> int:
    words = [part for word in launch_args for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for index, word in enumerate(words[:-1]):
        if word == "--accelerate_config":
            words[index : index + 2] = "--config_file", _accelerate_config(words[index + 1])
    is_for_accelerate = {word for word in words if word.startswith("--")} <= _flags_of(_ACCELERATE)
    launcher = [sys.executable, "-m", _ACCELERATE if is_for_accelerate else _TORCHRUN, *words]
    with tempfile.TemporaryDirectory() as folder:
        code_file = Path(folder, "exit_code")
        environment = os.environ | {_EXIT_CODE_FILE: str(code_file)}
        done = subprocess.run([*launcher, "--module", "replay_trainer", command, *training_args], env=environment)
        if done.returncode or not code_file.exists():
            raise OSError("Training did not finish. The cause is in the output above.")
        return int(code_file.read_text())

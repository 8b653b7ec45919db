"""The public names, signatures, defaults and flags of the package that is imported, as JSON."""

import argparse
import inspect
from unittest.mock import patch

import replay_trainer
from replay_trainer import cli, evaluate


def parameters(function):
    def default(value):
        return "required" if value is inspect.Parameter.empty else repr(value)

    found = inspect.signature(function).parameters.values()
    return [f"{one.name} {one.kind.name} {default(one.default)}" for one in found]


def members(cls):
    """Those that the package defines. The rest are upstream's to keep."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("replay_trainer")]
    names = {name for base in own for name, value in vars(base).items() if hasattr(value, "__get__")}
    found = {name: getattr(cls, name) for name in sorted(names) if not name.startswith("_")}
    return {name: parameters(value) if callable(value) else [] for name, value in found.items()}


def signatures():
    found = {}
    for module in (replay_trainer, evaluate):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value) if callable(value) else []
            found |= {f"{path}.{key}": own for key, own in members(value).items()} if inspect.isclass(value) else {}
    return found


def flags():
    with patch.object(
        argparse.ArgumentParser, "parse_args", lambda parser, argv: argparse.Namespace(run=lambda _: parser)
    ):
        commands = cli.main([])._actions[-1].choices
    return {
        f"{name} {action.option_strings[-1] if action.option_strings else place}": {
            "default": action.default,
            "nargs": action.nargs,
            "required": action.required,
            "choices": action.choices,
        }
        for name, command in commands.items()
        for place, action in enumerate(command._actions)
    }

"""Writes docs/settings.md from the configs' fields and the commands' flags."""

import argparse
from dataclasses import fields
from pathlib import Path

from replay_trainer import ReplayConfig, RoDConfig, SequenceConfig
from replay_trainer.cli import TRAINING_COMMANDS, make_parser
from replay_trainer.cli.train import ReplayDataArguments

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """<!-- Written by `python docs/_settings.py`. Edit the help in the code. -->

# Settings and commands

Your `TrainingArguments` or `SFTConfig` stay as they are. This package's settings are three dataclasses, and each field
is also a flag and a YAML key. A setting that would have no effect is refused by name. A field that
[may be chosen for you](techniques.md#when-settings-are-chosen) is `None` until you give it."""


def cell(text):
    return text.replace("%%", "%").replace("|", r"\|").replace("<", "&lt;")


def field_table(config, left_out=()):
    yield "\n| Field | Default | Meaning |\n| --- | --- | --- |"
    for field in fields(config):
        if field.name not in left_out:
            yield f"| `{field.name}` | `{field.default!r}` | {cell(field.metadata['help'])} |"


def flag_table(parser):
    yield "\n| Argument | Meaning |\n| --- | --- |"
    for action in parser._actions:
        if not isinstance(action, argparse._HelpAction):
            name = action.option_strings[0] if action.option_strings else action.metavar or action.dest.upper()
            value = ", ".join(action.choices) if action.choices else action.metavar if action.option_strings else None
            meaning = (action.help % {"default": action.default}).replace("%", "%%")
            yield f"| `{name}{f' {value}' if value else ''}` | {cell(meaning)} |"


def lines():
    yield INTRODUCTION
    for config in (ReplayConfig, RoDConfig, SequenceConfig):
        yield f"\n## {config.__name__}\n\n{config.__doc__.splitlines()[0]}"
        yield from field_table(config, [field.name for field in fields(ReplayConfig)] * (config is RoDConfig))
    yield "\n## Commands\n\n### sft and dpo\n"
    yield "They take [TRL's flags](trainers.md#the-commands-and-recipes), the fields of `ReplayConfig`, and these."
    yield from field_table(ReplayDataArguments)
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for summary in commands._choices_actions:
        if summary.dest not in TRAINING_COMMANDS:
            yield f"\n### {summary.dest}\n\n{summary.help[0].upper()}{summary.help[1:]}."
            yield from flag_table(commands.choices[summary.dest])


def page():
    return "\n".join(lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

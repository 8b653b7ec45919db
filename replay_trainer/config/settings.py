"""How a setting is declared, and what every group of settings can do."""

from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Self, TypeVar

from replay_trainer.config.values import check_number

Value = TypeVar("Value")

# The data that a setting may need, as error messages name it.
REPLAY = "replay_dataset"
RETENTION = "retention_dataset"
SELF_REPLAY = 'replay_dataset="self"'
REPLAY_OR_RETENTION = "replay_dataset or retention_dataset"
REPLAY_OR_EWC_DATASET = "replay_dataset or ewc_dataset"

# Tags, by which the rest of the package finds settings without knowing their names.
OLD_ROWS = "holds rows of what the model knew"
SAYS_HOW = "says how to protect the model, so that nothing else is chosen unless `auto` is True"
PROTECTS = "turns a penalty on even in a sequence's first task"
ADAPTER_PER_TASK = "gives each task of a sequence its own adapter"
PRIVATE = "holds rows or a local path, which a card must not show"


class _Help(str):
    """A field's help text, with its other properties. They cannot be metadata, all of which is passed to argparse."""

    needs: str | None = None
    fallback: object = None
    tags: Collection[str] = ()


def _help_of(declared: Field[Any]) -> _Help:
    text = declared.metadata.get("help")
    return text if isinstance(text, _Help) else _Help()  # A subclass may have ordinary fields.


def setting(
    default: Value, help: str, *, needs: str | None = None, fallback: object = None, tags: Collection[str] = ()
) -> Value:
    """Declare a dataclass field that `TrlParser` can read.

    Args:
        default: The field's default. Use None for a setting that may be chosen automatically.
        help: What `--help` and the manual say.
        needs: The data without which the setting has no effect, such as `REPLAY`. Without that, it is refused.
        fallback: What None stands for when `auto` chooses nothing.
        tags: Any of the tags above.
    """
    text = _Help(help)
    text.needs = needs
    text.fallback = fallback
    text.tags = tags
    return field(default=default, metadata={"help": text})


@dataclass(kw_only=True)
class Settings:
    """A group of settings. A subclass checks its own in `__post_init__`, and calls `super().__post_init__()`."""

    def __post_init__(self) -> None:
        pass

    def value_of(self, name: str) -> Any:
        """Return a field's value or, if that is None, its fallback."""
        value = getattr(self, name)
        return _help_of(self.__dataclass_fields__[name]).fallback if value is None else value

    def is_set(self, name: str) -> bool:
        """Return whether a field asks for something other than what happens without it."""
        declared, value = self.__dataclass_fields__[name], getattr(self, name)
        usual = _help_of(declared).fallback if declared.default is None else declared.default
        return value is not None and (usual is None or value != usual)

    def tagged(self, tag: str) -> list[str]:
        """Return the names of the fields that have this tag and are set."""
        return [one.name for one in fields(self) if tag in _help_of(one).tags and self.is_set(one.name)]

    def check_numbers(self, *names: str, minimum: float = 0, whole: bool = False) -> None:
        """Raise unless each field is a number of at least `minimum`, or None if that is its default."""
        for name in names:
            if getattr(self, name) is not None or getattr(type(self), name) is not None:
                check_number(name, getattr(self, name), minimum=minimum, whole=whole)

    def check_unused(self, names: Collection[str], reason: str) -> None:
        """Raise if any of these fields is set. `reason` completes "NAME has no effect"."""
        for name in names:
            if self.is_set(name):
                raise ValueError(f"{name} has no effect {reason}")

    def check_data(self, is_given: Mapping[str, bool]) -> None:
        """Raise if a field is set, but `is_given` says that the data it needs is missing."""
        for one in fields(self):
            data, value = _help_of(one).needs, getattr(self, one.name)
            turns_replay_off = one.name == "replay_ratio" and value == 0
            if data and not is_given.get(data, True) and self.is_set(one.name) and not turns_replay_off:
                remedy = 'Pass one, or "self" for rows that the model generates' if data == REPLAY else "Pass one"
                raise ValueError(
                    f"{one.name}={value!r:.60} has no effect without {data}. {remedy}, or drop the setting."
                )

    def without_data(self, missing: Collection[str], **changes: Any) -> Self:
        """Return a copy with `changes`, in which the fields that need the `missing` data have their defaults."""
        defaults = {one.name: one.default for one in fields(self) if _help_of(one).needs in missing}
        return replace(self, **defaults | changes)

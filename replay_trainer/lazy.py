"""Public names that import their module on first use, since torch and transformers take seconds to load."""

import sys
from collections.abc import Callable
from importlib import import_module

from replay_trainer.versions import ALWAYS_USED, check_versions


def lazy_names(package: str, **module_of: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`. `module_of` has each name's module within `replay_trainer`."""

    def find(name: str) -> object:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = f"replay_trainer.{module_of[name]}"
        if module not in sys.modules and module_of[name] != "methods.config":
            libraries = (*ALWAYS_USED, "trl") if module.endswith(("sft", "preference")) else ALWAYS_USED
            check_versions(*libraries)
        return getattr(import_module(module), name)

    return find, lambda: sorted(module_of)

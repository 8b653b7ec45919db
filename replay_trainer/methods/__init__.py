"""One file or folder for each method. Nothing lists them: a method is here if its file is."""

import importlib
import pkgutil
from functools import cache

from replay_trainer.methods.built_in import BuiltIn


@cache
def built_in_methods() -> list[type[BuiltIn]]:
    """In the order that their hooks run."""
    modules = (importlib.import_module(found.name) for found in pkgutil.iter_modules(__path__, f"{__name__}."))
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    return sorted(
        (cls for cls in classes if issubclass(cls, BuiltIn) and "title" in vars(cls)), key=lambda cls: cls.order
    )

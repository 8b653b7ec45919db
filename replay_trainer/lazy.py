"""Public names that import their module on first use, since torch and transformers take seconds to load."""

from collections.abc import Callable
from importlib import import_module


def lazy_names(package: str, **module_of: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`."""

    def find(name: str) -> object:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{module_of[name]}"), name)

    return find, lambda: sorted(module_of)

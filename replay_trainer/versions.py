"""Run-time checks of other libraries' versions. pip checks them only while it installs this package."""

import re
from importlib.metadata import PackageNotFoundError, version

# Each library's lowest supported version, and its exclusive upper bound. Keep these equal to pyproject.toml.
SUPPORTED = {
    "accelerate": ("1.13", "2"),
    "datasets": ("4.8", "6"),
    "deepspeed": ("0.18.6", "1"),
    "huggingface_hub": ("1.17", "3"),
    "lm-eval": ("0.4.11", "1"),
    "openai": ("2.0", "4"),
    "peft": ("0.20", "1"),
    "torch": ("2.11", "3"),
    "transformers": ("5.16", "6"),
    "trl": ("1.9", "2"),
}
ALWAYS_USED = ("torch", "transformers", "accelerate", "datasets", "huggingface_hub", "peft")
_PINNED_ADVICE = (
    "If another tool pins it, run `replay-trainer compare` on that tool's output from a separate environment."
)


def _release(text: str) -> list[int]:
    """Return a version's release numbers. A source build such as `2.11.0a0+abc` counts as 2.11.0."""
    return [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", text)[0])]


def _installed(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _requirement(library: str) -> str:
    return "{}>={},<{}".format(library, *SUPPORTED[library])


def check_versions(*libraries: str) -> None:
    """Raise ImportError if an installed library has an unsupported version.

    The libraries are not imported, since an unsupported one may fail to import with an obscure error.
    """
    unsupported = {}
    for library in libraries:
        installed = _installed(library)
        lowest, limit = SUPPORTED[library]
        if installed and not _release(lowest) <= _release(installed) < _release(limit):
            unsupported[library] = installed
    if unsupported:
        names = " or ".join(f"{library} {installed}" for library, installed in unsupported.items())
        command = " ".join(f'"{_requirement(library)}"' for library in unsupported)
        raise ImportError(f"replay_trainer does not support {names}. Run `pip install {command}`. {_PINNED_ADVICE}")


def is_older_than(library: str, release: str) -> bool:
    """Return whether the library is installed and older than `release`."""
    installed = _installed(library)
    if not installed:
        return False
    return _release(installed) < _release(release)


def check_has(owner: object, *names: str) -> None:
    """Raise if `owner` lacks an attribute. Overriding one that its library has removed would silently do nothing."""
    for name in names:
        if hasattr(owner, name):
            continue
        title = getattr(owner, "__name__", type(owner).__qualname__)
        used = ", ".join(f"{library} {_installed(library)}" for library in ("transformers", "trl", "peft"))
        raise AttributeError(
            f"{title} has no {name!r}, which replay_trainer needs. You have {used}. Upgrade replay_trainer, or go "
            "back to the newest that it was tested with: transformers 5.27, trl 1.20 and peft 0.22."
        )

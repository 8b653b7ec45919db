"""The versions of other libraries that work. pip checks them only when it installs this package, and not afterwards."""

import re
from importlib.metadata import PackageNotFoundError, version

# The first that works, and the first major version that is not known to. They are those of pyproject.toml.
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
_ELSEWHERE = "If another tool pins it, run `replay-trainer compare` on that tool's output from a separate environment."


def _release(text: str) -> list[int]:
    """A build from source, such as `2.11.0a0+abc`, counts as the release that it leads to."""
    return [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", text)[0])]


def _installed(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _requirement(library: str) -> str:
    return "{}>={},<{}".format(library, *SUPPORTED[library])


def check_versions(*libraries: str) -> None:
    """It imports none of them, since an unsupported one may fail to import, with no word of why."""
    found = {library: own for library in libraries if (own := _installed(library))}
    wrong = [
        library
        for library, own in found.items()
        if not _release(SUPPORTED[library][0]) <= _release(own) < _release(SUPPORTED[library][1])
    ]
    if wrong:
        names = " or ".join(f"{library} {found[library]}" for library in wrong)
        command = " ".join(f'"{_requirement(library)}"' for library in wrong)
        raise ImportError(f"replay_trainer does not support {names}. Run `pip install {command}`. {_ELSEWHERE}")


def is_before(library: str, release: str) -> bool:
    return bool(own := _installed(library)) and _release(str(own)) < _release(release)


def check_has(owner: object, *names: str) -> None:
    """Setting or overriding a name that another library has dropped would silently do nothing."""
    for name in (name for name in names if not hasattr(owner, name)):
        title = getattr(owner, "__name__", type(owner).__qualname__)
        used = ", ".join(f"{library} {_installed(library)}" for library in ("transformers", "trl", "peft"))
        raise AttributeError(
            f"{title} has no {name!r}, which replay_trainer needs. You have {used}. Upgrade replay_trainer, or go "
            "back to the newest that it was tested with: transformers 5.27, trl 1.20 and peft 0.22."
        )

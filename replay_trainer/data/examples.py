"""The small model-written data sets that ship in the wheel."""

from pathlib import Path

_FOLDER = Path(__file__).parent / "example_data"


def example_path(name: str) -> Path:
    """Find one of the JSON Lines files that come with the package.

    Args:
        name: `tickets.train`, `tickets.test` or `chat.replay`.

    Returns:
        The file's path.
    """
    path = _FOLDER / f"{name}.jsonl"
    if not path.is_file():
        raise ValueError(
            f"There is no example {name!r}. Choose from {sorted(p.stem for p in _FOLDER.glob('*.jsonl'))}."
        )
    return path

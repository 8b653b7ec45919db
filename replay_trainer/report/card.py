"""Writes the model card's retention section. The rest of the card belongs to its owner and is left unchanged."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from replay_trainer.files import PathLike, write_atomically
from replay_trainer.report import continual_display, display, markdown, plots, repair_display
from replay_trainer.report.card_metadata import parse_yaml, with_results, without_local_paths
from replay_trainer.report.findings import is_pending
from replay_trainer.report.report import Report, report_json
from replay_trainer.report.text import markdown_text

START = "<!-- replay_trainer:start -->"
END = "<!-- replay_trainer:end -->"
REPORT_FILE = "retention/report.json"
_HEAT_MAP = "retention/sequence.png"
_PLOTS = {
    "retention/drops.png": ("The drop on each slice, with its interval and budget", plots.drops_plot),
    "retention/history.png": ("Each slice along training", plots.history_plot),
    "retention/selection.png": ("What Replay on Demand chose", plots.selection_plot),
    "retention/repair.png": ("The repair's candidates, on validation rows", plots.repair_plot),
}
_ATTACHMENTS = {REPORT_FILE, _HEAT_MAP, *_PLOTS}
# In the cards that Trainer and TRL write, the retention section goes above these headings.
_LATER_SECTION = re.compile(r"^## (Training procedure|Citations?)$", re.MULTILINE)
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)


def write_model_card(report: Report, folder_or_readme: PathLike, *, include_examples: bool = False) -> Path:
    """Add the report to a model card, or update it there.

    The plots and the JSON report go in `retention/` beside the card.

    Args:
        report: What to show.
        folder_or_readme: The model's folder, or its card. The card is created if it does not exist.
        include_examples: Quote items that the tuned model newly gets wrong.

    Returns:
        The card's path.
    """
    readme = card_files(folder_or_readme)[0]
    existing = readme.read_bytes() if readme.exists() else b""
    try:
        card, attachments = updated_card(report, existing, readme.resolve().parent.name, include_examples)
    except ValueError as error:
        raise ValueError(f"{readme} was left as it is: {error}") from None
    for name, content in attachments.items():
        write_atomically(readme.parent / name, content)
    write_atomically(readme, card)
    if START.encode() in existing:  # An earlier report's files describe other weights, and may quote items.
        for name in _ATTACHMENTS - attachments.keys():
            (readme.parent / name).unlink(missing_ok=True)
    return readme


def card_files(folder_or_readme: PathLike) -> list[Path]:
    """Return the card's path, followed by the paths of the files that may be written beside it."""
    path = Path(folder_or_readme)
    names_a_file = path.is_file() or (path.suffix.lower() == ".md" and not path.is_dir())
    readme = path if names_a_file else path / "README.md"
    if readme.suffix.lower() not in ("", ".md", ".markdown", ".mdx", ".txt"):
        raise ValueError(f"{readme} is not a model card, and was left as it is. Name a folder or a Markdown file.")
    return [readme, *(readme.parent / name for name in _ATTACHMENTS)]


def remove_report(folder: PathLike) -> None:
    """Remove the retention section, its results and its files from a folder that is about to get other weights."""
    readme, *attachments = card_files(Path(folder, "README.md"))
    text = readme.read_bytes() if readme.is_file() else b""
    if START.encode() in text and END.encode() in text:
        write_atomically(readme, _edit_card(text, Report(slices={}), "", ""))
    if START.encode() in text or is_report(Path(folder, REPORT_FILE)):
        for path in attachments:
            path.unlink(missing_ok=True)


def is_report(path: PathLike) -> bool:
    """Return whether `path` is a saved report that can be loaded."""
    try:
        return Report.load(path) is not None
    except (OSError, ValueError):
        return False


def updated_card(
    report: Report, existing: bytes, model_name: str, include_examples: bool
) -> tuple[bytes, dict[str, bytes]]:
    """Return the `existing` card with the report in it, and the files that it links to, by relative path."""
    attachments = {}
    for name, (_, draw) in _PLOTS.items():
        if image := draw(report):
            attachments[name] = image
    if report.sequence:
        attachments[_HEAT_MAP] = plots.heat_map(report.sequence)
    if report.slices or attachments:
        attachments[REPORT_FILE] = report_json(report, include_examples).encode()
    section = "\n\n".join([START, *_section_blocks(report, attachments, include_examples), END])
    return _edit_card(existing, report, model_name, section), attachments


def metadata_of(card: bytes) -> dict[str, object]:
    """Return a card's YAML front matter as a dict, which is empty if there is none."""
    front_matter = _FRONT_MATTER.match(card.decode("utf-8-sig").replace("\r\n", "\n"))
    metadata = parse_yaml(front_matter[1]) if front_matter else {}
    return metadata if isinstance(metadata, dict) else {}


def edit_metadata(card: bytes, edit: Callable[[str], str], edit_body: Callable[[str], str] = str) -> bytes:
    """Return the card with `edit` applied to its YAML and `edit_body` to the rest. Line endings are kept."""
    text = card.decode("utf-8-sig")
    newline = "\r\n" if "\r\n" in text else "\n"
    text = text.replace("\r\n", "\n")
    front_matter = _FRONT_MATTER.match(text)
    metadata = edit(front_matter[1] if front_matter else "")
    body = edit_body(text[front_matter.end() :] if front_matter else text)
    text = f"---\n{metadata}---\n{body}" if metadata else body
    return text.replace("\n", newline).encode()


def _edit_card(existing: bytes, report: Report, model_name: str, section: str) -> bytes:
    title = "" if existing else f"\n# {markdown_text(model_name)}\n"
    return edit_metadata(
        existing,
        lambda metadata: with_results(without_local_paths(metadata), report, model_name),
        lambda body: _with_section(title + body, section),
    )


def write_summary(section: str, path: PathLike) -> None:
    """Write `section` into a Markdown file, replacing any earlier one and keeping the rest of the file."""
    existing = Path(path).read_text("utf-8-sig") if Path(path).is_file() else ""
    try:
        text = _with_section(existing, f"{START}\n\n{section}\n\n{END}")
    except ValueError as error:
        raise ValueError(f"{path} was left as it is: {error}") from None
    write_atomically(path, text if existing else text.lstrip())


def _with_section(body: str, section: str) -> str:
    """Return `body` with `section` in place of the text between the markers, or added if there are no markers."""
    if START not in body and END not in body:
        if later := _LATER_SECTION.search(body):
            return f"{body[: later.start()]}{section}\n\n{body[later.start() :]}"
        return body + "\n" * (1 if body.endswith("\n") else 2) + section + "\n"
    if body.count(START) != 1 or body.count(END) != 1 or body.index(END) < body.index(START):
        raise ValueError(f"it must have {START} once, and then {END} once. Fix or remove the markers.")
    return body[: body.index(START)] + section + body[body.index(END) + len(END) :]


def _section_blocks(report: Report, attachments: dict[str, bytes], include_examples: bool) -> Iterator[str]:
    """Yield the Markdown blocks of the card's section."""
    if report.sequence:
        header, cells = continual_display.table(report.sequence)
        yield "## Sequence of tasks"
        yield markdown.table(header, cells, header[1:])
        notes = list(continual_display.notes(report.sequence))
        if not report.slices:  # Otherwise the notices go under the retention table.
            notes += report.notices
        yield markdown.bullets(notes)
        yield f"![The score on each task after each task]({_HEAT_MAP})"
    yield "## Retention"
    if report.slices:
        yield from markdown.figures(report)
    else:
        if report.verdict:
            yield f"**{markdown_text(display.verdict_line(report))}**"
        yield "Retention was not measured beyond these tasks." if report.sequence else "Retention was not measured."
        progress = display.progress_note(report)
        if progress and not is_pending(report):
            yield progress
    yield from (f"![{caption}]({name})" for name, (caption, _) in _PLOTS.items() if name in attachments)
    if include_examples:
        yield from markdown.examples(report)
    if report.training:
        yield "### Replay"
        yield markdown.table(["Setting or count", "Value"], display.replay_rows(report.training))
    if report.training and "auto" in report.training:
        yield from markdown.auto_choices(report.training["auto"])
    if report.repair:
        yield "### Repair"
        yield markdown.table(["Setting or count", "Value"], repair_display.setting_rows(report.repair))
    yield from markdown.how_to_repeat(report)
    if report.settings:
        base, tuned = report.settings["base"], report.settings["tuned"]
        rows = []
        for key in base:
            values = (base.get(key), tuned.get(key))
            rows.append([key, *("none" if value is None else str(value) for value in values)])
        yield "<details><summary>How the models were run</summary>"
        yield markdown.table(["Setting", "Base", "Repaired" if report.repair else "Tuned"], rows)
        yield f"The figures are also in [{REPORT_FILE}]({REPORT_FILE}), written by `replay_trainer`."
        yield "</details>"

"""MkDocs hooks: the reference pages, and the files beside docs/ that the manual links to."""

import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path

from mkdocs.structure.files import File

from replay_trainer import ReplayConfig, RoDConfig, SequenceConfig

ROOT = Path(__file__).parents[1]
BESIDE = (
    "benchmarks/run_results/*",
    "README.md",
    "model_cards/**/*.*",
    "recipes/*.*",
    "recipes/*/*.y*ml",
    "benchmarks/*/test.png",
)
CONFIGS = (ReplayConfig, RoDConfig, SequenceConfig)


def settings():
    yield "# Settings"
    seen = set()
    for config in CONFIGS:
        yield f"\n## {config.__name__}\n\n{config.__doc__.splitlines()[0]}\n"
        yield "| Field | Default | Meaning |\n| --- | --- | --- |"
        for field in (field for field in fields(config) if field.name not in seen):
            meaning = field.metadata["help"].replace("%%", "%").replace("|", r"\|").replace("<", "&lt;")
            yield f"| `{field.name}` | `{field.default!r}` | {meaning} |"
        seen |= {field.name for field in fields(ReplayConfig)}


def api():
    yield "# API\n\nThese are all the public names. The three configs' fields are under [Settings](settings.md)."
    for module in ("replay_trainer", "replay_trainer.evaluate", "replay_trainer.testing"):
        yield f"\n## {module}"
        for name in import_module(module).__all__:
            options = "show_root_heading: true, show_root_full_path: false"
            yield f"\n::: {module}.{name}\n    options: {{{options}{', members: false' * name.endswith('Config')}}}"


def on_files(files, config):
    for page in (settings, api):
        files.append(File.generated(config, f"{page.__name__}.md", content="\n".join(page())))
    for path in (path for pattern in BESIDE for path in ROOT.glob(pattern)):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))


def on_page_markdown(markdown, page, **_):
    """The site has one folder where the repository has two, and shows a folder by its README."""
    if "/" not in page.file.src_uri:
        markdown = re.sub(r"\]\((\.\./|docs/)", "](", markdown)
    if page.file.src_uri == "model_cards/README.md":
        markdown = re.sub(r"\]\((\w+)\)", r"](\1/README.md)", markdown.replace("](../docs/", "](../"))
    return re.sub(r"\]\((model_cards[\w/]*)\)", r"](\1/README.md)", markdown)

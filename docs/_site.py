"""MkDocs hooks: the API page, and the files beside docs/ that the manual links to."""

import re
from importlib import import_module
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
BESIDE = (
    "benchmarks/run_results/*",
    "README.md",
    "CONTRIBUTING.md",
    "model_cards/**/*.*",
    "recipes/*.*",
    "recipes/*/*.y*ml",
    "benchmarks/*/test.png",
)


def api():
    yield "# API\n\nThese are all the public names. The three configs' fields are under [Settings](settings.md)."
    for module in ("replay_trainer", "replay_trainer.evaluate", "replay_trainer.testing"):
        yield f"\n## {module}"
        for name in import_module(module).__all__:
            options = "show_root_heading: true, show_root_full_path: false"
            yield f"\n::: {module}.{name}\n    options: {{{options}{', members: false' * name.endswith('Config')}}}"


def on_files(files, config):
    files.append(File.generated(config, "api.md", content="\n".join(api())))
    for path in (path for pattern in BESIDE for path in ROOT.glob(pattern)):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))


def on_page_markdown(markdown, page, **_):
    """The site has one folder where the repository has two, and shows a folder by its README."""
    if "/" not in page.file.src_uri:
        markdown = re.sub(r"\]\((\.\./|docs/)", "](", markdown)
    if page.file.src_uri == "model_cards/README.md":
        markdown = re.sub(r"\]\((\w+)\)", r"](\1/README.md)", markdown.replace("](../docs/", "](../"))
    return re.sub(r"\]\((model_cards[\w/]*)\)", r"](\1/README.md)", markdown)

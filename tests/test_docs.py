"""The manual's examples, run with a tiny model in place of the pretrained one."""

import json
import re
from pathlib import Path

from tests import tiny
from tests.evaluate.test_compare import save

DOCS = Path(__file__).parents[1] / "docs"


def run_page(name, **given):
    """A page's examples share their names."""
    save(tiny.llama(max_position_embeddings=1024), "tiny")
    examples = re.findall(r"```python\n(.*?)```", (DOCS / name).read_text("utf-8"), re.DOTALL)
    for example in examples:
        exec(re.sub(r"(EleutherAI|HuggingFaceTB)/[\w-]+", "tiny", example), given)
    return given


def write_rows(form, *names):
    for seed, name in enumerate(names):
        Path(name).write_text("\n".join(map(json.dumps, tiny.rows(form, 8, seed))))


def test_sequences():
    write_rows("prompt", *(f"{month}.{side}.jsonl" for month in ("march", "april") for side in ("train", "test")))
    found = run_page("sequences.md")
    assert found["report"].sequence.tasks == ["march", "april"] and len(found["buffer"]) == 18

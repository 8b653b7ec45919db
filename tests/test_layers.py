import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "replay_trainer"
ORDER = "__main__ __init__ cli preview sequence trainers methods evaluate scoring data distributed cache config files"
ORDER += " scoped lazy"


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        below = ORDER.split()[ORDER.split().index(path.relative_to(PACKAGE).parts[0].removesuffix(".py")) :]
        assert set(re.findall(r"(?:from|import) replay_trainer\.(\w+)", path.read_text("utf-8"))) <= set(below), path

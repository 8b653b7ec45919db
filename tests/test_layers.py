"""Imports point down one list of layers, and no modules import each other, however long the way round."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "replay_trainer"
ORDER = "__main__ cli __init__ axolotl testing repairing sequence trainers run methods replay training evaluate report"
ORDER = f"{ORDER} inference models data distributed cache config privacy files scoped lazy versions".split()


def imports(package):
    """By each module's dotted name within the package, those that it imports anywhere in its text."""
    paths = {".".join(path.relative_to(package).with_suffix("").parts): path for path in package.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            assert not getattr(node, "level", 0), f"{path} has a relative import."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                first, *rest = f"{prefix}{alias.name}".split(".")
                found = (".".join(rest[:end]) for end in range(len(rest), 0, -1))
                graph[name] |= (
                    {next((one for one in found if one in paths), "__init__")} if first == package.name else set()
                )
    return graph


def upward(graph):
    def layer(name):
        return ORDER.index(name.split(".")[0])

    return [(name, used) for name in graph for used in graph[name] if layer(used) < layer(name)]


def test_imports_point_one_way_and_have_no_cycle():
    graph = imports(PACKAGE)
    assert not upward(graph) and "methods.base" in graph["run.run"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_check_sees_a_cycle_within_a_layer_and_an_import_within_a_function():
    (package := Path("replay_trainer", "data")).mkdir(parents=True)
    (package / "a.py").write_text("from replay_trainer.data import b")
    (package / "b.py").write_text(
        "def late():\n    import replay_trainer.data.a\n    from replay_trainer.cli import main"
    )
    (package.parent / "cli.py").touch()
    assert upward(imports(package.parent)) == [("data.b", "cli")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(package.parent)).prepare()


def test_only_the_backends_use_a_trainers_private_names_and_the_run_names_no_method():
    for path in PACKAGE.rglob("*.py"):
        layer, text = path.relative_to(PACKAGE).parts[0], path.read_text("utf-8")
        assert path.parent.name == "backends" or not re.findall(r"trainer\._(?!replay)\w+", text), path
        is_generic = layer in ("run", "training") and path.stem != "migrations" and path.parent.name != "auto"
        assert not is_generic or not re.findall(r"ewc_\w+|gradient_projection|keep_budget|column_rank", text), path
        assert "trainer: Any" not in text, path

"""The layers of docs/design/architecture.md: imports go one way."""

import ast
import graphlib
import re

from tests.support.runs import ROOT

# Each may import only those before it. The two jobs are on the same layer, and so may not import each other.
ENGINE = [
    "runtime",
    "config",
    "loading",
    "train_step",
    "checkpoints",
    "weights",
    "audit",
    "autotune",
    "reporting",
    "job",
]
JOBS = ["training", "evaluation"]
MAY_IMPORT = {
    "ops": set(),
    "data": set(),
    "models": {"ops"},
    **{part: {"ops", "data", "models", *ENGINE[:place]} for place, part in enumerate(ENGINE)},
    **{job: {"ops", "data", "models", *ENGINE} for job in JOBS},
    "dispatch": {*ENGINE, *JOBS},
}
SOURCES = [path for top in ("ops", "data", "models", "engine", "scripts") for path in (ROOT / top).rglob("*.py")]


def layer_of(parts):
    return parts[1] if parts[0] == "engine" and len(parts) > 1 else parts[0]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(
            r"halfstep\.(ops|data|models|engine|scripts)[\w.:]*", str(node.value)
        ):
            yield node.value.partition(":")[0]  # an import by string


def test_imports_go_one_way():
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in SOURCES
        if (layer := layer_of(path.relative_to(ROOT).with_suffix("").parts)) in MAY_IMPORT
        for name in imported_by(path)
        if name.startswith("halfstep.") and layer_of(name.split(".")[1:]) not in {layer, *MAY_IMPORT[layer]}
    ]
    assert upward == []


def test_the_engine_has_no_part_outside_the_layers():
    assert {path.stem for path in (ROOT / "engine").iterdir() if path.name[0] not in "._"} == {
        *ENGINE,
        *JOBS,
        "dispatch",
    }


def test_there_is_no_import_cycle():
    def module_of(path):
        return ".".join(["halfstep", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")

    paths = {module_of(path): path for path in SOURCES}
    imports = {}
    for module, path in paths.items():
        # `from package import name` imports a module of that name if there is one, and otherwise the package.
        named = (name if name in paths else name.rpartition(".")[0] for name in imported_by(path))
        imports[module] = {name for name in named if name in paths and name != module}
    assert imports["halfstep.engine.training.run"]
    graphlib.TopologicalSorter(imports).prepare()

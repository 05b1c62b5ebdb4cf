"""The layers of docs/architecture.md: imports go one way, and few files see the whole config."""

import ast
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
    assert {path.stem for path in (ROOT / "engine").iterdir() if path.name[0] not in "._"} == {*ENGINE, *JOBS}


def test_at_most_ten_files_take_the_whole_config():
    def takes_config(path):
        arguments = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.arg)]
        return any(each.annotation and re.search(r"\bConfig\b", ast.unparse(each.annotation)) for each in arguments)

    files = [str(path.relative_to(ROOT)) for path in SOURCES if takes_config(path)]
    assert "engine/job.py" in files
    assert len(files) <= 10, files

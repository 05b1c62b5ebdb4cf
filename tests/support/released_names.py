"""Lists what a release offered and this checkout lacks: `python -m tests.support.released_names RELEASE_FOLDER`.

It imports by the old paths, which adds the old names to the real modules, so it gets a process of its own.
"""

import ast
import importlib
import inspect
import sys
from pathlib import Path

from halfstep.compat.table import RENAMED


def signature_faults(function, positional, keyword_only, optional):
    now = inspect.signature(function).parameters
    names = [old if old in now else RENAMED.get(old, old) for old in (*positional, *keyword_only)]
    if (
        names[: len(positional)]
        != [name for name in now if now[name].kind == now[name].POSITIONAL_OR_KEYWORD][: len(positional)]
    ):
        yield f"takes ({', '.join(now)}), not ({', '.join(positional)})"
    yield from (f"lacks {name}" for name in names if name not in now)
    required = [each.name for each in now.values() if each.default is each.empty and "VAR" not in each.kind.name]
    yield from (f"needs {name}" for name in required if name not in names or name in optional)


def fields_of(node, module):
    """A dataclass's public fields, inherited ones first, each with its default."""
    bases = [each for each in module if isinstance(each, ast.ClassDef) and each.name in map(ast.unparse, node.bases)]
    fields = [each for owner in (*bases, node) for each in owner.body if isinstance(each, ast.AnnAssign)]
    return {each.target.id: each.value for each in fields if each.target.id[0] != "_"}


def faults_of(owner, nodes):
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and not inspect.isclass(owner):
            targets = ast.walk(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            names = [each.id for each in targets if isinstance(each, ast.Name) and each.id[0] != "_"]
            yield from (f"{name} is gone" for name in names if name != "T" and not hasattr(owner, name))
        if not isinstance(node, ast.FunctionDef | ast.ClassDef) or (node.name[0] == "_" and node.name != "__init__"):
            continue
        decorators = " ".join(map(ast.unparse, node.decorator_list))
        if "triton.jit" in decorators:  # device code, which only its launcher calls
            continue
        if not hasattr(owner, node.name):
            yield f"{node.name} is gone"
        elif isinstance(node, ast.ClassDef):
            found = [*faults_of(getattr(owner, node.name), node.body)]
            if "dataclass" in decorators:
                fields = fields_of(node, nodes)
                named = [name for name in fields if "kw_only" in ast.unparse(fields[name] or ast.Pass())]
                optional = [name for name in fields if fields[name]]
                ordered = [name for name in fields if name not in named]
                found += signature_faults(getattr(owner, node.name), ordered, named, optional)
            yield from (f"{node.name} {fault}" for fault in found)
        elif "property" not in decorators:
            positional = [each.arg for each in node.args.args]["classmethod" in decorators :]
            optional = positional[len(positional) - len(node.args.defaults) :]
            found = signature_faults(
                getattr(owner, node.name), positional, [each.arg for each in node.args.kwonlyargs], optional
            )
            yield from (f"{node.name} {fault}" for fault in found)


if __name__ == "__main__":
    release = Path(sys.argv[1])
    paths = [path for top in ("ops", "data", "models", "engine", "scripts") for path in (release / top).rglob("*.py")]
    for path in sorted(paths):
        name = ".".join(path.relative_to(release).with_suffix("").parts).removesuffix(".__init__")
        for fault in faults_of(importlib.import_module(name), ast.parse(path.read_text()).body):
            print(f"{name}: {fault}")
    print(f"checked {len(paths)} modules")

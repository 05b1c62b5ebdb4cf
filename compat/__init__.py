"""Keeps the module paths and names of earlier releases working. They lead to the real modules, not to copies."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def alias(name: str) -> None:
    """Makes `name`, such as `ops` or `ops.sgd`, another name for that module of halfstep."""
    importlib.import_module(f"halfstep.{name}")
    # What it has loaded too, or importing `ops.accuracy` would put that module in place of the function.
    for loaded in [each for each in sys.modules if f"{each}.".startswith(f"halfstep.{name}.")]:
        sys.modules[loaded.removeprefix("halfstep.")] = sys.modules[loaded]


class _Importer:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        top = name.partition(".")[0]
        is_aliased = getattr(sys.modules.get(top), "__name__", None) == f"halfstep.{top}"
        return ModuleSpec(name, self) if is_aliased and importlib.util.find_spec(f"halfstep.{name}") else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        alias(module.__name__)


sys.meta_path.insert(0, _Importer())

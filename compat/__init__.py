"""In a checkout, makes `ops` and the other top-level names give halfstep's own modules, and never second copies."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def alias(name: str) -> None:
    """Makes `name`, such as `ops` or `ops.sgd`, another name for that module of halfstep."""
    importlib.import_module(f"halfstep.{name}")
    # Alias its loaded submodules too, or importing `ops.accuracy` would replace the function with that module.
    for loaded in [each for each in sys.modules if f"{each}.".startswith(f"halfstep.{name}.")]:
        sys.modules[loaded.removeprefix("halfstep.")] = sys.modules[loaded]


class _Importer:
    """Finds the submodules of an aliased package."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        top = name.partition(".")[0]
        is_aliased = getattr(sys.modules.get(top), "__name__", None) == f"halfstep.{top}"  # not a user's own `data`
        if is_aliased and importlib.util.find_spec(f"halfstep.{name}"):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        alias(module.__name__)

    def get_code(self, name: str) -> Any:
        """For `python -m`."""
        return compile(f"import runpy; runpy.run_module('halfstep.{name}', None, '__main__', True)", name, "exec")


sys.meta_path.insert(0, _Importer())

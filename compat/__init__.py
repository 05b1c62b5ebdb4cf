"""Keeps the module paths and names of earlier releases working. They resolve to the real modules, not to copies."""

import functools
import importlib.util
import inspect
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from halfstep.compat.table import MOVED, RENAMED


def alias(name: str) -> None:
    """Makes `name`, such as `ops` or `ops.sgd`, another name for that module of halfstep."""
    importlib.import_module(f"halfstep.{name}")
    # Alias its loaded submodules too, or importing `ops.accuracy` would replace the function with that module.
    for loaded in [each for each in sys.modules if f"{each}.".startswith(f"halfstep.{name}.")]:
        sys.modules[loaded.removeprefix("halfstep.")] = sys.modules[loaded]


class _Importer:
    """Finds and loads old module paths."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        old, top = name.removeprefix("halfstep."), name.partition(".")[0]
        is_aliased = getattr(sys.modules.get(top), "__name__", None) == f"halfstep.{top}"  # not a user's own `data`
        is_ours = (top == "halfstep" and old in MOVED) or (is_aliased and importlib.util.find_spec(f"halfstep.{old}"))
        return ModuleSpec(name, self) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("halfstep.")
        homes = [importlib.import_module(f"halfstep.{home}") for home in MOVED.get(old, old).split()]
        for name in [name for name in sys.modules if name.startswith(("halfstep.engine.", "halfstep.scripts."))]:
            _add_old_names(sys.modules[name])
        if module.__name__ == old:
            alias(old)
        elif len(homes) == 1:
            sys.modules[module.__name__] = homes[0]
        else:
            for home in reversed(homes):
                vars(module).update({key: value for key, value in vars(home).items() if key[0] != "_"})

    def get_code(self, name: str) -> Any:
        """For `python -m`."""
        return compile(f"import runpy; runpy.run_module('halfstep.{name}', None, '__main__', True)", name, "exec")


@functools.cache
def _add_old_names(owner: Any) -> None:
    """Adds the old names to a module or a class. Runs only once a program has imported an old module path."""
    module = getattr(owner, "__module__", owner.__name__)
    for name, member in list(vars(owner).items()):
        if inspect.isclass(member) and member.__module__ == module:
            _add_old_names(member)  # type: ignore[arg-type]
        elif inspect.isfunction(member) and (parameters := inspect.signature(member).parameters):
            if renamed := {old: new for old, new in RENAMED.items() if new in parameters}:
                setattr(owner, name, _with_keywords(member, renamed))
            for old, new in renamed.items() if name == "__init__" else ():
                setattr(owner, old, _attribute(new))
    for old, new in RENAMED.items():
        if callable(vars(owner).get(new)):
            setattr(owner, old, getattr(owner, new))


def _attribute(new: str) -> property:
    return property(lambda self: getattr(self, new), lambda self, value: setattr(self, new, value))


def _with_keywords(function: Any, renamed: dict[str, str]) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{renamed.get(key, key): value for key, value in kwargs.items()})

    return call


sys.meta_path.insert(0, _Importer())

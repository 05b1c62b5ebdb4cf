"""Swaps which `apex` a test imports."""

import sys
from contextlib import contextmanager
from pathlib import Path

STAND_INS = Path(__file__).parent / "stand_ins"


@contextmanager
def apex_from(folder=STAND_INS):
    """Inside, `apex` and its extension come from `folder`, ahead of any installed ones."""
    installed = _unload()
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        _unload()
        sys.modules.update(installed)


def _unload():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in ("apex", "amp_C")}

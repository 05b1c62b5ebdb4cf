"""A simulated card under torch's real CUDA build. docs/design/checks.md says what it shows and what it cannot.

This module prepares the environment of a process that is to run on it. The rest runs inside that process:

    stub/              the CUDA runtime and driver, in C
    plugin.py          what torch loads when it is imported
    graphs.py          runs each launch at once, or records it in the graph that is being captured
    aten.py            torch's CUDA kernels, computed by its CPU kernels
    triton_kernels.py  Triton's kernels, computed by its interpreter
    shortcuts.py       what tests of whole networks change, to be quick
"""

import importlib.util
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).parent
_PACKAGES = Path(importlib.util.find_spec("torch").origin).parents[1]
_HEADERS = (_PACKAGES / "nvidia/cu13/include", _PACKAGES / "triton/backends/nvidia/include")

IS_ACTIVE = "SIMULATED_GPU_MIB" in os.environ


class Card(NamedTuple):
    architecture: int
    multiprocessors: int
    shared_kib: int
    mib: int


T4 = Card(architecture=75, multiprocessors=40, shared_kib=64, mib=15_000)
RTX_4090 = Card(architecture=89, multiprocessors=128, shared_kib=99, mib=24_000)
H100 = Card(architecture=90, multiprocessors=132, shared_kib=227, mib=81_000)


class BuildError(Exception):
    pass


def build(folder):
    """Compiles the stub into `folder`, and registers plugin.py with torch for processes that have it on their path."""
    for headers in _HEADERS:
        if not headers.is_dir():
            raise BuildError(f"the simulated GPU needs torch's CUDA 13 wheel and Triton, and {headers} is missing")
    command = ["cc", "-O1", "-Wall", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    command += [f"-I{headers}" for headers in _HEADERS]
    command += [*sorted(_HERE.glob("stub/*.c")), "-o", folder / "libcuda.so.1", "-ldl", "-lpthread"]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise BuildError("the simulated GPU needs a C compiler") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"the simulated GPU does not compile:\n{error.stderr}") from error
    metadata = folder / "simulated_gpu-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: simulated-gpu\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[torch.backends]\nsimulated_gpu = {__name__}.plugin:install\n")


def environment(folder, card=H100, *, count=1, dry=False, compiled=False):
    """The variables that put a process, and all that it starts, on the card that was built in `folder`.

    Args:
        count: how many devices the card shows itself as. Each process has all of its memory.
        dry: compute nothing, which shows the memory of a run at full size. Every value that reaches the host is 1.
        compiled: also build, load and launch Triton's real binaries, which do nothing.
    """
    path = [str(folder), str(_HERE.parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = card._asdict() | {"count": count, "dry": dry, "compiled": compiled}
    return {f"SIMULATED_GPU_{name.upper()}": str(int(value)) for name, value in settings.items()} | {
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "PYTHONPATH": os.pathsep.join(path),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_HOME": str(folder),
        "HALFSTEP_CACHE": str(folder / "cache"),  # made-up timings must not reach the user's own cache
    }

"""What the benchmarks' reports share: the machine they ran on, number formats, and JSON."""

import dataclasses
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from halfstep.engine.runtime.pace import cpu_name

_PACKAGES = ("halfstep", "torchvision", "triton", "apex", "liger-kernel")


def describe_environment(device: torch.device) -> dict[str, str]:
    """The hardware and the versions that a figure should be quoted with."""
    facts = {"device": device.type}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts["gpu"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
        facts["runtime"] = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    facts["cpu"] = f"{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}"
    facts["threads"] = str(torch.get_num_threads())
    facts["system"] = f"{platform.system()} {platform.machine()}"
    facts["python"] = platform.python_version()
    facts["torch"] = str(torch.__version__)
    for package in _PACKAGES:
        try:
            facts[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            facts[package] = "not installed"
    return facts


def print_environment(environment: dict[str, str], console: Console) -> None:
    table = Table.grid(padding=(0, 2))
    for name, value in environment.items():
        table.add_row(Text(name, style="bold"), Text(value))
    console.print(table)


def table_of(*headings: str, **options: Any) -> Table:
    """A column of labels, then one of figures for each heading."""
    columns = (Column(heading, justify="right") for heading in headings)
    return Table("", *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, **options)


def format_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def write_json(path: Path, environment: dict[str, str], settings: Any, results: list[Any]) -> None:
    """`settings` and each result are dataclasses."""
    report = {"environment": environment, "settings": settings, "results": results}
    path.write_text(json.dumps(report, indent=2, default=dataclasses.asdict) + "\n")

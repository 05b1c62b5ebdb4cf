"""What every benchmark is built from: its options, the machine's description, its tables and its JSON file."""

import argparse
import dataclasses
import importlib.metadata
import json
import platform
from contextlib import AbstractContextManager
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from halfstep.engine.config.fields import options_of
from halfstep.engine.runtime.pace import cpu_name
from halfstep.engine.runtime.precision import DTYPES
from halfstep.scripts.options import at_least, output_file

Result = dict[str, Any]  # an entry of the JSON file's "results". Its values may be dataclasses

MODELS = ["resnet50", "resnext101_32x4d"]
_IN_TORCHVISION = [name for name in options_of("model") if name not in ("resnet20", "timm")]  # the stock rival's
_PACKAGES = ("halfstep", "torchvision", "triton", "apex", "liger-kernel")
_SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "models": {"nargs": "+", "choices": _IN_TORCHVISION, "metavar": "M", "help": "the networks"},
    "precision": {"choices": DTYPES, "help": "the type of the logits and activations"},
    "image_size": {"type": at_least(24), "metavar": "PX", "help": "an image's side"},
    "device": {"choices": ("auto", "cuda", "cpu"), "help": "where to run"},
    "rounds": {"type": at_least(2), "metavar": "N", "help": "turns that each contender takes"},
    "turn_seconds": {"type": at_least(0.0), "metavar": "S", "help": "how long a turn lasts"},
}


def bench_parser(name: str, description: str | None, **defaults: Any) -> argparse.ArgumentParser:
    """With `--json`, and each shared option that is given a default: `rounds=9` adds `--rounds`."""
    parser = argparse.ArgumentParser(prog=f"halfstep bench {name}", description=description)
    for key, default in defaults.items():
        option = parser.add_argument("--" + key.replace("_", "-"), default=default, **_SHARED_OPTIONS[key])
        option.help = f"{option.help} (default: %(default)s)"
    parser.add_argument("--json", type=output_file, metavar="PATH", help="also write the results to this file")
    return parser


class Report:
    """A benchmark's output: the console, and the file that `--json` names. Only the main rank writes to either."""

    def __init__(self, options: argparse.Namespace, device: torch.device, *, is_main: bool = True) -> None:
        self.console = Console(highlight=False, quiet=not is_main)
        self.environment = describe_environment(device)
        self.settings = {key: value for key, value in vars(options).items() if key != "json"}
        self.results: list[Result] = []
        self._path = options.json if is_main else None

    def measuring(self) -> AbstractContextManager[object]:
        """Prints the machine's description, and shows a spinner inside."""
        print_environment(self.environment, self.console)
        return self.console.status("Timing", refresh_per_second=1)

    def add(self, result: Result) -> None:
        """Writes the file each time, so that a crash or a time limit keeps the results before it."""
        self.results.append(result)
        if self._path:
            content = {"environment": self.environment, "settings": self.settings, "results": self.results}
            self._path.write_text(json.dumps(content, indent=2, default=dataclasses.asdict) + "\n")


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


def table_of(label: str, *headings: str, **options: Any) -> Table:
    """A column of labels, then one of figures for each heading."""
    columns = (Column(heading, justify="right") for heading in headings)
    return Table(label, *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, **options)


def print_table(title: str, table: Table, footnotes: list[str], console: Console) -> None:
    console.print(Text(f"\n{title}", style="bold"), soft_wrap=True)
    console.print(table)
    for footnote in dict.fromkeys(footnotes):
        console.print(Text(footnote, style="dim"))

"""`halfstep export CHECKPOINT`: writes safetensors or ONNX, after checking the logits in the target library."""

import argparse
import os
from pathlib import Path

from halfstep.engine.runtime.errors import UserError
from halfstep.scripts.weights_options import add_weights_options

FORMATS = ("safetensors", "onnx")


def main(argv: list[str]) -> int:
    options = _parse(argv)
    output = Path(os.path.expanduser(options.output))
    path = _model_path(output, options.format)

    from halfstep.scripts.export.command import run_export  # after parsing, so that --help does not wait for torch

    return run_export(options, output, path)


def _model_path(output: Path, chosen_format: str | None) -> Path:
    suffix = output.suffix.removeprefix(".")
    if suffix in ("pt", "pth", "bin", "json"):
        raise UserError(f"--output {output} must be a folder, or end in .safetensors or .onnx.")
    if suffix not in FORMATS:
        return output / f"model.{chosen_format or FORMATS[0]}"
    if chosen_format not in (None, suffix):
        raise UserError(f"--format {chosen_format} and --output {output} disagree. Drop --format.")
    return output


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="halfstep export",
        description="Writes safetensors for torchvision and timm, or ONNX, with the class names and preprocessing.",
    )
    add = parser.add_argument
    add_weights_options(parser)
    add("--format", choices=FORMATS, help="default: the output's suffix, or safetensors")
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("export"),
        metavar="PATH",
        help="a folder, or a file that ends in .safetensors or .onnx (default: export)",
    )
    add("--force", action="store_true", help="replace an earlier export")
    return parser.parse_args(argv)

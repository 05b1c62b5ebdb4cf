"""The arguments that `predict` and `export` share."""

import argparse
from collections.abc import Callable

from halfstep.scripts.options import at_least, several


def add_weights_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "weights",
        metavar="CHECKPOINT",
        help="a checkpoint, a run's folder, a weights file, hf:OWNER/NAME or torchvision:IMAGENET1K_V2",
    )
    add(
        "--ema",
        action=argparse.BooleanOptionalAction,
        help="use the moving average, or the plain weights (default: whichever of a checkpoint's scored better)",
    )
    add("--classes", metavar="FILE", help="a text file with the class of each output, one a line and in their order")
    add("--weights-prefix", metavar="PREFIX", help="which network to take from a file that holds several")
    add("--model", metavar="NAME", help="halfstep's or timm's, for weights that do not say which they are")
    add("--size", type=at_least(8, 4096), metavar="PIXELS", help="the input's side (default: the weights' own)")
    add("--mean", type=_colour(0.0), metavar="R,G,B", help="of pixels scaled to 0..1 (default: the weights' own)")
    add("--std", type=_colour(1e-6), metavar="R,G,B", help="their deviation (default: the weights' own)")


def _colour(least: float) -> Callable[[str], tuple[float, ...]]:
    def colour(text: str) -> tuple[float, ...]:
        values = several(at_least(least, 1.0))(text.strip("[]"))
        if len(values) != 3:
            raise argparse.ArgumentTypeError("needs three numbers, such as 0.5,0.5,0.5")
        return tuple(values)

    return colour

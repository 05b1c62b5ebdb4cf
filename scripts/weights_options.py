"""The arguments that `predict` and `export` share."""

import argparse
import dataclasses
import sys

from halfstep.engine.weights import Preprocessing, Weights, open_weights
from halfstep.engine.weights.architectures import buildable
from halfstep.scripts.options import at_least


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


def open_chosen_weights(options: argparse.Namespace) -> tuple[Weights, Preprocessing]:
    weights = open_weights(
        options.weights,
        architecture=buildable(options.model, f"--model {options.model}") if options.model else None,
        ema=options.ema,
        prefix=options.weights_prefix,
        classes_file=options.classes,
        option="--model ",
    )
    weights.require_classifier()
    if not options.size:
        weights.require_centre_crop("--size ")
    preprocessing, notes = weights.preprocessing or Preprocessing(), [weights.remark, *weights.caveats]
    if weights.is_ema and not options.ema:
        notes.append("using the moving average, which scored better than the plain weights")
    if options.size:
        resize = round(options.size * preprocessing.resize / preprocessing.size)
        preprocessing = dataclasses.replace(preprocessing, size=options.size, resize=resize)
    elif not weights.preprocessing:
        notes.append(f"the weights do not state their preprocessing, so it is {preprocessing} (see --size)")
    weights.require_sizes([preprocessing.size])
    for note in filter(None, notes):
        print(f"note: {note}.", file=sys.stderr)
    return weights, preprocessing

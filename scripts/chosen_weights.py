"""Opens the weights that the arguments of `predict` or `export` choose."""

import argparse
import dataclasses
import sys

from halfstep.engine.weights import Preprocessing, Weights, open_weights
from halfstep.engine.weights.architectures import buildable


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

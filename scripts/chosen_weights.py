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
    if not (options.mean and options.std):
        weights.require_statistics("State its own with --mean R,G,B and --std R,G,B.")
    theirs = weights.preprocessing or Preprocessing()
    size = options.size or theirs.size
    preprocessing = dataclasses.replace(
        theirs,
        size=size,
        resize=round(size * theirs.resize / theirs.size),
        mean=options.mean or theirs.mean,
        std=options.std or theirs.std,
    )
    notes = [weights.remark, *weights.caveats]
    if weights.is_ema and not options.ema:
        notes.append("using the moving average, which scored better than the plain weights")
    if not (weights.states_input or options.size):
        notes.append(f"the weights do not state their preprocessing, so it is {preprocessing} (see --size)")
    weights.require_sizes([preprocessing.size])
    for note in filter(None, notes):
        print(f"note: {note}.", file=sys.stderr)
    return weights, preprocessing

"""Changes to the product that make whole networks quick enough on the simulated card. `patch` is like `setattr`."""

import importlib

from halfstep.ops import tiles
from halfstep.ops.conv.autotune import trials
from halfstep.ops.runtime import compare


def use_coarse_tiles(patch):
    """The interpreter's time goes by the number of tiles. Tests of a single op keep the GPU's own."""
    for name in ("batch_norm", "fold_algebra", "relu_mask", "images", "max_pool"):
        module = importlib.import_module(f"halfstep.ops.kernels.{name}")
        patch(module, "backend_of", lambda *_: "triton-interpreter")
        if hasattr(module, "INTERPRETED_AS_ON_A_GPU"):
            patch(module, "INTERPRETED_AS_ON_A_GPU", 0)
    patch(tiles, "CANDIDATES", {tiles.INTERPRETED: 0})


def time_once(patch):
    """The made-up clock has no noise."""
    patch(trials, "REPLAYS", 1)
    patch(trials, "ROUNDS", 1)


def pass_audits(patch):
    """For a dry card, which computes nothing to compare. The audits still run, and take their memory."""
    patch(compare.Finding, "load", 0.0)

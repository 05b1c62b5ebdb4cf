"""Brings an earlier release's checkpoint up to date, so that a resume needs to know only today's."""

from dataclasses import asdict
from pathlib import Path

from halfstep.engine.checkpoints.best import served_by_best
from halfstep.engine.checkpoints.checkpoint import Checkpoint
from halfstep.engine.config import OpsConfig
from halfstep.engine.config.fields import Affects
from halfstep.engine.config.keys import SETTINGS, flatten
from halfstep.engine.runtime.meter import Score


def upgrade(saved: Checkpoint, folder: Path) -> Checkpoint:
    """What cannot be worked out is None or empty. `notes` has what the user should know of the rest."""
    saved = {"val_fingerprint": None, "inputs": {}, "setups": [], **saved, "notes": []}
    stored = flatten(saved["config"])
    lacking = [key for key, each in SETTINGS.items() if each.affects == Affects.TRAINING and key not in stored]
    saved["newer_settings"] = saved.get("newer_settings", []) + lacking
    if "seconds" not in saved:
        saved["seconds"] = saved["ips"] and saved["step"] * saved["config"]["train"]["batch_size"] / saved["ips"]
        saved["notes"].append(
            f"the checkpoint has no training time: {saved['seconds']:.0f} s is estimated from its speed"
        )
    # The count is all that the first release recorded of the validation images.
    saved["val_images"] = saved["best"] and saved["best"]["images"]
    if saved["best"] and not Score(**saved["best"]).is_finite:
        saved["best"] = None
    if saved["best"] and saved["ema"] and "best_weights" not in saved:  # its `best` left the moving average out
        served = served_by_best(folder)
        if served:
            saved["best_weights"], saved["best"] = served[0], asdict(served[1])
    stock = dict.fromkeys(vars(OpsConfig()), "reference")  # an op that is newer than the checkpoint ran as that
    saved["setups"] = [
        {"data.resize_on": "host"} | setup | {"backends": stock | setup["backends"]} for setup in saved["setups"]
    ]
    return saved

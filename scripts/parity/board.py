"""Gathers the curves of runs trained elsewhere, so that TensorBoard shows them as it shows a study's own."""

from collections.abc import Sequence
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from halfstep.scripts.parity.arms import Arm
from halfstep.scripts.parity.matching import Pair

_SUFFIX = ".parity"


def gather_curves(folder: Path, arms: Sequence[Arm], pairs: Sequence[Pair]) -> None:
    for stale in folder.glob(f"*/seed_*/*tfevents*{_SUFFIX}"):
        stale.unlink()
    for pair in pairs:
        for arm, run in zip(arms, pair, strict=True):
            with SummaryWriter(str(arm.run_folder(folder, run.seed)), filename_suffix=_SUFFIX) as board:
                for line in run.metrics:
                    for tag, value in line.items():
                        if "/" in tag and value is not None:
                            board.add_scalar(tag, value, line["images"])

"""A run's curves, for TensorBoard and as metrics.jsonl. Every path writes the same tags, so runs overlay."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from halfstep.engine.audit import Report
from halfstep.engine.checkpoints.state import RunState
from halfstep.engine.reporting import board
from halfstep.engine.reporting.callbacks import Run
from halfstep.engine.reporting.pictures import confusion_picture
from halfstep.engine.reporting.reporters import Reporter
from halfstep.engine.runtime.files import to_json
from halfstep.engine.runtime.text import printable

_EVENTS = "events.out.tfevents.*.halfstep"


class Records(Reporter):
    def __init__(self, folder: Path, settings: dict[str, Any], lengths: dict[str, int], state: RunState) -> None:
        """`settings` has dotted keys. On a resume, the files are truncated to their `lengths` at the checkpoint."""
        self._folder, self._batch_size, self._state = folder, settings["train.batch_size"], state
        # TensorBoard names a run after the folder of its events.
        self._events = folder / (settings.get("run.name") or "")
        self._events.mkdir(exist_ok=True)
        for earlier in [*folder.glob(_EVENTS), *folder.glob(f"*/{_EVENTS}")]:
            if earlier.name in lengths:  # the run may have had another name
                earlier.replace(self._events / earlier.name)
        for file in self._files():
            if file.name not in lengths:
                file.unlink()
            elif file.stat().st_size > lengths[file.name]:
                os.truncate(file, lengths[file.name])
        self._board = SummaryWriter(str(self._events), filename_suffix=".halfstep")
        self._lines = (folder / "metrics.jsonl").open("a", buffering=1)
        self._board.add_custom_scalars(board.LAYOUT)
        # SummaryWriter.add_hparams would start a second run, apart from the curves.
        for summary in board.hparams(settings):
            self._board._get_file_writer().add_summary(summary, 0)

    def on_log(self, run: Run, scalars: dict[str, float]) -> None:
        self._add_scalars(run, scalars | {"perf/train_seconds": self._state.seconds})

    def on_evaluation(self, run: Run, scalars: dict[str, float]) -> None:
        state = self._state
        latest = (state.top1() or 0) if math.isfinite(scalars["val/loss"]) else 0
        best = max(latest, state.best.top1 if state.best else 0)
        self._board.add_scalar(board.GLANCE_BY_TIME, scalars["val/top1"], round(state.seconds))
        self._add_scalars(
            run, scalars | {"perf/train_seconds": state.seconds, "val/best_top1": best, "perf/mean_ips": state.ips}
        )

    def on_audit(self, run: Run, report: Report, is_first: bool) -> None:
        if run.step == 0 or not is_first:  # the step that a run resumes at may be logged already
            self.on_log(run, report.scalars())

    def _add_scalars(self, run: Run, scalars: dict[str, float]) -> None:
        images = run.step * self._batch_size
        copies = {copy: scalars[tag] for tag, copy in board.GLANCE.items() if tag in scalars}
        for tag, value in (scalars | copies).items():
            self._board.add_scalar(tag, value, images)
        self._board.flush()
        self._lines.write(to_json({"step": run.step, "epoch": run.epoch, "images": images, **scalars}))

    def on_first_batch(self, run: Run, pixels: Tensor) -> None:
        self._board.add_images("train/images", pixels[:32].cpu(), 0, dataformats="NHWC")

    def on_confusion(self, run: Run, counts: Tensor, classes: Sequence[str]) -> None:
        images = run.step * self._batch_size
        for label, (name, row) in enumerate(zip(classes, counts.tolist(), strict=True)):
            if sum(row):
                self._board.add_scalar(f"val_class/{printable(name)}", 100 * row[label] / sum(row), images)
        self._board.add_image("val/confusion", confusion_picture(counts, classes), images, dataformats="HWC")

    def lengths(self) -> dict[str, int]:
        self._board.flush()
        return {path.name: path.stat().st_size for path in self._files()}

    def _files(self) -> list[Path]:
        return [*self._folder.glob("metrics.jsonl"), *self._events.glob(_EVENTS)]

    def close(self) -> None:
        self._board.close()
        self._lines.close()

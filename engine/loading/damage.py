"""Keeps count of the images that cannot be read."""

import math
from dataclasses import dataclass, field

from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError


@dataclass
class Damage:
    """One split's damaged files, each with its name and fault."""

    known: dict[int, str] = field(default_factory=dict)  # the same on every rank
    _found_here: dict[int, str] = field(default_factory=dict)

    def add(self, damaged: dict[int, str]) -> None:
        self._found_here |= damaged

    def gather(self, world: DistributedContext) -> dict[int, str]:
        """The damaged files that any rank has found since the last call."""
        met = {sample: fault for theirs in world.gather(self._found_here) for sample, fault in theirs.items()}
        self._found_here = {}
        return met

    def record(self, met: dict[int, str]) -> list[str]:
        """Returns the faults that were not known before."""
        new = [fault for sample, fault in sorted(met.items()) if sample not in self.known]
        self.known |= met
        return new

    def check(self, images: int, max_share: float) -> None:
        if len(self.known) > math.ceil(max_share * images):
            raise UserError(
                f"{len(self.known):,} of the {images:,} training images are damaged so far, which is over "
                f"data.max_damaged={max_share:g}.\nhalfstep check-data lists them all. Repair them, or raise the limit."
            )

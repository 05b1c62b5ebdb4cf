"""A projected run: its parts, their minutes, and what bounds each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    train_images: int
    val_images: int
    classes: int


@dataclass(frozen=True)
class Disk:
    """For images that do not fit in memory."""

    stored_bytes: int
    cached_bytes: int  # the most that the page cache can hold beside the run
    uncached_ips: float | None  # of the loader alone. None if the file system cannot bypass its cache

    @property
    def miss_share(self) -> float:
        """The least that any cache of that size leaves to the disk."""
        return 1 - self.cached_bytes / self.stored_bytes


@dataclass(frozen=True)
class Phase:
    """The part of a run that trains, or validates, at one size. Rates are over all ranks."""

    name: str
    size: int
    images: int
    workers: int
    device_ips: float  # on batches that are on the device already
    loader_ips: float  # from memory, with nothing to do but copy them there
    ips: float  # of the two together
    first_seconds: float = 0.0  # for starting workers, building kernels and capturing a graph
    disk: Disk | None = None

    @property
    def minutes(self) -> float:
        together, loading, waiting = 1 / self.ips, 1 / self.loader_ips, self._disk_seconds
        each = max(together, loading + waiting) if self.workers and waiting else together + waiting
        return (self.images * each + self.first_seconds) / 60

    @property
    def bound(self) -> str:
        """`device`, or else whichever of `cores` and `disk` keeps it waiting longer."""
        slack = 1 / self.device_ips - 1 / self.loader_ips
        if self._disk_seconds <= slack:
            return "device"
        return "disk" if self._disk_seconds > -slack else "cores"

    @property
    def _disk_seconds(self) -> float:
        """What the disk adds to the loader's time for the average image."""
        if not self.disk or not self.disk.uncached_ips:
            return 0.0
        return self.disk.miss_share * max(0.0, 1 / self.disk.uncached_ips - 1 / self.loader_ips)


@dataclass(frozen=True)
class Projection:
    training: list[Phase]
    validation: list[Phase]
    startup_seconds: float
    saves: int
    save_seconds: float  # that each one pauses training
    scale: Scale
    data: str
    validation_cache: str
    loader_advice: str
    accumulate: int
    device: str
    backends: dict[str, str]
    cuda_graph: bool

    @property
    def phases(self) -> list[Phase]:
        return [*self.training, *self.validation]

    @property
    def minutes(self) -> float:
        return (
            sum(phase.minutes for phase in self.phases) + (self.startup_seconds + self.saves * self.save_seconds) / 60
        )

"""Writes shards in parallel."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import nullcontext

from halfstep.data.errors import DataError
from halfstep.data.index import Split
from halfstep.data.pack.shard import Receipt, Shard


def write_shards(pending: dict[Shard, Split], workers: int) -> Iterator[tuple[Shard, Receipt]]:
    if min(workers, len(pending)) <= 1:
        yield from ((shard, _write(shard, split.take(shard.samples))) for shard, split in pending.items())
        return
    # Not forked: the progress bar and pyarrow have threads, and a child must not inherit the lock.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), initializer=_end_with_parent)
    try:
        futures = {pool.submit(_write, shard, split.take(shard.samples)): shard for shard, split in pending.items()}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    except BrokenExecutor as error:
        raise DataError("a worker was killed, perhaps for memory. Run it again with fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _write(shard: Shard, content: Split) -> Receipt:
    with shard.timeout.applied() if shard.timeout else nullcontext():
        return shard.write(content)


def _end_with_parent() -> None:
    """A worker that outlived a killed command would keep writing beside the next one."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()

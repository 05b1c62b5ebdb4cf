"""Where the ranks of one attempt find each other."""

import time
import uuid

import torch.distributed as dist

from halfstep.engine.runtime.errors import UserError


def fresh_store() -> tuple[dist.Store, int, int]:
    """A prefix of torchrun's store that no earlier attempt has used, this rank, and the number of ranks.

    The store outlives a restart, so ranks would otherwise use the addresses that the dead ones left there. Nodes count
    restarts separately, so they cannot go by that: rank 0 draws a name, and tells it to each rank that asks.
    """
    store, rank, size = next(dist.rendezvous("env://"))
    name = uuid.uuid4().hex
    if rank == 0:
        deadline = time.monotonic() + store.timeout.total_seconds()
        while store.add(f"halfstep/told/{name}", 0) < size - 1:
            if time.monotonic() > deadline:
                raise UserError("some ranks never started. Their own logs say why.")
            for asker in store.multi_get([f"halfstep/asks/{other}" for other in range(1, size)]):
                store.set(f"halfstep/answer/{asker.decode()}", name)  # a dead rank's answer is never read
            time.sleep(0.01)
    else:
        store.set(f"halfstep/asks/{rank}", name)
        name = store.get(f"halfstep/answer/{name}").decode()
        store.add(f"halfstep/told/{name}", 1)
    return dist.PrefixStore(name, store), rank, size

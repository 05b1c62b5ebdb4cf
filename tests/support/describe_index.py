"""Describes a dataset as a checkpoint knows it. Run in a release's checkout, it describes each one in a folder."""

import hashlib
import json
import sys
from functools import partial
from pathlib import Path

from halfstep.data.sampler import TrainSampler


def describe(open_index):
    """Classes, fingerprints and the first batches' bytes, without and with a holdout."""
    facts = []
    for index in (open_index(need=()), open_index(holdout=0.4)):
        requests = TrainSampler(len(index.train), batch_size=2, seed=0).requests(range(8))
        drawn = b"".join(index.train.read(sample) for request in requests for sample in request.samples)
        val = index.val and index.val.fingerprint
        facts += [index.classes, index.train.fingerprint, val, hashlib.sha256(drawn).hexdigest()]
    return facts


if __name__ == "__main__":
    from halfstep.data.layouts import open_index

    top = Path(sys.argv[1])
    json.dump(
        {root.name: describe(partial(open_index, root, cache=top / ".c")) for root in top.glob("[!.]*")}, sys.stdout
    )

"""Finished runs that the tests of `compare` and `parity` share. Copy one before changing it."""

import pytest

from halfstep import ops
from halfstep.engine.train_step.registry import OPS
from halfstep.models.resnet import ARCHITECTURES
from halfstep.scripts import parity
from tests.scripts.studies import Study, train_in_this_process
from tests.support.runs import SMALL_RESNET, tiny_run, train


@pytest.fixture(scope="session")
def study(photos, tmp_path_factory):
    """Two seeds of each arm. The fused loss's gradient has the wrong sign."""
    folder = tmp_path_factory.mktemp("parity") / "a study, [b] `c`"
    study = Study(folder, [*tiny_run(photos, folder), "train.epochs=8"])

    def uphill(*args, sound=ops.cross_entropy_with_hits, **kwargs):
        loss, hits = sound(*args, **kwargs)
        return 2 * loss.detach() - loss, hits

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "resnet18", SMALL_RESNET)
        patch.setattr(OPS["loss"], "with_hits", uphill)
        train_in_this_process(patch)
        study.code = parity.main(study.arguments)
    return study


@pytest.fixture(scope="session")
def switched(study, tmp_path_factory):
    """A third seed of the study's candidate, which took its first step with the reference loss."""
    folder = tmp_path_factory.mktemp("runs") / "switched"
    overrides = [*study.overrides, f"run.dir='{folder}'", "seed=9"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "resnet18", SMALL_RESNET)
        train(*overrides, "ops.loss=reference", "train.max_steps=1")
        train(*overrides)
    return folder

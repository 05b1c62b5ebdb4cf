"""Evaluation within a run: its graph, and its workers."""

import multiprocessing
from contextlib import closing
from itertools import islice

import pytest
import torch

from halfstep.engine.config.cli import load_config
from halfstep.engine.job import open_loaders
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.meter import Score
from tests.support.runs import random_batch
from tests.support.steps import make_train_step


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu)])
def device(small_resnext):
    return torch.device("cuda")


def test_replays_follow_the_weights_the_average_and_a_short_last_batch(device, capsys):
    batches = [random_batch(device, images, seed) for seed, images in enumerate([4, 4, 4, 3])]
    scores, passes = {}, {}
    for graphed in (True, False):
        train_step = make_train_step(
            "train.batch_size=4", "ops.conv=fused", "ema.decay=0.9", f"cuda_graph={graphed}", device=device
        )
        torch.manual_seed(0)
        scores[graphed], passes[graphed] = [train_step.evaluate(batches)], []
        train_step.model.fc.register_forward_hook(lambda *_, seen=passes[graphed]: seen.append(1))
        for weight in train_step.model.parameters():
            weight.data.add_(0.01 * torch.randn_like(weight))
        scores[graphed] += [train_step.evaluate(batches), train_step.evaluate(batches, ema=True)]
    assert scores[True] == scores[False]
    assert scores[True][0] == scores[True][2] != scores[True][1]
    assert [len(passes[graphed]) for graphed in (True, False)] == [2, 8]
    assert capsys.readouterr().err == ""


def test_a_graph_that_freezes_its_input_is_dropped(device, capsys):
    graphed, eager = (make_train_step("train.batch_size=4", f"cuda_graph={on}", device=device) for on in (True, False))
    graphed.model.register_forward_pre_hook(
        lambda _, inputs: torch.from_numpy(inputs[0].cpu().numpy().copy()).to(device)
    )
    assert graphed.evaluate([random_batch(device)] * 2) == eager.evaluate([random_batch(device)] * 2)
    assert capsys.readouterr().err.count("warning: evaluating without a CUDA graph") == 1


def test_validation_workers_persist_and_an_abandoned_pass_restarts(tiny):
    def labels_and_workers(batches_to_take=None):
        seen = []

        def evaluate(batches):
            seen.extend(batch.labels.tolist() for batch in islice(batches, batches_to_take))
            return Score(0.0, 0, 0, 0)

        loaders.validate(evaluate)
        return seen, set(multiprocessing.active_children()) - others

    others = set(multiprocessing.active_children())
    with closing(
        open_loaders(
            load_config([*tiny, "data.workers=1", "train.batch_size=4"]), DistributedContext(torch.device("cpu"))
        )
    ) as loaders:
        labels, workers = labels_and_workers()
        assert (sum(map(len, labels)), len(workers)) == (13, 1)
        assert labels_and_workers() == (labels, workers)
        assert labels_and_workers(2) == (labels[:2], set())
        assert labels_and_workers()[0] == labels
    assert set(multiprocessing.active_children()) == others

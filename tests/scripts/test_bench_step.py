import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from rich.console import Console

from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.ops.runtime import capture
from halfstep.scripts import bench
from halfstep.scripts.bench import step_loops, step_worker
from halfstep.scripts.bench.step_groups import Outcome, Rounds, time_in_groups
from halfstep.scripts.bench.step_loops import ROWS, why_unavailable
from halfstep.scripts.bench.step_tables import print_result
from halfstep.scripts.bench.step_worker import OUT_OF_TIME, Measurement, Trial, Worker
from halfstep.scripts.bench.timing import Stopped, Timing, Untimed
from halfstep.scripts.bench.workload import Workload
from halfstep.scripts.processes import kill_family
from tests.support.apex import apex_from
from tests.support.runs import halfstep

CPU = DistributedContext(torch.device("cpu"))
SMALL = Workload("resnet18", "fp16", 4, 32)
TINY_RUN = ["--device=cpu", "--models=resnet18", "--batch-size=2", "--image-size=32", "--rounds=2", "--turn-seconds=0"]
BROKEN = Untimed("failed: planted", failed=True)


class FakeMachine:
    """Its workers hold 10 GiB each. A step takes the row's next time in `seconds`, and fails once there are no more."""

    def __init__(self, gib, **seconds):
        self.gib, self.seconds = gib, {row: iter(each) for row, each in seconds.items()}
        self.resident, self.calls = set(), []

    def run(self, deadline=None):
        trials = [Trial(row, SMALL) for row in self.seconds]
        outcomes = time_in_groups(trials, lambda trial: FakeWorker(self, trial.row), Rounds(2, 0.0, deadline))
        return {trial.row: outcome for trial, outcome in outcomes.items()}


class FakeWorker:
    def __init__(self, machine, row):
        self.machine, self.row = machine, row

    def run(self, steps, within=None):
        machine = self.machine
        if within is not None and within <= 0:
            raise Stopped(OUT_OF_TIME)
        if (seconds := next(machine.seconds[self.row], None)) is None:
            self.close()
            raise Stopped(BROKEN)
        machine.resident.add(self.row)
        machine.calls.append(self.row)
        return Measurement(seconds, 10.0, None, machine.gib - 10.0 * len(machine.resident), "")

    def close(self):
        self.machine.resident.discard(self.row)


def test_rows_that_fit_take_turns():
    machine = FakeMachine(80, a=[9, 1, 1], b=[9, 2, 2], c=[9, 4, 4])
    outcomes = machine.run()
    assert "".join(machine.calls) == "abc" + "abc" + "cba"
    assert [(each.images_per_second, each.relative_speed) for each in outcomes.values()] == [
        (4, 1),
        (2, 0.5),
        (1, 0.25),
    ]
    assert machine.resident == set()


def test_rows_that_do_not_fit_are_compared_with_the_first_in_separate_groups():
    machine = FakeMachine(35, a=[1, 1, 1, 3, 3], b=[2, 2, 2], c=[6, 6, 6])  # it slows down for the second group
    outcomes = machine.run()
    assert "".join(machine.calls) == "ab" + "abba" + "c" + "acca"
    assert [each.relative_speed for each in outcomes.values()] == [1, 0.5, 0.5]


@pytest.mark.parametrize("lasts_for", [0, 2], ids=["warming up", "in a round"])
@pytest.mark.parametrize("broken", ["a", "b"])
def test_a_row_that_fails_does_not_stop_the_rest(broken, lasts_for):
    outcomes = FakeMachine(35, **{row: [1] * (lasts_for if row == broken else 9) for row in "abc"}).run()
    assert outcomes.pop(broken) == Outcome(BROKEN)
    assert [(each.images_per_second, each.relative_speed) for each in outcomes.values()] == [
        (4, None if broken == "a" else 1)
    ] * 2


def test_a_time_limit_reserves_time_for_the_rows_already_warmed_up():
    outcomes = FakeMachine(80, a=[1000] * 3, b=[1] * 3).run(deadline=time.monotonic() + 3000)
    assert isinstance(outcomes["a"].timing, Timing)
    assert outcomes["b"].timing == OUT_OF_TIME


@pytest.mark.parametrize(("broken", "code"), [("stock", 0), ("no-norm", 1)])
def test_the_command_reports_every_row_and_fails_only_for_our_own(broken, code, monkeypatch, tmp_path, capsys):
    machine = FakeMachine(80, **{"halfstep": [1] * 3, "stock": [4] * 3, "no-norm": [4] * 3, broken: []})
    monkeypatch.setattr("halfstep.scripts.bench.step.Worker", lambda trial, **_: FakeWorker(machine, trial.row))
    path = tmp_path / "step.json"
    assert bench.main(["step", *TINY_RUN, "--rows", "stock", "no-graph", "no-norm", f"--json={path}"]) == code
    report = json.loads(path.read_text())
    assert report["settings"].keys() >= {"workloads", "rows", "ranks", "rounds", "turn_seconds", "time_limit"}
    speeds = {row: outcome["images_per_second"] for row, outcome in report["results"][0]["rows"].items()}
    assert speeds == {"halfstep": 2, "stock": 0.5, "no-graph": None, "no-norm": 0.5, broken: None}
    assert "0.50 0% 4.00×" in " ".join(capsys.readouterr().out.split())


def test_a_worker_that_is_killed_is_a_failed_row():
    with closing(Worker(Trial("stock", SMALL), CPU.device, CPU)) as worker:
        worker._process.kill()
        with pytest.raises(Stopped, match="its process ended with code -9"):
            worker.run(1)


def test_a_rank_stops_waiting_for_its_worker_when_another_ranks_fails(monkeypatch):
    monkeypatch.setattr(step_worker, "POLL_SECONDS", 0)
    monkeypatch.setattr(step_worker, "TIMEOUT_SECONDS", 60)
    theirs = iter([None, None, BROKEN])
    peers = SimpleNamespace(rank=0, gather=lambda ours: [ours, next(theirs)])
    with closing(Worker(Trial("stock", SMALL, ranks=2), CPU.device, peers)) as worker:
        os.kill(worker._process.pid, signal.SIGSTOP)  # as if in a collective
        with pytest.raises(Stopped, match="planted"):
            worker.run(1)


def test_killing_a_process_kills_its_descendants():
    code = "import os, time\nif os.fork() == 0: print('began', flush=True)\ntime.sleep(60); print('alive')"
    with subprocess.Popen([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "began\n"
        kill_family(process.pid)
        assert process.stdout.read() == ""


@pytest.mark.usefixtures("small_resnet")
def test_a_row_whose_capture_failed_says_so(monkeypatch):
    monkeypatch.setattr(step_loops, "tune_process", lambda *_: None)
    ablations = [ROWS[row].build(SMALL, CPU) for row in ("no-norm", "no-graph")]
    assert [loop.describe() for loop in ablations] == ["", ""]
    for loop in ablations:
        loop._stepper.train_step.world = DistributedContext(torch.device("cuda"))
    assert [loop.describe() for loop in ablations] == ["without the CUDA graph too", ""]

    with torch.backends.cudnn.flags(enabled=True):
        stock = ROWS["stock"].build(SMALL, CPU)
    for skips, note in enumerate(["", "with some or all of its graphs skipped"]):
        monkeypatch.setattr("torch._dynamo.utils.counters", {"inductor": Counter(cudagraph_skips=skips)})
        assert stock.describe() == note


def test_every_stock_loop_takes_the_same_steps(monkeypatch):
    from torchvision.models import resnet

    def small_model(*_):
        model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], zero_init_residual=True)
        model.layer3, model.layer4, model.fc = torch.nn.Identity(), torch.nn.Identity(), torch.nn.Linear(128, 1000)
        return model

    monkeypatch.setattr(step_loops, "torchvision_model", small_model)
    monkeypatch.setattr(step_loops, "recorder_for", lambda _: capture.Recorder())
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    changes = {}
    with apex_from(), torch.backends.cudnn.flags(enabled=True):
        for row in ("stock", "stock-graph", "apex", "compile"):
            loop = ROWS[row].build(SMALL, CPU)
            for _ in range(1 if row == "stock-graph" else 4):  # a capture warms up with three
                loop.step()
            torch.manual_seed(0)
            changes[row] = loop.model.fc.weight - small_model("").fc.weight
    for change in changes.values():
        assert (change - changes["stock"]).norm() < 0.01 * changes["stock"].norm()


def test_the_stock_loop_skips_buffer_broadcasts_as_halfstep_does(monkeypatch):
    monkeypatch.setattr(step_loops, "torchvision_model", lambda *_: torch.nn.BatchNorm2d(3))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with torch.backends.cudnn.flags(enabled=True):
            assert (
                not ROWS["stock"]
                .build(SMALL, DistributedContext(CPU.device, size=2))
                ._objective.will_sync_module_buffers()
            )
    finally:
        dist.destroy_process_group()


def test_the_stock_resnext_has_the_same_shapes_as_ours():
    from halfstep.models import ARCHITECTURES, build_model

    with torch.device("meta"):
        models = (
            step_loops.torchvision_model(ARCHITECTURES["resnext101_32x4d"], 1000),
            build_model("resnext101_32x4d", 1000),
        )
    theirs, ours = ({name: value.shape for name, value in model.state_dict().items()} for model in models)
    assert theirs == ours


def test_a_gpus_tables_show_both_kinds_of_memory_and_the_reasons():
    timing = Timing(1.0, 0.9, 1.1)
    rows = {
        "halfstep": Outcome(timing, 3000.0, 1.0, 9.5, 0.5),
        "stock": Outcome(timing, 2000.0, 2 / 3, 12.5, 11.0),
        "compile": Outcome(BROKEN),
        "no-norm": Outcome(timing, 2400.0, 0.8, 12.0, 0.5, "without the CUDA graph too"),
    }
    console = Console(width=100, record=True, quiet=False)
    print_result(
        {"workload": SMALL, "rows": rows, "on_one_rank": {}}, DistributedContext(torch.device("cuda")), console
    )
    text = " ".join(console.export_text().split())
    assert "stock loop 2,000 20% 1.50× 12.5 11.0 torch.compile: failed: planted" in text
    assert "ops.norm=reference 2,400 20% 1.25× 12.0 0.5" in text.partition("one fusion off at a time")[2]
    assert text.endswith("ops.norm=reference ran without the CUDA graph too")
    assert why_unavailable("stock-graph", "cuda", ranks=1) is None
    assert "NCCL" in why_unavailable("stock-graph", "cuda", ranks=2)


@pytest.mark.sweep
def test_the_command_times_real_processes(tmp_path, capsys):
    path = tmp_path / "step.json"
    assert bench.main(["step", *TINY_RUN, "--rows", "stock-malloc", "stock-graph", "--json", str(path)]) == 0
    report = json.loads(path.read_text())
    ours, stock, graphed = report["results"][0]["rows"].values()
    assert stock["relative_speed"] == pytest.approx(ours["timing"]["median"] / stock["timing"]["median"])
    assert ours["images_per_second"] == pytest.approx(2 / ours["timing"]["median"])
    assert "optimizer: portable" in ours["ran"]
    assert graphed["timing"] == {"reason": "needs a GPU", "failed": False}
    assert report["environment"]["torch"] == torch.__version__
    assert "fused SGD in a CUDA graph: needs a GPU" in capsys.readouterr().out


@pytest.mark.sweep
def test_under_torchrun_it_reports_scaling_against_one_rank(tmp_path):
    path = tmp_path / "step.json"
    output = halfstep("bench", "step", *TINY_RUN, "--rows=halfstep", "--json", path, ranks=2).stdout
    (result,) = json.loads(path.read_text())["results"]
    together, alone = result["rows"]["halfstep"], result["on_one_rank"]["halfstep"]
    assert together["images_per_second"] == pytest.approx(4 / together["timing"]["median"])
    assert together["relative_speed"] == pytest.approx(together["images_per_second"] / alone["images_per_second"])
    assert output.count("on each of 2 ranks") == 1
    assert f"{together['relative_speed'] / 2:.0%}" in output

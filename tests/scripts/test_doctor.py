import fcntl
import json
import sys
import time

import pytest
import torch

from halfstep.engine.audit import Report
from halfstep.engine.runtime import distributed as world
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.graph import GraphedStep
from halfstep.engine.train_step.step import TrainStep
from halfstep.models.resnet import ARCHITECTURES
from halfstep.ops.runtime import capture
from halfstep.scripts import doctor
from halfstep.scripts.bench import apex_rival, conv, ops, recipe, step, traffic
from halfstep.scripts.bench.step_worker import OUT_OF_TIME
from halfstep.scripts.bench.timing import Untimed
from halfstep.scripts.bench.workload import batch_size_within
from halfstep.scripts.doctor import checks, command, plan
from halfstep.scripts.doctor.runner import Task, Verdict, run_tasks
from tests.support.apex import apex_from
from tests.support.bottlenecks import SMALL_RESNEXT

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def task(name, code, budget=60.0, **options):
    return Task(name, lambda _seconds: [sys.executable, "-S", "-c", code], budget, **options)


def verdicts_of(tasks, folder, seconds=600, side_by_side=1):
    return {each.name: each for each in run_tasks(tasks, folder, time.monotonic() + seconds, side_by_side)}


def test_a_failure_a_crash_and_a_hang_stop_nothing_else(tmp_path):
    verdicts = verdicts_of(
        [
            task("raises", "raise ValueError('planted\\nand some general advice')"),
            task("crashes", "import os; os.kill(os.getpid(), 9)"),
            task("hangs", "import time; time.sleep(600)", budget=0.2),
            task("skips", "print('not installed'); raise SystemExit(77)"),
            task("passes", "print('details'); print('all well')"),
        ],
        tmp_path,
    )
    assert [each.status for each in verdicts.values()] == ["failed", "failed", "failed", "skipped", "passed"]
    assert verdicts["raises"].summary == "ValueError: planted"
    assert "signal 9" in verdicts["crashes"].summary
    assert "still running" in verdicts["hangs"].summary
    assert (verdicts["passes"].summary, verdicts["passes"].output) == ("all well", "details\nall well")


def test_what_a_task_leaves_running_is_ended(tmp_path):
    lock = tmp_path / "lock"
    code = (
        f"import fcntl, os, time; file = open({str(lock)!r}, 'w'); fcntl.flock(file, fcntl.LOCK_EX)\n"
        "if os.fork() == 0: time.sleep(30); print('alive', file=file, flush=True)"
    )
    assert verdicts_of([task("forks", code)], tmp_path)["forks"].status == "passed"
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # waits for the orphan to end
        assert file.read() == ""


def test_the_time_limit_leaves_tasks_incomplete_and_not_failed(tmp_path):
    tasks = [task("cut short", "import time; time.sleep(600)", budget=1.0), task("too late", "pass")]
    assert [each.status for each in verdicts_of(tasks, tmp_path, seconds=0.5).values()] == ["incomplete"] * 2


def test_a_default_run_reaches_the_rows_that_matter_in_order_and_a_given_limit_is_strict(tmp_path):
    essential = [each.name for each in plan.plan("cuda", tmp_path, None) if each.is_essential]
    assert essential == [
        *plan.CHECKS,
        "step-resnet50",
        "step-resnext101",
        "recipe-sprint",
        "conv-choices",
        "compile-resnet50",
    ]
    assert not any(each.is_essential for each in plan.plan("cuda", tmp_path, plan.MINUTES))
    verdicts = verdicts_of([task("lesser", "pass"), task("main", "pass", is_essential=True)], tmp_path, seconds=-1)
    assert [each.status for each in verdicts.values()] == ["incomplete", "passed"]


@pytest.mark.parametrize(
    ("gibibytes", "model", "expected"), [(39, "resnet50", 256), (39, "resnext101_32x4d", 128), (11, "resnet50", 64)]
)
def test_the_benchmarks_batch_fits_the_free_memory(gibibytes, model, expected):
    assert batch_size_within(gibibytes * 2**30, model, "fp16", 224) == expected


@pytest.mark.parametrize(("hip", "expected"), [("6.4", "1"), (None, None)])
def test_rocm_is_told_to_keep_channels_last(monkeypatch, hip, expected):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(torch.version, "hip", hip)
    for name in ("is_available", "device_count", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    world.join_world("cuda")
    assert world.os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == expected


def test_checks_run_together_and_a_benchmark_alone(tmp_path):
    def meet(name, other):
        return task(
            name,
            f"import os, time; os.chdir({str(tmp_path)!r}); os.mkdir('{name}')\n"
            f"while not os.path.exists('{other}'): time.sleep(0.01)\n"
            f"time.sleep(0.2); os.mkdir('{name}-done')",
        )

    after_both = f"import os; os.chdir({str(tmp_path)!r}); os.rmdir('a-done'); os.rmdir('b-done')"
    verdicts = verdicts_of([meet("a", "b"), meet("b", "a"), task("c", after_both, is_timed=True)], tmp_path, 600, 3)
    assert [each.status for each in verdicts.values()] == ["passed"] * 3


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_every_planned_command_exists(device_type, tmp_path):
    parsers = {each.__name__.rpartition(".")[2]: each._parser() for each in (ops, step, traffic, conv, recipe)}
    assert set(plan.CHECKS) == set(checks.CHECKS)
    for each in plan.plan(device_type, tmp_path, plan.MINUTES):
        if each.name not in plan.CHECKS:
            benchmark, *options = each.command(each.budget)[3:]
            assert parsers[benchmark].parse_intermixed_args(options).json == tmp_path / f"{each.name}.json"


@pytest.mark.parametrize("reason", [OUT_OF_TIME, Untimed.because_of(MemoryError())])
def test_a_benchmark_that_dropped_rows_is_incomplete(reason):
    verdict = Verdict("compile-resnet50", "passed", "", output=f"torch.compile: {reason.reason}")
    assert command._note_unfinished_rows(verdict).status == "incomplete"


def run_doctor(folder, *arguments):
    code = doctor.main(["--out", str(folder), *arguments])
    return code, json.loads((folder / "report.json").read_text())


@without_gpu
def test_without_a_gpu_it_reports_the_environment_and_what_it_skipped(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(world, "_machine_has_gpu", lambda: False)
    code, report = run_doctor(tmp_path)
    assert (code, report["environment"]["torch"]) == (0, torch.__version__)
    assert {each["name"]: each["status"] for each in report["tasks"]} == dict.fromkeys(plan.NAMES, "skipped")
    assert "--device cpu" in capsys.readouterr().out
    with pytest.raises(UserError, match="Give --out a new folder"):
        run_doctor(tmp_path)


@without_gpu
def test_a_gpu_that_torch_cannot_use_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(world, "_machine_has_gpu", lambda: True)
    code, report = run_doctor(tmp_path)
    assert code == 1
    assert "cannot use a GPU" in report["tasks"][0]["summary"]


@pytest.mark.sweep
def test_the_command_runs_a_check_into_its_report(tmp_path):
    code, report = run_doctor(tmp_path, "--device=cpu", "--minutes=1000", "--only", "training")
    assert (code, [each["status"] for each in report["tasks"]]) == (0, ["passed"])
    assert "a checkpoint saved" in (tmp_path / "report.txt").read_text()


@pytest.mark.usefixtures("small_resnet")
class TestChecks:
    @pytest.fixture(autouse=True)
    def _leave_this_process_untuned(self, monkeypatch):
        monkeypatch.setattr(checks, "tune_process", lambda *_: None)

    @pytest.mark.parametrize("name", ["graph", "no-sync", "apex"])
    def test_a_correct_build_passes(self, name, monkeypatch):
        monkeypatch.setattr(apex_rival, "DEVICE_TYPE", "cpu")
        with apex_from():
            assert checks.main(name, "cpu") == 0

    @pytest.mark.sweep
    @pytest.mark.parametrize("name", ["kernels-fp16", "conv", "two-ranks", "recipes"])
    def test_the_longer_checks_pass_on_a_cpu(self, name, monkeypatch):
        monkeypatch.setitem(ARCHITECTURES, "resnet50", SMALL_RESNEXT)
        assert checks.main(name, "cpu") == 0

    @pytest.mark.parametrize("name", ["nccl", "apex"])
    def test_what_needs_a_gpu_is_skipped_on_a_cpu(self, name):
        with apex_from():
            assert checks.main(name, "cpu") == checks.SKIPPED_EXIT_CODE

    def test_a_gpu_without_triton_fails_the_kernels(self, monkeypatch):
        monkeypatch.setattr("halfstep.ops.runtime.backend._TRITON_INSTALLED", False)
        with pytest.raises(checks.CheckFailure, match="portable form"):
            checks.check_kernels("fp16", torch.device("cuda"))

    @pytest.mark.parametrize("name", ["graph", "no-sync"])
    def test_eager_steps_do_not_stand_in_for_a_failed_capture(self, name, monkeypatch, capsys):
        monkeypatch.setattr(GraphedStep, "capture", lambda *_: 1 / 0)
        assert checks.main(name, "cpu") == 1
        assert capsys.readouterr().out.startswith("the step could not be captured")

    def test_a_replay_that_leaves_out_one_residual_branchs_layer_fails_the_graph(self, monkeypatch, capsys):
        replay = GraphedStep.step

        def all_but_one_layer(self, *args):
            weight = self.train_step.model.layer2[0].conv1.weight.detach()
            before = weight.clone()
            replay(self, *args)
            weight.copy_(before)

        monkeypatch.setattr(GraphedStep, "step", all_but_one_layer)
        assert checks.main("graph", "cpu") == 1
        assert "move the weights differently" in capsys.readouterr().out

    def test_a_fallback_fails_the_kernels(self, monkeypatch, capsys):
        monkeypatch.setattr(checks, "audit", lambda *_: Report([], [], {"norm": "no ptxas"}))
        assert checks.main("kernels-fp16", "cpu") == 1
        assert capsys.readouterr().out == "norm fell back: no ptxas\n"

    def test_a_replay_that_goes_wrong_after_the_captures_own_check_fails_the_graph(self, monkeypatch, capsys):
        def record_two_good_replays(_recorder, work):
            replays = iter([work, work, lambda: None])
            return lambda: next(replays, work)()

        monkeypatch.setattr(capture.Recorder, "record", record_two_good_replays)
        assert checks.main("graph", "cpu") == 1
        assert "move the weights differently" in capsys.readouterr().out

    def test_a_host_read_fails_no_sync(self, monkeypatch, capsys):
        update = TrainStep.update
        monkeypatch.setattr(TrainStep, "update", lambda self: (update(self), self.meter.loss_sum.item()))
        assert checks.main("no-sync", "cpu") == 1
        assert capsys.readouterr().out == "host reads in a step: 1\n"

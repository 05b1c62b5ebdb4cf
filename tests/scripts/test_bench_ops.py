import contextlib
import json
import sys

import pytest
import torch
from rich.console import Console

from halfstep.engine.config import OpsConfig
from halfstep.ops.runtime import capture
from halfstep.scripts import bench
from halfstep.scripts.bench import apex_rival, layer_cases, op_cases, timing
from halfstep.scripts.bench.op_cases import APEX, COMPILED, COPY, FOREACH_SGD, FUSED_SGD, LIGER, OURS, STOCK
from halfstep.scripts.bench.ops import OPS, compare, print_result
from halfstep.scripts.bench.timing import Timing, Unavailable, Untimed, time_interleaved
from tests.support import simulated_gpu
from tests.support.apex import apex_from

CPU = torch.device("cpu")
SHAPES = [(8, 3, 3, 3), (8,), (5, 8)]
QUICK = ["--no-compile", "--rounds", "2", "--turn-seconds", "0", "--classes", "3", "20", "--elements", "1000"]
QUICK += ["--images", "2"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(apex_rival, "DEVICE_TYPE", "cpu")
        with apex_from():
            yield CPU
    else:
        yield torch.device("cuda")


class Clock:
    """A fake clock that advances only when a contender's step runs."""

    def __init__(self):
        self.now, self.calls = 0.0, []

    def perf_counter(self):
        return self.now

    def contender(self, name, seconds, breaks_after=None):
        def step():
            if self.calls.count(name) == breaks_after:
                raise RuntimeError("it broke\nat length")
            self.now += seconds if name in self.calls else 1000  # as if it compiled
            self.calls.append(name)

        return lambda: step


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("halfstep.ops.runtime.capture.time", clock)
    return clock


def test_contenders_take_turns_of_equal_length_after_warming_up(clock):
    contenders = {"a": clock.contender("a", 1), "b": clock.contender("b", 2)}
    outcomes = time_interleaved(contenders, CPU, "eager", rounds=3, turn_seconds=2)
    assert outcomes == {"a": Timing(1, 1, 1), "b": Timing(2, 2, 2)}
    assert "".join(clock.calls).endswith("aab" + "baa" + "aab")


def test_a_contender_that_cannot_run_gives_its_reason_and_the_rest_continue(clock, capsys):
    def absent():
        raise Unavailable("not installed")

    contenders = {
        "absent": absent,
        "early": clock.contender("early", 1, breaks_after=0),
        "late": clock.contender("late", 1, breaks_after=8),
        "sound": clock.contender("sound", 1),
    }
    assert time_interleaved(contenders, CPU, "eager", rounds=5, turn_seconds=0) == {
        "absent": Untimed("not installed", failed=False),
        "early": Untimed("failed: RuntimeError: it broke", failed=True),
        "late": Untimed("failed: RuntimeError: it broke", failed=True),
        "sound": Timing(1, 1, 1),
    }
    traces = capsys.readouterr().err
    assert traces.count("Traceback") == traces.count("RuntimeError: it broke\nat length") == 2


def test_a_graph_is_timed_per_call_and_a_host_sync_is_found_before_the_capture(clock, monkeypatch):
    forbidden = []

    @contextlib.contextmanager
    def syncs_forbidden(_recorder):
        forbidden.append(True)
        try:
            yield
        finally:
            forbidden.clear()

    def waits():
        if forbidden:
            raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(capture.Recorder, "syncs_forbidden", syncs_forbidden)
    contenders = {"waits": lambda: waits, "queues": clock.contender("queues", 2)}
    assert time_interleaved(contenders, CPU, "graphed", rounds=2, turn_seconds=0) == {
        "waits": Untimed("cannot be graphed: the host waits for the device", failed=False),
        "queues": Timing(2, 2, 2),
    }


@pytest.mark.gpu
def test_a_contender_that_waits_for_the_device_is_not_graphed_and_the_next_one_is():
    device = torch.device("cuda")
    x = torch.ones(1, device=device)
    contenders = {"waits": lambda: x.item, "queues": lambda: x.neg_}
    outcomes = time_interleaved(contenders, device, "graphed", rounds=2, turn_seconds=0)
    assert outcomes["waits"].reason.startswith("cannot be graphed")
    assert isinstance(outcomes["queues"], Timing)


def test_an_outlier_moves_neither_median_nor_spread():
    result = Timing.of([11, 900, 9, 10, 8])
    assert (result.median, result.spread) == (10, 0.2)


def took(seconds):
    return Timing(seconds, seconds, seconds)


def test_the_copy_is_compared_by_bandwidth():
    ours, copy = compare({"eager": {OURS: took(2), COPY: took(1)}}, {OURS: 12, COPY: 8}, {COPY: 0.9})
    assert (ours.bytes_per_second, ours.lead) == (6, None)
    assert (copy.bytes_per_second, copy.lead, copy.target) == (8, 0.75, 0.9)


def test_a_gpu_table_shows_targets_and_sets_an_ungraphed_rival_against_its_eager_time():
    outcomes = {
        "eager": {OURS: took(2), FOREACH_SGD: took(3), FUSED_SGD: took(4)},
        "graphed": {OURS: took(1), FOREACH_SGD: Untimed("[cannot be graphed]", failed=False), FUSED_SGD: took(0.5)},
    }
    rows = compare(outcomes, {}, op_cases.optimizer_case(SHAPES, CPU).h100_targets)
    console = Console(width=200, record=True)
    print_result({"description": "SGD", "backend": "triton", "rows": rows}, torch.device("cuda"), console)
    eager, _, graphed = " ".join(console.export_text().split()).partition(" graphed ")
    assert "H100 target" in eager
    assert "1.50× 2.00× missed" in eager
    assert "2.00× 1.00× met" in eager
    assert f"{FOREACH_SGD} as eager 3.00× 2.00× met" in graphed
    assert f"{FOREACH_SGD}: [cannot be graphed]" in graphed
    assert "0.50× 1.00× missed" in graphed


def test_no_speedup_is_claimed_over_a_rival_whose_capture_failed():
    outcomes = {
        "eager": {OURS: took(2), STOCK: took(3)},
        "graphed": {OURS: took(1), STOCK: Untimed("failed: planted", failed=True)},
    }
    assert [row.lead for row in compare(outcomes, {}, {})] == [None, 1.5, None, None]


def test_an_installed_apex_is_not_tried_on_a_cpu():
    with apex_from():
        assert [apex_rival.why_unavailable(device) for device in ("cpu", "cuda")] == ["needs a GPU", None]


def steps_of(case, device):
    """The contenders that can run here. Compiling is left out on a CPU, for its cost, and on the simulated card."""
    steps = {}
    for name, contender in case.contenders.items():
        if name != COMPILED or (device.type == "cuda" and not simulated_gpu.IS_ACTIVE):
            with contextlib.suppress(Unavailable):
                steps[name] = contender()
    return steps


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("classes", [3, 20])
def test_the_losses_agree(device, classes, dtype):
    results = {name: step() for name, step in steps_of(op_cases.loss_case(classes, dtype, device), device).items()}
    stock_loss, stock_hits, stock_grad = results[STOCK]
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    assert {OURS, STOCK} <= results.keys()
    for loss, hits, grad in results.values():
        assert loss.item() == pytest.approx(stock_loss.item(), rel=tolerance)
        assert [int(count) for count in hits[:2]] == pytest.approx(list(map(int, stock_hits)), abs=2)  # topk's ties
        torch.testing.assert_close(grad, stock_grad, rtol=tolerance, atol=tolerance)


def test_the_accuracies_agree(device):
    steps = steps_of(op_cases.accuracy_case(20, torch.float32, device), device)
    top1, top5 = map(float, steps[STOCK]())
    assert 0 < top1 < top5 < 1
    for step in steps.values():
        assert list(map(float, step())) == [top1, top5]


def test_the_weighted_sums_agree(device):
    steps = steps_of(op_cases.weighted_sum_case(1000, device), device)
    copy, expected = steps.pop(COPY), steps[STOCK]().clone()
    for step in steps.values():
        assert not copy().allclose(expected)  # overwrites the shared output
        torch.testing.assert_close(step(), expected)


def test_the_optimizers_agree_and_their_gradients_never_drift(device):
    start = op_cases._params_with_grads(SHAPES, device)
    steps = steps_of(op_cases.optimizer_case(SHAPES, device), device)
    results = {name: [step() for _ in range(10)][-1] for name, step in steps.items()}
    assert not results[STOCK][0].allclose(start[0])
    for params in results.values():
        torch.testing.assert_close(params, results[STOCK])
        torch.testing.assert_close([param.grad for param in params], [param.grad for param in start], rtol=0, atol=0)


@pytest.mark.parametrize("make_case", [layer_cases.norm_case, layer_cases.pool_case])
def test_the_layers_agree(device, make_case):
    ours, stock = (make_case(2, torch.float32, device).contenders[name]()() for name in (OURS, STOCK))
    for first, second in zip(ours, stock, strict=True):
        assert (first - second).norm() < 0.01 * second.norm()  # a ReLU input near 1e-8 may differ in sign


def test_the_optimizer_is_timed_on_resnet50():
    assert "25,557,032 weights in 161 tensors" in op_cases.optimizer_case(op_cases.resnet50_shapes(), CPU).description


@pytest.mark.real_gpu("speed: the convolutions have their real widths")
def test_the_command_reports_every_op_as_a_table_and_as_json(device, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(op_cases, "resnet50_shapes", lambda: SHAPES)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", None)
    assert bench.main(["ops", *QUICK, "--device", device.type, "--json", str(tmp_path / "ops.json")]) == 0

    report, printed = json.loads((tmp_path / "ops.json").read_text()), capsys.readouterr().out
    assert report["environment"]["torch"] == torch.__version__
    cases = {"loss": 2, "accuracy": 2, "bce": 2, "input": 2, "conv": 5 if device.type == "cuda" else 2}
    assert [each["op"] for each in report["results"]] == [op for op in OPS for _ in range(cases.get(op, 1))]
    assert set(OPS) >= set(vars(OpsConfig()))
    for result in report["results"]:
        assert result["description"] in printed
        assert {row["mode"] for row in result["rows"]} == set(timing.modes_of(device))
        for row in result["rows"]:
            if row["contender"] == LIGER:
                assert row["outcome"] == {"reason": "not installed", "failed": False}
            elif device == CPU or row["contender"] == OURS:
                assert "median" in row["outcome"], row
            else:
                assert not row["outcome"].get("failed"), row


def test_a_missing_apex_is_shown_and_a_failure_of_ours_sets_the_exit_code(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "amp_C", None)
    monkeypatch.setattr("halfstep.ops.weighted_sum", None)
    assert bench.main(["ops", *QUICK, "--ops", "weighted_sum", "--device", "cpu"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert f"{OURS}: failed:" in printed
    assert f"{APEX}: not installed" in printed


def test_a_crash_keeps_the_cases_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(op_cases, "weighted_sum_case", None)
    with pytest.raises(TypeError):
        bench.main(["ops", *QUICK, "--ops", "accuracy", "weighted_sum", "--device=cpu", f"--json={tmp_path}/ops.json"])
    assert [result["op"] for result in json.loads((tmp_path / "ops.json").read_text())["results"]] == ["accuracy"] * 2


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required"),
        (["opps"], "invalid choice"),
        (["ops", "--rounds", "1"], "must be 2 or more"),
        (["ops", "--classes", "many"], "invalid number"),
        (["ops", "--json", "no/such/folder.json"], "a folder that exists"),
    ],
)
def test_bad_arguments_are_refused_before_any_timing(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench.main(argv)
    assert message in capsys.readouterr().err


def test_the_resizes_agree(device):
    ours, stock = (layer_cases.resize_case(2, torch.float32, device).contenders[name]()() for name in (OURS, STOCK))
    torch.testing.assert_close(ours[:, :3], stock, rtol=0, atol=1e-3)

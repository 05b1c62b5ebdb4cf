import os
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.train_step.stepper import Stepper
from halfstep.models.resnet import ARCHITECTURES, Architecture
from halfstep.ops.runtime import backend, capture
from tests.support import simulated_gpu
from tests.support.bottlenecks import SMALL_RESNEXT
from tests.support.runs import SMALL_RESNET, random_batch, random_crops
from tests.support.steps import make_train_step

pytestmark = pytest.mark.usefixtures("small_resnet")

EXACT_WITH_DROP_PATH = ("precision=fp32", "model.drop_path=0.5", "train.batch_size=8")
# The norm's kernels would take most of the interpreter's time. They are replayed with the fused convolutions.
QUICK_NORM = f"ops.norm={'reference' if simulated_gpu.IS_ACTIVE else 'fused'}"


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu)])
def device(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setitem(ARCHITECTURES, "resnet18", Architecture((2, 0, 0, 0), bottleneck=False, stem_width=8))
    return torch.device("cuda", 0)


def make_stepper(world, *overrides):
    return Stepper(make_train_step("precision.initial_scale=64", *overrides, world=world))


def test_replays_match_eager_steps_through_an_overflow_and_a_new_shape(device, capsys):
    settings = ["recipe=v2", "model.drop_path=0.3", "precision.growth_interval=2", QUICK_NORM]
    graphed, eager = (
        make_stepper(DistributedContext(device), *settings, f"cuda_graph={choice}") for choice in ("true", "false")
    )
    for stepper in (graphed, eager):
        updater = stepper.train_step.updater
        for step, images in enumerate([4, 4, 4, 4, 6]):
            if step in (2, 3):
                updater.load_scaler_state(updater.scaler_state() | {"scale": 2.0**24 if step == 2 else 32.0})
            stepper.step([random_batch(device, images, seed=step)], 0.01 * (step + 1), step, step % 2 / 4)
    assert capsys.readouterr().err == ""
    assert graphed.train_step.updater.scaler_state()["skipped_steps"] == 1
    torch.testing.assert_close(graphed.train_step.state_dict(), eager.train_step.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("without_kernels", [set(), {"input"}], ids=["kernel", "portable"])
def test_one_graph_resizes_and_mixes_the_crops_of_every_step(device, without_kernels, monkeypatch, capsys):
    monkeypatch.setattr(backend, "_without_kernels", without_kernels)
    settings = ["augment.mixup=1", "train.accumulate=2", "ops.norm=reference"]
    graphed, eager = (
        make_stepper(DistributedContext(device), *settings, f"cuda_graph={choice}") for choice in ("true", "false")
    )
    steps = [[random_crops(device, seed=seed) for seed in pair] for pair in ((0, 1), (2, 3), (4, 5))]
    steps.sort(key=lambda batches: batches[0].pixels.nbytes)  # so that the later ones outgrow the captured batch
    for stepper in (graphed, eager):
        for step, batches in enumerate(steps):
            stepper.step(batches, 0.01, step)
    assert graphed.replays_cuda_graph
    assert capsys.readouterr().err == ""
    torch.testing.assert_close(graphed.train_step.state_dict(), eager.train_step.state_dict(), rtol=0, atol=0)


def test_the_stock_resize_takes_no_graph_and_gives_no_warning(device, capsys):
    stepper = make_stepper(DistributedContext(device), "data.resize_on=device", "ops.input=reference", QUICK_NORM)
    stepper.step([random_crops(device)], 0.01)
    assert (stepper.replays_cuda_graph, capsys.readouterr().err) == (False, "")


def test_replays_of_fused_convolutions_match_eager_steps_and_an_overflow_is_skipped(device, monkeypatch, capsys):
    monkeypatch.setitem(ARCHITECTURES, "resnet18", Architecture((2, 0, 0, 0), groups=4, group_width=4, stem_width=16))
    settings = ["ops.conv=fused", "ops.input=reference", "model.drop_path=0.5"]
    graphed, eager = (
        make_stepper(DistributedContext(device), *settings, f"cuda_graph={choice}") for choice in ("true", "false")
    )
    for stepper in (graphed, eager):
        train_step = stepper.train_step
        stepper.step([random_batch(device)], 0.01)
        before, std = train_step.state_dict(), train_step.normalize.std.clone()
        train_step.normalize.std.fill_(1e-9)  # so that the first activations overflow
        stepper.step([random_batch(device, seed=1)], 0.02)
        kept = ([state["model"], state["optimizer"]["state"]] for state in (train_step.state_dict(), before))
        torch.testing.assert_close(*kept, rtol=0, atol=0)
        train_step.normalize.std.copy_(std)
        stepper.step([random_batch(device, seed=2)], 0.03, 2)
        assert train_step.updater.scaler_state()["skipped_steps"] == 1
    assert "without a CUDA graph" not in capsys.readouterr().err
    states = (each.train_step.state_dict() for each in (graphed, eager))
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("recipe", ["mlperf", "sprint", "a1", "finetune"])
def test_replays_of_every_optimizer_match_eager_steps_through_an_overflow(device, capsys, recipe):
    settings = [f"recipe={recipe}", "model.weights=unread", QUICK_NORM]
    graphed, eager = (
        make_stepper(DistributedContext(device), *settings, f"cuda_graph={choice}") for choice in ("true", "false")
    )
    for stepper in (graphed, eager):
        for step in range(3):
            stepper.train_step.normalize.std.fill_(1e-9 if step == 1 else 58)
            stepper.step([random_batch(device, seed=step)], 0.01 * (step + 1), step, 0.25)
    assert capsys.readouterr().err == ""
    assert graphed.train_step.updater.scaler_state()["skipped_steps"] == 1
    states = (each.train_step.state_dict() for each in (graphed, eager))
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("recipe", ["finetune", "a3"])
@pytest.mark.parametrize(("noise", "is_kept"), [(0.02, True), (0.5, False)])
def test_noise_like_that_of_atomics_does_not_cost_adam_its_graph(capsys, recipe, noise, is_kept):
    stepper = make_stepper(DistributedContext(torch.device("cpu")), f"recipe={recipe}", "cuda_graph=true")
    for weight in stepper.train_step.model.parameters():
        weight.register_hook(lambda grad: grad + noise * grad.square().mean().sqrt() * torch.randn_like(grad))
    stepper.step([random_batch("cpu")], 0.01)
    assert ("without a CUDA graph" not in capsys.readouterr().err) == is_kept


def test_a_capture_is_checked_on_a_damped_network_and_leaves_the_weights_alone():
    stepper, seen = (
        make_stepper(DistributedContext(torch.device("cpu")), "cuda_graph=true", "model.zero_init_residual=true"),
        [],
    )
    norm = stepper.train_step.model.layer2[0].bn2
    norm.register_forward_pre_hook(lambda *_: seen.append(round(norm.weight[0].item(), 2)))
    stepper.step([random_batch("cpu")], 0.0)
    assert seen[:2] == seen[-3:-1] == [0.1, 0.1]
    assert seen[-1] == 0


def test_a_graph_that_freezes_the_learning_rate_is_dropped(device, capsys):
    stepper = make_stepper(DistributedContext(device), "cuda_graph=true", "ops=reference", "ops.optimizer=fused")
    train_step = stepper.train_step
    update = train_step.update

    def update_with_a_host_value():
        update()
        train_step.model.fc.weight.data.add_(10 * train_step.updater.optimizer.param_groups[0]["lr"])

    train_step.update = update_with_a_host_value
    stepper.step([random_batch(device)], 0.1)
    assert "without a CUDA graph, which failed on rank 0: RuntimeError: a replay's change to the weights" in (
        capsys.readouterr().err
    )
    assert train_step.meter.collect(train_step.world).images == 4


def test_a_graph_that_freezes_drop_path_is_dropped(device, capsys):
    settings = ["cuda_graph=true", "ops=reference", "ops.optimizer=fused", "model.drop_path=1e-6"]
    stepper = make_stepper(DistributedContext(device), *settings)
    drop_path = stepper.train_step.drop_path
    draw, tables = drop_path.draw, []

    def draw_into_a_new_table(*args):
        tables.append(drop_path.table)  # kept, since a freed input is another fault
        drop_path.table = torch.empty_like(drop_path.table)
        draw(*args)

    drop_path.draw = draw_into_a_new_table
    stepper.step([random_batch(device)], 0.1)
    assert "a replay's change to the" in capsys.readouterr().err


def test_a_failed_capture_frees_its_activations(capsys):
    stepper, kept = make_stepper(DistributedContext(torch.device("cpu")), "cuda_graph=true"), []

    def fail_once(_layer, inputs):
        if not kept:
            kept.append(weakref.ref(inputs[0][0]))
            raise RuntimeError("not capturable")
        assert kept[0]() is None

    stepper.train_step.model.layer4.register_forward_pre_hook(fail_once)
    stepper.step([random_batch("cpu")], 0.1)
    assert "RuntimeError: not capturable" in capsys.readouterr().err


def order_of_a_graphed_step(world):
    stepper, order = make_stepper(world, "cuda_graph=true"), []
    stepper.step([random_batch("cpu")], 0.1)
    for name in ("layer3", "layer2"):
        weight = stepper.train_step.model.get_parameter(f"{name}.0.conv1.weight")
        weight.register_hook(lambda _, name=name: order.append(name))
    with pytest.MonkeyPatch.context() as patch:
        real = dist.all_reduce
        patch.setattr(dist, "all_reduce", lambda *args, **options: (order.append(options), real(*args, **options))[1])
        stepper.step([random_batch("cpu")], 0.1)
    return order


def train_on_one_rank(rank, folder):
    os.dup2(os.open(folder / f"stderr{rank}", os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    ARCHITECTURES["resnet18"] = SMALL_RESNET
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    world = DistributedContext(torch.device("cpu"), rank, 2)

    def train(*overrides, accumulate=1, steps=3):
        stepper = make_stepper(world, f"train.accumulate={accumulate}", *overrides)
        for step in range(steps):
            stepper.step([random_batch("cpu", seed=100 * step + 10 * rank + part) for part in range(accumulate)], 0.05)
        return stepper.train_step.state_dict()

    results = {
        (route, variant): train(f"cuda_graph={route == 'graph'}", *overrides, accumulate=accumulate)
        for route in ("ddp", "graph")
        for variant, overrides, accumulate in [
            ("plain", [], 1),
            ("accumulated", [], 2),
            ("compressed", ["train.compress_gradients=true"], 1),
        ]
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "resnet18", SMALL_RESNEXT)
        results |= {
            (route, "folded"): train(f"cuda_graph={route == 'graph'}", "ops.conv=fused") for route in ("ddp", "graph")
        }
        dropping = ["ops.conv=fused", "model.drop_path=0.5", "train.batch_size=16"]
        for route in ("ddp", "graph"):
            results[route, "dropped"] = train(f"cuda_graph={route == 'graph'}", *dropping, accumulate=2, steps=1)
    for route in ("ddp", "graph"):
        results[route, "frozen"] = train(
            f"cuda_graph={route == 'graph'}", "model.freeze_backbone=true", "model.weights=unread"
        )
    results["order"] = order_of_a_graphed_step(world)
    results["synced"] = train("train.sync_batch_norm=true", *EXACT_WITH_DROP_PATH, steps=1)
    overflowing = make_stepper(world)
    if rank == 1:
        overflowing.train_step.model.layer1[0].conv1.register_forward_hook(lambda *args: args[2] + torch.inf)
    results["start"] = overflowing.train_step.state_dict()
    overflowing.step([random_batch("cpu")], 0.1)
    results["overflowed"] = overflowing.train_step.state_dict()
    if rank == 1:
        capture.Recorder.record = lambda *_: 1 / 0
    results["failed capture"] = train("cuda_graph=true")
    torch.save(results, folder / f"rank{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(train_on_one_rank, args=(folder,), nprocs=2)
    return [torch.load(folder / f"rank{rank}.pt") | {"log": (folder / f"stderr{rank}").read_text()} for rank in (0, 1)]


@pytest.mark.sweep
def test_two_ranks(two_ranks, subtests):
    for results in two_ranks:
        for variant in ("plain", "accumulated", "compressed", "folded", "dropped", "frozen"):
            with subtests.test(f"the graph's route gives DDP's results: {variant}"):
                torch.testing.assert_close(results["graph", variant], results["ddp", variant], rtol=1e-5, atol=1e-6)
        with subtests.test("the late layers are all-reduced during the early layers' backward"):
            assert results["order"] == ["layer3", {"async_op": True}, "layer2", {"async_op": True}]
        with subtests.test("an overflow on one rank skips the step on all"):
            torch.testing.assert_close(results["overflowed"]["model"], results["start"]["model"], rtol=0, atol=0)
            assert results["overflowed"]["scaler"]["skipped_steps"] == 1
        with subtests.test("compression rounds the gradients"):
            assert not torch.equal(*(results["ddp", kind]["model"]["fc.weight"] for kind in ("plain", "compressed")))
        with subtests.test("when one rank's capture fails, all say why and continue with DDP"):
            assert "failed on rank 1: ZeroDivisionError" in results["log"]
            torch.testing.assert_close(results["failed capture"], results["ddp", "plain"], rtol=0, atol=0)
    with subtests.test("synced norms train like one rank with the whole batch"):
        alone = make_stepper(DistributedContext(torch.device("cpu")), *EXACT_WITH_DROP_PATH)
        halves = [random_batch("cpu", seed=10 * rank) for rank in (0, 1)]
        alone.step([type(halves[0])(*map(torch.cat, zip(*halves, strict=True)))], 0.05)
        expected = alone.train_step.state_dict()["model"]
        torch.testing.assert_close(two_ranks[0]["synced"]["model"], expected, rtol=1e-4, atol=1e-5)


def test_a_replay_keeps_alive_the_tensors_that_its_graph_points_to(monkeypatch):
    monkeypatch.setattr(capture.Recorder, "record", lambda *_: lambda: None)  # like a graph, it holds only addresses
    owned = torch.ones(1)
    alive, replay = weakref.ref(owned), capture.Recorder().warm_up_and_record(owned.neg_, warmups=2)
    del owned
    assert alive() is not None
    del replay
    assert alive() is None

"""ops.conv: what it resolves to, and how `auto` chooses when the kernels can be timed."""

import json
import operator
import os
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from triton.runtime.errors import OutOfResources

from halfstep.engine import job
from halfstep.engine.config.cli import load_config
from halfstep.engine.job import choose_convs
from halfstep.engine.reporting.summary import batch_advice
from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step import convs
from halfstep.models.resnet import ARCHITECTURES, Architecture
from halfstep.ops import tiles
from halfstep.ops.conv.autotune import choose, trials
from halfstep.ops.conv.autotune.choose import pick
from halfstep.ops.conv.autotune.trials import Trial
from halfstep.ops.conv.autotune.units import Shape
from halfstep.ops.tiles import CANDIDATES, Tiles, TilesByKernel, by_kernel
from halfstep.scripts import bench
from tests.support import interpreter
from tests.support.runs import result_of, train
from tests.support.steps import make_train_step

CPU = DistributedContext(torch.device("cpu"))
LARGE, SMALL = tiles.INTERPRETED, Tiles(256, 64, 64, 4, 1)
# A stem and one block, with each kind of layer.
ONE_BLOCK = Architecture((1, 0, 0, 0), groups=4, group_width=4, stem_width=16)
LAYERS = ["conv1", "bn1", *(f"layer1.0.{name}" for name in ("conv2", "conv1", "conv3", "downsample.0"))]


def stand_in(patch, seconds, checked=False):
    """Fakes each timing as `seconds(kind, tiles)`, with two tile sizes. Returns the list of what gets timed."""
    timed = []
    torch.manual_seed(0)  # the check draws its layers and inputs

    def clock(unit, chosen, _inputs, _recorder, fork=False):
        timed.append((unit.shape.kind, chosen))
        return seconds(unit.shape.kind, chosen)

    patch.setitem(ARCHITECTURES, "resnet18", ONE_BLOCK)
    for module in (convs, job):
        patch.setattr(module, "can_be_timed", lambda _: True)
    patch.setattr(trials, "clock", clock)
    patch.setattr(trials, "tiles_for", lambda _: [LARGE, SMALL])
    if not checked:  # the fp64 check is the slow part
        patch.setattr(trials, "_fault_of", lambda *_: None)
    return timed


@pytest.fixture
def with_clock(interpreted, monkeypatch, tmp_path):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    return lambda *args, **options: stand_in(monkeypatch, *args, **options)


def chosen(*overrides, world=CPU, images=2, sizes=(24,)):
    return choose_convs(load_config(["data=synthetic", "model=resnet18", *overrides]), world, images, sizes)


def fused_wins(_kind, tiles):
    return 1 + by_kernel(tiles).count(LARGE) / 4 if tiles else 3.0


def layers_win(_kind, tiles):
    return 2.0 if tiles else 1.0


@pytest.mark.parametrize(
    ("overrides", "portable", "in_the_interpreter"),
    [
        ("", "reference", "triton-interpreter"),
        ("deterministic=true", "reference", "triton-interpreter"),
        ("ops.conv=fused", "portable", "triton-interpreter"),
        ("ops.conv=fused precision=fp32", "portable", "portable"),
        ("ops=reference ops.conv=fused", "portable", "triton-interpreter"),
        ("precision=fp32", "reference", "reference"),
        ("ops.norm=reference", "reference", "reference"),
        ("ops.conv=reference", "reference", "reference"),
        ("ops=reference", "reference", "reference"),
    ],
)
def test_the_backend_when_kernels_cannot_be_timed(overrides, portable, in_the_interpreter, small_resnext, request):
    for expected in (portable, in_the_interpreter):
        train_step = make_train_step(*overrides.split())
        assert train_step.ops.backends()["conv"] == expected
        assert bool(train_step.model.tiles) == (expected != "reference")
        assert chosen(*overrides.split()) is None
        request.getfixturevalue("interpreted")


def test_an_unknown_form_is_refused():
    with pytest.raises(UserError, match=r"ops\.conv=apex is not allowed: it must be one of auto, fused, reference"):
        load_config(["ops.conv=apex"])


def test_the_fastest_tiles_are_kept(with_clock):
    with_clock(fused_wins)
    assert chosen().tiles == {24: dict.fromkeys(LAYERS, SMALL) | {"conv1": LARGE, "bn1": LARGE}}


def test_each_kernel_gets_its_own_tiles_and_the_cache_keeps_them(with_clock):
    best = TilesByKernel(forward=SMALL, statistics=LARGE, weight_gradient=LARGE, input_gradient=SMALL)
    with_clock(lambda _, tiles: 1 + sum(map(operator.ne, by_kernel(tiles), best)) if tiles else 9)
    timed, cached = chosen(), chosen()
    assert timed.tiles[24]["layer1.0.conv3"] == best
    assert (cached.tiles, cached.table) == (timed.tiles, timed.table)
    assert "statistics 1024×512×512, weight gradient 1024×512×512, input" in timed.table[-1]["tiles"]


def test_a_shortcut_stays_with_torch_where_that_is_faster_although_its_block_folds(with_clock):
    with_clock(lambda kind, tiles: (layers_win if kind == "shortcut" else fused_wins)(kind, tiles))
    assert list(chosen().tiles[24]) == LAYERS[:-1]


@pytest.mark.parametrize(
    ("junction", "first", "expected"),
    [(3.9, 2, "0.conv3 1.conv1 1.junction 1.conv3"), (4.1, 2, "0.conv3 1.conv1 1.conv3"), (8, 9, "1.conv1 1.conv3")],
)
def test_a_junction_must_beat_its_two_fused_layers_and_needs_both(junction, first, expected):
    seconds = {"0.conv3": first, "1.conv1": 2, "1.junction": junction, "1.conv3": 2}
    shapes = {name: Shape(name[2:], 16, 16, size) for size, name in enumerate(seconds)}
    tried = {
        shape: Trial(99 if shape.kind == "junction" else 3, seconds[name], SMALL) for name, shape in shapes.items()
    }
    assert list(pick(shapes, tried)) == expected.split()


def test_unfused_layers_are_kept_where_they_are_faster(with_clock):
    with_clock(lambda kind, tiles: (fused_wins if kind == "conv2" else layers_win)(kind, tiles))
    result = chosen()
    assert result.tiles == {24: {"layer1.0.conv2": SMALL}}
    assert result.summary == "fused: 0 of 2 stem layers, 0 of 1 blocks, 1 of 1 grouped convolutions (timed 6 shapes)"
    assert [(row["reference_ms"], row["fused_ms"]) for row in result.table[1:3]] == [(1000, 2000), (3000, 1000)]
    assert list(chosen("ops.conv=fused").tiles[24]) == LAYERS


def test_a_folded_block_costs_an_extra_relu_pass_unless_another_follows():
    def folded(gains, gate):
        shapes = {f"layer1.{block}.conv3": Shape("conv3", 16, 16, block) for block in range(len(gains))}
        tried = {shape: Trial(9.0, 9.0 - gain, SMALL, gate) for shape, gain in zip(shapes.values(), gains, strict=True)}
        return [int(name.split(".")[1]) for name in pick(shapes, tried)]

    assert folded([1, 1, 1], gate=2) == [0, 1, 2]  # although none is worth it alone
    assert folded([1, 1, 1], gate=4) == []
    assert folded([3, -1, 3], gate=2) == [0, 1, 2]
    assert folded([3, -3, 3], gate=2) == [0, 2]
    assert folded([1, -3, 3], gate=2) == [2]


def test_a_wrong_kernel_is_dropped_with_the_reason(with_clock, monkeypatch, capsys):
    from halfstep.ops.kernels import fold

    def wrong_with_small_tiles(*arguments):
        grad_x, grad_weight, its_sums = real(*arguments)
        error = 1.02 if Tiles(*arguments[-2]) == SMALL else 1
        return grad_x * error, grad_weight, its_sums * error

    real = fold.gradients
    monkeypatch.setattr(fold, "gradients", wrong_with_small_tiles)
    timed = with_clock(fused_wins, checked=True)
    result = chosen()
    assert list(result.tiles[24].values()) == [LARGE, LARGE, SMALL, SMALL, LARGE, LARGE]
    assert ("conv3", SMALL) not in timed
    assert "its input gradient" in result.table[4]["dropped"][str(SMALL)]
    assert "warning: dropped a kernel for conv3 16→64 at 6 px: its input gradient" in capsys.readouterr().err


def test_a_kernel_that_cannot_be_built_is_dropped_and_tried_again_next_time(with_clock, monkeypatch, capsys):
    from triton.runtime.interpreter import InterpretedFunction

    def run(kernel, *args, **options):
        if kernel.fn.__name__ == "pointwise_gradient_kernel":
            raise OutOfResources(2, 1, "shared memory")
        return real(kernel, *args, **options)

    real = InterpretedFunction.run
    monkeypatch.setattr(InterpretedFunction, "run", run)
    with_clock(fused_wins, checked=True)
    assert list(chosen().tiles[24]) == ["conv1", "bn1", "layer1.0.conv2"]
    assert "cannot build pointwise_gradient_kernel: out of resource" in capsys.readouterr().err
    monkeypatch.setattr(InterpretedFunction, "run", real)
    assert chosen().summary == "fused: 2 of 2 stem layers, 1 of 1 blocks, 1 of 1 grouped convolutions (timed 1 shapes)"


def test_a_run_continues_where_no_kernel_can_be_built(with_clock, monkeypatch, tiny, capsys):
    from triton.runtime.interpreter import InterpretedFunction

    real = trials.clock
    with_clock(fused_wins)
    monkeypatch.setattr(trials, "clock", real)
    monkeypatch.setattr(InterpretedFunction, "run", Mock(side_effect=OutOfResources(2, 1, "shared memory")))
    monkeypatch.setattr("halfstep.ops.runtime.backend._without_kernels", set())
    backends = train(*tiny, "train.max_steps=1", "audit.at_start=true")["backends"]
    assert (backends["conv"], backends["norm"]) == ("reference", "portable")
    assert "warning: using the slower portable form" in capsys.readouterr().err


def test_timings_are_cached_by_card_versions_and_shape(with_clock, monkeypatch, tmp_path):
    timed, first = with_clock(fused_wins), chosen()

    def is_timed(*overrides, **options):
        timed.clear()
        chosen(*overrides, **options)
        return bool(timed)

    assert not is_timed()
    assert (chosen().tiles, chosen().table) == (first.tiles, first.table)
    for path in (tmp_path / "cache" / "convs").iterdir():
        path.write_bytes(path.read_bytes()[:20])
    assert [is_timed(), is_timed()] == [True, False]
    assert all([is_timed(images=3), is_timed(sizes=[32]), is_timed("precision=bf16"), is_timed("mode=eval")])
    for owner, name, value in ((torch, "__version__", "9.9"), (choose, "multiprocessors", lambda _: 1)):
        monkeypatch.setattr(owner, name, value)
        assert is_timed()


def test_a_deterministic_run_times_nothing_and_ignores_the_cache(with_clock):
    timed = with_clock(fused_wins)
    chosen()
    timed.clear()
    for form, backend in (("auto", "reference"), ("fused", "triton-interpreter")):
        assert chosen("deterministic=true", f"ops.conv={form}") is None
        assert make_train_step("deterministic=true", f"ops.conv={form}").ops.backends()["conv"] == backend
    assert timed == []


def test_real_timing_runs_each_form(with_clock, monkeypatch):
    real = trials.clock
    with_clock(fused_wins)
    monkeypatch.setattr(trials, "clock", real)
    monkeypatch.setattr(trials, "tiles_for", lambda _: [LARGE])
    for name in ("WARMUP_CALLS", "REPLAYS", "ROUNDS"):
        monkeypatch.setattr(trials, name, int(name != "WARMUP_CALLS"))
    for mode in ("train", "eval"):
        assert all(row["reference_ms"] > 0 < row["fused_ms"] for row in chosen(f"mode={mode}").table)


def choose_on_one_rank(rank, folder):
    interpreter.load_kernels()
    os.environ |= {"TRITON_INTERPRET": "1", "HALFSTEP_CACHE": str(folder / str(rank))}
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    stand_in(pytest.MonkeyPatch(), (fused_wins, layers_win)[rank])
    alone, together = chosen(), chosen(world=DistributedContext(CPU.device, rank, 2))
    assert list(alone.tiles[24]) == (LAYERS, [])[rank]
    assert list(together.tiles[24]) == LAYERS
    dist.destroy_process_group()


@pytest.mark.sweep
def test_ranks_agree_although_their_timings_differ(interpreted, tmp_path):
    torch.multiprocessing.spawn(choose_on_one_rank, args=(tmp_path,), nprocs=2)


@pytest.mark.parametrize(("seconds", "backend"), [(fused_wins, "triton-interpreter"), (layers_win, "reference")])
@pytest.mark.sample("layers_win")
def test_a_run_prints_records_and_follows_the_choice(with_clock, tiny, tmp_path, capsys, seconds, backend):
    from halfstep.ops.runtime.launch import record_launches

    with_clock(seconds)
    with record_launches() as launches:
        train(*tiny, "train.max_steps=1", "ops.loss=reference", "ops.optimizer=reference", "audit.at_start=true")
    result, fused = result_of(tmp_path / "run"), int(backend != "reference")
    assert result["backends"]["conv"] == backend
    assert f"\nconv   fused: {2 * fused} of 2 stem layers, {fused} of 1 blocks" in capsys.readouterr().out
    assert [name for row in result["conv_choices"] for name in row["fused_layers"]] == LAYERS * fused
    folds = [launch for launch in launches if launch.kernel.__name__ == "fold_kernel"]
    assert {launch.options["COLUMNS"] for launch in folds} == ({64} if fused else set())


def test_each_image_size_in_progressive_resizing_has_its_own_choice(with_clock, monkeypatch):
    from halfstep.engine.train_step.step import TrainStep
    from halfstep.engine.train_step.stepper import Stepper
    from tests.support.runs import random_batch

    with_clock(fused_wins)
    monkeypatch.setattr(trials, "clock", lambda unit, tiles, *_, **__: 2 - bool(tiles) * (unit.shape.size == 16))
    config = load_config(["data=synthetic", "model=resnet18", "data.image_size=40"])
    stepper = Stepper(TrainStep(config, 10, CPU, chosen(sizes=[32, 40])))
    assert stepper.train_step.model.tiles == {}
    stepper.step([random_batch("cpu")], 0.1)
    assert list(stepper.train_step.model.tiles) == ["bn1"]


def test_bench_conv_shows_both_timings(with_clock, tmp_path, capsys):
    with_clock(fused_wins)
    arguments = ["--models=resnet18", "--batch-size=2", "--image-size=24", "--device=cpu"]
    assert bench.main(["conv", *arguments, f"--json={tmp_path / 'conv.json'}"]) == 0
    (row,) = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("conv3")]
    assert row[-6:] == ["3000.000", "1000.000", "256×64×64", "1", "of", "1"]
    assert len(json.loads((tmp_path / "conv.json").read_text())["results"][0]["shapes"]) == 6


@pytest.mark.parametrize(
    ("kilobytes", "places"), [(227, [0, 1, 2]), (163, [0, 3, 4]), (99, [3, 4]), (64, [4]), (48, [4])]
)
def test_a_smaller_card_gets_smaller_tiles_and_no_default_needs_timing(kilobytes, places):
    offered = tiles.tiles_within(kilobytes * 1024)
    assert offered == [[*CANDIDATES][place] for place in places]
    assert offered[0] == Tiles(*offered[0][:5])


@pytest.mark.parametrize(
    ("overrides", "images", "train_images", "expected"),
    [
        ("", 32, 1_281_167, "train.batch_size=1024 would"),
        ("train.batch_size=2048 train.accumulate=8", 32, 1_281_167, "lower train.accumulate"),
        ("data.image_size=88 train.batch_size=1024", 128, 1_281_167, "train.batch_size=8192 would"),
        ("train.batch_size=2048", 256, 1_281_167, None),
        ("train.batch_size=32", 32, 3_000, None),
    ],
)
def test_a_batch_too_small_for_its_gpu_is_pointed_out(overrides, images, train_images, expected):
    config = load_config(["data=synthetic", *overrides.split()])
    advice = batch_advice(config.train, config.data.image_size, images, train_images, units=132)
    assert expected in advice if expected else advice is None


@pytest.mark.gpu
@pytest.mark.real_gpu("speed: a whole ResNeXt takes the interpreter too long")
def test_auto_drops_nothing_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    result = chosen("model=resnext50_32x4d", world=DistributedContext(torch.device("cuda", 0)), images=8, sizes=[64])
    assert [row["dropped"] for row in result.table if row["dropped"]] == []

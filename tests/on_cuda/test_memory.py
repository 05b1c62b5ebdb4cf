"""Runs at full size on a dry card, which computes nothing and shows what they take."""

import re

import pytest
import yaml

from tests.support.runs import checkpoint_of, metrics_of, result_of
from tests.support.simulated_gpu import H100, RTX_4090, T4

pytestmark = pytest.mark.sweep

# Validation ends with a short batch, as ImageNet's does. The audit, which is slow here, has a case of its own.
FULL_SIZE = (
    "data=synthetic",
    "data.synthetic.val_images=592",
    "train.max_steps=2",
    "run.dir=run",
    "audit.at_start=false",
)
RESNET50, RESNEXT101, AUTO = "experiment=resnet50_fp16", "experiment=resnext101_fp16", "train.accumulate=auto"
FOLDED = ("ops.conv=fused", "deterministic=true")  # with nothing to time


def accumulate_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["train"]["accumulate"]


@pytest.mark.parametrize(
    ("model", "settings", "accumulate"),
    [
        pytest.param(T4, [RESNET50, AUTO, "audit.at_start=true"], 2, id="T4"),
        pytest.param(T4, [RESNET50, AUTO, "ops.conv=reference"], 2, id="T4 unfolded"),
        pytest.param(RTX_4090._replace(mib=8_400), [RESNET50, AUTO, *FOLDED], 2, id="8400 MiB"),
        pytest.param(RTX_4090._replace(mib=19_000), [RESNEXT101, AUTO, *FOLDED], 2, id="19000 MiB"),
        pytest.param(H100, [RESNET50], 1, id="H100"),
    ],
)
def test_a_run_that_starts_ends_with_its_graphs_and_a_checkpoint(card, folder, model, settings, accumulate):
    held = "import atexit; atexit.register(lambda: print(torch.cuda.max_memory_reserved() / 2**30))"
    output = card.run(*FULL_SIZE, *settings, code=held, card=model, dry=True)
    assert "warning:" not in output.stdout + output.stderr
    assert result_of(folder)["cuda_graph"]
    assert checkpoint_of(folder)["config"]["train"]["accumulate"] == accumulate_of(folder) == accumulate
    # Logged before the first evaluation, which adds under a third.
    (peak,) = (line["perf/peak_memory"] for line in metrics_of(folder) if "perf/peak_memory" in line)
    assert 0.75 < peak / float(output.stdout.splitlines()[-1]) <= 1
    if model is T4 and result_of(folder)["conv_choices"]:  # its products would get no tensor cores
        assert [row["fused_layers"] for row in result_of(folder)["conv_choices"]] == [["conv1"], ["bn1"]]


def test_a_run_that_would_not_fit_at_its_last_size_stops_at_once_and_names_what_fits(card, folder):
    settings = ["recipe=sprint", "model=resnet50", *FOLDED, *FULL_SIZE]
    refused = card.run(*settings, card=RTX_4090, dry=True, exit_code=1)
    assert "step " not in refused.stdout
    advice = re.search(r"(train.accumulate=\d+) fits", refused.stderr)[1]
    card.run(*settings, advice, "data.start_size=null", card=RTX_4090, dry=True)
    assert result_of(folder)["cuda_graph"]


def test_a_resume_keeps_the_accumulate_that_auto_found(card, folder):
    settings = ["model=resnet18", "train.batch_size=256", AUTO, *FULL_SIZE]
    card.run(*settings, card=T4._replace(mib=2_500), dry=True)
    found = accumulate_of(folder)
    card.run(*settings, "train.max_steps=3", card=H100, dry=True)
    assert accumulate_of(folder) == found > 1


def test_a_card_that_is_too_small_for_any_batch_says_so(card):
    settings = ["model=resnet18", "train.batch_size=8", "ops.conv=reference", *FULL_SIZE]
    refused = card.run(*settings, card=T4._replace(mib=100), dry=True, exit_code=1)
    assert "out of memory with any train.accumulate" in refused.stderr
    assert "Traceback" not in refused.stderr


@pytest.mark.parametrize(("val_images", "place"), [(256, "on the card"), (2_560, "in host memory")])
def test_validation_crops_stay_on_the_card_only_where_the_run_leaves_room(card, folder, val_images, place):
    settings = ["model=resnet18", "train.batch_size=32", "ops.conv=reference", AUTO, *FULL_SIZE]
    settings += ["data.synthetic.train_images=32", f"data.synthetic.val_images={val_images}"]
    output = card.run(*settings, card=T4._replace(mib=1_000), dry=True)
    assert f"decoded once, and kept {place}" in output.stdout
    assert "warning:" not in output.stdout + output.stderr
    assert (result_of(folder)["cuda_graph"], accumulate_of(folder)) == (True, 1)


# As if another process did, once the run has taken its second step.
TAKE_MEMORY = """
    from halfstep.engine.train_step.stepper import Stepper
    step, drop_graphs, taken = Stepper.step, Stepper.drop_graphs, []

    def take_memory():
        torch.cuda.empty_cache()
        with torch.cuda.stream(torch.cuda.Stream()):
            taken.append(torch.empty(torch.cuda.mem_get_info()[0] - {left} * 2**20, dtype=torch.uint8, device="cuda"))

    def step_and_take_memory(self, batches, lr, number=0, ema_rate=0.0):
        step(self, batches, lr, number, ema_rate)
        if number == 1:
            take_memory()

    def drop_graphs_and_take_that_too(self):
        drop_graphs(self)
        take_memory()

    Stepper.step = step_and_take_memory
    if {is_greedy}:
        Stepper.drop_graphs = drop_graphs_and_take_that_too
"""
SMALL_RUN = ("model=resnet18", "train.batch_size=128", "ema.decay=0.9", "ops.conv=reference")


@pytest.mark.parametrize("where", ["evaluation", "save"])
def test_running_out_later_costs_the_graphs_and_no_training(card, folder, where):
    settings = [*SMALL_RUN, *FULL_SIZE, "train.max_steps=3"]
    if where == "save":
        settings += ["checkpoint.every_steps=2"]
    else:
        settings += ["data.synthetic.train_images=256"]
    output = card.run(*settings, code=TAKE_MEMORY.format(left=4, is_greedy=False), card=T4, dry=True)
    assert "out of memory at step 2. Going on without CUDA graphs." in output.stdout
    assert (result_of(folder)["steps"], result_of(folder)["cuda_graph"]) == (3, False)


def test_running_out_even_without_the_graphs_saves_and_stops(card, folder):
    greedy = TAKE_MEMORY.format(left=100, is_greedy=True)
    stopped = card.run(*SMALL_RUN, *FULL_SIZE, code=greedy, card=T4, dry=True, exit_code=1)
    assert "The run is saved at step 2" in stopped.stderr
    assert "resuming from step 2" in card.run(*SMALL_RUN, *FULL_SIZE, card=T4, dry=True).stdout
    assert result_of(folder)["steps"] == 2


@pytest.mark.parametrize("captured", ["graph.GraphedStep.capture", "inference.Inference._capture"])
def test_the_graphs_stay_if_giving_up_the_validation_crops_is_enough(card, folder, captured):
    run_out_once_after_the_rehearsal = f"""
        from halfstep.engine.train_step import graph, inference
        from halfstep.engine.training.trainer import Trainer
        capture, train, captures = {captured}, Trainer.train, []

        def run_out_once(*arguments):
            captures.append(None)
            if len(captures) == 1:
                raise torch.OutOfMemoryError()
            capture(*arguments)
            print("captured again")

        def train_short_of_memory(self):
            {captured} = run_out_once
            return train(self)

        Trainer.train = train_short_of_memory
    """
    settings = ["model=resnet18", "train.batch_size=8", "ops.conv=reference", *FULL_SIZE]
    settings += ["data.synthetic.train_images=8", "data.synthetic.val_images=8"]
    output = card.run(*settings, network="basic", code=run_out_once_after_the_rehearsal, dry=True)
    assert "Validation is streamed from now on" in output.stdout
    assert "captured again" in output.stdout
    assert result_of(folder)["cuda_graph"]


def test_a_timm_resnet_reaches_its_last_size_with_the_kernels_that_were_rehearsed(card):
    say_each_timing = """
        from halfstep.ops.fusion import plans

        def timed(conv, shapes, x, training):
            print(f"timed at {2 * x.shape[2]} px for {'training' if training else 'evaluation'}")
            return {}

        plans.timed = timed
    """
    settings = ["model=timm", "model.arch=resnet26d", "train.batch_size=8", *FULL_SIZE, "data.synthetic.val_images=8"]
    output = card.run(*settings, "data.start_size=192", "data.rise_epochs=[1,2]", code=say_each_timing, dry=True)
    assert re.findall(r"timed at (\d+) px for training", output.stdout) == ["224"]


def test_timms_resnet50d_is_folded_and_replays_as_a_graph(card, folder):
    output = card.run(*FULL_SIZE, "model=timm", "model.arch=resnet50d", "train.batch_size=64", dry=True)
    assert "warning:" not in (output.stdout + output.stderr).lower()
    assert "ops.fuse is timing" in output.stderr
    assert (result_of(folder)["cuda_graph"], set(result_of(folder)["backends"].values())) == (True, {"triton"})

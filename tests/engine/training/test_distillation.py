import shutil

import pytest
import timm
import torch
import torch.nn.functional as F

from halfstep.engine.config.keys import updated
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.train_step.step import TrainStep
from halfstep.engine.train_step.teacher import Teacher
from halfstep.models import build_model
from halfstep.ops import reference
from tests.support.runs import COLOURS, checkpoint_of, halfstep, random_batch, result_of, train
from tests.support.steps import make_train_step
from tests.support.weights import named, random_state, saved, timm_folder

pytestmark = pytest.mark.usefixtures("small_resnet")


def plain_distillation(logits, teacher_logits, temperature):
    student, teacher = ((each / temperature).log_softmax(1) for each in (logits, teacher_logits))
    return temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


@pytest.mark.parametrize("temperature", [1.0, 4.0])
@pytest.mark.parametrize("path", ["fused", "reference"])
def test_the_loss_and_its_gradient_are_plain_pytorchs_in_fp64(device, path, temperature):
    torch.manual_seed(0)
    logits, taught = 3 * torch.randn(2, 6, 37, dtype=torch.float64, device=device)
    taught[0, 0] = -1e4  # a class that the teacher rules out
    criterion = make_train_step(f"ops={path}", "train.loss=bce", device=device).criterion
    ours, theirs = (logits.clone().requires_grad_() for _ in range(2))
    losses = criterion.distilled(ours, taught, temperature), plain_distillation(theirs, taught, temperature)
    sum(losses).backward()
    torch.testing.assert_close(losses[0], losses[1], rtol=1e-12, atol=0)
    torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-10, atol=1e-14)


def test_the_teacher_sees_the_mixed_batch_with_its_own_statistics_and_shares_the_loss():
    settings = [
        "precision=fp32",
        "augment.mixup=1",
        "distill.teacher=x",
        "distill.weight=0.25",
        "distill.temperature=2",
    ]
    alone, network = make_train_step(*settings), build_model("resnet18", 10)
    network.load_state_dict(random_state(classes=10))
    its_config = updated(alone.config, {"data.mean": [0.5, 0.4, 0.3], "data.std": [0.1, 0.2, 0.3]})
    taught = TrainStep(alone.config, 10, alone.world, teacher=Teacher(network, alone.ops, its_config, ""))
    batch, mix = random_batch("cpu"), torch.tensor([0.75, 0.75, 0, 0, 0, 0])

    mean, std = 255 * torch.tensor(its_config.data.mean), 255 * torch.tensor(its_config.data.std)
    teacher_logits = network(reference.normalize_images(batch.pixels, mean, std, mix[1:]))
    distilled = plain_distillation(alone.model(alone.normalize(batch.pixels, mix[1:])), teacher_logits, 2)
    expected = 0.75 * alone.objective(*batch, mix)[0] + 0.25 * distilled
    torch.testing.assert_close(taught.objective.train()(*batch, mix)[0], expected)
    assert not network.training


def test_a_student_learns_a_teachers_classes_by_name_and_not_the_labels(tiny, tmp_path, folder, capsys):
    state = random_state(classes=4)
    state["fc.weight"].zero_()
    state["fc.bias"] = torch.tensor([9.0, 5.0, 0.0, 0.0])  # of the data's classes it always says red
    teacher = named(state, tmp_path / "teacher.pt", ["violet", "red", "blue", "green"])
    train(*tiny, f"distill.teacher='{teacher}'", "distill.weight=1", "optim.lr=0.1", "audit.at_start=true")
    assert checkpoint_of(folder)["model"]["fc.bias"].argmax() == list(COLOURS).index("red")
    assert result_of(folder)["correct1"] == 4  # the red ones
    assert "learns from the resnet18 in" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("classes", "message"), [(["blue", "green", "rot"], "no output of its own for the classes red"), (None, "not name")]
)
def test_a_teacher_of_other_classes_stops_the_run(tiny, tmp_path, classes, message):
    path = tmp_path / "teacher.pt"
    teacher = named(random_state(), path, classes) if classes else saved(random_state(), path)
    with pytest.raises(UserError, match=message):
        train(*tiny, f"distill.teacher='{teacher}'", "run.dry=true")


def test_its_settings_need_a_teacher(tiny):
    with pytest.raises(UserError, match=r"Add distill\.teacher"):
        train(*tiny, "distill.temperature=2")


def test_a_resume_needs_the_same_teacher_wherever_it_is(tiny, tmp_path, folder):
    teacher = named(random_state(), tmp_path / "teacher.pt")
    train(*tiny, f"distill.teacher='{teacher}'", f"run.dir='{tmp_path}/whole'")
    train(*tiny, f"distill.teacher='{teacher}'", "train.max_steps=3")
    moved = shutil.move(teacher, tmp_path / "moved.pt")
    named(random_state(seed=2), teacher)
    renamed = named(random_state(), tmp_path / "renamed.pt", list(COLOURS)[::-1])
    for other in (f"'{teacher}'", f"'{renamed}'", "null"):
        with pytest.raises(UserError, match="holds a run with the teacher that"):
            train(*tiny, f"distill.teacher={other}")
    train(*tiny, f"distill.teacher='{moved}'")
    torch.testing.assert_close(*(checkpoint_of(each)["model"] for each in (folder, tmp_path / "whole")), rtol=0, atol=0)


def test_images_that_the_teacher_was_trained_on_are_not_scored(tiny, root, tmp_path):
    other = shutil.copytree(root, tmp_path / "other")
    shutil.move(other / "val/red/red0.jpg", other / "train/red/moved.jpg")
    train(*tiny, f"data.root='{other}'", f"run.dir='{tmp_path}/teacher'", "train.max_steps=1")
    settings = [*tiny, f"distill.teacher='{tmp_path}/teacher'"]
    assert [train(*settings, f"train.max_steps={steps}")["val_images"] for steps in (1, 2)] == [12, 12]


@pytest.mark.sweep
@pytest.mark.usefixtures("small_resnet_everywhere")
def test_two_ranks_learn_from_one_of_timms_models(tiny, tmp_path, folder):
    state = timm.create_model("test_efficientnet", num_classes=3).state_dict()
    teacher = timm_folder(tmp_path / "teacher", state, architecture="test_efficientnet", label_names=list(COLOURS))
    output = halfstep(*tiny, f"distill.teacher='{teacher}'", "train.max_steps=2", ranks=2)
    assert "timm/test_efficientnet" in output.stdout
    assert result_of(folder)["steps"] == 2

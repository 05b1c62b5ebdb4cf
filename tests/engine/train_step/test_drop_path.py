import pytest
import torch

from halfstep.engine.runtime.distributed import DistributedContext
from halfstep.engine.train_step.drop_path import DropPath
from halfstep.engine.training.divergence import first_non_finite
from halfstep.models import build_model
from tests.support.bottlenecks import small_network
from tests.support.runs import random_batch
from tests.support.steps import make_train_step

CPU = torch.device("cpu")


def drawn(model, images, *, seed=0, step=3, ranks=1, accumulate=1):
    """The factors of a whole global batch, as (blocks after the first, images)."""
    each, parts = images // (ranks * accumulate), []
    for rank in range(ranks):
        drop_path = DropPath(model, 0.4, seed, accumulate, each, DistributedContext(CPU, rank, ranks))
        drop_path.draw(step)
        parts += drop_path.table[:, :, :each]
    return torch.cat(parts, 1)


@pytest.mark.parametrize("name", ["resnet18", pytest.param("resnet50", marks=pytest.mark.sweep)])
def test_chances_outputs_and_gradients_are_timms(name, monkeypatch):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    theirs = timm.create_model(name, num_classes=7, drop_path_rate=0.4, zero_init_last=False).double()
    ours = build_model(name, 7).double()
    ours.load_state_dict(theirs.state_dict())
    chances = torch.tensor([each.drop_prob for each in theirs.modules() if isinstance(each, timm.layers.DropPath)])
    many = drawn(ours, 20_000)
    torch.testing.assert_close((many == 0).float().mean(1), chances, rtol=0, atol=0.012)
    torch.testing.assert_close(many.amax(1), 1 / (1 - chances))

    keep, images = many[:, :4], torch.randn(4, 3, 40, 40, dtype=torch.float64)
    assert not keep.all()
    masks = iter(keep != 0)
    monkeypatch.setattr(torch.Tensor, "bernoulli_", lambda self, _: self.copy_(next(masks).view_as(self)))
    results = []
    with ours.dropping_paths(keep):
        for model in (ours, theirs):
            (logits := model(images)).square().sum().backward()
            grads = {name: weight.grad / weight.grad.norm() for name, weight in model.named_parameters()}
            results.append([logits, grads, dict(model.named_buffers()), model.eval()(images)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)  # our factors are fp32


def test_masks_depend_on_the_seed_the_step_and_the_position_alone():
    model = small_network(fused=False)
    state, whole = torch.get_rng_state(), drawn(model, 30)
    for ranks, accumulate in [(2, 1), (1, 3), (3, 2)]:
        assert torch.equal(drawn(model, 30, ranks=ranks, accumulate=accumulate), whole)
    assert not torch.equal(drawn(model, 30, step=4), whole)
    assert not torch.equal(drawn(model, 30, seed=1), whole)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_accumulated_batch_gets_its_masks_and_nothing_else_does(small_resnet):
    train_step, seen = make_train_step("model.drop_path=0.4", "train.batch_size=10", "train.accumulate=2"), []
    model, batch = train_step.model, random_batch("cpu", 5)
    model.layer4[0].bn2.register_forward_pre_hook(
        lambda _, inputs: seen.extend(each for each in inputs[2:] if each is not None)
    )
    train_step.step([batch, batch], 0.1, 3)
    assert torch.equal(torch.cat(seen), drawn(model, 10, seed=train_step.config.seed)[-1])
    assert first_non_finite(train_step, batch, backward=True) is None
    assert len(seen) == 2
    assert list(model.state_dict()) == list(make_train_step().model.state_dict())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_frozen_backbone_drops_nothing(small_resnext, frozen):
    settings = ["ops.conv=fused", *["model.freeze_backbone=true", "model.weights=unread"] * frozen]
    steps = [make_train_step(*settings, f"model.drop_path={rate}") for rate in (0, 0.9)]
    for train_step in steps:
        train_step.step([random_batch("cpu")], 0.1)
    assert torch.equal(*(train_step.model.fc.weight for train_step in steps)) == frozen

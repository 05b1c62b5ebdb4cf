"""A ResNet inside the checkpoints of other trainers."""

import pytest
import torch

from halfstep.engine.runtime.errors import UserError
from halfstep.engine.weights import open_weights
from halfstep.models.imagenet import SYNSETS, english_name
from tests.engine.evaluation.test_evaluation import evaluate
from tests.engine.weights.test_weights import CLASSES, prefixed, same_values, start_from
from tests.scripts.test_predict import answers
from tests.support.runs import train
from tests.support.weights import classes_file, random_state, saved

WIDTH = 64  # of the small ResNet's features

pytestmark = pytest.mark.usefixtures("small_resnet")


def trunk(state, prefix=""):
    return {prefix + key: value for key, value in state.items() if not key.startswith("fc.")}


def head(state, name):
    return {f"{name}.weight": state["fc.weight"], f"{name}.bias": state["fc.bias"]}


def linear(name, inputs, outputs):
    return prefixed(torch.nn.Linear(inputs, outputs).state_dict(), f"{name}.")


def numbered(state, prefix=""):
    numbers = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
    return {f"{prefix}{numbers[key.split('.')[0]]}.{key.split('.', 1)[1]}": v for key, v in trunk(state).items()}


def mmpretrain(state):
    return trunk(state, "backbone.") | head(state, "head.fc")


def vissl(state, heads):
    model = {"trunk": trunk(state, "_feature_blocks."), "heads": heads}
    return {"classy_state_dict": {"base_model": {"model": model}}}


def opened(content, folder, **options):
    return open_weights(saved(content, folder / "weights.pth"), **options)


WITH_CLASSIFIER = {
    "lightning": (
        lambda s: {"state_dict": prefixed(s, "model.") | {"criterion.weight": torch.ones(3)}},
        "took state_dict.model.*; left state_dict.criterion.weight",
    ),
    "mmpretrain": (
        lambda s: {"state_dict": mmpretrain(s)},
        "took state_dict.backbone.* and state_dict.head.fc.*; left no keys",
    ),
    "subclass": (lambda s: s | {"loss.pos_weight": torch.ones(3)}, "took the ResNet; left loss.pos_weight"),
    "dropout in fc": (lambda s: trunk(s) | head(s, "fc.1"), "took the ResNet and fc.1.*; left no keys"),
    "sequential": (lambda s: numbered(s, "features.") | head(s, "out"), "took features.* and out.*; left no keys"),
    "two entries": (
        lambda s: {"encoder": trunk(s, "module."), "linear": head(s, "module"), "optimizer": [{"m": torch.ones(2)}]},
        "took encoder.* and linear.*; left optimizer.*",
    ),
    "tuple": (lambda s: (s, 7), ""),
    "second head": (lambda s: prefixed(s, "net.") | linear("domain", WIDTH, 2), "took net.*; left domain.*"),
    "numbered decoder": (
        lambda s: prefixed(s, "net.") | {"up.4.0.conv1.weight": torch.ones(1, 1, 3, 3)},
        "took net.*; left up.*",
    ),
    "vissl": (lambda s: vissl(s, head(s, "0.clf.0")), "heads.0.clf.0.*; left no keys"),
}


@pytest.mark.parametrize(("wrap", "remark"), WITH_CLASSIFIER.values(), ids=WITH_CLASSIFIER)
def test_the_resnet_and_its_classifier_are_found(tmp_path, wrap, remark):
    weights = opened(wrap(state := random_state()), tmp_path)
    assert same_values(weights.state, state)
    assert weights.remark.endswith(remark)
    assert bool(weights.remark) == bool(remark)


WITHOUT_CLASSIFIER = {
    "moco v2": lambda s: (
        trunk(s, "module.q.") | linear("module.q.fc.0", WIDTH, WIDTH) | linear("module.q.fc.2", WIDTH, 8)
    ),
    "mlp": lambda s: trunk(s) | linear("fc.0", WIDTH, 16) | linear("fc.2", 16, 3),
    "linear projector": lambda s: trunk(s, "encoder.") | linear("projector", WIDTH, 3),
    "linear neck": lambda s: mmpretrain(s) | linear("reduce", WIDTH, WIDTH),
    "norm before the head": lambda s: mmpretrain(s) | prefixed(torch.nn.BatchNorm1d(WIDTH).state_dict(), "head.bn."),
    "gem pooling": lambda s: s | {"avgpool.p": torch.ones(1)},
    "cosine head": lambda s: trunk(s, "backbone.") | {"head.weight": s["fc.weight"]},
    "head on fc": lambda s: prefixed(s, "backbone.") | linear("classifier", 3, 2),
    "unused fc": lambda s: trunk(s, "net.") | linear("net.fc", WIDTH, 1000) | head(s, "head"),
    "fastai": lambda s: {"model": numbered(s, "0.") | linear("1.4", 2 * WIDTH, 16) | linear("1.8", 16, 3)},
    "vissl": lambda s: vissl(s, linear("0.clf.0", WIDTH, WIDTH) | linear("1.clf.0", WIDTH, 8)),
    "a head outside the model's entry": lambda s: {"model": trunk(s), "probe": head(s, "fc")},
}


@pytest.mark.parametrize("wrap", WITHOUT_CLASSIFIER.values(), ids=WITHOUT_CLASSIFIER)
def test_a_head_that_may_compute_something_else_is_left(tmp_path, wrap):
    source = saved(wrap(state := random_state()), tmp_path / "weights.pth")
    loaded, fresh, line = start_from(source, CLASSES)
    assert same_values(loaded, trunk(state))
    assert torch.equal(loaded["fc.weight"], fresh)
    assert "; left " in line
    with pytest.raises(UserError, match=r"(?s); left .* has no classifier.*Fine-tune"):
        open_weights(source).require_classifier()


@pytest.mark.parametrize(
    ("wrap", "names", "prefixes"),
    [
        (
            lambda a, b: {"state_dict": prefixed(a, "module.encoder_q.") | prefixed(b, "module.encoder_k.")},
            "state_dict.encoder_q, state_dict.encoder_k",
            ("module.encoder_q.", "encoder_k"),
        ),
        (
            lambda a, b: {"student": prefixed(mmpretrain(a), "module."), "teacher": mmpretrain(b)},
            "student.backbone, teacher.backbone",
            ("student", "teacher.backbone"),
        ),
        (lambda a, b: mmpretrain(a) | prefixed(mmpretrain(b), "old."), "backbone, old.backbone", ("backbone", "old")),
        (lambda a, b: a | prefixed(b, "teacher."), "., teacher", (".", "teacher")),
    ],
    ids=["moco", "dino", "nested", "inside another"],
)
def test_several_are_named_and_a_prefix_chooses(tmp_path, wrap, names, prefixes):
    states = random_state(), random_state(seed=2)
    source = saved(wrap(*states), tmp_path / "weights.pth")
    with pytest.raises(UserError, match=rf"holds 2 ResNets: {names}\.\n.*model.weights_prefix="):
        open_weights(source)
    with pytest.raises(UserError, match=f"no ResNet under enc.*one of: {names}"):
        open_weights(source, prefix="enc")
    for prefix, state in zip(prefixes, states, strict=True):
        assert same_values(open_weights(source, prefix=prefix).state, state)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: {"teacher": b, "model": a},
        lambda a, b: {"state_dict": b, "model": a},
        lambda a, b: {"best": a, "model": a},
        lambda a, b: {"model": {"teacher": b, "state_dict": a}},
        lambda a, b: {"model": a, "head": linear("fc", 3, 2)},
        lambda a, b: {"teacher": b, "state_dict": prefixed(a, "ema.")},
    ],
)
def test_the_usual_entry_comes_first(tmp_path, wrap):
    weights = opened(wrap(state := random_state(), random_state(seed=2)), tmp_path)
    assert same_values(weights.state, state)
    assert "; left " in weights.remark


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: {"state_dict": prefixed(a, "model.") | prefixed(b, "model_ema.module.")},
        lambda a, b: {"state_dict": mmpretrain(a) | prefixed(mmpretrain(b), "ema.")},
        lambda a, b: mmpretrain(a) | trunk(b, "backbone_ema.") | head(b, "head_ema.fc"),
        lambda a, b: {"state_dict": prefixed(a, "schema."), "callbacks": {"EMACallback": {"weights": b}}},
    ],
)
def test_an_average_is_known_by_its_name(tmp_path, wrap):
    plain, average = random_state(), random_state(seed=2)
    assert same_values(opened(wrap(plain, average), tmp_path).state, plain)
    assert same_values(opened(wrap(plain, average), tmp_path, ema=True).state, average)


def test_mmengine_and_lightning_keep_the_average_in_state_dict(tmp_path):
    plain, average = random_state(), random_state(seed=2)
    for rest in (
        {"ema_state_dict": prefixed(plain, "module.") | {"steps": torch.tensor(9)}},
        {"current_model_state": plain, "averaging_state": {}},
    ):
        assert same_values(opened({"state_dict": average, **rest}, tmp_path, ema=True).state, average)


def test_a_change_inside_the_trunk_is_still_refused(tmp_path):
    for key in ("layer2.0.se.fc1.weight", "maxpool.1.filt", "relu.weight", "layer5.0.conv1.weight"):
        with pytest.raises(UserError, match=f"unexpected: {key}"):
            opened(mmpretrain(random_state()) | {f"backbone.{key}": torch.ones(1)}, tmp_path)
    with pytest.raises(UserError, match="fit none of halfstep's models"):
        opened({"model": linear("features.0", 2, 2)}, tmp_path)


def test_a_checkpoint_that_holds_itself_is_read(tmp_path):
    content = {"model": (state := random_state())}
    content["parent"] = content
    assert same_values(opened(content, tmp_path).state, state)


def test_openmmlabs_class_names_are_followed(tmp_path):
    imagenet = [f"{english_name(synset)}, or so" for synset in SYNSETS]
    for meta, count, classes in (
        ({"CLASSES": ["red", "blue", "green"]}, 3, ["red", "blue", "green"]),
        ({"dataset_meta": {"classes": tuple(imagenet)}}, 1000, list(SYNSETS)),
        ({"dataset_meta": {"classes": imagenet[::-1]}}, 1000, imagenet[::-1]),
        ({"dataset_meta": {"classes": imagenet}}, 3, None),
    ):
        content = {"meta": meta, "state_dict": mmpretrain(random_state(classes=count))}
        assert opened(content, tmp_path).classes == classes


@pytest.mark.parametrize(
    ("entries", "classes"),
    [
        ({"class_to_idx": {"10": 1, "2": 2, "1": 0}, "classes": ["a", "b", "c"]}, ["1", "10", "2"]),
        ({"idx_to_class": {2: "c", 0: "b", 1: "a"}}, ["b", "a", "c"]),
        ({"class_names": ("b", "a", "c"), "classes": 3, "arch": "resnet18"}, ["b", "a", "c"]),
        ({"class_to_idx": {"a": 1, "b": 2, "c": 3}, "classes": ["a", "b"], "meta": 1}, None),
    ],
)
def test_class_names_beside_the_tensors_are_followed(entries, classes, tmp_path):
    assert opened({"state_dict": random_state(classes=3)} | entries, tmp_path).classes == classes


def test_openmmlabs_caffe_stride_is_refused(small_resnext, tmp_path):
    content = {"meta": {"cfg": "backbone=dict(style='caffe')"}, "state_dict": mmpretrain(random_state())}
    with pytest.raises(UserError, match="strides in the 1×1"):
        opened(content, tmp_path)


def test_every_command_takes_the_prefix_and_says_what_it_left(tiny, photos, tmp_path, capsys):
    teacher, photo = random_state(seed=2), photos / "val/red/red0.jpg"
    both = saved({"student": mmpretrain(random_state()), "teacher": mmpretrain(teacher)}, tmp_path / "both.pth")
    alone, remark = (
        saved(teacher, tmp_path / "alone.pth"),
        "took teacher.backbone.* and teacher.head.fc.*; left student.*",
    )
    data = ("data=folder", f"data.root='{photos}'", "data.image_size=24", "precision=fp32")
    data += (f"model.classes='{classes_file(tmp_path, CLASSES)}'",)
    expected = evaluate(alone, tmp_path / "alone", *data)["loss"]
    assert evaluate(both, tmp_path / "both", *data, "model.weights_prefix=teacher")["loss"] == expected
    assert remark in capsys.readouterr().out
    train(*tiny, f"model.weights='{both}'", "model.weights_prefix=teacher", "train.max_steps=1")
    assert remark in capsys.readouterr().out
    assert answers(capsys, both, photo, "--weights-prefix=teacher") == answers(capsys, alone, photo)
    with pytest.raises(UserError, match=r"--weights-prefix student\.backbone"):
        answers(capsys, both, photo)

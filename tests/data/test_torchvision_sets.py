"""`data=torchvision`, on small stand-ins in each set's own format."""

import hashlib
import json
import pickle
import struct

import numpy as np
import pytest
from scipy.io import savemat
from torchvision import datasets

from halfstep import engine
from halfstep.data.errors import DataError
from halfstep.data.images.decode import decode
from halfstep.data.indexing import scanner
from halfstep.data.readers import open_index
from halfstep.data.readers.settings import Reading
from halfstep.engine.config.cli import load_config
from halfstep.engine.evaluation import evaluate
from halfstep.models.resnet import ARCHITECTURES, Architecture
from halfstep.scripts import check_data, export, pack, predict
from tests.support.layouts import encode, write
from tests.support.runs import tiny_run

NAMES = ["yak", "ant", "bee"]
SIZES = {"train": 24, "val": 3, "test": 6}


def picture(number, side=32):
    """Its class is its number modulo 3, and shows as its colour."""
    pixels = np.random.default_rng(number).integers(0, 60, (side, side, 3), np.uint8)
    pixels[..., number % 3] += 180
    return pixels


def numbers(split):
    start = 300 * list(SIZES).index(split)
    return range(start, start + SIZES[split])


def photo(number):
    return encode(picture(number), "PNG")


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def cifar10(root, patch):
    def batch(split):
        pixels = np.stack([picture(n).transpose(2, 0, 1).ravel() for n in numbers(split)])
        return pickle.dumps({"data": pixels, "labels": [n % 3 for n in numbers(split)]})

    meta = pickle.dumps({"label_names": NAMES})
    folder = write(root / "cifar-10-batches-py", {"one": batch("train"), "two": batch("test"), "batches.meta": meta})
    patch.setattr(datasets.CIFAR10, "train_list", [["one", md5(folder / "one")]])
    patch.setattr(datasets.CIFAR10, "test_list", [["two", md5(folder / "two")]])
    patch.setitem(datasets.CIFAR10.meta, "md5", md5(folder / "batches.meta"))
    return datasets.CIFAR10(root), datasets.CIFAR10(root, train=False)


def fashion_mnist(root, patch):
    for split, prefix in (("train", "train"), ("test", "t10k")):
        count, pixels = SIZES[split], b"".join(picture(n, 28)[..., 0].tobytes() for n in numbers(split))
        files = {f"{prefix}-images-idx3-ubyte": struct.pack(">4i", 2051, count, 28, 28) + pixels}
        files[f"{prefix}-labels-idx1-ubyte"] = struct.pack(">2i", 2049, count) + bytes(n % 3 for n in numbers(split))
        write(root / "FashionMNIST/raw", files)
    return datasets.FashionMNIST(root), datasets.FashionMNIST(root, train=False)


def food101(root, patch):
    for split in ("train", "test"):
        listed = {name: [f"{name}/{n}" for n in numbers(split) if NAMES[n % 3] == name] for name in NAMES}
        write(root / "food-101", {f"meta/{split}.json": json.dumps(listed)})
        write(root / "food-101/images", {f"{NAMES[n % 3]}/{n}.jpg": photo(n) for n in numbers(split)})
    return datasets.Food101(root), datasets.Food101(root, "test")


def oxford_iiit_pet(root, patch):
    for split, name in (("train", "trainval"), ("test", "test")):
        lines = "".join(f"{NAMES[n % 3]}_{n} {n % 3 + 1} 1 1\n" for n in numbers(split))
        write(root / "oxford-iiit-pet", {f"annotations/{name}.txt": lines})
        write(root / "oxford-iiit-pet/images", {f"{NAMES[n % 3]}_{n}.jpg": photo(n) for n in numbers(split)})
    return datasets.OxfordIIITPet(root), datasets.OxfordIIITPet(root, "test")


def flowers102(root, patch):
    folder = root / "flowers-102"
    write(folder / "jpg", {f"image_{n + 1:05}.jpg": photo(n) for split in SIZES for n in numbers(split)})
    savemat(folder / "imagelabels.mat", {"labels": np.arange(900) % 3 + 1})
    keys = zip(("trnid", "valid", "tstid"), SIZES, strict=True)
    savemat(folder / "setid.mat", {key: np.array(numbers(split)) + 1 for key, split in keys})
    for key, name in (("label", "imagelabels.mat"), ("setid", "setid.mat")):
        patch.setitem(datasets.Flowers102._file_dict, key, (name, md5(folder / name)))
    return datasets.Flowers102(root), datasets.Flowers102(root, "val")


def fgvc_aircraft(root, patch):
    folder = write(root / "fgvc-aircraft-2013b/data", {"variants.txt": "\n".join(NAMES)})
    for split in SIZES:
        write(folder, {f"images_variant_{split}.txt": "".join(f"{n} {NAMES[n % 3]}\n" for n in numbers(split))})
        write(folder / "images", {f"{n}.jpg": photo(n) for n in numbers(split)})
    return datasets.FGVCAircraft(root, "train"), datasets.FGVCAircraft(root, "val")


def places365(root, patch):
    write(root, {"categories.txt": "".join(f"/{name[0]}/{name} {n}\n" for n, name in enumerate(NAMES))})
    patch.setattr(datasets.Places365, "_CATEGORIES_META", ("categories.txt", md5(root / "categories.txt")))
    for split, name, folder in (("train", "train-standard", "data_256_standard"), ("val", "val", "val_256")):
        write(root, {f"{name}.txt": "".join(f"/{n}.jpg {n % 3}\n" for n in numbers(split))})
        write(root / folder, {f"{n}.jpg": photo(n) for n in numbers(split)})
        patch.setitem(datasets.Places365._FILE_LIST_META, name, (f"{name}.txt", md5(root / f"{name}.txt")))
    return datasets.Places365(root, small=True), datasets.Places365(root, "val", small=True)


@pytest.mark.parametrize(
    "make", [cifar10, fashion_mnist, food101, oxford_iiit_pet, flowers102, fgvc_aircraft, places365]
)
def test_a_set_has_torchvisions_pixels_and_classes_and_is_indexed_once(make, tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "CLOCK_TICK_SECONDS", 0)
    root, reading = tmp_path / "sets", Reading(dataset=make.__name__)
    theirs, files = make(root, monkeypatch), set(root.rglob("*"))
    built = open_index(root, reading, cache=tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setattr(type(theirs[0]), "__init__", None)
        index = open_index(root, reading, cache=tmp_path / "cache")
    assert (index.classes, index.layout, set(root.rglob("*"))) == (built.classes, built.layout, files)
    for split, dataset in zip((index.train, index.val), theirs, strict=True):
        assert split.labels.tolist() == [label for _, label in dataset]
        for sample, (image, _) in enumerate(dataset):
            np.testing.assert_array_equal(decode(split.read(sample)), image.convert("RGB"))
    numbered = getattr(theirs[0], "class_to_idx", None)
    assert index.classes == (sorted(numbered, key=numbered.get) if numbered else theirs[0].classes)


def test_val_split_chooses_among_a_sets_splits(tmp_path, monkeypatch):
    fgvc_aircraft(tmp_path, monkeypatch)
    cifar10(tmp_path, monkeypatch)
    assert len(open_index(tmp_path, Reading(dataset="FGVCAircraft", val_split="test"), cache=tmp_path / ".c").val) == 6
    assert (
        "val: torchvision's cifar-10 (its test split)"
        in open_index(tmp_path, Reading(dataset="cifar-10"), cache=tmp_path / ".c").layout
    )
    with pytest.raises(DataError, match="no split called val"):
        open_index(tmp_path, Reading(dataset="CIFAR10", val_split="val"), cache=tmp_path / ".c")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CIFAR11", "has no CIFAR11"),
        ("ImageNet", "Use data=imagenet"),
        ("Food101", r"cannot read Food101 in .*\n.*Leave data\.root unset"),
        ("CocoDetection", "as images with one class each"),
    ],
)
def test_a_set_that_cannot_be_read_is_refused(name, message, tmp_path):
    with pytest.raises(DataError, match=message):
        open_index(tmp_path, Reading(dataset=name), cache=tmp_path / ".cache")


def test_with_no_root_a_set_is_downloaded_into_the_cache(tmp_path, monkeypatch, small_resnet):
    def download(dataset):
        with monkeypatch.context() as patch:
            patch.setattr(datasets.Food101, "_download", None)
            food101(tmp_path / "torchvision", patch)

    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    monkeypatch.setattr(datasets.Food101, "_download", download)
    settings = [each for each in tiny_run("", tmp_path / "run") if not each.startswith(("data=", "data.root"))]
    result = engine.train([*settings, "data=torchvision", "data.dataset=Food101", "train.max_steps=1"])
    assert (result["train_images"], result["val_images"]) == (24, 6)


def test_a_run_on_a_set_evaluates_predicts_exports_and_packs(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(ARCHITECTURES, "resnet18", Architecture((1, 1, 1, 1), bottleneck=False))  # torchvision's widths
    root, run = tmp_path / "sets", tmp_path / "run"
    cifar10(root, monkeypatch)
    settings = [each for each in tiny_run(root, run) if each != "data=folder"]
    trained = engine.train(
        [*settings, "data=torchvision", "data.dataset=CIFAR10", "data.workers=1", "train.max_steps=1", "precision=fp32"]
    )
    assert (trained["train_images"], trained["val_images"]) == (24, 6)

    assert check_data.main([str(root), "--dataset", "CIFAR10", "--workers", "1"]) == 0
    assert pack.main([str(root), str(tmp_path / "packed"), "--dataset", "CIFAR10", "--workers", "1"]) == 0
    moved = root.rename(tmp_path / "moved")
    root.symlink_to(moved)
    for number, place in enumerate([[], [f"data.root='{moved}'"], [f"data.root='{tmp_path}/packed'"]]):
        overrides = [
            "mode=eval",
            f"model.weights='{run}/checkpoints/last.pt'",
            f"run.dir='{tmp_path}/{number}'",
            *place,
        ]
        scored = evaluate(load_config(overrides), overrides)
        assert (scored["val_images"], scored["loss"]) == (6, pytest.approx(trained["loss"], rel=1e-3))

    capsys.readouterr()
    predict.main([str(run), str(write(tmp_path, {"a.png": photo(1)}) / "a.png")])
    printed = capsys.readouterr().out
    assert all(name in printed for name in NAMES)
    export.main([str(run), "--output", str(tmp_path / "out")])
    assert json.loads((tmp_path / "out/config.json").read_text())["label_names"] == NAMES

import gzip
import os
import unicodedata

import numpy as np
import pytest

from halfstep.data.batches import EvalImages
from halfstep.data.errors import DataError
from halfstep.data.indexing.scanner import walk
from halfstep.data.pack.pack import pack
from halfstep.data.readers import open_index
from halfstep.data.sampler import Request
from tests.support import layouts
from tests.support.layouts import DATA, EXPECTED, LAYOUTS, SYNSETS, contents, flat, in_folders, tar, write

every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
PETS = {"train/cat/1.jpg": "c1", "train/dog/2.jpg": "d2", "val/dog/3.jpg": "d3"}


@every_layout
def test_every_layout_gives_the_same_classes_labels_and_bytes(layout, index_of, tmp_path):
    index = index_of(layout(DATA))
    assert (index.layout, index.classes) == (LAYOUTS[layout], SYNSETS)
    assert {split: contents(index, split) for split in DATA} == EXPECTED
    assert index.train.labels.dtype == np.int64
    assert {str(file.relative_to(tmp_path / "set")) for file in tmp_path.glob("set/**/*.*")} == set(layout(DATA))


@every_layout
def test_evaluation_matches_labels_to_the_checkpoints_classes_by_name(layout, index_of):
    index = index_of(layout(DATA), need=("val",), classes=["n09999999", *SYNSETS[::-1]])
    assert index.train is None
    assert contents(index, "val") == EXPECTED["val"]


def test_every_layout_gives_the_same_validation_batch(tmp_path):
    roots = [write(tmp_path / layout.__name__, layout(DATA)) for layout in LAYOUTS]
    parquet = write(tmp_path / "parquet", layouts.parquet(DATA))
    pack(open_index(parquet, cache=tmp_path, allow_parquet=True), tmp_path / "packed")
    batches = []
    for root in (*roots, tmp_path / "packed"):
        val = open_index(root, cache=tmp_path).val
        pixels, labels = EvalImages(val, 24, 28).load(Request(list(range(len(val))), [])).batch
        batches.append(sorted(zip(labels.tolist(), pixels.flatten(1).tolist(), strict=True)))
    assert len(batches[0]) == 10
    assert all(batch == batches[0] for batch in batches)


@pytest.mark.parametrize("images", ["one per class", pytest.param("all 50000", marks=pytest.mark.sweep)])
def test_validation_labels_are_right_by_the_devkit_and_by_kaggle(images, test_data, tmp_path):
    labels = test_data / "imagenet-labels"
    truth = (labels / "imagenet_2012_validation_synset_labels.txt").read_text().split()
    classes = [line.split()[0] for line in (labels / "synset_words.txt").read_text().splitlines()]
    positions = range(50_000) if images == "all 50000" else np.sort(np.unique(truth, return_index=True)[1])
    names, truth = [f"ILSVRC2012_val_{n + 1:08d}.JPEG" for n in positions], [truth[n] for n in positions]
    kaggle = write(tmp_path / "kaggle", {"LOC_val_solution.csv": layouts.solution_csv(zip(names, truth, strict=True))})
    (folder := kaggle / "ILSVRC/Data/CLS-LOC/val").mkdir(parents=True)
    for name in names:
        os.link(kaggle / "LOC_val_solution.csv", folder / name)  # far quicker than making files
    parts = ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")
    devkit = tar({f"ILSVRC2012_devkit_t12/data/{part}": (labels / part).read_bytes() for part in parts}, "w:gz")
    official = write(tmp_path / "official", {"ILSVRC2012_devkit_t12.tar.gz": devkit})
    (official / "val").symlink_to(folder)

    for root, route in ((official, "the devkit"), (kaggle, "LOC_val_solution.csv")):
        index = open_index(root, cache=tmp_path / "cache", need=("val",))
        assert index.layout.endswith(route)
        assert (index.classes, index.val.labels[0]) == (classes, 65)
        assert [classes[label] for label in index.val.labels] == truth


def test_the_train_tar_has_the_order_of_its_unpacked_folders(tmp_path):
    roots = [write(tmp_path / f.__name__, f(DATA)) for f in (layouts.official_tars, layouts.class_folders)]
    packed, unpacked = (open_index(root, cache=tmp_path).train for root in roots)
    assert list(map(packed.read, range(15))) == list(map(unpacked.read, range(15)))
    assert packed.name(0) == f"{roots[0]}/ILSVRC2012_img_train.tar:n01440764.tar/n01440764_10.JPEG"


def test_evaluation_does_not_touch_the_train_tar(index_of):
    files = layouts.official_tars(DATA) | {"ILSVRC2012_img_train.tar": "still downloading"}
    assert contents(index_of(files, need=("val",), classes=SYNSETS), "val") == EXPECTED["val"]


@pytest.mark.parametrize("inside", ["ILSVRC", "ILSVRC/Data/CLS-LOC", "ILSVRC/Data/CLS-LOC/val"])
def test_the_root_may_be_inside_kaggles_tree(inside, tmp_path):
    root = write(tmp_path / "set", layouts.kaggle(DATA)) / inside
    assert contents(open_index(root, cache=tmp_path, need=("val",)), "val") == EXPECTED["val"]


def test_a_half_sorted_validation_folder_with_images_missing_keeps_its_labels(index_of):
    files = in_folders(DATA["val"][1:4], "val") | flat(DATA["val"][5:], "val") | layouts.devkit_files(DATA)
    expected = sorted(sample[1:] for sample in DATA["val"][1:4] + DATA["val"][5:])
    assert contents(index_of(files, need=("val",)), "val") == expected


def test_validation_images_that_were_copied_into_classes_count_once(index_of):
    files = in_folders(DATA["val"][:4], "val") | flat(DATA["val"], "val") | layouts.devkit_files(DATA)
    assert contents(index_of(files, need=("val",)), "val") == EXPECTED["val"]


def test_splits_may_have_been_moved_out_of_kaggles_tree(index_of):
    index = index_of(
        {
            name.replace("ILSVRC/Data/CLS-LOC/", "", "/test/" not in name): content
            for name, content in layouts.kaggle(DATA).items()
        }
    )
    assert {split: contents(index, split) for split in DATA} == EXPECTED


@pytest.mark.parametrize(
    "images", [flat(DATA["val"], "."), {"Validation/ILSVRC2012_img_val.tar": tar(flat(DATA["val"], "."))}]
)
def test_the_devkit_is_found_among_the_images_or_above_them(images, index_of):
    files = images | {"ILSVRC2012_devkit_t12.tar.gz": tar(layouts.devkit_files(DATA), "w:gz")}
    assert contents(index_of(files, need=("val",)), "val") == EXPECTED["val"]


@pytest.mark.parametrize(("train", "val"), [("Train", "VALID"), ("training", "Validation"), ("train_set", "val_set")])
def test_splits_go_by_the_names_that_people_use(train, val, index_of):
    index = index_of(in_folders(DATA["train"], train) | in_folders(DATA["val"], val))
    assert {split: contents(index, split) for split in DATA} == EXPECTED


def test_validation_may_lack_classes(index_of):
    assert index_of(PETS).val.labels.tolist() == [1]


def test_nested_and_linked_folders_are_followed_but_not_in_loops(index_of, tmp_path):
    root = write(tmp_path / "set", PETS | {"train/cat/2019/may/4.MPO": "c4"})
    (root / "train/fox").symlink_to(write(tmp_path / "elsewhere", {"5.jpg": "f5"}))
    (root / "train/dog/6.jpg").symlink_to(tmp_path / "elsewhere/5.jpg")
    (root / "train/cat/2019/again").symlink_to(root / "train/cat")
    (root / "train/everything").symlink_to(root)
    expected = [("cat", b"c1"), ("cat", b"c4"), ("dog", b"d2"), ("dog", b"f5"), ("fox", b"f5")]
    assert contents(index_of({}), "train") == expected


@pytest.mark.parametrize(
    ("once", "expected"), [(False, [".", "a", "a/deep", "b", "b/deep"]), (True, [".", "a", "a/deep"])]
)
def test_a_folder_with_two_names_is_walked_twice_unless_asked(once, expected, tmp_path):
    top = write(tmp_path / "top", {"a/deep/1.jpg": ""})
    (top / "b").symlink_to(top / "a")
    (top / "a/up").symlink_to(tmp_path)
    assert [str(folder.relative_to(top)) for folder, _ in walk(top, once=once)] == expected


def test_a_class_whose_link_is_broken_is_not_skipped(index_of, tmp_path):
    (write(tmp_path / "set", PETS) / "train/fox").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match=r"fox is a link to \S+unmounted"):
        index_of({})


JUNK = [".ipynb_checkpoints/a.jpg", "__MACOSX/cat/a.jpg", "cat/._1.jpg", "cat/@eaDir/1.jpg/thumb.jpg", "cat/Thumbs.db"]


def test_junk_is_neither_a_class_nor_an_image(index_of):
    index = index_of(PETS | {f"train/{name}": "junk" for name in JUNK})
    assert (index.classes, len(index.train)) == (["cat", "dog"], 2)


def test_junk_is_left_out_of_tars(index_of):
    junk = dict.fromkeys([*JUNK, "._n01440764.tar", "./._n01440764_1.JPEG"], "junk")
    inner = tar(junk | {"./n01440764_1.JPEG": "fish"})
    shard = tar(junk | {"a.jpg": "fish", "a.mask.png": "mask", "a.cls": "n01440764\n"})
    index = index_of({"ILSVRC2012_img_train.tar": tar(junk | {"n01440764.tar": inner}), "val/0.tar": shard}, need=())
    assert contents(index, "train") == contents(index, "val") == [("n01440764", b"fish")]


def test_what_is_left_out_of_class_folders_is_reported(index_of):
    others = ["preview.jpg", "cat/2.HEIC", "fox/3.heic", "cat/IMG_4", "cat/Thumbs.db"]
    assert index_of(PETS | {f"train/{name}": "" for name in others}, need=("train",)).layout == (
        "class folders (left out: 2 .heic, 1 outside any class, 1 without a suffix)"
    )


def test_imagenets_other_downloads_are_not_shards(index_of):
    files = layouts.official_tars(DATA) | {"ILSVRC2012_bbox_train_v2.tar.gz": gzip.compress(SHARD)}
    del files["ILSVRC2012_img_train.tar"]
    assert contents(index_of(files, need=()), "val") == EXPECTED["val"]


def test_missing_shards_are_reported(index_of):
    shards = {f"train-{number:04d}.tar": SHARD for number in (0, 1, 4)}
    assert index_of(shards, need=()).layout == "WebDataset shards (3 of at least 5 files)"


def test_accents_match_however_they_are_stored(index_of):
    decomposed, latin = unicodedata.normalize("NFD", "café"), os.fsdecode("café".encode("cp1252"))
    index = index_of(
        {f"train/{decomposed}/1.jpg": "1", "train/tea/2.jpg": "2", f"val/{latin}/{latin}.jpg": "3"}, encoding="cp1252"
    )
    assert (index.classes, contents(index, "val")) == (["café", "tea"], [("café", b"3")])
    assert index.val.name(0).endswith(r"caf\xe9.jpg")
    assert index_of({}, classes=["tea", decomposed], encoding="cp1252").val.labels.tolist() == [1]


def test_classes_that_are_numbers_go_in_order_of_value(index_of):
    assert index_of({f"{name}/1.jpg": "" for name in ("10", "2", "1")}, need=()).classes == ["1", "2", "10"]


def test_plain_class_folders_are_whichever_split_is_wanted(index_of):
    vehicles = {f"{name}/1.jpg": name for name in ("car", "plane", "train")}
    checked, evaluated = index_of(vehicles, need=()), index_of({}, need=("val",))
    assert (len(checked.train), checked.val, evaluated.train, len(evaluated.val)) == (3, None, None, 3)


@pytest.mark.parametrize("classes", [["invalid", "valid"], ["bullet_train", "car"], ["test_tube", "vial"]])
def test_a_class_may_be_named_like_a_split(classes, index_of):
    assert index_of({f"{name}/1.jpg": "" for name in classes}, need=("train",)).classes == classes


def test_the_folders_in_a_training_folder_are_classes(tmp_path):
    root = write(tmp_path / "train", {f"{name}/may/1.jpg": name for name in ("valid", "invalid")})
    assert open_index(root, cache=tmp_path, need=("train",)).classes == ["invalid", "valid"]


def test_imagenets_repeated_validation_images_are_counted(index_of):
    files = in_folders(DATA["val"][:4], "val") | flat(DATA["val"], "val") | layouts.devkit_files(DATA)
    assert index_of(files, need=("val",)).layout.endswith("(left out: 4 repeated images)")


def test_a_line_too_many_in_the_devkit_is_refused(index_of):
    files = flat(DATA["val"], "val") | layouts.devkit_files({"val": DATA["val"] * 5000 + DATA["val"][:1]})
    with pytest.raises(DataError, match="50,001 answers"):
        index_of(files, need=("val",))


def test_test_shards_are_not_part_of_an_undivided_set(index_of):
    shards = {f"{name}-0.tar": tar({"a.jpg": name, "a.cls": "a"}) for name in ("shard", "test")}
    assert contents(index_of(shards, need=()), "train") == [("a", b"shard")]


@pytest.mark.parametrize("layout", [layouts.tiny_imagenet, layouts.sorted_tiny_imagenet, layouts.imagenet21k])
def test_imagenets_relatives_read_as_downloaded(layout, index_of):
    index = index_of(layout(DATA))
    assert {split: contents(index, split) for split in DATA} == EXPECTED
    assert contents(index_of({}, need=("val",), classes=SYNSETS), "val") == EXPECTED["val"]


@pytest.mark.parametrize("above", [False, True])
@pytest.mark.parametrize(
    ("top", "classes"),
    [("imagenetv2-matched-frequency-format-val", [str(n) for n in range(12)]), ("imagenet-a", SYNSETS)],
)
def test_imagenets_other_validation_sets_read_as_downloaded(top, classes, above, tmp_path):
    files = {f"{top}/{name}/0.1_a b _ c_0.9.jpg": name for name in classes} | {f"{top}/README.txt": ""}
    root = write(tmp_path / "set", files | {"imagenetv2-matched-frequency.tar.gz": ""})
    index = open_index(root if above else root / top, cache=tmp_path, need=("val",))
    assert (index.classes, index.layout) == (classes, "class folders")
    assert contents(index, "val") == sorted((name, name.encode()) for name in classes)


def test_a_holdout_is_stratified_and_the_same_in_any_layout(index_of, tmp_path):
    samples = [
        (f"{name}{n}.jpg", name, f"{name}{n}")
        for name, size in zip("abcd", (50, 20, 2, 1), strict=True)
        for n in range(size)
    ]
    index = index_of(in_folders(samples, "."), holdout=0.1)
    assert np.bincount(index.val.labels, minlength=4).tolist() == [5, 2, 1, 0]
    assert sorted(contents(index, "train") + contents(index, "val")) == sorted((c, i.encode()) for _, c, i in samples)
    listed = flat(samples, "images") | {"labels.csv": "".join(f"{n},{c}\n" for n, c, _ in reversed(samples))}
    other = open_index(write(tmp_path / "listed", listed), cache=tmp_path, holdout=0.1, need=("val",))
    assert contents(other, "val") == contents(index, "val")


SHARD = tar({"a.jpg": bytes(range(256)) * 8, "a.cls": "0", "b.jpg": "b", "b.cls": "1"})
TRAIN, OFFICIAL = in_folders(DATA["train"], "train"), layouts.official_tars(DATA)
REFUSED = {
    "found no dataset": {"notes.md": ""},
    r"no validation split.*data\.holdout=0\.1": TRAIN | {"test/1.jpg": ""},
    "no training split": {"val/cat/1.jpg": ""},
    r"training has no images of: wolf\b": PETS | {"val/wolf/1.jpg": ""},
    r"val have no labels.*val\.csv": TRAIN | {"val/1.jpg": ""},
    "val have no labels.*devkit": TRAIN | flat(DATA["val"], "val"),
    "val.tar have no labels.*devkit": TRAIN | {"ILSVRC2012_img_val.tar": ""},
    "partly sorted": TRAIN | flat(DATA["val"][:5], "val") | in_folders(DATA["val"][5:], "val"),
    "partly unpacked": layouts.class_folders(DATA) | {"train/n04000000.tar": ""},
    "both .*val and .*validation": PETS | {"validation/cat/1.jpg": ""},
    r"pets holds only further folders": {f"pets/{name}": image for name, image in PETS.items()},
    "not a whole ILSVRC2012 devkit": OFFICIAL | {"ILSVRC2012_devkit_t12.tar.gz": gzip.compress(SHARD)[:100]},
    "no label for val/ILSVRC2012_val_00000011": OFFICIAL | {"val/ILSVRC2012_val_00000011.JPEG": ""},
    "line 2 .* one synset": layouts.kaggle(DATA) | {"LOC_val_solution.csv": "ImageId\nILSVRC2012_val_00000001,\n"},
    "gzip -d": {"train-0.tar.gz": gzip.compress(SHARD), "val-0.tar": SHARD},
    r"a\.jpg in \S+ has no label": {"train-0.tar": tar({"a.jpg": ""}), "val-0.tar": SHARD},
    r"a\.cls in \S+ has no image": {"train-0.tar": tar({"a.cls": "0"}), "val-0.tar": SHARD},
    "halfstep pack": layouts.parquet(DATA),
    "in one of its folders, give that": {"README.md": "", "plain_text/train-00000-of-00001.parquet": ""},
    "a_test and a_train may be splits": {"a_train/1.jpg": "", "a_test/1.jpg": ""},
    "only one class, images": {"train/images/1.jpg": "", "val/images/2.jpg": ""},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_dataset_that_cannot_be_used_is_refused_with_the_cause(message, index_of):
    with pytest.raises(DataError, match=message):
        index_of(REFUSED[message])


@pytest.mark.parametrize(
    "damaged",
    [b"", SHARD[:1000], SHARD[:3584], SHARD[:3584] + b"?" * 512 + SHARD[4096:], SHARD[:3584] + bytes(2**21), SHARD * 2],
    ids=["empty", "in an image", "between samples", "bad header", "allocated ahead", "joined"],
)
def test_a_damaged_tar_is_never_taken_for_a_shorter_one(damaged, index_of):
    with pytest.raises(DataError, match=r"train-0\.tar is cut short or damaged"):
        index_of({"train-0.tar": damaged}, need=())


def test_a_damaged_class_in_the_train_tar_is_named(index_of):
    tars = layouts.class_tars(DATA)
    tars["n02102040.tar"] = tars["n02102040.tar"][:700]
    with pytest.raises(DataError, match=r"damaged in n02102040\.tar"):
        index_of({"ILSVRC2012_img_train.tar": tar(tars)}, need=())

"""Numbered labels take their names from the paths or from a names file, and never by a guess."""

import pytest

from halfstep.data.errors import DataError
from halfstep.data.pack.pack import pack
from halfstep.data.readers import open_index
from tests.support.layouts import contents, parquet_file
from tests.support.tables import IMAGES, KINDS, is_right, rows, under

NAMES = "daisy\nroses\ntulips\n"


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff# My flowers\n\n{NAMES}// the end".replace("\n", "\r\n"),
        "daisy  # white\nroses\n# cut ones\ntulips // red\n",
        "daisy;\nroses;\n;\ntulips;\n",
        "My flowers\nNr Blume\n{2} tulips\n{0} daisy\n{1} roses\n",
        "{0} | daisy\n{1} | roses\n{2} | tulips\n",
        '"{0}","daisy"\n"{1}","roses"\n"{2}","tulips"\n',
    ],
)
def test_only_the_names_of_a_names_file_are_classes(text, start, index_of):
    files = {"train.txt": rows("{file} {number}", start=start), "Classes.TXT": text.format(*range(start, start + 3))}
    assert is_right(index_of(IMAGES | files, need=()))


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("label\ncap\nbottle", ["bottle", "cap", "label"]),
        ("first class\neconomy\nbusiness", ["business", "economy", "first class"]),
        ("0,tench, Tinca\n1,b\n2,c", ["b", "c", "tench, Tinca"]),
        ("0 #\n1 %\n2 ;", ["#", "%", ";"]),
        ("#f00\n#0f0\n#00f", ["#00f", "#0f0", "#f00"]),
    ],
)
def test_any_line_may_be_a_name(text, classes, index_of):
    assert index_of(IMAGES | {"train.txt": rows("{file} {number}"), "classes.txt": text}, need=()).classes == classes


@pytest.mark.parametrize(
    ("start", "files", "message"),
    [
        (0, {"classes.txt": f"Flowers\n{NAMES}"}, "4 lines, which do not fit labels from 0 to 2"),
        (1, {"classes.txt": f"Flowers\n{NAMES}"}, "4 lines, which do not fit labels from 1 to 3"),
        (0, {"classes.txt": "first class\neconomy\nbusiness\npremium"}, "Start each name's line with its number"),
        (0, {"classes.txt": "a\nb"}, "2 lines"),
        (0, {"classes.txt": "\n"}, "0 lines"),
        (0, {"classes.txt": "0 a\n1 b\n2 c\nTotal"}, "remove the other lines"),
        (0, {"classes.txt": "0 a\n1 b"}, "beyond its 2 class names: 2"),
        (0, {"classes.txt": "0,daisy,7\n1,roses,8\n2,tulips,9"}, "other columns"),
        (0, {"classes.txt": NAMES, "label_list.txt": "a\nb\nc"}, "name the classes differently"),
        (0, {"classes.txt": "é\na\nb".encode("cp1252")}, r"data\.encoding"),
    ],
)
def test_a_names_file_that_does_not_fit_in_one_way_stops(start, files, message, index_of):
    with pytest.raises(DataError, match=message):
        index_of(IMAGES | {"train.txt": rows("{file} {number}", start=start)} | files, need=())


def test_folders_name_the_numbers_and_a_names_file_may_not_contradict_them(index_of):
    assert is_right(index_of(under("{name}") | {"train.txt": rows("{name}/{file} {number}")}, need=()))
    assert index_of({"classes.txt": f"{NAMES}violets"}, need=()).classes == KINDS
    with pytest.raises(DataError, match="in the folder daisy, but that number's name is given as roses"):
        index_of({"classes.txt": "roses\ndaisy\ntulips"}, need=())


def numbered(train, val, **other_files):
    files = {"train.txt": "".join(f"{n}.jpg {label}\n" for n, label in enumerate(train))}
    files["val.txt"] = "".join(f"{n}.jpg {label}\n" for n, label in enumerate(val))
    return files | {f"{n}.jpg": "" for n in range(4)} | {f"{name}.txt": text for name, text in other_files.items()}


@pytest.mark.parametrize(
    ("files", "classes", "val"),
    [
        (numbered([10, 2, 1], [2, "10.0"]), ["1", "2", "10"], ["2", "10"]),
        (numbered([0, 1, 2], [1, 2], classes="yak\nant\nbee\n"), ["ant", "bee", "yak"], ["ant", "bee"]),
        (numbered([1, 2, 3], [1, 2], classes="yak\nant\nbee\n"), ["ant", "bee", "yak"], ["yak", "ant"]),
        (numbered([5, 9], [9], label_list="id,name\n9,yak\n5,sea lion\n"), ["sea lion", "yak"], ["yak"]),
        (numbered([0, 1], [1], classes="name,id\nsea lion,1\nyak,0\n"), ["sea lion", "yak"], ["sea lion"]),
        (numbered([0, 1], [1], classes="grade 1\ngrade 0\n"), ["grade 0", "grade 1"], ["grade 0"]),
        (numbered([0, 1], [1], label_list="0 crane\n1 crane\n"), ["crane (0)", "crane (1)"], ["crane (1)"]),
        (numbered([0, 1], [1], synset_words="n00000001 a\nn00000002 b"), ["n00000001", "n00000002"], ["n00000002"]),
    ],
    ids=[
        "no names",
        "from 0",
        "from 1",
        "numbered lines",
        "numbers last",
        "names with numbers",
        "one name twice",
        "synsets",
    ],
)
def test_numbers_get_their_names_in_training_and_in_evaluation_alone(files, classes, val, index_of):
    trained, evaluated = index_of(files), index_of({}, need=("val",), classes=classes)
    assert trained.classes == classes
    assert [classes[label] for label in trained.val.labels] == [classes[label] for label in evaluated.val.labels] == val


def test_splits_that_number_their_folders_differently_are_matched_by_name(index_of):
    files = {f"{split}/{name}/1.jpg": name for split in ("train", "val") for name in ("ant", "bee", "yak")}
    lists = {"train.txt": "ant/1.jpg 0\nbee/1.jpg 1\nyak/1.jpg 2", "val.txt": "bee/1.jpg 0\nyak/1.jpg 1"}
    assert contents(index_of(files | lists), "val") == [("bee", b"bee"), ("yak", b"yak")]


def test_bare_numbers_are_positions_only_in_imagenets_convention(index_of):
    synsets = [f"n{number:08d}" for number in range(1000)]
    files = {"0.jpg": "", "1.jpg": "", "val.txt": "0.jpg 0\n1.jpg 65\n"}
    assert index_of(files, need=("val",), classes=synsets).val.labels.tolist() == [0, 65]
    for labels, classes in (((490, 1000), synsets), ((0, 1), synsets), ((0, 1), ["ant", "bee"])):
        with pytest.raises(DataError, match="nothing says which class"):
            index_of({"val.txt": "0.jpg {}\n1.jpg {}".format(*labels)}, need=("val",), classes=classes)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (numbered([1, 2], [1], classes="a\nb\nc"), "in exactly one way"),
        (numbered([0, 1, 2], [1, 2, 3], classes="a\nb\nc"), "no images of: number 3"),
        (numbered([0, 1], [-1, -1]), "has no label"),
    ],
)
def test_ambiguous_numbers_are_refused(files, message, index_of):
    with pytest.raises(DataError, match=message):
        index_of(files)


def in_own_folders(split, numbers):
    rows = "".join(f"{split}/{name}/1.jpg {number}\n" for name, number in numbers.items())
    return {f"{split}.txt": rows} | {f"{split}/{name}/1.jpg": name for name in numbers}


SYNSETS = [f"n{number:08d}" for number in range(1000)]
ANT_BEE = in_own_folders("train", {"ant": 0, "bee": 1})


@pytest.mark.parametrize(
    ("files", "answer"),
    [
        (in_own_folders("train", {"0": 0, "1": 1, "10": 2, "2": 3}), "10"),
        (in_own_folders("train", {SYNSETS[0]: 0, SYNSETS[7]: 2}) | {"synsets.txt": "\n".join(SYNSETS)}, SYNSETS[7]),
    ],
    ids=["numbered folders in text order", "synsets in another order"],
)
def test_a_number_means_what_it_does_in_the_training_list(files, answer, index_of):
    trained = index_of(files | {"v.jpg": "v", "val.txt": "v.jpg 2"})
    assert contents(trained, "val") == [(answer, b"v")]
    assert all(name.encode() == image for name, image in contents(trained, "train"))
    for classes in (trained.classes, *[SYNSETS] * (answer in SYNSETS)):
        assert contents(index_of({}, need=("val",), classes=classes), "val") == [(answer, b"v")]


def test_folders_tie_the_splits_together_when_the_classes_have_other_names(index_of):
    files = ANT_BEE | in_own_folders("val", {"bee": 0, "ant": 1}) | {"classes.txt": "Red ant\nHoney bee"}
    for index in (index_of(files), index_of({}, need=("val",), classes=["Red ant", "Honey bee"])):
        assert contents(index, "val") == [("Honey bee", b"bee"), ("Red ant", b"ant")]


@pytest.mark.parametrize(
    ("files", "classes", "unknown"),
    [
        (ANT_BEE | in_own_folders("val", {"bee": 0, "wolf": 1}), None, "wolf"),
        (ANT_BEE | in_own_folders("val", {"ant": 0, "wolf": 1}), ["ant", "bee"], "wolf"),
        (in_own_folders("val", {"n09999998": 0, "n09999999": 5}), SYNSETS, "n09999998"),
    ],
)
def test_an_unknown_class_does_not_borrow_the_name_of_its_number(files, classes, unknown, index_of):
    with pytest.raises(DataError, match=f"has classes that .*: {unknown}"):
        index_of(files, need=("val",) if classes else ("train", "val"), classes=classes)


def test_imagenets_english_names_keep_their_stated_order_through_packing(index_of, tmp_path):
    names = [f"name {999 - number}" for number in range(1000)]
    names[134] = names[517] = "crane"
    labels = [0, 517, 134, 999]
    file = parquet_file([("", "", b"%d" % label) for label in labels], names, labels)
    source = index_of({"train-0.parquet": file, "validation-0.parquet": file}, allow_parquet=True)
    pack(source, tmp_path / "packed")
    names[134], names[517] = "crane (134)", "crane (517)"
    for index in (source, open_index(tmp_path / "packed", cache=tmp_path, need=("val",))):
        assert (index.classes, index.val.labels.tolist()) == (names, labels)

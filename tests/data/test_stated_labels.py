"""What a file states is followed, what is ambiguous stops with the cause, and what is guessed or left out is said."""

import io
import json
import os
import re
from itertools import product

import pytest

from halfstep.data.errors import DataError
from halfstep.data.packing.pack import pack
from halfstep.data.readers import open_index
from tests.support import layouts
from tests.support.layouts import DATA, EXPECTED, SYNSETS, contents, flat, in_folders, tar, write

KINDS = ["daisy", "roses", "tulips"]


def labels_of(index, split="train"):
    """Each image's bytes are its true class, so this gives {label: true class}."""
    return sorted({(label, image.decode()) for label, image in contents(index, split)})


RIGHT = [(kind, kind) for kind in KINDS]
IMAGES = {f"{kind[0]}{n}.jpg": kind for kind in KINDS for n in range(2)}


def rows(row, images=IMAGES, start=0):
    return "".join(
        row.format(file=file, name=kind, number=KINDS.index(kind) + start, width=320 * (1 + n % 2)) + "\n"
        for n, (file, kind) in enumerate(images.items())
    )


def under(folder, images=IMAGES):
    return {f"{folder.format(name=kind)}/{file}": kind for file, kind in images.items()}


NAMES = "daisy\nroses\ntulips\n"


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(
    "text",
    [
        *(f"{head}\n{NAMES}" for head in ("class_name", "Label", "Class Names:", '"name"', "ClassName", "category")),
        *(f"{mark}my flowers\n{NAMES}{mark}the end" for mark in ("# ", "#", "// ", "; ", "% ", "-- ", "## ")),
        f"# May\nclasses\n-------\n\n{NAMES}",
        "daisy  # white\nroses\n# cut ones\ntulips // red\n",
        "daisy;\nroses;\n;\ntulips;\n",
        "name,colour\ndaisy,white\nroses,red\ntulips,red\n",
        "name,count\ndaisy,633\nroses,641\ntulips,799\n",
        "My flowers\n# May\nNr Blume\n{2} tulips\n{0} daisy\n{1} roses\n",
        "id,name,count\n{2},tulips,9\n{0},daisy,7\n{1},roses,8\n",
        "sep=,\nFlowers,,\nid,name,count\n,,photos\n{2},tulips,9\n{0},daisy,\n{1},roses,8\n",
        "{0},daisy,7\n{1},roses,8\n{2},tulips,9\n",
        "count\tclass_name\tlabel\n9\ttulips\t{2}\n7\tdaisy\t{0}\n8\troses\t{1}\n",
        "{0} | daisy\n{1} | roses\n{2} | tulips\n",
        '"{0}","daisy"\n"{1}","roses"\n"{2}","tulips"\n',
    ],
)
def test_only_the_names_of_a_names_file_are_classes(text, start, index_of):
    files = {"train.txt": rows("{file} {number}", start=start), "classes.txt": text.format(*range(start, start + 3))}
    index = index_of(IMAGES | files, need=())
    assert labels_of(index) == RIGHT
    assert re.fullmatch("list file(; .* is taken for a header)?", index.layout)


@pytest.mark.parametrize(
    ("text", "classes", "said"),
    [
        (f"Flower classes of May\n{NAMES}", KINDS, "'Flower classes of May' in classes.txt is taken for a header"),
        (f"3\n{NAMES}", KINDS, "'3' in classes.txt is taken for a header"),
        (f"{NAMES}violets", KINDS, "4 lines for 3 labels, and its first, 'daisy', is taken for a class"),
        ("label\ncap\nbottle", ["bottle", "cap", "label"], "its first, 'label', is taken for a class"),
        ("first class\nsecond class\nthird class", ["first class", "second class", "third class"], None),
        ("0,tench, Tinca\n1,b\n2,c", ["b", "c", "tench, Tinca"], None),
        ("#\n%\n;", ["#", "%", ";"], None),
        ("0 #\n1 %\n2 ;", ["#", "%", ";"], None),
        ("# 0\n% 1\n; 2", ["#", "%", ";"], None),
        ("#f00\n#0f0\n#00f", ["#00f", "#0f0", "#f00"], None),
        ("\n", ["0", "1", "2"], "warning: classes.txt has no names"),
        ("\u0440\na\nb".encode("cp1251"), ["a", "b", "ð"], "warning: classes.txt is not UTF-8.*save it as UTF-8"),
    ],
)
def test_a_guess_about_a_names_file_is_said(text, classes, said, index_of):
    index = index_of(IMAGES | {"train.txt": rows("{file} {number}"), "classes.txt": text}, need=())
    assert index.classes == classes
    assert re.search(said or "^list file$", index.layout)


@pytest.mark.parametrize(
    "files",
    [
        {"1.jpg": "", "train.csv": "1.jpg,café".encode("cp1252")},
        {"train-0.tar": tar({"1.jpg": "", "1.cls": "café".encode("cp1252")})},
        {os.fsdecode("train/café/1.jpg".encode("cp1252")): ""},
    ],
    ids=["list", "shard", "folder"],
)
def test_labels_that_are_not_utf8_are_warned_of(files, index_of):
    assert "not UTF-8, so 'café' is read as Windows-1252" in index_of(files, need=()).layout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_cls_member_reads_the_same_however_it_was_saved(encoding, index_of):
    shard = tar({"a.jpg": "roses", "a.cls": "1\r\n".encode(encoding), "b.jpg": "daisy", "b.cls": "0"})
    assert labels_of(index_of({"train-0.tar": shard, "classes.txt": "daisy\nroses"}, need=())) == RIGHT[:2]


@pytest.mark.parametrize(
    "text",
    [
        "file label width\n" + rows("{file} {name} {width}"),
        "id file name width class\n" + rows("7 {file} {width} {name}"),
        "file,width,species\n" + rows("{file},{width},{name}"),
        "file,flower,split\n" + rows("{file},{name},train"),
        rows("{file},train,{name}"),
    ],
)
def test_a_header_or_a_split_tells_the_label_from_other_columns(text, index_of):
    assert labels_of(index_of(IMAGES | {"train.txt": text}, need=())) == RIGHT


@pytest.mark.parametrize("images", [1, 4])
@pytest.mark.parametrize(
    ("head", "labels", "said"),
    [
        ("", ["grade 1", "grade 2"], "(labels of several words, such as 'grade 1', are taken whole)"),
        ("", ["daisy", "daisy alice"], "(labels of several words, such as 'daisy alice', are taken whole)"),
        ("", ["daisy alice", "roses bob"], "(warning: labels of several words, such as 'daisy alice'"),
        ("", ["Boeing 737", "Boeing 747", "Airbus 320"], "(warning"),
        ("", ["Audi S4 2007", "Audi S4 2012", "BMW M3 2012"], "(warning"),
        ("", ["1 star", "2 stars", "3 stars"], "(warning"),
        ("", ["10 dollars", "20 dollars", "10 euros"], "(warning"),
        ("", ['"daisy 640"', '"roses 640"'], ""),
        ("file label\n", ["daisy 640", "roses 640"], ""),
        ("file name class name\n", ["sea lion", "red fox"], ""),
        ("image path label\n", ["sea lion", "red fox"], ""),
    ],
)
def test_a_label_may_still_be_several_words(head, labels, said, images, index_of):
    files = {f"{n}.jpg": label for n, label in enumerate(labels * images)}
    index = index_of(files | {"train.txt": head + "".join(f"{f} {label}\n" for f, label in files.items())}, need=())
    assert labels_of(index) == sorted((label.strip('"'), label) for label in labels)
    assert index.layout.startswith(f"list file {said}") if said else index.layout == "list file"


def test_a_validation_list_may_have_one_image_of_each_model(index_of):
    files = {f"{n}.jpg": label for n, label in enumerate(["Airbus 320", "Airbus 380", "Boeing 737", "Boeing 747"])}
    index = index_of(files | {"val.txt": "".join(f"{f} {label}\n" for f, label in files.items())}, need=("val",))
    assert labels_of(index, "val") == [(label, label) for label in files.values()]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        *(
            ({"train.txt": rows("{file} " + row)}, "Which is the label")
            for row in ("{name} 640", "{name} {width}", "{name} {width} 480", "{name} 640x480", "{number} by{width}")
        ),
        *(
            ({"train.txt": rows("{file} " + row)}, "Which is the label")
            for row in ("{name} {number}", "{name} 0.{number}", "{name} {number}{width}", "wild {name} 640")
        ),
        ({"train.txt": "d0.jpg bullet train\nd1.jpg bullet train\nr0.jpg blood test"}, "Which is the label"),
        ({"labels.csv": "f,label,stage\n" + rows("{file},{name},fit") + "x.jpg,a,test"}, "line 2 .* not train"),
        ({"labels.csv": "file,split\n" + rows("{file},train") + "x.jpg,val"}, "a split, but no class"),
        ({"labels.csv": rows("{file},train") + "x.jpg,test"}, "a split, but no class"),
        ({"labels.csv": "file,label,split\n" + rows("{file},{name},{number}")}, "line 2 .* not train, val or test"),
        (
            {"labels.csv": "f,label,use\n" + rows("{file},{name},Training") + "x.jpg,a,PublicTest"},
            "line 8 .* not train",
        ),
        ({"labels.csv": "f,label,is_test\n" + rows("{file},{name},0") + "x.jpg,a,maybe"}, "line 8 .* not train"),
        ({"train.txt": rows("{file} {number}"), "classes.txt": "0 a\n1 b\n2 c\nTotal"}, "'Total' is not a number"),
        ({"data/train/1.jpg": "", "data/train/metadata.csv": ""}, r"but \S+data has"),
        ({"a/1.jpg": "", "b/1.jpg": "", "metadata.jsonl": "[\n"}, "line 1 .* not a JSON object"),
        ({"train.csv": rows("{file},{name}") + "x.jpg,ro\0ses"}, "NUL character"),
        ({"train.txt": rows("{file} {number}"), "classes.txt": NAMES.encode("utf-16-le")}, "classes.txt has NUL"),
        ({"train-0.tar": tar({"a.jpg": "", "a.cls": "1\0"})}, "NUL character"),
        ({"train-0.tar": tar({"a.jpg": "", "a.cls": "1\n2"})}, r"a\.cls in .* several lines"),
        ({"metadata.jsonl": '{"file_name": "d0.jpg", "label": "a"}\n{"file_name"'}, "line 2 .* not a JSON object"),
        ({"metadata.jsonl": '\n{"file_name": "d0.jpg", "labels": ["a", "b"]}'}, "line 2 .* several labels"),
    ],
)
def test_what_is_ambiguous_stops_with_the_cause(files, message, index_of):
    with pytest.raises(DataError, match=message):
        index_of(IMAGES | files, need=())


TESTS = {f"x{file}": kind for file, kind in IMAGES.items()}


def marked(head, train, test):
    return IMAGES | TESTS | {"labels.csv": head + rows(train) + rows(test, TESTS)}


def in_paths(train, test, label="{name}"):
    text = rows(f"{train}/{{file}},{{name}}") + rows(f"{test}/{{file}},{label}", TESTS)
    return under(train) | under(test, TESTS) | {"labels.csv": text}


IN_CLASSES = {f"{kind}/{file}": kind for file, kind in (IMAGES | TESTS).items()}
MARKED = {
    "a folder": in_paths("images/train", "images/test"),
    "a longer folder": in_paths("a/training_set/b", "a/Testing/b"),
    "folders with other names": in_paths("images/train2017", "images/imgs_test"),
    "those, with classes inside": under("seg_train/{name}")
    | under("seg_test/{name}", TESTS)
    | {"labels.csv": rows("seg_train/{name}/{file},{name}") + rows("seg_test/{name}/{file},{name}", TESTS)},
    "only the test folder": in_paths("images", "images/test"),
    "unlabelled in a folder": in_paths("images", "test", ""),
    "a dummy label": in_paths("train", "test", "unknown"),
    "split": marked("file,label,split\n", "{file},{name},train", "{file},{name},TESTING"),
    "any heading": marked("phase;file;label\n", "train_set;{file};{name}", "test_set;{file};{name}"),
    "no header": marked("", "{file},{name},train", "{file},{name},test"),
    "spaces": marked("", "{file} {name} train", "{file} {name} test"),
    "is_test": marked("file,label,is_test\n", "{file},{name},False", "{file},{name},True"),
    "is_train": marked("file,is_training_image,flower\n", "{file},1,{name}", "{file},0,{name}"),
    "a tick": marked("file,label,Test\n", "{file},{name},", "{file},{name},x"),
    "the training list": IMAGES
    | TESTS
    | {"train.csv": "file,label,split\n" + rows("{file},{name},train") + rows("{file},{name},test", TESTS)},
    "a test list": marked("", "{file},{name}", "{file},{name}") | {"test_images.txt": rows("{file}", TESTS)},
    "a test list for folders": IN_CLASSES | {"meta/test_list.csv": "label,file\n" + rows("0,{name}/{file}", TESTS)},
    "no labels": IN_CLASSES
    | {"list.csv": "file,split\n" + rows("{name}/{file},train") + rows("{name}/{file},test", TESTS)},
    "among class folders": under("train", IN_CLASSES)
    | {
        "train/metadata.csv": "file_name,label,split\n"
        + rows("{name}/{file},{name},train")
        + rows("{name}/{file},{name},test", TESTS)
    },
}


@pytest.mark.parametrize("how", MARKED)
def test_test_rows_are_left_out_and_counted_however_they_are_marked(how, index_of):
    index = index_of(MARKED[how], need=())
    assert ([name.rpartition("/")[2] for name in index.train.names], index.val) == (list(IMAGES), None)
    assert labels_of(index) == RIGHT
    assert re.search("left out: 6 (test rows|images in test)", index.layout)


def listed(*prefixes):
    files = {f"{prefix}{file}": kind for prefix in prefixes for file, kind in IMAGES.items()}
    return files | {"labels.csv": rows("{file},{name}", files)}


@pytest.mark.parametrize(
    ("used", "test"),
    [(["train_"], "test_"), (["a/COCO_train2014_", "a/COCO_val2014_"], "a/COCO_test2014_")],
)
def test_the_images_names_may_mark_test_rows(used, test, index_of):
    index = index_of(listed(*used, test), need=())
    assert [*index.train.names] == [*listed(*used)][:-1]
    assert (index.val, index.layout) == (None, "CSV file (left out: 6 test rows)")


@pytest.mark.parametrize("prefixes", [("img_", "test_"), ("Training_", "PublicTest_"), ("imgs/", "imgs_test/")])
def test_rows_that_only_may_be_test_images_are_warned_of(prefixes, index_of):
    index = index_of(listed(*prefixes), need=())
    assert len(index.train) == 12
    assert f"warning: 6 rows such as '{prefixes[1]}d0.jpg' may be test images" in index.layout


@pytest.mark.parametrize("path", ["{name}_{n}.jpg", "{name}_train_{n}.jpg", "images/{name}/train_{n}.jpg"])
@pytest.mark.parametrize("label", ["{name}", "{number}"])
@pytest.mark.parametrize("classes", [["car", "test", "valid"], ["test_card", "test_tube", "vial"]])
def test_images_may_be_named_for_their_classes(classes, label, path, index_of):
    files = {path.format(name=name, n=n): name for name in classes for n in range(2)}
    text = "".join(f"{file},{label.format(name=name, number=classes.index(name))}\n" for file, name in files.items())
    index = index_of(files | {"labels.csv": text}, need=())
    assert (len(index.train), len(index.classes), index.layout) == (6, 3, "CSV file")


def test_a_names_last_split_word_marks_it(index_of):
    files = {f"{name}_{split}_1.jpg": name for name in ("car", "train") for split in ("train", "test")}
    index = index_of(files | {"labels.csv": "\n".join(map(",".join, files.items()))}, need=())
    assert [*index.train.names] == ["car_train_1.jpg", "train_train_1.jpg"]


@pytest.mark.parametrize("row", ["{n}.jpg c{label} {split}", "{n}.jpg {split} c{label}"])
def test_a_column_of_splits_is_found_though_the_sampled_rows_share_no_class(row, index_of):
    lines = [row.format(n=n, label=n // 2, split="train") for n in range(60)] + [
        row.format(n=60, label=30, split="test")
    ]
    index = index_of({f"{n}.jpg": "" for n in range(61)} | {"labels.txt": "\n".join(lines)}, need=())
    assert (len(index.train), len(index.classes)) == (60, 30)


@pytest.mark.parametrize("values", [("oval", "threshold"), ("device", "latest"), ("valid", "invalid")])
def test_words_that_only_look_like_splits_mark_nothing(values, index_of):
    index = index_of(marked("file,label,note\n", *(f"{{file}},{{name}},{value}" for value in values)), need=())
    assert (len(index.train), index.layout) == (12, "CSV file")


def test_test_rows_are_found_below_hundreds_of_others(index_of):
    text = "file,label,use\n" + rows("{file},{name},train") * 200 + "xd0.jpg,daisy,test\n"
    assert len(index_of(IMAGES | TESTS | {"labels.csv": text}, need=()).train) == 1200


@pytest.mark.parametrize(
    "files",
    [
        in_paths("images/train", "images/valid"),
        marked("file,label,is_valid\n", "{file},{name},False", "{file},{name},True"),
        {
            name.replace("labels", "train"): text
            for name, text in marked("", "{file},{name},train", "{file},{name},val").items()
        },
    ],
    ids=["folder", "fast.ai", "the training list"],
)
def test_validation_rows_are_found_the_same_ways(files, index_of):
    index = index_of(files)
    names = [[name.rpartition("/")[2] for name in split.names] for split in (index.train, index.val)]
    assert (names, labels_of(index, "val")) == ([list(IMAGES), list(TESTS)], RIGHT)


def test_a_splits_own_list_may_draw_on_any_folder_or_old_split(index_of):
    files = in_paths("train", "test")
    files |= {"train.csv": files.pop("labels.csv"), "val.csv": "file,label,split\ntest/xd0.jpg,daisy,test"}
    index = index_of(files)
    assert (len(index.train), len(index.val)) == (12, 1)
    assert "6 rows are marked as test, and are used" in index.layout


def test_the_folders_above_a_dataset_mark_nothing(tmp_path):
    root = tmp_path / "test"
    write(root, under("a") | {"labels.csv": rows(f"{root}/a/{{file}},{{name}}")})
    index = open_index(root, cache=tmp_path, need=())
    assert (labels_of(index), index.layout) == (RIGHT, "CSV file")


@pytest.mark.parametrize("listed", ["", "{name}/1.jpg,{name}", "{name}/1.jpg,{number}"])
@pytest.mark.parametrize("classes", [["invalid", "valid"], ["control", "test"], ["a", "test", "val"]])
def test_a_class_may_be_named_like_a_split(classes, listed, index_of):
    files = {f"{name}/1.jpg": name for name in classes}
    if listed:
        files["labels.csv"] = "\n".join(listed.format(name=name, number=n) for n, name in enumerate(classes))
    for need, split in (((), "train"), (("train",), "train"), (("val",), "val")):
        index = index_of(files, need=need)
        assert labels_of(index, split) == [(name, name) for name in classes]
    assert listed or f"{classes[1]} is taken for a class, not a split" in index.layout


def test_a_folder_called_train_among_vehicles_is_no_split_in_a_list(index_of):
    files = {f"images/{name}/1.jpg": name for name in ("car", "train", "test")}
    index = index_of(files | {"labels.csv": "".join(f"{path},{name}\n" for path, name in files.items())}, need=("val",))
    assert labels_of(index, "val") == [(name, name) for name in ("car", "test", "train")]


@pytest.mark.parametrize("inner", ["", "may/"])
def test_the_folders_in_a_training_folder_are_classes(inner, tmp_path):
    root = write(tmp_path / "train", {f"{name}/{inner}{n}.jpg": name for name in ("valid", "invalid") for n in "12"})
    index = open_index(root, cache=tmp_path, holdout=0.5)
    assert labels_of(index) == labels_of(index, "val") == [("invalid", "invalid"), ("valid", "valid")]


def metadata(suffix, records, **schema):
    if suffix == "jsonl":
        return "".join(json.dumps(record) + "\n" for record in records)
    if suffix == "csv":
        return "".join(",".join(map(str, row)) + "\n" for row in (records[0], *map(dict.values, records)))
    import pyarrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records, metadata=schema), file := io.BytesIO())
    return file.getvalue()


BY_CAMERA = {f"camera{file[1]}/{file}": kind for file, kind in IMAGES.items()}


@pytest.mark.parametrize(
    ("images", "column"),
    [
        *product([BY_CAMERA, IMAGES, under("images")], ["label", "labels", "species"]),
        *product([IMAGES, under("images")], ["flower"]),
    ],
)
@pytest.mark.parametrize("place", ["each split", "above the splits", "no splits"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_hugging_faces_metadata_gives_the_labels(suffix, place, images, column, index_of):
    def listing(images):
        return metadata(suffix, [{"file_name": file, column: kind} for file, kind in images.items()])

    both = under("train", images) | under("validation", images)
    files = {
        "each split": both | {f"{split}/metadata.{suffix}": listing(images) for split in ("train", "validation")},
        "above the splits": both | {f"metadata.{suffix}": listing(both)},
        "no splits": images | {f"metadata.{suffix}": listing(images)},
    }
    index = index_of(files[place], need=())
    assert (labels_of(index), len(index.train)) == (RIGHT, 6)
    assert index.val is None if place == "no splits" else labels_of(index, "val") == RIGHT
    assert index.layout.partition(" (")[2] == "labels from the column 'flower')" * (column == "flower")


def test_a_parquet_lists_numbers_take_the_names_in_its_schema(index_of):
    records = [{"file_name": file, "label": KINDS[::-1].index(kind)} for file, kind in IMAGES.items()]
    features = {"label": {"_type": "ClassLabel", "names": KINDS[::-1]}}
    file = metadata("parquet", records, huggingface=json.dumps({"info": {"features": features}}))
    assert labels_of(index_of(IMAGES | {"metadata.parquet": file}, need=())) == RIGHT


def test_a_parquet_file_of_images_from_several_splits_is_refused(index_of):
    records = [{"image": {"bytes": b"", "path": "a.jpg"}, "label": 0, "split": split} for split in ("train", "test")]
    with pytest.raises(DataError, match="mixes the splits train, test"):
        index_of({"all.parquet": metadata("parquet", records)}, need=(), allow_parquet=True)


def test_metadata_may_hold_more_than_the_label(index_of):
    records = [
        {"text": 'A "b",\n\tc', "labels": [kind], "file_name": file, "objects": {"box": [1, 2]}}
        for file, kind in BY_CAMERA.items()
    ]
    index = index_of(under("train", BY_CAMERA) | {"train/metadata.jsonl": metadata("jsonl", records[1:])}, need=())
    assert labels_of(index) == RIGHT
    assert index.layout == "JSON Lines file (left out: 1 images that metadata.jsonl does not list)"


@pytest.mark.parametrize("folder", ["train", "."])
@pytest.mark.parametrize(
    "columns",
    [
        {"text": "A flower"},
        {"width": 1, "author": "me"},
        {"label": "{kind}"},
        {"label": "{number}"},
        {"id": "{file}"},
        {"photographer": "me"},
        {"width": 640},
    ],
    ids=["captions", "no label", "the same names", "their numbers", "all different", "a name", "a number"],
)
def test_class_folders_stand_unless_the_metadata_says_otherwise(columns, folder, index_of):
    records = [
        {"file_name": path}
        | {k: str(v).format(kind=kind, number=KINDS.index(kind), file=path[-7:-4]) for k, v in columns.items()}
        for path, kind in reversed(IN_CLASSES.items())
    ]
    index = index_of(under(folder, IN_CLASSES) | {f"{folder}/metadata.jsonl": metadata("jsonl", records)}, need=())
    assert [index.classes[label] for label in index.train.labels] == sorted(IN_CLASSES.values())
    assert re.fullmatch("class folders; not used: (train/)?metadata.jsonl", index.layout)


def test_a_list_that_overrules_the_folders_is_not_dropped_for_a_fault(index_of):
    text = "file_name,label\n" + rows("{file},{name}", BY_CAMERA) + "camera0/x.jpg,\n"
    with pytest.raises(DataError, match=r"line 8 .* has no label"):
        index_of(under("train", BY_CAMERA) | {"train/metadata.csv": text}, need=())


def test_every_label_file_that_is_not_used_is_named(index_of):
    others = ["classes.txt", "trainLabels.csv", "annotations/a.json", "val/answers.xlsx", "README.txt", "train.py"]
    index = index_of(layouts.class_folders(DATA) | dict.fromkeys(others, ""))
    assert index.layout == "class folders; not used: classes.txt, trainLabels.csv, annotations/a.json, val/answers.xlsx"


def test_a_label_file_among_a_classs_images_is_named(index_of):
    assert index_of(IN_CLASSES | {"daisy/metadata.csv": ""}, need=()).layout.endswith("(left out: 1 metadata.csv)")


def test_a_column_that_may_mark_test_rows_is_named(index_of):
    index = index_of(marked("file,label,holdout\n", "{file},{name},0", "{file},{name},1"), need=())
    assert index.layout == "CSV file (the column 'holdout' is not used)"


def test_an_unknown_column_that_gives_the_labels_is_named(index_of):
    index = index_of(BY_CAMERA | {"annotations.csv": "file,flower\n" + rows("{file},{name}", BY_CAMERA)}, need=())
    assert (labels_of(index), index.layout) == (RIGHT, "CSV file (labels from the column 'flower')")


def test_a_names_file_that_is_passed_over_is_named(index_of):
    files = {"train.txt": rows("{name}/{file} {number}"), "classes.txt": "roses\ndaisy\ntulips", "labels.txt": NAMES}
    index = index_of(IN_CLASSES | files, need=())
    assert labels_of(index) == RIGHT
    assert re.search("contradict the folders.*; not used: labels.txt$", index.layout)


def test_no_validation_row_is_dropped_in_silence(index_of):
    hidden = {".d.jpg": "daisy", "._d0.jpg": "junk", ".ipynb_checkpoints/d0.jpg": "junk"}
    text = "d0.jpg daisy\nd0.jpg daisy\n" + "".join(f"{name} daisy\n" for name in hidden)
    index = index_of(IMAGES | hidden | {"val.txt": text}, need=("val",))
    assert (list(index.val.names), index.val.read(2)) == (["d0.jpg", "d0.jpg", ".d.jpg"], b"daisy")
    assert re.search("left out: 2 rows for hidden or leftover files; 1 repeated rows", index.layout)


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


def test_tiny_imagenet_reads_as_downloaded(index_of):
    files = {f"train/{synset}/images/{name}": image for name, synset, image in DATA["train"]}
    files |= {f"train/{synset}/{synset}_boxes.txt": f"{synset}_7.JPEG\t0\t1\t2\t3\n" for synset in SYNSETS}
    files |= flat(DATA["val"], "val/images") | {"test/images/test_0.JPEG": "", "words.txt": "", "wnids.txt": ""}
    files["val/val_annotations.txt"] = "".join(f"{name}\t{synset}\t0\t4\t60\t63\n" for name, synset, _ in DATA["val"])
    index = index_of(files)
    assert {split: contents(index, split) for split in DATA} == EXPECTED
    assert index.layout == "train: class folders (left out: 3 .txt); val: list file; not used: wnids.txt, words.txt"
    assert contents(index_of({}, need=("val",), classes=SYNSETS), "val") == EXPECTED["val"]


def test_imagenet21k_reads_as_downloaded(index_of):
    files = in_folders(DATA["train"], "imagenet21k_train") | in_folders(DATA["val"], "imagenet21k_val")
    index = index_of(files | {"imagenet21k_small_classes/n00004475/1.JPEG": ""})
    assert {split: contents(index, split) for split in DATA} == EXPECTED
    assert index.layout == "class folders; not used: imagenet21k_small_classes"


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
    assert labels_of(index, "val") == sorted((name, name) for name in classes)


def test_imagenets_english_names_keep_their_stated_order_through_packing(index_of, tmp_path):
    names = [f"name {999 - number}" for number in range(1000)]
    names[134] = names[517] = "crane"
    labels = [0, 517, 134, 999]
    file = layouts.parquet_file([("", "", b"%d" % label) for label in labels], names, labels)
    source = index_of({"train-0.parquet": file, "validation-0.parquet": file}, allow_parquet=True)
    pack(source, tmp_path / "packed")
    names[134], names[517] = "crane (134)", "crane (517)"
    for index in (source, open_index(tmp_path / "packed", cache=tmp_path, need=("val",))):
        assert (index.classes, index.val.labels.tolist()) == (names, labels)

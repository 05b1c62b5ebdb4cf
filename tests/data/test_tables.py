"""A table gives its true rows, or stops with a message whose advice settles it."""

import io
import os
import re
import shlex
import unicodedata
import zipfile

import pytest

from halfstep.data.errors import DataError
from halfstep.data.readers import open_index
from halfstep.data.readers.settings import setting
from halfstep.engine.config.overrides import composed
from tests.support.layouts import contents, tar, write
from tests.support.tables import IMAGES, KINDS, OTHERS, class_labels, is_right, records, rows, under

ODD_IMAGES = {"my photos/a 1.jpg": "sea lion", "my photos/b, é.jpg": "éland", "my photos/c.png": "sea lion"}
BY_CAMERA, IN_CLASSES = under("camera{half}"), under("{name}")


def table(row="{};{}\n", head=""):
    return head + "".join(row.format(*cells) for cells in ODD_IMAGES.items())


SAVED_AS = {
    "spaces": table("{} {}\n"),
    "spaces and a title": table("{} {}\n", "Animals of May\n\n"),
    "quotes and spaces": table('"{}"  "{}"\n'),
    "commas": table('"{}" , {}\n', "path,label\n"),
    "bars": table("{} | {}\n"),
    "UTF-16": table("{}\t{}\r\n").encode("utf-16"),
    "decomposed accents": unicodedata.normalize("NFD", table()),
    "backslashes and other capitals": table().replace("my photos/", ".\\My Photos\\").replace(".jpg", ".JPG"),
    "titles that mention images": table("{};{};\n;;\n\n", "sep=;\nImage list\nImages, May;;\n\nFile;Label;\n"),
    "the label first": table("{1};{0}\n"),
    "more columns": table("7;{};640;{}\n", ";File name;Width;Class\n"),
    "comments and a second header": table(head="# old.jpg;cat\nfile;label\n") + "file;label\n# the end\n",
    "a caption with a hash tag": table('{};"Nice\n# zoo";{}\n', "file;text;label\n"),
    "no suffixes": table(head="id;label\n").replace(".jpg", "").replace(".png", ""),
    "no suffixes or header": table().replace(".jpg", "").replace(".png", ""),
    "no folders": table().replace("my photos/", ""),
    "a no-break space": table().replace("sea lion", "sea\xa0lion", 1),
    "junk": table() + "my photos/._c.png;cat\n",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(form, index_of):
    train = index_of(ODD_IMAGES | {"train.csv": SAVED_AS[form]}, need=()).train
    assert (list(train.names), train.labels.tolist()) == (list(ODD_IMAGES), [0, 1, 0])


@pytest.mark.parametrize(
    "text",
    [
        "mask_path,image_path,label\n" + rows("masks/{stem}.png,{file},{name}"),
        "id,file,label\n" + rows("{width},{file},{name}"),
        "file label width\n" + rows("{file} {name} {width}"),
        "file,label,place\n" + rows("{file},{name},train station"),
        "file,label,note\n" + rows("{file},{name},valid"),
        "filename, daisy, roses, tulips\n"
        + "".join(f"{f}, {', '.join(str(int(k == n)) for n in KINDS)}\n" for f, k in IMAGES.items()),
        "image,daisy,roses,tulips\n"
        + "".join(f"{f},{','.join(str(float(k == n)) for n in KINDS)}\n" for f, k in IMAGES.items()),
    ],
    ids=["masks first", "an id", "spaces", "a place", "a note", "one-hot", "one-hot floats"],
)
def test_columns_go_by_their_headings(text, index_of):
    masks = {f"masks/{file[:-4]}.png": "mask" for file in IMAGES}
    assert is_right(index_of(IMAGES | masks | {"labels.csv": text}, need=()))


def marked(head, train, test):
    return IMAGES | OTHERS | {"labels.csv": head + rows(train) + rows(test, OTHERS)}


def in_paths(train, test, label="{name}", name="labels.csv"):
    text = rows(f"{train}/{{file}},{{name}}") + rows(f"{test}/{{file}},{label}", OTHERS)
    return under(train) | under(test, OTHERS) | {name: text}


def workbook(*cells):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", "".join(f"<si><t>{cell}</t></si>" for cell in cells))
    return file.getvalue()


CYRILLIC = {"1.jpg": "роза", "2.jpg": "лилия", "3.jpg": "мак"}
NUMBERED = {f"batch{n % 2}/{n}.jpg": KINDS[n % 3] for n in range(6)}
# The files, and the settings that read them. The stop that comes without the last of those must name it.
SETTLED = {
    "an unknown image column": (IMAGES | {"labels.csv": "scan,label\n" + rows("{file},{name}")}, "image_column=scan"),
    "two image columns": (
        IMAGES | {"labels.csv": "path,image,label\n" + rows("m.png,{file},{name}")},
        "image_column=image",
    ),
    "an unknown label column": (IMAGES | {"labels.csv": "file,dx\n" + rows("{file},{name}")}, "label_column=DX"),
    "two label columns": (
        IMAGES | {"labels.csv": "file,category,label\n" + rows("{file},plant,{name}")},
        "label_column=label",
    ),
    "pandas' numbers for headings": (
        IMAGES | {"labels.csv": "0,1\n" + rows("{file},{name}")},
        "image_column=0 label_column=1",
    ),
    "a word after the label": (
        IMAGES | {"train.txt": "file label author\n" + rows("{file} {name} me")},
        "label_column=label",
    ),
    "an unknown split column": (
        marked("file,label,use\n", "{file},{name},train", "{file},{name},test"),
        "split_column=use",
    ),
    "a set that is no split": (
        IMAGES | {"labels.csv": "file,label,set\n" + rows("{file},{name},A")},
        "split_column=none",
    ),
    "a column against a folder": (
        under("test") | {"labels.csv": "file,label,split\n" + rows("test/{file},{name},train")},
        "split_column=split",
    ),
    "a list's name against a folder": (
        under("test") | {"train.txt": rows("test/{file} {name}")},
        "split_column=none",
    ),
    "a table of another name": (BY_CAMERA | {"truth.csv": "file,label\n" + rows("{file},{name}")}, "labels=truth.csv"),
    "a table of numbers for ids": (
        NUMBERED | {"info/a.csv": "id,label\n" + "".join(f"{n},{KINDS[n % 3]}\n" for n in range(6))},
        "labels=info/a.csv",
    ),
    "a JSON array": (
        BY_CAMERA | {"a.json": records("json", [{"file": f, "label": k} for f, k in BY_CAMERA.items()])},
        "labels=a.json",
    ),
    "a table beside flat images": (
        under("train") | {"train_truth.csv": "id,label\n" + rows("{stem},{name}")},
        "labels=train_truth.csv",
    ),
    "a second table": (
        IMAGES | {"labels.csv": rows("{file},{name}"), "old.csv": rows("{file},weed")},
        "labels=labels.csv",
    ),
    "two tables with usual names": (
        IMAGES | {"labels.csv": rows("{file},{name}"), "annotations.csv": rows("{file},weed")},
        "labels=labels.csv",
    ),
    "a list of only paths": (
        under("images/{name}") | {"meta/train.txt": rows("{name}/{stem}")},
        "labels=meta/train.txt",
    ),
    "captions beside class folders": (
        IN_CLASSES | {"metadata.jsonl": records("jsonl", [{"file_name": f, "text": "A flower"} for f in IN_CLASSES])},
        "labels=folders",
    ),
    "a workbook beside class folders": (IN_CLASSES | {"notes.xlsx": workbook(*IMAGES)}, "labels=folders"),
    "a table of part of the class folders": (
        under("train/{name}") | {"train/metadata.csv": "file_name,label\ndaisy/d0.jpg,daisy\nroses/r0.jpg,roses"},
        "labels=folders",
    ),
    "test folders within the classes": (
        {f"{kind}/{['train', 'test'][int(file[1])]}/{file}": kind for file, kind in IMAGES.items()},
        "labels=folders",
    ),
    "a class called test": (
        {f"{name}/{n}.jpg": name for name in ("control", "test") for n in range(3)},
        "labels=folders",
    ),
    "a class called images": (
        {f"{name}/{n}.jpg": name for name in ("images", "text") for n in range(3)},
        "labels=folders",
    ),
    "a table in a code page": (
        CYRILLIC | {"labels.csv": "".join(f"{file},{name}\n" for file, name in CYRILLIC.items()).encode("cp1251") * 2},
        "encoding=cp1251",
    ),
    "folders in a code page": (
        {os.fsdecode(f"{name}/{n}.jpg".encode("cp1251")): name for name in CYRILLIC.values() for n in range(2)},
        "encoding=cp1251",
    ),
    "a shard in a code page": (
        {
            "a.tar": tar(
                {k: v for n in range(6) for k, v in ((f"{n}.jpg", "мак"), (f"{n}.cls", "мак".encode("cp1251")))}
            )
        },
        "encoding=cp1251",
    ),
    "UTF-16 with no mark": (IMAGES | {"labels.csv": rows("{file},{name}").encode("utf-16-le")}, "encoding=utf-16le"),
}


@pytest.mark.parametrize("case", SETTLED)
def test_what_is_ambiguous_stops_and_names_the_setting_that_settles_it(case, index_of):
    files, advice = SETTLED[case]
    settings = {}
    for key, value in (each.split("=") for each in advice.split()):
        with pytest.raises(DataError, match=rf"data\.{key}\b" + (f"={re.escape(value)}" if key == "labels" else "")):
            index_of(files, need=(), **settings)
        settings[key] = value
    assert is_right(index_of({}, need=(), **settings))


def labelled(*labels):
    return "file,label\n" + "".join(f'{file},"{label}"\n' for file, label in zip(IMAGES, labels * 6, strict=False))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((labelled("rust", "scab", f"rust{mark}scab"), "several labels") for mark in (";", "|", " ", ", ", "/", "\n")),
        *((labelled("1", "2", several), "several labels") for several in ("1 2", "[1, 2]", "['a', 'b']", "1.200")),
        *((labelled("a", "b", mark), "no label") for mark in ("", "-1", "?", "NA", "n/a", "None", "null", "#REF!")),
        (labelled("haze wood", "haze road wood", "haze lake wood"), "several labels, 'haze road wood'"),
        (labelled("sea lion", "Sea Lion."), r"'Sea Lion\.', and another has 'sea lion'"),
        (labelled("train", "test"), "a split, but no class"),
        ("file,label,width\n" + rows("{file},,{width}"), "no row .* has a label"),
        ("file,a,b\nd0.jpg,1,0\nd1.jpg,1,1\n", "several labels, 'a;b'"),
        ("file,a,b\nd0.jpg,1,0\nd1.jpg,0,0\n", r"d1\.jpg has no label"),
        ("file,a,b\nd0.jpg,1,0\nd1.jpg,0.3,0.7\n", "which is the label column"),
        (rows("{file},{stem}.png"), "another image for a label"),
        (rows("{file},{name}") + "D0.JPG,roses\n", r"d0\.jpg several labels"),
        (rows("{file},{name}") + "Total,6\n", "'Total', which is no image"),
        ("IMG_1.HEIC daisy\n" + rows("{file} {name}"), r"IMG_1\.HEIC', which is no image"),
        ("d0.jpg\n" + rows("{file} {name}", OTHERS), r"d0\.jpg has no label"),
        (rows("{file},{name},{width}"), "line 1 .* 3 cells, and no header"),
        (rows("{file} {name} {width}"), "may be one label or several columns"),
        ("image class id\n" + rows("{file} red {name}"), "'daisy' may be part of the label"),
        ("image class id\n" + rows("{file} grade {number}"), "'0' may be part of the label"),
        ("file,label\n" + rows("{file},{name}") + "x.jpg,cat,dog\n", "line 8 .* 3 cells, and its header 2"),
        ('file,label,text\nd0.jpg,a,"Oh\n' + rows("{file},{name},x"), "stray quote at or after line 2"),
        ("file,label,split\n" + rows("{file},{name},train") + "x.jpg,a,trian", "'trian' under 'split', which is not"),
        ("file,label,is_test\n" + rows("{file},{name},0") + "x.jpg,a,maybe", "'maybe' under 'is_test', which is not"),
        (rows("C:\\{file},{name}"), "cannot find the images"),
        (labelled("a", "b", "a\nsecond line"), "several labels"),
        ("file,label\n", "no rows of an image and its label"),
    ],
)
def test_a_row_that_is_not_one_image_and_one_class_stops(text, message, index_of):
    with pytest.raises(DataError, match=message):
        index_of(IMAGES | OTHERS | {"train.csv": text}, need=())


@pytest.mark.parametrize("labels", [("None", "crack"), ("red", "orange", "red orange"), ("Go", "go"), ("a;b", "-1")])
def test_an_odd_label_is_a_class_if_the_names_file_has_it(labels, index_of):
    files = IMAGES | {"train.csv": labelled(*labels), "classes.txt": "\n".join(labels)}
    assert index_of(files, need=()).classes == sorted(labels)


@pytest.mark.parametrize(
    ("head", "labels"),
    [
        ("", ["sea lion", "yak"]),
        ("", ["wolf spider", "wolf"]),
        ("", ['"daisy 640"', '"roses 640"']),
        ("file label\n", ["Boeing 737", "Airbus 320"]),
        ("file name class name\n", ["red fox", "yak"]),
    ],
)
def test_a_label_may_be_several_words(head, labels, index_of):
    text = head + "".join(f"{file} {label}\n" for file, label in zip(IMAGES, labels * 3, strict=True))
    assert index_of(IMAGES | {"train.txt": text}, need=()).classes == sorted(label.strip('"') for label in labels)


@pytest.mark.parametrize(
    ("name", "text"), [("labels.csv", ""), ("labels.csv", "file,label\n"), ("metadata.jsonl", "\n")]
)
def test_an_empty_table_does_not_make_the_folders_classes(name, text, index_of):
    with pytest.raises(DataError, match="has no rows"):
        index_of(BY_CAMERA | {name: text}, need=())


def test_row_numbers_and_captions_are_not_labels(index_of):
    images = {f"{number}.jpg": "" for number in range(30)}
    with pytest.raises(DataError, match="a class of its own"):
        index_of(images | {"train.txt": "".join(f"{n} {name}\n" for n, name in enumerate(images))}, need=())


@pytest.mark.parametrize("masks", ["masks/{}.png", "photos/{}.png"])
def test_an_id_that_fits_a_photo_and_a_mask_stops(masks, index_of):
    files = under("photos") | {masks.format(file[:-4]): "mask" for file in IMAGES}
    prefix = "photos/" * masks.startswith("photos")
    with pytest.raises(DataError, match=r"could mean \S+ or \S+\. List each image by its whole path"):
        index_of(files | {"labels.csv": "id,label\n" + rows(prefix + "{stem},{name}")}, need=())


def test_paths_may_be_absolute_and_the_folders_above_them_mark_nothing(tmp_path):
    root = tmp_path / "test"
    write(root, under("a") | {"labels.csv": rows(f"{root}/a/{{file}},{{name}}")})
    assert is_right(open_index(root, cache=tmp_path, need=()))


def test_missing_repeated_and_hidden_files_keep_their_rows(index_of):
    files = IMAGES | {".d.jpg": "daisy", "val.txt": "d0.jpg daisy\nd0.jpg daisy\n.d.jpg daisy\ngone.jpg daisy\n"}
    val = index_of(files, need=("val",)).val
    assert list(val.names) == ["d0.jpg", "d0.jpg", ".d.jpg", "gone.jpg"]


def test_the_same_path_in_two_splits_is_two_images(index_of):
    files = {"train/1.jpg": "t", "val/1.jpg": "v", "train.txt": "1.jpg cat", "val.txt": "1.jpg cat"}
    index = index_of(files, need=())
    assert (index.train.read(0), index.val.read(0)) == (b"t", b"v")


def test_files_that_name_no_images_are_only_mentioned(index_of):
    numbered = {f"train/{kind}/{n}.jpg": kind for kind in KINDS for n in range(2)}
    others = {"train.txt": "Taken in May.", "classes.csv": "id,name\n0,a\n1,b\n2,c", "README.txt": rows("{number}.jpg")}
    of_a_run = {"runs/a/result.json": "{}", "runs/a/predictions.csv": "\n".join(numbered)}
    index = index_of(numbered | others | of_a_run, need=())
    assert index.layout == "class folders; not used: classes.csv, train.txt"


BOTH_IN_CLASSES = under("{name}", IMAGES | OTHERS)
SET_ASIDE = {
    "a folder": in_paths("images/train", "images/test"),
    "a longer folder": in_paths("a/training_set/b", "a/Testing/b"),
    "folders with other names": in_paths("images/train2017", "images/imgs_test"),
    "only the test folder": in_paths("images", "images/test"),
    "a column": marked("file,label,Split\n", "{file},{name},train", "{file},{name},TESTING"),
    "is_test": marked("file,label,is_test\n", "{file},{name},False", "{file},{name},True"),
    "is_train": marked("file,is_training_image,label\n", "{file},1,{name}", "{file},0,{name}"),
    "a tick": marked("file,label,Test\n", "{file},{name},", "{file},{name},x"),
    "the training list's column": under("train", IMAGES | OTHERS)
    | {"train.csv": "file,label,set\n" + rows("{file},{name},train") + rows("{file},{name},test", OTHERS)},
    "a test list": BOTH_IN_CLASSES | {"meta/test_list.csv": "label,file\n" + rows("{name},{name}/{file}", OTHERS)},
    "a test list of paths": BOTH_IN_CLASSES | {"test.txt": rows("{name}/{file}", OTHERS)},
    "no labels": BOTH_IN_CLASSES
    | {"list.csv": "file,split\n" + rows("{name}/{file},train") + rows("{name}/{file},test", OTHERS)},
    "among class folders": under("train", BOTH_IN_CLASSES)
    | {"labels.csv": "file,label,split\n" + rows("{name}/{file},{name},train") + rows("{file},{name},test", OTHERS)},
}


def file_names(split):
    return [name.rpartition("/")[2] for name in split.names]


@pytest.mark.parametrize("how", SET_ASIDE)
def test_test_rows_are_left_out_and_counted_and_can_be_validated_on(how, index_of):
    index = index_of(SET_ASIDE[how], need=())
    assert (file_names(index.train), index.val, is_right(index)) == (list(IMAGES), None, True)
    assert re.search("left out: .*6 (test rows|images in test)", index.layout)
    with pytest.raises(DataError, match=r"no validation split.*data\.val_split=test"):
        index_of({})
    index = index_of({}, val_split="test")
    assert (file_names(index.train), file_names(index.val), is_right(index, "val")) == ([*IMAGES], [*OTHERS], True)


def test_test_rows_need_no_labels_or_images(index_of):
    files = under("images") | {"labels.csv": rows("images/{file},{name}") + rows("test/{stem},", OTHERS)}
    assert is_right(index_of(files, need=()))


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        (in_paths("images/train", "images/valid"), {}),
        (marked("file,label,is_valid\n", "{file},{name},False", "{file},{name},True"), {}),
        (under("train") | under("val", OTHERS) | {"labels.csv": rows("{file},{name}", IMAGES | OTHERS)}, {}),
        (
            under("train", IMAGES | OTHERS)
            | {"train.csv": rows("train/{file},{name}"), "val.csv": rows("train/{file},{name}", OTHERS)},
            {},
        ),
        (marked("file,label,split\n", "{file},{name},train", "{file},{name},Dev"), {"val_split": "dev"}),
        (under("train/{name}") | under("Holdout/{name}", OTHERS), {"val_split": "holdout"}),
        (under("seg_train/{name}") | under("seg_test/{name}", OTHERS), {"val_split": "test"}),
        (
            IMAGES
            | OTHERS
            | {"a/signs_train.csv": rows("{file},{name}"), "a/signs_valid.csv": rows("{file},{name}", OTHERS)},
            {"labels": "a/signs_train.csv"},
        ),
        (
            under("train")
            | under("val", OTHERS)
            | {"train/gt.csv": rows("{file},{name}"), "val/gt.csv": rows("{file},{name}", OTHERS)},
            {"labels": "train/gt.csv"},
        ),
    ],
    ids=[
        "folders",
        "fast.ai",
        "bare names",
        "own lists",
        "dev rows",
        "a folder",
        "renamed",
        "lists alike",
        "one in each",
    ],
)
def test_validation_rows_are_found_for_training_and_for_evaluation_alone(files, settings, index_of):
    index = index_of(files, **settings)
    assert (file_names(index.train), file_names(index.val), is_right(index, "val")) == ([*IMAGES], [*OTHERS], True)
    assert index_of({}, need=("val",), classes=KINDS, **settings).val.fingerprint == index.val.fingerprint


@pytest.mark.parametrize(
    ("used", "test"),
    [("images/", "images_test/"), ("img_", "test_"), ("a/", "a_val/"), ("T_", "PublicTest_")],
)
def test_paths_that_look_like_a_test_set_stop(used, test, index_of):
    files = {f"{prefix}{file}": kind for prefix in (used, test) for file, kind in IMAGES.items()}
    with pytest.raises(DataError, match=f"such as {test}d0.jpg, which look like a test"):
        index_of(files | {"labels.csv": rows("{file},{name}", files)}, need=())
    assert is_right(index_of({}, need=(), split_column="none"), images=12)


@pytest.mark.parametrize("path", ["{name}_{n}.jpg", "{name}/{n}.jpg", "images/{name}/train_{n}.jpg"])
@pytest.mark.parametrize("label", ["{name}", "{number}"])
@pytest.mark.parametrize("classes", [["car", "test", "valid"], ["test_card", "test_tube", "train"]])
def test_images_may_be_named_for_their_classes(classes, label, path, index_of):
    files = {path.format(name=name, n=n): name for name in classes for n in range(2)}
    text = "".join(f"{file},{label.format(name=name, number=classes.index(name))}\n" for file, name in files.items())
    index = index_of(files | {"labels.csv": text}, need=())
    assert (len(index.train), len(index.classes), index.layout) == (6, 3, "CSV file")


@pytest.mark.parametrize("place", ["each split", "above the splits", "no splits"])
@pytest.mark.parametrize(
    ("suffix", "images"), [("csv", IMAGES), ("csv", BY_CAMERA), ("jsonl", BY_CAMERA), ("parquet", under("images"))]
)
def test_hugging_faces_metadata_gives_the_labels(suffix, place, images, index_of):
    def listing(images):
        return records(suffix, [{"file_name": file, "label": kind} for file, kind in images.items()])

    both = under("train", images) | under("validation", images)
    files = {
        "each split": both | {f"{split}/metadata.{suffix}": listing(images) for split in ("train", "validation")},
        "above the splits": both | {f"metadata.{suffix}": listing(both)},
        "no splits": images | {f"metadata.{suffix}": listing(images)},
    }
    index = index_of(files[place], need=())
    assert is_right(index)
    assert index.val is None if place == "no splits" else is_right(index, "val")


def test_metadata_may_hold_more_than_the_label(index_of):
    dicts = [{"text": 'A "b",\n\tc', "labels": [k], "file_name": f, "box": {"x": [1]}} for f, k in BY_CAMERA.items()]
    index = index_of(under("train", BY_CAMERA) | {"train/metadata.jsonl": records("jsonl", dicts[1:])}, need=())
    assert is_right(index, images=5)
    assert index.layout == "JSON Lines file (left out: 1 images that metadata.jsonl does not list)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"file_name": "d0.jpg", "label": "a"}\n{"file_name"', "line 2 .* not a JSON object"),
        ("[1]", "row 1 .* not a JSON object"),
        ('{"file_name": "d0.jpg", "labels": ["a", "b"]}', "several labels"),
    ],
)
def test_a_record_that_cannot_be_read_stops(text, message, index_of):
    with pytest.raises(DataError, match=message):
        index_of(IMAGES | {"metadata.jsonl": text}, need=())


@pytest.mark.parametrize("folder", ["train", "."])
@pytest.mark.parametrize("label", [str, KINDS.index], ids=["names", "numbers"])
def test_a_table_that_repeats_the_class_folders_changes_nothing(label, folder, index_of):
    plain = index_of(under(folder, IN_CLASSES), need=())
    dicts = [{"file_name": path, "label": label(kind)} for path, kind in reversed(IN_CLASSES.items())]
    beside = index_of({f"{folder}/metadata.jsonl": records("jsonl", dicts)}, need=())
    assert (beside.classes, beside.train.fingerprint) == (KINDS, plain.train.fingerprint)


def embedded(**more):
    return [
        {"image": {"bytes": kind.encode(), "path": file}, "label": KINDS.index(kind)} | more
        for file, kind in IMAGES.items()
    ]


def test_parquet_columns_go_by_their_headings_too(index_of):
    schema = class_labels(camera=["left", "right"], label=KINDS)
    files = {"train.parquet": records("parquet", embedded(camera=1), **schema)}
    assert index_of(files, need=(), allow_parquet=True).classes == KINDS
    assert index_of({}, need=(), allow_parquet=True, label_column="camera").classes == ["right"]


def test_a_parquet_lists_numbers_take_the_names_in_its_schema(index_of):
    dicts = [{"file_name": file, "label": KINDS[::-1].index(kind)} for file, kind in IMAGES.items()]
    file = records("parquet", dicts, **class_labels(label=KINDS[::-1]))
    assert is_right(index_of(IMAGES | {"metadata.parquet": file}, need=()))


def test_a_parquet_file_of_images_from_several_splits_is_refused(index_of):
    file = records("parquet", embedded(split="train") + embedded(split="test"))
    with pytest.raises(DataError, match="mixes the splits test, train"):
        index_of({"all.parquet": file}, need=(), allow_parquet=True)


def test_test_images_with_a_dummy_label_are_no_class(index_of):
    with pytest.raises(DataError, match="look like a test"):
        index_of(in_paths("images", "images_test", "unknown"), need=())


def test_a_shards_labels_are_checked_like_a_tables(index_of):
    assert contents(index_of({"a.tar": tar({"a.jpg": "", "a.cls": "cat\r\n".encode("utf-16")})}, need=()), "train") == [
        ("cat", b"")
    ]
    for label, message in (("1\n2", "several labels"), ("-1", "no label"), ("1\0", "NUL")):
        with pytest.raises(DataError, match=message):
            index_of({"a.tar": tar({"a.jpg": "", "a.cls": label})}, need=())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": "nope.csv"}, r"no file \S+nope\.csv.* Its tables: labels\.csv"),
        ({"label_column": "nope"}, "Its header is: file, label"),
        ({"split_column": "nope"}, "which is the split column"),
        ({"encoding": "klingon"}, "klingon is unknown"),
        ({"val_split": "dev"}, "no split called dev"),
        ({"val_split": "training"}, r"data\.holdout"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(settings, message, index_of):
    with pytest.raises(DataError, match=message):
        index_of(IMAGES | {"labels.csv": "file,label\n" + rows("{file},{name}")}, need=(), **settings)


@pytest.mark.parametrize("heading", ["class id", "größe (cm)", "it's, $(so)", "1.10"])
def test_the_setting_in_a_message_can_be_typed_as_it_stands(heading):
    typed = shlex.split(setting("label_column", heading))
    assert composed(["data=folder", "data.root=a", *typed])[0].data.label_column == heading

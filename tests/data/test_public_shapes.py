"""Stand-ins for the folders that public datasets come in. Each gives its true classes and splits, or says why not.

A case is the files, and then what a user meets: each step is a part of the message that stops them, and the settings or
files with which they follow its advice. It ends with the classes and the splits' sizes, unless it cannot be trained on.
"""

import re

import pytest

from halfstep.data.errors import DataError
from halfstep.data.readers import open_index
from halfstep.data.readers.settings import Reading
from tests.support.layouts import contents, write
from tests.support.tables import KINDS

TRAIN, VAL, TEST = range(1000, 1009), range(2000, 2006), range(3000, 3003)
NUMBERS, FROM_ONE = ["0", "1", "2"], ["1", "2", "3"]


def fill(template, n, names=KINDS):
    """Image number `n` is of class `n % 3`."""
    k = n % 3
    hot = ",".join(str(int(k == column)) for column in range(3))
    return template.format(n=n, k=k, k1=k + 1, name=names[k], initial=names[k][0], hot=hot, half=n % 2)


def images(template, *ranges):
    """Each holds its true class's number."""
    return {fill(template, n): str(n % 3) for numbers in ranges for n in numbers}


def masks(template, *ranges):
    return dict.fromkeys(images(template, *ranges), "mask")


def lines(template, *ranges, names=KINDS):
    return "".join(f"{fill(template, n, names)}\n" for numbers in ranges for n in numbers)


def tagged(*labels):
    return "".join(f"{n},{labels[n % len(labels)]}\n" for n in TRAIN)


HOLD_OUT = ("data.holdout=0.1", {"holdout": 0.3})
ON_TEST = ("data.val_split=test", {"val_split": "test"})
FLAT = images("images/{n}.jpg", TRAIN)
NUMBERED = FLAT | {"train.txt": lines("images/{n}.jpg {k}", TRAIN)}
PET_LISTS = {"list": (TRAIN, TEST), "trainval": (TRAIN,), "test": (TEST,)}
PETS = {f"annotations/{name}.txt": lines("{name}_{n} {k1} 1 {k1}", *parts) for name, parts in PET_LISTS.items()}
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}
AIRCRAFT = ["707-320", "Boeing 717", "F/A-18"]
CYRILLIC = ["мак", "роза", "тюльпан"]
ISIC = "ISIC2018_Task3_{0}_GroundTruth/ISIC2018_Task3_{0}_GroundTruth.csv"


def table(name):
    return f"data.labels={name}", {"labels": name}


def column(kind, name):
    return f"data.{kind}_column", {f"{kind}_column": name}


def in_class_folders(**splits):
    return {
        path: k for split, part in splits.items() for path, k in images(f"{split}/{{name}}/{{n}}.jpg", part).items()
    }


SHAPES = {
    "Oxford Pets": (
        images("images/{name}_{n}.jpg", TRAIN, TEST) | masks("annotations/trimaps/{name}_{n}.png", TRAIN, TEST) | PETS,
        table("annotations/trainval.txt"),
        ("Add a header", {name: "file label a b\n" + text for name, text in PETS.items()}),
        ON_TEST,
        (FROM_ONE, 9, 3),
    ),
    "CUB-200": (
        images("images/{name}/{name}_{n}.jpg", TRAIN)
        | {"images.txt": lines("{n} {name}/{name}_{n}.jpg", TRAIN), "image_class_labels.txt": lines("{n} {k1}", TRAIN)}
        | {"train_test_split.txt": lines("{n} {half}", TRAIN), "classes.txt": lines("{k1} {name}", range(3))},
        ("images holds only further folders", {"root": "images"}),
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "HAM10000": (
        images("HAM10000_images_part_{half}/ISIC_{n}.jpg", TRAIN)
        | {"HAM10000_metadata.csv": "lesion_id,image_id,dx,age\n" + lines("HAM_{n},ISIC_{n},{name},80.0", TRAIN)},
        table("HAM10000_metadata.csv"),
        column("label", "dx"),
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "ISIC 2018": (
        images("ISIC2018_Task3_Training_Input/ISIC_{n}.jpg", TRAIN)
        | images("ISIC2018_Task3_Validation_Input/ISIC_{n}.jpg", VAL)
        | {ISIC.format("Training"): "image,daisy,roses,tulips\n" + lines("ISIC_{n},{hot}", TRAIN)}
        | {ISIC.format("Validation"): "image,daisy,roses,tulips\n" + lines("ISIC_{n},{hot}", VAL)},
        table(ISIC.format("Training")),
        (KINDS, 9, 6),
    ),
    "Food-101": (
        images("images/{name}/{n}.jpg", TRAIN, TEST)
        | {"meta/train.txt": lines("{name}/{n}", TRAIN), "meta/test.txt": lines("{name}/{n}", TEST)}
        | {"meta/classes.txt": "\n".join(KINDS), "meta/labels.txt": "\n".join(KINDS).title()},
        table("meta/train.txt"),
        ON_TEST,
        (KINDS, 9, 3),
    ),
    "GTSRB on Kaggle": (
        images("Train/{k}/{n}.png", TRAIN)
        | images("Test/{n}.png", TEST)
        | masks("Meta/{k}.png", TEST)
        | {"Train.csv": "Width,Roi.X1,ClassId,Path\n" + lines("27,5,{k},Train/{k}/{n}.png", TRAIN)}
        | {"Test.csv": "Width,Roi.X1,ClassId,Path\n" + lines("27,5,{k},Test/{n}.png", TEST)}
        | {"Meta.csv": "Path,ClassId,ShapeId\n" + lines("Meta/{k}.png,{k},1", TEST)},
        ON_TEST,
        (NUMBERS, 9, 3),
    ),
    "GTSRB": (
        images("Final_Training/Images/{k}/{n}.ppm", TRAIN) | images("Final_Test/Images/{n}.ppm", TEST),
        ("Images holds only further folders", {"root": "Final_Training/Images"}),
        HOLD_OUT,
        (NUMBERS, 6, 3),
    ),
    "Stanford Dogs": (
        images("Images/{name}/{n}.jpg", TRAIN) | masks("Annotation/{name}/{n}", TRAIN) | {"train_list.mat": "MATLAB"},
        ("Images holds only further folders", {"root": "Images"}),
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "Stanford Cars": (
        images("cars_train/{n}.jpg", TRAIN) | images("cars_test/{n}.jpg", TEST) | {"devkit/cars_meta.mat": "MATLAB"},
        ("may be splits, not classes.*data=torchvision", None),
    ),
    "DTD": (
        images("images/{name}/{name}_{n}.jpg", TRAIN, VAL, TEST)
        | {f"labels/{s}{fold}.txt": lines("{name}/{name}_{n}.jpg", SPLITS[s]) for s in SPLITS for fold in (1, 10)},
        table("labels/train1.txt"),
        (KINDS, 9, 6),
    ),
    "Aircraft": (
        images("images/{n}.jpg", TRAIN, VAL, TEST)
        | {f"images_variant_{split}.txt": lines("{n} {name}", part, names=AIRCRAFT) for split, part in SPLITS.items()},
        ("only one class, images.*data.labels", {"labels": "images_variant_train.txt"}),
        (AIRCRAFT, 9, 6),
    ),
    "Places365": (
        images("data_256/{initial}/{name}/{n}.jpg", TRAIN)
        | images("val_256/Places365_val_{n}.jpg", VAL)
        | {"places365_train_standard.txt": lines("/{initial}/{name}/{n}.jpg {k}", TRAIN)}
        | {"places365_val.txt": lines("Places365_val_{n}.jpg {k}", VAL)},
        table("places365_train_standard.txt"),
        ("no folder or list is called val", {"val.txt": lines("Places365_val_{n}.jpg {k}", VAL)}),
        (KINDS, 9, 6),
    ),
    "SUN397": (
        images("a/a{name}/{n}.jpg", TRAIN) | images("b/b{name}/{n}.jpg", VAL),
        ("a holds only further folders.*data=torchvision", None),
    ),
    "MIT Indoor": (
        images("Images/{name}/{n}.jpg", TRAIN, VAL, TEST)
        | {"TrainImages.txt": lines("{name}/{n}.jpg", TRAIN), "TestImages.txt": lines("{name}/{n}.jpg", TEST)},
        table("TrainImages.txt"),
        ON_TEST,
        (KINDS, 9, 3),
    ),
    "Intel scenes": (
        in_class_folders(**{"seg_train/seg_train": TRAIN, "seg_test/seg_test": TEST})
        | images("seg_pred/seg_pred/{n}.jpg", VAL),
        ON_TEST,
        (KINDS, 9, 3),
    ),
    "malaria cells, with a copy inside": (
        images("{name}/{n}.png", TRAIN) | images("cell_images/{name}/{n}.png", TRAIN),
        ("cell_images holds only further folders", {"root": "cell_images"}),
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "chest X-rays with masks": (
        images("Train/{name}/images/{n}.png", TRAIN) | masks("Train/{name}/lung masks/{n}.png", TRAIN),
        ("Move the masks away", None),
    ),
    "dogs-vs-cats": (
        images("train/{name}.{n}.jpg", TRAIN) | images("test1/{n}.jpg", TEST) | {"sampleSubmission.csv": "id,label"},
        ("train have no labels.*train.csv", {"train.csv": lines("{name}.{n}.jpg,{name}", TRAIN)}),
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "dog breeds": (
        images("train/a{n}.jpg", TRAIN)
        | images("test/a{n}.jpg", TEST)
        | {"labels.csv": "id,breed\n" + lines("a{n},{name}", TRAIN), "sample_submission.csv": lines("a{n},0.3", TEST)},
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "cassava": (
        images("train_images/{n}.jpg", TRAIN)
        | images("test_images/{n}.jpg", TEST)
        | {"train.csv": "image_id,label\n" + lines("{n}.jpg,{k}", TRAIN), "train_tfrecords/0.tfrec": ""}
        | {"label_num_to_disease_map.json": '{"0": "daisy", "1": "roses", "2": "tulips"}'},
        HOLD_OUT,
        (NUMBERS, 6, 3),
    ),
    "APTOS": (
        images("train_images/a{n}.png", TRAIN)
        | images("test_images/a{n}.png", TEST)
        | {
            "train.csv": "id_code,diagnosis\n" + lines("a{n},{k}", TRAIN),
            "test.csv": "id_code\n" + lines("a{n}", TEST),
        },
        HOLD_OUT,
        (NUMBERS, 6, 3),
    ),
    "Plant Pathology": (
        images("images/Train_{n}.jpg", TRAIN)
        | images("images/Test_{n}.jpg", TEST)
        | {"train.csv": "image_id,daisy,roses,tulips\n" + lines("Train_{n},{hot}", TRAIN)}
        | {"test.csv": "image_id\n" + lines("Test_{n}", TEST)},
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "Planet": (
        images("train-jpg/{n}.jpg", TRAIN)
        | masks("test-jpg/{n}.jpg", TEST)
        | {
            "train_v2.csv": "image_name,tags\n" + tagged("haze wood", "clear wood", "clear road wood", "haze lake wood")
        },
        table("train_v2.csv"),
        column("label", "tags"),
        ("several labels", None),
    ),
    "birds": (
        in_class_folders(train=TRAIN, valid=VAL, test=TEST)
        | {
            "birds.csv": "class id,filepaths,labels,data set\n"
            + lines("{k}.0,train/{name}/{n}.jpg,{name},train", TRAIN)
            + lines("{k}.0,valid/{name}/{n}.jpg,{name},valid", VAL)
            + lines("{k}.0,test/{name}/{n}.jpg,{name},test", TEST)
        },
        table("birds.csv"),
        column("label", "labels"),
        column("split", "data set"),
        (KINDS, 9, 6),
    ),
    "butterflies": (
        images("train/Image_{n}.jpg", TRAIN)
        | masks("test/Image_{n}.jpg", TRAIN)
        | {"Training_set.csv": "filename,label\n" + lines("Image_{n}.jpg,{name}", TRAIN)}
        | {"Testing_set.csv": "filename\n" + lines("Image_{n}.jpg", TRAIN)},
        table("Training_set.csv"),
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "CelebA": (
        images("img_align_celeba/img_align_celeba/{n}.jpg", TRAIN)
        | {"list_attr_celeba.csv": "image_id,Bald,Smiling\n" + tagged("1,-1", "-1,1")}
        | {"list_eval_partition.csv": "image_id,partition\n" + lines("{n}.jpg,{k}", TRAIN)},
        table("list_attr_celeba.csv"),
        column("label", "Smiling"),
        ("only the mark '-1'.*classes.txt", None),
    ),
    "CheXpert": (
        images("train/patient{n}/study1/view1.jpg", TRAIN)
        | images("valid/patient{n}/study1/view1.jpg", VAL)
        | {"train.csv": "Path,Sex,Edema\n" + lines("set/train/patient{n}/study1/view1.jpg,Male,{k}.0", TRAIN)}
        | {"valid.csv": "Path,Sex,Edema\n" + lines("set/valid/patient{n}/study1/view1.jpg,Male,{k}.0", VAL)},
        column("label", "Edema"),
        (NUMBERS, 9, 6),
    ),
    "NIH chest X-rays": (
        images("images_00{half}/images/{n}.png", TRAIN)
        | {"Data_Entry_2017.csv": "Image Index,Finding Labels\n" + lines("{n}.png,{name}|Mass", TRAIN)},
        table("Data_Entry_2017.csv"),
        column("image", "Image Index"),
        column("label", "Finding Labels"),
        ("several labels", None),
    ),
    "MVTec": (
        images("bottle/train/good/{n}.png", TRAIN)
        | images("bottle/test/{name}/{n}.png", TEST)
        | images("cable/train/good/{n}.png", VAL),
        ("bottle holds only further folders", {"root": "bottle"}),
        ("only one class, good", None),
    ),
    "PASCAL VOC": (
        images("JPEGImages/2008_{n}.jpg", TRAIN)
        | masks("SegmentationClass/2008_{n}.png", TRAIN)
        | {"ImageSets/Main/daisy_train.txt": lines("2008_{n} -1", TRAIN)},
        ("JPEGImages is unlikely to be a class", None),
    ),
    "Office-Home": (
        in_class_folders(**{"Art": TRAIN, "Real World": VAL}),
        ("Art holds only further folders", {"root": "Art"}),
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "DomainNet": (
        images("clipart/{name}/{n}.jpg", TRAIN, TEST)
        | images("real/{name}/{n}.jpg", VAL)
        | {f"clipart_{split}.txt": lines("clipart/{name}/{n}.jpg {k}", SPLITS[split]) for split in ("train", "test")}
        | {"real_train.txt": lines("real/{name}/{n}.jpg {k}", VAL)},
        table("clipart_train.txt"),
        ON_TEST,
        (KINDS, 9, 3),
    ),
    "PACS": (
        images("kfold/photo/{name}/{n}.jpg", TRAIN, VAL)
        | {"photo_train_kfold.txt": lines("photo/{name}/{n}.jpg {k1}", TRAIN)}
        | {"photo_crossval_kfold.txt": lines("photo/{name}/{n}.jpg {k1}", VAL)},
        table("photo_train_kfold.txt"),
        ("data.val_split", {"val_split": "crossval"}),
        (KINDS, 9, 6),
    ),
    "mini-ImageNet": (
        images("images/{n}.jpg", TRAIN, VAL)
        | {"train.csv": "filename,label\n" + lines("{n}.jpg,{name}", TRAIN)}
        | {"val.csv": "filename,label\n" + lines("{n}.jpg,other {name}", VAL)},
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "Roboflow folders": (
        in_class_folders(train=TRAIN, valid=VAL, test=TEST) | {"README.roboflow.txt": "Exported"},
        (KINDS, 9, 6),
    ),
    "Roboflow boxes": (
        images("train/{n}.jpg", TRAIN)
        | images("valid/{n}.jpg", VAL)
        | {"train/_annotations.csv": "filename,width,class,xmin\n" + lines("{n}.jpg,416,{name},7", TRAIN)}
        | {"valid/_annotations.csv": "filename,width,class,xmin\n" + lines("{n}.jpg,416,{name},7", VAL)},
        table("train/_annotations.csv"),
        (KINDS, 9, 6),
    ),
    "Roboflow COCO": (
        images("train/{n}.jpg", TRAIN) | {"train/_annotations.coco.json": '{"images": [{"file_name": "1000.jpg"}]}'},
        table("train/_annotations.coco.json"),
        ("one JSON object.*Write a CSV file", None),
    ),
    "photos beside masks": (
        images("photos/{n}.jpg", TRAIN) | masks("masks/{n}.png", TRAIN),
        ("masks is unlikely to be a class", None),
    ),
    "YOLO": (
        images("train/images/{n}.jpg", TRAIN) | masks("train/labels/{n}.txt", TRAIN) | {"data.yaml": "nc: 3"},
        ("only one class, images", None),
    ),
    "YOLO with splits inside": (
        images("images/train/{n}.jpg", TRAIN) | images("images/val/{n}.jpg", VAL) | masks("labels/val/{n}.txt", VAL),
        ("images holds only further folders", {"root": "images"}),
        ("train have no labels", None),
    ),
    "Hugging Face folders": (
        in_class_folders(**{"data/train": TRAIN, "data/validation": VAL}) | {"README.md": ""},
        ("data holds only further folders", {"root": "data"}),
        (KINDS, 9, 6),
    ),
    "a workbook": (
        FLAT | {"grades.xlsx": "PK"},
        ("only one class", {"labels": "grades.xlsx"}),
        ("Save it as CSV", None),
    ),
    "Label Studio": (
        FLAT | {"labels.csv": "image,label\n" + tagged("rust", "scab", '"{""choices"":[""mould"",""rot""]}"')},
        ("an object for a label", None),
    ),
    "FER2013's splits": (
        images("images/{n}.jpg", TRAIN, VAL, TEST)
        | {
            "labels.csv": "image,label,Usage\n"
            + lines("{n}.jpg,{name},Training", TRAIN)
            + lines("{n}.jpg,{name},PublicTest", VAL)
            + lines("{n}.jpg,{name},PrivateTest", TEST)
        },
        column("split", "Usage"),
        ("data.val_split", {"val_split": "PublicTest"}),
        (KINDS, 9, 6),
    ),
    "WILDS": (
        images("images/{n}.jpg", TRAIN, VAL, TEST)
        | {
            "metadata.csv": "filename,label,split\n"
            + lines("{n}.jpg,{name},train", TRAIN)
            + lines("{n}.jpg,{name},val", VAL)
            + lines("{n}.jpg,{name},id_val", TEST)
        },
        ("set both data.val_split and data.split_column=split", {"split_column": "split", "val_split": "val"}),
        (KINDS, 9, 6),
    ),
    "Roboflow folders with unlabelled images": (
        in_class_folders(train=TRAIN, valid=VAL) | masks("train/Unlabeled/{n}.jpg", TEST),
        ("Unlabeled is unlikely to be a class", None),
    ),
    "breast ultrasound": (
        images("{name}/{name} ({n}).png", TRAIN) | masks("{name}/{name} ({n})_mask.png", TRAIN),
        (r"_mask.png would be read .* Move the masks away", None),
    ),
    "faces with masks": (images("{name}/{n}_mask.png", TRAIN), HOLD_OUT, (KINDS, 6, 3)),
    "IP102": (
        NUMBERED | {"classes.txt": lines("{k1} {name}", range(3))},
        ("names run from 1 to 3, and the labels from 0 to 2", {"classes.txt": lines("{k} {name}", range(3))}),
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "iNaturalist": (
        FLAT | {"train2019.json": '{\n "images": [\n  {"file_name": "images/1000.jpg"}\n ]\n}'},
        ("only one class", {"labels": "train2019.json"}),
        ("one JSON object.*Write a CSV file", None),
    ),
    # Tables that were once misread.
    "a column of masks first": (
        FLAT
        | masks("masks/{n}.png", TRAIN)
        | {"labels.csv": "mask_path,image_path,label\n" + lines("masks/{n}.png,images/{n}.jpg,{name}", TRAIN)},
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "labels of two words": (
        FLAT | {"train.txt": "image class id\n" + lines("images/{n}.jpg red {name}", TRAIN)},
        ("make the header `file label`", {"train.txt": "file label\n" + lines("images/{n}.jpg red {name}", TRAIN)}),
        HOLD_OUT,
        ([f"red {kind}" for kind in KINDS], 6, 3),
    ),
    "a title over the names": (
        NUMBERED | {"classes.txt": "\n".join(["Flowers", *KINDS])},
        ("Start each name's line with its number", {"classes.txt": lines("{k} {name}", range(3))}),
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "a first name like a header": (
        NUMBERED | {"classes.txt": "first class\neconomy\nbusiness\npremium"},
        ("4 lines, which do not fit labels from 0 to 2", None),
    ),
    "a names file in capitals": (NUMBERED | {"Classes.txt": "\n".join(KINDS)}, HOLD_OUT, (KINDS, 6, 3)),
    "several labels": (
        FLAT | {"labels.csv": "file,labels\n" + tagged("rust", "scab", "rust;scab")},
        ("several labels, 'rust;scab'", None),
    ),
    "Cyrillic": (
        FLAT | {"labels.csv": lines("images/{n}.jpg,{name}", TRAIN, names=CYRILLIC).encode("cp1251")},
        ("data.encoding=cp1251", {"encoding": "cp1251"}),
        HOLD_OUT,
        (CYRILLIC, 6, 3),
    ),
    "a column of places": (
        FLAT | {"labels.csv": "file,label,place\n" + tagged("daisy,train station", "roses,test track", "tulips,bay")},
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "a column of objects": (
        FLAT
        | {
            "labels.csv": "file,label,object\n"
            + lines("{n},{name},train", TRAIN[:5])
            + lines("{n},{name},test tube", TRAIN[5:7])
            + lines("{n},{name},bay", TRAIN[7:])
        },
        HOLD_OUT,
        (KINDS, 6, 3),
    ),
    "a test folder among the rows": (
        FLAT
        | images("images_test/{n}.jpg", TEST)
        | {"labels.csv": lines("images/{n}.jpg,{name}", TRAIN) + lines("images_test/{n}.jpg,{name}", TEST)},
        ("images_test/3000.jpg, which look like a test", None),
    ),
    "one-hot columns": (
        images("train/{n}.jpg", TRAIN)
        | images("valid/{n}.jpg", VAL)
        | {"train/_classes.csv": "filename, daisy, roses, tulips\n" + lines("{n}.jpg,{hot}", TRAIN)}
        | {"valid/_classes.csv": "filename, daisy, roses, tulips\n" + lines("{n}.jpg,{hot}", VAL)},
        (KINDS, 9, 6),
    ),
    "train and test": (in_class_folders(train=TRAIN, test=TEST), ON_TEST, (KINDS, 9, 3)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_following_each_messages_advice_leads_to_the_true_classes_and_splits(shape, tmp_path):
    files, *steps = SHAPES[shape]
    top, settings = write(tmp_path / "set", files), {}

    def read():
        root = top / settings.get("root", "")
        return open_index(root, Reading.of(settings), cache=tmp_path / "cache", holdout=settings.get("holdout"))

    for message, remedy in steps[:-1] if steps[-1][-1] else steps:
        with pytest.raises(DataError, match=re.compile(message, re.DOTALL)):
            read()
        if remedy is None:
            return
        write(top, {name: text for name, text in remedy.items() if "." in name})
        settings |= remedy

    classes, train, val = steps[-1]
    index = read()
    assert (index.classes, len(index.train), len(index.val)) == (sorted(classes), train, val)
    for label, image in contents(index, "train") + contents(index, "val"):
        assert label == classes[int(image)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": "studies.csv"}, "studies.csv has no rows of an image and its label"),
        ({"label_column": "grade"}, "data.label_column is set, but no table"),
    ],
)
def test_class_folders_never_stand_in_for_a_table_that_a_setting_asks_for(tmp_path, settings, message):
    """As in MURA, whose table labels folders of images."""
    files = images("train/XR_{half}/patient{n}/1.png", TRAIN) | images("valid/XR_{half}/patient{n}/1.png", VAL)
    root = write(tmp_path / "set", files | {"studies.csv": lines("train/XR_{half}/patient{n}/,{name}", TRAIN)})
    with pytest.raises(DataError, match=message):
        open_index(root, Reading.of(settings), cache=tmp_path / "cache")

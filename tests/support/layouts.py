"""One small dataset, written in each layout. A dataset is {split: [(file name, class, bytes), ...]}."""

import io
import json
import tarfile

import numpy as np
from PIL import Image
from scipy.io import savemat

from tests.support.runs import COLOURS

SYNSETS = ["n01440764", "n02102040", "n03000684"]
DEVKIT_IDS = dict(zip(SYNSETS, (3, 1, 2), strict=True))  # like the real ones: from 1, and in another order


def encode(pixels, kind="JPEG", **options):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, kind, **options)
    return encoded.getvalue()


def small_imagenet():
    rng = np.random.default_rng(0)
    colour_of = dict(zip(SYNSETS, COLOURS.values(), strict=True))

    def image(synset):
        return encode(rng.normal(colour_of[synset], 40, (*rng.integers(30, 50, 2), 3)).clip(0, 255).astype(np.uint8))

    answers = [SYNSETS[label] for label in (2, 0, 1, 1, 2, 2, 0, 2, 1, 2)]
    return {
        "train": [(f"{synset}_{n}.JPEG", synset, image(synset)) for synset in SYNSETS for n in range(7, 12)],
        "val": [(f"ILSVRC2012_val_{n:08d}.JPEG", synset, image(synset)) for n, synset in enumerate(answers, 1)],
    }


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def tar(files, mode="w"):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def without_sources(root):
    """As the releases wrote a pack."""
    for path in root.glob("*-index.npz"):
        with np.load(path) as arrays:
            kept = {name: arrays[name] for name in arrays if not name.startswith("source_")}
        np.savez(path, **kept)
    return root


def contents(index, split):
    """What a split holds, whatever its order: (class, bytes) pairs."""
    samples = getattr(index, split)
    return sorted((index.classes[label], samples.read(sample)) for sample, label in enumerate(samples.labels))


def in_folders(samples, folder):
    return {f"{folder}/{synset}/{name}": image for name, synset, image in samples}


def flat(samples, folder):
    return {f"{folder}/{name}": image for name, _, image in samples}


def devkit_files(data):
    synsets = np.array([(id, synset) for synset, id in DEVKIT_IDS.items()], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(meta := io.BytesIO(), {"synsets": synsets})
    truth = "".join(f"{DEVKIT_IDS[synset]}\n" for _, synset, _ in data["val"])
    return {
        "ILSVRC2012_devkit_t12/data/meta.mat": meta.getvalue(),
        "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": truth,
    }


def solution_csv(answers):
    rows = [f"{name.split('.')[0]},{synset} 85 1 499 272 {synset} 1 2 3 4 \n" for name, synset in answers]
    return "ImageId,PredictionString\n" + "".join(np.random.default_rng(0).permutation(rows))


def class_tars(data):
    return {
        f"{synset}.tar": tar({name: image for name, label, image in reversed(data["train"]) if label == synset})
        for synset in reversed(SYNSETS)
    }


def class_folders(data):
    return in_folders(data["train"], "train") | in_folders(data["val"], "val")


def official_tars(data):
    return {
        "ILSVRC2012_img_train.tar": tar(class_tars(data)),
        "ILSVRC2012_img_val.tar": tar({name: image for name, _, image in reversed(data["val"])}),
        "ILSVRC2012_devkit_t12.tar.gz": tar(devkit_files(data), "w:gz"),
    }


def unpacked_once(data):
    tars = {f"train/{name}": content for name, content in class_tars(data).items()}
    return tars | flat(data["val"], "ILSVRC2012_img_val") | devkit_files(data)


def kaggle(data):
    return {
        **in_folders(data["train"], "ILSVRC/Data/CLS-LOC/train"),
        **flat(data["val"], "ILSVRC/Data/CLS-LOC/val"),
        "ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG": b"",
        "LOC_train_solution.csv": solution_csv(sample[:2] for sample in data["train"]),
        "LOC_val_solution.csv": solution_csv(sample[:2] for sample in data["val"]),
    }


def tiny_imagenet(data):
    return {
        **{f"train/{synset}/images/{name}": image for name, synset, image in data["train"]},
        **{f"train/{synset}/{synset}_boxes.txt": f"{synset}_7.JPEG\t0\t1\t2\t3\n" for synset in SYNSETS},
        **flat(data["val"], "val/images"),
        "val/val_annotations.txt": "".join(f"{name}\t{synset}\t0\t4\t60\t63\n" for name, synset, _ in data["val"]),
        "test/images/test_0.JPEG": "",
        "wnids.txt": "\n".join(SYNSETS),
        "words.txt": "".join(f"{synset}\tthing\n" for synset in SYNSETS),
    }


def sorted_tiny_imagenet(data):
    """As the usual script leaves it, with the table still there."""
    files = {name: content for name, content in tiny_imagenet(data).items() if not name.startswith("val/images/")}
    return files | in_folders(data["val"], "val")


def imagenet21k(data):
    files = in_folders(data["train"], "imagenet21k_train") | in_folders(data["val"], "imagenet21k_val")
    return files | {"imagenet21k_small_classes/n00004475/1.JPEG": ""}


def paddle_lists(data):
    return {
        **in_folders(data["train"], "train"),
        **flat(data["val"], "val"),
        "train_list.txt": "".join(f"train/{c}/{name} {SYNSETS.index(c)}\n" for name, c, _ in data["train"]),
        "val_list.txt": "".join(f"val/{name} {SYNSETS.index(c)}\n" for name, c, _ in data["val"]),
        "label_list.txt": "0 tench, Tinca tinca\n1 English springer\n2 chain saw\n",
    }


def caffe_lists(data):
    return {
        **in_folders(data["train"], "train"),
        **flat(data["val"], "val"),
        "train.txt": "".join(f"{c}/{name} {SYNSETS.index(c)}\n" for name, c, _ in data["train"]),
        "val.txt": "".join(f"{name} {SYNSETS.index(c)}\n" for name, c, _ in data["val"]),
    }


def csv_files(data):
    lists = {f"{split}.csv": "file,label\n" + "".join(f"{n},{c}\n" for n, c, _ in data[split]) for split in data}
    return lists | flat(data["train"] + data["val"], "images")


def one_csv(data):
    rows = [f"{split},{name.split('.')[0]},{c}\n" for split in data for name, c, _ in data[split]]
    return {"labels.csv": "split,id,label\n" + "".join(rows)} | flat(data["train"] + data["val"], "images")


def webdataset(data):
    def shard(samples, first_key):
        members = {}
        for key, (_, synset, image) in enumerate(samples, first_key):
            members |= {f"{key}.cls": str(SYNSETS[::-1].index(synset)), f"{key}.jpg": image, f"{key}.json": "{}"}
        return tar(members)

    return {
        "set-train-00.tar": shard(data["train"][:8], 0),
        "set-train-01.tar": shard(data["train"][8:], 8),
        "set-validation-00.tar": shard(data["val"], 0),
        "classes.txt": "\n".join(SYNSETS[::-1]),
    }


def parquet_file(samples, names, labels=None):
    import pyarrow
    import pyarrow.parquet

    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    columns = {
        "image": [{"bytes": image, "path": None} for _, _, image in samples],
        "label": labels or [names.index(name) for _, name, _ in samples],
    }
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def parquet(data):
    return {
        "data/train-00000-of-00002.parquet": parquet_file(data["train"][:8], SYNSETS[::-1]),
        "data/train-00001-of-00002.parquet": parquet_file(data["train"][8:], SYNSETS[::-1]),
        "data/validation-00000-of-00001.parquet": parquet_file(data["val"], SYNSETS[::-1]),
        "data/test-00000-of-00001.parquet": parquet_file(data["val"], SYNSETS, [-1] * len(data["val"])),
    }


LAYOUTS = {
    class_folders: "class folders",
    official_tars: "train: ILSVRC2012 tar; val: ILSVRC2012 tar labelled by the devkit",
    unpacked_once: "train: a tar for each class; val: flat folder labelled by the devkit",
    kaggle: "train: class folders; val: flat folder labelled by LOC_val_solution.csv",
    paddle_lists: "list file",
    caffe_lists: "list file",
    csv_files: "CSV file",
    one_csv: "CSV file",
    webdataset: "WebDataset shards",
}
DATA = small_imagenet()
EXPECTED = {split: sorted((synset, image) for _, synset, image in samples) for split, samples in DATA.items()}

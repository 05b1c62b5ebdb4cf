"""Small datasets with tables. Each image's bytes are its true class, so a misread label shows."""

import io
import json

from tests.support.layouts import contents

KINDS = ["daisy", "roses", "tulips"]
IMAGES = {f"{kind[0]}{number}.jpg": kind for kind in KINDS for number in range(2)}
OTHERS = {f"x{file}": kind for file, kind in IMAGES.items()}
RIGHT = sorted((kind, kind.encode()) for kind in IMAGES.values())


def rows(row, images=IMAGES, start=0):
    """A line for each image. `row` may use file, stem, name, number and width."""
    return "".join(
        row.format(file=file, stem=file[:-4], name=kind, number=KINDS.index(kind) + start, width=320 + at) + "\n"
        for at, (file, kind) in enumerate(images.items())
    )


def under(folder, images=IMAGES):
    return {f"{folder.format(name=kind, half=file[-5])}/{file}": kind for file, kind in images.items()}


def is_right(index, split="train", images=6):
    found = contents(index, split)
    return len(found) == images and all(label.encode() == image for label, image in found)


def records(suffix, dicts, **schema):
    if suffix == "jsonl":
        return "".join(json.dumps(record) + "\n" for record in dicts)
    if suffix == "json":
        return json.dumps(dicts, indent=1)
    if suffix == "csv":
        return "".join(",".join(map(str, row)) + "\n" for row in (dicts[0], *map(dict.values, dicts)))
    import pyarrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(dicts, metadata=schema), file := io.BytesIO())
    return file.getvalue()


def class_labels(**names):
    """A parquet schema's metadata, as Hugging Face writes it."""
    features = {column: {"_type": "ClassLabel", "names": each} for column, each in names.items()}
    return {"huggingface": json.dumps({"info": {"features": features}})}

"""Classifies the images in batches, and prints or writes the answers."""

import argparse
import dataclasses
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.data.images.decode import BadImage, Picture
from halfstep.data.images.value_range import OPTION, check_files
from halfstep.data.indexing.names import is_image, is_junk
from halfstep.data.waiting import watched
from halfstep.engine.evaluation.tables import Cell, Table, rounded_probability
from halfstep.engine.runtime.distributed import join_world
from halfstep.engine.runtime.errors import UserError
from halfstep.engine.runtime.files import to_json
from halfstep.engine.runtime.text import counted, printable
from halfstep.engine.weights import Preprocessing
from halfstep.models.imagenet import english_name
from halfstep.scripts.chosen_weights import open_chosen_weights
from halfstep.scripts.options import walk

BATCH_SIZE = 16

Answer = dict[str, Any]  # "file", and either "predictions" or "error"


def run_predict(options: argparse.Namespace) -> int:
    paths = [image for path in options.images for image in _images_in(Path(os.path.expanduser(path)))]
    device = join_world(options.device, to_use_cpu="add --device cpu").device
    weights, preprocessing = open_chosen_weights(options)
    if not options.value_range:
        check_files(paths, preprocessing.value_range, OPTION)
    preprocessing = dataclasses.replace(preprocessing, value_range=options.value_range or preprocessing.value_range)
    torch.backends.cudnn.allow_tf32 = False  # so that a GPU gives the answers of a CPU, and of an export
    model, answers = weights.build_model().to(device), []
    for answer in _answers(model, device, weights.class_names(), preprocessing, paths, options.top):
        answers.append(answer)
        if "error" in answer:
            print(f"error: {answer['file']}: {answer['error']}", file=sys.stderr)
        elif not (options.json or options.csv):
            print(_as_text(answer), flush=True)
    if options.csv:  # before anything is printed, which a closed pipe would cut short
        _as_table(answers, min(options.top, weights.num_classes)).write_csv(options.csv)
        print(printable(f"Wrote {counted(len(answers), 'row')} to {options.csv}"), file=sys.stderr)
    if options.json:
        print(to_json(answers, indent=2), end="")
    return int(any("error" in answer for answer in answers))


@watched
def _images_in(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    images, left = [], Counter[str]()
    for folder, files in walk(path):
        images += [folder / name for name in files if is_image(name)]
        left.update(Path(name).suffix.lower() or "without a suffix" for name in files if not is_image(name))
        left.update("hidden" for name in os.listdir(folder) if is_junk(name))  # which the walk does not show
    counts = ", ".join(f"{count:,} {kind}" for kind, count in left.most_common())
    if not images:
        detail = f" Left out: {counts}." if left else ""
        raise UserError(printable(f"there are no images in {path}.{detail}"))
    if left:
        print(printable(f"note: left out of {path}, as not images that halfstep reads: {counts}."), file=sys.stderr)
    return images


@torch.no_grad()
def _answers(
    model: nn.Module,
    device: torch.device,
    classes: list[str],
    preprocessing: Preprocessing,
    paths: list[Path],
    top: int,
) -> Iterator[Answer]:
    value_range = preprocessing.value_range
    for start in range(0, len(paths), BATCH_SIZE):
        answers: list[Answer] = []
        crops = []
        for path in paths[start : start + BATCH_SIZE]:
            answers.append({"file": printable(str(path))})
            try:
                encoded = watched(path.read_bytes)()
                crops.append(preprocessing.crop(Picture(encoded, orient=True, value_range=value_range)))
            except (BadImage, OSError) as error:
                answers[-1]["error"] = printable(getattr(error, "strerror", None) or str(error))
        if crops:
            probabilities = model(preprocessing.normalize(torch.cat(crops).to(device))).softmax(1).cpu()
            for answer, row in zip([each for each in answers if "error" not in each], probabilities, strict=True):
                if row.isfinite().all():
                    answer["predictions"] = _likeliest(row, classes, top)
                else:
                    answer["error"] = "the model's outputs hold an inf or a NaN"
        yield from answers


def _likeliest(probabilities: Tensor, classes: list[str], top: int) -> list[dict[str, Any]]:
    return [
        {
            "index": index,
            "class": classes[index],
            "name": english_name(classes[index]) or classes[index],
            "probability": probabilities[index].item(),
        }
        for index in probabilities.argsort(descending=True, stable=True)[:top].tolist()
    ]


def _as_text(answer: Answer) -> str:
    lines = [answer["file"]]
    for guess in answer["predictions"]:
        synset = f" ({guess['class']})" if guess["class"] != guess["name"] else ""
        lines.append(f"  {guess['probability']:7.2%}  {printable(guess['name'])}{synset}")
    return "\n".join(lines)


def _as_table(answers: list[Answer], top: int) -> Table:
    """A row for each image, even one that failed. The columns are named as in an evaluation's predictions.csv."""
    header = ["file"]
    for place in range(1, top + 1):
        header += [f"prediction_{place}", f"name_{place}", f"probability_{place}"]
    rows = []
    for answer in answers:
        row: list[Cell] = [answer["file"]]
        for guess in answer.get("predictions", ()):
            row += [guess["class"], guess["name"], rounded_probability(guess["probability"])]
        blanks = [None] * (len(header) - len(row))
        rows.append([*row, *blanks, answer.get("error")])
    return Table([*header, "error"], rows)

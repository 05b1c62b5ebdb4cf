"""Which of a table's columns is which: by a setting, or by a short list of headings."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import SPLIT_WORDS, canonical, quoted, some_of
from halfstep.data.readers.settings import NO_COLUMN, Reading, setting

_FILE_HEADINGS = {
    *("file", "files", "filename", "filenames", "fname", "filepath", "filepaths", "path", "paths"),
    *("image", "images", "imagefile", "imagename", "imagepath", "img", "imgname", "imgpath", "photo", "picture"),
}
_ID_HEADINGS = {
    "id",
    "imageid",
    "imgid",
    "fileid",
    "idcode",
    "name",
}  # beside a file's heading, these mean other things
LABEL_HEADINGS = {
    *("label", "labels", "labelname", "labelid", "finelabel", "target", "groundtruth", "synset", "wnid"),
    *("class", "classes", "classname", "classid", "classindex", "classlabel"),
    *("category", "categoryname", "categoryid", "species", "breed", "diagnosis"),
}
_SPLIT_HEADINGS = {"split", "splitname", "datasplit", "partition", "set", "subset", "holdout"}
_FLAG = re.compile(rf"(is|in|for)?({'|'.join(SPLIT_WORDS)})(?:set|data|image|img)?")


def plain(heading: str) -> str:
    """Letter case, spaces and punctuation never matter."""
    return re.sub(r"[\W_]", "", canonical(heading).casefold())


def image_columns(header: Sequence[str], reading: Reading) -> list[int]:
    files = _columns(header, reading.image_column, _FILE_HEADINGS)
    return files or _columns(header, reading.image_column, _ID_HEADINGS)


def label_columns(header: Sequence[str], reading: Reading) -> list[int]:
    return _columns(header, reading.label_column, LABEL_HEADINGS)


def split_columns(header: Sequence[str], reading: Reading) -> list[int]:
    """One column of names, or any number of yes-or-no columns such as `is_test`."""
    if reading.split_column == NO_COLUMN:
        return []
    named = _columns(header, reading.split_column, _SPLIT_HEADINGS)
    if named or reading.split_column:
        return named
    flags = []
    for column, heading in enumerate(header):
        match = _FLAG.fullmatch(plain(heading))
        # Among one-hot columns a bare `train` is a class, and a bare `valid` may mean anything.
        if match and (match[1] or (match[0] != "valid" and label_columns(header, reading))):
            flags.append(column)
    return flags


def flagged_split(heading: str) -> str | None:
    """The split that a yes-or-no column stands for."""
    match = _FLAG.fullmatch(plain(heading))
    return SPLIT_WORDS[match[2]] if match else None


def the_column(columns: Sequence[int], kind: str, header: Sequence[str], path: Path, advice: str = "") -> int:
    """The one column of a kind: image, label or split."""
    if len(columns) == 1:
        return columns[0]
    shown = some_of((quoted(heading[:40]) for heading in header), 20)
    if columns:
        rivals = " and ".join(repr(header[column]) for column in columns)
        problem, example = f"{rivals} could each be the {kind} column", header[columns[0]]
    else:
        problem, example = f"no heading says which is the {kind} column", "NAME"
    raise DataError(
        f"in {path}, {problem}. Its header is: {shown}.\nName it with {setting(f'{kind}_column', example)}.{advice}"
    )


def _columns(header: Sequence[str], chosen: str | None, usual: Collection[str]) -> list[int]:
    if chosen in header:
        return [column for column, heading in enumerate(header) if heading == chosen]
    wanted = {plain(chosen)} - {""} if chosen else usual
    return [column for column, heading in enumerate(header) if plain(heading) in wanted]

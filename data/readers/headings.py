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
# Beside a file's heading, these mean other things.
_ID_HEADINGS = {"id", "imageid", "imgid", "fileid", "idcode", "name"}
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


def flagged_split(heading: str) -> str | None:
    """The split that a yes-or-no column stands for."""
    match = _FLAG.fullmatch(plain(heading))
    return SPLIT_WORDS[match[2]] if match else None


class Header:
    """`images`, `labels` and `splits` are the positions of the columns that could be each."""

    def __init__(self, names: Sequence[str], reading: Reading) -> None:
        self.names, self.reading = names, reading
        self.images = self._find(reading.image_column, _FILE_HEADINGS) or self._find(reading.image_column, _ID_HEADINGS)
        self.labels = self._find(reading.label_column, LABEL_HEADINGS)
        self.splits = [] if reading.split_column == NO_COLUMN else self._find(reading.split_column, _SPLIT_HEADINGS)
        if not (self.splits or reading.split_column):
            self.splits = [column for column, name in enumerate(names) if self._is_flag(name)]

    def the_only(self, columns: Sequence[int], kind: str, path: Path, advice: str = "") -> int:
        """The one column of a kind: image, label or split."""
        if len(columns) == 1:
            return columns[0]
        if columns:
            rivals = " and ".join(repr(self.names[column]) for column in columns)
            problem, example = f"{rivals} could each be the {kind} column", self.names[columns[0]]
        else:
            problem, example = f"no heading says which is the {kind} column", "NAME"
        shown = some_of((quoted(name[:40]) for name in self.names), 20)
        raise DataError(
            f"in {path}, {problem}. Its header is: {shown}.\nName it with {setting(f'{kind}_column', example)}.{advice}"
        )

    def _find(self, chosen: str | None, usual: Collection[str]) -> list[int]:
        if chosen in self.names:
            return [column for column, name in enumerate(self.names) if name == chosen]
        wanted = {plain(chosen)} - {""} if chosen else usual
        return [column for column, name in enumerate(self.names) if plain(name) in wanted]

    def _is_flag(self, heading: str) -> bool:
        """Such as `is_test`. Among one-hot columns a bare `train` is a class, and a bare `valid` may mean anything."""
        match = _FLAG.fullmatch(plain(heading))
        return bool(match and (match[1] or (self.labels and match[0] != "valid")))

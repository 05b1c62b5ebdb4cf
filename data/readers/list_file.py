"""A split whose images and labels are the rows of one file."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.listing import Listing, Sample, Source, left_out
from halfstep.data.indexing.names import is_image, is_junk, split_called, split_of_folder
from halfstep.data.indexing.records import holds_records, read_table
from halfstep.data.indexing.survey import Survey, list_folder
from halfstep.data.indexing.tables import HEAD_LINES, Form, Row, find_form, labelled_rows, read_rows, splits_of_rows
from halfstep.data.readers.finder import Finder
from halfstep.data.readers.folders import files_under
from halfstep.data.text import read_lines

_KINDS = {".txt": "list file", ".jsonl": "JSON Lines file", ".parquet": "parquet list"}
_SPLIT_LIKE = re.compile("(?<![a-z])test|split|hold.?out|^(sub)?set$", re.IGNORECASE)
_MODEL_AND_YEAR = re.compile(r"\D\S* .+ (19|20)\d\d")  # `Audi A4 2012` shares its number with other cars
_TEST_WORD = re.compile("((?<![A-Za-z])(test|TEST)|Test)(ing)?(?![a-z])")  # as in `imgs_test` or `PublicTest`
_HEAD_BYTES = 2**16


@dataclass(frozen=True)
class ListFile(Source):
    path: Path
    bases: tuple[Path, ...]  # the folders that its paths may start from
    split: str | None = None  # the rows to take, if the splits share it
    named_for: str | None = None  # the split that its name or its folder gives it to
    covers: Path | None = None  # the folder whose every image it should list

    may_be_numbered = True

    @property
    def layout(self) -> str:
        return _KINDS.get(self.path.suffix.lower(), "CSV file")

    @property
    def label_files(self) -> tuple[Path]:
        return (self.path,)

    def form(self) -> Form | None:
        """By its first lines alone, which is quick."""
        return self._form_of(
            self.lines if holds_records(self.path) else read_lines(self.path, _HEAD_BYTES)[:HEAD_LINES]
        )

    @cached_property
    def lines(self) -> list[str]:
        return read_table(self.path)

    @cached_property
    def whole_form(self) -> Form | None:
        return self._form_of(self.lines)

    @cached_property
    def splits(self) -> list[str | None]:
        """The split that each row says it is in."""
        return splits_of_rows(self.lines, self.whole_form) if self.whole_form else []

    def _form_of(self, lines: Sequence[str]) -> Form | None:
        # Listing folders is slow, and only ids without a suffix need it.
        return find_form(self.path, lines, is_image) or find_form(self.path, lines, Finder(self.bases).may_name_image)

    def scan(self, survey: Survey) -> Listing:
        survey.watch(self.path)
        return replace(self)._scan(survey)  # a copy reads the file again, now that it is watched

    def _scan(self, survey: Survey) -> Listing:
        if not (form := self.whole_form):
            raise DataError(f"{self.path} has no rows of an image and its label. Write them as `cats/1.jpg,cat`.")
        # A split's own list may be divided further, but only by a column: it may draw on any folder.
        split = self.split or (self.named_for if form.states_splits and self.named_for in self.splits else None)
        remarks, anywhere = [*self._guesses(form)], Finder(self.bases)
        if not (rows := list(read_rows(self.path, self.lines, form, anywhere.may_name_image, split))):
            return Listing.of(())
        if form.separator == " " and not form.label_columns and not self.lines[form.first_line].rstrip().endswith('"'):
            remarks += _check_spaced(self, rows)
        if not (base := anywhere.best_base([row.image for row in rows])):
            raise DataError(
                f"cannot find the images that {self.path} lists, such as {rows[0].image}. "
                f"Write their paths from {self.path.parent}."
            )
        finder, prefix = Finder([base], survey.watch), survey.relative(base)
        label_of: dict[str, str] = {}

        def samples() -> Iterator[Sample]:
            for image, label in survey.track(rows):
                if not _is_leftover(image):
                    if (other := label_of.setdefault(name := finder.path(prefix, base, image), label)) != label:
                        raise DataError(f"{self.path} calls {name} both {other!r} and {label!r}. Keep one of the rows.")
                    yield Sample(name, label)

        listing = Listing.of(samples(), may_be_numbered=True)
        self._check_spellings(listing.labels)
        counts = {"rows for hidden or leftover files": len(rows) - len(listing)}
        if self.covers:
            listed = {finder.path(prefix, base, row.image) for row in labelled_rows(self.lines, form)}
            counts[f"images that {self.path.name} does not list"] = _count_unlisted(self.covers, listed, survey)
        marked = Counter(self.splits)
        if split:
            counts["test rows"] = marked["test"]
            counts["rows of another split"] = marked.total() - marked["test"] - marked[split] if self.named_for else 0
        elif marked["test"] and self.named_for != "val":
            remarks.append(f"{marked['test']:,} rows are marked as test, and are used")
        if not form.states_splits and not marked["test"] and "val" not in (split, self.named_for):
            remarks += _doubts_about_tests(rows)
        if repeats := len(listing) - len(label_of):
            remarks.append(f"{repeats:,} repeated rows, which count each time")
        return listing.saying(left_out(counts), *remarks)

    def _check_spellings(self, labels: Sequence[str]) -> None:
        spellings: dict[str, str] = {}
        for label in labels:
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            # A typo must not become a class. Single letters do differ by their case.
            if len(plain) > 1 and (other := spellings.setdefault(plain, label)) != label:
                raise DataError(f"{self.path} has both {other!r} and {label!r}. Spell them alike, or further apart.")

    def _guesses(self, form: Form) -> Iterator[str]:
        """Which columns were taken for what, where the header leaves a doubt. Raises if that is too great."""
        may_hold_anything = self.covers or self.path.stem == "metadata"
        if form.label_columns > 1 or (may_hold_anything and form.label_heading and not form.label_columns):
            yield f"labels from the column {form.label_heading!r}"
        if form.flags:
            yield f"divided by {' and '.join(repr(form.header[column]) for column, _ in form.flags)}"
        elif form.split is None:
            others = (heading for column, heading in enumerate(form.header) if column not in (form.image, form.label))
            yield from (f"the column {heading!r} is not used" for heading in filter(_SPLIT_LIKE.search, others))
        if form.label is None:
            folders = {row.label for row in labelled_rows(self.lines, form) if row.label}
            if len(folders) < 2 or all(map(split_of_folder, folders)):
                raise DataError(f"{self.path} gives each image a split, but no class. Add a column called `label`.")
            yield "labels from the images' folders"


def _doubts_about_tests(rows: Sequence[Row]) -> Iterator[str]:
    """For marks that no rule knows. A class such as `test_tube` has the word in all its paths."""
    named = [row for row in rows if "test" in row.image.lower() and _TEST_WORD.search(row.image)]
    if named and len({row.label for row in named} & {row.label for row in {*rows} - {*named}}) > 1:
        yield (
            f"warning: {len(named):,} rows such as {named[0].image!r} may be test images, and are used. "
            "A column called `split` settles it"
        )


def _check_spaced(table: ListFile, rows: Sequence[Row]) -> Iterator[str]:
    """After a space, a label of several words may be several columns, unless its folder says otherwise."""
    labels = {row.label for row in rows}
    spaced = [label for label in labels if " " in label]
    if not spaced or all(label in image for image, label in rows):
        return
    fix = "a header that calls it `label`, such as `file label width`, or `file label` if all of it is the label"
    is_doubtful = len(spaced) == len(labels) and len({label.rpartition(" ")[0] for label in labels}) > 1
    # Validation labels must match known classes, so a column too many cannot pass there.
    if is_doubtful and (table.split or table.named_for) != "val" and _has_another_column(labels, len(rows)):
        raise DataError(
            f"in {table.path}, labels such as {min(labels)!r} may be a label and another column. "
            f"Which is the label? Add {fix}."
        )
    whole = f"labels of several words, such as {min(spaced)!r}, are taken whole"
    yield f"warning: {whole}. If one word is the label, add {fix}" if is_doubtful else whole


def _has_another_column(labels: Collection[str], rows: int) -> bool:
    """A name's own number, as in `Boeing 737`, is whole, follows no other name, and counts no classes or images."""
    names, _, ends = map(set, zip(*(label.rpartition(" ") for label in labels), strict=True))
    if len(ends) > 1 and (all(map(split_called, ends)) or (_count_up(names) and len(names) < len(labels))):
        return True  # `daisy test`, or `0 alice` and `0 bob`
    if not all(end[0].isdecimal() for end in ends) or all(map(_MODEL_AND_YEAR.fullmatch, labels)):
        return False
    is_id = 2 * len(labels) > rows and len(labels) >= 2 * len(names)
    is_class_number = len(ends) == len(names) and _count_up(ends)
    return len(ends) < len(labels) or is_id or is_class_number or all("." in end for end in ends)


def _count_up(words: Collection[str]) -> bool:
    return all(map(str.isdecimal, words)) and max(map(int, words)) - min(map(int, words)) == len(words) - 1


def _count_unlisted(folder: Path, listed: Collection[str], survey: Survey) -> int:
    """At the root, only beside the listed images: its other folders may hold anything."""
    listed = {name.removeprefix(f"{survey.root}/") for name in listed}
    tops = {name.partition("/")[0] for name in listed}
    if folder != survey.root:
        names = list(files_under(folder, survey))
    else:
        folders, names = list_folder(folder)
        names = names if tops.intersection(names) else []
        names += [name for top in tops.intersection(folders) for name in files_under(folder / top, survey)]
    return sum(is_image(name) and name not in listed for name in names)


def _is_leftover(path: str) -> bool:
    """A hidden file that a list names is meant, unless it is macOS's `._` twin of another."""
    folder, name = ["", *path.replace("\\", "/").split("/")][-2:]
    return name.startswith("._") or is_junk(f"{folder}/")

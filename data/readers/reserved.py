"""Keeps the images that a test list names out of a training set that was not listed itself."""

import re
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.indexing.listing import Listing, Sample, Source, left_out
from halfstep.data.indexing.survey import Survey
from halfstep.data.indexing.tables import image_in
from halfstep.data.readers.finder import Finder, bases_of
from halfstep.data.readers.folders import ClassFolders
from halfstep.data.readers.list_file import ListFile
from halfstep.data.readers.tree import Tree
from halfstep.data.text import read_lines

_TEST_LIST = re.compile(r"^test(ing)?([-_]?(list|labels|annotations|images|files|set|split|ids))?\.(txt|[ct]sv)$", re.I)


@dataclass(frozen=True)
class WithoutTestList(Source):
    source: Source
    tests: tuple[Path, ...]
    bases: tuple[Path, ...]

    may_be_numbered = True

    @property
    def layout(self) -> str:
        return self.source.layout

    @property
    def where(self) -> Path:
        return self.source.where

    @property
    def label_files(self) -> list[Path]:
        return [*self.source.label_files, *self.tests]

    def scan(self, survey: Survey) -> Listing:
        whole = self.source.scan(survey)
        reserved = {name for test in self.tests for name in _images(test, self.bases, survey)}
        samples = (Sample(name, whole.labels[code]) for name, code in zip(whole.names, whole.codes, strict=True))
        rest = Listing.of((sample for sample in samples if sample.name not in reserved), may_be_numbered=whole.numbered)
        files = " and ".join(test.name for test in self.tests)
        remark = left_out({f"images in {files}": len(whole) - len(rest)}) or f"none of its images is in {files}"
        return rest.saying(whole.remark, remark)


def without_test_list(source: Source, tree: Tree) -> Source:
    if not (isinstance(source, ClassFolders) or (isinstance(source, ListFile) and not source.named_for)):
        return source
    tests = [file for folder in (tree, *tree.folders_called("meta")) for file in folder.files_like(_TEST_LIST)]
    return WithoutTestList(source, tuple(tests), bases_of(tree, "test")) if tests else source


def _images(test: Path, bases: tuple[Path, ...], survey: Survey) -> list[str]:
    survey.watch(test)
    finder = Finder(bases)
    named = (image_in(line, finder.has_image) for line in read_lines(test))
    if not (base := finder.best_base(images := list(filter(None, named)))):
        return []
    prefix = survey.relative(base)
    return [finder.path(prefix, base, image) for image in images]

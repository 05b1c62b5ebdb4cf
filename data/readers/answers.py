"""The true labels of ImageNet's validation images: a synset for each image's number."""

import io
import re
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import SYNSET
from halfstep.data.indexing.scanner import Scanner
from halfstep.data.text import decode

VAL_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)

_DEVKIT = "ILSVRC2012_devkit_t12"
_VAL_IMAGES = 50_000
_META, _TRUTH = "meta.mat", "ILSVRC2012_validation_ground_truth.txt"


@dataclass(frozen=True)
class Devkit:
    path: Path  # the archive, or the folder with its two files
    title = "the devkit"

    def read(self, scanner: Scanner) -> dict[int, str]:
        from scipy.io.matlab import MatReadError, loadmat  # slow to import, and a cached index never needs it

        try:
            files = self._files(scanner)
            synsets = loadmat(io.BytesIO(files[_META]), squeeze_me=True)["synsets"]
            # The devkit's ids start at 1, and are not in the synsets' order.
            synset_of = dict(zip(map(int, synsets["ILSVRC2012_ID"]), map(str, synsets["WNID"]), strict=True))
            answers = decode(files[_TRUTH], None, self.path).split()
            if len(answers) > _VAL_IMAGES:  # a line too many moves every label after it
                raise ValueError(f"it has {len(answers):,} answers for {_VAL_IMAGES:,} images")
            return {image: synset_of[int(answer)] for image, answer in enumerate(answers, 1)}
        except (tarfile.TarError, zlib.error, MatReadError, OSError, EOFError, LookupError, ValueError) as error:
            raise DataError(f"{self.path} is not a whole ILSVRC2012 devkit ({error}). Get it again.") from error

    def _files(self, scanner: Scanner) -> dict[str, bytes]:
        if self.path.is_dir():
            for name in (_META, _TRUTH):
                scanner.watch(self.path / name)
            return {name: (self.path / name).read_bytes() for name in (_META, _TRUTH)}
        scanner.watch(self.path)
        with tarfile.open(self.path) as tar:
            wanted = (member for member in tar if member.isfile() and Path(member.name).name in (_META, _TRUTH))
            return {Path(member.name).name: file.read() for member in wanted if (file := tar.extractfile(member))}


@dataclass(frozen=True)
class KaggleSolution:
    path: Path
    title = "LOC_val_solution.csv"

    def read(self, scanner: Scanner) -> dict[int, str]:
        """A row is an image's id and, for each box, the same synset. Patterns find both, whatever the separator."""
        scanner.watch(self.path)
        answers: dict[int, str] = {}
        for number, line in enumerate(decode(self.path.read_bytes(), None, self.path).splitlines(), 1):
            if image := VAL_IMAGE.search(line):
                synsets = set(SYNSET.findall(line.lower()))
                if len(synsets) != 1 or answers.setdefault(int(image[1]), *synsets) not in synsets:
                    raise DataError(f"line {number} of {self.path} does not give {image[0]} one synset. Get it again.")
        return answers


Answers = Devkit | KaggleSolution


def find_answers(folder: Path) -> Answers | None:
    for archive in (folder / f"{_DEVKIT}.tar.gz", folder / f"{_DEVKIT}.tar"):
        if archive.is_file():
            return Devkit(archive)
    for unpacked in (folder / _DEVKIT / "data", folder / "devkit" / "data", folder):
        if (unpacked / _META).is_file() and (unpacked / _TRUTH).is_file():
            return Devkit(unpacked)
    solution = folder / KaggleSolution.title
    return KaggleSolution(solution) if solution.is_file() else None

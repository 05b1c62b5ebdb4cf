"""What a user may state about a dataset, where its files do not."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import webencodings

from halfstep.data.errors import DataError
from halfstep.data.indexing.names import quoted, split_key

FOLDERS = "folders"  # as `labels`
NO_COLUMN = "none"  # as `split_column`


@dataclass(frozen=True)
class Reading:
    """Each field is the `data.` setting of that name."""

    labels: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    encoding: str | None = None
    val_split: str | None = None
    dataset: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Takes its own keys from among others. An earlier release's config has none of them."""
        return cls(**{key: settings.get(key) or None for key in KEYS})

    def __post_init__(self) -> None:
        if self.encoding and not webencodings.lookup(self.encoding):
            raise DataError(f"{setting('encoding', self.encoding)} is unknown. Use a name such as cp1252 or shift_jis.")
        if self.val == "train":
            raise DataError("data.val_split names the training split. To validate on a part, use data.holdout=0.1.")

    @property
    def val(self) -> str:
        """The split to validate on."""
        return split_key(self.val_split or "val")


KEYS = tuple(each.name for each in fields(Reading))


def setting(key: str, value: object) -> str:
    """For a message, as it must be typed in a shell."""
    text = quoted(str(value))
    if re.search(r"""[][(){},='"\\]""", text):  # which Hydra would parse
        text = "'{}'".format(text.replace("'", r"\'"))
    return shlex.quote(f"data.{key}={text}")

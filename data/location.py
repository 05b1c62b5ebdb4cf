"""Where a dataset may be: in a folder of this machine, which may be a mount."""

import re

from halfstep.data.errors import DataError

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)


def refuse_url(location: str) -> None:
    """Call it on the text as typed: a Path has already turned s3://bucket into the relative s3:/bucket."""
    if _URL.match(location):
        raise DataError(
            f"{location} is a URL, and a dataset must be in a folder. Download it, or mount its bucket (as with "
            "mount-s3, gcsfuse or rclone mount), and give that folder.\nA mount is slow with many small files: "
            "`halfstep pack FOLDER NEW_FOLDER` turns them into a few large shards."
        )

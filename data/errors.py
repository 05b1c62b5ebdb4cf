class DataError(Exception):
    """A dataset that cannot be used as it is. The message names the cause and the fix."""


class WorkerDied(DataError):
    pass

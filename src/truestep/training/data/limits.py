"""The size limits of a data file."""

from truestep.core.errors import UsageError

MAX_BYTES = 2**31  # as stored, as unpacked and as UTF-8
MAX_CELLS = 2**28
MAX_COLUMNS = 200_000
MAX_CLASSES = 10_000
MAX_ROW_BYTES = 2**23
MAX_TITLE_ROWS = 100
MAX_NUMBER_BYTES = 2000  # a double takes at most 1,077
MAX_EXPONENT = 9999


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UsageError(f"it is past the limit of {limit:,} {what}")

"""Makes a text file's bytes into UTF-8, and names the files that are not text."""

import codecs
import gzip
import json
import re
import zlib
from io import BufferedIOBase, BufferedReader, BytesIO

from truestep.core.errors import UsageError, summarize
from truestep.training.data.limits import MAX_BYTES, check_limit
from truestep.training.data.names import option

_CHUNK = 2**20
_GZIP = b"\x1f\x8b"
_OPTION = f"an option such as {option('encoding', 'shift_jis')}"
_UNPACK, _SAVE = "unpack it first", "save the table as CSV, TSV or .npz"
# How each kind of file starts, with its name and the fix.
_OTHER_KINDS = {
    rb"PAR1\x15": ("a Parquet file", _SAVE),
    rb"ARROW1\0": ("an Arrow or Feather file", _SAVE),
    rb"\x93NUMPY": ("a .npy file", "save its columns with np.savez, as .npz"),
    rb"\x89HDF\r\n": ("an HDF5 file", _SAVE),
    rb"SQLite format 3\0": ("an SQLite database", _SAVE),
    rb"\xd0\xcf\x11\xe0": ("an old Excel or Office file", _SAVE),
    rb"\x80[\x02-\x05]": ("a pickle", _SAVE),
    rb"%PDF-": ("a PDF file", _SAVE),
    rb"\xfd7zXZ": ("compressed with xz", _UNPACK),
    rb"BZh[1-9]1AY&SY": ("compressed with bzip2", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", _UNPACK),
    rb"7z\xbc\xaf": ("a 7z archive", _UNPACK),
    rb"PK\x03\x04": ("a gzipped zip or .npz file", _UNPACK),
    rb"(?s).{257}ustar[ \0]{1,2}[0\0]": ("a tar archive", _UNPACK),
}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Reads an accent that is not UTF-8. A whole word of such bytes is in another script."""
    assert isinstance(error, UnicodeDecodeError)
    text = error.object[error.start : error.end].decode("cp1252", "ignore")
    if not text or min(error.object[error.start : error.start + 4].ljust(4)) > 0x7F:
        raise error
    return text, error.start + len(text)


codecs.register_error("truestep.cp1252", _as_windows_1252)


def read_text(file: BufferedReader, encoding: str | None) -> tuple[bytes, tuple[str, ...]]:
    """The text without its byte-order mark, and a note if its encoding was assumed."""
    stored = _read(gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file)
    for start, (kind, fix) in _OTHER_KINDS.items():
        if re.match(start, stored):
            raise UsageError(f"it is {kind}, not a table of text; {fix}")
    name = encoding or json.detect_encoding(stored)  # it knows each byte-order mark
    is_unmarked = encoding is None and name == "utf-8"
    errors = "truestep.cp1252" if is_unmarked else "strict"
    try:
        text = stored if is_unmarked and stored.isascii() else stored.decode(name, errors).encode()
    except UnicodeError as error:
        before = stored[: getattr(error, "start", 0)].decode(name, "replace")
        raise UsageError(
            f"line {count_lines(before.encode(errors='replace'))} is not {name} text; "
            f"save it as UTF-8 CSV or .npz, or use {_OPTION}"
        ) from None
    check_limit(len(text), MAX_BYTES, "bytes")
    if (zero := text.find(0)) >= 0:
        raise UsageError(
            f"line {count_lines(text, 0, zero)} holds a zero byte, so it is not text; {_SAVE}"
        )
    note = f"what is not UTF-8 was read as Windows-1252; if names look wrong, use {_OPTION}"
    notes = (note,) if is_unmarked and len(text) != len(stored) else ()
    return text.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a"), notes  # DOS ends a file so


def count_lines(text: bytes, start: int = 0, end: int | None = None) -> int:
    """As an editor counts them."""
    lines = 1 + text.count(b"\n", start, end)
    if b"\r" in text:
        lines += text.count(b"\r", start, end) - text.count(b"\r\n", start, end)
    return lines


def _read(file: BufferedIOBase) -> bytes:
    stored = BytesIO()
    try:
        while chunk := file.read(_CHUNK):
            stored.write(chunk)
            check_limit(stored.tell(), MAX_BYTES, "bytes")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"it is damaged ({summarize(error)})") from None
    return stored.getvalue()

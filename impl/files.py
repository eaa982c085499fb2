"""Nested dicts and lists of arrays and plain values, in one safetensors file with a checksum.

The tree is stored as JSON in the metadata. What JSON holds exactly stands for itself, and anything
else is an object with one key, its tag. Arrays of any format are set apart under the names of their
paths, bit for bit, as tensors of the dtypes that safetensors has.
"""

import hashlib
import json
import math
import os
import struct
import sys
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import gmpy2
import numpy as np
import safetensors
import safetensors.numpy

from truestep.core.errors import UsageError
from truestep.core.files import PathLike, read_path, require_writable, write_atomically
from truestep.core.formats import BFLOAT16, MAX_FRACTION_BITS, NAMED_FORMATS, require_binary128
from truestep.impl.devices import to_host
from truestep.impl.numbers import QUAD, Array, DType

_LAYOUT_VERSION = 1  # of the metadata and the tree's encoding; each kind has a version of its own

_METADATA = "__metadata__"
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def save(path: PathLike, tree: Any, kind: str, version: int) -> None:
    """Writes `tree` atomically. Equal trees give equal bytes."""
    encoded, tensors = encode(tree)
    _check_replaceable(path, kind, version)
    whole = memoryview(safetensors.numpy.save(tensors))
    start = _LENGTH_BYTES + int.from_bytes(whole[:_LENGTH_BYTES], "little")
    header, data = json.loads(bytes(whole[_LENGTH_BYTES:start])), whole[start:]
    # The metadata is added here because the library would write its keys in a random order.
    header[_METADATA] = {
        "truestep": str(_LAYOUT_VERSION),
        "kind": kind,
        "version": str(version),
        "tree": json.dumps(encoded, separators=(",", ":")),
    }
    header[_METADATA]["sha256"] = _checksum(header, data)
    text = _canonical(header)
    text += b" " * (-len(text) % _LENGTH_BYTES)
    if len(text) > _MAX_HEADER_BYTES:
        raise UsageError(f"cannot write {path}: its plain values pass {_MAX_HEADER_BYTES:,} bytes")
    write_atomically(path, len(text).to_bytes(_LENGTH_BYTES, "little"), text, data)


def load(path: PathLike, kind: str, version: int) -> Any:
    """The tree in a file of `kind`, up to `version`. Its arrays are new ones, on the host."""
    given = read_path(path)
    try:
        encoded, whole = _verified(given, kind, version)
        return _decode(json.loads(encoded), _read_tensors(whole))
    except UsageError as error:
        raise UsageError(f"cannot load {given}: {error}") from None
    except (*_MALFORMED, safetensors.SafetensorError):
        raise UsageError(f"cannot load {given}: it is damaged: its contents do not fit") from None


def _check_replaceable(path: PathLike, kind: str, version: int) -> None:
    """Refuses unless `path` is free, or empty, or a whole file of `kind` up to `version`."""
    given = read_path(path)
    require_writable(given)
    if given.exists() and not (given.is_file() and given.stat().st_size == 0):
        try:
            _verified(given, kind, version)
        except UsageError as error:
            raise UsageError(f"will not replace {given}: {error}") from None


def _verified(path: Path, kind: str, version: int) -> tuple[str, bytes]:
    """The encoded tree and the file's bytes. Only the header of a foreign file is read."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError("it is a folder" if path.is_dir() else "it is not a regular file")
        with path.open("rb") as file:
            header = _read_header(file, kind)
            _check_metadata(header[_METADATA], kind, version)
            start = file.tell()
            file.seek(0)
            whole = file.read()
    except OSError as error:
        raise UsageError(str(error.strerror)) from None
    if header[_METADATA].pop("sha256", None) != _checksum(header, memoryview(whole)[start:]):
        raise UsageError("it is damaged or cut short: its checksum does not match")
    return header[_METADATA].get("tree", ""), whole


def _read_header(file: BinaryIO, kind: str) -> dict[str, Any]:
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    size = os.fstat(file.fileno()).st_size
    if not size:
        raise UsageError("it is empty")
    if not 0 < length <= _MAX_HEADER_BYTES or file.read(1) != b"{":
        raise UsageError(f"it is not a truestep {kind} file, or is damaged: it is not safetensors")
    if _LENGTH_BYTES + length > size:
        raise UsageError("it is damaged or cut short: it ends inside its header")
    try:
        header: dict[str, Any] = json.loads((b"{" + file.read(length - 1)).decode())
    except _MALFORMED:
        raise UsageError("it is damaged: its header is not JSON") from None
    if not isinstance(header.get(_METADATA), dict) or "truestep" not in header[_METADATA]:
        raise UsageError(f"it is not a truestep {kind} file: it has no metadata of truestep's")
    return header


def _check_metadata(metadata: dict[str, Any], kind: str, version: int) -> None:
    _check_version(metadata["truestep"], _LAYOUT_VERSION, "layout version")
    if (found := metadata.get("kind")) != kind:
        raise UsageError(f"it is a truestep file of the kind {found!r:.40}, not {kind!r}")
    _check_version(metadata.get("version"), version, "version")


def _check_version(text: object, newest: int, what: str) -> None:
    if not (isinstance(text, str) and text.isdecimal() and len(text) < 20 and int(text)):
        raise UsageError(f"it is damaged: its {what} is {text!r:.40}")
    if int(text) > newest:
        raise UsageError(f"it has {what} {text}, from a newer truestep; this one reads {newest}")


def _canonical(header: dict[str, Any]) -> bytes:
    return json.dumps(header, sort_keys=True, separators=(",", ":")).encode()


def _checksum(header: dict[str, Any], data: memoryview) -> str:
    digest = hashlib.sha256(_canonical(header))
    digest.update(data)
    return digest.hexdigest()


_MAX_DEPTH = 64
_JSON_INTEGERS = range(-(2**53), 2**53 + 1)

Keys = tuple[object, ...]


def encode(tree: Any) -> tuple[Any, dict[str, Array]]:
    tensors: dict[str, Array] = {}
    return _encode(tree, (), tensors), tensors


def _decode(node: Any, tensors: Mapping[str, Array]) -> Any:
    if isinstance(node, list):
        return [_decode(each, tensors) for each in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    match tag:
        case "dict":
            return {_decode(key, tensors): _decode(value, tensors) for key, value in body}
        case "tuple":
            return tuple(_decode(each, tensors) for each in body)
        case "int":
            return int(body, 16)
        case "fraction":
            return Fraction(*(int(each, 16) for each in body))
        case "float":
            return struct.unpack(">d", int(body, 16).to_bytes(8, "big"))[0]
        case "array" | "scalar":
            array = _unpack(tensors[body["name"]], body["dtype"], tuple(body["shape"]))
            return array if tag == "array" else array[()]
    raise ValueError(tag)


def _encode(value: Any, keys: Keys, tensors: dict[str, Array]) -> Any:
    if len(keys) > _MAX_DEPTH:
        raise UsageError(f"cannot save values that nest more than {_MAX_DEPTH} deep")
    if isinstance(value, str):
        return str(value)
    if isinstance(value, (np.generic, *_GMPY_NUMBERS)):
        scalar = np.asarray(value) if isinstance(value, np.generic) else np.array(value, object)
        return {"scalar": _set_apart(scalar, keys, tensors)}
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str | int)]:
            raise UsageError(f"cannot save the key {odd[0]!r}: it must be text or an integer")
        pairs = (((x, y), (*keys, x)) for x, y in value.items())
        return {"dict": [[_encode(each, path, tensors) for each in pair] for pair, path in pairs]}
    if isinstance(value, list | tuple):
        items = [_encode(each, (*keys, at), tensors) for at, each in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or isinstance(value, int | float | Fraction):
        return _plain(value)
    if hasattr(value, "dtype") and type(array := to_host(value)) is np.ndarray:
        return {"array": _set_apart(array, keys, tensors)}
    raise UsageError(f"cannot save {_name(keys)!r}, of the type {type(value).__name__}")


def _plain(value: int | float | Fraction | None) -> Any:
    if isinstance(value, Fraction):
        return {"fraction": [hex(value.numerator), hex(value.denominator)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": struct.pack(">d", value).hex()}
    if isinstance(value, int) and int(value) not in _JSON_INTEGERS:
        return {"int": hex(value)}
    return value


def _set_apart(array: Array, keys: Keys, tensors: dict[str, Array]) -> dict[str, Any]:
    name = _name(keys)
    while name in tensors or name == "__metadata__":
        name += "'"
    tensors[name], dtype = _pack(array, name)
    return {"name": name, "dtype": dtype, "shape": list(array.shape)}


def _name(keys: Keys) -> str:
    return "/".join(map(str, keys)).encode(errors="backslashreplace").decode()


_GMPY_NUMBERS: tuple[type, ...] = (gmpy2.mpfr, gmpy2.mpq)

_BY_CODE: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16.dtype,
    "F8_E4M3": NAMED_FORMATS["float8_e4m3fn"].dtype,
    "F8_E5M2": NAMED_FORMATS["float8_e5m2"].dtype,
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{x.upper()}{8 * size}": np.dtype(f"{x}{size}") for x in "iu" for size in (1, 2, 4, 8)},
}
_NATIVE = {dtype.name: dtype for dtype in _BY_CODE.values()}
_AS_BYTES = {"binary128": QUAD} | {
    name: x.dtype for name, x in NAMED_FORMATS.items() if x.has_dtype and name not in _NATIVE
}
_BYTE_ORDER = slice(None, None, 1 if sys.byteorder == "little" else -1)


def _pack(array: Array, what: str) -> tuple[Array, str]:
    """A contiguous tensor, and the name under which `_unpack` reverses it."""
    if array.dtype == object:
        text = "\n".join(_spell(each, what) for each in array.flat)
        return np.frombuffer(text.encode(), np.uint8), "gmpy2"
    for name, dtype in _AS_BYTES.items():
        if array.dtype == dtype:
            digits = array.flatten().view(np.uint8).reshape(*array.shape, dtype.itemsize)
            return np.ascontiguousarray(digits[..., _BYTE_ORDER]), name
    if array.dtype.name not in _NATIVE:
        raise UsageError(f"cannot save {what!r}, an array of {array.dtype}")
    return np.asarray(array, _NATIVE[array.dtype.name], order="C"), array.dtype.name


def _unpack(tensor: Array, dtype: str, shape: tuple[int, ...]) -> Array:
    if dtype == "gmpy2":
        with gmpy2.context(), np.errstate(all="ignore"):  # a caller's own context may be narrow
            numbers = [_read(each) for each in tensor.tobytes().decode().splitlines()]
        return np.array(numbers, object).reshape(shape)
    if dtype == "binary128":
        require_binary128()
    if dtype in _AS_BYTES:
        return tensor[..., _BYTE_ORDER].flatten().view(_AS_BYTES[dtype]).reshape(shape).copy()
    if (tensor.dtype.name, tensor.shape) != (dtype, shape):
        raise ValueError(dtype)
    return tensor.copy()


def _read_tensors(file: bytes) -> dict[str, Array]:
    """The library's own NumPy reader lacks bfloat16 and fp8."""
    tensors = {}
    deserialize: Any = safetensors.deserialize
    for name, entry in deserialize(file):
        dtype = _BY_CODE[entry["dtype"]]
        bits = np.frombuffer(entry["data"], f"<u{dtype.itemsize}")
        tensors[name] = np.asarray(bits, f"=u{dtype.itemsize}").view(dtype).reshape(entry["shape"])
    return tensors


def _spell(number: Any, what: str) -> str:
    """A rational as "-1f/3", and an mpfr as "61 -1fp-3" with its precision first; both in hex."""
    if isinstance(number, gmpy2.mpq):
        return f"{number.numerator:x}/{number.denominator:x}"
    if not isinstance(number, gmpy2.mpfr) or number.precision > MAX_FRACTION_BITS + 1:
        raise UsageError(
            f"cannot save {what!r}: it holds a {type(number).__name__}, which is no format's number"
        )
    if not gmpy2.is_regular(number):
        return f"{number.precision} {float(number)}"
    significand, exponent = number.as_mantissa_exp()
    return f"{number.precision} {significand:x}p{exponent}"


def _read(line: str) -> Any:
    if "/" in line:
        return gmpy2.mpq(*(int(each, 16) for each in line.split("/")))
    precision, text = line.split()
    if not 1 < int(precision) <= MAX_FRACTION_BITS + 1:
        raise ValueError(precision)
    return gmpy2.mpfr(text, int(precision), 16)

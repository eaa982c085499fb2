"""Trees in safetensors files: every bit comes back, and a bad file is refused and left alone."""

import hashlib
import json
import os
import re
import signal
import struct
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import gmpy2
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from truestep import UsageError
from truestep.backends import get_backend
from truestep.core.files import write_atomically
from truestep.core.formats import NAMED_FORMATS
from truestep.impl import files
from truestep.impl.numbers import QUAD

DTYPES = [x.dtype for x in NAMED_FORMATS.values() if x.has_dtype]
DTYPES += [QUAD, *map(np.dtype, ["i1", "u2", "i4", "i8", "u8"])]
NUMBERS = ["1/3", -0.0, 0.0, float("nan"), float("inf"), -float("inf"), "-1e-4000", "7e4000"]


def same(one, other):
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, np.ndarray) and one.dtype == object:
        return one.shape == other.shape and same(list(one.flat), list(other.flat))
    if isinstance(one, np.ndarray | np.generic):
        one, other = np.asarray(one), np.asarray(other)
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    if isinstance(one, float):
        return struct.pack("d", one) == struct.pack("d", other)
    return repr(one) == repr(other) if isinstance(one, gmpy2.mpfr) else one == other


def sample():
    return {
        "plain": [None, True, 3, -0.0, 0.1, float("nan"), -float("inf"), "é\ud800\n", (), {}],
        "long": (2**53 + 1, -(7**90), Fraction(-1, 3), Fraction(4)),
        0: {"w": np.arange(3, dtype="f4"), "b": get_backend("bfloat16").tensor([1.5])},
        "0": {"w": get_backend("binary128").tensor(["1/3"])[0], "b": np.float16(2)},
        "__metadata__": get_backend("e12m70").tensor(["1/3", -0.0]),
    }


@pytest.fixture
def path(tmp_path):
    files.save(tmp_path / "saved.safetensors", sample(), "sample", 1)
    return tmp_path / "saved.safetensors"


def round_trip(tree, tmp_path):
    files.save(tmp_path / "tree", tree, "tree", 1)
    return files.load(tmp_path / "tree", "tree", 1)


def refused_and_kept(path, cause, kind="sample"):
    before = path.read_bytes()
    for call in (lambda: files.load(path, kind, 1), lambda: files.save(path, {}, kind, 1)):
        with pytest.raises(UsageError, match=f"{re.escape(str(path))}: .*{cause}"):
            call()
    assert path.read_bytes() == before


def test_plain_values_keep_their_types_and_bits(path, tmp_path):
    assert same(files.load(path, "sample", 1), sample())
    assert round_trip(Fraction(1, 10**5000), tmp_path) == Fraction(1, 10**5000)


def test_files_of_version_1_stay_readable():
    assert same(files.load(Path(__file__).with_name("tree-1.safetensors"), "sample", 1), sample())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_bit_pattern_in_any_layout(dtype, tmp_path):
    bits = np.random.default_rng(0).integers(256, size=240 * dtype.itemsize, dtype=np.uint8)
    array = bits.view(dtype).reshape(4, 6, 10)
    tree = [array, array.T, array[::-1, 1:, ::3], array[:, :0], array[1, 2, 3, ...]]
    loaded = round_trip(tree, tmp_path)
    assert same(loaded, tree) and all(each.flags.writeable for each in loaded)


@pytest.mark.parametrize("format", ["e11m30", "e15m200", "e20m4096", "exact"])
def test_arrays_of_gmpy2_numbers(format, tmp_path):
    array = get_backend(format).tensor(NUMBERS if format != "exact" else ["-1/3", 0, 5, "1e99"])
    tree = [array.reshape(2, -1).T, array[:0], array[0, ...], array[0]]
    with gmpy2.context(precision=5, emax=10, emin=-10):
        loaded = round_trip(tree, tmp_path)
    assert same(loaded, tree)


def test_other_readers_see_the_tensors_and_the_metadata(path):
    with safetensors.safe_open(path, "np") as file:
        assert file.get_tensor("0/w").tolist() == [0, 1, 2]
        assert file.get_slice("0/b").get_dtype() == "BF16"
        assert (file.metadata()["kind"], file.metadata()["version"]) == ("sample", "1")


def test_equal_trees_give_equal_bytes(path):
    before = path.read_bytes()
    files.save(path, sample(), "sample", 1)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "value", [{1.5: 0}, {1}, b"", 1j, np.array(["a"]), np.array([None]), np.ma.array([1.0])]
)
def test_what_cannot_come_back_is_not_saved(value, path):
    with pytest.raises(UsageError, match="cannot save"):
        files.save(path, {"x": value}, "sample", 1)
    assert same(files.load(path, "sample", 1), sample())


def test_every_flipped_bit_and_every_cut_is_refused(tmp_path):
    path = tmp_path / "small"
    files.save(path, {"a": np.ones(2, "f2"), 1: 0.5}, "sample", 1)
    good = path.read_bytes()
    number = int.from_bytes(good, "little")
    flips = ((number ^ 1 << at).to_bytes(len(good), "little") for at in range(8 * len(good)))
    for bad in (*flips, *(good[:end] for end in range(len(good))), good + b"\0"):
        path.write_bytes(bad)
        with pytest.raises(UsageError, match=r"cannot load .*small: it "):
            files.load(path, "sample", 1)


def rewritten(path, **changes):
    """With other metadata, and the checksum that docs/formats.md describes."""
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    header["__metadata__"] |= changes
    del header["__metadata__"]["sha256"]
    text = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
    header["__metadata__"]["sha256"] = hashlib.sha256(text + whole[end:]).hexdigest()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + whole[end:])
    return path


def test_a_bad_file_is_refused_by_name_and_never_replaced(path):
    good = path.read_bytes()
    assert same(files.load(rewritten(path), "sample", 1), sample())
    refused_and_kept(path, "of the kind 'sample', not 'model'", "model")
    refused_and_kept(rewritten(path, version="2"), "version 2, from a newer truestep")
    refused_and_kept(rewritten(path, version="1", truestep="2"), "from a newer truestep")
    for content, cause in [
        (good[:-1], "damaged or cut short"),
        (good[:50], "damaged or cut short"),
        (b"my notes, which are long enough", "not a truestep sample file"),
        (safetensors.numpy.save({"w": np.ones(2)}), "not a truestep sample file"),
    ]:
        path.write_bytes(content)
        refused_and_kept(path, cause)


@pytest.mark.parametrize(
    "tree", ["", "[" * 10**5, '{"code":1}', '{"fraction":["1","0"]}'], ids=range(4)
)
def test_a_malformed_tree_with_a_right_checksum_is_refused(tree, path):
    with pytest.raises(UsageError, match="damaged"):
        files.load(rewritten(path, tree=tree), "sample", 1)


def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for bad in (tmp_path, tmp_path / "pipe", tmp_path / "loop", tmp_path / "a" / "b", 3, "", "\0"):
        with pytest.raises(UsageError):
            files.save(bad, {}, "sample", 1)
        with pytest.raises(UsageError):
            files.load(bad, "sample", 1)


def test_a_link_and_the_permissions_survive(path, tmp_path):
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    files.save(link, [1], "sample", 1)
    assert link.is_symlink() and files.load(path, "sample", 1) == [1]
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match=r"saved\.safetensors: No space left"):
        files.save(path, [1], "sample", 1)
    assert list(path.parent.iterdir()) == [path] and same(files.load(path, "sample", 1), sample())


def test_a_killed_writers_draft_is_removed_and_a_live_ones_is_not(tmp_path):
    stalled = (
        "import os, sys; from truestep.core.files import write_atomically;"
        "os.fsync = lambda _: input('writing\\n'); write_atomically(sys.argv[1], b'new')"
    )
    write_atomically(path := tmp_path / "file", b"old")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", stalled, path], **pipes) as writer:
        assert writer.stdout.readline() == b"writing\n"
        write_atomically(tmp_path / "other", b"")
        writer.send_signal(signal.SIGKILL)
        writer.wait()
    assert path.read_bytes() == b"old" and len(os.listdir(tmp_path)) == 3
    write_atomically(tmp_path / "other", b"")
    assert sorted(os.listdir(tmp_path)) == ["file", "other"]


def test_standard_output_is_written_and_not_replaced(capfd):
    write_atomically("/dev/stdout", b"one ", b"two")
    assert capfd.readouterr().out == "one two"

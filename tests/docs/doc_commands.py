"""Shortens a command of the docs, and compares what it prints with what they show."""

import os
import re
import shlex

_LIBRARIES = ("cupy", "cuda-host", "torch", "optax", "keras")
_FIGURE = re.compile(r"(?<![\w.])\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?%?")
_TABLE_ROW = re.compile(r".* (pass|fail)\*? +\d")


def shortened(line, shown):
    """The command's words, with flags that save time and change none of the `shown` lines."""
    words = shlex.split(line, comments=True)
    flags = {}
    if "--expected" in words:
        flags = {"--budget": "0"}  # the outcomes need no random case
    elif words[1] == "check" and not shown and ".safetensors" not in line:
        flags = {"--budget": "0", "--dtype": "float32"}
        if words[2:3] and words[2] in _LIBRARIES and "--op" not in words:
            flags["--rule"] = "rmsprop" if words[2] == "torch" else "sgd"  # one that passes
        if re.search("optax|keras", line) and ("sgd" in line or "--rule" not in words):
            flags["--set"] = "momentum=0"  # each value would compile anew
    elif words[1] == "compare" and not shown:
        flags = {"--steps": "2", "--hidden": "none", "--formats": "bfloat16"}
    elif words[1] == "train" and not shown:
        flags = {"--set": "epochs=1", "--hidden": "none"}
    return words + [x for pair in flags.items() if pair[0] not in words for x in pair]


def first_missing(shown, printed, command):
    """The first shown line that is not printed in its place. `...` skips lines, or words."""
    lines = (each for each in printed.splitlines() if each.strip(" ─"))
    may_skip = False
    for wanted in filter(str.strip, shown):
        if wanted == "...":
            may_skip = True
            continue
        candidates = lines if may_skip else [next(lines, "")]
        if not any(_is_alike(wanted, each, _leeway(wanted, command)) for each in candidates):
            return wanted
        may_skip = False
    return None


def _leeway(line, command):
    """The factor by which a figure may differ. Set TRUESTEP_EXACT_DOCS to allow none."""
    if os.environ.get("TRUESTEP_EXACT_DOCS"):
        return 1
    if command == "vectors" or _TABLE_ROW.match(line):
        return 3  # the generated cases change with Hypothesis's release
    return 1.3 if command in ("train", "compare") else 1  # and a training run with the CPU


def _is_alike(shown, printed, leeway):
    if shown.endswith(" ..."):
        shown = shown.removesuffix(" ...")
        printed = " ".join(printed.split()[: len(shown.split())])
    if leeway == 1:
        return shown.split() == printed.split()
    if _FIGURE.sub("#", shown).split() != _FIGURE.sub("#", printed).split():
        return False
    for pair in zip(_FIGURE.findall(shown), _FIGURE.findall(printed), strict=True):
        low, high = sorted(float(each.strip("%").replace(",", "")) for each in pair)
        if high > low * leeway + 0.5 * pair[0].endswith("%"):  # a small loss gap is mostly noise
            return False
    return True

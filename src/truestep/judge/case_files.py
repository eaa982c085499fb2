"""A recorded step in a file. It holds numbers and names, and loading it runs no code."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from truestep.core.attributes import at_least
from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.formats import format_of
from truestep.core.options import rational
from truestep.core.profiles import Profile, resolve_profile
from truestep.judge.encoded import BOOK_SIZE, Encoded
from truestep.judge.recorded_step import Moment, RecordedStep
from truestep.judge.rounded_stores import rule_under
from truestep.judge.sparse import SIZE, TERMS
from truestep.spec.optim import get_rule, is_built_in
from truestep.spec.optim.rule import Rule

SUFFIX = ".safetensors"
_KIND, _VERSION = "case", 3  # 1 has no shape and no offset; 2 nothing quantised or sparse


@dataclass(frozen=True)
class SavedCase:
    step: RecordedStep
    source: str  # where in which run it was seen
    offset: int = 0  # of its first element in the parameter


def is_case_file(target: Any) -> bool:
    if isinstance(target, os.PathLike):
        return not str(target).endswith(".py")
    return isinstance(target, str) and target.endswith(SUFFIX)


def save_case(path: PathLike, case: SavedCase) -> None:
    from truestep.impl import files

    step, assumed = case.step, case.step.assumptions
    tree = {
        "source": case.source,
        "rule": step.rule.title,
        "is_own_rule": not is_built_in(step.rule),
        "options": step.options,
        "shape": list(step.param_shape),
        "offset": case.offset,
        "stored_numbers": list(step.stored_numbers),
        "profile": {
            **assumed.describe(),
            "flush_to_zero": assumed.flush_to_zero,
            "ulps": assumed.ulps,
        },
        "before": _tree(step.before),
        "after": _tree(step.after),
    }
    files.save(path, tree, _KIND, _VERSION)


def load_case(path: PathLike, rule: Rule | None, profile: Profile | str | None) -> SavedCase:
    """A `rule` or a `profile` takes the place of the file's."""
    from truestep.impl import files

    tree = files.load(path, _KIND, _VERSION)
    try:
        if rule is None and tree["is_own_rule"]:
            raise UsageError(f"its rule {tree['rule']!r} is your own; give --rule file.py:name")
        before, after = _moment(tree["before"]), _moment(tree["after"])
        format = format_of(before.arrays["param"], "param")
        assumed = resolve_profile(profile or Profile(**tree["profile"]), format)
        rule = rule_under(rule or get_rule(str(tree["rule"])), assumed)
        options, shape = rule.options.resolve(tree["options"]), tree.get("shape")
        whole = None if shape is None else tuple(at_least("a size", x, 0) for x in shape)
        stored = tuple(map(str, tree.get("stored_numbers", ())))
        step = RecordedStep(rule, assumed, options, before, after, whole, stored)
        case = SavedCase(step, str(tree["source"]), at_least("offset", tree.get("offset", 0), 0))
        _require_fit(step, case.offset)
        return case
    except UsageError as error:
        raise UsageError(f"cannot load {path}: {error}") from None
    except (AttributeError, LookupError, TypeError):
        raise UsageError(f"cannot load {path}: it is damaged: its contents do not fit") from None


def _tree(moment: Moment) -> dict[str, Any]:
    """Decoded values are left out, so that the file cannot contradict itself."""
    arrays = {name: each for name, each in moment.arrays.items() if name not in moment.encoded}
    encoded = {
        name: {x.name: getattr(each, x.name) for x in fields(each)}
        for name, each in moment.encoded.items()
    }
    return {"arrays": arrays, "numbers": moment.numbers, "encoded": encoded}


def _encoded(tree: Mapping[str, Any]) -> Encoded:
    found = Encoded(**tree)
    blocks = -(-at_least("a size", found.size, 1) // at_least("a block", found.block, 1))
    for each in (found.scales, *([] if found.offsets is None else [found.offsets])):
        format_of(each, "a scale")
        if each.shape != (blocks,):
            raise TypeError(blocks)
    places = np.arange(found.codes.size) if found.positions is None else found.positions
    if not (
        [x.dtype.name for x in (found.codes, found.book, places)] == ["uint8", "float64", "int64"]
        and found.codes.shape == places.shape == (places.size,)
        and found.book.shape == (BOOK_SIZE,)
        and found.entries.size > 1
        and found.floor >= 0
        and (np.diff(places, prepend=-1, append=found.size) > 0).all()
    ):
        raise TypeError(found.size)
    return replace(found, positions=places)


def _moment(tree: Mapping[str, Any]) -> Moment:
    for name, each in tree["arrays"].items():
        if not isinstance(each, np.ndarray) or each.ndim != 1:
            raise TypeError(name)
        format_of(each, name)
    numbers = {name: rational(each, name) for name, each in tree["numbers"].items()}
    encoded = {name: _encoded(each) for name, each in tree.get("encoded", {}).items()}
    return Moment(tree["arrays"], numbers, encoded).with_decoded()


def _require_fit(step: RecordedStep, offset: int) -> None:
    for moment in (step.before, step.after):
        names = (name.removesuffix(TERMS).removesuffix(SIZE) for name in moment.arrays)
        buffers = dict.fromkeys(name for name in names if name not in ("param", "grad"))
        step.rule.known_state({**buffers, **moment.numbers})
    if "param" not in step.after.arrays or step.steps_taken < 0:
        raise TypeError(step.steps_taken)
    for name, each in step.before.arrays.items():
        if each.shape != step.held_shape(name):
            raise TypeError(name)
    elements = math.prod(step.param_shape)
    if offset + step.size > elements:
        raise TypeError(elements)
    if step.size < elements and step.couples:
        raise UsageError(f"it holds a part of its tensor, and {step.rule.name} needs the whole")

"""Finds the sizes that a user's op takes. Only a forward call that raises rules one out."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

from truestep.adapters.axes import OUTER, axis_names, lengths_of, twin_of, with_lengths
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.op_calls import probe, problem_of
from truestep.adapters.sizes import POWERS, Admitted, Sizes, listed, pattern
from truestep.adapters.users.target import PlainCall
from truestep.core.errors import UsageError
from truestep.core.signatures import OpSignature

_ROUND = (128, 64, 256)
_ODD = (3, 5, 7)
_SHORT = (1, 2, 4, 6, 8, 12, 16, 17, 24, 32, 33, 40, 48, 64, 80, 96, 112, 128)
_TRIED = (*_SHORT, 129, 160, 192, 256, 272, 384, 512, 768, 1024)


def round_sizes(op: OpSignature) -> list[Sizes]:
    """Guesses at sizes that a kernel with limits takes."""
    names = [each for each in axis_names(op) if each not in OUTER]
    guesses = [dict.fromkeys(names, listed([each])) for each in _ROUND if names]
    # Tiles of an image are smaller, and a large image is costly.
    image = {each: listed([32]) for each in ("height", "width") if each in axis_names(op)}
    return [*guesses, *[dict.fromkeys(names, listed([64])) | image] * bool(image)]


def found_sizes(taken: PlainCall) -> Sizes:
    """None are found for an axis that takes a small odd length, whatever it does with long ones.

    Raises UsageError if the axes depend on one another, as those of a misbound target do.
    """
    assert taken.case is not None
    found, lengths = {}, lengths_of(taken.callee.op, taken.case)
    for name, own in list(lengths.items()):
        attempt = partial(_taken_with, taken, lengths, name)
        possible = partial(filter, partial(_is_possible, taken, lengths, name))
        small = list(islice(possible([*_ODD, *(x for x in _TRIED if x > 2)]), len(_ODD)))
        short = next(filter(None, map(attempt, small)), None)
        if small and short is None:
            tried = sorted({*small, *possible(_TRIED), own})
            if not (calls := {x: each for x in tried if (each := attempt(x))}):
                raise UsageError("its sizes depend on one another")
            found[name], short = _described(list(calls), tried), calls[min(calls)]
        lengths = short or lengths  # which makes the later calls cheaper
    single = [name for name, each in found.items() if len(each.values) == 1]
    if single and any(_takes(taken, lengths | {x: lengths[x] * k for x in single}) for k in (2, 3)):
        raise UsageError("its sizes depend on one another")
    return found


def _changed(
    op: OpSignature, lengths: Mapping[str, int], name: str, length: int
) -> Iterator[dict[str, int]]:
    yield {**lengths, name: length}
    if twin := twin_of(op, name):
        yield {**lengths, name: length, twin: length}


def _is_possible(taken: PlainCall, lengths: Mapping[str, int], name: str, length: int) -> bool:
    """A case may lack the axis, and a module or an attribute may limit it."""
    return any(_case(taken, each) for each in _changed(taken.callee.op, lengths, name, length))


def _taken_with(
    taken: PlainCall, lengths: Mapping[str, int], name: str, length: int
) -> dict[str, int] | None:
    changed = _changed(taken.callee.op, lengths, name, length)
    return next((each for each in changed if _takes(taken, each)), None)


def _case(taken: PlainCall, lengths: Mapping[str, int]) -> OpCase | None:
    assert taken.case is not None
    op, exact = taken.callee.op, {name: listed([each]) for name, each in lengths.items()}
    case = with_lengths(op, taken.case, lengths)
    return case if replace(taken.callee.limits, lengths=exact).admits(op, case) else None


def _takes(taken: PlainCall, lengths: Mapping[str, int]) -> bool:
    if (case := _case(taken, lengths)) is None:
        return False
    problem = problem_of(partial(probe, taken.callee.op, taken.target.call, case, taken.dtype))
    return problem is None or problem.kind != "raised"


def _described(taken: list[int], tried: list[int]) -> Admitted:
    """The sparsest pattern that has the lengths that were taken, and none that raised."""
    steps = (None, *POWERS[8::-1])
    for most in (None, taken[-1]) if len(taken) > 2 else ():
        for each in filter(None, (pattern(step, taken[0], most) for step in steps)):
            if [x for x in tried if x in each.values] == taken:
                return each
    return listed(taken)

"""Chooses the reference of a comparison, and the length of the run, by what they would cost."""

from truestep.comparison.graphs.workloads import Workload
from truestep.comparison.requests import DEFAULT_STEPS, Request
from truestep.comparison.tracks import MEASURED_STEPS
from truestep.core.errors import WorkLimitError
from truestep.core.formats import (
    BINARY128,
    FLOAT32,
    FLOAT64,
    MAX_FRACTION_BITS,
    Format,
    get_format,
    has_binary128,
    wider_than_a_double,
)
from truestep.core.recipes import working_format
from truestep.graph.graphs import Graph
from truestep.graph.schedule import schedule
from truestep.training.objective import weight_count

_EXTRA_BITS = 64  # of a reference on the spec, beyond its witness and every recipe
_EXACT_MARGIN = 16  # bits that enclosures must keep beyond every recipe

# Work is in the graph's terms. On the spec, a node and a weight's update cost so many more.
_NODE_TERMS, _WEIGHT_TERMS = 400, 40
_BINARY128_TERMS = 1 << 31  # for a reference that no recipe needs
_SPEC_TERMS = 1 << 20  # the same on the spec
_DEFAULT_SPEC_TERMS, _MAX_SPEC_TERMS = 1 << 26, 1 << 30  # for all runs that must be on the spec


class Cost:
    """Choices go by the shapes and never by the clock, so that a call has one result."""

    def __init__(self, workload: Workload, request: Request) -> None:
        self._request, self._formats = request, _formats(request)
        work, nodes, weights = _sizes(workload.graph)
        runs = len(workload.batches(1, None))
        self._work = runs * work + weights
        self.on_the_spec = runs * (work + _NODE_TERMS * nodes) + _WEIGHT_TERMS * weights
        self._is_narrow = all(FLOAT64.contains(x) and x != FLOAT64 for x in self._formats)
        fits_binary128 = has_binary128() and all(map(BINARY128.contains, self._formats))
        self._needs_the_spec = not (self._is_narrow or fits_binary128)

    @property
    def exact_bits(self) -> int:
        """What the enclosures of an exact run must keep."""
        return max(each.precision for each in self._formats) + _EXACT_MARGIN

    def affords_the_spec(self, steps: int) -> bool:
        return self.on_the_spec * self._reference_steps(steps) <= _SPEC_TERMS

    def formats(self, steps: int) -> tuple[Format, Format]:
        """Of the reference and its witness."""
        if self._needs_the_spec or self.affords_the_spec(steps):
            return _wide(self._request)
        is_costly = self._work * self._reference_steps(steps) > _BINARY128_TERMS
        if self._is_narrow and (is_costly or not has_binary128()):
            return FLOAT64, FLOAT32
        return BINARY128, FLOAT64

    def steps(self) -> int:
        """Those asked for, within the limit; or by default as many as are affordable."""
        if (steps := self._request.steps) is None:
            counts = range(DEFAULT_STEPS, 0, -1)
            steps = next((x for x in counts if self._slow_work(x) <= _DEFAULT_SPEC_TERMS), 1)
        if (work := self._slow_work(steps)) > _MAX_SPEC_TERMS:
            raise WorkLimitError(
                f"the formats that run one number at a time need {work:,} terms of work, past the "
                f"limit of {_MAX_SPEC_TERMS:,}; take fewer steps or a smaller model"
            )
        return steps

    def _slow_work(self, steps: int) -> int:
        count = steps * sum(working_format(x.compute) is None for x in self._request.recipes)
        if self._needs_the_spec:
            count += self._reference_steps(steps)
        return count * self.on_the_spec

    def _reference_steps(self, steps: int) -> int:
        """Its own, and those that it takes from each recipe's state."""
        return steps + min(steps, MEASURED_STEPS) * len(self._request.recipes)


def _sizes(graph: Graph) -> tuple[int, int, int]:
    """The terms of a gradient, the nodes, and the weights."""
    program = graph._program
    chosen = schedule(program, True, program.reads.values(), program.outputs[:1])
    return chosen.work, len(chosen.order), weight_count(program)


def data_format(request: Request) -> Format:
    """In which to standardise. What comes out then counts as the data, for every run."""
    if not has_binary128() and all(map(FLOAT64.contains, _formats(request))):
        return FLOAT64
    return _wide(request)[1]


def _wide(request: Request) -> tuple[Format, Format]:
    """A format that is wider than binary128 and every recipe's, and its witness."""
    formats = [wider_than_a_double(), *_formats(request)]
    exponent = max(each.exponent_bits for each in formats)
    fraction = min(max(x.fraction_bits for x in formats) + _EXTRA_BITS, MAX_FRACTION_BITS)
    wide, witness = (get_format(f"e{exponent}m{fraction - x}") for x in (0, _EXTRA_BITS))
    return wide, witness


def _formats(request: Request) -> set[Format]:
    """The reference holds them all. A weight and Kahan's remainder make a longer number."""
    plain = {x for each in request.recipes for x in (each.storage, each.compute, each.state)}
    return plain | {_joined(x.storage, x.state) for x in request.recipes if x.rounding == "kahan"}


def _joined(weight: Format, remainder: Format) -> Format:
    fraction = min(weight.fraction_bits + remainder.precision, MAX_FRACTION_BITS)
    return get_format(f"e{weight.exponent_bits}m{fraction}")

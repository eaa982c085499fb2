"""Finds the op at which a run of a graph overflowed, underflowed or made a NaN.

It reads a run that kept every node, in the order of evaluation. Where a result is zero or not
finite, the op runs again on the same inputs in a wider format, to see what it should have been.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from truestep.backends import get_backend
from truestep.comparison.events import Finding
from truestep.comparison.graphs.accidents import Stored, log_sizes
from truestep.comparison.numbers import Array, doubles, is_finite
from truestep.comparison.results import Kind
from truestep.comparison.trials import layer_of
from truestep.core.backend import Backend, Kernel
from truestep.core.binary128 import wider_than_a_double
from truestep.core.formats import BINARY128, FLOAT64, MAX_EXPONENT_BITS, Format, get_format
from truestep.graph.nodes import Node
from truestep.graph.runs import LruCache
from truestep.impl.holding import converted

# Each result of these is an input or zero, though a gradient may be a sum of them.
_SELECTING = {"relu", "abs", "negate", "where", "reshape", "transpose", "slice", "concatenate"}
# These hold an exponential, which leaves a double's range from inputs that are not large.
_STEEP = {
    *("exp", "power", "tanh", "sigmoid", "softplus", "gelu", "silu", "logsumexp", "softmax"),
    *("log_softmax", "cross_entropy", "binary_cross_entropy_with_logits"),
    "scaled_dot_product_attention",
}
_MODERATE, _MODERATE_IF_STEEP = 2.0**100, 16.0


class _Call(NamedTuple):
    """An op on the run's own inputs, and on its cotangent if this is the backward pass."""

    node: Node
    inputs: Sequence[Array | None]
    reals: Sequence[bool]
    cotangent: Array | None = None
    wanted: Sequence[bool] = ()

    @property
    def operands(self) -> list[Array]:
        pairs = zip([*self.inputs, self.cotangent], [*self.reals, True], strict=True)
        return [each for each, is_real in pairs if is_real and each is not None]

    @property
    def is_moderate(self) -> bool:
        """Whether its inputs are far from any that take a result out of a double's range."""
        most = _MODERATE_IF_STEEP if self.node.name in _STEEP else _MODERATE
        for each in self.operands:
            sizes = np.abs(doubles(each))
            is_small = (sizes < 1 / _MODERATE) & (each != 0)
            if (is_small | ((sizes > most) & (sizes < np.inf))).any():
                return False
        return True


class GraphWatcher:
    """For the runs of one recipe."""

    def __init__(self, format: Format, accumulator: Format | None) -> None:
        self._format, self._own = format, get_backend(format, accumulator)
        self._floor = max(x.smallest_subnormal for x in (format, accumulator or format))
        self._kernels: dict[tuple[Any, ...], tuple[Node, Kernel]] = {}

    def forward(
        self, run: LruCache, inputs: Sequence[Any], state: Mapping[str, Array], watch: Set[Kind]
    ) -> Iterator[Finding]:
        """`inputs` and `state` are the run's, unrounded. `watch` may shrink meanwhile."""
        program = run.program
        given = {index: ("input", "", x) for index, x in zip(program.inputs, inputs, strict=True)}
        given |= {index: ("parameter", layer_of(x), state[x]) for x, index in program.reads.items()}
        for index, (value, _) in run.copies.items():
            node = program.nodes[index]
            if node.type.kind != "real":
                continue
            if node.op is not None:
                kinds = self._judged(self._call(run, node), [value], watch)
                yield from (Finding(kind, "forward", node.name, node.scope) for kind in kinds)
            elif not node.inputs:
                op, layer, unrounded = given.get(index, ("constant", node.scope, node.data))
                kinds = Stored(value, self._format).accidents(watch, partial(_exactly, unrounded))
                yield from (Finding(kind, "input", op, layer) for kind in kinds)

    def backward(self, run: LruCache, scale: float, watch: Set[Kind]) -> Iterator[Finding]:
        """`scale` is the loss's cotangent before its rounding."""
        nodes = run.program.nodes
        grads = {index: grad for index, (_, grad) in run.copies.items() if grad is not None}
        if (seed := grads.get(run.program.outputs[0])) is not None:
            kinds = Stored(seed, self._format).accidents(watch, lambda: scale)
            yield from (Finding(kind, "input", "loss scale", "") for kind in kinds)
        uses = Counter(each for index in grads for each in nodes[index].sources(run.training))
        parts: dict[int | None, list[Array]] = defaultdict(list)
        for index, grad in reversed(grads.items()):
            node = nodes[index]
            if len(terms := parts.pop(index, [])) > 1:
                layer = layer_of(node.label or "") if node.name == "state" else node.scope
                for kind in self._summed(terms, grad, watch):
                    yield Finding(kind, "backward", "sum of gradients", layer)
            if node.name == "by_mode":
                parts[node.sources(run.training)[0]].append(grad)
            if node.op is None:
                continue
            call = self._call(run, node, grad)
            targets = [each for each in compress(node.inputs, call.wanted) if each is not None]
            results = [grads[each] for each in targets]
            if any(uses[each] > 1 for each in targets):  # the run kept only their sums
                results = self._evaluated(call, self._own)
            for kind in self._judged(call, results, watch):
                yield Finding(kind, "backward", node.name, node.scope)
            for target, result in zip(targets, results, strict=True):
                parts[target].append(result)

    def _call(self, run: LruCache, node: Node, cotangent: Array | None = None) -> _Call:
        assert node.op is not None
        copies = [(None, None) if x is None else run.copies[x] for x in node.inputs]
        inputs = [value for value, _ in copies]
        roles = node.op.roles([None if x is None else x.shape for x in inputs])
        reals = [role in ("real", "statistic") for role in roles]
        pairs = zip(roles, copies, strict=True)
        wanted = [cotangent is not None and x == "real" and y[1] is not None for x, y in pairs]
        return _Call(node, inputs, reals, cotangent, wanted)

    def _judged(self, call: _Call, results: Sequence[Array], watch: Set[Kind]) -> list[Kind]:
        is_moderate = cache(lambda: call.is_moderate)
        true = cache(lambda: self._true(call, is_moderate()))
        found: list[Kind] = []
        for at, each in enumerate(results):
            stored, wanted = Stored(each, self._format), set(watch)
            if "underflow" in watch and stored.is_zero.any():
                has_room = self._floor <= FLOAT64.smallest_subnormal and is_moderate()
                if call.node.name in _SELECTING or has_room:
                    wanted.remove("underflow")
            kinds = stored.accidents(
                wanted,
                partial(lambda at: true()[at], at),
                lambda: all(map(is_finite, call.operands)),
                self._floor,
            )
            if "underflow" in kinds and self._is_noise(call, at, stored, true()[at]):
                kinds.remove("underflow")
            found += kinds
        return found

    def _true(self, call: _Call, is_moderate: bool) -> list[Array]:
        """The results in the cheapest format that has room for them."""
        is_narrow = FLOAT64.contains(self._format) and self._format != FLOAT64
        wider = FLOAT64 if is_narrow and is_moderate else wider_format(self._format)
        return self._evaluated(call, get_backend(wider))

    def _is_noise(self, call: _Call, at: int, stored: Stored, true: Array) -> bool:
        """Terms that cancel leave a trace where the true result is zero. It differs by format."""
        if true.dtype == object:  # from the spec, which rounds the true result
            return False
        other = FLOAT64 if true.itemsize > 8 else wider_than_a_double()
        again = self._evaluated(call, get_backend(other))[at]
        first, second = (log_sizes(each[stored.is_zero]) for each in (true, again))
        with np.errstate(invalid="ignore"):
            is_confirmed = (np.abs(first - second) < 1) | (first < FLOAT64.min_exponent)
        is_tiny = np.isfinite(first) & (first < log_sizes(np.array(self._floor)))
        return not (is_confirmed & is_tiny).any()

    def _summed(self, terms: Sequence[Array], total: Array, watch: Set[Kind]) -> list[Kind]:
        def true() -> Any:
            with np.errstate(all="ignore"):
                return sum(converted(each, wider_format(self._format)) for each in terms)

        return Stored(total, self._format).accidents(watch - {"underflow"}, true)

    def _evaluated(self, call: _Call, backend: Backend) -> list[Array]:
        node, format = call.node, backend.format
        assert node.op is not None
        assert format is not None
        key = id(node), format, tuple(call.wanted)
        if key not in self._kernels:  # the entry holds the node, so that its id stays its own
            shapes = [None if each is None else each.shape for each in call.inputs]
            self._kernels[key] = node, backend.kernel(node.op, shapes, node.attributes, call.wanted)
        kernel = self._kernels[key][1]
        pairs = zip(call.inputs, call.reals, strict=True)
        inputs = [x if x is None or not y else converted(x, format) for x, y in pairs]
        results: Sequence[Array | None] = [kernel.forward(*inputs)]
        if call.cotangent is not None:
            results = kernel.backward(converted(call.cotangent, format), *inputs)
        return [np.array(each) for each in results if each is not None]


def wider_format(format: Format) -> Format:
    """One with every number of `format`, and with more range if there is any."""
    if BINARY128.contains(format) and format.exponent_bits < BINARY128.exponent_bits:
        return wider_than_a_double()
    return get_format(f"e{MAX_EXPONENT_BITS}m{format.fraction_bits}")


def _exactly(values: Any) -> Array:
    """A constant may be text."""
    array = np.asarray(values)
    return get_backend("exact").tensor(array) if array.dtype.kind in "OU" else array

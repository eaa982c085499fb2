"""Writes a traced program as the CUDA source of a step over a list of tensors."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from truestep.impl.cuda.device import TYPES, header
from truestep.impl.numbers.dtypes import COMPUTE_DTYPE, DType
from truestep.impl.tracing import Instruction, Program

THREADS = 256
# Tensors in a launch. A launch costs more with a larger parameter, which may have 32,764 bytes.
CAPACITIES = (32, 448)
_VECTOR_BYTES = 16

_EXPRESSIONS = {
    "coefficient": "a.coefficients[{0}]",
    "load": "widen(x{0}.item[lane])",
    "add": "v{0} + v{1}",
    "subtract": "v{0} - v{1}",
    "multiply": "v{0} * v{1}",
    "divide": "v{0} / v{1}",
    "negate": "-v{0}",
    "sqrt": "sqrt(v{0})",
    "maximum": "maximum(v{0}, v{1})",
    "excess": "excess(v{0}, v{1})",
    "nearest": "widen(narrow<T0>(v{0}))",
    "random_neighbour": "random_neighbour(T0(), v{0}, random_bits(a.key + t.index, first + lane))",
}


class Update:
    """A program for operands of some dtypes. update.cuh has the rest of its kernel."""

    def __init__(self, program: Program, dtypes: Sequence[DType]) -> None:
        self._program, self._dtypes = program, dtypes
        operations = [each.operation for each in program.instructions]
        self._coefficients = operations.count("coefficient")
        self._lanes = _VECTOR_BYTES // max(each.itemsize for each in dtypes)
        self.real, self.gradient_dtype = COMPUTE_DTYPE[dtypes[0]], dtypes[1]
        self.chunk = THREADS * self._lanes
        self.is_random = "random_neighbour" in operations
        self.source = cache(self._source)

    def arguments(self, capacity: int) -> DType:
        """The struct `Arguments`."""
        tensor = [("operands", "u8", (len(self._dtypes),)), ("size", "i8"), ("index", "i8")]
        fields = [
            ("tensors", tensor, (capacity,)),
            ("ends", "u4", (capacity,)),
            ("count", "i8"),
            ("key", "u8"),
            ("coefficients", self.real, (self._coefficients,)),
        ]
        return np.dtype(fields, align=True)

    def _source(self, capacity: int) -> str:
        sizes = {
            "THREADS": THREADS,
            "LANES": self._lanes,
            "OPERANDS": len(self._dtypes),
            "CAPACITY": capacity,
            "COEFFICIENTS": self._coefficients,
        }
        lines = [
            *(f"constexpr int {name} = {size};" for name, size in sizes.items()),
            f"typedef {TYPES[self.real.name]} Real;",
            *(f"typedef {TYPES[each.name]} T{at};" for at, each in enumerate(self._dtypes)),
            header("update.cuh"),
            "template <int N>",
            "__device__ inline void update(const Arguments& a, const Tensor& t, int64 first) {",
            *self._body(),
            "}\n",
        ]
        return "\n".join(lines)

    def _body(self) -> list[str]:
        instructions, stores = self._program.instructions, self._program.stores
        packs = [f"pack_at<T{at}, N>(t.operands[{at}], first)" for at in range(len(self._dtypes))]
        reads = [
            f"Pack<T{at}, N> x{at}"
            + (f" = {pack};" if Instruction("load", (at,)) in instructions else ";")
            for at, pack in enumerate(packs)
        ]
        return [
            *reads,
            "#pragma unroll",
            "for (int lane = 0; lane < N; ++lane) {",
            *(
                f"    const Real v{at} = {_EXPRESSIONS[operation].format(*arguments)};"
                for at, (operation, arguments) in enumerate(instructions)
            ),
            *(f"    x{at}.item[lane] = narrow<T{at}>(v{value});" for at, value in stores),
            "}",
            *(f"{packs[at]} = x{at};" for at, _ in stores),
        ]

"""One optimizer step over a list of tensors on a GPU: its CUDA source, and its launches.

Tensors that share a kernel and its coefficients go in one launch. Nothing here waits for the GPU.
An operand that is not dense in its parameter's order passes through a copy that is.
"""

from array import array
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from truestep.impl.cuda.device import TYPES, CudaDevice, header
from truestep.impl.numbers import COMPUTE_DTYPE, Array, DType
from truestep.impl.overlap import byte_bounds, reaches_into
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
    "by_sign": "v{0} < 0 ? v{1} : v{0} == 0 ? v{2} : v{0} > 0 ? v{3} : v{0}",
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


def bits(array: Array) -> Array:
    """A view as integers, which a copy cannot round or flush."""
    return array.view(f"u{array.itemsize}")


class Order:
    """A dense order for arrays of one shape: that of `model`'s memory, or else C order."""

    def __init__(self, model: Array, c_order: bool) -> None:
        self._shape = shape = model.shape
        axes = range(len(shape))
        # From the outermost axis to the innermost.
        self._axes = list(axes) if c_order else sorted(axes, key=lambda x: -abs(model.strides[x]))
        self._steps = [0] * len(shape)  # in elements
        step = 1
        for axis in reversed(self._axes):
            self._steps[axis], step = step, step * shape[axis]

    def strides(self, itemsize: int) -> tuple[int, ...]:
        return tuple(step * itemsize for step in self._steps)

    def holds(self, array: Array) -> bool:
        both = zip(array.strides, self.strides(array.itemsize), self._shape, strict=True)
        return all(own == wanted or length == 1 for own, wanted, length in both)

    def copy(self, array: Array, xp: Any) -> Array:
        nested = xp.empty([self._shape[axis] for axis in self._axes], array.dtype)
        dense: Array = nested.transpose([self._axes.index(x) for x in range(len(self._axes))])
        bits(dense)[...] = bits(array)
        return dense


_GRADIENT = 1


class _Tensor:
    """`place` is its position among those that were added, and `index` its parameter's number."""

    def __init__(self, update: Update, operands: list[Any], place: int, index: int) -> None:
        self.operands, self.place, self.index = operands, place, index
        self.size: int = operands[0].size
        # Random bits go by an element's position in C order, whatever the layout.
        self.order = Order(operands[0], c_order=update.is_random)
        self.gradient_strides = self.order.strides(update.gradient_dtype.itemsize)
        self.strided = [
            at for at, each in enumerate(operands) if at != _GRADIENT and not self.order.holds(each)
        ]


class _Launch:
    def __init__(self, device: CudaDevice, update: Update, tensors: Sequence[_Tensor]) -> None:
        capacity = next(each for each in CAPACITIES if each >= len(tensors))
        self.tensors = tensors
        self._kernel = device.kernel(update.source(capacity), "step")
        self._struct = struct = np.zeros(1, update.arguments(capacity))
        ends = list(accumulate(-(-each.size // update.chunk) for each in tensors))
        self._blocks = ends[-1]
        struct["count"], struct["ends"][0, : len(ends)] = len(ends), ends
        rows = struct["tensors"][0, : len(ends)]
        rows["size"], rows["index"] = [x.size for x in tensors], [x.index for x in tensors]
        self.addresses = rows["operands"]
        self.addresses[:] = [[0 if x is None else x.data.ptr for x in t.operands] for t in tensors]
        self.coefficients, self.key = struct["coefficients"][0], struct["key"]

    def run(self) -> None:
        self._kernel(self._blocks, THREADS, self._struct)


class _Group:
    def __init__(self, update: Update, coefficients: list[float]) -> None:
        self.update, self.coefficients, self.key = update, coefficients, 0
        self.tensors: list[_Tensor] = []
        self.launches: list[_Launch] = []


class Batch:
    """As `optim.engines` describes."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._calls: list[_Group] = []
        self._added = 0
        self._gradients: Sequence[Any] = ()
        self._copies: list[tuple[Array, Array | None]] = []  # each with where it goes back to

    def add_call(self, update: Update, coefficients: list[float]) -> int:
        self._calls.append(_Group(update, coefficients))
        return len(self._calls) - 1

    def add(self, call: int, param: Array, buffers: Sequence[Array], index: int) -> None:
        own = self._calls[call]
        if param.size:
            own.tensors.append(_Tensor(own.update, [param, None, *buffers], self._added, index))
        self._added += 1

    def seal(self) -> None:
        most = CAPACITIES[-1]
        for call in self._calls:
            parts = (call.tensors[at : at + most] for at in range(0, len(call.tensors), most))
            call.launches = [_Launch(self._device, call.update, part) for part in parts]

    def set_coefficients(self, call: int, coefficients: list[float]) -> None:
        self._calls[call].coefficients = coefficients

    def set_key(self, call: int, key: int) -> None:
        self._calls[call].key = key

    def set_gradients(self, gradients: Sequence[Any]) -> None:
        """It also makes the copies, so that running out of memory leaves the step untaken."""
        self._gradients, self._copies = gradients, []
        for launch in (each for call in self._calls for each in call.launches):
            addresses = []
            for row, tensor in enumerate(launch.tensors):
                grad = gradients[tensor.place]
                if grad.strides != tensor.gradient_strides and not tensor.order.holds(grad):
                    grad = self._dense(tensor, grad, None)
                addresses.append(grad.data.ptr)
                for at in tensor.strided:
                    own = tensor.operands[at]
                    launch.addresses[row, at] = self._dense(tensor, own, own).data.ptr
            launch.addresses[:, _GRADIENT] = addresses

    def gradients_inside(self, edges: "array[int]") -> list[int]:
        found = []
        for tensor in (each for call in self._calls for each in call.tensors):
            grad = self._gradients[tensor.place]
            if grad.strides == tensor.gradient_strides:
                high = (low := grad.data.ptr) + grad.nbytes
            else:
                low, high = byte_bounds(grad)
            if reaches_into(edges, low, high):
                found.append(tensor.place)
        return found

    def run(self) -> None:
        with self._device.current():
            for call in self._calls:
                # Unlike NumPy, `array` makes an infinity of too large a number without a warning.
                coefficients = array(call.update.real.char, call.coefficients)
                for launch in call.launches:
                    launch.coefficients[:], launch.key[0] = coefficients, call.key
                    launch.run()
            for copy, origin in self._copies:
                if origin is not None:
                    bits(origin)[...] = bits(copy)
        # CuPy gives freed memory only to later work on the same stream.
        self._gradients, self._copies = (), []

    def _dense(self, tensor: _Tensor, operand: Array, origin: Array | None) -> Any:
        with self._device.current():
            copy = tensor.order.copy(operand, self._device.xp)
        self._copies.append((copy, origin))
        return copy

"""The code being emitted: its integers, loops and branches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I32, I64 = ir.IntType(32), ir.IntType(64)

_builder: ContextVar[Any] = ContextVar("builder")


def builder() -> Any:
    return _builder.get()


@contextmanager
def emitting(into: Any) -> Iterator[None]:
    token = _builder.set(into)
    try:
        yield
    finally:
        _builder.reset(token)


def call(name: str, result: Any, *arguments: Any) -> Any:
    """Of one of LLVM's own functions."""
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder().call(cgutils.get_or_insert_function(builder().module, kind, name), arguments)


def word(number: "Int | int") -> Any:
    return number.value if isinstance(number, Int) else I64(number)


def _arithmetic(name: str) -> Callable[["Int", "Int | int"], "Int"]:
    return lambda left, right: Int(getattr(builder(), name)(left.value, word(right)))


def _comparison(symbol: str) -> Callable[["Int", "Int | int"], "Int"]:
    def compare(left: "Int", right: "Int | int") -> "Int":
        return Int(builder().zext(builder().icmp_signed(symbol, left.value, word(right)), I64))

    return compare


class Int:
    """A 64-bit integer. A comparison gives 0 or 1, and division is for operands that are ≥ 0."""

    def __init__(self, value: Any) -> None:
        self.value = value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __and__, __or__ = _arithmetic("sub"), _arithmetic("and_"), _arithmetic("or_")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __lt__, __ge__ = _comparison("<"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    @property
    def truth(self) -> Any:
        """Whether it is not zero, as one bit."""
        return builder().icmp_signed("!=", self.value, I64(0))

    def __bool__(self) -> bool:
        raise TypeError("a kernel branches on a value with `when`, not with `if`")


def choose(flag: Int, chosen: Int | int, other: Int | int) -> Int:
    return Int(builder().select(flag.truth, word(chosen), word(other)))


def least(left: Int, right: Int | int) -> Int:
    return choose(left < right, left, right)


def loop(stop: Int | int, start: Int | int = 0, step: int = 1) -> Iterator[Int]:
    """Yields once. What the body emits runs for each index."""
    b = builder()
    with cgutils.for_range_slice(b, word(start), word(stop), I64(step)) as (index, _):
        yield Int(index)
        last = b.block
    last.terminator.set_metadata("llvm.loop", _as_written(b.module))


def _as_written(module: Any) -> Any:
    """Tells LLVM to leave a loop alone. Unrolling these would only make them slow to compile."""
    hints = ["llvm.loop.disable_nonforced", "llvm.loop.unroll.disable"]
    nodes = [module.add_metadata([hint]) for hint in hints]
    node = module.add_metadata([f"loop {len(module.metadata)}", *nodes])
    node.operands = (node, *nodes)  # a loop's node must start with itself
    return node


def when(flag: Int) -> AbstractContextManager[Any]:
    return builder().if_then(flag.truth)  # type: ignore[no-any-return]

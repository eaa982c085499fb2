"""Writes the text of one LLVM function, an instruction at a time.

Control flow is nested blocks. An instruction with no side effect is written once, in the outermost
block that has all its operands. So the text comes out free of repeated and loop-invariant work, and
needs almost none of LLVM's passes, which would take longer than generating the machine code.

A scalar that meets a vector is repeated in every lane, and a Python number takes the type of the
value beside it.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import TypeVar

NAME = "@function"  # the compiler replaces it

_SUFFIXES = {"float": "f32", "double": "f64"}


class Value:
    """A scalar has 0 `lanes`. `depth` is that of the block that defines it."""

    __slots__ = ("depth", "element", "lanes", "name", "type")

    def __init__(self, element: str, lanes: int, name: str, depth: int = 0) -> None:
        self.element, self.lanes, self.name, self.depth = element, lanes, name, depth
        self.type = _type(element, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


Operand = Value | float
Arm = TypeVar("Arm")


class Block:
    """`jump` may go to its `start` or its `end`, from anywhere inside it."""

    def __init__(self, number: int) -> None:
        self.start, self.end = f"start{number}", f"end{number}"
        self.lines: list[str] = []
        self.known: dict[str, Value] = {}


class _Function:
    def __init__(self) -> None:
        self.numbers = count()
        self.blocks = [Block(next(self.numbers))]  # those that are open
        self.stack: list[str] = []
        self.declarations: dict[str, None] = {}


_function: ContextVar[_Function] = ContextVar("function")


def function_text(body: Callable[..., Value | None], arity: int) -> str:
    """A module with one function. `body` gets its arguments, which are i64s, and writes it."""
    arguments = [Value("i64", 0, f"%a{at}") for at in range(arity)]
    token = _function.set(function := _Function())
    try:
        result = body(*arguments)
    finally:
        _function.reset(token)
    head = f"define {result.type if result else 'void'} {NAME}({_listed(arguments)}) nounwind {{"
    lines = [*function.stack, *function.blocks[0].lines, f"ret {result or 'void'}"]
    return "\n".join([*function.declarations, head, *lines, "}"])


def constant(number: float, element: str) -> Value:
    """A float must be exact in `element`."""
    if element in _SUFFIXES:
        return Value(element, 0, f"0x{struct.pack('>d', number).hex()}")
    return Value(element, 0, str(int(number)))


def integers(numbers: Sequence[int], element: str) -> Value:
    return Value(element, len(numbers), f"<{', '.join(f'{element} {x}' for x in numbers)}>")


def splat(value: Value, lanes: int) -> Value:
    """A scalar in each of `lanes`. A vector stays as it is."""
    if value.lanes or not lanes:
        return value
    if value.name[0] != "%":
        return Value(value.element, lanes, f"splat ({value})")
    return shuffle(insert(Value(value.element, lanes, "poison"), value, 0), [0] * lanes)


def op(name: str, *operands: Operand) -> Value:
    """Such as "fadd" or "icmp slt". A division too may be moved, so its divisor must never be 0."""
    values = _alike(operands)
    first = values[0]
    text = f"{name} {first}" + (f", {values[1].name}" if len(values) > 1 else "")
    return _pure("i1" if "cmp" in name else first.element, first.lanes, text, values)


def intrinsic(name: str, *operands: Operand) -> Value:
    """Such as "sqrt": one of LLVM's own functions of floats."""
    values = _alike(operands)
    first = values[0]
    text = _declared(f"llvm.{name}.{_suffix(first)}", first.type, values)
    return _pure(first.element, first.lanes, text, values)


def select(flag: Value, chosen: Operand, other: Operand) -> Value:
    left, right = _alike((chosen, other), flag.lanes)
    values = splat(flag, left.lanes), left, right
    return _pure(left.element, left.lanes, f"select {_listed(values)}", values)


def cast(name: str, value: Value, element: str) -> Value:
    return _pure(element, value.lanes, f"{name} {value} to {_type(element, value.lanes)}", [value])


def shuffle(value: Value, lanes: Sequence[int], other: Value | None = None) -> Value:
    """The chosen lanes of `value`, followed by those of `other`."""
    other = splat(other, value.lanes) if other else Value(value.element, value.lanes, "poison")
    text = f"shufflevector {value}, {other}, {integers(lanes, 'i32')}"
    return _pure(value.element, len(lanes), text, (value, other))


def extract(value: Value, lane: Value | int) -> Value:
    """A scalar has itself in every lane."""
    values = value, word(lane)
    text = f"extractelement {_listed(values)}"
    return _pure(value.element, 0, text, values) if value.lanes else value


def insert(vector: Value, scalar: Value, lane: int) -> Value:
    text = f"insertelement {vector}, {scalar}, i64 {lane}"
    return _pure(vector.element, vector.lanes, text, (vector, scalar))


def word(number: Value | int) -> Value:
    return number if isinstance(number, Value) else constant(number, "i64")


def pointer(address: Value, element: str = "i8", index: Value | int = 0) -> Value:
    """To item `index` of the array at `address`, which is an i64."""
    values = cast("inttoptr", address, "ptr"), word(index)
    if values[1].name == "0":
        return values[0]
    return _pure("ptr", 0, f"getelementptr {element}, {_listed(values)}", values)


def load(place: Value, element: str, lanes: int = 0, mask: Value | None = None) -> Value:
    """At any alignment. A lane that `mask` leaves out is not read, and holds 0."""
    if mask is None:
        return effect(f"load {_type(element, lanes)}, {place}, align 1", element, lanes)
    zeros = Value(element, lanes, "zeroinitializer")
    arguments = place, constant(1, "i32"), mask, zeros
    return effect(
        _declared(f"llvm.masked.load.{_suffix(zeros)}.p0", zeros.type, arguments), element, lanes
    )


def store(place: Value, value: Value, mask: Value | None = None) -> None:
    if mask is None:
        effect(f"store {value}, {place}, align 1")
    else:
        arguments = value, place, constant(1, "i32"), mask
        call(f"llvm.masked.store.{_suffix(value)}.p0", "void", *arguments)


def copy(target: Value, source: Value, size: Value) -> None:
    """Of `size` bytes that do not overlap."""
    call("llvm.memcpy.p0.p0.i64", "void", target, source, size, constant(0, "i1"))


def clear(place: Value, size: Value) -> None:
    call("llvm.memset.p0.i64", "void", place, constant(0, "i8"), size, constant(0, "i1"))


def prefetch(place: Value) -> None:
    """For reading, into every level of the data cache. Any address will do: it is a hint."""
    call("llvm.prefetch.p0", "void", place, *(constant(x, "i32") for x in (0, 3, 1)))


def call(function: Value | str, result: str, *arguments: Value) -> Value:
    """Of a C function, by its address or by a name that this process exports."""
    if isinstance(function, str):
        return effect(_declared(function, result, arguments), result)
    return effect(f"call {result} {pointer(function).name}({_listed(arguments)})", result)


def effect(text: str, element: str = "void", lanes: int = 0) -> Value:
    """An instruction that stays where it is written."""
    function = _function.get()
    return _written(function, len(function.blocks) - 1, element, lanes, text)


def stack_space(type: str) -> Value:
    """A pointer to room on the stack, which lasts until the function returns."""
    function = _function.get()
    name = f"%v{next(function.numbers)}"
    function.stack.append(f"{name} = alloca {type}")
    return Value("ptr", 0, name)


class Variable:
    """A value that can change. It is unset at first."""

    def __init__(self, element: str, lanes: int = 0) -> None:
        self.element, self._lanes = element, lanes
        self._place = stack_space(_type(element, lanes))

    def get(self) -> Value:
        return load(self._place, self.element, self._lanes)

    def set(self, value: Value) -> None:
        store(self._place, splat(value, self._lanes))


@contextmanager
def block() -> Iterator[Block]:
    """The values that are defined inside it cannot be used after it."""
    function = _function.get()
    function.blocks.append(inner := Block(next(function.numbers)))
    try:
        yield inner
    finally:
        function.blocks.pop()
    start, end = (f"br label %{each}\n{each}:" for each in (inner.start, inner.end))
    function.blocks[-1].lines += start, *inner.lines, end


def jump(label: str, flag: Value | None = None, unless: bool = False) -> None:
    """Always, or if the bit `flag` is set, or `unless` it is."""
    after = f"after{next(_function.get().numbers)}"
    first, second = (after, label) if unless else (label, after)
    effect(f"br {flag}, label %{first}, label %{second}" if flag else f"br label %{label}")
    effect(f"{after}:")


@contextmanager
def when(flag: Value) -> Iterator[None]:
    with block() as inner:
        jump(inner.end, flag, unless=True)
        yield


def branches(flag: Value, chosen: Arm, other: Arm) -> Iterator[Arm]:
    """Yields twice: `chosen` for the code that runs if `flag` is set, then `other` for the rest."""
    with block() as both:
        with when(flag):
            yield chosen
            jump(both.end)
        yield other


def loop(start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
    """Yields once. What the body writes runs for each index."""
    counter = Variable("i64")
    counter.set(start)
    with when(op("icmp slt", start, stop)), block() as body:
        yield (index := counter.get())
        counter.set(following := op("add nsw", index, step))
        jump(body.start, op("icmp slt", following, stop))


def _type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _suffix(value: Value) -> str:
    """How the name of an intrinsic spells a type."""
    return (f"v{value.lanes}" if value.lanes else "") + _SUFFIXES.get(value.element, value.element)


def _listed(values: Sequence[Value]) -> str:
    return ", ".join([f"{each.type} {each.name}" for each in values])


def _alike(operands: Sequence[Operand], lanes: int = 0) -> list[Value]:
    element = "i64"
    for each in operands:
        if isinstance(each, Value):
            element, lanes = each.element, lanes or each.lanes
    return [splat(x if isinstance(x, Value) else constant(x, element), lanes) for x in operands]


def _declared(name: str, result: str, arguments: Sequence[Value]) -> str:
    """The text of a call."""
    types = ", ".join([each.type for each in arguments])
    _function.get().declarations[f"declare {result} @{name}({types})"] = None
    return f"call {result} @{name}({_listed(arguments)})"


def _pure(element: str, lanes: int, text: str, operands: Sequence[Value]) -> Value:
    function, depth = _function.get(), max([each.depth for each in operands])
    known = function.blocks[depth].known
    if (value := known.get(text)) is None:
        value = known[text] = _written(function, depth, element, lanes, text)
    return value


def _written(function: _Function, depth: int, element: str, lanes: int, text: str) -> Value:
    name = f"%v{next(function.numbers)}"
    function.blocks[depth].lines.append(text if element == "void" else f"{name} = {text}")
    return Value(element, lanes, name, depth)

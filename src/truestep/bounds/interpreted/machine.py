"""An interpreter of straight-line programs on vectors, whose arithmetic rounds upward.

A program works on a matrix. A *narrow* register holds one number for each row, and a *wide* one
holds one for each element. A condition is the number 0 or 1.
"""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import gmpy2
import numpy as np

from truestep.bounds.compiled.machine import native_code
from truestep.bounds.compiled.tape import Listing, Tape

LIBRARY = ("exp", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "pow")
REDUCTIONS = ("row_sum", "row_greatest")
_BLOCK = 256  # elements at a time, so that the registers stay in the cache
_PART = 64
_HEAD = object.__basicsize__
_SCRATCH, _WIDE, _NARROW, _NUMBERS = range(4)  # where an operand lies
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
_OPERANDS = "ptr %d, ptr %a, ptr %b, ptr %c, i64 %rows, i64 %length"
_TWO = gmpy2.mpfr(2)
_own = threading.local()


class Kind(NamedTuple):
    """A type of number. `real` is its name in LLVM, and `word` that of an integer as large."""

    dtype: np.dtype[Any]
    real: str
    word: str
    lanes: int
    suffix: str  # of its functions in the C library
    sign: int  # the position of that bit
    binade: int  # the bits of a number that hold the power of two at or below it
    trusted: float  # the relative error that the C library's functions are trusted to
    margin: float  # more than outward rounding adds to the width of a bound, as a share of it


DOUBLE = Kind(np.dtype(np.float64), "double", "i64", 4, "", 63, 0x7FF << 52, 2.0**-47, 2.0**-16)
EXTENDED = Kind(
    np.dtype(np.longdouble), "x86_fp80", "i128", 1, "l", 79, 0xFFFF << 63, 2.0**-60, 2.0**-8
)


class Program(NamedTuple):
    """`code` holds the address of `numbers`, so the two live together."""

    code: Any
    numbers: Any
    address: int
    registers: int


class Machine:
    def __init__(self, kind: Kind) -> None:
        self.kind, self.dtype, limits = kind, kind.dtype, np.finfo(kind.dtype)
        self.precision = int(limits.nmant) + 1
        self.tiniest = gmpy2.mul_2exp(gmpy2.mpfr(1), int(limits.minexp) - int(limits.nmant))
        self._upward = gmpy2.context(
            precision=self.precision,
            round=gmpy2.RoundUp,
            emax=int(limits.maxexp),
            emin=gmpy2.get_exp(self.tiniest),
            subnormalize=True,
        )
        handlers = dict(_handlers(kind))
        self._engine = native_code([*_declarations(kind), *handlers.values(), _loop(kind)])
        self._handlers = {
            name: self._engine.get_function_address(f"do_{name}") for name in handlers
        }
        self._run = _SIGNATURE(self._engine.get_function_address("run"))

    def above(self, number: Any) -> Any:
        """The least number of this machine that is at least an MPFR number."""
        rounded = self._upward.plus(number)
        if self.kind is DOUBLE or not gmpy2.is_regular(rounded):
            return self.dtype.type(float(rounded))
        digits, exponent = map(int, rounded.as_mantissa_exp())
        return np.ldexp(self.dtype.type(np.uint64(abs(digits))), exponent) * (
            -1 if digits < 0 else 1
        )

    def exactly(self, numbers: Any) -> Any:
        """An array of this machine's numbers as MPFR's, inside `upward()`."""
        if self.kind is DOUBLE:
            return np.frompyfunc(gmpy2.mpfr, 1, 1)(numbers)
        fractions, exponents = np.frexp(numbers)
        heads = fractions.astype(float)
        tails = np.subtract(fractions, heads, np.zeros_like(fractions), where=np.isfinite(heads))
        joined = np.frompyfunc(lambda x, y, power: (gmpy2.mpfr(x) + y) * _TWO**power, 3, 1)
        return joined(heads, tails.astype(float), exponents)

    def assemble(self, listing: Listing, loads: Sequence[int], numbers: Sequence[Any]) -> Program:
        """A load or a store is "wide" or "narrow". Store k goes to plane k of its array."""
        instructions = listing.instructions
        last_use = {
            each: at
            for at, (operation, *arguments) in enumerate(instructions)
            if operation not in ("load", "number")
            for each in arguments
        } | {register: len(instructions) for register, _ in listing.stores}
        places: list[int] = []
        are_wide: list[bool] = []
        free: list[int] = []
        code: list[int] = []
        count = 0

        for at, (operation, *arguments) in enumerate(instructions):
            places.append(free.pop() if free else (count := count + 1) - 1)
            sources = [_SCRATCH, 0] * 3
            if operation == "load":
                operation, is_wide = "copy", arguments[1] == "wide"
                sources[:2] = _WIDE if is_wide else _NARROW, loads[arguments[0]]
            elif operation == "number":
                operation, is_wide = "fill", False
                sources[:2] = _NUMBERS, arguments[0]
            else:
                is_wide = operation == "spread" or are_wide[arguments[0]]
                sources[1 : 2 * len(arguments) : 2] = [places[each] for each in arguments]
                free += {places[each] for each in arguments if last_use[each] == at}
            are_wide.append(is_wide and operation not in REDUCTIONS)
            code += (self._handlers[operation], is_wide, _SCRATCH, places[at], *sources)
        for plane, (register, width) in enumerate(listing.stores):
            target = (True, _WIDE) if width == "wide" else (False, _NARROW)
            code += (self._handlers["copy"], *target, plane, *[_SCRATCH, places[register]] * 3)
        held = np.array([*numbers, 0], self.dtype)
        whole = np.array([len(code) // 10, held.ctypes.data, *code], np.int64)
        return Program(whole, held, whole.ctypes.data, count)

    def run(
        self, program: Program, narrow: Any, rows: int, wide: Any = None, length: int = 1
    ) -> None:
        """Each array is a contiguous stack of planes, of `rows` or `rows` × `length` numbers."""
        needed = program.registers * (max(length, _BLOCK) + 4) * 16
        size, address, _ = getattr(_own, "scratch", (-1, 0, None))
        if size < needed:
            scratch = np.zeros(2 * needed, np.uint8)
            size, address, _ = _own.scratch = len(scratch), scratch.ctypes.data, scratch
        # An array's first field is the address of its data. NumPy takes long to hand that over.
        across = narrow if wide is None else wide
        self._run(program.address, address, id(across) + _HEAD, id(narrow) + _HEAD, rows, length)

    def rounds_upward(self) -> bool:
        tape = Tape()
        left, right = (tape("load", at, "narrow") for at in range(2))
        stores = [(tape(each, left, right), "narrow") for each in ("add", "multiply")]
        tiniest = self.above(self.tiniest)
        planes = np.array([[1, 0.25], [tiniest, tiniest]], self.dtype)
        self.run(self.assemble(*tape.listing(stores)), planes, 2)
        return bool(planes[0, 0] == 1 + np.finfo(self.dtype).eps and planes[1, 1] == tiniest > 0)


@cache
def machine_of(kind: Kind) -> Machine | None:
    """None where this CPU has no such numbers, or its rounding cannot be set."""
    if kind is EXTENDED and (np.finfo(kind.dtype).nmant, kind.dtype.itemsize) != (63, 16):
        return None
    machine = Machine(kind)
    return machine if machine.rounds_upward() else None


def _declarations(kind: Kind) -> Iterator[str]:
    real, vector = kind.real, _vector(kind, kind.real)
    yield "declare i32 @llvm.get.rounding()\ndeclare void @llvm.set.rounding(i32)"
    yield "declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"
    yield "declare i64 @llvm.smax.i64(i64, i64)\ndeclare i64 @llvm.smin.i64(i64, i64)"
    yield f"declare {vector} @{_root(kind)}({vector})"
    for name in LIBRARY:
        yield f"declare {real} @{name}{kind.suffix}({', '.join([real] * (1 + (name == 'pow')))})"


def _vector(kind: Kind, element: str) -> str:
    return f"<{kind.lanes} x {element}>" if kind.lanes > 1 else element


def _root(kind: Kind) -> str:
    return f"llvm.sqrt.v{kind.lanes}f64" if kind.lanes > 1 else "llvm.sqrt.f80"


def _bits(kind: Kind, number: float) -> int:
    used = np.array(number, kind.dtype).tobytes()[: (kind.sign + 1) // 8]
    return int.from_bytes(used, "little")


def _repeat(name: str, count: str, step: int, body: str) -> str:
    """Runs `body` with %NAME from 0 to below `count`."""
    return f"""
        br label %{name}.start
        {name}.start: br label %{name}.test
        {name}.test: %{name} = phi i64 [0, %{name}.start], [%{name}.next, %{name}.end]
        %{name}.more = icmp slt i64 %{name}, {count}
        br i1 %{name}.more, label %{name}.body, label %{name}.done
        {name}.body: {body}
        br label %{name}.end
        {name}.end: %{name}.next = add i64 %{name}, {step}
        br label %{name}.test
        {name}.done:
    """


def _handlers(kind: Kind) -> Iterator[tuple[str, str]]:
    """Each operation is a function of its own, so LLVM sees no arithmetic to rearrange.

    What needs no rounding is done on the bits, since x87 is slow to store a number.
    """
    one, word = kind.real, kind.word
    real, words, flags = (_vector(kind, each) for each in (one, word, "i1"))

    def function(name: str, body: str) -> tuple[str, str]:
        start = f"define void @do_{name}({_OPERANDS}) {{\n%n = mul i64 %rows, %length"
        return name, f"{start}\n{body}\nret void\n}}"

    def load(name: str, operand: str, index: str, as_type: str) -> str:
        return f"""
            %{name}.at = getelementptr {word}, ptr %{operand}, i64 {index}
            %{name} = load {as_type}, ptr %{name}.at, align 8
        """

    def store(value: str, index: str, as_type: str) -> str:
        return f"""
            %{value}.to = getelementptr {word}, ptr %d, i64 {index}
            store {as_type} %{value}, ptr %{value}.to, align 8
        """

    def each(body: str, result: str, lanes: int = kind.lanes) -> str:
        """%x and %y are the first two operands as numbers, and %p, %q and %r all three as bits."""
        numbers, bits = (real, words) if lanes > 1 else (one, word)
        loads = [load(x, y, "%i", numbers) for x, y in ("xa", "yb") if f"%{x}" in body]
        loads += [load(x, y, "%i", bits) for x, y in ("pa", "qb", "rc") if f"%{x}" in body]
        return _repeat("i", "%n", lanes, "".join([*loads, body, store("z", "%i", result)]))

    def all_of(bits: int) -> str:
        return f"<{', '.join([f'{word} {bits}'] * kind.lanes)}>" if kind.lanes > 1 else str(bits)

    def choice(relation: str, when_true: str, when_false: str) -> str:
        test = f"%t = fcmp {relation} {real} %x, %y\n"
        return f"{test}%z = select {flags} %t, {words} {when_true}, {words} {when_false}"

    for name, instruction in (("add", "fadd"), ("multiply", "fmul"), ("divide", "fdiv")):
        yield function(name, each(f"%z = {instruction} {real} %x, %y", real))
    yield function("sqrt", each(f"%z = call {real} @{_root(kind)}({real} %x)", real))
    unit, zero, sign = all_of(_bits(kind, 1)), all_of(0), 1 << kind.sign
    on_bits = {
        "negate": f"%z = xor {words} %p, {all_of(sign)}",
        "magnitude": f"%z = and {words} %p, {all_of(sign - 1)}",
        "binade": f"%z = and {words} %p, {all_of(kind.binade)}",
        "not": f"%z = xor {words} %p, {unit}",
        "and": f"%z = and {words} %p, %q",
        "greater": choice("oge", "%p", "%q"),
        "lesser": choice("ole", "%p", "%q"),
        "less": choice("olt", unit, zero),
        "at_most": choice("ole", unit, zero),
        "equal": choice("oeq", unit, zero),
        "select": f"""%set = and {words} %p, {unit}
            %t = icmp ne {words} %set, {zero}
            %z = select {flags} %t, {words} %q, {words} %r""",
    }
    yield from (function(name, each(body, words)) for name, body in on_bits.items())
    for name in LIBRARY:  # which expect to round to nearest
        arguments = ", ".join(f"{one} %{x}" for x in "xy"[: 1 + (name == "pow")])
        calls = each(f"%z = call {one} @{name}{kind.suffix}({arguments}) nobuiltin", one, 1)
        mode = "\ncall void @llvm.set.rounding(i32 {})\n"
        yield function(name, mode.format(1) + calls + mode.format(2))
    # x to the power of a count y, by squaring. A count that is out of range is of no bounded sum.
    raising = f"""
        %whole = fptosi {one} %y to i32
        %count = freeze i32 %whole
        br label %begin
        begin: br label %square
        square: %z = phi {one} [%unit, %begin], [%kept, %again]
        %base = phi {one} [%x, %begin], [%squared, %again]
        %left = phi i32 [%count, %begin], [%halved, %again]
        %more = icmp ne i32 %left, 0
        br i1 %more, label %again, label %done
        again: %odd = trunc i32 %left to i1
        %times = fmul {one} %z, %base
        %kept = select i1 %odd, {one} %times, {one} %z
        %squared = fmul {one} %base, %base
        %halved = lshr i32 %left, 1
        br label %square
        done:
    """
    yield function("raised", f"%unit = sitofp i32 1 to {one}\n" + each(raising, one, 1))
    copy = "call void @llvm.memcpy.p0.p0.i64(ptr %d, ptr %a, i64 %bytes, i1 false)"
    yield function("copy", f"%bytes = mul i64 %n, {kind.dtype.itemsize}\n{copy}")
    splat = f"""%first = insertelement {words} poison, {word} %one, i32 0
        %z = shufflevector {words} %first, {words} poison, <{kind.lanes} x i32> zeroinitializer
    """
    filled = load("one", "a", "0", word) + splat if kind.lanes > 1 else load("z", "a", "0", word)
    yield function("fill", filled + _repeat("i", "%n", kind.lanes, store("z", "%i", words)))

    def each_row(*parts: str) -> str:
        return _repeat("i", "%rows", 1, "%first = mul i64 %i, %length\n" + "".join(parts))

    spreading = _repeat("j", "%length", 1, "%at = add i64 %first, %j" + store("z", "%at", word))
    yield function("spread", each_row(load("z", "a", "%i", word), spreading))
    # A row is taken in parts, so that the outward rounding of a long sum adds little to it.
    for name, start in (("row_sum", 0.0), ("row_greatest", -np.inf)):

        def into(held: str, term: str, name: str = name) -> str:
            old = f"{held}.old"
            combined = {
                "row_sum": f"fadd {one} {old}, {term}",
                "row_greatest": f"select i1 {held}.stays, {one} {old}, {one} {term}",
            }
            return f"""
                {old} = load {one}, ptr {held}
                {held}.stays = fcmp oge {one} {old}, {term}
                {held}.new = {combined[name]}
                store {one} {held}.new, ptr {held}
            """

        term = "%at = add i64 %offset, %k" + load("x", "a", "%at", one) + into("%part", "%x")
        part = f"""
            %offset = add i64 %first, %j
            %left = sub i64 %length, %j
            %count = call i64 @llvm.smin.i64(i64 %left, i64 {_PART})
            store {word} {_bits(kind, start)}, ptr %part
            {_repeat("k", "%count", 1, term)}
            %y = load {one}, ptr %part
            {into("%whole", "%y")}
        """
        row = each_row(
            f"store {word} {_bits(kind, start)}, ptr %whole",
            _repeat("j", "%length", _PART, part),
            f"%z = load {word}, ptr %whole" + store("z", "%i", word),
        )
        yield function(
            name, f"%part = alloca {word}, align 16\n%whole = alloca {word}, align 16{row}"
        )


def _loop(kind: Kind) -> str:
    """An instruction is a handler, whether it is wide, and the place and plane of four operands."""
    word = kind.word

    def field(name: str, offset: int, as_type: str = "i64", base: str = "%instruction") -> str:
        return f"""
            %{name}.at = getelementptr i64, ptr {base}, i64 {offset}
            %{name} = load {as_type}, ptr %{name}.at
        """

    places = {
        _SCRATCH: ("%scratch", "0", "%stride"),
        _WIDE: ("%wide", "%skipped", "%size"),
        _NARROW: ("%narrow", "%row", "%rows"),
        _NUMBERS: ("%numbers", "0", "1"),
    }
    table = "".join(
        f"""
        %start{at} = getelementptr {word}, ptr {base}, i64 {skipped}
        %slot{at} = getelementptr ptr, ptr %starts, i64 {at}
        store ptr %start{at}, ptr %slot{at}
        %step{at} = getelementptr i64, ptr %steps, i64 {at}
        store i64 {step}, ptr %step{at}
        """
        for at, (base, skipped, step) in places.items()
    )
    operands = "".join(
        field(f"{x}.place", 2 + 2 * at)
        + field(f"{x}.plane", 3 + 2 * at)
        + f"""
        %{x}.slot = getelementptr ptr, ptr %starts, i64 %{x}.place
        %{x}.start = load ptr, ptr %{x}.slot
        %{x}.apart = getelementptr i64, ptr %steps, i64 %{x}.place
        %{x}.step = load i64, ptr %{x}.apart
        %{x}.offset = mul i64 %{x}.step, %{x}.plane
        %{x} = getelementptr {word}, ptr %{x}.start, i64 %{x}.offset
        """
        for at, x in enumerate("dabc")
    )
    instruction = f"""
        %instruction = getelementptr [10 x i64], ptr %code, i64 %k, i64 2
        {field("handler", 0, "ptr")}{field("is_wide", 1)}{operands}
        %test = trunc i64 %is_wide to i1
        %across = select i1 %test, i64 %length, i64 1
        call void %handler(ptr %d, ptr %a, ptr %b, ptr %c, i64 %taken, i64 %across)
    """
    block = f"""
        %row = mul i64 %block, %height
        %left = sub i64 %rows, %row
        %taken = call i64 @llvm.smin.i64(i64 %left, i64 %height)
        %skipped = mul i64 %row, %length
        {table}{_repeat("k", "%count", 1, instruction)}
    """
    return f"""
        define void @run(ptr %code, ptr %scratch, ptr %w, ptr %n, i64 %rows, i64 %length) {{
        %wide = load ptr, ptr %w
        %narrow = load ptr, ptr %n
        %starts = alloca [4 x ptr]
        %steps = alloca [4 x i64]
        {field("count", 0, base="%code")}{field("numbers", 1, "ptr", "%code")}
        %size = mul i64 %rows, %length
        %width = call i64 @llvm.smax.i64(i64 %length, i64 1)
        %fitting = sdiv i64 {_BLOCK}, %width
        %needed = call i64 @llvm.smin.i64(i64 %fitting, i64 %rows)
        %height = call i64 @llvm.smax.i64(i64 %needed, i64 1)
        %held = mul i64 %height, %width
        %padded = add i64 %held, 3
        %stride = and i64 %padded, -4
        %past = add i64 %rows, %height
        %last = sub i64 %past, 1
        %blocks = sdiv i64 %last, %height
        %old = call i32 @llvm.get.rounding()
        call void @llvm.set.rounding(i32 2)
        {_repeat("block", "%blocks", 1, block)}
        call void @llvm.set.rounding(i32 %old)
        ret void
        }}
    """

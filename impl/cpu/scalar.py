"""Compiles functions in a subset of Python: the thread pool, and loops that vectors do not suit.

The subset has 64-bit integers, doubles, tuples of them, `if`, `while`, `for` over a rising `range`,
and calls of a `subroutine` or of the machine operations below. A variable keeps its first type, a
bool is an integer, and `//` and `%` are for operands that are ≥ 0. Every address is an integer.
numba would compile the same source, but spends seconds on it.
"""

import ast
import ctypes
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any, TypeVar, cast

from truestep.impl.cpu import ir
from truestep.impl.cpu.compiler import compiled

Function = TypeVar("Function", bound=Callable[..., Any])

# The instruction for integers, and that for doubles.
_OPERATORS: dict[type, tuple[str, ...]] = {
    ast.Add: ("add", "fadd"),
    ast.Sub: ("sub", "fsub"),
    ast.Mult: ("mul", "fmul"),
    ast.FloorDiv: ("udiv",),
    ast.Mod: ("urem",),
    ast.BitAnd: ("and",),
    ast.BitOr: ("or",),
    ast.LShift: ("shl",),
    ast.RShift: ("ashr",),
    ast.Eq: ("icmp eq", "fcmp oeq"),
    ast.NotEq: ("icmp ne", "fcmp une"),
    ast.Lt: ("icmp slt", "fcmp olt"),
    ast.LtE: ("icmp sle", "fcmp ole"),
    ast.Gt: ("icmp sgt", "fcmp ogt"),
    ast.GtE: ("icmp sge", "fcmp oge"),
}


def subroutine(function: Function) -> Function:
    """Marks a function that only compiled code calls. It is inlined there."""
    tree = _definitions(function.__module__)[function.__name__]
    return cast(Function, wraps(function)(partial(_inlined, tree, function.__globals__)))


def entry_point(function: Function) -> Callable[[], Function]:
    """Replaces a function by a getter of its compiled form, which runs without the GIL.

    An argument that is not declared as an int arrives as its object's id. The compiled form is a
    built-in function, since a call through ctypes would take longer than a small kernel does.
    """
    inlined = subroutine(function)

    def write(module: ir.Value, arguments: ir.Value, count: ir.Value) -> Any:
        words = []
        for at, name in enumerate(inspect.signature(function).parameters):
            words.append(Items(arguments, "i64")[at])
            if function.__annotations__[name] is int:
                words[at] = ir.call("PyLong_AsLongLong", "i64", words[at])
        state = ir.call("PyEval_SaveThread", "i64")
        result = inlined(*words)
        ir.call("PyEval_RestoreThread", "void", state)
        return ir.call("PyLong_FromLongLong", "i64", result or ir.word(0))

    @cache
    def built_in() -> Any:
        method = _Method(function.__name__.encode(), _compiled(write, 3), _METH_FASTCALL)
        return _new_built_in(method, method, None)  # as `self`, the record lives as long as it does

    return built_in


class _Method(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80
_new_built_in = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_Method), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@cache
def address_of(function: Callable[..., None]) -> int:
    """Of a `subroutine`, as a C function of int64s."""
    return _compiled(function, len(inspect.signature(function).parameters))


def _compiled(write: Callable[..., Any], arity: int) -> int:
    return compiled(ir.function_text(write, arity), optimize=True)


def _inlined(tree: ast.FunctionDef, globals: dict[str, Any], *arguments: Any) -> Any:
    with ir.block() as whole:
        frame = _Frame(globals, whole.end)
        for parameter, argument in zip(tree.args.args, arguments, strict=True):
            frame.assign(ast.Name(parameter.arg), argument)
        frame.run(tree.body)
    return frame.result()


@cache
def _definitions(module: str) -> dict[str, ast.FunctionDef]:
    """Read on import, so that they are the code that is running even if the file changes later."""
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {each.name: each for each in body if isinstance(each, ast.FunctionDef)}


class _Frame:
    """One call of a function. It runs the statements once, which writes their instructions."""

    def __init__(self, globals: dict[str, Any], exit: str) -> None:
        self._globals, self._exit = globals, exit
        self._locals: dict[str, Any] = {}
        self._loops: list[ir.Block] = []

    def result(self) -> Any:
        return _read(self._locals.get("return"))

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Expr(value):
                    self._evaluate(value)
                case ast.Assign([target], value):
                    self.assign(target, self._evaluate(value))
                case ast.AugAssign(target, operator, value):
                    self.assign(target, self._evaluate(ast.BinOp(target, operator, value)))
                case ast.If(test, body, others):
                    for arm in ir.branches(_truth(self._evaluate(test)), body, others):
                        self.run(arm)
                case ast.While(test, body, []):
                    with ir.block() as loop:
                        ir.jump(loop.end, _truth(self._evaluate(test)), unless=True)
                        self._repeat(loop, body)
                case ast.For(target, ast.Call(ast.Name("range"), arguments), body, []):
                    self._count(target, [ir.word(self._evaluate(x)) for x in arguments], body)
                case ast.Break():
                    ir.jump(self._loops[-1].end)
                case ast.Continue():
                    ir.jump(self._loops[-1].start)
                case ast.Return(value):
                    if value:
                        self.assign(ast.Name("return"), self._evaluate(value))
                    ir.jump(self._exit)
                case _:
                    raise NotImplementedError(f"cannot compile {ast.unparse(statement)!r}")

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Tuple(targets):
                for each, part in zip(targets, value, strict=True):
                    self.assign(each, part)
            case ast.Subscript(items, index):
                self._evaluate(items)[self._evaluate(index)] = _number(value)
            case ast.Name(name):
                self._locals[name] = _stored(value, self._locals.get(name))
            case _:
                raise NotImplementedError(f"cannot assign to {ast.unparse(target)!r}")

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self._locals:
                return _read(self._locals[name])
            case ast.Name(name):
                return _BUILT_INS.get(name) or self._globals[name]
            case ast.Attribute(owner, name):
                return getattr(self._evaluate(owner), name)
            case ast.Tuple(items):
                return tuple(map(self._evaluate, items))
            case ast.Subscript(items, index):
                return self._evaluate(items)[self._evaluate(index)]
            case ast.Call(function, arguments, []):
                return self._evaluate(function)(*map(self._evaluate, arguments))
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return _apply(type(operator), self._evaluate(left), self._evaluate(right))
            case ast.UnaryOp(ast.Not(), operand):
                return _apply(ast.Eq, self._evaluate(operand), 0)
            case ast.UnaryOp(ast.USub(), operand):
                return _apply(ast.Mult, self._evaluate(operand), -1)
            case ast.BoolOp(operator, []):  # so `and` and `or` give a bool, and not an operand
                return isinstance(operator, ast.And)
            case ast.BoolOp(ast.And() as operator, [first, *rest]):
                return self._choose(first, ast.BoolOp(operator, rest), ast.Constant(False))
            case ast.BoolOp(operator, [first, *rest]):
                return self._choose(first, ast.Constant(True), ast.BoolOp(operator, rest))
            case ast.IfExp(test, chosen, other):
                return self._choose(test, chosen, other)
        raise NotImplementedError(f"cannot compile {ast.unparse(node)!r}")

    def _choose(self, test: ast.expr, chosen: ast.expr, other: ast.expr) -> Any:
        """Only one of the two is evaluated."""
        held = None
        for arm in ir.branches(_truth(self._evaluate(test)), chosen, other):
            held = _stored(self._evaluate(arm), held)
        return _read(held)

    def _count(self, target: ast.expr, limits: list[ir.Value], body: Sequence[ast.stmt]) -> None:
        start, stop, step = [*[ir.word(0)] * (len(limits) == 1), *limits, ir.word(1)][:3]
        counter = _stored(start, None)
        with ir.block() as loop:
            index = counter.get()
            ir.jump(loop.end, ir.op("icmp sge", index, stop))
            counter.set(ir.op("add nsw", index, step))
            self.assign(target, index)
            self._repeat(loop, body)

    def _repeat(self, loop: ir.Block, body: Sequence[ast.stmt]) -> None:
        self._loops.append(loop)
        self.run(body)
        ir.jump(self._loops.pop().start)


def _stored(value: Any, held: Any) -> Any:
    """What a local holds after `value` is assigned to it. Each number in it is a variable."""
    if isinstance(value, tuple):
        return tuple(map(_stored, value, held or [None] * len(value)))
    if isinstance(value, Items):
        return Items(_stored(value.address, held and held.address), value.element)
    number = _number(value)
    variable = held or ir.Variable(number.element)
    if variable.element != number.element:
        raise NotImplementedError("a variable must keep its first type")
    variable.set(number)
    return variable


def _read(held: Any) -> Any:
    if isinstance(held, tuple):
        return tuple(map(_read, held))
    if isinstance(held, Items):
        return Items(held.address.get(), held.element)
    return held.get() if isinstance(held, ir.Variable) else held


def _number(value: ir.Operand) -> ir.Value:
    if isinstance(value, ir.Value):
        return value
    return ir.constant(value, "double" if isinstance(value, float) else "i64")


def _truth(value: ir.Operand) -> ir.Value:
    return ir.op("icmp ne", _number(value), 0)


def _apply(operator: type, *operands: ir.Operand) -> ir.Value:
    values = list(map(_number, operands))
    if is_real := any(each.element == "double" for each in values):
        values = [x if x.element == "double" else ir.cast("sitofp", x, "double") for x in values]
    result = ir.op(_OPERATORS[operator][is_real], *values)
    return ir.cast("zext", result, "i64") if result.element == "i1" else result


def _pick(operator: type, left: Any, right: Any) -> ir.Value:
    return ir.select(_truth(_apply(operator, right, left)), _number(right), _number(left))


def _absolute(value: ir.Value) -> ir.Value:
    if value.element == "double":
        return ir.intrinsic("fabs", value)
    return _pick(ast.Gt, value, ir.op("sub", 0, value))


_BUILT_INS: dict[str, Callable[..., ir.Value]] = {
    "min": partial(_pick, ast.Lt),
    "max": partial(_pick, ast.Gt),
    "abs": _absolute,
}


def _operation(write: Callable[..., object]) -> Callable[..., int]:
    """A machine operation, which `write` writes for arguments that are values."""
    return cast(Callable[..., int], lambda *arguments: write(*map(_number, arguments)))


@_operation
def load(address: ir.Value) -> ir.Value:
    return ir.load(ir.pointer(address), "i64")


@_operation
def load_int32(address: ir.Value) -> ir.Value:
    return ir.cast("sext", ir.load(ir.pointer(address), "i32"), "i64")


@_operation
def store(address: ir.Value, value: ir.Value) -> None:
    ir.store(ir.pointer(address), value)


@_operation
def move(target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    ir.copy(ir.pointer(target), ir.pointer(source), size)


@_operation
def load_atomic(address: ir.Value) -> ir.Value:
    return ir.effect(f"load atomic i64, {ir.pointer(address)} seq_cst, align 8", "i64")


@_operation
def fetch_add(address: ir.Value, amount: ir.Value) -> ir.Value:
    """Adds atomically, and returns the value from before."""
    return ir.effect(f"atomicrmw add {ir.pointer(address)}, {amount} seq_cst", "i64")


@_operation
def exchange(address: ir.Value, value: ir.Value) -> ir.Value:
    """Stores atomically, and returns the value from before."""
    return ir.effect(f"atomicrmw xchg {ir.pointer(address)}, {value} seq_cst", "i64")


@_operation
def call_int32(function: ir.Value, argument: ir.Value) -> ir.Value:
    """Calls a C function that takes an int or nothing, and gives an int or nothing."""
    return ir.cast("sext", ir.call(function, "i32", ir.cast("trunc", argument, "i32")), "i64")


@_operation
def call_kernel(kernel: ir.Value, *words: ir.Value) -> None:
    ir.call(kernel, "void", *words)


@_operation
def stack_space(size: ir.Value) -> ir.Value:
    """The address of `size` bytes, which must be a constant. They last to the entry point's end."""
    return ir.cast("ptrtoint", ir.stack_space(f"[{size.name} x i8], align 64"), "i64")


fused_multiply_add = cast(Callable[..., float], _operation(partial(ir.intrinsic, "fma")))
copysign = cast(Callable[..., float], _operation(partial(ir.intrinsic, "copysign")))
to_bits = _operation(lambda number: ir.cast("bitcast", number, "i64"))
from_bits = cast(Callable[..., float], _operation(lambda bits: ir.cast("bitcast", bits, "double")))


class Items:
    """The "double"s or "i64"s at an address. LLVM can vectorise a loop that indexes them."""

    def __init__(self, address: Any, element: str) -> None:
        self.address, self.element = address, element

    def __getitem__(self, index: Any) -> Any:
        return ir.load(ir.pointer(self.address, self.element, index), self.element)

    def __setitem__(self, index: Any, value: Any) -> None:
        assert value.element == self.element
        ir.store(ir.pointer(self.address, self.element, index), value)

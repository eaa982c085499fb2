"""Records each ATen operator that a torch reference runs: by a rule, or as torch decomposes it.

The operators also run, so that the reference meets the shapes and layouts that it expects.
"""

import inspect
import math
import traceback
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from truestep.adapters.references import aten, functions, graph
from truestep.adapters.references.graph import Tensor, Untraceable
from truestep.adapters.references.recording import Recording, refusal
from truestep.adapters.references.torch_memory import Has, Memory
from truestep.core.errors import UsageError
from truestep.core.formats import get_format
from truestep.judge.arrays import to_numpy

_PLACING = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "out_dtype")
_ALIASES = ("_unsafe_view", "lift_fresh", "_reshape_alias")
_INDEXING = ("index", "indices", "mask", "repeats", "target", "attn_mask", "offs")  # as arguments
_MOST_RUN = 2**18  # elements in an operand of a costly operator; past that, its result holds NaN
_MASKLIKE = 1e4
# torch's own versions of these two stop the gradient.
_PRIMITIVES: dict[str, Any] = {
    "prims::convert_element_type": partial(torch.Tensor.to, copy=True),
    "prims::collapse": lambda x, start, end: x.flatten(start, end).clone(),
}
_signature = cache(inspect.signature)


class Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self, recording: Recording, has_layouts: bool) -> None:
        """Without `has_layouts`, the inputs are not laid out as the caller's were."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory, self._recording, self._has_layouts = Memory(recording), recording, has_layouts
        self.open: list[Any] = []  # the operators that are being decomposed
        self.refused: Untraceable | None = None  # kept, since the reference might catch it
        self.is_grad_enabled = True  # outside any custom autograd function

    def refuse(self, what: object, kind: type[Untraceable] = Untraceable) -> Untraceable:
        self.refused = self.refused or refusal(what, kind=kind)
        return self.refused

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_outermost = not self.open
        self.open.append(op)
        try:
            if any(each is not torch.Tensor for each in types):
                raise Untraceable("a subclass of Tensor with operators of its own")
            return self._run(op, args, kwargs or {})
        except UsageError as error:
            if not is_outermost:
                raise
            raise self.refuse(op if str(error) == str(op) else f"{op} ({error})") from None
        finally:
            self.open.pop()

    @property
    def _is_stopped(self) -> bool:
        """The forward of a custom autograd function runs without gradients, and yet has one."""
        return not (torch.is_grad_enabled() or (self.is_grad_enabled and is_in_a_function()))

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__ if op.namespace in ("aten", "prims") else ""
        memory, tensors = self.memory, _tensors((args, kwargs))
        if name == "lift_fresh":
            memory.bind_literal(args[0])
        is_known = [memory.content(each) for each in tensors].count(None) == len(tensors)
        if name in _ALIASES or torch.Tag.inplace_view in op.tags or op.is_view:
            if not _is_composite(op) or name.startswith("detach"):
                return self._viewed(op, name, args, kwargs)
        elif name in ("polar", "complex") or any(each.is_complex() for each in tensors):
            return self._on_pairs(op, name, args, kwargs)
        elif name in aten.FACTORIES and "out" not in kwargs:
            return self._made(op, name, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags and not _is_composite(op):
            return self._drawn(op, name, args, kwargs)
        if op._schema.is_mutable:
            for each in tensors:
                memory.keep(each)
            if is_known:
                return op(*args, **kwargs)
            if name and ("out" in kwargs or (name.endswith("_") and not _is_composite(op))):
                return self._in_place(op, name, args, kwargs)
            return self._decomposed(op, args, kwargs)
        is_settled = is_known or (bool(name) and all(map(memory.is_settled, tensors)))
        values = NotImplemented if is_known else self._by_rule(op, name, args, kwargs)
        if values is NotImplemented and is_settled and not _is_composite(op):
            found = _tensors(results := op(*args, **kwargs))
            if not any(each.is_floating_point() or each.is_complex() for each in found):
                for each in found:
                    memory.bind(each, None)
                return results
            values = self._by_rule(op, name, args, kwargs) if is_known else values
        if values is NotImplemented:
            return self._decomposed(op, args, kwargs)
        return self._results(op, name, args, kwargs, values, is_settled)

    def _drawn(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Where the numbers do not depend on a computed value, they are constants."""
        is_shaped_by_first = name.endswith(("_", "_like")) or name == "native_dropout"
        read = _tensors((args[is_shaped_by_first:], kwargs))
        if self._recording.draws is None or not all(map(self.memory.is_settled, read)):
            raise Untraceable("random numbers")
        is_dropout = name == "native_dropout"
        first = [torch.ones_like(args[0])] if is_shaped_by_first else []
        drawn = _tensors(op(*first, *args[len(first) :], **kwargs))[-1]
        self._recording.draws.append(np.array(to_numpy(drawn, "a tensor")))
        self.memory.bind(drawn, self._recording.draws[-1])
        with self:
            if is_dropout:
                return torch.where(drawn, args[0] / ((1 - args[1]) or 1), 0), drawn
            return args[0].copy_(drawn) if name.endswith("_") else drawn

    def _viewed(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name.startswith("as_strided") and not self._has_layouts and len(self.open) == 1:
            raise Untraceable("the layout of an input that is not contiguous")
        if name == "set_":  # whose new memory may have been detached
            raise Untraceable(str(op))
        is_detach = name.startswith("detach") and not is_in_a_function()
        is_stopped = is_detach or (self._is_stopped and not op._schema.is_mutable)
        for each in _tensors(results := op(*args, **kwargs)):
            self.memory.content(each)
            if name != "lift_fresh" and (is_stopped or self.memory.is_detached(args[0])):
                self.memory.detach(each)
        return results

    def _on_pairs(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Complex numbers may only be made and multiplied, as in a rotary embedding."""
        if _is_composite(op):
            return self._decomposed(op, args, kwargs)
        if "out" in kwargs or any(each.is_conj() for each in _tensors(args)):
            raise Untraceable("complex numbers")
        with self:
            if name in ("clone", "_to_copy") and (kwargs.get("dtype") or args[0].dtype).is_complex:
                parts = args[0].real, args[0].imag
            elif name == "polar":
                parts = args[0] * args[1].cos(), args[0] * args[1].sin()
            elif name == "mul" and all(torch.is_tensor(x) and x.is_complex() for x in args):
                (a, b), (c, d) = ((each.real, each.imag) for each in args)
                parts = a * c - b * d, a * d + b * c
            elif name == "complex":
                parts = args
            else:
                raise Untraceable("complex numbers")
            return torch.view_as_complex(torch.stack(torch.broadcast_tensors(*parts), -1))  # type: ignore[no-untyped-call]

    def _made(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its values are taken in float64, since a dtype means nothing unless it quantises."""
        if name == "linspace" and not all(map(self.memory.is_settled, _tensors(args))):
            raise Untraceable(str(op))
        result = op(*args, **kwargs)
        if result.is_complex():
            raise Untraceable("complex numbers")
        if "empty" in name or "zeros" in name:
            self.memory.bind_blank(result, math.nan if "empty" in name else 0)
        elif result.is_floating_point() and result.itemsize > 1:
            exact = op(*args, **kwargs | {"dtype": torch.float64})
            self.memory.bind(result, to_numpy(exact, "a tensor"))
        else:
            self.memory.bind(result, to_numpy(result, "a tensor"))
        return result

    def _in_place(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        target = kwargs.pop("out") if "out" in kwargs else args[0]
        plain = getattr(torch.ops.aten, name.removesuffix("_"), None)
        if plain is None or not torch.is_tensor(target):
            raise Untraceable(str(op))
        with self:
            result = plain(*args, **kwargs).to(target.dtype)
        if result.shape != target.shape:
            raise Untraceable(f"a result of shape {result.shape} in one of {target.shape}")
        self.memory.write(target, result, self._is_stopped)
        return target

    def _read(self, tensor: torch.Tensor, is_index: bool = False) -> Any:
        if is_index and not tensor.is_floating_point():
            if not self.memory.is_settled(tensor):
                raise Untraceable("an index or a mask that computed values decide")
            return np.array(to_numpy(tensor, "an index"))
        return self.memory.read(tensor, torch.is_grad_enabled() or not self._is_stopped)

    def _operands(self, op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        known = () if op.overloadpacket is torch.ops.aten.masked_fill else _INDEXING
        return {
            key: tree_map_only(torch.Tensor, partial(self._read, is_index=key in known), value)
            for key, value in _named(op, args, kwargs).items()
        }

    def _by_rule(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace != "aten":
            return NotImplemented
        if name == "index_put" and (filled := self._filled(*args, **kwargs)) is not None:
            return filled
        if name == "histc" and self.memory.is_settled(args[0]):  # counts, in a floating dtype
            return graph.lift(to_numpy(op(*args, **kwargs), "a tensor"))
        if name in aten.MOVES:
            return self._moved(op, name, args, kwargs)
        rule = aten.RULES.get(op.__name__) or aten.RULES.get(name)
        if rule is None or any(isinstance(x, complex) for x in args):
            return NotImplemented
        if name.startswith("bitwise") and any(x.dtype != torch.bool for x in _tensors(args)):
            raise Untraceable("the bits of integers that computed values decide")
        for dtype in (x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)):
            if name != "_to_copy" and _quantises(args[0].dtype, dtype):
                if self.memory.is_settled(args[0]) and not dtype.is_floating_point:
                    return NotImplemented
                raise Untraceable(f"dtype={dtype}; cast the input first")
        operands = self._operands(op, args, kwargs)
        if name in ("where", "masked_fill") and self._is_masking(args, operands):
            key = "condition" if name == "where" else "mask"
            operands[key] = self._read(args[name != "where"], True)
        given = [x for x in [*operands.values()][: len(args)] if not isinstance(x, torch.dtype)]
        given = [self._recording, *given] if name in aten.CHOICES else given
        named = {key: operands[key] for key in kwargs if key not in _PLACING}
        try:
            _signature(rule).bind(*given, **named)
        except TypeError:
            return NotImplemented
        return rule(*given, **named)

    def _is_masking(self, args: Any, operands: dict[str, Any]) -> bool:
        """A mask is followed only where it is known."""
        conditions = [each for each in _tensors(args) if each.dtype == torch.bool]
        is_far = any(abs(graph.number_in(x) or 0) >= _MASKLIKE for x in operands.values())
        return is_far and all(map(self.memory.is_settled, conditions))

    def _filled(self, x: Any, indices: Any, value: Any, accumulate: bool = False) -> Tensor | None:
        """`x[mask] = number`, which needs no known mask."""
        mask, *others = indices
        if others or accumulate or value.ndim or mask.dtype != torch.bool:
            return None
        if self.memory.is_settled(mask):
            return None
        condition = graph.reshape(self._read(mask), (*mask.shape, *[1] * (x.ndim - mask.ndim)))
        return functions.where(condition, self._read(value), self._read(x))

    def _moved(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """It is run on the numbers of the elements, to see where each goes."""
        given = self._operands(op, args, kwargs)
        if name in aten.WRITES and (found := aten.written(name, given)) is not None:
            return found
        sources: list[Tensor] = []

        def numbers(value: Any) -> Any:
            sources.append(graph.lift(value))
            start = 1 + sum(each.size for each in sources[:-1])
            found = torch.arange(start, start + sources[-1].size, dtype=torch.float64)
            return found.reshape(value.shape) if hasattr(value, "shape") else start

        def laid(key: str, value: Any) -> Any:
            if key in _INDEXING:
                return tree_map_only(np.ndarray, torch.from_numpy, value)
            if key == "value" and value is not None:
                return numbers(value)
            return tree_map_only((Tensor, np.ndarray), numbers, value)

        laid_out = {key: laid(key, value) for key, value in given.items()}
        results = op(*[*laid_out.values()][: len(args)], **{x: laid_out[x] for x in kwargs})
        return graph.moved(sources, results.numpy())

    def _results(
        self, op: Any, name: str, args: Any, kwargs: dict[str, Any], values: Any, is_settled: bool
    ) -> Any:
        if name == "batch_norm":
            results = self._normalised(op, args)
        elif name in aten.COSTLY and self._is_costly(_tensors(args), values):
            blanks = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
            results = torch.empty_like(op(*blanks[0], **blanks[1]), device=_tensors(args)[0].device)
            results.fill_(math.nan if results.is_floating_point() else 0)
        else:
            results = op(*args, **kwargs)
        storages = {each.untyped_storage() for each in _tensors(args)}
        results = tree_map(lambda x: x.clone() if x.untyped_storage() in storages else x, results)
        values = values if isinstance(values, tuple) else [values]
        for result, value in zip(_tensors(results), values, strict=True):
            if name in aten.CHOICES and not isinstance(value, Tensor):
                self.memory.bind_indices(result, value)
                continue
            value = _stored(graph.lift(value), name, args, result)
            if not result.is_floating_point():
                # A comparison stays in the graph, which then knows where the kinks are.
                is_compared = result.dtype == torch.bool and Has.VARIABLES in self.memory.has(value)
                if is_settled:
                    self.memory.settle(result)
                    value = value if is_compared else None
                elif result.dtype != torch.bool:
                    _require_no_overflow(op, name, args, kwargs, result)
            self.memory.bind(result, value, self._is_stopped)
        return results

    def _is_costly(self, operands: list[torch.Tensor], value: Tensor) -> bool:
        is_large = max(value.size, *(each.numel() for each in operands)) > _MOST_RUN
        return is_large and Has.VARIABLES in self.memory.has(value)

    def _normalised(self, op: Any, args: Any) -> Any:
        """`batch_norm` also updates its running statistics, though its schema does not say so."""
        x, weight, bias, mean, variance, is_training, momentum, *rest = args
        if not is_training or mean is None:
            return op(*args)
        axes = [0, *range(2, x.ndim)]
        with self, torch.no_grad():
            for old, new in ((mean, x.mean(axes)), (variance, x.var(axes))):
                old.copy_((1 - momentum) * old + momentum * new)
        return op(x, weight, bias, None, None, True, momentum, *rest)

    def _decomposed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Into other operators, as torch itself defines it."""
        if self.open.count(op) > 3:
            raise Untraceable(str(self.open[0]) if op.namespace == "prims" else str(op))
        if _is_composite(op):
            parts = op.decompose
        elif op.name() in _PRIMITIVES:
            parts = _PRIMITIVES[op.name()]
        elif torch.Tag.data_dependent_output in op.tags:
            raise Untraceable("a computed value that Python reads")
        else:
            from torch._decomp import decomposition_table  # it takes long to import

            parts = getattr(op, "impl_aten", None) or decomposition_table.get(op)
        if parts is not None:
            with self:
                if (results := parts(*args, **kwargs)) is not NotImplemented:
                    return results
        raise Untraceable(str(op))


def as_a_function(body: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the body of a custom op, which has a gradient as a custom autograd function has."""
    return body(*args, **kwargs)


def is_in_a_function() -> bool:
    apply = torch.autograd.Function.apply.__code__
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is apply:
            if frame.f_locals["cls"].__name__ == "CheckpointFunction":  # whose stops do count
                raise Untraceable("a checkpoint with use_reentrant=True")
            return True
        if frame.f_code is as_a_function.__code__:
            return True
        if frame.f_globals.get("__name__") == "truestep.adapters.references.op":
            break
    return False


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _named(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


@cache
def _is_composite(op: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def _quantises(source: torch.dtype, target: torch.dtype) -> bool:
    is_truncated = source.is_floating_point and not target.is_floating_point
    return source != target and (is_truncated or target.itemsize == 1)


def _stored(value: Tensor, name: str, args: Any, result: torch.Tensor) -> Tensor:
    """A cast between floating dtypes means nothing, unless it quantises."""
    if result.is_complex():
        raise Untraceable("complex numbers")
    if name in aten.MOVES or name == "clone":
        return value
    if result.dtype == torch.bool:
        return functions.truth(value)
    source = args[name == "copy"].dtype if name in ("_to_copy", "copy") else None
    if not result.is_floating_point():
        is_truncated = source is not None and source.is_floating_point
        return functions.quantized(value, None, "zero") if is_truncated else value
    if result.itemsize > 1 or source == result.dtype:
        return value
    return functions.quantized(value, get_format(str(result.dtype).removeprefix("torch.")))


def _require_no_overflow(op: Any, name: str, args: Any, kwargs: Any, result: torch.Tensor) -> None:
    """Integers wrap around, and the graph's do not."""
    if name in ("_to_copy", "copy"):
        wide = args[name == "copy"].to(result.device, torch.float64)
    elif name in ("add", "sub", "rsub", "mul", "neg", "abs", "pow"):
        wide = op(*tree_map_only(torch.Tensor, torch.Tensor.double, args), **kwargs)
    else:
        return
    if ((wide - result).abs() >= 1).any():
        raise Untraceable(f"integers that overflow {result.dtype}")

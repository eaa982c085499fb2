"""An update rule in one of its dialects: its state, and the trace of one step."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from truestep.core.errors import UsageError, summarize, unknown
from truestep.core.formats import FLOAT32
from truestep.core.lru_cache import LruCache
from truestep.core.options import Option, Options, RuleOptions, with_epsilon
from truestep.core.shapes import Shape, spreads
from truestep.spec.arithmetic.exact import Exact, ends
from truestep.spec.arithmetic.expression import (
    PRIMITIVES,
    Expression,
    constant,
    lift,
    nodes_of,
    variable,
)
from truestep.spec.arithmetic.forms import saved
from truestep.spec.arithmetic.tensors import broadcast_to
from truestep.spec.optim.parts import (
    Buffer,
    Dialect,
    Equations,
    Part,
    RunningNumber,
    Variant,
    under,
)

Traced = Mapping[str, Expression]

COUNT = Option("count", None)
# A small shape of each rank. A rule that may read its shape is studied and probed on these.
RANKED_SHAPES: tuple[Shape, ...] = ((), (6,), (2, 3), (3, 1, 2), (1, 3, 2, 1))
_RANKS = len(RANKED_SHAPES)
# What `p.shape[1]`, `rows, columns = p.shape` or a check of the rank raises on another rank.
_WRONG_RANK = (AssertionError, IndexError, NotImplementedError, ValueError)
_FOLLOWED_STEPS = 16
_LARGE = 2**13  # past so many elements, the positions that a transpose holds are not kept long


class _Trace(NamedTuple):
    tensors: Traced
    numbers: Traced
    reads_step: bool
    couples: bool  # an element depends on others of its tensor


_traces: LruCache[dict[int | None, _Trace]] = LruCache(2048)
_large_traces: LruCache[dict[int | None, _Trace]] = LruCache(8)
_answers: LruCache[Any] = LruCache(4096)


@dataclass(frozen=True, eq=False)
class Family:
    """All that `define_rule` was given. Each choice of its switches makes a `Rule`."""

    options: RuleOptions
    definition: Equations
    state: Mapping[str, Part]
    switches: Mapping[str, Mapping[str, Variant]]
    dialects: Mapping[str, Dialect]
    follows: str
    moves: Mapping[str, Equations]
    uses_step: Callable[[Options], bool] | None
    is_elementwise: bool
    _rules: dict[Hashable, "Rule"] = field(default_factory=dict, init=False)

    def rule(self, row: str = "", changes: Mapping[str, str] | None = None) -> "Rule":
        """A named dialect, or the plain rule, with some switches changed."""
        for name, value in (changes or {}).items():
            if name not in self.switches:
                raise unknown(f"{self.options.rule} switch", name, self.switches)
            if value not in self.switches[name]:
                raise unknown(f"value of {name}", value, self.switches[name])
        dialect = self.dialects[row] if row else Dialect()
        usual = {name: next(iter(x)) for name, x in self.switches.items()} | dict(dialect.switches)
        chosen = usual | dict(changes or {})
        if (key := (row, *chosen.values())) not in self._rules:
            differing = {name: x for name, x in chosen.items() if x != usual[name]}
            self._rules[key] = self._built(row, dialect.defaults, chosen, differing)
        return self._rules[key]

    def _built(
        self, row: str, defaults: Options, switches: dict[str, str], changes: dict[str, str]
    ) -> "Rule":
        variants = [self.switches[name][value] for name, value in switches.items()]
        state, moves, uses_step = dict[str, Part | None](self.state), self.moves, self.uses_step
        for each in variants:
            state |= each.state
            moves = moves if each.moves is None else each.moves
            uses_step = each.uses_step or uses_step
        own = {name: replace(self.options.option(name), default=x) for name, x in defaults.items()}
        return Rule(
            family=self,
            row=row,
            changes=changes,
            switches=switches,
            options=replace(self.options, options={**self.options.options, **own}),
            buffers={name: x for name, x in state.items() if isinstance(x, Buffer)},
            running={name: x for name, x in state.items() if isinstance(x, RunningNumber)},
            update=under(variants, self.definition),
            modes={name: x for name, x in moves.items() if name != "idle"},
            idle=moves.get("idle"),
            shares_count=switches.get("count") == "shared",
            declared_use_of_step=uses_step,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """`update(param, grad, state, **options)` states the equations.

    What the suite must know beyond the declaration is found by tracing, when it is first asked for.
    """

    family: Family
    row: str  # the name of its dialect, or "" for the plain rule's
    changes: Mapping[str, str]  # the switches that differ from that row's
    switches: Mapping[str, str]
    options: RuleOptions
    buffers: Mapping[str, Buffer]
    running: Mapping[str, RunningNumber]
    update: Equations
    modes: Mapping[str, Equations]  # what the methods `train` and `eval` make of the parameter
    idle: Equations | None  # what a step may make of a parameter that has no gradient
    shares_count: bool  # the count rises for a tensor that has no gradient too
    declared_use_of_step: Callable[[Options], bool] | None

    def __repr__(self) -> str:
        return f"<rule {self.title}>"

    @property
    def name(self) -> str:
        return self.options.rule

    @property
    def dialect(self) -> str:
        """As it is written after the @."""
        return "+".join(filter(None, (self.row, *map("=".join, self.changes.items()))))

    @property
    def title(self) -> str:
        return f"{self.name}@{self.dialect}" if self.dialect else self.name

    def in_dialect(self, label: str) -> "Rule":
        """From text such as "keras", "eps=inside_root" or "keras+decay=coupled"."""
        parts, family = label.split("+"), self.family
        row = family.follows if "=" in parts[0] else parts.pop(0)
        if row not in (known := [family.follows, *family.dialects]):
            raise unknown(f"dialect of {self.name}", row, known)
        if any("=" not in each for each in parts):
            text = f"{self.name}@{label}"
            raise UsageError(f"in {text!r}, each part after the first must be SWITCH=VALUE")
        changes = dict(each.split("=", 1) for each in parts)
        return family.rule("" if row == family.follows else row, changes)

    def changed(self, switches: Mapping[str, str]) -> "Rule":
        return self.family.rule(self.row, {**self.changes, **switches})

    def meaning(self, switch: str) -> str:
        return self.family.switches[switch][self.switches[switch]].meaning

    def neighbours(self, count: int) -> Iterator["Rule"]:
        """Those that differ from it in so many switches, in ways that the parameters show."""
        others = [
            [(name, x) for x, each in values.items() if x != self.switches[name] and each.is_seen]
            for name, values in self.family.switches.items()
        ]
        for chosen in itertools.combinations(others, count):
            yield from (self.changed(dict(each)) for each in itertools.product(*chosen))

    def readings(self) -> Iterator[tuple[str, "Rule"]]:
        """The same algorithm, where one switch makes it store or be handed something else."""
        for name, values in self.family.switches.items():
            own = self.switches[name]
            for value, each in values.items():
                if each.reading_of == own or values[own].reading_of == value:
                    yield name, self.changed({name: value})

    def buffers_in_use(self, options: Options) -> list[str]:
        """For a parameter of some shape or other."""
        return [name for name, x in self.buffers.items() if not x.needs or options[x.needs]]

    def buffer_shapes(self, shape: Shape, options: Options | None = None) -> dict[str, Shape]:
        """Of the buffers that a parameter of this shape has; with `options`, of those in use."""
        names = self.buffers if options is None else self.buffers_in_use(options)
        shapes = {name: self.buffers[name].shape(tuple(shape)) for name in names}
        return {name: tuple(each) for name, each in shapes.items() if each is not None}

    def known_state(self, state: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """`state`, once it is known to hold nothing but this rule's names."""
        return checked_state(state, self.name, ["step", *self.buffers, *self.running])

    def split_state(
        self, state: Mapping[str, Any] | None, options: Options, shape: Shape
    ) -> tuple[int, dict[str, Any]]:
        """The number of steps taken and the buffers in use, from a state with torch's names."""
        state, in_use = self.known_state(state), self.buffer_shapes(shape, options)
        buffers = {name: state[name] for name in in_use if state.get(name) is not None}
        if buffers and "step" not in state and self.uses_step(options):
            raise UsageError("the state has no 'step', the number of steps already taken")
        count = COUNT.read("step", state.get("step", 0))
        for name in in_use:
            if count and name not in buffers and self.buffers[name].initial is not None:
                raise UsageError(f"the state has taken {count} step(s) but has no {name!r}")
        return count, buffers

    def require_shapes(self, arrays: Mapping[str, Any]) -> None:
        """For "param", and the gradient and the buffers that go with it."""
        shape = arrays["param"].shape
        wanted = self.buffer_shapes(shape)
        for name, each in arrays.items():
            if each.shape != (own := wanted.get(name, shape)):
                need = "" if own == shape else f", and so it must have {own}"
                raise UsageError(
                    f"{name} has shape {each.shape}, but param has shape {shape}{need}"
                )

    def running_numbers(self, state: Mapping[str, Any] | None) -> dict[str, Expression]:
        """Those that `state` holds. Before the first step it need not hold any."""
        state = self.known_state(state)
        for name in self.running:
            if state.get("step") and name not in state:
                raise UsageError(f"the state has taken {state['step']} step(s) but has no {name!r}")
        return {name: constant(state[name], name) for name in self.running if name in state}

    def numbers_after(self, options: Options, steps_taken: int) -> dict[str, float]:
        """Running numbers for a state that is set to this step, in numbers that float32 holds."""
        if not (steps_taken and self.running):
            return {name: float(each.start(options)) for name, each in self.running.items()}

        def followed() -> dict[str, float]:
            numbers, exact = self.numbers_after(options, 0), self._exact(options)
            for count in range(min(steps_taken, _FOLLOWED_STEPS)):
                before = {name: lift(each) for name, each in numbers.items()}
                numbers = _first_values(self.trace_running(exact, count, before), {})
            return numbers

        key = (self, "numbers", min(steps_taken, _FOLLOWED_STEPS), *options.items())
        found = {
            name: x.after(options, steps_taken) if x.after else _answers.get(key, followed)[name]
            for name, x in self.running.items()
        }
        return {name: float(np.float32(each)) for name, each in found.items()}

    def trace(
        self,
        shape: Shape,
        options: Options,
        steps_taken: int,
        given: Mapping[str, object],
        running: Traced | None = None,
        mode: str | None = None,
    ) -> dict[str, Expression]:
        """One step, or a change of `mode`, over "param", "grad" and each buffer in `given`.

        The rest of the state is in its initial condition. The result maps "param" and each buffer
        in use to its new value. An equal question gets the very same expressions.
        """
        return dict(self._traced(shape, options, steps_taken, given, running, mode).tensors)

    def trace_running(
        self, options: Options, steps_taken: int, running: Traced | None, shape: Shape | None = None
    ) -> dict[str, Expression]:
        """The running numbers after one more step."""
        if not self.running:
            return {}
        shape = self._shapes[0] if shape is None or not self.may_read_shape else shape
        return dict(self._traced(shape, options, steps_taken, {}, running).numbers)

    @property
    def may_read_shape(self) -> bool:
        return not self.family.is_elementwise

    def couples(self, shape: Shape, options: Options, steps_taken: int) -> bool:
        """Whether, in this step, an element depends on others of its tensor."""

        def traced() -> bool:
            both = (self._traced(shape, options, steps_taken, x) for x in (self.buffers, {}))
            return any(each.couples for each in both)

        key = (self, "couples", shape, steps_taken, *options.items())
        return self.may_read_shape and bool(_answers.get(key, traced))

    @cached_property
    def is_elementwise(self) -> bool:
        """As far as is known without the options; `couples` tells of one step."""
        steps = itertools.product(self._shapes, self._settings, (0, 50))
        return not (self.may_read_shape and any(self.couples(*each) for each in steps))

    def work(self, shape: Shape) -> int:
        """The `most_terms` of a step on this shape, at any of the usual settings."""
        steps = (self.trace(shape, each, 1, self.buffers) for each in self._settings)
        return int(_answers.get((self, "work", shape), lambda: max(map(most_terms, steps))))

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """Those that it is defined for. A rule may be written for matrices only."""
        problems: dict[int, UsageError] = {}
        for shape, options in itertools.product(
            RANKED_SHAPES * self.may_read_shape, self._settings
        ):
            try:
                self.trace(shape, options, 0, {})
            except UsageError as error:
                problems[len(shape)] = error
                if not isinstance(error.__cause__, _WRONG_RANK) or len(problems) == _RANKS:
                    raise
        return tuple(each for each in range(_RANKS) if each not in problems)

    @cached_property
    def squares(self) -> tuple[str, ...]:
        """The buffers that gather squares of the gradient, and so are never negative."""
        is_square: dict[str, bool] = {}
        for shape, options in itertools.product(self._shapes, self._settings):
            if fresh := [x for x in self.buffer_shapes(shape, options) if x not in is_square]:
                traced = self.trace(shape, options, 0, {})
                up, down = (
                    _first_values(
                        {name: traced[name] for name in fresh},
                        {"param": np.zeros(shape), "grad": np.full(shape, grad)},
                    )
                    for grad in (1.5, -1.5)
                )
                is_square |= {name: up[name] == down[name] > 0 for name in fresh}
        return tuple(name for name in self.buffers if is_square.get(name))

    def uses_step(self, options: Options) -> bool:
        """Whether, under these options, the result may depend on the number of the step."""
        if self.declared_use_of_step:
            return self.declared_use_of_step(options)
        key = (self, "step", *options.items())
        return self._usually_uses_step or _answers.get(key, lambda: self._reads_step(options))

    @cached_property
    def _usually_uses_step(self) -> bool:
        return any(map(self._reads_step, self._settings))

    def _reads_step(self, options: Options) -> bool:
        """Trying some counts would miss a rule that acts in every fifth step, or only late."""
        exact, steps = self._exact(options), itertools.product(self._shapes, ({}, self.buffers))
        return any(self._traced(shape, exact, 0, given).reads_step for shape, given in steps)

    @cached_property
    def _shapes(self) -> list[Shape]:
        return [RANKED_SHAPES[rank] for rank in (self.ranks if self.may_read_shape else [1])]

    @cached_property
    def _settings(self) -> list[Options]:
        """The defaults, and then with each flag turned and each term that is off switched on."""
        defaults = self.options.resolve({})
        others = (
            {name: not x.default if x.kind == "flag" else x.read(name, x.tries[0])}
            for name, x in self.options.options.items()
            if x.kind == "flag" or x.default == 0
        )
        return [defaults, *(defaults | each for each in others)]

    def _exact(self, options: Options) -> Options:
        return {name: x.read(name, options[name]) for name, x in self.options.options.items()}

    def _traced(
        self,
        shape: Shape,
        options: Options,
        steps_taken: int,
        given: Mapping[str, object],
        running: Traced | None = None,
        mode: str | None = None,
    ) -> _Trace:
        """A trace that never read the count is kept for every step, and any other for its own."""
        present = tuple(name for name in self.buffers if given.get(name) is not None)
        key = (self, shape, mode, present, *options.items(), *(running or {}).items())
        is_large = self.may_read_shape and math.prod(shape) > _LARGE
        kept = (_large_traces if is_large else _traces).get(key, dict)
        if found := kept.get(None) or kept.get(steps_taken):
            return found
        try:
            found = self._run(shape, options, steps_taken, present, running or {}, mode)
        except Exception as error:
            problem = f"cannot be traced for the shape {shape}: {summarize(error)}"
            raise UsageError(f"the rule {self.name} {problem}") from error
        if len(kept) >= (1 if is_large else 8):
            kept.clear()
        kept[steps_taken if found.reads_step else None] = found
        return found

    def _run(
        self,
        shape: Shape,
        options: Options,
        steps_taken: int,
        present: Collection[str],
        running: Traced,
        mode: str | None,
    ) -> _Trace:
        state, shapes = _State(steps_taken + 1), self.buffer_shapes(shape, options)
        for name, own in shapes.items():
            start = self.buffers[name].start(options)
            fresh = None if start is None or name in present else saved(broadcast_to(start, own))
            setattr(state, name, variable(name, own) if name in present else fresh)
        for name, number in self.running.items():
            setattr(state, name, running[name] if name in running else lift(number.start(options)))
        # Whoever knows the parameter's format has put its ε in already.
        keywords = {k: _lifted(x) for k, x in with_epsilon(options, 2 * FLOAT32.roundoff).items()}
        param = variable("param", shape)
        if mode:
            move = self.idle if self.idle and mode == "idle" else self.modes[mode]
            tensors, numbers = {"param": move(param, state, **keywords)}, dict[str, Expression]()
        else:
            result = self.update(param, variable("grad", shape), state, **keywords)
            tensors, numbers = self._outputs(result, {"param": shape, **shapes})
        couples = self.may_read_shape and any(
            not is_elementwise(x, shape) for x in tensors_of(tensors.values())
        )
        return _Trace(tensors, numbers, state.was_step_read, couples)

    def _outputs(
        self, result: Any, shapes: Mapping[str, Shape]
    ) -> tuple[dict[str, Expression], dict[str, Expression]]:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("it must return (new_param, {name: new_buffer})")
        returned, needed = result[1], [*shapes, *self.running][1:]
        if not set(needed) <= set(returned) <= {*needed, *self.family.state}:
            raise TypeError(f"it returns the buffers {[*returned]}, but declares {needed}")
        tensors = {name: lift({**returned, "param": result[0]}[name]) for name in shapes}
        for name, each in tensors.items():
            if (own := shapes[name]) != each.shape and not spreads(each.shape, own):
                raise TypeError(f"its new {name} has the shape {each.shape}, not {own}")
        numbers = {name: lift(returned[name]) for name in self.running}
        for name in (name for name, each in numbers.items() if not each.is_coefficient):
            raise TypeError(f"{name} depends on a tensor, so declare it as Buffer(shape=scalar)")
        return {name: broadcast_to(x, shapes[name]) for name, x in tensors.items()}, numbers


class _State:
    """The `state` of a definition: each part of the rule's state in use, and `step`, from 1."""

    def __init__(self, step: int) -> None:
        self._step, self.was_step_read = step, False

    @property
    def step(self) -> Fraction:
        """A fraction, so that 1/step is exact."""
        self.was_step_read = True
        return Fraction(self._step)


def checked_state(state: object, owner: str, names: Collection[str]) -> Mapping[str, Any]:
    """`state`, once it is known to hold nothing but `names`. None is the empty state."""
    if not isinstance(state, Mapping | None):
        raise UsageError(f"the state must be a dict, not {type(state).__name__}")
    for name in state or ():
        if name not in names:
            raise unknown(f"{owner} state", name, names)
    return state or {}


def tensors_of(outputs: Iterable[Expression]) -> list[Expression]:
    return [each for each in nodes_of(outputs) if not each.is_coefficient]


def most_terms(traced: Traced) -> int:
    """The size of the largest value on the way, such as the terms of a matrix product."""
    return max(math.prod(each.shape) for each in tensors_of(traced.values()))


def is_elementwise(node: Expression, shape: Shape) -> bool:
    """Whether each element of the node follows from the same element of its arguments alone."""
    primitive = PRIMITIVES[node.primitive]
    is_moved = primitive.kind == "moving" and node.primitive != "broadcast"
    return node.shape == shape and not is_moved and not primitive.axes(node)


def _lifted(option: Any) -> Any:
    """Flags, counts and choices stay as they are."""
    if isinstance(option, tuple):
        return tuple(map(lift, option))
    return option if isinstance(option, int | str | None) else lift(option)


def _first_values(traced: Traced, inputs: Mapping[str, Any]) -> dict[str, float]:
    """Of the first element of each output. What is undefined counts as 0."""
    values = Exact().evaluate(list(traced.values()), inputs)
    numbers = (float(ends(np.ravel(each)[0])[0]) for each in values)
    return {name: x if x == x else 0.0 for name, x in zip(traced, numbers, strict=True)}

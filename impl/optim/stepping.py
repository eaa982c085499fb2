"""Plans one step: for each parameter with a gradient, a kernel, its coefficients and its store."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from hashlib import blake2b
from struct import pack
from typing import Any, NamedTuple

from truestep.core.attributes import is_integer
from truestep.core.errors import UsageError, unknown
from truestep.core.options import Options
from truestep.impl.holding import arithmetic_for
from truestep.impl.numbers import Array
from truestep.impl.optim.engines import Batch, Engine
from truestep.impl.optim.rule import Buffers, Move, Rule
from truestep.impl.optim.slots import Slot
from truestep.impl.optim.whole_tensors import StagedBatch, StagedKernel
from truestep.impl.tracing import (
    EACH_ELEMENT,
    FLAGS,
    Constants,
    Scalar,
    State,
    Update,
    nearest,
    random_neighbour,
    trace,
)

COMPENSATION = "compensation"


def _nearest(param: Scalar, move: Move, state: State, is_narrow: bool) -> Scalar:
    return move.result  # every store rounds to nearest


def _kahan(param: Scalar, move: Move, state: State, is_narrow: bool) -> Scalar:
    owed = state[COMPENSATION] + move.change
    result = nearest(param + owed) if is_narrow else param + owed
    state[COMPENSATION] = owed - (result - param)
    return result


def _stochastic(param: Scalar, move: Move, state: State, is_narrow: bool) -> Scalar:
    return random_neighbour(move.result)


_STORES = {"nearest": _nearest, "kahan": _kahan, "stochastic": _stochastic}


def _with_store(update: Callable[..., Move], mode: str, is_narrow: bool) -> Update:
    """A rule's update, then the rounding of a parameter. `is_narrow`: the arithmetic is wider."""

    def stored(param: Scalar, grad: Scalar, state: State, **constants: Any) -> Scalar:
        return _STORES[mode](param, update(param, grad, state, **constants), state, is_narrow)

    return stored


class Rounding(NamedTuple):
    mode: str
    seed: int

    def mode_for(self, slot: Slot) -> str:
        return self.mode if slot.takes_rounding else "nearest"

    def buffers(self, own: Buffers, slot: Slot) -> Buffers:
        """A rule's `own` buffers, and the one that the rounding may add."""
        return {**own, COMPENSATION: 0.0} if self.mode_for(slot) == "kahan" else own

    def key(self, step: int) -> int:
        """What decides the random bits of a step: from 1 to 2⁵⁶."""
        digest = blake2b(pack("<QQ", self.seed, step), digest_size=7).digest()
        return int.from_bytes(digest, "little") + 1


def read_rounding(mode: object, seed: Any) -> Rounding:
    if not isinstance(mode, str) or mode not in _STORES:
        raise unknown("rounding", mode, _STORES)
    if not is_integer(seed) or not 0 <= seed < 2**64:
        raise UsageError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
    return Rounding(mode, int(seed))


_kernels: dict[Hashable, Any] = {}


class _Call(NamedTuple):
    """What the slots of a group share if they have the same count, running numbers and formats.

    Under a staged rule, they have the same shape too.
    """

    group: int
    slot: Slot  # the first of them
    form: Hashable
    members: list[Slot]


class Step:
    """A step being planned. Nothing changes until `take`, so planning may fail at any point."""

    def __init__(
        self,
        engine: Engine,
        rule: Rule,
        precise: Callable[[Callable[..., Any]], Callable[..., Any]],
        rounding: Rounding,
        wide: bool,
    ) -> None:
        """`precise` makes a function of the options work in numbers that are long enough.

        `wide`: the gradients have the compute dtype.
        """
        self.batch: Batch = StagedBatch(engine.device) if rule.is_staged else engine.batch()
        self.slots: list[Slot] = []
        self.gradients: Sequence[Array] = ()  # kept alive until the step is taken
        self._engine = engine
        self._rule = rule
        self._constants, self._advance = precise(rule.constants), precise(rule.advance)
        self._numbers: dict[Slot, Mapping[str, Any]] = {}  # of each call's first, after the step
        self._rounding = rounding
        self._wide = wide
        self._calls: list[_Call] = []
        self._created: list[tuple[Slot, dict[str, Array]]] = []
        self._versions: list[int] = []

    def add_group(self, group: int, settings: Options, slots: Sequence[Slot]) -> None:
        """Plans those slots of one group that have a gradient."""
        rule = self._rule
        calls: dict[Hashable, int] = {}
        for slot in slots:
            options = rule.for_tensor(settings, slot.shape, slot.format)
            wanted = self._rounding.buffers(rule.buffers(options), slot)
            unset: tuple[str, ...] = ()
            try:
                buffers = list(map(slot.buffers.__getitem__, wanted))
            except KeyError:
                buffers, unset = self._complete(slot, wanted)
            kind = (
                slot.step,
                slot.format.name,
                slot.state_format.name,
                unset,
                rule.is_staged and slot.shape,
                *slot.numbers.values(),
            )
            if (call := calls.get(kind)) is None:
                form, coefficients = self._next_step(options, slot)
                kernel = self._kernel(options, slot, form, unset)
                call = calls[kind] = self.batch.add_call(kernel, coefficients)
                self._calls.append(_Call(group, slot, form, []))
            self._calls[call].members.append(slot)
            self.batch.add(call, slot.param, buffers, slot.index)
        self.slots += slots

    def renew(self, slots: list[Slot], settings: Sequence[Options], wide: bool) -> bool:
        """Makes this plan that of the next step, if only its coefficients have to change."""
        if self._created or wide != self._wide or slots != self.slots:
            return False
        if [x.version for x in slots] != self._versions:
            return False
        for number, (group, slot, planned, _) in enumerate(self._calls):
            options = self._rule.for_tensor(settings[group], slot.shape, slot.format)
            form, coefficients = self._next_step(options, slot)
            if form != planned:
                return False
            self.batch.set_coefficients(number, coefficients)
        return True

    def repeats(self, settings: Sequence[Options]) -> bool:
        """Whether the step after this one is the very same launch."""
        return not (self._created or self._rule.numbers) and all(
            self._rounding.mode_for(slot) != "stochastic"
            and self._constants(settings[group], slot.step + 1)
            == self._constants(settings[group], slot.step + 2)
            for group, slot, *_ in self._calls
        )

    def take(self) -> None:
        if self._rounding.mode == "stochastic":
            self._set_keys()
        # The counts go first: an interrupt is delivered after the kernels, and must find them done.
        for slot, created in self._created:
            slot.buffers.update(created)
        for slot in self.slots:
            slot.step += 1
            slot.version += 1
        for call in self._calls if self._numbers else ():
            for slot in call.members:
                slot.numbers = self._numbers[call.slot]
        self._versions = [slot.version for slot in self.slots]
        self.batch.run()
        self.gradients = ()

    def _set_keys(self) -> None:
        for number, (_, slot, *_) in enumerate(self._calls):
            if self._rounding.mode_for(slot) == "stochastic":
                self.batch.set_key(number, self._rounding.key(slot.step + 1))

    def _complete(self, slot: Slot, wanted: Buffers) -> tuple[list[Array], tuple[str, ...]]:
        """The wanted buffers, new where the slot lacks them, and the names of those still unset."""
        created = {
            name: slot.new_buffer(name, initial or 0.0)
            for name, initial in wanted.items()
            if name not in slot.buffers
        }
        self._created.append((slot, created))
        buffers = slot.buffers | created
        unset = tuple(name for name in created if wanted[name] is None)
        return [buffers[name] for name in wanted], unset

    def _next_constants(self, options: Options, slot: Slot) -> Constants:
        if slot.numbers:
            numbers = self._numbers[slot] = self._advance(
                {**options, **slot.numbers}, slot.step + 1
            )
            options = {**options, **numbers, "before": slot.numbers}
        constants: Constants = self._constants(options, slot.step + 1)
        return constants

    def _next_step(self, options: Options, slot: Slot) -> tuple[Hashable, list[float]]:
        """All in the options that shapes the slot's next kernel, and its coefficients."""
        flags: list[Any] = []
        coefficients: list[Any] = []
        for name, value in self._next_constants(options, slot).items():
            if type(value) in FLAGS:
                flags += name, value
            else:
                coefficients.append(value)
        return (*self._rule.buffers(options), *flags), coefficients

    def _kernel(self, options: Options, slot: Slot, form: Hashable, unset: tuple[str, ...]) -> Any:
        build = self._engine.kernel
        rule, mode = self._rule, self._rounding.mode_for(slot)
        grad_format = slot.compute_format if self._wide else slot.format
        key = (build, rule.update, form, mode, slot.format, grad_format, slot.state_format, unset)
        if (kernel := _kernels.get(key)) is None:
            buffers = tuple(self._rounding.buffers(rule.buffers(options), slot))
            arithmetic = arithmetic_for(slot.format, slot.state_format, mode == "stochastic")
            update = _with_store(rule.update, mode, arithmetic != slot.format)
            program = trace(update, self._next_constants(options, slot), buffers, unset)
            formats = [slot.format, grad_format] + [slot.state_format] * len(buffers)
            if rule.is_staged:
                axes = [rule.buffer_axes.get(x, EACH_ELEMENT) for x in ("param", "grad", *buffers)]
                kernel = StagedKernel(self._engine, program, formats, arithmetic, axes)
            else:
                kernel = build(program, formats, arithmetic)
            _kernels[key] = kernel
        return kernel

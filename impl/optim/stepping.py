"""Plans one step: a kernel and coefficients for each parameter that has a gradient."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from truestep.core.options import Options
from truestep.impl.holding import arithmetic_for
from truestep.impl.numbers import Array
from truestep.impl.optim.engines import Engine
from truestep.impl.optim.rounding import Rounding, with_store
from truestep.impl.optim.rule import Buffers, Rule
from truestep.impl.optim.slots import Slot
from truestep.impl.tracing import FLAGS, Constants, trace

_kernels: dict[Hashable, Any] = {}


class _Call(NamedTuple):
    """What the slots of a group share if they have the same step count and formats."""

    group: int
    slot: Slot  # the first of them
    form: Hashable


class Step:
    """A step being planned. Nothing changes until `take`, so planning may fail at any point."""

    def __init__(
        self,
        engine: Engine,
        rule: Rule,
        constants: Callable[[Options, int], Constants],
        rounding: Rounding,
        wide: bool,
    ) -> None:
        """`constants` stands in for the rule's. `wide`: the gradients have the compute dtype."""
        self.batch = engine.batch()
        self.slots: list[Slot] = []
        self.gradients: Sequence[Array] = ()  # kept alive until the step is taken
        self._engine = engine
        self._rule = rule
        self._constants = constants
        self._rounding = rounding
        self._wide = wide
        self._calls: list[_Call] = []
        self._created: list[tuple[Slot, dict[str, Array]]] = []
        self._versions: list[int] = []

    def add_group(self, group: int, options: Options, slots: Sequence[Slot]) -> None:
        """Plans those slots of one group that have a gradient."""
        own = self._rule.buffers(options)
        calls: dict[Hashable, int] = {}
        for slot in slots:
            wanted = self._rounding.buffers(own, slot)
            unset: tuple[str, ...] = ()
            try:
                buffers = list(map(slot.buffers.__getitem__, wanted))
            except KeyError:
                buffers, unset = self._complete(slot, wanted)
            kind = (slot.step, slot.format.name, slot.state_format.name, unset)
            if (call := calls.get(kind)) is None:
                form, coefficients = self._next_step(options, slot)
                kernel = self._kernel(options, slot, form, unset)
                call = calls[kind] = self.batch.add_call(kernel, coefficients)
                self._calls.append(_Call(group, slot, form))
            self.batch.add(call, slot.param, buffers, slot.index)
        self.slots += slots

    def renew(self, slots: list[Slot], settings: Sequence[Options], wide: bool) -> bool:
        """Makes this plan that of the next step, if only its coefficients have to change."""
        if self._created or wide != self._wide or slots != self.slots:
            return False
        if [x.version for x in slots] != self._versions:
            return False
        for number, call in enumerate(self._calls):
            form, coefficients = self._next_step(settings[call.group], call.slot)
            if form != call.form:
                return False
            self.batch.set_coefficients(number, coefficients)
        return True

    def repeats(self, settings: Sequence[Options]) -> bool:
        """Whether the step after this one is the very same launch."""
        return not self._created and all(
            self._rounding.mode_for(slot) != "stochastic"
            and self._constants(settings[group], slot.step + 1)
            == self._constants(settings[group], slot.step + 2)
            for group, slot, _ in self._calls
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
        self._versions = [slot.version for slot in self.slots]
        self.batch.run()
        self.gradients = ()

    def _set_keys(self) -> None:
        for number, (_, slot, _) in enumerate(self._calls):
            if self._rounding.mode_for(slot) == "stochastic":
                self.batch.set_key(number, self._rounding.key(slot.step + 1))

    def _complete(self, slot: Slot, wanted: Buffers) -> tuple[list[Array], tuple[str, ...]]:
        """The wanted buffers, new where the slot lacks them, and the names of those still unset."""
        created = {
            name: slot.new_buffer(initial or 0.0)
            for name, initial in wanted.items()
            if name not in slot.buffers
        }
        self._created.append((slot, created))
        buffers = slot.buffers | created
        unset = tuple(name for name in created if wanted[name] is None)
        return [buffers[name] for name in wanted], unset

    def _next_step(self, options: Options, slot: Slot) -> tuple[Hashable, list[float]]:
        """All in the options that shapes the slot's next kernel, and its coefficients."""
        flags: list[Any] = []
        coefficients: list[Any] = []
        for name, value in self._constants(options, slot.step + 1).items():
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
            update = with_store(rule.update, mode, arithmetic != slot.format)
            program = trace(update, self._constants(options, slot.step + 1), buffers, unset)
            formats = [slot.format, grad_format] + [slot.state_format] * len(buffers)
            kernel = _kernels[key] = build(program, formats, arithmetic)
        return kernel

"""Plans one step: a kernel and coefficients for each parameter that has a gradient."""

from collections.abc import Hashable, Iterator, Sequence

from truestep.core.options import Options
from truestep.impl.cpu.batch import Batch, kernel_header
from truestep.impl.numbers.dtypes import Array
from truestep.impl.optim.rule import Buffers, Rule
from truestep.impl.optim.slots import Slot
from truestep.impl.tracing import trace

_headers: dict[Hashable, bytes] = {}


class Step:
    """A step being planned. Nothing changes until `take`, so planning may fail at any point."""

    def __init__(self, rule: Rule) -> None:
        self.batch = Batch()
        self._rule = rule
        self._slots: list[Slot] = []
        self._created: list[tuple[Slot, dict[str, Array]]] = []

    def add_group(self, options: Options, slots: Sequence[Slot], grads: Iterator[object]) -> None:
        """Plans the slots of one group, taking one gradient for each from `grads`."""
        wanted = self._rule.buffers(options)
        calls: dict[Hashable, int] = {}
        for slot, grad in zip(slots, grads, strict=False):
            if grad is None:
                continue
            checked = slot.checked_gradient(grad)
            unset: tuple[str, ...] = ()
            try:
                operands = (slot.param, checked, *map(slot.buffers.__getitem__, wanted))
            except KeyError:
                buffers, unset = self._complete(slot, wanted)
                operands = (slot.param, checked, *buffers)
            kind = (slot.step, slot.dtype, slot.state_dtype, unset)
            if (call := calls.get(kind)) is None:
                call = calls[kind] = self._call(options, slot, tuple(wanted), unset)
            self.batch.add(call, operands)
            self._slots.append(slot)

    def take(self) -> None:
        # The counts go first: an interrupt is delivered after the kernels, and must find them done.
        for slot, created in self._created:
            slot.buffers.update(created)
        for slot in self._slots:
            slot.step += 1
        self.batch.run()

    def _complete(self, slot: Slot, wanted: Buffers) -> tuple[list[Array], tuple[str, ...]]:
        """The wanted buffers, new where the slot lacks them, and the names of those still unset."""
        created = {
            name: slot.new_buffer(initial or 0.0, slot.state_dtype)
            for name, initial in wanted.items()
            if name not in slot.buffers
        }
        self._created.append((slot, created))
        buffers = slot.buffers | created
        unset = tuple(name for name in created if wanted[name] is None)
        return [buffers[name] for name in wanted], unset

    def _call(
        self, options: Options, slot: Slot, buffers: tuple[str, ...], unset: tuple[str, ...]
    ) -> int:
        rule = self._rule
        constants = rule.constants(options, slot.step + 1)
        flags = [float if type(value) is float else value for value in constants.values()]
        key = (rule.update, slot.dtype, slot.state_dtype, buffers, unset, *flags)
        if (header := _headers.get(key)) is None:
            dtypes = [slot.dtype] * 2 + [slot.state_dtype] * len(buffers)
            program = trace(rule.update, constants, buffers, unset)
            header = _headers[key] = kernel_header(program, dtypes)
        coefficients = [value for value in constants.values() if type(value) is float]
        return self.batch.add_call(header, coefficients)

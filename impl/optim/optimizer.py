"""What every optimizer does, whatever its rule."""

from collections.abc import Iterable, Mapping, MutableMapping
from itertools import count
from typing import Any, ClassVar

from truestep.core.errors import UsageError
from truestep.core.options import Options
from truestep.impl.numbers.dtypes import Array
from truestep.impl.optim import saving
from truestep.impl.optim.groups import FixedList, Params, changed_options, listed, read_groups
from truestep.impl.optim.rule import Rule
from truestep.impl.optim.slots import Slot, check_unaliased, separate_footprint, wants_wide_state
from truestep.impl.optim.stepping import Step


class Optimizer:
    """The base of the optimizers. A call that raises `UsageError` has changed nothing.

    `params` is a list of arrays, or of groups: dicts with "params" and any options of their own.
    `state_dtype="float32"` keeps float32 buffers for 16-bit parameters.
    """

    rule: ClassVar[str]
    _definition: ClassVar[Rule]

    def __init__(self, params: Params, *, state_dtype: object = None, **options: Any) -> None:
        if not hasattr(self, "_definition"):
            raise UsageError("Optimizer has no rule of its own; build one such as SGD or AdamW")
        wide_state = wants_wide_state(state_dtype)
        self._defaults = self._changed(self._definition.options.defaults, options)
        self._groups = read_groups(params, self._changed, self._defaults)
        indices = count()
        self._members = [
            [Slot(next(indices), param, wide_state) for param in group["params"]]
            for group in self._groups
        ]
        self._slots = [slot for slots in self._members for slot in slots]
        self._last: Step | None = None
        self._footprint = separate_footprint(self._slots)
        for group_options, slots in self._grouped():
            for slot in slots:
                slot.add_buffers(self._definition.buffers(group_options))

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that the constructor was given, and the defaults of the rest."""
        return self._defaults.copy()

    @property
    def param_groups(self) -> list[MutableMapping[str, Any]]:
        """Each group's "params" and options. An option set here holds from the next step."""
        return FixedList(self._groups)

    @property
    def lr(self) -> float:
        """The rate, if all groups have the same one. Setting it sets every group's."""
        rates: set[float] = {group["lr"] for group in self._groups}
        if len(rates) > 1:
            raise UsageError("the groups have different rates; read them from param_groups")
        return rates.pop()

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self._groups:
            group["lr"] = value

    def step(self, grads: Iterable[Array | None]) -> None:
        """Updates the parameters in place, given a gradient for each, in order across the groups.

        A parameter whose gradient is None keeps its value, its buffers and its step count.
        """
        given = listed(grads, "grads")
        if len(given) != len(self._slots):
            raise UsageError(f"got {len(given)} gradient(s) for {len(self._slots)} parameter(s)")
        slots = [x for x, grad in zip(self._slots, given, strict=True) if grad is not None]
        checked = [slot.checked_gradient(given[slot.index]) for slot in slots]
        last, self._last = self._last, None
        step = last if last and last.renew(slots) else self._plan(given)
        step.batch.set_gradients(checked)
        for at in step.batch.gradients_inside(self._footprint.edges):
            check_unaliased(self._slots, self._footprint, slots[at].param, checked[at])
        step.take()
        self._last = step

    def state_dict(self) -> dict[str, Any]:
        """A copy of the options, the step counts and the buffers."""
        return saving.save(self._definition, self._grouped())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies in the options, step counts and buffers. No buffer is narrowed."""
        all_options, states = saving.read(state_dict, self._definition, self._members)
        for group, options in zip(self._groups, all_options, strict=True):
            group.update(options)
        for slot, step, dtype, buffers in states:
            slot.step, slot.state_dtype, slot.buffers = step, dtype, buffers
            slot.version += 1
        self._last = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_last": None}  # a plan holds addresses

    def _plan(self, grads: list[Any]) -> Step:
        step = Step(self._definition)
        for group, slots in zip(self._groups, self._members, strict=True):
            step.add_group(group, [slot for slot in slots if grads[slot.index] is not None])
        step.batch.seal()
        return step

    @classmethod
    def _changed(cls, options: Options, changes: Options) -> dict[str, Any]:
        # Groups hold this method and not the rule, which could not be pickled.
        return changed_options(cls._definition.options, options, changes)

    def _grouped(self) -> list[tuple[Options, list[Slot]]]:
        return [(group.options, self._members[at]) for at, group in enumerate(self._groups)]

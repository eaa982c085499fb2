"""The format of `state_dict`, and the checks that a saved state passes before any of it is used."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from truestep.core.attributes import is_integer
from truestep.core.errors import UsageError, unknown
from truestep.core.formats import HARDWARE_FORMATS, Format, get_format
from truestep.core.options import Options, RuleOptions
from truestep.impl.devices import to_host
from truestep.impl.holding import FORMAT_OF_DTYPE, holder, holds_only
from truestep.impl.numbers import Array, DType
from truestep.impl.optim.arguments import (
    Change,
    ParamGroup,
    check_version,
    field,
    read_count,
    read_exact,
    read_real,
    real_array,
)
from truestep.impl.optim.rule import Buffers, Rule
from truestep.impl.optim.slots import Slot, wide_format
from truestep.impl.optim.stepping import COMPENSATION

VERSION = 1


class Formats(NamedTuple):
    param: Format
    state: Format


class SlotState(NamedTuple):
    slot: Slot
    step: int
    format: Format
    buffers: dict[str, Array]
    numbers: dict[str, Any]


def save_groups(
    rule: str, groups: Sequence[ParamGroup], members: Sequence[Sequence[Slot]]
) -> dict[str, Any]:
    """The entries that every optimizer saves."""
    return {
        "version": VERSION,
        "rule": rule,
        "param_groups": [
            {"params": [slot.index for slot in slots], **group.options}
            for group, slots in zip(groups, members, strict=True)
        ],
    }


def save_slot(slot: Slot, wanted: Buffers) -> dict[str, Any]:
    saved = slot.counts()
    for name, initial in wanted.items():
        if name not in slot.buffers:
            saved[name] = None if initial is None else slot.new_buffer(name, initial)
    return saved | {name: buffer.copy("K") for name, buffer in slot.buffers.items()}


def drop_rounding(saved: dict[str, Any]) -> None:
    """Makes a state dict one that an optimizer with any rounding loads, and keeps its own."""
    del saved["rounding"]
    saved["state"] = {
        index: {name: each for name, each in entry.items() if name != COMPENSATION}
        for index, entry in saved["state"].items()
    }


def read_groups(
    saved: object,
    declared: RuleOptions,
    change: Change,
    members: Sequence[Sequence[Slot]],
    others: Collection[str],
) -> list[Options]:
    """The options of each group, if what `save_groups` wrote fits. `others` are not options."""
    check_version(saved, VERSION)
    name = field(saved, "rule", "the state dict")
    if not isinstance(name, str) or name != declared.rule:
        raise UsageError(f"the state dict is for the rule {name!r}, not {declared.rule!r}")
    groups = field(saved, "param_groups", "the state dict")
    if not isinstance(groups, list | tuple):
        raise UsageError("'param_groups' of the state dict must be a list")
    if len(groups) != len(members):
        raise UsageError(
            f"the state dict has {len(groups)} group(s), but the optimizer has {len(members)}"
        )
    all_options = []
    for number, (group, slots) in enumerate(zip(groups, members, strict=True)):
        what = f"saved group {number}"
        _check_indices(field(group, "params", what), what, slots)
        given = {key: value for key, value in group.items() if key not in ("params", *others)}
        all_options.append(change(declared.defaults, given))
        for option in declared.options:
            field(given, option, what)
    return all_options


def read_slots(
    saved: object, rule: Rule, slots: Sequence[Slot], wanted: Sequence[Buffers]
) -> list[SlotState]:
    """A copy of each slot's state, if all of them fit."""
    state = field(saved, "state", "the state dict")
    states = [
        _read_slot(field(state, slot.index, "the saved state"), slot, formats, rule, buffers)
        for slot, formats, buffers in zip(slots, _saved_formats(saved, slots), wanted, strict=True)
    ]
    if len(state) != len(states):
        raise UsageError(f"the saved state has {len(state)} entries for {len(states)} parameter(s)")
    return states


def _check_indices(indices: object, what: str, slots: Sequence[Slot]) -> None:
    if not isinstance(indices, list | tuple) or not all(map(is_integer, indices)):
        raise UsageError(f"'params' of {what} must be a list of indices")
    if len(indices) != len(slots):
        raise UsageError(
            f"{what} has {len(indices)} parameter(s), but the optimizer's has {len(slots)}"
        )
    if list(indices) != [slot.index for slot in slots]:
        raise UsageError(f"'params' of {what} must number the parameters in order")


def _saved_formats(saved: Any, slots: Sequence[Slot]) -> list[Formats]:
    pairs = saved.get("formats", [(x.format, x.state_format) for x in slots])
    is_listed = isinstance(pairs, list | tuple) and len(pairs) == len(slots)
    if not is_listed or not all(isinstance(x, list | tuple) and len(x) == 2 for x in pairs):
        raise UsageError("'formats' of the state dict must list a pair for each parameter")
    return [Formats(*map(get_format, pair)) for pair in pairs]


def _readable(slot: Slot, saved: Formats) -> tuple[Format, dict[DType, Format]]:
    """The least format of the loaded state, and the format that a buffer of each dtype holds.

    A state saved for parameters of another format is widened to the slot's own.
    """
    format = saved.state if saved.param == slot.format else slot.state_format
    allowed = {slot.dtype_for(format): format}
    if slot.format in HARDWARE_FORMATS and format in (slot.format, slot.compute_format):
        allowed = {slot.dtype: slot.format, slot.compute_dtype: slot.compute_format}
    if format.contains(saved.state):
        allowed.setdefault(holder(saved.state), saved.state)
    return format, allowed


def _read_slot(entry: Any, slot: Slot, saved: Formats, rule: Rule, wanted: Buffers) -> SlotState:
    what = f"the saved state of parameter {slot.index}"
    step = read_count(field(entry, "step", what), f"'step' in {what}")
    read = read_exact if wide_format([slot]) else read_real
    numbers = dict(rule.numbers)
    for name, initial in rule.numbers.items():
        if step or initial is not None or name in entry:
            numbers[name] = read(field(entry, name, what), f"{name!r} in {what}")
    format, allowed = _readable(slot, saved)
    arrays, known = {}, (*rule.buffer_names, COMPENSATION)
    for name, value in entry.items():
        if name == "step" or name in numbers:
            continue
        if name not in known:
            raise unknown(f"{rule.options.rule} buffer", name, known)
        if value is not None:
            arrays[name] = _read_buffer(value, name, f"{name!r} in {what}", slot, allowed)
    for name, initial in wanted.items():
        if initial is not None and name not in arrays:
            raise UsageError(f"{what} is missing the buffer {name!r}")
    asked = [] if slot.state_format == slot.format else [slot.state_format]
    for other in (*asked, *(allowed[each.dtype] for each in arrays.values())):
        format = other if other.contains(format) else format
    copies = {name: slot.new_buffer(name, each, format) for name, each in arrays.items()}
    return SlotState(slot, step, format, copies, numbers)


def _read_buffer(
    value: object, name: str, what: str, slot: Slot, allowed: Mapping[DType, Format]
) -> Array:
    array = real_array(value, what)
    if array.shape != (shape := slot.buffer_shapes.get(name, slot.shape)):
        owner = "the parameter has" if shape == slot.shape else "it must have"
        raise UsageError(f"{what} has shape {array.shape}, but {owner} {shape}")
    if array.dtype not in allowed:
        names = " or ".join(map(str, allowed))
        raise UsageError(f"{what} has dtype {array.dtype}; it must be {names}")
    format = allowed[array.dtype]
    if FORMAT_OF_DTYPE.get(array.dtype) != format and not holds_only(to_host(array), format):
        raise UsageError(f"{what} holds numbers that {format} lacks")
    return array

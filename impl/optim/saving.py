"""The format of `state_dict`, and the checks that a saved state passes before any of it is used."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from truestep.core.errors import UsageError, unknown
from truestep.core.options import Options
from truestep.impl.numbers.dtypes import COMPUTE_DTYPE, Array, DType, float_array
from truestep.impl.optim.groups import changed_options
from truestep.impl.optim.rule import Buffers, Rule
from truestep.impl.optim.slots import Slot

VERSION = 1
_MAX_STEP = 2**63 - 1


class SlotState(NamedTuple):
    slot: Slot
    step: int
    dtype: DType
    buffers: dict[str, Array]


def save(rule: Rule, groups: Sequence[tuple[Options, Sequence[Slot]]]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "rule": rule.options.rule,
        "param_groups": [
            {"params": [slot.index for slot in slots], **options} for options, slots in groups
        ],
        "state": {
            slot.index: _save_slot(slot, rule.buffers(options))
            for options, slots in groups
            for slot in slots
        },
    }


def _save_slot(slot: Slot, wanted: Buffers) -> dict[str, Any]:
    saved: dict[str, Any] = {"step": slot.step}
    for name, initial in wanted.items():
        if name not in slot.buffers:
            saved[name] = None if initial is None else slot.new_buffer(initial, slot.state_dtype)
    return saved | {name: buffer.copy("K") for name, buffer in slot.buffers.items()}


def read(
    saved: object, rule: Rule, groups: Sequence[Sequence[Slot]]
) -> tuple[list[Options], list[SlotState]]:
    """The options of each group and a copy of each slot's state, if all of `saved` fits."""
    _check_header(saved, rule)
    saved_groups = _field(saved, "param_groups", "the state dict")
    if not isinstance(saved_groups, list | tuple):
        raise UsageError("'param_groups' of the state dict must be a list")
    if len(saved_groups) != len(groups):
        raise UsageError(
            f"the state dict has {len(saved_groups)} group(s), but the optimizer has {len(groups)}"
        )
    state = _field(saved, "state", "the state dict")
    all_options, states = [], []
    for number, (group, slots) in enumerate(zip(saved_groups, groups, strict=True)):
        options = _read_group(group, f"saved group {number}", rule, slots)
        all_options.append(options)
        for slot in slots:
            entry = _field(state, slot.index, "the saved state")
            states.append(_read_slot(entry, slot, rule, rule.buffers(options)))
    if len(state) != len(states):
        raise UsageError(f"the saved state has {len(state)} entries for {len(states)} parameter(s)")
    return all_options, states


def _field(mapping: object, key: str | int, what: str) -> Any:
    if not isinstance(mapping, Mapping):
        raise UsageError(f"{what} must be a dict, not {type(mapping).__name__}")
    if key not in mapping:
        raise UsageError(f"{what} is missing the entry {key!r}")
    return mapping[key]


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _check_header(saved: object, rule: Rule) -> None:
    version = _field(saved, "version", "the state dict")
    if not _is_integer(version) or version < 1:
        raise UsageError(f"the state dict's version must be a positive integer, not {version!r}")
    if version > VERSION:
        raise UsageError(
            f"the state dict has version {version}, from a newer truestep; this one reads {VERSION}"
        )
    name = _field(saved, "rule", "the state dict")
    if not isinstance(name, str) or name != rule.options.rule:
        raise UsageError(f"the state dict is for the rule {name!r}, not {rule.options.rule!r}")


def _read_group(group: Any, what: str, rule: Rule, slots: Sequence[Slot]) -> Options:
    indices = _field(group, "params", what)
    if not isinstance(indices, list | tuple) or not all(map(_is_integer, indices)):
        raise UsageError(f"'params' of {what} must be a list of indices")
    if len(indices) != len(slots):
        raise UsageError(
            f"{what} has {len(indices)} parameter(s), but the optimizer's has {len(slots)}"
        )
    if list(indices) != [slot.index for slot in slots]:
        raise UsageError(f"'params' of {what} must number the parameters in order")
    given = {name: value for name, value in group.items() if name != "params"}
    options = changed_options(rule.options, rule.options.defaults, given)
    for name in options:
        _field(given, name, what)
    return options


def _read_slot(entry: Any, slot: Slot, rule: Rule, wanted: Buffers) -> SlotState:
    what = f"the saved state of parameter {slot.index}"
    step = _field(entry, "step", what)
    if not _is_integer(step) or not 0 <= step <= _MAX_STEP:
        raise UsageError(f"'step' in {what} must be an integer from 0 to 2**63 - 1, not {step!r}")
    arrays = {}
    for name, value in entry.items():
        if name != "step" and name not in rule.buffer_names:
            raise unknown(f"{rule.options.rule} buffer", name, rule.buffer_names)
        if name != "step" and value is not None:
            arrays[name] = _read_buffer(value, f"{name!r} in {what}", slot)
    for name, initial in wanted.items():
        if initial is not None and name not in arrays:
            raise UsageError(f"{what} is missing the buffer {name!r}")
    dtypes = [slot.state_dtype, *(each.dtype for each in arrays.values())]
    widest = max(dtypes, key=lambda dtype: dtype.itemsize)
    copies = {name: slot.new_buffer(each, widest) for name, each in arrays.items()}
    return SlotState(slot, int(step), widest, copies)


def _read_buffer(value: object, what: str, slot: Slot) -> Array:
    array = float_array(value, what)
    if array.shape != slot.shape:
        raise UsageError(f"{what} has shape {array.shape}, but the parameter has {slot.shape}")
    allowed = dict.fromkeys((slot.dtype, COMPUTE_DTYPE[slot.dtype]))
    if array.dtype not in allowed:
        names = " or ".join(map(str, allowed))
        raise UsageError(f"{what} has dtype {array.dtype}; it must be {names}")
    return array

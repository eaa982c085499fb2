"""One real forward and backward of a torch model, with each module judged by itself."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from truestep.adapters.torch.batches import Feeder, map_tensors, one_real, own_loss
from truestep.core.attributes import at_least
from truestep.core.errors import UsageError, some_of
from truestep.core.files import PathLike, write_atomically
from truestep.core.formats import FLOAT32
from truestep.core.profiles import Profile, resolve_profile
from truestep.judge.progress import with_progress
from truestep.judge.results import Result, environment
from truestep.models.calls import Call, Module, Recorder, named_modules, replaced, without_autocast
from truestep.models.gradient_ranks import reshard
from truestep.models.gradients import check_gradients
from truestep.models.modules import Judged, ModuleJudge
from truestep.models.own_code import OwnCode
from truestep.models.report import PHASES, BadModule, Layer, ModelReport, worst

_CASE = {"kind": "module case", "version": "1"}
_MOST_SAVED = 2**26  # bytes; a larger tensor is left out of a case


def judge_model(
    model: Module,
    batch: Any,
    given_loss: Callable[..., torch.Tensor] | None,
    reference: Module | None,
    profile: Profile | str | None,
    seed: int,
    cases: PathLike | None,
) -> ModelReport:
    loss = own_loss if given_loss is None else given_loss
    resolve_profile(profile, FLOAT32)
    ours, theirs = _by_name(model), None if reference is None else _by_name(reference)
    feeder = Feeder(ours[""][-1], loss)

    def step(batch: Any) -> torch.Tensor:
        return one_real(loss(*feeder(model, batch)), "; give loss=")

    with _unchanged(model), torch.enable_grad():
        root = Recorder(model).run(step, map_tensors(batch, _copy))
    judge = ModuleJudge(step, ours, theirs, profile, at_least("the seed", seed, 0))
    calls, judged, covered = list(root.descendants()), dict[Call, Judged](), set[Call]()
    with _in_the_mode_of(ours, theirs or {}):
        for call in with_progress(iter(calls), len(calls), "modules"):
            judged[call] = judge(call, call in covered)
            covered.update(call.descendants() if judged[call].covers else ())
    ends = list(_in_order_of_ends(root))
    rows = [
        (call, row)
        for phase, order in zip(PHASES, (ends, ends[::-1]), strict=True)
        for call in order
        for row in judged[call].rows
        if row.variant == phase
    ]
    is_trained = any(each.requires_grad for each in model.parameters())
    is_compiled = is_trained and any(each.is_compiled for each in calls)
    if is_compiled and not _is_one_of_many() and all(x.verdict != "fail" for _, x in rows):
        with _unchanged(model), torch.enable_grad():
            rows.append((root.children[0], _uncut(model, step, map_tensors(batch, _copy), loss)))
    failing = [(call, row) for call, row in rows if row.verdict == "fail"]
    firsts = {(row.subject, row.variant): id(row) for _, row in reversed(failing)}
    bad = [(call, row) for call, row in failing if id(row) in firsts.values()]
    failures = [_bad_module(call, row, loss) for call, row in bad]
    notes = _notes(root, ours, reference is not None)
    if is_compiled and _is_one_of_many():
        notes.append("not judged: what the compiler fuses across modules; use check_gradients")
    if any(type(x.module).__module__.startswith("torch.nn.") for x, _ in bad):
        notes.append("torch's own layers have known faults, most in 16 bits: see docs/findings.md")
    if failures and cases is not None and (own := judged[bad[0][0]].own):
        try:
            failures[0] = replace(failures[0], case=_save(own, failures[0], Path(cases)))
        except UsageError as error:  # a full disk does not cost the verdict
            notes.append(f"the case was not saved: {error}")
    by_name = defaultdict[str, list[Result]](list)
    for _, row in rows:
        by_name[row.subject].append(row)
    return ModelReport(
        results=[row for _, row in rows],
        target=type(ours[""][-1]).__name__,
        seed=seed,
        environment=environment(),
        modules=[*_layers(root.children, ours, by_name), _layer(root.name, "", by_name, [])],
        failures=failures,
        notes=notes,
    )


def _by_name(model: Module) -> dict[str, list[Module]]:
    found = defaultdict[str, list[Module]](list)
    for name, module in named_modules(model):
        found[name].append(module)
    return dict(found)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextmanager
def _unchanged(model: Module) -> Iterator[None]:
    for module in model.modules():
        reshard(module)
    gradients = {each: each.grad for each in model.parameters()}
    buffers = {each: each.detach().clone() for each in model.buffers()}
    with ExitStack() as undo:
        for module in model.modules():  # a forward may assign a new buffer
            undo.enter_context(replaced(module._buffers, dict(module._buffers)))
        model.zero_grad()
        try:
            yield
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            for buffer, values in buffers.items():
                buffer.data.copy_(values)


@contextmanager
def _in_the_mode_of(
    model: Mapping[str, Sequence[Module]], reference: Mapping[str, Sequence[Module]]
) -> Iterator[None]:
    """Each module of the reference trains or evaluates as its nearest match in the model does."""
    with ExitStack() as undo:
        for name, modules in reference.items():
            while name not in model:
                name = name.rpartition(".")[0]
            for each in modules:
                undo.enter_context(replaced(vars(each), {"training": model[name][-1].training}))
        yield


def _uncut(model: Module, step: Callable[[Any], Any], batch: Any, loss: Any) -> Result:
    """The taps cut compiled code at each module, so its real kernels are judged as one."""
    value = step(batch)
    with without_autocast():
        value.backward()
    (row,) = check_gradients(model, batch, loss).results
    reason = row.reason and f"compiled as a whole, {row.reason}"
    found = row.counterexample and replace(row.counterexample, problem=reason)
    whole = {"compiled as a whole": max(row.resolution.values())} if row.resolution else {}
    fields: dict[str, Any] = {"subject": "", "variant": "backward", "notes": []}
    return replace(row, reason=reason, counterexample=found, resolution=whole, **fields)


def _is_one_of_many() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _in_order_of_ends(call: Call) -> Iterator[Call]:
    for each in call.children:
        yield from _in_order_of_ends(each)
    yield call


def _layers(
    calls: Sequence[Call], modules: Mapping[str, Sequence[Module]], rows: Mapping[str, list[Result]]
) -> list[Layer]:
    """The calls of one module make one layer."""
    below = defaultdict[str, list[Call]](list)
    pending = list(calls)
    for call in pending:
        below[call.name] += [each for each in call.children if each.name != call.name]
        pending += [each for each in call.children if each.name == call.name]
    return [
        _layer(name, type(modules[name][-1]).__name__, rows, _layers(own, modules, rows))
        for name, own in below.items()
    ]


def _layer(name: str, kind: str, rows: Mapping[str, list[Result]], children: list[Layer]) -> Layer:
    own = rows.get(name, [])
    found = {
        x: [y for row in own if row.variant == x for y in row.resolution.values()] for x in PHASES
    }
    resolution = {phase: max(each) for phase, each in found.items() if each}
    return Layer(name=name, kind=kind, verdict=worst(own), resolution=resolution, children=children)


def _bad_module(call: Call, row: Result, loss: Callable[..., Any]) -> BadModule:
    """The source is that phase of its custom autograd function, if it has just one."""
    call = call if row.subject == call.name else call.checkpointed_by or call
    own = {getattr(x, row.variant) for x in call.functions if not x.__module__.startswith("torch")}
    code = own.pop() if len(own) == 1 else loss if call.module is None else call.module
    code = inspect.unwrap(getattr(code, "forward", code))
    place = getattr(getattr(code, "func", code), "__code__", None)
    source = f"{place.co_filename}:{place.co_firstlineno}" if place else type(code).__name__
    return BadModule(module=call.name, phase=row.variant, source=source, problem=row.reason)


def _notes(root: Call, modules: Mapping[str, Sequence[Module]], has_reference: bool) -> list[str]:
    calls = list(root.descendants())
    reached = {
        slot for x in calls for y in x.parameters if y.cotangent is not None for slot in y.slots
    }
    tied = {modules[name][-1]._parameters[key] for name, key in reached}
    idle = [
        f"{name}.{key}".lstrip(".")
        for name, own in modules.items()
        for key, each in own[-1]._parameters.items()
        if each is not None and each.requires_grad and each not in tied
    ]
    spec = "the reference" if has_reference else "its own forward, so a wrong formula would pass"
    notes = [f"judged: each module in one step, against {spec}"]
    if idle:
        notes.append(f"not judged, since they got no gradient: {some_of(idle)}")
    if any(getattr(x.module, "track_running_stats", False) for x in calls):
        notes.append("not judged: the update of running statistics")
    return notes


def _save(own: OwnCode, bad: BadModule, folder: Path) -> str:
    tensors: dict[str, torch.Tensor] = {}
    for ports, prefix in ((own.inputs, "grad_"), (own.outputs, "cotangent_")):
        tensors |= {name: each.value for name, each in ports.items()}
        tensors |= {prefix + k: x.cotangent for k, x in ports.items() if x.cotangent is not None}
    small = {k: x.cpu().contiguous().clone() for k, x in tensors.items() if x.nbytes <= _MOST_SAVED}
    facts = _CASE | {"module": bad.module, "phase": bad.phase, "problem": bad.problem}
    stem = "truestep-module" + (f"-rank{torch.distributed.get_rank()}" if _is_one_of_many() else "")
    paths = (folder / f"{stem}{f'-{n}' * (n > 1)}.safetensors" for n in itertools.count(1))
    path = next(each for each in paths if not each.exists())
    write_atomically(path, safetensors.torch.save(small, facts))
    return str(path)

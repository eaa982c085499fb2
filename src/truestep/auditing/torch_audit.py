"""Audits torch optimizers through their step hooks."""

import inspect
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch

from truestep.auditing.audits import Audit, Auditor, Course, Settings
from truestep.auditing.clearing import Clearing
from truestep.auditing.coverage import Role
from truestep.auditing.lbfgs import LbfgsCall
from truestep.auditing.reading import Names
from truestep.auditing.replicas import Held
from truestep.auditing.report import BadStep
from truestep.auditing.torch_reading import TorchReading
from truestep.auditing.torch_tensors import Replicas, is_capturing, local
from truestep.auditing.views import Terms, Unjudged, View, Views, hardware_format, or_reason
from truestep.core.errors import UsageError
from truestep.core.profiles import resolve_profile
from truestep.spec.optim.lbfgs import LBFGS
from truestep.spec.optim.rule import Rule

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
_NO_CLOSURE = "run the backward pass yourself, and call step() with no arguments"
_OTHER_ARGUMENTS = Unjudged("its step was given arguments that no rule models", _NO_CLOSURE)
_UNCALLED = Unjudged("its step did not call the closure", _NO_CLOSURE)
_CALLED_AGAIN = Unjudged(
    "its step calls the closure more than once",
    "audit the optimizer that it wraps, if there is one",
)
_HELD_TWICE = Unjudged("the optimizer holds it twice", "list a tied parameter only once")
_REWRITTEN = Unjudged(
    "its gradient was not cleared before a backward pass, and was then rewritten",
    "call zero_grad() between steps; if the old gradient is discarded, pass ignore='zero_grad'",
)
_UNCLEARED_CAUSES = (
    "zero_grad() is not called between steps, or misses this parameter",
    "if gradients are meant to add up over steps, pass ignore='zero_grad'",
)


class TorchAudit(Audit):
    """`optimizers` has each with its rule, if that is given, and its names."""

    def __init__(
        self,
        optimizers: Sequence[tuple[Any, Rule | None, Names]],
        settings: Settings,
        model: Any,
        ignored: Collection[str],
    ) -> None:
        if not isinstance(model, torch.nn.Module | None):
            raise UsageError(f"model must be a torch module, not {type(model).__name__}")
        if is_capturing():  # probing takes steps of its own
            raise UsageError("attach the audit before the capture of a CUDA graph begins")
        self._held = _Parameters([each for each, _, _ in optimizers], model)
        stepping = self._held.stepping
        super().__init__(" and ".join(type(each).__name__ for each in stepping), settings)
        readings = [
            None
            if rule is None and isinstance(each, torch.optim.LBFGS)
            else or_reason(TorchReading, each, rule, names, ignored, settings.profile)
            for each, (_, rule, names) in zip(stepping, optimizers, strict=True)
        ]
        compares = (self._auditor.world_size or 1) > 1 and "replicas" not in ignored
        self._copies = Replicas(self._held.by_name()) if compares else None
        self._last_held: Held = {}
        for each, reading in zip(stepping, readings, strict=True):
            hooks = (
                _Hooks(self._auditor, each, reading, self._held, self._copies, ignored)
                if reading
                else _LbfgsHooks(self._auditor, each, self._held)
            )
            self._detach.append(hooks.remove)

    def close(self) -> None:
        """What the ranks do with their parameters afterwards is not the audit's concern."""
        self._last_held, self._copies = self._replicas(), None
        super().close()

    def _replicas(self) -> Held:
        if self._copies:
            with self._auditor.guarded():
                return self._copies.held(self._held.by_name())
        return self._last_held


class _Parameters:
    """Those of all the optimizers and of the model, which may change from step to step."""

    def __init__(self, optimizers: Sequence[Any], model: Any) -> None:
        self.stepping, self.model = list(map(_stepping, optimizers)), model
        self._optimizers = list({id(x): x for x in (*optimizers, *self.stepping)}.values())

    def names(self) -> dict[int, str]:
        """By the model's name, or the group's, or else by its place as in a state dict."""
        given = {id(x): name for name, x in self._of_model()}
        names: dict[int, str] = {}
        taken = set(given.values())
        for group in (x for each in self._optimizers for x in each.param_groups):
            own = dict(enumerate(group.get("param_names", ())))
            for at, key in enumerate(map(id, group["params"])):
                if key not in names:
                    name = own[at] if at in own and own[at] not in taken else f"param {len(names)}"
                    taken.add(names.setdefault(key, given.get(key, str(name))))
        return names

    def by_name(self) -> dict[str, Any]:
        names = self.names()
        held = {names[id(x)]: x for each in self._optimizers for x in _params(each)}
        return dict(self._of_model()) | held

    def names_of(self, optimizer: Any) -> list[str]:
        names = self.names()
        return [names[id(each)] for each in _params(optimizer)]

    def roles(self, optimizer: Any) -> Iterator[tuple[str, Any, Role]]:
        """Those that another optimizer or another rank steps are left to that one."""
        mine = set(map(id, _params(optimizer)))
        anyones = {id(x) for each in self._optimizers for x in _params(each)}
        for name, param in self._of_model():
            if id(param) not in anyones and param.requires_grad:
                yield name, param, "loose"
            elif id(param) in mine or id(param) not in anyones:
                with suppress(Unjudged):
                    yield name, local(param, "it", param), "held" if id(param) in mine else "frozen"

    def _of_model(self) -> Any:
        return () if self.model is None else self.model.named_parameters()


class _Hooks:
    """Follows the steps of one optimizer."""

    def __init__(
        self,
        auditor: Auditor,
        optimizer: Any,
        reading: TorchReading | Unjudged,
        held: _Parameters,
        replicas: Replicas | None,
        ignored: Collection[str],
    ) -> None:
        self._auditor, self._optimizer, self._reading = auditor, optimizer, reading
        self._held, self._replicas = held, replicas
        roles = None if held.model is None else partial(held.roles, optimizer)
        self._course = Course(auditor, partial(held.names_of, optimizer), roles)
        self._clearing = None if "zero_grad" in ignored else Clearing(auditor.guarded)
        if self._clearing:
            self._clearing.watch(_params(optimizer))
        self._uncleared: tuple[list[Any], list[Any]] = [], []
        self._names: dict[int, str] = {}
        self._closure_calls: int | None = None
        self._objection: Unjudged | None = None
        self._has_overflowed = False
        # A compiled step must call the hooks, and not trace them.
        untraced: Any = torch.compiler.disable
        self._before, self._after_closure = untraced(self._on_arguments), untraced(self._on_closure)
        self._first = optimizer.register_step_pre_hook(untraced(self._pre_hook))
        self._last = optimizer.register_step_post_hook(untraced(self._post_hook))
        optimizer._optimizer_step_post_hooks.move_to_end(self._last.id, last=False)

    def remove(self) -> None:
        self._first.remove()
        self._last.remove()
        if self._clearing:
            self._clearing.close()

    def _pre_hook(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A later hook may still clip the gradients, so the copies are taken after the last."""
        if self._is_nested():
            return None
        hooks = optimizer._optimizer_step_pre_hooks
        if (last := next(reversed(hooks))) == self._first.id:
            return self._before(args, kwargs)
        theirs = hooks[last]

        def both(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            hooks[last] = theirs
            return self._before(*(theirs(optimizer, args, kwargs) or (args, kwargs)))

        hooks[last] = both
        return None

    def _on_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        closure = args[1] if args[1:] else kwargs.get("closure")
        others = [*args[2:], *(x for name, x in kwargs.items() if name != "closure")]
        self._closure_calls, self._objection = None, None
        self._uncleared = [], []
        if is_capturing():
            self._course.skip_captured()
            return args, kwargs
        if any(each is not None for each in others) or not (closure is None or callable(closure)):
            self._objection = _OTHER_ARGUMENTS
        elif closure is not None and self._auditor.recorder:
            self._closure_calls, watched = 0, partial(self._call_closure, closure)
            if args[1:]:
                return (args[0], watched, *args[2:]), kwargs
            return args, {**kwargs, "closure": watched}
        self._course.begin(self._views_before)
        return args, kwargs

    def _call_closure(self, closure: Any, *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._after_closure()
        return loss

    def _on_closure(self) -> None:
        self._closure_calls = (self._closure_calls or 0) + 1
        if self._closure_calls > 1:
            self._objection = _CALLED_AGAIN
        if self._closure_calls <= 2:
            self._course.begin(self._views_before)

    def _post_hook(self, *_: Any) -> None:
        if self._is_nested():
            return
        if self._closure_calls == 0:
            self._objection = _UNCALLED
            self._course.begin(self._views_before)
        self._course.end(partial(self._views, False), self._has_overflowed)
        if not self._clearing:
            return
        with self._auditor.guarded():
            self._tell_uncleared()
            is_watched = self._course.is_due and not is_capturing()
            self._clearing.mark(_params(self._optimizer) if is_watched else [])

    def _tell_uncleared(self) -> None:
        (sure, possible), self._uncleared = self._uncleared, ([], [])
        findings = self._auditor.findings
        if sure and not findings.failures:
            more = f", and nor were those of {len(sure) - 1:,} more of the tensors"
            bad = BadStep(
                step=self._course.steps,
                tensor=self._names[id(sure[0])],
                problem="its gradient was not cleared since the last step" + more * (len(sure) > 1),
                causes=_UNCLEARED_CAUSES,
                rank=self._auditor.rank,
            )
            findings.fail(bad)
        elif (self._auditor.world_size or 1) > 1:  # where the rewriting is most often an average
            for each in possible:
                findings.skip(self._names[id(each)], _REWRITTEN, self._course.steps)
        elif possible:
            note = (
                f"the gradient of {self._names[id(possible[0])]} was not cleared before a backward "
                "pass, and was then rewritten; if the new one is made from it, call zero_grad()"
            )
            findings.notes += [note] * (note not in findings.notes)

    def _is_nested(self) -> bool:
        """A subclass's step may call its base's, and then torch runs the hooks for both."""
        frame, depth = inspect.currentframe(), 0
        while frame:
            depth += frame.f_code is _HOOKED_STEP and frame.f_locals["self"] is self._optimizer
            frame = frame.f_back
        return depth > 1

    def _views_before(self) -> Views:
        found_inf = getattr(self._optimizer, "found_inf", None)
        self._has_overflowed = found_inf is not None and bool(found_inf)
        self._names = self._held.names()
        if self._clearing:
            self._uncleared = self._clearing.uncleared()
        if self._replicas and not self._course.steps:
            params = _params(self._optimizer)
            self._replicas.note_gradients({self._names[id(each)]: each for each in params})
        return self._views(not self._has_overflowed)

    def _views(self, with_gradients: bool) -> Views:
        """Of the tensors that it held before the step."""
        views: dict[str, View | Unjudged] = {}
        for group in self._optimizer.param_groups:
            terms = or_reason(self._terms, group)
            if isinstance(terms, Terms) and isinstance(self._reading, TorchReading):
                found: Any = self._reading.views(terms, group, with_gradients)
            else:
                found = [terms] * len(group["params"])
            for param, view in zip(group["params"], found, strict=True):
                if (name := self._names.get(id(param))) is not None:
                    views[name] = _HELD_TWICE if name in views else view
        return views

    def _terms(self, group: Mapping[str, Any]) -> Terms | Unjudged:
        if self._objection:
            return self._objection
        if isinstance(self._reading, Unjudged):
            return self._reading
        terms = self._reading.terms(group)
        if self._closure_calls and terms.rule.switches.get("holds") == "x":
            return Unjudged(
                "its step moves the parameters before it calls the closure", _NO_CLOSURE
            )
        return terms


class _LbfgsHooks:
    """Follows the calls of an L-BFGS, whose parameters are one vector."""

    def __init__(self, auditor: Auditor, optimizer: Any, held: _Parameters) -> None:
        self._auditor, self._optimizer, self._held = auditor, optimizer, held
        roles = None if held.model is None else partial(held.roles, optimizer)
        self._course, self._call = (
            Course(auditor, partial(held.names_of, optimizer), roles),
            cast(Any, None),
        )
        self._handles = (
            optimizer.register_step_pre_hook(self._pre_hook),
            optimizer.register_step_post_hook(self._post_hook),
        )

    def remove(self) -> None:
        for each in self._handles:
            each.remove()

    def _pre_hook(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure, self._call = args[1] if args[1:] else kwargs.get("closure"), None
        self._course.begin(dict)
        if not (self._course.is_due and callable(closure)):
            return None
        with self._auditor.guarded():
            self._call = or_reason(self._new_call)

        def watched() -> Any:
            loss = closure()
            with self._auditor.guarded():
                if isinstance(self._call, LbfgsCall):
                    self._call.note(loss)
            return loss

        return (args[0], watched), {}

    def _new_call(self) -> LbfgsCall:
        params = _params(self._optimizer)
        formats = {hardware_format(local(each, "it", each)) for each in params}
        if len(formats) > 1 or not (format := formats.pop()):
            raise Unjudged("its parameters are not real numbers of one dtype", "use one dtype")
        assumed = resolve_profile(self._auditor.settings.profile, format)
        return LbfgsCall(params, self._optimizer.state[params[0]], assumed)

    def _post_hook(self, *_: Any) -> None:
        self._course.end(dict)
        call, self._call = self._call, None
        with self._auditor.guarded():
            if call and self._auditor.recorder:
                group = self._optimizer.param_groups[0]
                options = LBFGS.resolve({name: group[name] for name in LBFGS.options})
                self._auditor.findings.judge_call(
                    call, options, self._held.names_of(self._optimizer), self._course.steps
                )


def _params(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _stepping(optimizer: Any) -> Any:
    """The optimizer that takes this rank's steps."""
    module = sys.modules.get("torch.distributed.optim")
    if module and isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ())):
        if not isinstance(inner := getattr(optimizer, "optim", None), torch.optim.Optimizer):
            raise UsageError("with overlap_with_ddp, no step is called that could be audited")
        return inner
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        name = type(optimizer).__name__
        raise UsageError(f"{name} has no step hooks; pass the torch optimizer that it wraps")
    return optimizer

"""Runs a target on a few short cases and keeps its parameters, for any rule to be held against."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.inputs import actions
from truestep.adapters.inputs.cases import Step, StepCase, Tensor
from truestep.adapters.inputs.edge_cases import FALL_AND_RISE
from truestep.adapters.inputs.space import Space
from truestep.core.formats import Format
from truestep.core.options import Options
from truestep.judge.arrays import Array, same_values
from truestep.judge.failure import Refusal, require_form
from truestep.spec.optim.option_values import dyadic
from truestep.spec.optim.rule import RANKED_SHAPES

PERIOD = 5
_STEPS = (*FALL_AND_RISE[:2], replace(FALL_AND_RISE[2], rate=1.0), Step(seed=3, rate=0.1))


@dataclass(frozen=True)
class Taken:
    """One call of the optimizer. `grads` lacks the tensors that had no gradient."""

    options: Options
    before: list[Array]
    grads: Mapping[int, Array]
    after: list[Array]


Recording = list[Taken]


def record(target: OptimizerTarget, case: StepCase, format: Format) -> Recording:
    """Raises Failure or Refusal."""
    rule, options, taken = target.binding.rule, case.groups[0], []
    start = actions.start_of(case, rule, format)
    before = [each.array.copy() for each in start.params]
    run = target.start(start)
    for action in actions.actions_of(case, rule, format):
        if isinstance(action, actions.SetRate):
            run.set_rate(action.rate)
            options = {**options, "lr": action.rate}
        elif isinstance(action, actions.TakeStep):
            grads = {at: x.array.copy() for at, x in enumerate(action.grads) if x is not None}
            run.step(action.grads)
            after = [each.copy() for each in run.params()]
            for old, new in zip(before, after, strict=True):
                require_form("param", new, old.shape, old)
            taken.append(Taken(options, before, grads, after))
            before = after
    return taken


def record_probes(target: OptimizerTarget, space: Space, format: Format) -> list[Recording]:
    """Raises Refusal if it takes none of the cases."""
    recordings, refusal = [], None
    for case in {repr(each): each for each in map(space.fit, _probes(space))}.values():
        try:
            recordings.append(record(target, case, format))
        except Refusal as error:
            refusal = error
    if refusal and not recordings:
        raise refusal
    return recordings


def _case(options: Options, values: str = "small") -> StepCase:
    return StepCase((options,), (Tensor((PERIOD,)),), _STEPS, values, period=PERIOD)


def _settings(space: Space) -> list[Options]:
    """Every term at once, and then with each flag."""
    base = dyadic(space.rule)
    flags = [name for name in space.varied if isinstance(base[name], bool)]
    return [space.options(each) for each in (base, *({**base, name: True} for name in flags))]


def _probes(space: Space) -> Iterator[StepCase]:
    first, *flagged = _settings(space)
    yield from map(_case, (first, *flagged))
    defaults = space.rule.options.defaults
    yield _case({**first, **{name: x for name, x in defaults.items() if x == 0}})
    # These show an option that is built in, such as ε, which the others would hide.
    yield from (_case(defaults, each) for each in ("zero_param", "near_eps"))
    yield _case({**defaults, "lr": first["lr"]}, "normal")
    late = (replace(_STEPS[0], absent=frozenset({1})), *_STEPS[1:3])
    yield replace(_case(first), tensors=(Tensor((1,)), Tensor((PERIOD,), seed=1)), steps=late)
    # Some optimizers treat matrices or kernels apart, and no rule here does.
    yield replace(_case(first), tensors=(Tensor((2, 2)), Tensor((2, 1, 2, 1))), steps=_STEPS[:2])


def same_results(first: Recording, second: Recording) -> bool:
    pairs = zip(first, second, strict=True)
    return all(all(map(same_values, old.after, new.after)) for old, new in pairs)


def ignored_options(
    target: OptimizerTarget, space: Space, format: Format, names: Iterable[str]
) -> list[str]:
    """Those of `names` that it takes, and whose value changes no bit of any result."""
    known: dict[str, Recording | None] = {}

    def result(case: StepCase, options: Options) -> Recording | None:
        if (key := repr(fitted := space.fit(replace(case, groups=(options,))))) not in known:
            try:
                known[key] = record(target, fitted, format)
            except Refusal:
                known[key] = None
        return known[key]

    def comparisons(name: str, case: StepCase) -> Iterator[bool]:
        for base in _settings(space):
            for other in ({**base, name: x} for x in space.varied.get(name, ()) if x != base[name]):
                if not space.rule.options.conflict(other):
                    first, second = result(case, base), result(case, other)
                    if first is not None and second is not None:
                        yield same_results(first, second)

    def is_ignored(name: str) -> bool:
        # An option may act on some ranks only, or only now and then, as inside a sign.
        tensors = tuple(Tensor(x, seed=len(x)) for x in (*RANKED_SHAPES, (67,)))
        varied = replace(_case({}, "normal"), tensors=tensors, period=67)
        alike = (each for case in (_case({}), varied) for each in comparisons(name, case))
        return next(alike, False) and all(alike)

    return list(filter(is_ignored, names))

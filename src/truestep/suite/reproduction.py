"""A few lines that show an optimizer's failure without truestep."""

from dataclasses import replace
from itertools import islice

from truestep.adapters.inputs import actions
from truestep.adapters.inputs.cases import StepCase
from truestep.adapters.transcript import Script
from truestep.core.formats import Format
from truestep.judge.failure import Failure
from truestep.judge.findings import element_source, expectation_comment
from truestep.spec.optim.rule import Rule


def reproduce(script: Script, case: StepCase, rule: Rule, format: Format, failure: Failure) -> str:
    def lines_of(played: StepCase) -> list[str]:
        every = islice(actions.actions_of(played, rule, format), failure.actions)
        return [line for action in every for line in _lines(script, action)]

    lines = script.start(actions.start_of(case, rule, format))
    rounds, rest = divmod(failure.calls, len(case.steps))
    if case.window > 1:
        lines += lines_of(case)
    elif case.rounds > 1 and rounds:
        lines.append(f"for _ in range({rounds}):")
        lines += [f"    {each}" for each in lines_of(replace(case, rounds=1))]
        lines += lines_of(replace(case, rounds=1, steps=case.steps[:rest]))
    else:
        # A failure of loading comes before its step, so that step's actions are all needed.
        count = failure.calls + (
            failure.kind == "reload" or bool(failure.actions) or not failure.calls
        )
        lines += lines_of(replace(case, rounds=1, steps=case.steps[:count]))
    if failure.kind != "raised":
        shown = _shown(script, failure)
        own = case.tensors[failure.tensor or 0].format(format)
        lines.append(f"print({shown})  # {expectation_comment(failure, own)}")
    return "\n".join(lines)


def _lines(script: Script, action: actions.Action) -> list[str]:
    match action:
        case actions.TakeStep(grads):
            return script.step(grads)
        case actions.Inject():
            return script.inject(action)
        case actions.Reload():
            return script.reload()
        case actions.Switch(mode):
            return script.switch(mode)
        case actions.SetRate(rate):
            return script.set_rate(rate)
        case actions.ZeroParams():
            return script.zero_params()


def _shown(script: Script, failure: Failure) -> str:
    tensor = failure.tensor or 0
    if failure.violation is None:
        return f"repr(params[{tensor}]), {script.state(tensor, None)}"
    name = failure.violation.output
    return element_source(
        f"params[{tensor}]" if name == "param" else script.state(tensor, name), failure
    )

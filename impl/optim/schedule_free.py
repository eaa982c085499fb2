"""Schedule-Free SGD and AdamW (Defazio and others, "The Road Less Scheduled"), and cortex_rust's.

Of the average x, the iterate z and the point y = (1 − β)z + βx, only z is a buffer. The parameter
holds x in eval mode and y in train mode, and the other follows from it and z. The constants come
from a group's running values and its options, and not from a tensor's own count.
"""

import math
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Never

from truestep.core.errors import UsageError, unknown
from truestep.core.formats import Format
from truestep.core.options import Option, Options
from truestep.impl.holding import arithmetic_for
from truestep.impl.numbers import Array
from truestep.impl.optim.arguments import Params, field, read_count, read_exact, read_real
from truestep.impl.optim.engines import Batch, Engine
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.optimizer import Evaluate, Gradients, passed_on
from truestep.impl.optim.rule import Buffers, Move, Rule, options_of, with_decay
from truestep.impl.optim.slots import Slot
from truestep.impl.optim.stepping import Step
from truestep.impl.tracing import Constants, Scalar, State, sqrt, trace

Running = dict[str, Any]

_MODES = ("train", "eval")
_COUNT = Option("count", None)


def interpolation(options: Options) -> float:
    """β, which SGD calls its momentum."""
    beta: float = options["momentum"] if "momentum" in options else options["betas"][0]
    return beta


def _conflict(options: Options) -> str | None:
    name = "momentum" if "momentum" in options else "the first of betas"
    return None if 0 < interpolation(options) < 1 else f"{name} must be above 0 and below 1"


def weight_to(mode: str, options: Options) -> float:
    """The w with which p + w·(z − p) is the parameter in `mode`, from the other one."""
    beta = interpolation(options)
    return 1 - beta if mode == "train" else (beta - 1) / beta


def warmed_rate(options: Options, step: int) -> float:
    rate: float = options["lr"]
    return rate * (step / options["warmup_steps"]) if step < options["warmup_steps"] else rate


def _towards(param: Scalar, z: Scalar, state: State, *, weight: Scalar) -> Scalar:
    return param + weight * (z - param)


@cache
def _switch_kernel(engine: Engine, format: Format, state_format: Format) -> Any:
    """z takes the gradient's place, since it is only read."""
    program = trace(_towards, {"weight": 0.0}, (), ())
    return engine.kernel(program, [format, state_format], arithmetic_for(format, state_format))


class Averaging(FirstOrder):
    """It starts in eval mode. A group's running values advance on every step."""

    _start: ClassVar[Running] = {"step": 0, "weight_sum": 0.0, "lr_max": 0.0}
    _remedy: ClassVar[str] = "train()"

    def __init__(self, params: Params, **options: Any) -> None:
        super().__init__(params, **options)
        self._mode = "eval"
        self._running = [self._start.copy() for _ in self._groups]

    def train(self) -> None:
        """Moves the parameters to y, where gradients are taken. It is safe to repeat."""
        self._enter("train")

    def eval(self) -> None:
        """Moves the parameters to the average x. It is safe to repeat."""
        self._enter("eval")

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group, running in zip(saved["param_groups"], self._running, strict=True):
            group["running"] = running.copy()
        return saved | {"mode": self._mode}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        all_options = self._saved_options(state_dict, "running")
        running = [self._read_running(*each) for each in enumerate(state_dict["param_groups"])]
        mode = field(state_dict, "mode", "the state dict")
        if not isinstance(mode, str) or mode not in _MODES:
            raise unknown("mode", mode, _MODES)
        self._load_with(state_dict, all_options)
        self._running, self._mode = running, mode

    def _numbers_of(self, group: int, slot: Slot) -> Mapping[str, Any]:
        return self._running[group]

    def _read_running(self, number: int, group: object) -> Running:
        saved = field(group, "running", f"saved group {number}")
        what = f"'running' of saved group {number}"
        real = read_exact if self._wide_format else read_real
        readers = {name: read_count if name == "step" else real for name in self._start}
        running = {
            x: read(field(saved, x, what), f"{x!r} in {what}") for x, read in readers.items()
        }
        for name in saved.keys() - running.keys():
            raise unknown("running value", name, running)
        return running

    def _step_through(self, evaluate: Evaluate) -> Any:
        self._require_train_mode()
        return super()._step_through(evaluate)

    def _repeats(self, step: Step, settings: Sequence[Options]) -> bool:
        return False  # the weight of the average moves on

    def _step_with(self, grads: Gradients) -> None:
        self._require_train_mode()
        settings = [
            {**group.options, **self._precise(self._advance)(group.options, running)}
            for group, running in zip(self._groups, self._running, strict=True)
        ]
        step = self._prepare(grads, settings)
        after = self._after_step(step.slots)
        self._running = [{name: each[name] for name in self._start} for each in settings]
        try:
            step.take()
        finally:  # an interrupt is delivered between the two
            if after:
                self._mode = "eval"
                after.run()

    def _after_step(self, stepped: Sequence[Slot]) -> Batch | None:
        """Where a step ends in eval mode, what brings the other parameters there."""
        return None

    def _advance(self, options: Options, running: Running) -> Running:
        """A group's running values after the next step, with that step's rate and weight."""
        step = running["step"] + 1
        rate = warmed_rate(options, step)
        lr_max = max(rate, running["lr_max"])
        try:
            weight = step ** options["r"] * lr_max ** options["weight_lr_power"]
        except OverflowError:
            weight = math.inf
        if (total := running["weight_sum"] + weight) > sys.float_info.max:
            raise UsageError("the averaging weights overflow; lower r, weight_lr_power or lr")
        share = weight / total if total else 0.0
        numbers = {"weight_sum": total, "lr_max": lr_max, "rate": rate, "share": share}
        return {"step": int(step), **numbers}

    def _require_train_mode(self) -> None:
        if self._mode != "train":
            raise UsageError(
                f"{self.rule} is in eval mode; call {self._remedy} before taking the gradients"
            )

    def _enter(self, mode: str) -> None:
        if mode != self._mode:
            switch = self._switch(mode, ())
            self._mode = mode
            switch.run()

    def _switch(self, mode: str, spared: Collection[Slot]) -> Batch:
        """What moves the parameters to `mode`. One that has no z yet is the same in both."""
        engine = self._engine()
        batch = engine.batch()
        iterates: list[Array] = []
        for group, slots in zip(self._groups, self._members, strict=True):
            weight = self._precise(weight_to)(mode, group.options)
            calls: dict[Any, int] = {}
            for slot in slots:
                if "z" in slot.buffers and slot not in spared:
                    slot.check_param()
                    kernel = _switch_kernel(engine, slot.format, slot.state_format)
                    if kernel not in calls:
                        calls[kernel] = batch.add_call(kernel, [weight])
                    batch.add(calls[kernel], slot.param, (), slot.index)
                    iterates.append(slot.buffers["z"])
        batch.seal()
        batch.set_gradients(iterates)
        return batch


def sgd_buffers(options: Options) -> Buffers:
    return {"z": None}


def adamw_buffers(options: Options) -> Buffers:
    return {"z": None, "exp_avg_sq": 0.0}


def sgd_constants(options: Options, step: int) -> Constants:
    rate, share, beta = options["rate"], options["share"], interpolation(options)
    return {
        "weight_decay": options["weight_decay"] or None,
        "rate": rate,
        "share": share,
        "y_rate": rate * (1 - beta + beta * share),  # η(1 − β(1 − c)), with nothing to cancel
    }


def adamw_constants(options: Options, step: int) -> Constants:
    beta2 = options["betas"][1]
    return {
        **sgd_constants(options, step),
        "beta2": beta2,
        "gain2": 1 - beta2,
        "root_scale": (1 - beta2 ** options["step"]) ** -0.5,
        "eps": options["eps"],
    }


def sgd_update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    weight_decay: Scalar | None,
    rate: Scalar,
    share: Scalar,
    y_rate: Scalar,
) -> Move:
    direction = with_decay(param, grad, weight_decay)
    z = state.get("z", param)
    state["z"] = z - rate * direction
    pull, amount = share * (z - param), y_rate * direction
    return Move(param + pull - amount, pull - amount)


def adamw_update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    beta2: Scalar,
    gain2: Scalar,
    root_scale: Scalar,
    eps: Scalar,
    **shared: Scalar,
) -> Move:
    square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + gain2 * grad * grad
    return sgd_update(param, grad / (sqrt(square) * root_scale + eps), state, **shared)


class ScheduleFreeSGD(Averaging):
    """u = g + λy;  z ← z − ηₜu;  x ← (1 − cₜ)x + cₜz;  y = (1 − β)z + βx, where g is taken.

    ηₜ = η·min(1, t/warmup_steps). cₜ = wₜ/Σw, with wₜ = tʳ·(the greatest ηₜ yet)^weight_lr_power.
    Call `train()` before stepping, and `eval()` before using the parameters.
    """

    rule = "schedule_free_sgd"

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(
        options_of(rule, __init__, _conflict, warmup_steps=_COUNT),
        ("z",),
        sgd_buffers,
        sgd_constants,
        sgd_update,
    )


class ScheduleFreeAdamW(Averaging):
    """v ← β₂v + (1 − β₂)g², then `ScheduleFreeSGD`'s step with u = g/(√(v/(1 − β₂ᵗ)) + ε) + λy."""

    rule = "schedule_free_adamw"

    def __init__(
        self,
        params: Params,
        lr: float = 0.0025,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(
        options_of(rule, __init__, _conflict, warmup_steps=_COUNT),
        ("z", "exp_avg_sq"),
        adamw_buffers,
        adamw_constants,
        adamw_update,
    )


def cortex_constants(options: Options, step: int) -> Constants:
    return {
        "weight_decay": options["weight_decay"] or None,
        "rate": warmed_rate(options, options["step"]),
        "share": 1 / (options["step"] + 1),
        "to_x": weight_to("eval", options),
    }


def cortex_update(
    param: Scalar,
    grad: Scalar,
    state: State,
    *,
    weight_decay: Scalar | None,
    rate: Scalar,
    share: Scalar,
    to_x: Scalar,
) -> Move:
    direction = with_decay(param, grad, weight_decay)
    z = state.get("z", param)
    back = to_x * (z - param)
    x = param + back
    z = state["z"] = z - rate * direction
    pull = share * (z - x)
    return Move(x + pull, back + pull)


class CortexScheduleFreeSGD(Averaging):
    """z ← z − ηₜ(g + λy);  x ← (1 − c)x + cz, with c = 1/(t + 1).

    The parameters hold x between steps. Call `pre_step()` before taking each step's gradients.
    """

    rule = "schedule_free_sgd@cortex"
    _start: ClassVar[Running] = {"step": 0}
    _remedy = "pre_step()"

    def __init__(
        self,
        params: Params,
        lr: float = 0.0025,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        format: object = None,
        state_dtype: object = None,
        rounding: str = "nearest",
        seed: int = 0,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))

    _definition = Rule(
        options_of(rule, __init__, _conflict, warmup_steps=_COUNT),
        ("z",),
        sgd_buffers,
        cortex_constants,
        cortex_update,
    )

    def pre_step(self) -> None:
        """Moves the parameters to y = (1 − β)z + βx. It is safe to repeat."""
        self.train()

    def _advance(self, options: Options, running: Running) -> Running:
        return {"step": int(running["step"]) + 1}

    def _after_step(self, stepped: Sequence[Slot]) -> Batch:
        return self._switch("eval", set(stepped))

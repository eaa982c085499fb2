"""L-BFGS, as libtorch has it."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Never

import numpy as np

from truestep.core import options as declared
from truestep.core.errors import UsageError
from truestep.impl.numbers import Array
from truestep.impl.optim.checks import field
from truestep.impl.optim.groups import Params
from truestep.impl.optim.history import History, read_history, save_history
from truestep.impl.optim.iterating import Run
from truestep.impl.optim.optimizer import Evaluate, Optimizer, passed_on
from truestep.impl.optim.slots import Slot
from truestep.impl.optim.vectors import Space


class LBFGS(Optimizer):
    """Up to `max_iter` quasi-Newton iterations in each `step(closure)`, on one group of parameters.

    It accepts no trial point whose loss or gradient is not finite. `stop_reason` says why the last
    step ended: "tolerance_grad", "tolerance_change", "no_descent", "line_search", "not_finite",
    "max_iter" or "max_eval". It is None until a step has ended without an exception.
    """

    rule = "lbfgs"
    _declared = declared.LBFGS
    _keeps_options_exact = True

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        *,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        format: object = None,
        **unknown: Never,
    ) -> None:
        super().__init__(**passed_on(locals()))
        if len(self._groups) > 1:
            raise UsageError("lbfgs treats its parameters as one vector, so it takes one group")
        self._space = Space(self._slots)
        self._history = History()
        self.stop_reason: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"state": save_history(self._history)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        (options,) = self._saved_options(state_dict)
        self._history = read_history(field(state_dict, "state", "the state dict"), self._space)
        self._groups[0].options, self.stop_reason = options, None

    def _step_through(self, evaluate: Evaluate) -> Any:
        users_settings: Any = np.geterr()

        def checked() -> tuple[Any, list[Array | None]]:
            with np.errstate(**users_settings):
                loss, grads = evaluate()
            pairs = zip(self._slots, self._one_for_each(grads), strict=True)
            check = partial(Slot.checked_gradient, any_format=self._format is not None)
            return loss, [x if x is None else check(slot, x) for slot, x in pairs]

        for slot in self._slots:
            slot.check_param()
        with np.errstate(all="ignore"), self._device.current():
            run = Run(self._space, self._groups[0].options, self._history, checked)
            self.stop_reason = None
            try:
                self.stop_reason = run.iterate()
            finally:
                self._history = run.history
                self._space.write(run.x)
        return run.first_loss

"""What a module's class and an instance have in common: its tensors are replaced for each call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any

import numpy as np

from truestep.adapters.forms import INTEGER
from truestep.adapters.limits import Limits
from truestep.adapters.op_request import OpRequest
from truestep.adapters.origin import Origin
from truestep.adapters.probing import plain_arrays, plain_case
from truestep.adapters.signatures import signature_of
from truestep.adapters.users.arguments import (
    Arguments,
    bind_arguments,
)
from truestep.adapters.users.callee import Callee
from truestep.adapters.users.conventions import Convention
from truestep.adapters.users.frameworks import Framework
from truestep.adapters.users.names import match
from truestep.adapters.watching import Phase, timed
from truestep.adapters.written_op import Site, site_of
from truestep.core.errors import UsageError, summarize
from truestep.core.shapes import Shape
from truestep.core.signatures import Input

_HELD = ("weight", "bias", "running_mean", "running_var")


class ModuleCallee(Callee):
    def __init__(
        self, origin: Origin, request: OpRequest, convention: Convention, framework: Framework
    ) -> None:
        super().__init__(origin, request, convention)
        self.library, self._framework = framework.library, framework
        self.scope.run(*framework.lines)
        self._tensors: dict[str, str] = {}  # the module's name for each input that it holds

    @property
    def names(self) -> dict[str, str]:
        return super().names | self._tensors

    def _module(self, site: Site) -> str:
        """Source text for the module, in the format and the mode of this call."""
        raise NotImplementedError

    def expression(self, site: Site) -> str:
        # In training there are no statistics to give, and the module updates its own.
        held = {theirs: ours for ours, theirs in self._tensors.items() if site.inputs[ours]}
        positional, named = self.bound[0].texts(self._values_of(site), self.scope)
        return self._framework.call(self._module(site), held, positional, named)

    def _plain_site(self) -> Site:
        limits = replace(self.request.limits, forms={"normalized_shape": (INTEGER,)})
        case = limits.fit(self.op, plain_case(self.op))
        if case is None:
            raise UsageError(limits.why_nothing_fits(self.op))
        return site_of(self.op, plain_arrays(self.op, case, np.float32)[0], None, case.attributes)

    def _bind_module(self, module: Any) -> dict[str, Shape]:
        """Binds its tensors, and gives their shapes as the op has them."""
        shapes, parameters = self._framework.held(
            module, self.scope, lambda function: self._call_plainly(function, module)
        )
        inputs = [] if self.op.takes_list else [x.name for x in self.op.inputs[1:]]
        self._tensors = match(dict.fromkeys(inputs, shapes), self.request.renames)
        left = [name for name in parameters if name not in self._tensors.values()]
        free = [name for name in ("weight", "bias") if name in inputs and name not in self._tensors]
        self._tensors |= dict(zip(free, left, strict=False))
        # torch's losses keep their class weights in a buffer.
        left = [x for x in shapes if x in (*parameters, "weight", "pos_weight")]
        for name in (x for x in left if x not in self._tensors.values()):
            raise UsageError(
                f"{self.origin.name} holds {name!r}, which {self.op.name} does not take"
            )
        return {x: self.convention.our_shape(x, shapes[y]) for x, y in self._tensors.items()}

    def _forward(self, module: Any, inputs: Sequence[Input] | None = None) -> Arguments:
        signature = signature_of(getattr(module, self._framework.forward, module)) or []
        passed = inputs or [each for each in self.op.inputs if each.name not in self._tensors]
        return bind_arguments([x for x in signature if self._is_open(x)], self.request, passed)

    def _is_open(self, parameter: Parameter) -> bool:
        """Whether the call should be given this, rather than leave it to the module."""
        return True

    def _call_plainly(self, function: Callable[..., Any], module: Any) -> Any:
        site = self._plain_site()
        arguments = self._forward(module, [x for x in self.op.inputs if x.name not in _HELD])
        arrays = {name: x.array for name, x in self.convention.their_site(site).present.items()}
        text = arguments.write("function", self._values_of(site), self.scope)
        call = self.scope.function(["function", *arrays], text)
        try:
            with timed(Phase.CALL):
                return call(function, *arrays.values())
        except Exception as error:
            raise UsageError(
                f"{self.origin.name} raised {summarize(error)} on a plain input of {self.op.name}"
            ) from error

    def _with_tensors(self, limits: Limits) -> Limits:
        always = {x.name for x in self.op.inputs if x.role == "real" and x.name in self._tensors}
        return replace(limits, required=limits.required | always)

    def _is_mapped(self, name: str) -> bool:
        return name in self._tensors or super()._is_mapped(name)

"""A user's module, as a class or an instance. Its tensors are replaced for each call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np

from truestep.adapters.binding import require_complete, signature_of
from truestep.adapters.libraries import ModuleKind, Texts
from truestep.adapters.limits import INTEGER, MOST_WORK, Limits
from truestep.adapters.loading import Origin
from truestep.adapters.op_calls import (
    CallSite,
    OpRequest,
    plain_arrays,
    plain_case,
    plain_value,
    site_of,
)
from truestep.adapters.transcript import call_source, literal
from truestep.adapters.users.arguments import (
    OpArguments,
    as_meant,
    bind_op_arguments,
    match,
    spellings,
)
from truestep.adapters.users.callee import Callee, first_bound
from truestep.adapters.users.conventions import TORCH, Convention
from truestep.adapters.watching import Phase, timed
from truestep.core import families
from truestep.core.errors import UsageError, summarize
from truestep.core.shapes import Shape
from truestep.core.signatures import Input
from truestep.judge.failure import Refusal

_HELD = ("weight", "bias", "running_mean", "running_var")
_COPIED = (
    "import copy",
    "def copied(module, **attributes):\n"
    "    module = copy.deepcopy(module)\n"
    "    vars(module).update(attributes)\n"
    "    return module",
)


class ModuleCallee(Callee):
    def __init__(
        self, origin: Origin, request: OpRequest, convention: Convention, kind: ModuleKind
    ) -> None:
        super().__init__(origin, request, convention)
        self.library, self._kind = kind.library, kind
        self.scope.include(*kind.lines)
        self._tensors: dict[str, str] = {}  # the module's name for each input that it holds

    @property
    def names(self) -> dict[str, str]:
        return super().names | self._tensors

    def _module(self, site: CallSite) -> str:
        """Source text for the module, in the format and the mode of this call."""
        raise NotImplementedError

    def expression(self, site: CallSite) -> str:
        # In training there are no statistics to give, and the module updates its own.
        held = {theirs: ours for ours, theirs in self._tensors.items() if site.inputs[ours]}
        positional, named = self.bound[0].texts(self._values_of(site), self.scope)
        return self._kind.call(self._module(site), held, positional, named)

    def _plain_site(self) -> CallSite:
        limits = replace(self.request.limits, forms={"normalized_shape": (INTEGER,)})
        case = limits.fit(self.op, plain_case(self.op))
        if case is None:
            raise UsageError(limits.why_nothing_fits(self.op))
        return site_of(self.op, plain_arrays(self.op, case, np.float32)[0], None, case.attributes)

    def _bind_module(self, module: Any) -> dict[str, Shape]:
        """Binds its tensors, and gives their shapes as the op has them."""
        shapes, parameters = self._kind.held(
            module, self.scope, lambda function: self._call_plainly(function, module)
        )
        # A buffer named `bias` or `mask` is how an attention keeps its causal mask.
        inputs = [x.name for x in self.op.inputs[1:] if not x.is_extra]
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

    def _forward(self, module: Any, inputs: Sequence[Input] | None = None) -> OpArguments:
        signature = signature_of(getattr(module, self._kind.forward, module)) or []
        passed = inputs or [each for each in self.op.inputs if each.name not in self._tensors]
        return bind_op_arguments([x for x in signature if self._is_open(x)], self.request, passed)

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


def _one_or_more(sizes: tuple[int, ...]) -> Any:
    return sizes if sizes[1:] else sizes[0]


def _sizes(site: CallSite, convention: Convention) -> dict[str, Any]:
    """What a constructor needs to know of the shapes, in the order of torch's modules."""
    shapes = site.shapes
    if axes := site.op.family.axes:  # those that an input after the first has
        known = axes.sizes([None, *shapes[1:]])
        return {name: known[name] for name in axes.names if name in known}
    match site.op.family.name:
        case "norm":
            return {"features": _one_or_more(families.normalized_shape(shapes, site.resolved))}
        case "batch_norm" | "group_norm":
            return {"features": shapes[0][1]}
        case "linear":
            return {"in_features": shapes[1][1], "out_features": shapes[1][0]}
        case "linear_cross_entropy":
            return {"in_features": shapes[1][1], "num_classes": shapes[1][0]}
        case "embedding":
            return {"num_embeddings": shapes[1][0], "embedding_dim": shapes[1][1]}
        case "convolution":
            filters, _, height, width = shapes[1]
            # Outside torch, one integer may ask for a convolution along one axis.
            kernel = height if height == width and convention is TORCH else (height, width)
            return {"in_channels": shapes[0][1], "out_channels": filters, "kernel_size": kernel}
    return {}


class ModuleClass(ModuleCallee):
    """Built anew for each call, with the sizes and the attributes of that call."""

    def __init__(
        self, origin: Origin, request: OpRequest, convention: Convention, kind: ModuleKind
    ) -> None:
        super().__init__(origin, request, convention, kind)
        site, self._signature = self._plain_site(), signature_of(origin.value) or []
        has_shape = any(each.name == "normalized_shape" for each in self._signature)
        sizes = [] if has_shape else list(_sizes(site, convention))
        # Sizes whose names do not tell may have the outputs first.
        orders = [sizes, sizes[1::-1] + sizes[2:]]
        module = first_bound(partial(self._built, site, each) for each in orders)
        self.bound = [self._forward(module), self._constructor]
        self.limits = self._with_tensors(self._settle({}, varied=kind.modes))

    def _built(self, site: CallSite, sizes: Sequence[str]) -> Any:
        others = [each for each in self._signature if each.name not in self._supplied(site)]
        self._constructor = bind_op_arguments(others, self.request, sizes=sizes)
        require_complete(self.origin.name, self._constructor, self.op.name)
        text = self._construction(site)
        try:
            with self._kind.building(), timed(Phase.CALL):
                module = self.scope.function([], text)()
        except Exception as error:
            raise UsageError(
                f"{text} raised {summarize(error)}; give other arguments with --set or --map, "
                "or an instance"
            ) from error
        for name, shape in self._bind_module(module).items():
            if shape != (wanted := site.present[name].array.shape):
                raise UsageError(
                    f"{text} holds {self._tensors[name]} in the shape {shape}, "
                    f"but {self.op.name} needs {wanted}"
                )
        return module

    def _supplied(self, site: CallSite) -> Texts:
        unset = [each for each in self._signature if each.name not in self.request.extra]
        return self._kind.supplied(unset, site.example.array.dtype.name, self.scope)

    def _is_open(self, parameter: Parameter) -> bool:
        is_built_in = parameter.name in self._constructor.names.values()
        return parameter.default is not None or not is_built_in

    def _construction(self, site: CallSite) -> str:
        values = self._values_of(site) | _sizes(site, self.convention)
        if "features" in values:
            values["normalized_shape"] = values["features"]
        positional, named = self._constructor.texts(values, self.scope)
        return call_source(self.name, positional, {**named, **self._supplied(site)})

    def _module(self, site: CallSite) -> str:
        dtype, training = site.example.array.dtype.name, site.attributes.get("training")
        return self._kind.converted(self._construction(site), dtype, training)


class ModuleInstance(ModuleCallee):
    """Each call is made on a copy. Its sizes, and the attributes that it shows, are held."""

    def __init__(
        self, origin: Origin, request: OpRequest, convention: Convention, kind: ModuleKind
    ) -> None:
        super().__init__(origin, request, convention, kind)
        self.scope.include(*_COPIED)
        module: Any = origin.value
        sizes = self._bind_module(module)
        self.bound = [self._forward(module)]
        self._shown = self._shown_attributes(vars(module))
        held = self._values(vars(module))
        # What the user set goes to the copy, as does what the module leaves open (eps=None).
        self._given = [x for x in self._shown if x in request.held or x not in held]
        limits = self._settle(held, varied=[*kind.modes, *self._shown])
        if self.op.family is families.NORM and sizes:
            limits = replace(limits, forms={})
        self.limits = replace(self._with_tensors(limits), sizes=sizes)
        if sizes and replace(self.limits, lengths={}).fit(self.op, plain_case(self.op)) is None:
            raise UsageError(
                f"{origin.name} holds {', '.join(f'{x} of shape {y}' for x, y in sizes.items())}, "
                f"which no case of {self.op.name} with up to {MOST_WORK} terms fits; "
                "give the class or a smaller instance"
            )

    def _shown_attributes(self, own: Mapping[str, Any]) -> dict[str, str]:
        passed = (*self.bound[0].names, *self._kind.modes)
        asked = {*self.request.held, *self.request.renames}
        ours = [name for name, x in self.op.attributes.items() if not x.is_extra or name in asked]
        found = {x: spellings(x, self.request.renames) for x in ours}
        found = {x: [each for each in names if each in own] for x, names in found.items()}
        return {x: names[0] for x, names in found.items() if names and x not in passed}

    def _values(self, own: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for name, theirs in self._shown.items():
            value = own[theirs]
            if name == "approximate" and isinstance(value, bool):
                value = "tanh" if value else "none"
            try:
                values[name] = plain_value(self.op, name, as_meant(theirs, value))
            except UsageError as error:
                if value is not None and name not in self.request.held:
                    raise UsageError(f"{self.origin.name}.{theirs} does not fit {error}") from None
        return values

    def _is_mapped(self, name: str) -> bool:
        return name in self._shown or super()._is_mapped(name)

    def _module(self, site: CallSite) -> str:
        dtype, only = site.example.array.dtype.name, self._kind.only_format(self.origin.value)
        if only not in (None, dtype):
            raise Refusal(f"{self.origin.name} was built for {only}")
        values, shown = self._values_of(site), self._shown
        given = {shown[x]: literal(as_meant(shown[x], values[x])) for x in self._given}
        copy = call_source("copied", [self.name], given)
        return self._kind.converted(copy, dtype, site.attributes.get("training"))

"""A module's class."""

from collections.abc import Sequence
from functools import partial
from inspect import Parameter
from typing import Any

from truestep.adapters.op_request import OpRequest
from truestep.adapters.origin import Origin
from truestep.adapters.scripts import call_source
from truestep.adapters.signatures import signature_of
from truestep.adapters.users.arguments import (
    bind_arguments,
    require_complete,
)
from truestep.adapters.users.callee import first_bound
from truestep.adapters.users.conventions import TORCH, Convention
from truestep.adapters.users.frameworks import Framework, Texts
from truestep.adapters.users.modules import ModuleCallee
from truestep.adapters.watching import Phase, timed
from truestep.adapters.written_op import Site
from truestep.core import families
from truestep.core.errors import UsageError, summarize


def _one_or_more(sizes: tuple[int, ...]) -> Any:
    return sizes if sizes[1:] else sizes[0]


def _sizes(site: Site, convention: Convention) -> dict[str, Any]:
    """What a constructor needs to know of the shapes, in the order of torch's modules."""
    shapes = site.shapes
    match site.op.family.name:
        case "norm":
            return {"features": _one_or_more(families.normalized_shape(shapes, site.resolved))}
        case "batch_norm":
            return {"features": shapes[0][1]}
        case "linear":
            return {"in_features": shapes[1][1], "out_features": shapes[1][0]}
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
        self, origin: Origin, request: OpRequest, convention: Convention, framework: Framework
    ) -> None:
        super().__init__(origin, request, convention, framework)
        site, self._signature = self._plain_site(), signature_of(origin.value) or []
        has_shape = any(each.name == "normalized_shape" for each in self._signature)
        sizes = [] if has_shape else list(_sizes(site, convention))
        # Sizes whose names do not tell may have the outputs first.
        orders = [sizes, sizes[1::-1] + sizes[2:]]
        module = first_bound(partial(self._built, site, each) for each in orders)
        self.bound = [self._forward(module), self._constructor]
        self.limits = self._with_tensors(self._settle({}, varied=framework.modes))

    def _built(self, site: Site, sizes: Sequence[str]) -> Any:
        others = [each for each in self._signature if each.name not in self._supplied(site)]
        self._constructor = bind_arguments(others, self.request, sizes=sizes)
        require_complete(self.origin.name, self._constructor, self.op.name)
        text = self._construction(site)
        try:
            with self._framework.building(), timed(Phase.CALL):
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

    def _supplied(self, site: Site) -> Texts:
        unset = [each for each in self._signature if each.name not in self.request.extra]
        return self._framework.supplied(unset, site.example.array.dtype.name, self.scope)

    def _is_open(self, parameter: Parameter) -> bool:
        is_built_in = parameter.name in self._constructor.names.values()
        return parameter.default is not None or not is_built_in

    def _construction(self, site: Site) -> str:
        values = self._values_of(site) | _sizes(site, self.convention)
        if "features" in values:
            values["normalized_shape"] = values["features"]
        positional, named = self._constructor.texts(values, self.scope)
        return call_source(self.name, positional, {**named, **self._supplied(site)})

    def _module(self, site: Site) -> str:
        dtype, training = site.example.array.dtype.name, site.attributes.get("training")
        return self._framework.converted(self._construction(site), dtype, training)

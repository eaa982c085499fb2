"""A module that is built already."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from truestep.adapters.limits import MOST_WORK
from truestep.adapters.op_request import OpRequest
from truestep.adapters.origin import Origin
from truestep.adapters.probing import plain_case
from truestep.adapters.scripts import keywords_source
from truestep.adapters.users.conventions import Convention
from truestep.adapters.users.frameworks import Framework
from truestep.adapters.users.modules import ModuleCallee
from truestep.adapters.users.names import as_meant, spellings
from truestep.adapters.written_op import Site, plain_value
from truestep.core import families
from truestep.core.errors import UsageError
from truestep.judge.failure import Refusal

_COPIED = (
    "import copy",
    "def copied(module, **attributes):\n"
    "    module = copy.deepcopy(module)\n"
    "    vars(module).update(attributes)\n"
    "    return module",
)


class ModuleInstance(ModuleCallee):
    """Each call is made on a copy. Its sizes, and the attributes that it shows, are held."""

    def __init__(
        self, origin: Origin, request: OpRequest, convention: Convention, framework: Framework
    ) -> None:
        super().__init__(origin, request, convention, framework)
        self.scope.run(*_COPIED)
        module: Any = origin.value
        sizes = self._bind_module(module)
        self.bound = [self._forward(module)]
        self._shown = self._shown_attributes(vars(module))
        held = self._values(vars(module))
        # What the user set goes to the copy, as does what the module leaves open (eps=None).
        self._given = [x for x in self._shown if x in request.held or x not in held]
        limits = self._settle(held, varied=[*framework.modes, *self._shown])
        if self.op.family is families.NORM and sizes:
            limits = replace(limits, forms={})
        self.limits = replace(self._with_tensors(limits), sizes=sizes)
        if sizes and self.limits.fit(self.op, plain_case(self.op)) is None:
            raise UsageError(
                f"{origin.name} holds {', '.join(f'{x} of shape {y}' for x, y in sizes.items())}, "
                f"which no case of {self.op.name} with up to {MOST_WORK} terms fits; "
                "give the class or a smaller instance"
            )

    def _shown_attributes(self, own: Mapping[str, Any]) -> dict[str, str]:
        passed = (*self.bound[0].names, *self._framework.modes)
        found = {x: spellings(x, self.request.renames) for x in self.op.attributes}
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

    def _module(self, site: Site) -> str:
        dtype, only = site.example.array.dtype.name, self._framework.only_format(self.origin.value)
        if only not in (None, dtype):
            raise Refusal(f"{self.origin.name} was built for {only}")
        values, shown = self._values_of(site), self._shown
        given = keywords_source({shown[x]: as_meant(shown[x], values[x]) for x in self._given})
        copy = f"copied({self.name}{given})"
        return self._framework.converted(copy, dtype, site.attributes.get("training"))

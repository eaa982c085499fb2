"""One call of an op or one short run of a rule, for the judges that are not truestep."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from truestep.judge.arrays import Array, is_discrete


@dataclass(frozen=True, eq=False)
class Trial:
    """An op's inputs and then its cotangent, or a parameter and then each step's gradient."""

    arrays: Sequence[Array | None]
    options: Mapping[str, Any]
    start: int = 0  # a rule's count of steps before the first

    def mapped(self, function: Callable[[Array], Array]) -> "Trial":
        """With `function` of each real array."""
        arrays = [x if x is None or is_discrete(x) else function(x) for x in self.arrays]
        return replace(self, arrays=arrays)

    def stored_as(self, dtype: Any) -> "Trial":
        return self.mapped(lambda each: each.astype(dtype))


Outputs = dict[str, Array]
# It raises NotImplementedError on a trial that the code was not written for.
Run = Callable[[Trial], Outputs]


def combinations(**choices: Sequence[Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(choices, each, strict=True)) for each in product(*choices.values()))

"""What `truestep.identify` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from truestep.judge.results import SCHEMA


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Each name of a rule is one that `--rule` takes."""

    target: str
    dtype: str
    rule: str | None = None  # None if nothing fits
    coinciding: list[str] = field(default_factory=list)  # other named dialects that fit as well
    differences: list[str] = field(default_factory=list)  # from the plain rule
    ignored: list[str] = field(default_factory=list)  # options that it takes to no effect
    assumed: Mapping[str, Any] = field(default_factory=dict)  # options that it does not take
    nearest: str | None = None  # if nothing fits, and something is near
    distance: float | None = None  # of the nearest, as a share of the step
    repeats: bool = True  # false if nothing fits, and the same inputs gave other results

    def as_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}

    @property
    def headline(self) -> str:
        if self.rule:
            return f"{self.target} follows {self.rule}"
        if not self.repeats:
            return f"{self.target} fits no known rule; its results do not repeat"
        near = f"the nearest is {self.nearest}, off by {self.distance or 0:.2%} of a step"
        return f"{self.target} fits no known rule; {near if self.nearest else 'none is near'}"

    def _facts(self) -> Iterator[tuple[str, str]]:
        yield from (("difference", each) for each in self.differences)
        yield "ignores", ", ".join(self.ignored)
        yield "also fits", ", ".join(self.coinciding)
        yield "taken to have", ", ".join(f"{name}={each}" for name, each in self.assumed.items())

    def __str__(self) -> str:
        return "\n".join(
            [self.headline, *(f"  {x:<15}{text}" for x, text in self._facts() if text)]
        )

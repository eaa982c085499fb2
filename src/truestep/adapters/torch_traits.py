"""What a torch optimizer may do beside its arithmetic, and how its step is then called."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

_EAGER = (
    "torch.compile was switched off, since each of hundreds of cases would compile; "
    "truestep.audit judges the compiled step"
)
_SEEDED = (
    "it draws random numbers, so each step was seeded; "
    "--profile rounding=stochastic judges stochastic rounding"
)


class Traits(NamedTuple):
    compiles: bool = False
    draws: bool = False  # from torch's generator on the CPU, as for stochastic rounding
    has_tensor_rate: bool = False

    @property
    def notes(self) -> list[str]:
        return [_EAGER] * self.compiles + [_SEEDED] * self.draws

    @contextmanager
    def stepping(self, number: int) -> Iterator[None]:
        """With its number as the seed, a step is the same in a run that took over a state."""
        with ExitStack() as stack:
            if self.compiles:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self.draws:
                stack.enter_context(torch.random.fork_rng(devices=[]))
                torch.default_generator.manual_seed(number)
            yield

    def lines(self, number: int, call: str) -> list[str]:
        """What `stepping` does around a call."""
        stance = 'with torch.compiler.set_stance("force_eager"): ' * self.compiles
        return [*[f"torch.manual_seed({number})"] * self.draws, stance + call]

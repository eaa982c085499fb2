"""Compares the copies of each parameter that several ranks hold.

A DTensor says which ranks hold replicas. A plain tensor does not: one name may stand for a shard on
each rank, or for the layers of a pipeline's stages. So plain tensors are replicas where they began
equal or were given equal gradients, and any other difference is left undecided.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from truestep.auditing.report import BadStep, Skipped
from truestep.judge.arrays import to_numpy


class Copy(NamedTuple):
    """One rank's copy of a parameter."""

    form: Hashable  # copies of different forms are not replicas
    digest: bytes
    ties: frozenset[Hashable]  # copies that share one of these are


Held = Mapping[str, Copy]

_OPT_OUT = "if the ranks are meant to differ, pass ignore='replicas'"
_CAUSES = (
    "the gradients are not averaged over the ranks, as under no_sync or when DDP is bypassed",
    "the ranks start from different values, or differ in options, clipping or skipped steps",
    _OPT_OUT,
)


def digest(array: Any) -> tuple[bytes, bool]:
    """Of its bits; and whether they vary. Unrelated tensors may well be equal if they do not."""
    values = np.ascontiguousarray(to_numpy(array, "a tensor")).reshape(-1)
    data = values.view(np.uint8)
    varies = not np.array_equal(data[values.itemsize :], data[: -values.itemsize])
    return hashlib.sha256(data.data).digest(), varies


def compared(ranks: Sequence[Held], steps: int) -> tuple[list[BadStep], list[Skipped]]:
    """From what each rank holds: at most one failure, and the tensors that are in doubt."""
    alike: defaultdict[tuple[str, Hashable], dict[int, Copy]] = defaultdict(dict)
    for rank, held in enumerate(ranks):
        for name, copy in held.items():
            alike[name, copy.form][rank] = copy
    parted, doubtful = dict[str, str](), dict[str, str]()
    for (name, _), copies in alike.items():
        ties = {tie for each in copies.values() for tie in each.ties}
        tied = ([rank for rank, x in copies.items() if tie in x.ties] for tie in ties)
        splits = (_split(copies, each) for each in sorted(tied, key=lambda x: (-len(x), x)))
        if split := next(filter(None, splits), None):
            parted.setdefault(name, split)
        elif split := _split(copies, copies):
            doubtful.setdefault(name, split)
    skipped = [
        Skipped(
            tensor=name,
            reason=f"it differs between {split}, and may be a shard or a replica",
            remedy=f"start replicas from equal values, as DDP does; {_OPT_OUT}",
            first_step=1,
            steps=steps,
        )
        for name, split in doubtful.items()
    ]
    if not parted:
        return [], skipped
    name, split = next(iter(parted.items()))
    more = f", as do those of {len(parted) - 1:,} more of the tensors" * (len(parted) > 1)
    problem = f"its replicas differ between {split}{more}"
    return [BadStep(step=steps, tensor=name, problem=problem, causes=_CAUSES)], skipped


def _split(copies: Mapping[int, Copy], ranks: Iterable[int]) -> str | None:
    """The ranks in groups that agree, unless all of them do."""
    groups = defaultdict(list)
    for rank in ranks:
        groups[copies[rank].digest].append(str(rank))
    named = [f"rank{'s' * (len(x) > 1)} {', '.join(x)}" for x in groups.values()]
    return " and ".join(named) if len(named) > 1 else None

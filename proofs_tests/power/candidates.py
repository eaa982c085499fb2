"""What is judged: seeded samples of mutants and of rewritings, and the spelled-out rewritings."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import islice
from typing import Any, TypeVar

from power.mutations import KINDS, mutations
from power.source import Patch
from power.subjects import SUBJECTS, Subject
from power.transforms import OF_OPS, OF_RULES, transformed
from truestep.core.op_table import get_op

Item = TypeVar("Item")

_SPELLED_OUT = "spelled out"
# Their late steps take a run of 4,200, which test_no_false_alarms.py makes.
_HIDDEN_STATE = ("DebiasedMoments", "MasterCopy")
_MUTANTS = {"rule": 4, "op": 2}  # of each kind, in each subject
_REWRITINGS = 2  # of each rule, and of ops with each transform


@dataclass(frozen=True)
class Candidate:
    subject: str
    kind: str
    title: str
    patch: Patch = ()
    target: Any = None  # one that is spelled out
    arguments: Mapping[str, Any] = field(default_factory=dict)  # that `check` needs for it

    @property
    def name(self) -> str:
        return f"{self.subject}, {self.kind}: {self.title}"


def mutants(subject: Subject, sample: int) -> Iterator[Candidate]:
    every = [each for reading in subject.readings for each in mutations(reading)]
    for kind in KINDS:
        named = {f"{x.function.name}: {x.title}": x for x in every if x.kind == kind}
        for title in _drawn(_shuffled(named, subject.name), _MUTANTS[subject.group], sample):
            yield Candidate(subject.name, kind, title, named[title].patch())


def mechanical_rewritings(subjects: Sequence[str], sample: int) -> Iterator[Candidate]:
    ops = [name for name, each in SUBJECTS.items() if each.group == "op"]
    pools = [[(x, kind) for kind in _shuffled(OF_RULES, x)] for x in SUBJECTS if x not in ops]
    pools += [[(x, kind) for x in _shuffled(ops, kind)] for kind in OF_OPS]
    for pool in (x for x in pools if any(name in subjects for name, _ in x)):
        patches = (
            (name, kind, transformed(SUBJECTS[name].readings, (OF_OPS | OF_RULES)[kind]))
            for name, kind in pool
        )
        for name, kind, patch in _drawn((x for x in patches if x[2]), _REWRITINGS, sample):
            yield Candidate(name, kind, ", ".join(each.name for each, _ in patch), patch)


def spelled_out_rewritings() -> Iterator[Candidate]:
    for target, rule in import_module("rewritings").REWRITINGS:
        arguments = {"without": "late-states"} if target.__name__ in _HIDDEN_STATE else {}
        yield Candidate(rule, _SPELLED_OUT, target.__name__, (), target, arguments)
    for target, op, arguments in import_module("op_rewritings").REWRITINGS:
        yield Candidate(get_op(op).name, _SPELLED_OUT, target.__name__, (), target, arguments)


def _shuffled(names: Iterable[str], salt: str) -> list[str]:
    """By their hashes, so that an edit of the source changes little of a sample."""
    return sorted(names, key=lambda name: hashlib.sha256(f"{salt} {name}".encode()).digest())


def _drawn(items: Iterable[Item], count: int, sample: int) -> Iterator[Item]:
    return islice(items, sample * count, (sample + 1) * count)

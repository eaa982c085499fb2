"""`truestep.check`: the conformance suite."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from truestep.conformance.case_files import is_case_file
from truestep.conformance.devices import on_device, read_device
from truestep.conformance.environment import environment
from truestep.conformance.expected.gating import open_gate
from truestep.conformance.identification.naming import identity_of
from truestep.conformance.plan import Plan
from truestep.conformance.programs import Program, connected
from truestep.conformance.replay import replay
from truestep.conformance.results import Report
from truestep.conformance.row import Setup
from truestep.conformance.running import Progress, job_count, run_rows
from truestep.conformance.targets.catalog import black_box, is_library
from truestep.conformance.targets.op_request import LIBRARY_NAMES, read_rank
from truestep.conformance.targets.request import Request, as_mapping
from truestep.core.attributes import at_least
from truestep.core.errors import UsageError, unknown
from truestep.core.files import PathLike
from truestep.core.formats import HARDWARE_FORMATS, Format, get_format
from truestep.core.options import Options
from truestep.core.profiles import Assumptions, Profile, resolve_profile
from truestep.core.recipes import ROUNDINGS
from truestep.spec.optim.rule import Rule


def check(
    target: Any = "numpy",
    *,
    rule: str | Rule | Iterable[str | Rule] | None = None,
    op: str | Iterable[str] | None = None,
    dtype: Any = None,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    rank: int | None = None,
    library: str | None = None,
    without: str | Iterable[str] | None = None,
    profile: Profile | str | None = None,
    device: Any = None,
    budget: float | None = None,
    seed: int = 0,
    huge: bool = False,
    jobs: int | None = 1,
    case: PathLike | None = None,
    expected: PathLike | None = None,
    update_expected: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Judges a target against the spec on generated inputs.

    target: "numpy", "cupy", "cuda-host", "torch", "jax", "optax", "keras", "file.py:name",
        "module:name", a function, a class, a module or a `Program`.
    rule, op, dtype: one or several. The default is all that a library has, or the rule that
        `identify` finds, in four formats.
    options: arguments to hold fixed, such as {"fused": True} or {"dim": -1}.
    names: the target's own names for arguments and state, such as {"lr": "learning_rate"}.
    rank: the one rank that an op's first input has.
    library: "torch", "jax" or "numpy", whose arrays your op takes. The default is to find out.
    without: what to leave out, such as "absent-gradients" or "vjp". The report says so.
    device: "cpu" or "cuda". On a GPU, code for NumPy arrays is given CuPy's.
    budget: seconds after which generation and shrinking stop. The fixed cases always run.
    huge: add one tensor of more than 2³¹ elements to each rule.
    jobs: how many processes share the rows. None uses every core for a library.
    case: a file that an audit saved, whose step the target takes in place of generated ones.
        With the file itself as the target, the results in it are judged again.
    expected: a file of the rows that are known not to pass. Verdicts stay as they are, and
        `assert_passed` then raises only where a row's outcome is not the expected one.
    update_expected: write this run's outcomes into that file.
    """
    if budget is not None and not (isinstance(budget, Real) and float(budget) >= 0):
        raise UsageError(f"the budget must be a number of seconds, at least 0, not {budget!r}")
    if library not in (None, *LIBRARY_NAMES):
        raise unknown("library", library, LIBRARY_NAMES)
    seed, rank = at_least("the seed", seed, 0), read_rank(rank)
    gate = open_gate(expected, update_expected)
    place = read_device(target, device)
    # A library calls CUDA's functions, where a user's kernel may bring its own.
    if profile is None and place == "cuda" and is_library(target):
        profile = "cuda"
    dropped = frozenset(_several(without))
    formats = dict.fromkeys(map(get_format, _several(dtype)))
    settings, renames = as_mapping(options, "options"), as_mapping(names, "names")
    assumed = [_assumptions(profile, each, settings, place) for each in formats or HARDWARE_FORMATS]
    setups = [Setup(each, seed, dropped, huge, place) for each in assumed]
    request = Request(_several(rule), _several(op), settings, renames, rank, dropped, library)
    if case is not None or is_case_file(target):
        if request.ops or formats or dropped or huge or rank or library or gate or place != "cpu":
            raise UsageError("a saved case takes only --rule, --profile, --set and --map")
        if case is None:
            return replay(target, None, request, profile)
        return replay(case, None if target == "numpy" else target, request, profile)
    with connected(target), on_device(place):
        request, notes = _identified(target, request)
        plan = Plan(target, request, setups, bool(formats))
        name, rows = plan.rows()
        if gate:
            gate.check_before(plan, name, rows)
        jobs = job_count(jobs, plan, len(rows), budget is not None or huge)
        ran = run_rows(plan, rows, jobs, budget, progress)
    results = [replace(each, notes=[*notes, *each.notes]) for each in ran]
    report = Report(results=results, target=name, seed=seed, environment=environment(place))
    return gate.judged(report) if gate else report


def _assumptions(
    profile: Profile | str | None, format: Format, settings: Options, place: str
) -> Assumptions:
    """A target that is told to round its parameters in some way is held to that."""
    assumed, told = resolve_profile(profile, format, place == "cuda"), settings.get("rounding")
    return replace(assumed, rounding=str(told)) if told in ROUNDINGS else assumed


def _identified(target: Any, request: Request) -> tuple[Request, list[str]]:
    """With a rule for a user's optimizer that was given none, and a note that says so."""
    if request.rules or request.ops or is_library(target) or isinstance(target, Program):
        return request, []
    box = black_box(target, request)
    try:
        identity = identity_of(box)
    except UsageError as error:
        raise UsageError(f"{error}; say what it should be with --rule or --op") from None
    if identity.rule is None:
        raise UsageError(f"{identity.headline}; say what it should be with --rule")
    if "=" in identity.rule:  # such a mix is more often a slip than a choice, so it gets no pass
        differences = "; ".join(identity.differences)
        raise UsageError(
            f"{identity.headline}, which is no library's dialect ({differences}); "
            "say what it should be with --rule"
        )
    note = "; ".join([f"no rule was given, and it follows {identity.rule}", *identity.differences])
    return replace(request, rules=[identity.rule]), [note]


def _several(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | type) or not isinstance(value, Iterable):
        return [value]
    return list(dict.fromkeys(sorted(value, key=str) if isinstance(value, set) else value))

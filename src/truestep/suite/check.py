"""`truestep.check`: the conformance suite."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from truestep.adapters.binding import as_mapping
from truestep.adapters.devices import on_device, read_device
from truestep.adapters.identification.search import identity_of
from truestep.adapters.op_calls import LIBRARY_NAMES, read_rank
from truestep.core.attributes import at_least
from truestep.core.errors import UsageError, unknown
from truestep.core.files import PathLike
from truestep.core.formats import HARDWARE_FORMATS, Format, get_format
from truestep.core.options import Options
from truestep.core.profiles import Assumptions, Profile, resolve_profile
from truestep.core.recipes import ROUNDINGS
from truestep.core.signatures import OpSignature
from truestep.judge.case_files import is_case_file
from truestep.judge.results import Report
from truestep.spec.optim.rule import Rule
from truestep.suite.catalog import black_box, is_library
from truestep.suite.expected import open_gate
from truestep.suite.plan import Plan
from truestep.suite.programs import Program, connected
from truestep.suite.replay import replay
from truestep.suite.request import Request
from truestep.suite.row import Setup
from truestep.suite.running import Progress, Run
from truestep.suite.workers import Worker, ask, default_limit, read_limit


def check(
    target: Any = "numpy",
    *,
    rule: str | Rule | Iterable[str | Rule] | None = None,
    op: str | OpSignature | Callable[..., Any] | Iterable[str | OpSignature] | None = None,
    example: Any = None,
    dtype: Any = None,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    rank: int | None = None,
    sizes: Mapping[str, Any] | None = None,
    library: str | None = None,
    without: str | Iterable[str] | None = None,
    profile: Profile | str | None = None,
    device: Any = None,
    budget: float | None = None,
    seed: int = 0,
    huge: bool = False,
    jobs: int | None = 1,
    timeout: float | None = None,
    case: PathLike | None = None,
    expected: PathLike | None = None,
    update_expected: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Judges a target against the spec on generated inputs.

    target: "numpy", "cupy", "cuda-host", "torch", "jax", "optax", "keras", "file.py:name",
        "module:name", a function, a class, a module or a `Program`.
    rule, op, dtype: one or several. The default is all that a library has, or the rule that
        `identify` finds, in four formats. A rule or an op may come from `define_rule` or
        `define_op`, as a value or as "file.py:name". An op may also be a plain function or module,
        which is then the spec.
    example: the arguments of one call of such a reference. Its dtype is then the default.
    options: arguments to hold fixed, such as {"fused": True} or {"dim": -1}.
    names: the target's own names for arguments and state, such as {"lr": "learning_rate"}.
    rank: the one rank that an op's first input has.
    sizes: the lengths that an op takes along named axes, such as {"head_dim": [64, 128]}. Each is
        an integer, a list, a range, "16n" for multiples or "2^n". The default is to find out.
    library: "torch", "jax" or "numpy", whose arrays your op takes. The default is to find out.
    without: what to leave out, such as "absent-gradients" or "vjp". The report says so.
    device: "cpu" or "cuda". On a GPU, code for NumPy arrays is given CuPy's.
    budget: seconds after which generation and shrinking stop. The fixed cases always run.
    huge: add one tensor of more than 2³¹ elements to each rule.
    jobs: how many processes share the rows. None uses every core for a library.
    timeout: seconds that one call of the target may take. With it, or with several jobs, a target
        that is given as text runs in worker processes, where a crash or a hang fails its row.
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
    request = replace(request, sizes=as_mapping(sizes, "sizes"), example=example)
    if request.sizes and not request.ops:
        raise UsageError("--sizes names the axes of an op, so it needs --op")
    jobs = None if jobs is None else at_least("jobs", jobs, 1)
    worker = _worker(target, request, jobs, read_limit(timeout), budget, huge)
    if case is not None or is_case_file(target):
        if request.ops or formats or dropped or huge or rank or library or gate or place != "cpu":
            raise UsageError("a saved case takes only --rule, --profile, --set and --map")
        if case is None:
            return replay(target, None, request, profile)
        step = partial(replay, case, None if target == "numpy" else target, request, profile)
        if worker is None or target == "numpy":
            return step()
        with worker:
            return ask(worker, step, target, f"given the step in {case}")
    with connected(target), worker or nullcontext():
        identify = partial(_identified, target, request, place)
        request, notes = ask(worker, identify, target, "identified") if worker else identify()
        run = Run(Plan(target, request, setups, bool(formats)), gate, budget, progress)
        is_serial = budget is not None or huge
        report = run.supervised(worker, 1 if is_serial else jobs) if worker else run.here()
    results = [replace(each, notes=[*notes, *each.notes]) for each in report.results]
    report = replace(report, results=results, seed=seed)
    return gate.judged(report) if gate else report


def _worker(
    target: Any,
    request: Request,
    jobs: int | None,
    limit: float | None,
    budget: float | None,
    huge: bool,
) -> Worker | None:
    """None if the target is to run in this process."""
    texts = (
        target,
        *request.rules,
        *request.ops,
        "" if request.example is None else request.example,
    )
    is_text, is_serial = all(isinstance(x, str) for x in texts), budget is not None or huge
    if (jobs or 1) > 1 and (is_serial or not is_text):
        raise UsageError("more than one job needs a target given as text, no budget and no --huge")
    if limit and not is_text:
        raise UsageError(
            'a timeout needs the target and the rules as text, such as "file.py:name"; '
            "a Program has a timeout of its own"
        )
    may_share = jobs > 1 if jobs else is_text and not is_serial and is_library(target)
    if not (limit or may_share):
        return None
    return Worker(limit or default_limit(huge), any(str(x).startswith("__main__:") for x in texts))


def _assumptions(
    profile: Profile | str | None, format: Format, settings: Options, place: str
) -> Assumptions:
    """A target that is told to round its parameters in some way is held to that."""
    assumed, told = resolve_profile(profile, format, place == "cuda"), settings.get("rounding")
    return replace(assumed, rounding=str(told)) if told in ROUNDINGS else assumed


def _identified(target: Any, request: Request, device: str) -> tuple[Request, list[str]]:
    """With a rule for a user's optimizer that was given none, and a note that says so."""
    if request.rules or request.ops or is_library(target) or isinstance(target, Program):
        return request, []
    with on_device(device):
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
    if isinstance(value, str) or callable(value) or not isinstance(value, Iterable):
        return [value]
    return list(dict.fromkeys(sorted(value, key=str) if isinstance(value, set) else value))

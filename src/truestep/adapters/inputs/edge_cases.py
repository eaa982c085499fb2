"""The fixed cases, which run first, so that power does not depend on luck."""

from collections.abc import Iterator
from dataclasses import replace

from truestep.adapters.inputs.cases import Step, StepCase, Tensor
from truestep.adapters.inputs.layouts import LAYOUTS
from truestep.adapters.inputs.values import STEP_KINDS
from truestep.core.formats import BFLOAT16, FLOAT32, FLOAT64, Format
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.spec.optim.option_values import choices, corners, dyadic, non_dyadic, zeroed
from truestep.spec.optim.rule import RANKED_SHAPES, Rule

# Around each vector width.
LENGTHS = (0, 1, 2, 3, *(2**power + side for power in range(2, 9) for side in (-1, 0, 1)))
# Past the chunk that a thread takes, and past a 16-bit index.
LARGE = 2**18 + 5
HUGE = 2**31 + 19
SHAPES = ((), (0, 3), (1, 1), (3, 5), (2, 1, 17), (2, 3, 2, 3))
# Where a count held in bfloat16 or float16 sticks, or one held in 16 bits wraps.
LATE_STARTS = (1, 9, 100, 256, 1000, 2048, 4200, 2**15 - 1, 2**16 - 1, 2**24 - 5)
LONG_RUN = 4200

# The gradient falls and rises again, so that a running maximum differs from the latest value.
FALL_AND_RISE = (Step(), Step(scale=0.125, seed=1), Step(seed=2))
_TWO_STEPS = FALL_AND_RISE[:2]


def step_cases(rule: Rule) -> Iterator[StepCase]:
    full, plain = fullest(rule), plain_case(rule)
    for options in (*corners(rule), *zeroed(rule)):
        yield replace(plain, groups=(options,))
    for kind in STEP_KINDS:
        for options in (rule.options.defaults, full):
            yield replace(plain, groups=(options,), values=kind, period=13, steps=_TWO_STEPS)
    # After the defaults: a fault that shows at both is best told at the options that people use.
    yield replace(plain, groups=(non_dyadic(rule, full),), values="zero_param")
    yield from _shapes(replace(plain, steps=_TWO_STEPS))
    if rule.may_read_shape:
        yield from rank_cases(rule)
    yield from _histories(rule, replace(plain, tensors=(Tensor((5,)), Tensor((3,), seed=1))))
    yield from _layouts(replace(plain, steps=_TWO_STEPS))


def mixed_cases(rule: Rule, format: Format) -> Iterator[StepCase]:
    """Two dtypes in one group, with each of them first."""
    full, (first, second) = fullest(rule), _TWO_STEPS
    for other in (FLOAT64, BFLOAT16) if format == FLOAT32 else (FLOAT32,):
        own, foreign = Tensor((5,)), Tensor((2, 3), seed=1, dtype=other.name)
        yield StepCase((full,), (own, foreign, replace(own, seed=2)), _TWO_STEPS)
        # With values that round, an option or a buffer in the other tensor's dtype shows.
        steps = (first, replace(second, reload=True))
        yield StepCase((non_dyadic(rule, full),), (foreign, own), steps, "zero_param")
        if any(None in x for x in rule.options.defaults.values() if isinstance(x, tuple)):
            # Each tensor has the ε of its own dtype.
            yield StepCase((rule.options.defaults,), (foreign, own), _TWO_STEPS, "near_eps")


def window_cases(rule: Rule) -> Iterator[StepCase]:
    """For an optimizer that accumulates by itself. The second window shows what the first left."""
    case = StepCase((fullest(rule),), (Tensor((5,)),), _TWO_STEPS, window=2)
    yield case
    tensors = (*case.tensors, Tensor((2, 3), seed=1))
    yield replace(
        case, groups=(rule.options.defaults,), tensors=tensors, values="zero_param", window=3
    )


def matrix_cases(rule: Rule) -> Iterator[StepCase]:
    """For a rule that couples elements: past a tile on both axes, with no repeated value."""
    options = rule.options.defaults | {"lr": dyadic(rule)["lr"]}
    for shape in ((131, 259), (197, 130)):
        yield StepCase((options,), (Tensor(shape),), _TWO_STEPS, "tiny_param", period=2**16)


def plain_case(rule: Rule) -> StepCase:
    """67 elements fill whole vectors and leave a tail."""
    return StepCase((fullest(rule),), (Tensor((67,)),), FALL_AND_RISE)


def fullest(rule: Rule) -> Options:
    """The sharp options that use the most buffers."""
    return max(corners(rule), key=lambda options: len(rule.buffers_in_use(options)))


def _shapes(case: StepCase) -> Iterator[StepCase]:
    def of(*shapes: Shape) -> StepCase:
        return replace(case, tensors=tuple(map(Tensor, shapes)))

    yield of(*((length,) for length in LENGTHS), *SHAPES)
    yield of((1,), (0,))
    yield of((0,), (1,))
    yield of((0,))
    yield of(())
    yield of((LARGE,))
    yield replace(of((3,), (2**15 + 1,), (257, 515), (1,)), steps=(Step(),))
    many = tuple(Tensor((1 + index % 3,), seed=index % 2) for index in range(130))
    yield replace(case, tensors=many, steps=(Step(),))


def rank_cases(rule: Rule) -> Iterator[StepCase]:
    """So that a branch for one rank, or for tall matrices, meets each term and a late step."""
    tensors = tuple(map(Tensor, (*RANKED_SHAPES, (3, 2))))
    case = replace(plain_case(rule), tensors=tensors)
    yield from (replace(case, groups=(each,)) for each in corners(rule))
    yield replace(case, groups=(non_dyadic(rule, fullest(rule)),), values="zero_param")
    yield replace(case, values="near_eps")
    yield replace(case, values="normal", start=LATE_STARTS[-2])


def _histories(rule: Rule, case: StepCase) -> Iterator[StepCase]:
    first, second, third = case.steps
    for absent in (frozenset({0}), frozenset({1}), frozenset({0, 1})):
        yield replace(case, steps=(replace(first, absent=absent), second, third))
    yield replace(case, steps=(first, replace(second, absent=frozenset({0})), third))
    yield replace(case, steps=(first, replace(second, scale=0.0), replace(third, scale=-1.0)))
    yield replace(case, steps=(first, replace(second, rate=1.0), replace(third, rate=0.1)))
    in_two_groups = (case.tensors[0], replace(case.tensors[1], group=1))
    for other in (rule.options.defaults, corners(rule)[-1]):
        grouped = replace(case, groups=(case.groups[0], other), tensors=in_two_groups)
        yield replace(grouped, steps=(first, replace(second, reload=True)))
    # A rule may change its course after some steps, as RAdam does.
    yield replace(case, tensors=case.tensors[:1], values="zero_param", rounds=3)
    for index in range(2):  # a whole group is frozen, or holds no elements
        frozen = replace(first, absent=frozenset({index}))
        yield replace(grouped, steps=(frozen, replace(second, reload=True), frozen))
        emptied = [replace(x, shape=(0,)) if x.group == index else x for x in in_two_groups]
        yield replace(grouped, tensors=tuple(emptied), steps=(first,))
    yield replace(case, values="normal", steps=(first, replace(second, reload=True), third))
    for options in (rule.options.defaults, case.groups[0]) if rule.modes else ():
        evaluating = (
            replace(x, evaluate=True, absent=frozenset({at})) for at, x in enumerate(case.steps)
        )
        yield replace(case, groups=(options,), values="normal", steps=tuple(evaluating))
    declared = rule.options.options.items()
    slow = {k: max(choices(rule, k)) for k, x in declared if x.is_below_one} | {"lr_decay": 1e-3}
    late = replace(case, tensors=(Tensor((5,)),), values="zero_param", steps=(first,))
    for start in LATE_STARTS:
        yield replace(late, start=start, groups=(rule.options.defaults,), steps=_TWO_STEPS)
        yield replace(
            late, start=start, groups=({k: slow.get(k, v) for k, v in case.groups[0].items()},)
        )


def _layouts(case: StepCase) -> Iterator[StepCase]:
    usual = "contiguous"
    for layout in LAYOUTS[1:]:
        mixes = [
            (layout,) * 3,
            (layout, usual, usual),
            (usual, layout, usual),
            (usual, usual, layout),
        ]
        tensors = tuple(Tensor(shape, layouts=mix) for mix in mixes for shape in ((5, 19), (35,)))
        yield replace(case, tensors=tensors)
        yield replace(case, tensors=tensors, start=2, steps=(Step(),))
    mixed = Tensor((515, 257), layouts=("strided", "transposed", "offset"))
    yield replace(case, tensors=(mixed,), start=2, steps=(Step(),))
    # A GPU's block takes vectors only from a whole chunk, and must first test each address.
    one_offset = (tuple("offset" if x == at else usual for x in range(3)) for at in range(3))
    tensors = tuple(Tensor((2**14,), layouts=each) for each in one_offset)
    yield replace(case, tensors=tensors, start=2, steps=(Step(),))


def long_run(rule: Rule, rezero: bool) -> StepCase:
    """Reaches late steps where the state cannot be set."""
    options = rule.options.defaults | {
        name: value
        for name, value in {"momentum": 0.9, "lr_decay": 1e-3}.items()
        if name in rule.options.options
    }
    rounds = LONG_RUN // len(FALL_AND_RISE)
    tensors = (Tensor((2,)),)
    return StepCase((options,), tensors, FALL_AND_RISE, "zero_param", 0, 2, 0, rounds, rezero)


def huge_case(rule: Rule) -> StepCase:
    """More elements than a 32-bit length can count, with the fewest buffers."""
    return StepCase((rule.options.defaults | {"lr": dyadic(rule)["lr"]},), (Tensor((HUGE,)),))


def small_steps(rule: Rule, format: Format, rounding: str, decay: float) -> StepCase:
    """Steps below half an ulp, which rounding to nearest loses: many in a row, or side by side."""
    lr = max(each for each in choices(rule, "lr") if each < format.roundoff / 3)
    options = {**dyadic(rule), "lr": lr, "weight_decay": decay}
    case = StepCase(
        ({name: options[name] for name in rule.options.options},), (), values="ones", period=1
    )
    if rounding == "kahan":
        return replace(case, tensors=(Tensor((1,)),), rounds=64)
    return replace(case, tensors=(Tensor((LARGE,)),))

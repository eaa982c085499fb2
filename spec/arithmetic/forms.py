"""Annotations, which leave the exact value alone and say how else it may be evaluated."""

from truestep.core.formats import Format, get_format
from truestep.spec.arithmetic.expression import Expression, Operand, apply


def any_of(*forms: Operand) -> Expression:
    """One value in several algebraically equal forms, the most accurate first. Any may be used."""
    return apply("any_of", *forms)


def no_reassociation(value: Expression) -> Expression:
    """`value`, worked out before it is used: its terms do not join a larger sum or product."""
    return any_of(value)


def computed_in(value: Expression, format: Format | str) -> Expression:
    """In a rule: all that leads to `value` may be worked out in this format, whatever the dtype."""
    return apply("any_of", value, attribute=get_format(format), shape=value.shape)


def between(usual: Operand, *others: Operand) -> Expression:
    """A kink, where anything between these values is right. The exact value is `usual`."""
    return apply("between", usual, *others)


def saved(value: Expression) -> Expression:
    """A copy of `value` that may be read back from storage: a forward result, or a buffer.

    A new buffer enters later sums as one term. If it equals a value that they use in its own
    right, it must be a copy, so that the value may still be added term by term.
    """
    return apply("saved", value)


def extra_roundings(value: Expression, roundings: int, additions: int = 0) -> Expression:
    """`value`, as if it had met so many more roundings, and additions in the accumulator.

    c·x − c·m is c·(x′ − m′), where x′ and m′ carry the roundings of the two products. Stating it so
    keeps the error of c common to both terms.
    """
    return apply("extra_roundings", value, attribute=(roundings, additions), shape=value.shape)


def undecided_unless(value: Expression, *witnesses: Expression) -> Expression:
    """`value`, with no bound where a witness has none: some form works the witness out too."""
    return apply("undecided_unless", value, *witnesses, shape=value.shape)


def in_accumulator_range(value: Expression) -> Expression:
    """On the way to `value`, no overflow is admitted that the accumulator's format would avoid."""
    return apply("widened_range", value, attribute="accumulator", shape=value.shape)


def in_own_range(value: Expression) -> Expression:
    """`value` may overflow as usual, though what uses it may not."""
    if value.is_coefficient or not value.arguments:
        return value
    return apply("widened_range", value, attribute="own", shape=value.shape)


def never_overflowing(value: Expression) -> Expression:
    """This form's roundings are admitted, but not its overflow."""
    return apply("widened_range", value, attribute="unlimited", shape=value.shape)


def shared(value: Expression, parts: int) -> Expression:
    """What `value` adds up to again, once it was split among at most `parts` tied elements."""
    return apply("shared", value, attribute=parts, shape=value.shape)

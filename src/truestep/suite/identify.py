"""`truestep.identify`."""

from collections.abc import Mapping
from typing import Any

from truestep.adapters.binding import as_mapping
from truestep.adapters.identification.search import FORMATS, Identity, identity_of
from truestep.core.errors import UsageError
from truestep.core.formats import get_format
from truestep.core.profiles import Profile
from truestep.suite.catalog import black_box, is_library, named_origin
from truestep.suite.programs import Program, connected
from truestep.suite.request import Request
from truestep.suite.scaled.identify import quantizer_identity


def identify(
    target: Any,
    *,
    dtype: Any = None,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    profile: Profile | str | None = None,
) -> Identity:
    """Says which rule and dialect an optimizer follows, from its parameters alone.

    Of a function that returns codes and scales, it names the scale rule.
    The arguments are those of `check`. With no `dtype`, it tries float64, which tells dialects
    apart best, and then float32. A fit on these few short runs is no verdict.
    """
    formats = FORMATS if dtype is None else [get_format(dtype)]
    if formats[0] not in FORMATS:
        raise UsageError(f"identify needs float32 or float64; in {formats[0]} the dialects blur")
    request = Request((), (), as_mapping(options, "options"), as_mapping(names, "names"))
    if not (is_library(target) or isinstance(target, Program)):
        name, origin = named_origin(target)
        if identity := quantizer_identity(name, origin, request, profile):
            return identity
    with connected(target):
        return identity_of(black_box(target, request), formats, profile)

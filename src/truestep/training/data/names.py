"""Finds columns by name, whatever their case and spacing."""

import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches

from truestep.core.errors import UsageError

SHOWN_NAMES = 12
SHOWN_CHARACTERS = 40
_INVISIBLE = re.compile(r"[\ufeff\u200b\xad]|\x1b\[[0-9;]*m")  # the last is a colour code
# What programs and people write for a value that is missing or not finite.
MISSING = re.compile(r"#?n/?a|<na>|[-+]?(nan|inf|infinity)|null|[-?.–—]|#[a-z/0]+[!?]", re.I)


def tidy(text: str) -> str:
    """Without the differences that a reader cannot see."""
    return " ".join(visible(text).split())


def visible(text: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).strip()


def key(name: str) -> str:
    narrow = unicodedata.normalize("NFKC", name)
    return tidy(narrow.replace("_", " ").replace("-", " ")).casefold() or tidy(name)


def find(wanted: Sequence[str], names: Sequence[str], kind: str = "column") -> list[int]:
    """The place of each wanted name. Its exact spelling wins over another case."""
    places = defaultdict(list)
    for at, name in enumerate(names):
        places[key(name)].append(at)
    found = []
    for name in wanted:
        alike = places.get(key(name), [])
        matches = [at for at in alike if names[at] == tidy(name)] or alike
        if not matches:
            raise missing(name, names, kind)
        if len(matches) > 1:
            spellings = listing([names[at] for at in matches])
            raise UsageError(f"{shown(name)} could mean any of the {kind}s {spellings}; rename one")
        found.append(matches[0])
    if len(set(found)) < len(found):
        twice = next(at for count, at in enumerate(found) if at in found[:count])
        raise UsageError(f"the {kind} {shown(names[twice])} is asked for twice")
    return found


def missing(name: str, names: Sequence[str], kind: str = "column") -> UsageError:
    named = [each for each in names if each]
    nearest = get_close_matches(name, named, n=1)
    hint = f"did you mean {shown(nearest[0])}?" if nearest else f"it has {listing(named)}"
    return UsageError(f"it has no {kind} {shown(name)}; {hint}")


def shown(text: str) -> str:
    return repr(text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}…")


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - SHOWN_NAMES:,} more" if len(names) > SHOWN_NAMES else ""
    return ", ".join(map(shown, names[:SHOWN_NAMES])) + more


def option(name: str, value: str) -> str:
    """An option as Python and the command line spell it."""
    return f"{name}={value!r} (--{name} {shlex.quote(value)})"

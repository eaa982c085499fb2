"""`python -m opinfo [OPERATOR ...]` exits 1 on an error, or on a failure that is no finding."""

import argparse
import json
import sys
from pathlib import Path

from opinfo.report import report, unexpected
from opinfo.survey import OPERATORS, outcomes

parser = argparse.ArgumentParser("python -m opinfo", description=__doc__)
parser.add_argument("operators", nargs="*", metavar="OPERATOR", help="all, unless some are named")
parser.add_argument("--samples", type=int, default=3, help="the most for an operator and a dtype")
parser.add_argument("--json", type=Path, help="where to write the outcome of each sample")
options = parser.parse_args()
if unknown := [each for each in options.operators if each not in OPERATORS]:
    parser.error(f"torch has no OpInfo named {', '.join(unknown)}")

names, found = options.operators or [*OPERATORS], []
for name in names:
    found += (own := outcomes(name, options.samples))
    for each in unexpected(own):
        print(*each[:6], file=sys.stderr, flush=True)
if options.json:
    options.json.write_text(json.dumps(found))
print(
    f"At most {options.samples} samples for each operator and dtype.",
    report(names, found),
    sep="\n",
)
sys.exit(bool(unexpected(found)))

"""The graph examples compute the values that their sources publish."""

import runpy
from fractions import Fraction
from pathlib import Path

import pytest

from truestep import rationals

EXAMPLES = Path(__file__).parent.parent / "examples"
INITIAL = "3802951800684688204490109616131/1267650600228229401496703205376"
TRAINED = "34226566206162193840410986545179/81129638414606681695789005144064"


def run_example(name):
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_affine_fit_prints_both_rationals_and_float64_loses_them(capsys):
    run_example("affine_fit.py")
    assert capsys.readouterr().out.splitlines() == [
        "binary128 (exact)",
        f"  initial  {INITIAL}",
        f"  trained  {TRAINED}",
        "float64 (not exact)",
        "  initial  3",
        "  trained  27/64",
    ]


@pytest.mark.parametrize("format", ["binary128", "exact", "e15m104"])
def test_each_step_of_the_affine_fit_is_exact_given_105_bits(format):
    a = 1 + Fraction(1, 2**100)
    steps = [(a, a), (a / 4, 5 * a / 8), (-a / 32, 31 * a / 64)]
    states = run_example("affine_fit.py")["fit"](format)
    assert list(map(rationals, states)) == [{"weight": [[w]], "bias": [b]} for w, b in steps]


def test_micrograd_prints_its_tree_and_its_gradients(capsys):
    run_example("micrograd.py")
    assert capsys.readouterr().out.splitlines() == [
        "%5 'd': add  value -3  grad 1",
        "├─ %3: add  value -4  grad 1",
        "│  ├─ %2 'c': add  value -2  grad 2",
        "│  │  ├─ %0 'a': input  value -4  grad 2",
        "│  │  └─ %1 'b': input  value 2  grad 2",
        "│  └─ %2 'c': add  value -2  grad 2 (shared)",
        "└─ %4: constant  value 1",
        "",
        "g = 2421/98",
        "dg/da = 47620/343",
        "dg/db = 221433/343",
    ]


def test_micrograds_intermediates():
    example = run_example("micrograd.py")
    run = example["differentiate"](example["large"])
    assert [rationals(run[label].value) for label in "cdef"] == [-1, 6, -7, 49]

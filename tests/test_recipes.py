"""Recipes and their text."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from truestep import Recipe, UsageError, get_format, get_recipe


@pytest.mark.parametrize(
    ("text", "formats", "rounding", "is_scaled"),
    [
        ("bf16", "bf16 bf16 fp32 bf16", "nearest", False),
        (" BF16 + Kahan ", "bf16 bf16 fp32 bf16", "kahan", False),
        ("bf16+mixed", "fp32 bf16 fp32 fp32", "nearest", False),
        ("fp16+mixed", "fp32 fp16 fp32 fp32", "nearest", True),
        ("fp16+unscaled+mixed", "fp32 fp16 fp32 fp32", "nearest", False),
        ("fp4+mixed", "fp32 fp4 fp64 fp32", "nearest", False),
        ("fp8+storage=bf16+stochastic", "bf16 fp8 fp64 bf16", "stochastic", True),
        ("bf16+state=fp32+accumulator=bf16", "bf16 bf16 bf16 fp32", "nearest", False),
    ],
)
def test_what_a_text_means(text, formats, rounding, is_scaled):
    found = get_recipe(text)
    held = (found.storage, found.compute, found.accumulator, found.state)
    assert held == tuple(map(get_format, formats.split()))
    assert (found.rounding, found.loss_scaling) == (rounding, is_scaled)


def test_the_text_round_trips():
    storages = ["fp8", "bf16", "fp32", "binary128", "e12m60"]
    choices = (["fp16", "e5m7", "fp32"], [None, "bf16", "fp64"], [None, "fp32"], ["kahan"])
    for fields in product(storages, *choices, [None, True, False]):
        recipe = Recipe(*fields)
        assert get_recipe(str(recipe)) == recipe == replace(recipe) and "," not in str(recipe)
    assert str(get_recipe(np.float16)) == "float16"
    assert str(Recipe("fp32", "fp16")) == "float16+mixed"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "unknown format"),
        ("bf16+", "unknown recipe modifier"),
        ("bf16+kahn", "did you mean 'kahan'"),
        ("bf16+state=", "unknown format"),
        ("bf16+kahan+stochastic", "rounding twice"),
        ("bf16+mixed+storage=fp64", "storage twice"),
        ("fp32+mixed", "narrower format"),
        ("fp4+mixed+scaled", "saturates"),
        ("fp64+accumulator=fp32", "no accumulator of its own"),
        ("bf16+accumulator=e11m40", "an accumulator is float64"),
    ],
)
def test_a_bad_text_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        get_recipe(text)

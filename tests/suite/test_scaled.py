"""`quantize` and `scaled_matmul`: worked values, planted faults, conventions and `identify`."""

import ml_dtypes
import numpy as np
import pytest
import torch
from reproductions import printed_by

import truestep
from truestep import spec
from truestep.core.errors import UsageError
from truestep.core.schemes import POWER_RULES, SCHEMES
from truestep.impl import scaled as ours
from truestep.spec import equations
from truestep.spec.arithmetic.expression import variable

E4M3, E2M1, BFLOAT16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.bfloat16
FP8 = torch.float8_e4m3fn


def exactly(function, *arrays, **options):
    inputs = {str(at): np.asarray(x, float) for at, x in enumerate(arrays)}
    outputs = function(*(variable(name, x.shape) for name, x in inputs.items()), **options)
    found = spec.Exact().evaluate(outputs if isinstance(outputs, tuple) else [outputs], inputs)
    return [each.astype(float) for each in found]


def verdict(x, results, **options):
    return truestep.check_op("quantize", (x,), results, **options).verdict


@pytest.mark.parametrize(
    ("rule", "top", "values"),
    [
        ("floor", 6.5, [6, 1, 0.5]),
        ("floor", 7, [6, 1, 0.5]),
        ("ceil", 6.5, [6, 1, 0]),
        ("ceil", 7, [8, 1, 0]),
        ("rceil", 6.5, [6, 1, 0]),
        ("rceil", 7, [8, 1, 0]),
        ("even", 6.5, [6, 1, 0.5]),
        ("even", 7, [8, 1, 0]),
    ],
)
def test_worked_values_of_mxfp4(rule, top, values):
    x, options = np.float32([top, 1.25, 0.3]), {"scheme": "mxfp4", "scale_rule": rule}
    made = ours.quantize(x, **options)
    codes, scale = exactly(equations.quantize, x, **options)
    assert (codes * scale).tolist() == ours.dequantize(*made, **options).tolist() == values
    for other in POWER_RULES:
        is_alike = ours.quantize(x, "mxfp4", scale_rule=other).scale == made.scale
        assert verdict(x, made, scheme="mxfp4", scale_rule=other) == (
            "pass" if is_alike else "fail"
        )


@pytest.mark.parametrize(
    ("format", "largest", "emax", "least"),
    [
        ("e4m3", 448, 8, 2**-9),
        ("e5m2", 57344, 15, 2**-16),
        ("e3m2", 28, 4, 1 / 16),
        ("e2m3", 7.5, 2, 1 / 8),
        ("e2m1", 6, 2, 1 / 2),
    ],
)
def test_each_element_saturates_and_underflows_where_it_should(format, largest, emax, least):
    x = np.float32([2 ** (emax + 1) * (1 - 2**-10), -least, least / 2, least * 0.51])
    options = {"scheme": "mxfp8", "format": format}
    for codes, scale, *_ in (
        ours.quantize(x, **options),
        exactly(equations.quantize, x, **options),
    ):
        assert (codes.tolist(), scale.tolist()) == ([largest, -least, 0, least], [1])


def test_the_worked_value_of_nvfp4():
    x = np.float32([7, 1.25, 0.3])
    made = ours.quantize(x, "nvfp4", tensor_scale=1)
    assert made.scale.tolist() == [1.125]
    assert ours.dequantize(*made, scheme="nvfp4").tolist() == [6.75, 1.125, 0.5625]
    assert verdict(x, made[:2], scheme="nvfp4") == "pass"
    assert verdict(x, made, scheme="nvfp4") == "fail"  # its amax gives another tensor scale
    two = np.float32([[7, 1.25, 0.3], [448 * 6, 0, 0]])
    codes, scale, outer = exactly(equations.quantize, two, scheme="nvfp4")
    assert ((codes * scale)[0].tolist(), outer) == ([6.75, 1.125, 0.5625], 1)


def test_a_float32_logarithm_may_miss_an_amax_one_ulp_past_a_threshold():
    x = np.nextafter(np.float32([448 * 2**-20]), np.inf)
    options = {"scheme": "mxfp8", "scale_rule": "rceil"}
    assert (
        ours.quantize(x, **options).scale == exactly(equations.quantize, x, **options)[1] == 2**-19
    )
    results = np.float32([448]), np.uint8([127 - 20])
    assert verdict(x, results, **options) == "pass"
    assert verdict(x * np.float32(1.0001), results, **options) == "fail"


def test_the_least_e8m0_scale_is_held_to_its_value():
    x = np.float32([2**-120])
    made = ours.quantize(x, "mxfp8")
    assert (made.codes, made.scale) == (128, 2.0**-127)
    assert verdict(x, made, scheme="mxfp8", profile="flush_to_zero=false") == "pass"
    for code in (64, 0):
        assert verdict(x, (np.float32([code]), np.uint8([0])), scheme="mxfp8") == "fail"


@pytest.mark.parametrize("scheme", ["float8+tensorwise", "float8+rowwise", "mxfp8"])
def test_a_tiny_amax_survives_a_product(scheme):
    x, ones = np.float32([[2**-124, 0]]), np.ones((2, 1), np.float32)
    a, b = ours.quantize(x, scheme), ours.quantize(ones, scheme, block=SCHEMES[scheme].other_block)
    inputs = a.codes, b.codes, a.scale, b.scale
    assert ours.scaled_matmul(*inputs, scheme=scheme) == 2.0**-124
    assert (
        truestep.check_op("scaled_matmul", inputs, x[:, :1] * np.nan, scheme=scheme).verdict
        == "fail"
    )
    overflowed = np.float32([[448, np.nan]]), np.float32([[np.inf]])
    assert verdict(x, overflowed, scheme=scheme, reciprocal=True) == "fail"


@pytest.mark.sampled(3)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_twin_the_definition_and_the_judge_agree(scheme):
    rng, block = np.random.default_rng(0), SCHEMES[scheme].other_block
    x, y = (rng.standard_normal(each).astype(np.float32) for each in ((3, 135), (135, 2)))
    a, b = ours.quantize(x, scheme), ours.quantize(y, scheme, block=block)
    true = exactly(equations.quantize, y, scheme=scheme, block=block)
    for mine, exact in zip(b, true, strict=False):
        np.testing.assert_allclose(mine, exact, rtol=2**-23)
    assert verdict(y, true, scheme=scheme, block=block) == "pass"
    inputs = [a.codes, b.codes, a.scale, b.scale, x[0, :2]]
    inputs += [a.tensor_scale, b.tensor_scale] * (scheme == "nvfp4")
    (product,) = exactly(equations.scaled_matmul, *inputs, scheme=scheme)
    np.testing.assert_allclose(ours.scaled_matmul(*inputs, scheme=scheme), product, atol=2e-5)
    for factor, outcome in ((1, "pass"), (1.0001, "fail")):
        got = np.float32(product * factor)
        assert truestep.check_op("scaled_matmul", inputs, got, scheme=scheme).verdict == outcome


@pytest.mark.parametrize("target", ["numpy", "cuda-host"])
def test_our_own_rows_pass(target):
    dtype = "bfloat16" if target == "numpy" else "float32"
    rows = truestep.check(target, op=["quantize", "scaled_matmul"], dtype=dtype).results
    assert [(each.verdict, each.notes) for each in rows] == [("pass", [])] * 2 * len(SCHEMES)


def test_a_block_that_is_not_finite_is_undecided_and_spares_the_others():
    x = np.ones((200, 32), np.float32)
    x[0, 3] = np.inf
    codes, scale, _ = ours.quantize(x, "mxfp8")
    assert np.isnan(codes[0]).all() and verdict(x, (codes, scale), scheme="mxfp8") == "pass"
    assert verdict(x[:2], (codes[:2], scale[:2]), scheme="mxfp8") == "undecided"
    codes[1, 0] = np.nan
    assert verdict(x, (codes, scale), scheme="mxfp8") == "fail"


def mx(x, fault=None):
    """MXFP4 by the floor rule, with E8M0 bytes."""
    x = x.astype(np.float32)
    starts = np.arange(0, x.shape[-1], 32)
    seen = x.copy() if fault == "no absolute value" else abs(x)
    if fault == "the last element is not seen" or (
        fault == "a short block is dropped" and x.shape[-1] % 32
    ):
        seen[..., -1 if "element" in fault else starts[-1] :] = 0
    amax = np.maximum.reduceat(seen, starts, -1)
    e = np.where(amax > 0, np.frexp(amax)[1] - 1 - 2, -127)
    if fault == "ceil":
        e = e + (np.frexp(amax)[0] > 0.5)
    if fault == "a stale scale" and e.size > 4:
        e.flat[-1] = e.flat[-2]
    e = np.clip(e, -127, 127)
    quotient = np.ldexp(x, -e[..., np.arange(x.shape[-1]) // 32] * (1 + (fault == "scaled twice")))
    grid = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 8][: 9 if fault == "no saturation" else 8])
    codes = np.clip(quotient, -6, 6).astype(E2M1).astype(np.float32)
    if fault == "truncation":
        codes = np.sign(x) * grid[np.searchsorted(grid, abs(quotient), "right") - 1]
    if fault in ("ties away", "no saturation"):
        away = (
            np.sign(x) * grid[np.searchsorted((grid[1:] + grid[:-1]) / 2, abs(quotient), "right")]
        )
        codes = away if fault == "ties away" else np.where(abs(away) > 6, away, codes)
    if fault == "no subnormals":
        codes = np.where(abs(codes) < 1, 0, codes)
    return codes, (e + 127).astype(np.uint8)


def rowwise(x, fault=None):
    axis = -2 if fault == "the wrong axis" else -1
    amax = x.float().abs().amax(axis, keepdim=True)
    scale = amax / (240 if fault == "the wrong largest" else 448)
    scale = scale if fault == "no guard" else scale.clamp(min=2.0**-126)
    if fault == "an infinite reciprocal":
        z = 448 / amax.where(amax > 0, 1)
        return (x * z).clamp(-448, 448).to(FP8), 1 / z
    if fault == "one scale for all":
        scale = scale.max().expand_as(scale)
    return (x / scale).clamp(-448, 448).to(FP8), scale


def failure(function, op="quantize", dtype="float32", **options):
    (row,) = truestep.check(function, op=op, dtype=dtype, options=options).results
    assert row.verdict == "fail"
    return row.counterexample


@pytest.mark.parametrize(
    ("fault", "output"),
    [
        *((x, "scale") for x in ("ceil", "no absolute value", "a stale scale")),
        *((x, "scale") for x in ("the last element is not seen", "a short block is dropped")),
        *((x, "codes") for x in ("truncation", "ties away", "no saturation", "no subnormals")),
        ("scaled twice", "codes"),
    ],
)
def test_a_planted_fault_of_an_mx_quantiser_is_found_in_its_part(fault, output):
    found = failure(mx, dtype="bfloat16", scheme="mxfp4", fault=fault)
    assert found.output == output
    assert found.causes == ["it conforms with options={'scale_rule': 'ceil'}"] * (fault == "ceil")


@pytest.mark.parametrize(
    "fault", ["the wrong largest", "one scale for all", "no guard", "an infinite reciprocal"]
)
def test_a_planted_fault_of_an_fp8_quantiser_comes_with_a_script(fault):
    found = failure(rowwise, scheme="float8+rowwise", fault=fault)
    (printed,) = printed_by(found.reproduction)
    if fault == "an infinite reciprocal":
        assert found.problem.startswith("scale[0, 0] is 0.0") and printed[1][0, 0] == 0
    else:
        np.testing.assert_equal(printed, found.got)


def test_a_scale_over_the_wrong_axis_is_refused_or_fails():
    with pytest.raises(UsageError, match=r"scale has shape \(1, 48\)"):
        failure(rowwise, scheme="float8+rowwise", fault="the wrong axis")
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    assert verdict(x, rowwise(x, "the wrong axis"), scheme="float8+rowwise") == "fail"
    assert (
        verdict(x, rowwise(x, "the wrong axis"), scheme="float8+rowwise", block=(-1, 1)) == "pass"
    )


def in_its_own_dtype(x):
    """With every step in the input's format, and a scale that multiplies."""
    z = 448 / x.abs().amax(-1, keepdim=True).clamp(min=1e-4)
    return z.float(), (x * z).clamp(-448, 448).to(FP8)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (mx, {"scheme": "mxfp4"}),
        (rowwise, {"scheme": "float8+rowwise"}),
        (in_its_own_dtype, {"scheme": "float8+rowwise", "reciprocal": True, "min_amax": 1e-4}),
    ],
)
def test_a_correct_quantiser_passes_and_is_identified(function, options):
    truestep.check(function, op="quantize", dtype="bfloat16", options=options).assert_passed()
    identity = truestep.identify(function)
    assert (identity.assumed, identity.differences) == (options, [])


def test_narrow_arithmetic_fails_a_profile_that_rules_it_out():
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    results, options = in_its_own_dtype(x)[::-1], {"scheme": "float8+rowwise", "reciprocal": True}
    assert verdict(x, results, **options) == "pass"
    assert verdict(x, results, profile="compute=float32", **options) == "fail"


def test_check_call_gives_a_kernel_the_options_that_it_names():
    x = np.random.default_rng(0).standard_normal((8, 64)).astype(np.float32)
    for fault, outcome in ((None, "pass"), ("truncation", "fail")):
        report = truestep.check_call(mx, "quantize", (x,), scheme="mxfp4", fault=fault)
        assert report.verdict == outcome
    truestep.check_call(simulated, "quantize", (x,), scheme="nvfp4").assert_passed()


def test_a_floor_on_the_amax_is_named():
    found = failure(in_its_own_dtype, scheme="float8+rowwise", reciprocal=True)
    assert found.causes == ["it conforms with options={'min_amax': 0.0001}"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("rule", POWER_RULES)
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4"])
def test_identify_names_the_scale_rule(scheme, rule):
    identity = truestep.identify(lambda x: ours.quantize(x, scheme, scale_rule=rule))
    assert identity.rule == rule and f"--op quantize --set scheme={scheme}" in str(identity)


def simulated(x, scheme, fault=None, **options):
    """It returns codes times scales, in the input's dtype."""
    made = ours.quantize(x, scheme, **options)
    values = ours.dequantize(*made, scheme=scheme, block=options.get("block"))
    return {None: values, "none": x, "codes": made.codes}[fault].astype(x.dtype)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("options", "own"),
    [
        ({"scheme": "mxfp4", "scale_rule": "even"}, {}),
        ({"scheme": "float8+rowwise"}, {}),
        ({"scheme": "nvfp4"}, {}),
        ({"scheme": "nvfp4", "one_level": True}, {"tensor_scale": 1}),
    ],
)
def test_a_simulated_quantiser_passes_and_is_identified(options, own):
    def function(x):
        return simulated(x, **{k: v for k, v in options.items() if k != "one_level"}, **own)

    truestep.check(function, op="quantize", dtype="bfloat16", options=options).assert_passed()
    assert truestep.identify(function).assumed == options


@pytest.mark.sampled(5)
@pytest.mark.parametrize("scheme", ["float8+tensorwise", "mxfp8", "nvfp4"])
def test_a_simulated_quantiser_that_is_wrong_fails(scheme):
    for fault in ("none", "codes"):
        found = failure(simulated, dtype="bfloat16", scheme=scheme, fault=fault)
        assert printed_by(found.reproduction) == [found.got]
    x = np.random.default_rng(0).standard_normal((16, 64)).astype(np.float32)
    assert verdict(x, simulated(x, scheme, scale_rule="ceil"), scheme=scheme) == "fail"


def test_identify_tells_wrong_codes_from_an_unknown_rule():
    truncating = truestep.identify(mx, options={"fault": "truncation"})
    assert truncating.rule == "floor" and "its codes" in truncating.differences[0]
    unknown = truestep.identify(rowwise, options={"fault": "the wrong largest"})
    assert unknown.rule is None and "no known scale rule" in str(unknown)


def test_a_delayed_scale_leaves_the_codes_to_be_judged():
    x, scale = np.float32([1, 1000, -3.3]), np.float32(2)
    options = {"scheme": "float8+tensorwise", "scale_rule": "any"}
    report = truestep.check_op(
        "quantize", (x,), (np.clip(x / 2, -448, 448).astype(E4M3), scale), **options
    )
    assert report.verdict == "pass" and "not judged: how the scales" in str(report)
    assert verdict(x, ((x / 2).astype(E4M3), scale), **options) == "fail"


def test_each_way_of_holding_codes_and_scales_is_read():
    x = np.random.default_rng(0).standard_normal((2, 64)).astype(np.float32)
    codes, scale, _ = ours.quantize(x, "mxfp4")
    bits, powers = codes.astype(E2M1).view(np.uint8), scale.astype(ml_dtypes.float8_e8m0fnu)
    packed, exponents = bits[:, ::2] | bits[:, 1::2] << 4, powers.view(np.uint8)
    in_torch = torch.tensor(packed).view(torch.float4_e2m1fn_x2)
    for held in (codes, codes.astype(E2M1), codes.astype(E4M3), bits, packed, in_torch):
        assert verdict(x, (held, scale), scheme="mxfp4") == "pass"
    for held in (powers, exponents.ravel(), torch.tensor(exponents).view(torch.float8_e8m0fnu)):
        assert verdict(x, (codes, held), scheme="mxfp4") == "pass"
    swapped = truestep.check_op(
        "quantize", (x,), (packed << 4 | packed >> 4, scale), scheme="mxfp4"
    )
    assert swapped.results[0].counterexample.causes == ["it conforms with high_first=True"]
    padded = truestep.check_op("quantize", (x,), (codes, np.ones((32, 16))), scheme="mxfp4")
    assert "neither padded nor swizzled" in padded.results[0].reason


def test_a_value_between_two_admitted_codes_is_no_code():
    x, scale = np.float32([7.5, 18]), np.float32(3)
    options = {"scheme": "float8+tensorwise", "format": "e2m1"}
    outcomes = [verdict(x, (np.float32([code, 6]), scale), **options) for code in (2, 2.5, 3)]
    assert outcomes == ["pass", "fail", "pass"]


def blockwise(a, b, scale_a, scale_b, out_dtype, fault=None):
    """As DeepSeek-V3 does: a float32 sum for each block, which is then scaled."""
    total = torch.zeros(len(a), b.shape[1])
    starts = range(0, a.shape[1] - 127 * (fault == "a short block is dropped"), 128)
    for at, start in enumerate(starts):
        part = a[:, start : start + 128].float() @ b[start : start + 128].float()
        at = min(at, 3) if fault == "a stale scale" else at
        columns = scale_b[at].repeat_interleave(128)[: b.shape[1]]
        if fault == "the first column's scale":
            columns = columns[0]
        total += part * scale_a[:, at, None] * columns ** (1 + (fault == "scaled twice"))
        if fault == "a narrow sum":
            total = total.bfloat16().float()
    return total.to(out_dtype)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "fault",
    [
        "the first column's scale",
        "a short block is dropped",
        "a stale scale",
        "scaled twice",
        "a narrow sum",
    ],
)
def test_a_planted_fault_of_a_product_comes_with_a_script(fault):
    dtype = "float32" if fault == "a narrow sum" else "bfloat16"
    found = failure(blockwise, "scaled_matmul", dtype, scheme="float8+blockwise", fault=fault)
    assert printed_by(found.reproduction) == [found.got]


@pytest.mark.full
def test_a_correct_product_passes_in_each_format():
    report = truestep.check(blockwise, op="scaled_matmul", options={"scheme": "float8+blockwise"})
    assert [each.verdict for each in report.results] == ["pass"] * 3


def packed_product(a, weight, scale_a, scale_b):
    def values(codes, scale):
        halves = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1).view(E2M1)
        powers = np.ldexp(1.0, scale.astype(int) - 127).repeat(32, 1)[:, : halves.shape[1]]
        return (halves.astype(float) * powers).astype(np.float32)

    return (values(a, scale_a) @ values(weight, scale_b).T).astype(BFLOAT16)


def test_a_product_is_given_its_inputs_as_it_holds_them():
    options = {"scheme": "mxfp4", "codes": "bytes", "scales": "bytes", "transposed": True}
    rows = truestep.check(packed_product, op="scaled_matmul", options=options).results
    assert [each.verdict for each in rows] == ["skip", "skip", "pass"]


def test_an_mx_product_in_bfloat16_shows_a_tile_that_is_off_by_one_percent():
    x = np.random.default_rng(0).standard_normal((128, 256)).astype(np.float32)
    a, b = ours.quantize(x, "mxfp8"), ours.quantize(x.T, "mxfp8", block=(32, 1))
    inputs = a.codes, b.codes, a.scale, b.scale
    got = ours.scaled_matmul(*inputs, scheme="mxfp8")
    for factor, outcome in ((1, "pass"), (1.01, "fail")):
        got[64:, :32] *= factor
        report = truestep.check_op("scaled_matmul", inputs, got.astype(BFLOAT16), scheme="mxfp8")
        assert report.verdict == outcome


def test_an_fp8_tensor_core_needs_its_profile():
    """Sums that keep 14 bits, at scales far from 1."""
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(0, 448, shape).astype(E4M3) for shape in ((64, 256), (256, 64)))
    scale, total = np.float32(1e-9), np.zeros((64, 64), np.float32)
    for start in range(0, 256, 32):
        total += a[:, start : start + 32].astype(np.float32) @ b[start : start + 32].astype(
            np.float32
        )
        total = (total.view(np.int32) & -(1 << 10)).view(np.float32)
    inputs = a, b, scale, scale
    for profile, factor, outcome in (
        (None, 1, "fail"),
        ("cuda", 1, "pass"),
        ("cuda", 1.25, "fail"),
    ):
        got, scheme = total * scale * scale * np.float32(factor), "float8+tensorwise"
        report = truestep.check_op("scaled_matmul", inputs, got, scheme=scheme, profile=profile)
        assert report.verdict == outcome


ONES = np.ones((2, 32), np.float32)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: truestep.check(mx, op="quantize"), "needs a scheme"),
        (lambda: truestep.check(op="quantize", options={"scheme": "mxfp"}), "did you mean"),
        (lambda: truestep.check(op="quantize", options={"reciprocal": True}), "reciprocal"),
        (lambda: truestep.check(op="quantize", rank=2), "do not apply"),
        (lambda: truestep.check(str, op="quantize", options={"scheme": "mxfp8"}), "a class"),
        (lambda: verdict(ONES, (), scheme="mxfp8"), "must be a tuple of codes, scale"),
        (lambda: verdict(ONES, (ONES, ONES), scheme="mxfp8", blocks=3), "did you mean 'block'"),
        (lambda: verdict(ONES, (ONES, ONES), scheme="mxfp8", format="bfloat16"), "8 bits or fewer"),
        (lambda: verdict(ONES.astype(int), (ONES, ONES), scheme="mxfp8"), "floating-point"),
        (lambda: truestep.check_vjp("quantize", (ONES,), ONES, (ONES,)), "codes and scales"),
        (lambda: ours.quantize(ONES, "mxfp8", block=0), "must hold lengths"),
        (lambda: ours.quantize(ONES[0], "mxfp8", block=(2, 2)), "has no blocks"),
        (lambda: ours.scaled_matmul(ONES, ONES.T, ONES, ONES, scheme="mxfp8"), "scale_a has shape"),
    ],
)
def test_a_wrong_call_is_told_why(call, words):
    with pytest.raises(UsageError, match=words):
        call()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_empty_tensor_has_no_scales(scheme):
    for shape in ((0, 40), (3, 0)):
        made = ours.quantize(x := np.zeros(shape, np.float32), scheme)
        assert made.codes.shape == ours.dequantize(*made, scheme=scheme).shape == shape
        assert verdict(x, made, scheme=scheme) == "undecided"


def test_a_simulated_quantiser_in_jax_is_judged():
    jnp = pytest.importorskip("jax.numpy")

    def quantised(x):
        return jnp.zeros_like(x)

    options = {"scheme": "float8+tensorwise"}
    report = truestep.check(quantised, op="quantize", dtype="float32", options=options, budget=0)
    assert report.verdict == "fail"

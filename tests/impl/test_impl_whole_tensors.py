"""The rules whose step takes sums or matrix products: LAMB, Adafactor and Muon."""

import signal

import numpy as np
import pytest
import torch
from impl_support import BFLOAT16, DTYPES, STAGED_RULES, build, frozen, normal, snapshot
from test_impl_layouts import LAYOUTS, check_layouts

import truestep
from truestep import UsageError
from truestep.impl import optim
from truestep.impl.cpu import blas, compiler, passes, threads
from truestep.impl.devices import to_host
from truestep.impl.fused import rough_products

each_rule = pytest.mark.parametrize("rule", STAGED_RULES)


def stepped(rule, shape, dtype="float32", put=np.asarray, **options):
    """The parameter and its state after two steps."""
    param = put(normal(0, shape, dtype))
    opt = build(rule, [param], **options)
    for seed in (1, 2):
        opt.step([put(normal(seed, shape, dtype))])
    return {k: to_host(x) for k, x in (opt.state_dict()["state"][0] | {"param": param}).items()}


def assert_close(got, expected, tolerance):
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        own, values = np.asarray(got[name], float), np.asarray(values, float)
        assert own.shape == values.shape
        assert np.abs(own - values).max() <= tolerance * np.abs(values).max(), name


@pytest.mark.parametrize("shape", [(), (70001,), (19, 35), (301, 450), (40000, 2), (3, 2, 99, 131)])
@pytest.mark.parametrize(
    "options",
    [{}, {"beta2_decay": -0.5, "eps": (0.5, 2.0), "d": 1.25, "weight_decay": 1, "maximize": True}],
    ids=["default", "full"],
)
def test_adafactor_agrees_with_torch(shape, options):
    tensor = torch.tensor(param := normal(0, shape, "float64"))
    ours, theirs = (
        optim.Adafactor([param], 0.6, **options),
        torch.optim.Adafactor([tensor], 0.6, **options),
    )
    for seed in range(1, 5):
        tensor.grad = torch.tensor(grad := normal(seed, shape, "float64") * seed)
        ours.step([grad])
        theirs.step()
    got = ours.state_dict()["state"][0] | {"param": param}
    assert_close(got, theirs.state[tensor] | {"param": tensor}, 1e-12)


@pytest.mark.parametrize("shape", [(1, 1), (7, 20), (20, 7), (300, 270)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "ns_steps": 0, "adjust_lr_fn": "original", "eps": 9.0},
        {"ns_coefficients": (1.5, -0.5, 0.125), "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"},
    ],
    ids=["default", "no iteration", "full"],
)
def test_muon_agrees_with_torch_without_its_cast(shape, options, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    tensor = torch.tensor(param := normal(0, shape, "float64"))
    ours, theirs = optim.Muon([param], 0.5, **options), torch.optim.Muon([tensor], 0.5, **options)
    for seed in (1, 2):
        tensor.grad = torch.tensor(grad := normal(seed, shape, "float64"))
        ours.step([grad])
        theirs.step()
    got = ours.state_dict()["state"][0] | {"param": param}
    assert_close(got, theirs.state[tensor] | {"param": tensor, "step": 2}, 1e-12)


@pytest.mark.parametrize("shape", [(), (70001,), (3, 5, 7)])
def test_lamb_scales_adams_step_to_the_norm_of_the_parameter(shape):
    param, adam = normal(0, shape, "float64"), np.zeros(shape)
    options = {"betas": (0.5, 0.75), "eps": 0.25, "maximize": True}
    ours, inner = (
        optim.LAMB([param], 0.5, weight_decay=2, **options),
        optim.Adam([adam], 1, **options),
    )
    for seed in range(1, 4):
        adam[...] = 0
        inner.step([grad := normal(seed, shape, "float64")])
        direction = 2 * param - adam
        expected = param - 0.5 * np.linalg.norm(param) / np.linalg.norm(direction) * direction
        ours.step([grad])
        assert_close({"param": param}, {"param": expected}, 1e-13)


def test_lambs_ratio_is_1_where_a_norm_is_0():
    params = [np.zeros(2), np.ones(2)]
    optim.LAMB(params, lr=0.5, eps=1).step([np.ones(2), np.zeros(2)])
    np.testing.assert_allclose(params, [[-0.25, -0.25], [1, 1]], rtol=1e-14)


def test_adafactors_default_floor_is_each_parameters_own_epsilon():
    params = [np.zeros(1, BFLOAT16), np.zeros(1, "float32")]
    optim.Adafactor(params, lr=1, eps=(None, 1)).step([np.full_like(x, 2**-13) for x in params])
    assert [float(each[0]) for each in params] == [-(2**-6), -1]


@each_rule
def test_squares_of_float16_do_not_overflow(rule):
    params = [np.full((8, 40), 1000, dtype) for dtype in ("float16", "float32")]
    build(rule, params, state_dtype="float32").step([np.full_like(x, 30000) for x in params])
    assert params[1][0, 0] < 999 and np.array_equal(params[0], params[1].astype("float16"))


@each_rule
def test_layouts_do_not_change_the_bits(rule):
    pairs = zip(LAYOUTS, LAYOUTS[::-1], strict=True)
    check_layouts(rule, BFLOAT16, (23, 29), pairs, rounding="stochastic")


@each_rule
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_threads_do_not_change_the_bits(rule, dtype, monkeypatch):
    results = []
    for limit in (1, 3):
        monkeypatch.setattr(threads, "LIMIT", limit)
        results.append(frozen(stepped(rule, (270, 515), dtype)))
    assert results[0] == results[1]


@each_rule
def test_tiles_do_not_change_stochastic_rounding(rule, monkeypatch):
    def run(tiles):
        monkeypatch.setattr(passes, "_tiles", lambda shape, limit: (tiles, 1))
        return stepped(rule, (9, 70), BFLOAT16, rounding="stochastic")["param"]

    assert np.array_equal(run((1, 1, 1)), run((1, 2, 3)))


@each_rule
def test_an_empty_tensor_only_counts_its_step(rule):
    params = [np.zeros((3, 0)), np.zeros((0, 3)), np.ones((2, 2))]
    opt = build(rule, params)
    before = opt.state_dict()["state"]
    opt.step([np.ones_like(each) for each in params])
    after = opt.state_dict()["state"]
    assert frozen([after[0], after[1]]) == frozen([before[at] | {"step": 1} for at in (0, 1)])
    assert (params[2] < 1).all()


@each_rule
def test_a_parameter_may_be_its_own_gradient_but_not_anothers(rule):
    start = normal(0, (9, 70))
    param, expected = start.copy(), start.copy()
    opt = build(rule, [param, other := start.copy()])
    opt.step([param, None])
    build(rule, [expected]).step([start])
    assert np.array_equal(param, expected)
    with pytest.raises(UsageError, match="gradient 1 shares memory with parameter 0"):
        opt.step([start, param])
    assert np.array_equal(param, expected) and np.array_equal(other, start)


@each_rule
@pytest.mark.parametrize(
    ("dtype", "rounding", "tolerance"),
    [("float64", "nearest", 1e-13), (BFLOAT16, "stochastic", 0), ("float16", "kahan", 2**-10)],
    ids=str,
)
def test_a_gpu_gives_the_results_of_the_cpu(device, rule, dtype, rounding, tolerance):
    def put(array):
        return device.put(array.T.copy()).T if dtype == "float64" else device.put(array)

    here, there = (stepped(rule, (9, 21), dtype, x, rounding=rounding) for x in (np.asarray, put))
    if rounding == "kahan":  # it is a small difference of large numbers
        assert_close({"": there.pop("compensation")}, {"": here.pop("compensation")}, 0.01)
    assert_close(there, here, tolerance)


@each_rule
def test_an_audit_judges_it(rule):
    param = normal(0, (6, 10))
    opt = build(rule, [param])
    with truestep.audit(opt, cases=None) as audit:
        for seed in range(1, 4):
            opt.step([normal(seed, param.shape)])
    audit.report.assert_passed()


def test_ctrl_c_arrives_after_the_whole_step(monkeypatch):
    def run():
        opt = build("adafactor", [normal(0, (3, 4)), normal(1, 5)])
        return opt, lambda: opt.step([normal(2, (3, 4)), normal(3, 5)])

    (whole, step), (broken, broken_step), tiles = run(), run(), passes._tiles
    step()
    monkeypatch.setattr(
        passes, "_tiles", lambda *x: signal.raise_signal(signal.SIGINT) or tiles(*x)
    )
    with pytest.raises(KeyboardInterrupt):
        broken_step()
    assert snapshot(broken) == snapshot(whole)


@pytest.mark.parametrize("shape", [(), (4,), (2, 2, 2)])
def test_muon_refuses_what_is_no_matrix(shape):
    with pytest.raises(UsageError, match=r"only matrices, but parameter 1 has shape \(.*AdamW"):
        optim.Muon([np.ones((2, 2)), np.ones(shape)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_muon_does_not_normalise_its_buffer(dtype):
    opt = optim.Muon([np.zeros((2, 2), dtype)], momentum=0.75, nesterov=False)
    opt.step([np.diag([3, 4]).astype(dtype)])
    assert opt.state_dict()["state"][0]["momentum_buffer"].tolist() == [[0.75, 0], [0, 1]]


def test_a_saved_factor_of_the_wrong_shape_is_refused():
    opt = optim.Adafactor([np.ones((2, 3))])
    saved = opt.state_dict()
    saved["state"][0]["row_var"] = np.ones((2, 3))
    with pytest.raises(UsageError, match=r"'row_var' .* but it must have \(2, 1\)"):
        opt.load_state_dict(saved)


@pytest.mark.parametrize("means", ["bfloat16", "blas", "numpy"])
def test_each_way_to_multiply_is_exact_on_small_integers(means, monkeypatch):
    if means != "bfloat16":
        monkeypatch.setattr(rough_products, "has_bfloat16_products", lambda: False)
    elif not compiler.has_bfloat16_products():
        pytest.skip("this CPU has no bfloat16 dot product")
    if means == "numpy":
        monkeypatch.setattr(blas, "LIBRARY", None)
    x, y = (np.rint(3 * normal(0, shape)) for shape in ((301, 333), (333, 49)))
    for left, right, is_symmetric in ((x, y, False), (x, x.T, True), (x.T, x, True)):
        out = np.full((len(left), right.shape[1]), np.nan, "float32")
        rough_products.multiply(left, right, out, is_symmetric)
        assert np.array_equal(out, left @ right)


@pytest.mark.parametrize("shape", [(130, 200), (200, 130)])
def test_a_large_muon_step_errs_less_than_torchs(shape):
    """Both may multiply in bfloat16."""
    grad, (true, own) = normal(0, shape), (np.zeros(shape, x) for x in ("float64", "float32"))
    for param in (true, own):
        optim.Muon([param]).step([grad.astype(param.dtype)])
    tensor = torch.zeros(shape)
    tensor.grad = torch.tensor(grad)
    torch.optim.Muon([tensor]).step()
    assert np.linalg.norm(own - true) < np.linalg.norm(tensor.numpy() - true)

"""The adapters of the libraries agree with each other, and with their own source text."""

import sys

import jax
import numpy as np
import pytest

import truestep
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import place
from truestep.adapters.jax.ops import JaxOp
from truestep.adapters.limits import INTEGER, MOST_WORK, Limits, aspects_of
from truestep.adapters.numpy import ImplOp
from truestep.adapters.op_calls import plain_arrays, plain_case
from truestep.adapters.torch import TorchOp
from truestep.core.op_table import OPS, get_op
from truestep.judge.arrays import to_numpy

# Where the libraries spell the same call differently.
AWKWARD = [
    ("logsumexp", [(2, 3)], {"keepdim": True}),
    ("var", [(2, 3)], {"dim": ()}),
    ("softmax", [()], {}),
    ("gelu", [(3,)], {"approximate": "tanh"}),
    ("dropout", [(4,), (4,)], {"p": 1.0}),
    ("slice", [(2, 7)], {"dim": -1, "start": -6, "end": 100, "step": 2}),
    ("gather", [(3, 4), (2, 5)], {"dim": 1}),
    ("conv2d", [(2, 4, 5, 6), (2, 2, 2, 3), None], {"groups": 2, "padding": "same"}),
    ("max_pool2d", [(1, 2, 6, 7)], {"kernel_size": 3, "stride": 2, "ceil_mode": True}),
    ("avg_pool2d", [(1, 2, 6, 7)], {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
    ("layer_norm", [(2, 2, 3), None, (2, 3)], {}),
    ("batch_norm", [(4, 3, 2), None, None, (3,), None], {"training": True}),
    ("attention", [(2, 3, 4), (2, 5, 4), (2, 5, 4)], {"is_causal": True, "scale": 0.25}),
    ("cross_entropy", [(2, 3, 4), (2, 4)], {"label_smoothing": 0.25, "reduction": "none"}),
    ("cross_entropy", [(3, 4), (3,)], {"ignore_index": 0, "reduction": "sum"}),
    ("cross_entropy", [(2, 3), (2, 3)], {"label_smoothing": 0.25}),
    ("kl_div", [(2, 3), (2, 3)], {"reduction": "batchmean", "log_target": True}),
    ("rope", [(2, 3, 7), (3, 4), (3, 4)], {"interleaved": True}),
]
NOT_IN_JAX = ("swiglu", "geglu", "rope", "linear_cross_entropy")
CASES = [(op, plain_case(op)) for op in OPS.values()]
CASES += [(get_op(name), OpCase(tuple(shapes), attributes=x)) for name, shapes, x in AWKWARD]


def assert_same(got, wanted, rtol):
    assert [x is None for x in got] == [x is None for x in wanted]
    for x, y in zip(got, wanted, strict=True):
        if x is not None:
            np.testing.assert_allclose(to_numpy(x, "it"), y, rtol=rtol, atol=rtol, strict=True)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("op", "case"), CASES, ids=[op.name for op, _ in CASES])
def test_the_libraries_agree_in_float64(op, case):
    inputs, cotangent = plain_arrays(op, case, np.float64)
    # jax's attention takes its softmax in float32.
    tolerance = 1e-6 if op.family.name == "attention" else 1e-12
    for seed in (None, cotangent):
        wanted = TorchOp(op).call(inputs, seed, case.attributes)
        for target in (ImplOp(op), JaxOp(op))[: 1 + (op.name not in NOT_IN_JAX)]:
            assert_same(target.call(inputs, seed, case.attributes), wanted, tolerance)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("adapter", [ImplOp, TorchOp, JaxOp])
@pytest.mark.parametrize("name", ["where", "embedding", "concatenate"])
def test_the_source_makes_the_same_call(adapter, name):
    target, case = adapter(OPS[name]), plain_case(OPS[name])
    inputs, cotangent = plain_arrays(target.op, case, np.float16)
    inputs = [place(each.array, "strided") for each in inputs]
    for seed in (None, cotangent):
        names = {}
        exec("\n".join(target.source(inputs, seed, case.attributes)), names)
        assert_same(names["results"], target.call(inputs, seed, case.attributes), 0)


@pytest.mark.parametrize(
    ("name", "limits", "shapes", "attributes", "fitted"),
    [
        ("softmax", Limits({"dim": -1}), [(4099, 2)], {"dim": 0}, [(2, 4099)]),
        ("softmax", Limits({"dim": 1}), [(4099,)], {}, [(1, 4099)]),
        ("softmax", Limits(ranks=(2,)), [(2, 3, 500)], {"dim": 2}, [(6, 500)]),
        ("sum", Limits(forms={"dim": [INTEGER]}), [(5, 2, 7)], {"dim": (0, 2)}, [(1, 2, 35)]),
        ("add", Limits(ranks=(2,)), [(2, 3, 4), (4,)], {}, [(6, 4), (1, 4)]),
        ("matmul", Limits(ranks=(2,)), [(1025,), (1025,)], {}, [(1, 1025), (1025, 1)]),
        ("cross_entropy", Limits(ranks=(2,)), [(2, 9, 3), (2, 3)], {}, [(6, 9), (6,)]),
        (
            "max_pool2d",
            Limits({"kernel_size": 5}),
            [(1, 1, 2, 9)],
            {"kernel_size": 2},
            [(1, 1, 6, 9)],
        ),
        (
            "layer_norm",
            Limits(forms={"normalized_shape": [INTEGER]}, required=frozenset(["bias"])),
            [(2, 3, 4), (3, 4), None],
            {},
            [(2, 12), (12,), (12,)],
        ),
        (
            "linear",
            Limits(sizes={"weight": (128, MOST_WORK // 256)}),
            [(16, 3), (2, 3), None],
            {},
            [(2, 256), (128, 256), None],
        ),
    ],
)
def test_a_case_is_adapted_and_keeps_its_long_axis(name, limits, shapes, attributes, fitted):
    case = limits.fit(OPS[name], OpCase(tuple(shapes), "spread", attributes))
    assert (list(case.shapes), case.values) == (fitted, "spread")
    assert limits.fit(OPS[name], case) == case


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_form_can_be_reached_and_a_fitted_case_stays(op):
    for name, aspect in aspects_of(op).items():
        for form in aspect.forms:
            limits = Limits(forms={name: [form]})
            case = limits.fit(op, plain_case(op))
            assert aspect.form(case) == form
            assert limits.fit(op, case) == case
    limits = Limits(ranks=(4,) if op.name.endswith("2d") else (2,))
    assert len(limits.fit(op, plain_case(op)).shapes[0]) in limits.ranks


@pytest.mark.parametrize(("missing", "op"), [("jax", "relu"), ("optax", "mse")])
def test_a_missing_library_is_a_usage_error(monkeypatch, missing, op):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(truestep.UsageError, match=f"needs {missing} installed"):
        truestep.check("jax", op=op)

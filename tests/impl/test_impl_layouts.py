"""Any shape and any strides give the bits that a plain contiguous array gives."""

import itertools
import os
import tracemalloc

import numpy as np
import pytest
from impl_support import BFLOAT16, DTYPES, FULL_RULES, build, frozen, normal

from truestep.impl import optim
from truestep.impl.cpu import threads
from truestep.impl.cpu.batch import THREADING_THRESHOLD

GAP = 0x5A


def lay_out(values, layout):
    """A view that holds `values`, and the bytes under it, which hold GAP wherever it does not."""
    shape, size = values.shape, values.itemsize
    memory = np.full(2 * (values.size + sum(shape) + 1) * size * 2**values.ndim + 1, GAP, "uint8")

    def block(shape, offset=0):
        return np.ndarray(shape, values.dtype, memory, offset)

    if layout == "fortran":
        view = block(shape[::-1]).T
    elif layout == "rolled":
        view = np.moveaxis(block((*shape[1:], shape[0])), -1, 0)
    elif layout == "strided":
        view = block([2 * each for each in shape])[(slice(None, None, 2),) * len(shape)]
    elif layout == "padded":
        view = block((*shape[:-1], shape[-1] + 1))[..., 1:]
    elif layout == "reversed":
        view = np.flip(block(shape))
    else:
        view = block(shape, {"plain": 0, "offset": size, "unaligned": 1}[layout])
    view[...] = values
    return view, memory


LAYOUTS = ["plain", "fortran", "rolled", "strided", "padded", "reversed", "offset", "unaligned"]


def after_two_steps(rule, params, grads, **options):
    opt = build(rule, params, **options)
    opt.step(grads)
    opt.step(grads)
    return frozen([params, opt.state_dict()["state"]])


def check_layouts(rule, dtype, shape, pairs, **options):
    start, grad = normal(0, shape, dtype), normal(1, shape, dtype)
    expected = after_two_steps(rule, [start.copy()], [grad], **options)
    for param_layout, grad_layout in pairs:
        param, under_param = lay_out(start, param_layout)
        view, under_grad = lay_out(grad, grad_layout)
        view.flags.writeable = False
        before = under_grad.copy()
        assert after_two_steps(rule, [param], [view], **options) == expected
        assert np.array_equal(under_grad, before)
        assert np.array_equal(under_param, lay_out(param, param_layout)[1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1,), (33,), (1, 5), (23, 29), (3, 1, 7, 31)], ids=str)
def test_every_pair_of_layouts(dtype, shape):
    check_layouts("adam", dtype, shape, itertools.product(LAYOUTS, LAYOUTS))


@pytest.mark.parametrize("rule", FULL_RULES)
def test_layouts_with_wide_state(rule):
    pairs = zip(LAYOUTS, LAYOUTS[::-1], strict=True)
    check_layouts(rule, BFLOAT16, (5, 7, 19), pairs, state_dtype="float32")


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_layouts_across_threads(limit, monkeypatch):
    monkeypatch.setattr(threads, "LIMIT", limit)
    shape = (3, 101, THREADING_THRESHOLD // 100)
    check_layouts("adamw", "float32", shape, zip(LAYOUTS, LAYOUTS[::-1], strict=True))


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_each_element_of_a_list_is_updated_once(limit, monkeypatch):
    monkeypatch.setattr(threads, "LIMIT", limit)
    sizes = [0, 1, 63, 64, 65, 2**14 - 1, 2**14, 0, 3 * THREADING_THRESHOLD + 1, *range(300), 0]
    params = [np.zeros(size, dtype) for size, dtype in zip(sizes, itertools.cycle(DTYPES))]
    grads = [normal(seed, each.shape, each.dtype) for seed, each in enumerate(params)]
    optim.SGD(params, lr=1.0).step(grads)
    assert all(np.array_equal(param, -grad) for param, grad in zip(params, grads, strict=True))


@pytest.mark.parametrize("shape", [(), (1, 1), (0,), (3, 0, 2), (1,) * 60 + (2, 3)], ids=len)
def test_extreme_shapes(shape):
    param = np.zeros(shape)
    opt = optim.SGD([param], lr=1.0, momentum=0.5)
    opt.step([np.broadcast_to(1.0, shape)])
    state = opt.state_dict()["state"][0]
    assert frozen(param) == frozen(np.full(shape, -1.0))
    assert frozen(state) == frozen({"step": 1, "momentum_buffer": np.ones(shape)})


def test_an_empty_last_tensor_cancels_nothing():
    params = [np.zeros(1), np.zeros(0)]
    optim.SGD(params, lr=1.0).step([np.ones(1), np.ones(0)])
    assert params[0][0] == -1


def test_a_numpy_scalar_is_a_gradient_of_rank_0():
    param = np.array(2, "float32")
    optim.SGD([param], lr=0.25).step([2 * param])
    assert param == 1


@pytest.mark.parametrize("source", [(), (40,), (30, 1)], ids=str)
def test_broadcast_gradient(source):
    grad = np.broadcast_to(normal(0, source), (30, 40))
    expected = after_two_steps("adam", [normal(1, (30, 40))], [grad.copy()])
    assert after_two_steps("adam", [normal(1, (30, 40))], [grad]) == expected


def test_interleaved_parameters_and_gradients():
    table = np.arange(40.0).reshape(10, 4)
    expected = table.copy()
    expected[:, ::2] -= expected[:, 1::2]
    optim.SGD([table[:, 0], table[:, 2]], lr=1.0).step([table[:, 1], table[:, 3]])
    assert np.array_equal(table, expected)


def test_thousands_of_interleaved_parameters():
    table = np.zeros((3, 5000))
    optim.SGD(list(table.T), lr=1.0).step([np.ones(3)] * 5000)
    assert (table == -1).all()


@pytest.mark.parametrize("layout", ["plain", "strided"])
def test_a_parameter_may_be_its_own_gradient(layout):
    start = normal(0, (9, 70))
    param, expected = lay_out(start, layout)[0], start.copy()
    build("adam", [param]).step([param[...]])
    build("adam", [expected]).step([start])
    assert np.array_equal(param, expected)


def test_a_memory_mapped_parameter(tmp_path):
    param = np.memmap(tmp_path / "weights", "float32", "w+", shape=(4, 5))
    optim.SGD([param], lr=1.0, momentum=0.5).step([np.ones_like(param)])
    param.flush()
    assert np.fromfile(tmp_path / "weights", "float32").tolist() == [-1] * 20


@pytest.mark.parametrize("layout", ["plain", "strided"])
def test_a_step_allocates_no_array(layout):
    param, grad = lay_out(np.ones((500, 500), BFLOAT16), layout)[0], np.ones((500, 500), BFLOAT16)
    opt = optim.AdamW([param])
    opt.step([grad.T])
    tracemalloc.start()
    opt.step([grad.T])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < param.nbytes / 20


@pytest.mark.skipif("TRUESTEP_HUGE" not in os.environ, reason="needs 5 GB; set TRUESTEP_HUGE=1")
def test_more_than_2_to_the_31_elements():
    param = np.zeros(2**31 + 17, "float16")
    optim.SGD([param], lr=1.0).step([np.broadcast_to(np.float16(1), param.shape)])
    bits = param.view("uint16")
    assert bits.min() == bits.max() == np.float16(-1).view("uint16")

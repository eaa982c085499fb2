"""The ops on a GPU and on its stand-in, against those on the CPU."""

import itertools

import numpy as np
import pytest
from impl_op_cases import CASES, draw, is_float
from impl_support import BFLOAT16, DTYPES, frozen, normal

from truestep.core.errors import UsageError
from truestep.core.formats import get_format
from truestep.core.op_table import OPS
from truestep.impl import ops
from truestep.impl.cuda.ops.fused import FUSED
from truestep.impl.cuda.ops.launching import converted
from truestep.impl.devices import device_of, get_device, to_host
from truestep.impl.numbers import rounded
from truestep.impl.ops.kernels import ArrayKernel, KernelCall, kernel

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DOUBLE, SINGLE = DTYPES[:2]
TOLERANCES = dict(zip(DTYPES, [1e-13, 1e-5, 2**-10, 2**-7], strict=True))


def call_of(op, inputs, attributes, dtype, wanted=None, **where):
    shapes = [None if each is None else each.shape for each in inputs]
    wanted = wanted or [role == "real" for role in op.roles(shapes)]
    return KernelCall(op, shapes, op.resolve(attributes), wanted, dtype, **where)


def expected(op, inputs, attributes, cotangent):
    """The result and the gradients by the array form, in float64 on the CPU."""
    wide = [x.astype(DOUBLE) if x is not None and is_float(x) else x for x in (cotangent, *inputs)]
    form = ArrayKernel(call_of(op, inputs, attributes, DOUBLE))
    return [form.forward(*wide[1:]), *form.backward(*wide)[: op.count_mentioned(inputs)]]


def on_device(device, op, inputs, attributes, cotangent, put=None):
    """The same by the public functions. They give new arrays there, and change no argument."""
    given = [x if x is None else (put or device.put)(x) for x in (cotangent, *inputs)]
    keywords = op.keywords(given[1:], attributes)
    results = [
        getattr(ops, op.name)(**keywords),
        *getattr(ops, f"{op.name}_vjp")(given[0], **keywords),
    ]
    assert frozen(list(map(to_host, given))) == frozen([cotangent, *inputs])
    arrays = [each for each in results if each is not None]
    assert {(device_of(each), each.dtype) for each in arrays} == {(device, cotangent.dtype)}
    for at, each in enumerate(arrays):
        others = [x for x in (*given, *arrays[:at]) if x is not None]
        assert not any(np.may_share_memory(each, x) for x in others)
    return list(map(to_host, results))


def assert_agrees(device, op, inputs, attributes, cotangent, put=None):
    results = on_device(device, op, inputs, attributes, cotangent, put)
    tolerance = TOLERANCES[cotangent.dtype]
    for at, true in enumerate(expected(op, inputs, attributes, cotangent)):
        assert (results[at] is None) == (true is None)
        if true is not None:
            scale = np.max(np.abs(true), where=np.isfinite(true), initial=0)
            case = f"result {at} of {[getattr(x, 'shape', x) for x in inputs]} {attributes}"
            got = results[at].astype(DOUBLE)
            np.testing.assert_allclose(
                got, true, tolerance, tolerance * scale, err_msg=case, strict=True
            )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPS)
def test_agrees_with_the_cpu(device, name, dtype):
    for shapes, attributes in CASES[name]:
        inputs, cotangent = draw(OPS[name], shapes, attributes, dtype)
        assert_agrees(device, OPS[name], inputs, attributes, cotangent)


@pytest.mark.parametrize("name", OPS)
def test_takes_any_layout(device, name):
    def reversed_with_gaps(values):
        backwards = (slice(None, None, -1),) * values.ndim
        spaced = np.stack([np.zeros_like(values), values[(*backwards, ...)]], -1)
        return device.put(spaced)[(*backwards, 1)]

    def unaligned(values):
        return device.put(np.append(np.zeros(1, values.dtype), values))[1:].reshape(values.shape)

    for shapes, attributes in CASES[name][-2:]:
        inputs, cotangent = draw(OPS[name], shapes, attributes, SINGLE)
        for put in (reversed_with_gaps, unaligned):
            assert_agrees(device, OPS[name], inputs, attributes, cotangent, put)


def norm(name, rows, length):
    return name, [(rows, length), (length,), (length,)][: len(OPS[name].inputs)], {"eps": 1e-5}


def batch_norm(*shape, training=True):
    return "batch_norm", [shape, *[shape[1:2]] * 4], {"training": training}


SMOOTH = {"label_smoothing": 0.25}
# Teams inside a warp, of several warps and of a whole block; then groups that are cut into parts.
ROWS = [(300, 8), (37, 45), (5, 1000), (3, 4099), (2, 16400), (2, 16411), (2, 131080)]
LARGE = [
    *(("softmax", [shape], {}) for shape in ROWS),
    *(norm("layer_norm", *shape) for shape in ROWS[:-1]),
    ("log_softmax", [(2, 16411)], {}),
    ("softmax", [(3, 70, 37)], {"dim": 1}),
    ("log_softmax", [(2500, 3)], {"dim": 0}),
    norm("rms_norm", 2, 16411),
    norm("rms_norm", 600, 24),
    batch_norm(300, 70),
    batch_norm(2500, 3, 2),
    batch_norm(5, 3, 8, 24),
    batch_norm(41, 2, 401),
    batch_norm(41, 2, 401, training=False),
    ("cross_entropy", [(37, 48), (37,)], {"ignore_index": 3, **SMOOTH}),
    ("cross_entropy", [(2, 16411), (2,)], {}),
    ("cross_entropy", [(2, 16411), (2,)], SMOOTH),
    ("cross_entropy", [(2, 16411), (2, 16411)], {"reduction": "none"}),
    ("cross_entropy", [(3, 40), (3, 40)], SMOOTH),
    ("cross_entropy", [(3, 2, 5500), (3, 5500)], {"ignore_index": 1}),
]


@pytest.mark.parametrize("dtype", [SINGLE, BFLOAT16], ids=str)
@pytest.mark.parametrize("name, shapes, attributes", LARGE, ids=str)
def test_fused_kernels_at_every_size_of_team(device, name, shapes, attributes, dtype):
    inputs, cotangent = draw(OPS[name], shapes, attributes, dtype)
    assert_agrees(device, OPS[name], inputs, attributes, cotangent)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_vector_accesses_in_every_dtype(device, name, dtype):
    inputs, cotangent = draw(
        OPS[name], [(5, 1000), (1000,), (1000,)][: len(OPS[name].inputs)], {}, dtype
    )
    assert_agrees(device, OPS[name], inputs, {}, cotangent)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "batch_norm"])
def test_a_tensor_of_more_than_2_to_the_32_elements(gpu, name):
    """Its rows repeat, so the last must come out as the first does."""
    width, xp = 4096, gpu.xp
    if xp.cuda.runtime.memGetInfo()[0] < 20 * 2**30:
        pytest.skip("it needs 20 GiB of free GPU memory")
    pair = normal(0, (2, width), "float16")
    tensor = xp.empty((2**19 + 8, 2, width), "float16")
    tensor[...] = gpu.put(pair)
    options = {"training": True} if name == "batch_norm" else {}
    result = getattr(ops, name)(tensor.reshape(-1, width), **options)
    true = getattr(ops, name)(pair.astype(DOUBLE), **options)
    for rows in (result[:2], result[-2:]):
        np.testing.assert_allclose(rows.get().astype(DOUBLE), true, 2**-9, 1e-7)
    del tensor, result, rows
    xp.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(
    "name", [*FUSED, "max", "maximum", "relu", "logsumexp", "max_pool2d", "sum", "abs"]
)
def test_infinity_and_nan_spread_as_on_the_cpu(device, name, special):
    for (shapes, attributes), count in itertools.product(CASES[name], (1, None)):
        inputs, cotangent = draw(OPS[name], shapes, attributes, SINGLE)
        inputs[0].reshape(-1)[:count] = special
        assert_agrees(device, OPS[name], inputs, attributes, cotangent)


@pytest.mark.parametrize("special", [np.inf, np.nan])
@pytest.mark.parametrize("position", range(3))
def test_attention_hides_what_a_query_cannot_see(device, position, special):
    op, (shapes, attributes) = (
        OPS["scaled_dot_product_attention"],
        CASES["scaled_dot_product_attention"][1],
    )
    inputs, cotangent = draw(op, shapes, attributes, SINGLE)
    inputs[position][1, 0, 4, 1] = special
    assert_agrees(device, op, inputs, attributes, cotangent)
    assert np.isfinite(on_device(device, op, inputs, attributes, cotangent)[0][:, :, :4]).all()


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtype", [SINGLE, BFLOAT16], ids=str)
def test_norms_neither_overflow_nor_cancel(device, name, dtype):
    values = normal(0, (2, 64), "float64")
    input = np.stack([values[0] * 1e37, values[1] + 2 ** (get_format(dtype).precision - 4)])
    op, input = OPS[name], input.astype(dtype)
    assert_agrees(device, op, op.complete([input]), {"eps": 0}, normal(1, (2, 64), dtype))


@pytest.mark.parametrize("name", FUSED)
def test_gives_only_the_wanted_gradients(device, name):
    op = OPS[name]
    for shapes, attributes in CASES[name]:
        inputs, cotangent = draw(op, shapes, attributes, SINGLE)
        given = [x if x is None else device.put(x) for x in (cotangent, *inputs)]
        everything = on_device(device, op, inputs, attributes, cotangent)[1:]
        for at in (at for at, each in enumerate(everything) if each is not None):
            wanted = [each == at for each in range(len(inputs))]
            running = kernel(call_of(op, inputs, attributes, SINGLE, wanted, device=device))
            running.forward(*given[1:])
            got = list(map(to_host, running.backward(*given)))
            assert frozen(got) == frozen(
                [x if y else None for x, y in zip(everything, wanted, strict=True)]
            )


def test_repeated_indices_sum_to_the_same_bits_every_time(device):
    op, shapes = OPS["embedding"], [(3000,), (5, 7)]
    inputs, cotangent = draw(op, shapes, {}, SINGLE)
    runs = [frozen(on_device(device, op, inputs, {}, cotangent)) for _ in range(3)]
    assert runs[0] == runs[1] == runs[2]
    assert_agrees(device, op, inputs, {}, cotangent)


@pytest.mark.parametrize("count", [3, 70_000])
@pytest.mark.parametrize("dtype", ["int64", "int32"])
@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_is_refused(device, index, dtype, count):
    indices = np.zeros(count, dtype)
    indices[-1] = index
    table, logits, indices = map(device.put, (normal(0, (4, 1)), normal(0, (count, 4)), indices))
    for bad_call in (
        lambda: ops.embedding(indices, table),
        lambda: ops.gather(table, 0, indices.reshape(-1, 1)),
        lambda: ops.cross_entropy(logits, indices),
    ):
        with pytest.raises(UsageError, match=f"holds {index}, but must be at least 0 and below 4"):
            bad_call()
    assert np.isfinite(to_host(ops.cross_entropy(logits, indices, ignore_index=index)))


def test_bad_calls(device):
    here, there = device.put(np.ones((2, 3))), np.ones((2, 3))
    for message, bad_call in {
        f"add: input is on {device}, but other is on cpu": lambda: ops.add(here, there),
        f"relu_vjp: input is on {device}, but cotangent is on cpu": lambda: ops.relu_vjp(
            there, here
        ),
        "but target is on cpu": lambda: ops.cross_entropy(here, np.zeros(2, int)),
        "index must hold integers, not float64": lambda: ops.gather(here, 0, here),
        "condition must hold booleans, not float64": lambda: ops.where(here, here, here),
        "input has dtype int64": lambda: ops.relu(device.put(np.arange(3))),
    }.items():
        with pytest.raises(UsageError, match=message):
            bad_call()


@pytest.mark.parametrize("old, new", list(itertools.permutations(DTYPES, 2)), ids=str)
def test_a_cast_rounds_once_and_keeps_subnormals(device, old, new):
    format = get_format(new)
    exponents = np.arange(-160, 130)[:, None]
    near_ties = (
        1 + 2.0**-format.precision * np.array([1, 3]) + np.array([[-1], [0], [1]]) * 2.0**-40
    )
    values = [*np.ldexp(near_ties.ravel(), exponents).ravel(), np.inf, np.nan, 0, 1e300, 1e-300]
    with np.errstate(all="ignore"):
        given = np.array([*values, *np.negative(values), 1]).astype(old)
        true = given.astype(DOUBLE) if new == DOUBLE else rounded(given.astype(DOUBLE), format)
        got = converted(device, device.put(given), new).get().astype(DOUBLE)
    np.testing.assert_array_equal(got, true)
    np.testing.assert_array_equal(np.signbit(got[true == 0]), np.signbit(true[true == 0]))


def test_products_keep_all_the_bits_of_float32(device):
    """TF32 would round 1 + 2⁻²⁰ to 1."""
    for shape in [(256, 256), (3, 256, 256)]:
        left = np.full(shape, 1 + 2**-20, SINGLE)
        identity = np.broadcast_to(np.eye(256, dtype=SINGLE), shape)
        assert (ops.matmul(device.put(left), device.put(identity)).get() == left).all()


@pytest.mark.parametrize("name", OPS)
def test_only_the_check_of_an_index_waits_for_the_gpu(name):
    device, op = get_device("cuda-host"), OPS[name]
    shapes, attributes = CASES[name][1 if name == "scaled_dot_product_attention" else 0]
    inputs, cotangent = draw(op, shapes, attributes, SINGLE)
    given = [x if x is None else device.put(x) for x in (cotangent, *inputs)]
    before = device.xp.synchronizations()
    getattr(ops, f"{name}_vjp")(given[0], **op.keywords(given[1:], attributes))
    assert device.xp.synchronizations() - before == op.roles(shapes).count("index")


def test_work_goes_on_the_current_stream(gpu):
    """Only work on the stream that is being captured gets into the CUDA graph."""
    values = gpu.xp.zeros((4, 64), SINGLE)

    def work():
        return ops.layer_norm(ops.softmax(ops.exp(values)))

    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        gpu.xp.cuda.runtime.deviceSynchronize()
        work()
        stream.begin_capture()
        result = work()
        captured = stream.end_capture()
        values.set(normal(0, (4, 64)))
        captured.launch(stream)
        got = result.get()
    true = ops.layer_norm(ops.softmax(ops.exp(normal(0, (4, 64)))))
    np.testing.assert_allclose(got, true, 1e-3, 1e-4)

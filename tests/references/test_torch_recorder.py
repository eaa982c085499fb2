"""The recorder reads a torch function as torch runs it, or refuses it by name and source line.

Each function is both the kernel and the reference, so a misreading shows as a failure.
"""

import copy
import math

import numpy as np
import pytest

from truestep import UsageError, check_call

torch = pytest.importorskip("torch")
F = torch.nn.functional

INDEX = torch.tensor([[0, 0, 2, 5, 5, 5]] * 4)


def normal(*shape, seed=0, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).requires_grad_()


def pair():
    return normal(4, 6), normal(4, 6, seed=1)


def verdicts(kernel, reference, inputs):
    return [each.verdict for each in check_call(kernel, reference, inputs).results]


def write_through_a_view(x, y):
    z = x * y
    z.t()[1::2].mul_(y.t()[::2])
    z[0] = y[1]
    z.diagonal().zero_()
    return z


def detached_alias_sees_a_later_write(x, y):
    z = x.clone()
    alias = z.detach()
    z += y
    return alias * z


def view_without_gradients(x, y):
    with torch.no_grad():
        row = x[0]
    return row * x + y


def write_without_gradients(x, y):
    z = x * y
    with torch.no_grad():
        z.clamp_(-0.25, 0.25)
        z[0] = 2
    return z * x


def write_to_data(x, y):
    z = x + y
    z.data[1:].mul_(3)
    return z * x.data


def fill_by_a_computed_mask(x, y):
    z = x * y
    z[z.sum(1) > 0] = 2
    return z + x * y


def into_out(x, y):
    z = torch.empty(4, 6)
    torch.mul(x.detach(), y.detach(), out=z)
    return z * x + y


def statistics_are_updated(x, y):
    mean, variance = torch.zeros(6), torch.ones(6)
    z = F.batch_norm(x, mean, variance, training=True, momentum=0.5)
    return z * y + mean + variance


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.detach() ** 3

    @staticmethod
    def backward(ctx, u):
        return 3 * u * ctx.saved_tensors[0] ** 2


def custom_functions(x, y):
    with torch.no_grad():
        constant = Cube.apply(x)
    return Cube.apply(y) + constant * x


def narrow(x):
    return (x * 4).round().to(torch.int8)


READ = {
    **{
        each.__name__: each
        for each in (
            write_through_a_view,
            detached_alias_sees_a_later_write,
            view_without_gradients,
            write_without_gradients,
            write_to_data,
            fill_by_a_computed_mask,
            into_out,
            statistics_are_updated,
            custom_functions,
        )
    },
    "logic on reals": lambda x, y: x * torch.logical_xor(x.relu(), y.relu()) + y * x,
    "a sum of booleans": lambda x, y: x * ((x * y > 0) + (y * 2 > 0)) + y * x,
    "truncation": lambda x, y: (x * 3).long() * y + x,
    "int8": lambda x, y: (narrow(x) + 1) * y + x,
    "float8": lambda x, y: x.detach().to(torch.float8_e4m3fn).float() * y + x,
    "a float8 constant": lambda x, y: x * y * torch.full((6,), 0.3).to(torch.float8_e5m2).float(),
    "integers in float8": lambda x, y: x * y * torch.arange(9, 15).to(torch.float8_e5m2).float(),
    "computed positions": lambda x, y: x[:, (torch.arange(6.0) + 1).log().long()] * y,
    "a mask that an input decides": lambda x, y: (x * y)[x > 0],
    "a float mask": lambda x, y: (x * y).masked_fill(y < -1, -math.inf).softmax(-1),
    "a boolean mask for attention": lambda x, y: F.scaled_dot_product_attention(
        x, y, y, x[:, :4] > -1
    ),
    "an input as a number": lambda x, y: x * y * x[0, 0].item(),
    "einsum": lambda x, y: torch.einsum("ij,kj,kl->il", x, y, x),
    "cumsum": lambda x, y: (x.sin() * y.cos()).cumsum(1),
    "cummax": lambda x, y: (x * y).cummax(1).values,
    "clamp": lambda x, y: x.clamp(-1, 1) * y.clamp(min=x),
    "scatter": lambda x, y: x.scatter_add(1, INDEX, y).scatter(1, INDEX[:, 1:4], x[:, :3]),
    "scatter_reduce": lambda x, y: x.scatter_reduce(1, INDEX, y, "amax", include_self=False),
    "index_add": lambda x, y: x.index_add(1, INDEX[0], y, alpha=2),
    "padding": lambda x, y: F.pad(x, (2, 1), "reflect") * F.pad(y, (4, -1), value=2),
    "topk": lambda x, y: (x * y).topk(2),
    "prod": lambda x, y: x.prod(0) * y.cumprod(1),
    "asinh at zero": lambda x, y: (x - x.detach()).asinh() + y,
    "nan_to_num": lambda x, y: (x * y).nan_to_num(),
    "interpolate": lambda x, y: F.interpolate((x * y)[None, None], (5, 9), mode="bilinear"),
    "conv_transpose": lambda x, y: F.conv_transpose1d(x, y.view(4, 2, 3), None, 2, 1, 1, 2),
    "conv3d": lambda x, y: F.conv3d(x.view(2, 2, 2, 3), y.view(3, 2, 1, 2, 2), padding=1),
    "complex pairs": lambda x, y: torch.view_as_real(
        torch.view_as_complex(x.view(4, 3, 2)) * torch.polar(y[:, :3].exp(), y[:, 3:])
    ),
}


@pytest.mark.parametrize("name", READ)
def test_it_is_read_as_torch_runs_it(name):
    function = READ[name]
    assert verdicts(function, function, pair()) == ["pass", "pass"]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", READ)
def test_a_wrong_result_fails(name):
    def wrong(x, y):
        found = READ[name](x, y)
        return (found[0] * 1.001, found[1]) if isinstance(found, tuple) else found * 1.001

    assert verdicts(wrong, READ[name], pair()) == ["fail", "fail"]


def test_a_cast_inside_a_decomposition_keeps_its_gradient():
    def function(x):
        return x.renorm(2, 0, 0.5)

    assert verdicts(function, function, [normal(4, 6, dtype=torch.bfloat16)]) == ["pass", "pass"]


def test_a_wrong_custom_backward_fails_against_its_own_forward():
    class Wrong(Cube):
        backward = staticmethod(lambda ctx, u: 2 * u * ctx.saved_tensors[0] ** 2)

    def function(x):
        return Wrong.apply(x)

    assert verdicts(function, function, [normal(5)]) == ["pass", "fail"]


@torch.library.custom_op("truestep_tests::relu_", mutates_args=["x"])
def named_as_a_builtin(x: torch.Tensor) -> None:
    x.neg_()


def test_a_custom_op_means_its_body_and_not_its_name():
    def reference(x, y):
        named_as_a_builtin(product := x * y)
        return product

    inputs = [each.detach() for each in pair()]
    assert verdicts(lambda x, y: -x * y, reference, inputs) == ["pass"]
    assert verdicts(lambda x, y: (x * y).relu(), reference, inputs) == ["fail"]


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min])
def test_log_probabilities_of_masked_logits_have_a_gradient(mask):
    def reference(x):
        return x.log_softmax(-1)

    def forgetful(x):  # the masked positions pass no cotangent on
        return torch.where(x < -1e30, reference(x).detach(), reference(x))

    x = normal(4, 6).detach().index_fill(1, torch.tensor([0, 3]), mask).requires_grad_()
    assert verdicts(reference, reference, [x])[1] == "pass"
    assert verdicts(forgetful, reference, [x])[1] == "fail"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "reference",
    [lambda x: x.log_softmax(-1), lambda x: x.log_softmax(-1).T, lambda x: 2 * x + 1],
)
def test_an_output_that_is_a_mask_must_be_one(reference, dtype):
    def verdict(change):
        return verdicts(lambda x: change(reference(x)), reference, [x])

    x = normal(8, 300).detach().index_fill(1, torch.tensor([0, 3]), -torch.inf).to(dtype)
    assert verdict(lambda y: y) == ["pass"]
    assert verdict(lambda y: y * 1.1) == ["fail"]
    assert verdict(lambda y: y.nan_to_num(neginf=0)) == ["fail"]
    assert verdict(lambda y: y.nan_to_num()) == ["fail"]
    assert verdict(lambda y: y.masked_fill(y == y.max(), -torch.inf)) == ["fail"]
    assert verdict(lambda y: y.nan_to_num(neginf=torch.nan)) == ["fail"]


@pytest.mark.parametrize("shape", [(2, 4), (300, 1000)])
def test_a_mask_beside_an_overflow_may_be_nan(shape):
    def reference(x, mask):
        return x * x / x + mask

    x, mask = torch.full(shape, 3.0).half(), torch.zeros(shape[1]).half()
    x[:, 0], mask[:2] = 1000, -torch.inf
    assert reference(x, mask)[:, 0].isnan().all()
    assert verdicts(reference, reference, [x, mask]) != ["fail"]
    report = check_call(lambda *x: reference(*x) * (x[1] == 0), reference, [x, mask])
    found = report.results[0].counterexample
    assert (found.index[1], found.true) == (1, "-inf")


@pytest.mark.parametrize("row", [[-torch.inf] * 3, [-torch.inf, torch.nan, 0]])
def test_a_masked_row_with_no_log_probabilities_is_undecided(row):
    def reference(x):
        return x.log_softmax(-1)

    x = torch.tensor([[-torch.inf, 1, 2], row])
    assert verdicts(reference, reference, [x]) == ["undecided"]
    assert verdicts(
        lambda x: reference(x).nan_to_num(-torch.inf, neginf=-torch.inf), reference, [x]
    ) == ["undecided"]


def test_a_mask_in_a_wide_table_is_not_taken_for_zero():
    def reference(x, bias):
        return torch.sigmoid(x + (2 * bias + 1)).to(x.dtype)

    inputs = [normal(4, 3).detach().bfloat16(), torch.tensor([0.5, -torch.inf, 1])]
    assert verdicts(reference, reference, inputs) != ["fail"]
    assert verdicts(lambda x, y: reference(x, y.nan_to_num(neginf=-0.5)), reference, inputs) != [
        "pass"
    ]


def caught(x, y):
    try:
        return x.lgamma()
    except ValueError:
        return x


def assigns_data(x, y):
    x.data = y
    return x


def written_unseen(x, y):
    z = torch.zeros(4, 6)
    with torch._C._DisableTorchDispatch():  # as an extension in C++ would
        z.copy_(x)
    return z + y


REFUSED = [
    (lambda x, y: x.lgamma(), "aten.lgamma"),
    (caught, "aten.lgamma"),
    (lambda x, y: F.dropout(x, 0.5), "aten.dropout.default .random numbers"),
    (lambda x, y: x * torch.empty(6, dtype=torch.long).random_(9), "random numbers"),
    (lambda x, y: x * (x * y).sum().item(), "a computed value that Python reads"),
    (lambda x, y: x[x * y > 0], "an index or a mask that computed values decide"),
    (lambda x, y: F.scaled_dot_product_attention(x, y, y, x @ y.T > 0), "a mask that computed"),
    (lambda x, y: F.cross_entropy(x, (y[:, 0] * 2 > 0).long()), "an index or a mask"),
    (lambda x, y: x.scatter(1, INDEX, y), "two writes to one element"),
    (lambda x, y: x * torch.tensor((x * y).tolist()), "real value"),
    (lambda x, y: x * torch.tensor([x.sum(), y.sum()])[0], "a list of tensors"),
    (lambda x, y: (x * y).apply_(math.sin), r"apply_\(\)"),
    (lambda x, y: x.untyped_storage().clone(), "untyped_storage"),
    (assigns_data, "an assignment to .data"),
    (written_unseen, "written outside torch's operators"),
    (lambda x, y: (x * y).detach().add_(x), "written to a detached tensor"),
    (lambda x, y: x.view(torch.int32) * y, "as another dtype"),
    (lambda x, y: (narrow(x) & 3) * y, "the bits of integers"),
    (lambda x, y: narrow(x) * 64 * y, "overflow torch.int8"),
    (lambda x, y: narrow(x).to(torch.uint8) * y, "overflow torch.uint8"),
    (lambda x, y: (x * y).cumsum(1, dtype=torch.long) * y, "dtype=torch.int64"),
    (lambda x, y: (x * y).cummax(1).indices * x, "the indices of cummax"),
    (lambda x, y: x.to_sparse().to_dense(), "to_sparse"),
    (lambda x, y: torch.complex(x, y).exp().real, "complex numbers"),
    (lambda x, y: F.layer_norm(x, (6,), eps=-1), "eps must be at least 0"),
]


@pytest.mark.parametrize(("reference", "cause"), REFUSED, ids=[x for _, x in REFUSED])
def test_what_has_no_meaning_is_refused_with_its_line(reference, cause):
    state = torch.get_rng_state()
    with pytest.raises(UsageError, match=rf"cannot trace .*{cause}.*_recorder.py:\d+: \S"):
        check_call(torch.add, reference, pair())
    assert torch.equal(state, torch.get_rng_state())


def test_the_layout_of_an_input_is_not_guessed():
    def reference(x):
        return x.as_strided((3,), (1,))

    assert verdicts(reference, reference, [normal(4, 6)]) == ["pass", "pass"]
    with pytest.raises(UsageError, match="not contiguous"):
        check_call(reference, reference, [normal(4, 6).t()])


def test_memory_that_was_never_written_is_undecided():
    report = check_call(lambda x: x.detach(), lambda x: x + torch.empty_like(x), [normal(5)])
    assert report.results[0].verdict == "undecided"


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_value_that_is_replaced_for_not_being_finite_fails_nothing(value):
    def function(x):
        return torch.where(x.isfinite(), x, 0).exp() + x.nan_to_num(0, 0, 0)

    x = torch.tensor([value, 1.0, 2.0], requires_grad=True)
    assert verdicts(function, function, [x]) == ["undecided"] * 2


def test_what_a_reference_holds_is_left_as_it_was():
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.array = torch.nn.BatchNorm1d(6, affine=False), np.ones(6, np.float32)
            self.register_buffer("last", torch.zeros(4, 6))

        def forward(self, x):
            self.last, self.cache = x * 2, x
            self.norm.running_mean[:3].add_(1)
            return self.norm(x) * torch.from_numpy(self.array).mul_(2)

    reference, (x, _) = Stateful(), pair()
    before = copy.deepcopy(reference.state_dict())
    assert verdicts(Stateful(), reference, [x]) == ["pass", "pass"]
    torch.testing.assert_close(reference.state_dict(), before, rtol=0, atol=0)
    assert (reference.array == 1).all() and not hasattr(reference, "cache")


def test_a_table_that_a_reference_keeps_has_its_values():
    kept = []

    def reference(x):
        kept.append(torch.arange(1024.0)[:, None] @ torch.ones(1, 512))
        return x * kept[0][3, 0]

    assert verdicts(lambda x: x * 3, reference, [normal(5)]) == ["pass", "pass"]
    assert kept[0][3, 0] == 3

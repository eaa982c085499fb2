"""`check_call`, and a reference as the op of `check`, `check_op` and `check_vjp`."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import truestep
from truestep.adapters.references.arguments import Arguments
from truestep.adapters.references.op import Reference
from truestep.bounds.noise import tiles
from truestep.judge import noise


def drawn(*shapes, dtype=torch.bfloat16):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(x, generator=random).to(dtype).requires_grad_() for x in shapes]


def widened(function, factor=1.0):
    """As a kernel computes: in float32, with one rounding at the end."""

    def kernel(*inputs):
        wide = [x.float() if x.is_floating_point() else x for x in inputs]
        return (function(*wide) * factor).to(inputs[0].dtype)

    return kernel


def verdicts(*arguments, **keywords):
    return [row.verdict for row in truestep.check_call(*arguments, **keywords).results]


def swiglu(gate, up):
    return functional.silu(gate) * up


def softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1)[..., None]


def logsumexp(x):
    top = x.max(-1, keepdim=True).values.detach()
    return (x - top).exp().sum(-1).log() + top[..., 0]


def rms_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 2**-10))


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + 2**-10) * weight + bias


def attention(q, k, v, mask=-math.inf):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return softmax((q @ k.mT / 4).masked_fill(hidden, mask)) @ v


WRITTEN_OUT = {
    "softmax": (softmax, [(9, 70)], {"dim": -1}),
    "log_softmax": (lambda x: x - logsumexp(x)[..., None], [(9, 70)], {"dim": -1}),
    "logsumexp": (logsumexp, [(90, 7)], {"dim": -1}),
    "silu": (lambda x: x / (1 + torch.exp(-x)), [(9, 70)], {}),
    "rms_norm": (rms_norm, [(9, 70), (70,)], {"eps": 2**-10}),
    "layer_norm": (layer_norm, [(9, 70), (70,), (70,)], {"eps": 2**-10}),
    "attention": (attention, [(2, 40, 16)] * 3, {"is_causal": True}),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_an_op_that_is_written_out_is_as_sharp_as_by_its_name(name):
    function, shapes, attributes = WRITTEN_OUT[name]
    inputs, kernel = drawn(*shapes), widened(function)
    ours = truestep.check_call(kernel, function, inputs)
    named = truestep.check_call(lambda *x, **_: kernel(*x), name, inputs, **attributes)
    assert ours.verdict == named.verdict == "pass"
    for row, other in zip(ours.results, named.results, strict=True):
        assert [*row.resolution.values()] == pytest.approx([*other.resolution.values()], rel=0.7)
    assert verdicts(widened(function, 1.1), function, inputs) == ["fail", "fail"]


@pytest.mark.parametrize("mask", [-math.inf, -1e9, -10000.0, torch.finfo(torch.bfloat16).min])
def test_any_usual_mask_hides_its_keys(mask):
    def reference(*inputs):
        return attention(*inputs, mask)

    inputs = drawn(*[(40, 16)] * 3)
    assert verdicts(widened(attention), reference, inputs) == ["pass", "pass"]
    assert verdicts(widened(lambda *x: attention(*x, -2.0)), reference, inputs) == ["fail", "fail"]


def test_a_finite_mask_that_scores_can_reach_hides_nothing():
    def reference(x):
        return softmax(x.masked_fill(torch.tensor([False, True]), -10000.0))

    x = torch.tensor([[-20000.0, 0.0]])
    assert reference(x).tolist() == [[0, 1]]
    assert truestep.check_op(reference, (x,), reference(x)).verdict == "undecided"


@pytest.mark.parametrize(("dtype", "verdict"), [(torch.float32, "pass"), (torch.bfloat16, "fail")])
def test_a_table_may_be_stored_in_16_bits_but_not_computed_in_them(dtype, verdict):
    def rotated(x, positions, dtype=torch.float32):
        angles = (positions[:, None] * 100 ** (-torch.arange(16) / 16)).to(dtype)
        return x * angles.cos().to(x.dtype)

    inputs = (*drawn((64, 16)), torch.arange(1000, 1064))
    assert verdicts(lambda *x: rotated(*x, dtype), rotated, inputs) == [verdict] * 2


def test_a_wrong_gradient_that_is_too_large_to_run_again_fails_in_a_part(monkeypatch):
    def loss(x, weight, labels):
        return functional.cross_entropy(x @ weight.T, labels)

    monkeypatch.setattr(noise, "_MOST_RERUN", 2**12)
    monkeypatch.setattr(noise, "_MOST_IN_A_PART", 2**10)
    x, weight = drawn((32, 16), (1000, 16))
    inputs, u = (x, weight / 4, torch.arange(32)), torch.ones(())
    wide = inputs[1].float()
    (right,) = torch.autograd.grad(loss(x.float(), wide, inputs[2]), wide)
    wrong = right.clone()
    wrong[700:750] *= 1.5
    truestep.check_vjp(loss, inputs, u, (None, right.bfloat16(), None)).assert_passed()
    (row,) = truestep.check_vjp(loss, inputs, u, (None, wrong.bfloat16(), None)).results
    assert row.verdict == "fail" and 700 <= row.counterexample.index[0] < 750


def test_the_suite_follows_a_long_loop():
    def scan(x):
        state = x
        for _ in range(150):
            state = 0.5 * state + x
        return state

    truestep.check(
        widened(scan), op=scan, example=drawn((3,)), budget=0, without="vjp"
    ).assert_passed()


def test_the_suite_takes_a_raise_on_an_odd_size_for_a_limit_and_one_on_a_layout_for_a_fault():
    def kernel(view):
        def hooked(x):
            y = 2 * x
            if y.requires_grad:
                y.register_hook(lambda u: view(u).view(u.shape))
            return y

        return hooked

    def vjp_row(view):
        report = truestep.check(kernel(view), op=lambda x: 2 * x, example=drawn((5, 4)), budget=0)
        return report.results[1]

    row = vjp_row(lambda u: u.contiguous() + 0 * u[2])
    assert row.verdict == "pass" and any("its VJP raises on a size" in x for x in row.notes)
    assert vjp_row(lambda u: u.view(-1)).verdict == "fail"
    assert vjp_row(lambda u: u[999]).verdict == "fail"


def test_a_gradient_at_a_mask_is_not_judged_where_the_output_is_undefined():
    def entropy(x):
        return (x.softmax(-1) * x.log_softmax(-1)).sum(-1)

    x = torch.tensor([[1.0, 2.0, -math.inf]], requires_grad=True)
    assert verdicts(entropy, entropy, [x]) == ["undecided"] * 2


def test_the_suite_makes_no_call_that_outgrows_its_estimate():
    def padded(x, weight):
        sizes.append(len(weight) * (len(x) + len(weight)))
        assert sizes[-1] < 2**28
        return functional.conv1d(x[None], weight[None, None], padding=len(weight) - 1)

    example, sizes = drawn((67,), (4,)), []
    truestep.check(widened(padded), op=padded, example=example, without="vjp").assert_passed()
    assert 2**16 < max(sizes) < 2**28


def test_what_is_stacked_is_judged_in_tiles(monkeypatch):
    def scan(x, decay, factor=1):
        state, found = 0, []
        for each in x.unbind(1):
            found.append(state := decay * state + each)
        found[2] = found[2] * factor
        return torch.stack(found, 1)

    monkeypatch.setattr(tiles, "_MOST_IN_ALL_STEPS", 2**16)
    monkeypatch.setattr(noise, "_MOST_IN_A_TILE", 2**12)
    inputs = drawn((50, 4, 60), (60,))
    assert verdicts(widened(scan), scan, inputs) == ["pass", "pass"]
    assert verdicts(widened(partial(scan, factor=1.25)), scan, inputs) == ["fail", "fail"]


@pytest.mark.parametrize("profile", ["default", "compute=float32"])
def test_a_chain_of_products_may_be_regrouped(profile):
    def chain(q, k, v):
        return (q @ k.T) @ v

    def linear(q, k, v, factor=1.0):
        state = (k.float().T @ v.float()).to(v.dtype)
        return (q.float() @ state.float() * factor).to(q.dtype)

    q, k, v = (x.detach() for x in drawn((1, 64), (1, 64), (67, 48)))
    k = k - (q @ k.T) / (q @ q.T) * q  # so the scores cancel, and the state does not
    inputs = [x.expand(67, -1).clone().requires_grad_() for x in (q, k, v)]
    assert "fail" not in verdicts(linear, chain, inputs, profile=profile)
    inputs = drawn((67, 64), (67, 64), (67, 48))
    assert verdicts(linear, chain, inputs, profile=profile) == ["pass", "pass"]
    assert verdicts(partial(linear, factor=1.03), chain, inputs, profile=profile) == ["fail"] * 2


def test_a_kernel_may_compute_a_table_that_the_reference_holds():
    exponents = torch.arange(16) / 16
    held = 1 / 10000**exponents

    def turned(x, frequencies):
        return x * (torch.arange(100, 164)[:, None] * frequencies).cos()

    x = drawn((64, 16), dtype=torch.float32)
    for own, verdict in ((1e4**-exponents, "pass"), (held.half().float(), "fail")):
        assert not torch.equal(own, held)
        found = verdicts(partial(turned, frequencies=own), partial(turned, frequencies=held), x)
        assert found == [verdict] * 2


def test_a_second_call_reuses_its_trace_unless_the_reference_changed():
    scale, x = [2.0], drawn((4, 5))

    def reference(x):
        return x * scale[0]

    def meaning():
        traced = Reference(reference, Arguments(reference, x, {}), {})
        return traced.record(traced.example).meaning

    assert meaning() is meaning()
    assert verdicts(lambda x: x * 2, reference, x) == ["pass", "pass"]
    for scale[0] in (3.0, torch.full((5,), 3.0)):
        assert verdicts(lambda x: x * 2, reference, x) == ["fail", "fail"]
    scale[0].fill_(2)
    assert verdicts(lambda x: x * 2, reference, x) == ["pass", "pass"]


def test_a_kernel_that_overwrites_its_input_is_judged_on_the_old_values():
    report = truestep.check_call(torch.Tensor.exp_, torch.exp, [torch.linspace(-1, 1, 16)])
    assert report.verdict == "pass"
    assert report.results[0].hazards == ["the call overwrites input_0"]
    assert "not judged: the gradients" in report.results[0].notes


def test_a_module_that_updates_what_it_reads_is_its_own_reference():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(5))

        def forward(self, x):
            return x * self.count.add_(1)

    module = Counting()
    assert verdicts(module, module, drawn((4, 5), dtype=torch.float32)) == ["pass", "pass"]
    assert module.count.tolist() == [1] * 5


def test_a_missing_gradient_or_result_fails():
    inputs = drawn((4, 5), (4, 5))
    assert verdicts(lambda x, y: swiglu(x, y.detach()), swiglu, inputs) == ["pass", "fail"]
    assert verdicts(lambda x, y: swiglu(x, y).detach(), swiglu, inputs) == ["pass", "fail"]
    assert verdicts(swiglu, lambda x, y: (swiglu(x, y), y), inputs) == ["fail"]
    assert verdicts(lambda x, y: swiglu(x, y)[0], swiglu, inputs) == ["fail"]


def test_recorded_results_take_a_reference():
    inputs, (cotangent,) = drawn((4, 50), (4, 50)), drawn((4, 50))
    output = swiglu(*inputs)
    gate, up = torch.autograd.grad(output, inputs, cotangent)
    assert truestep.check_op(swiglu, inputs, output).verdict == "pass"
    assert truestep.check_op(swiglu, inputs, output * 1.1).verdict == "fail"
    assert truestep.check_vjp(swiglu, inputs, cotangent, (gate, up)).verdict == "pass"
    assert truestep.check_vjp(swiglu, inputs, cotangent, (up, gate)).verdict == "fail"


def routed(logits):
    weights, experts = (logits * 1.5).topk(2)
    return weights.softmax(-1), experts


def choosing(first, second):
    def kernel(logits):
        experts = torch.tensor([[first, second]] + [[3, 2]] * (len(logits) - 1))
        return (logits.float() * 1.5).gather(1, experts).softmax(-1).to(logits.dtype), experts

    return kernel


def close_logits():
    return [torch.tensor([[0, 1, 1, 3]] + [[0, 1, 2, 3]] * 7).bfloat16().requires_grad_()]


@pytest.mark.parametrize(
    ("choice", "verdict"),
    [((3, 1), "pass"), ((3, 2), "pass"), ((3, 0), "fail"), ((2, 3), "fail"), ((3, 3), "fail")],
)
def test_a_choice_conforms_only_if_rounding_could_have_made_it(choice, verdict):
    assert truestep.check_call(choosing(*choice), routed, close_logits()).verdict == verdict


def test_a_close_choice_that_no_result_shows_is_no_failure():
    def hidden(kernel, factor=1):
        return lambda logits: kernel(logits)[0] * factor

    reference = hidden(routed)
    assert verdicts(hidden(choosing(3, 1)), reference, close_logits()) == ["pass", "pass"]
    assert verdicts(hidden(choosing(3, 2)), reference, close_logits()) == ["pass", "undecided"]
    assert verdicts(hidden(choosing(3, 2), 2), reference, close_logits()) == ["fail", "fail"]


def test_the_suite_shrinks_a_fault_that_the_example_does_not_show():
    def kernel(x):
        output = widened(packed)(x)
        return output if output.shape[-1] <= 128 else output.roll(1, -1)

    def packed(x):
        return swiglu(*x.chunk(2, -1))

    assert verdicts(kernel, packed, drawn((3, 40))) == ["pass", "pass"]
    (row,) = truestep.check(kernel, op=packed, example=drawn((3, 40)), without="vjp").results
    assert (row.dtype, row.verdict) == ("bfloat16", "fail")
    assert row.counterexample.shapes == [(1, 258)]


def test_the_suite_keeps_what_the_example_holds_fixed():
    def reference(x, table, rows):
        return (x * table)[rows]

    def kernel(x, table, rows):
        return (x * table[:8].repeat(2))[rows]  # it relies on the table's halves being equal

    (x,), table = drawn((11, 16), dtype=torch.float32), torch.linspace(-1, 1, 8).repeat(2)
    example = x, table, torch.tensor([10, 0, 10, 4, 2])
    report = truestep.check(kernel, op=reference, example=example, budget=0)
    assert [row.verdict for row in report.results] == ["pass", "pass"]
    assert "shapes: x (x_0, 16), table (16), rows (rows_0)" in report.results[0].notes


def test_a_modules_parameters_are_varied_and_have_gradients():
    class Frozen(torch.nn.Linear):
        def forward(self, x):
            return functional.linear(x, self.weight, self.bias.detach())

    plain, frozen, x = torch.nn.Linear(6, 4), Frozen(6, 4), drawn((3, 6), dtype=torch.float32)
    frozen.load_state_dict(plain.state_dict())
    for report in (
        truestep.check_call(frozen, plain, x),
        truestep.check(frozen, op=plain, example=x, budget=0),
    ):
        assert [row.verdict for row in report.results] == ["pass", "fail"]
        assert report.results[1].counterexample.output == "grad_bias"


def test_without_an_example_the_inputs_have_one_shape():
    report = truestep.check(
        lambda x, y: np.hypot(x, y) * np.float32(1.001),
        op=lambda x, y: np.sqrt(x * x + y * y),
        dtype="float32",
    )
    assert report.verdict == "fail"
    with pytest.raises(truestep.UsageError, match="give example="):
        truestep.check(lambda x, y: x @ y, op=lambda x, y: x @ y, library="torch")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"op": "softmax"}, "plain reference"),
        ({"op": routed}, "only check_call judges"),
        ({"op": [softmax, "softmax"]}, "no other"),
        ({"op": torch.nn.ReLU}, "not the class"),
        ({"op": softmax, "example": drawn((2, 3))[0]}, "must be a tuple"),
    ],
)
def test_a_wrong_call_names_its_cause(keywords, message):
    with pytest.raises(truestep.UsageError, match=message):
        truestep.check(softmax, **{"example": drawn((2, 3))} | keywords)


def test_a_held_tensor_has_no_gradient_to_lose_in_a_detached_one():
    table = torch.linspace(1, 2, 8)

    def weighted(x, y):
        return x * (x * y).detach().mul_(table)

    assert verdicts(weighted, weighted, drawn((4, 8), (4, 8))) == ["pass", "pass"]


@pytest.mark.parametrize("is_by_name", [False, True])
def test_the_suite_takes_a_module_whose_parameters_start_with_a_digit(is_by_name):
    kernel, reference = (torch.nn.Sequential(torch.nn.Linear(4, 3)) for _ in range(2))
    x = torch.ones(2, 4)
    given = {"example": (), "options": {"input": x}} if is_by_name else {"example": (x,)}
    report = truestep.check(kernel, op=reference, dtype="float32", budget=0, **given)
    assert [each.verdict for each in report.results] == ["pass", "pass"]

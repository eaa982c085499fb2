"""`check_model`: what it names, what it lists as not judged, and what it leaves alone."""

import copy
import json
import threading

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import truestep


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0].cos() * ctx.factor, None


class Code(nn.Module):
    """A module whose forward is `function(self, x)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, each in members.items():
            setattr(self, name, each)

    def forward(self, x):
        return self.function(self, x)


def sine(factor=1.0):
    return Code(lambda self, x: Sine.apply(x, factor))


def around(*middle, dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Linear(16, 4)).to(dtype)


def checked(model, dtype=torch.float32, **keywords):
    random = torch.Generator().manual_seed(0)
    batch = tuple(torch.randn(3, 6, size, generator=random).to(dtype) for size in (8, 4))
    return truestep.check_model(model, batch, nn.MSELoss(), **{"cases": None, **keywords})


def named(report):
    return [(each.module, each.phase) for each in report.failures]


def reasons(report):
    assert report.verdict == "undecided"
    return {(x.subject, x.variant): x.reason for x in report.open_rows()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_backward_that_is_five_percent_off_is_named_once_with_its_line(dtype):
    checked(around(sine(), dtype=dtype), dtype).assert_passed()
    report = checked(around(sine(1.05), dtype=dtype), dtype)
    assert named(report) == [("1", "backward")]
    assert report.failure.source == f"{__file__}:{Sine.backward.__code__.co_firstlineno}"
    with pytest.raises(AssertionError, match="FAIL 1, backward: grad_x"):
        report.assert_passed()


def test_failures_come_in_the_order_of_the_step():
    wrong = Code(lambda self, x: x.cos())
    model = around(sine(2), sine(2), wrong)
    report = checked(model, reference=around(sine(), sine(), sine()))
    assert named(report) == [("3", "forward"), *((x, "backward") for x in "321")]


def test_the_model_its_gradients_and_its_buffers_are_left_as_they_were():
    model = around(nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Dropout(0.3))
    model[0].bias.grad = kept = torch.ones(16)
    before, attributes = copy.deepcopy(model.state_dict()), [set(vars(x)) for x in model]
    report = checked(model)
    report.assert_passed()
    assert "not judged: the update of running statistics" in report.notes
    assert all(x.equal(before[name]) for name, x in model.state_dict().items())
    assert model[0].bias.grad is kept and kept.eq(1).all() and model[0].weight.grad is None
    assert attributes == [set(vars(x)) for x in model]


def test_each_use_of_a_tied_weight_is_judged_apart():
    def tied(factor):
        first = nn.Linear(16, 16)
        second = Code(lambda self, x: x @ Sine.apply(self.weight, factor), weight=first.weight)
        return around(first, second, first)

    with torch.autocast("cpu", torch.bfloat16):
        checked(tied(1)).assert_passed()
        assert named(checked(tied(1.1))) == [("2", "backward")]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_is_judged_and_named_if_it_loses_the_random_state(is_reentrant):
    def model(factor=1, keeps=True):
        def forward(self, x):
            options = {"use_reentrant": is_reentrant, "preserve_rng_state": keeps}
            return checkpoint(lambda x: self.inner(x * self.scale) * self.scale, x, **options)

        inner = nn.Sequential(nn.Linear(16, 16), sine(factor), nn.Dropout(0.5))
        return around(Code(forward, inner=inner, scale=nn.Parameter(torch.rand(16) + 1)))

    checked(model()).assert_passed()
    assert named(checked(model(1.01))) == [("1.inner.1", "backward")]
    assert named(checked(model(keeps=False))) == [("1", "backward")]


def test_a_reference_shows_a_wrong_formula_and_a_cut_gradient():
    def block(function):
        torch.manual_seed(1)
        return around(Code(function, inner=nn.Linear(16, 16), act=nn.SiLU()))

    plain = block(lambda self, x: x + self.act(self.inner(x)))
    for function, phase in [
        (lambda self, x: x + functional.silu(self.inner(x)), None),
        (lambda self, x: x + self.act(functional.linear(x, *self.inner.parameters())), None),
        (lambda self, x: x + self.act(self.act(self.inner(x))), "forward"),
        (lambda self, x: x + functional.gelu(self.inner(x)), "forward"),
        (lambda self, x: x + self.act(self.inner(x.detach())), "backward"),
        (lambda self, x: x.detach() + self.act(self.inner(x)), "backward"),
    ]:
        alone, report = checked(block(function)), checked(block(function), reference=plain)
        assert alone.verdict == "pass"
        assert ("stops a gradient" in str(alone)) == (phase == "backward")
        assert report.verdict == ("fail" if phase else "pass")
        assert named(report)[:1] == [("1", phase)] * bool(phase)


def test_a_child_may_be_called_by_position_or_by_name():
    def block(function):
        return around(Code(function, inner=nn.Tanh()))

    plain = block(lambda self, x: self.inner(x))
    report = checked(block(lambda self, x: self.inner(input=x)), reference=plain)
    assert report.verdict == "pass" and "1" not in {each.subject for each in report.results}


def test_a_packed_input_gets_an_axis_for_its_parts():
    def model(factor):
        def gated(self, x):
            gate, up = x.chunk(2, -1)
            return Sine.apply(gate, factor) * up

        return around(nn.Linear(16, 4096), Code(gated), nn.Linear(2048, 16))

    checked(model(1)).assert_passed()
    (row,) = (x for x in checked(model(1.01)).results if x.verdict == "fail")
    assert (row.subject, row.counterexample.region) == ("2", "grad_x[:, :, 0, :]")


def test_a_parameter_may_be_held_by_a_list_or_by_the_loss():
    def report(factor):
        model, scale = around(), nn.Parameter(torch.tensor([0.5]))
        weights = [model[0].weight, scale]

        def loss(output):
            return sum(Sine.apply(x, factor).sum() for x in weights) * output.square().mean()

        found = truestep.check_model(model, torch.randn(6, 8), loss, cases=None)
        assert scale.grad is None
        return found

    report(1).assert_passed()
    assert named(report(1.01)) == [("(loss)", "backward")]


def test_a_hook_on_a_tensor_is_part_of_the_backward():
    def forward(self, x):
        y = self.inner(x)
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * 1.01)
        return y

    assert named(checked(around(Code(forward, inner=nn.Tanh())))) == [("1", "backward")]


def test_what_cannot_be_judged_is_listed_and_is_no_pass():
    def in_numpy(self, x):
        return x + torch.from_numpy(x.detach().numpy() * 2)

    def stashing(self, x):
        self.penalty = (y := x.tanh()).square().mean()
        return y

    def counting(self, x):
        self.calls += 1
        return x * self.calls

    hooked = nn.Tanh()
    hooked.register_forward_hook(lambda module, inputs, output: 2 * output)
    locking = Code(lambda self, x: self.inner((x, threading.Lock())))
    locking.inner = Code(lambda self, pair: pair[0].tanh())
    for middle, phase, words in [
        (Code(in_numpy), "forward", "cannot trace numpy()"),
        (Code(counting, calls=0), "forward", "another result when it was run again"),
        (hooked, "forward", "a hook changes a tensor"),
        (locking, "forward", "cannot be copied"),
        (
            Code(lambda self, x: self.inner(x) + self.inner.penalty, inner=Code(stashing)),
            "backward",
            "through an attribute",
        ),
    ]:
        assert words in reasons(checked(around(middle)))["1", phase]


def test_a_gradient_that_cancels_is_judged_on_another_cotangent():
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.1, batch_first=True)
    checked(around(layer)).assert_passed()

    def biased(factor):
        shift = Code(lambda self, x: x + Sine.apply(self.bias, factor))
        shift.bias = nn.Parameter(torch.linspace(-1, 1, 6).view(6, 1).clone())
        return around(shift, nn.LayerNorm(16))

    report = checked(biased(1))
    assert report.verdict == "pass" and "on a random cotangent too" in str(report)
    assert named(checked(biased(1.5))) == [("1", "backward")]


@pytest.mark.parametrize(
    ("wrong", "first"), [(None, []), ("alone", [("1", "forward")]), ("fused", [("", "backward")])]
)
def test_a_compiled_model_is_judged_by_module_and_as_a_whole(wrong, first):
    def backend(graph, inputs):
        targets = [node.target for node in graph.graph.nodes]
        is_wrong = wrong == "alone" or (wrong == "fused" and targets.count("sin") == 2)
        for node in graph.graph.nodes:
            node.target = "cos" if node.target == "sin" and is_wrong else node.target
        graph.recompile()
        return graph.forward

    torch.compiler.reset()
    model = around(*(Code(lambda self, x: x.sin() * 2) for _ in range(2)))
    report = checked(torch.compile(model, backend=backend), reference=model)
    assert report.verdict == ("fail" if wrong else "pass") and named(report)[:1] == first


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_a_language_model_may_keep_a_cache_and_return_its_states(has_checkpoints):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 30}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).train(), torch.randint(30, (2, 8))
    if has_checkpoints:
        model.gradient_checkpointing_enable()
    batch = {"input_ids": tokens, "labels": tokens, "output_hidden_states": True}
    report = truestep.check_model(model, batch, cases=None)
    report.assert_passed()
    assert {"transformer.h.1.attn", "transformer.wte", "lm_head", ""} <= {
        each.subject for each in report.results if each.variant == "backward"
    }


def test_the_case_holds_the_call_and_shows_the_fault_again(tmp_path):
    paths = [checked(around(sine(1.05)), cases=tmp_path).failure.case for _ in range(2)]
    assert len(set(paths)) == 2
    case = safetensors.torch.load_file(paths[0])
    report = truestep.check_vjp(torch.sin, [case["x"]], case["cotangent_output"], [case["grad_x"]])
    assert report.verdict == "fail"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": print}, "the model must be a torch.nn.Module"),
        ({"reference": print}, "the reference must be a torch.nn.Module"),
        ({"model": nn.Sequential(torch.jit.script(nn.Tanh()))}, "holds TorchScript"),
        ({"loss": abs}, r"one real, not shape \(2, 4\) of .*; give loss="),
        ({"loss": "mse"}, "the loss must be a function"),
        ({"profile": "sloppy"}, "unknown profile"),
    ],
)
def test_bad_arguments_are_named(change, words):
    model = around()
    with pytest.raises(truestep.UsageError, match=words):
        truestep.check_model(**{"model": model, "batch": torch.ones(2, 8), "loss": sum, **change})
    assert not any("forward" in vars(each) for each in model.modules())


SOURCE = """
import torch
class Bad(torch.nn.Tanh):
    def forward(self, x):
        return x.tanh() * 1.01
def make():
    torch.manual_seed(0)
    model, plain = (torch.nn.Sequential(torch.nn.Linear(4, 8)) for _ in range(2))
    model.add_module("<b>", Bad()), plain.add_module("<b>", torch.nn.Tanh())
    return dict(model=model, batch=torch.randn(5, 4), loss=lambda y: y.sum(), reference=plain)
def pair():
    return torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Flatten(0)), torch.randn(1, 4)
def broken():
    return torch.nn.Linear(4, 1), torch.randn(1, 5)
"""


def test_the_command_prints_the_tree_and_writes_json_and_a_page(cli, tmp_path):
    (tmp_path / "bad_model.py").write_text(SOURCE)
    status, out, _ = cli("check-model bad_model.py:make --json r.json --html r.html")
    assert status == 1 and "FAIL <b>, forward" in out
    data, page = json.loads((tmp_path / "r.json").read_text()), (tmp_path / "r.html").read_text()
    assert (data["verdict"], data["failure"]["module"]) == ("fail", "<b>")
    assert (tmp_path / data["failure"]["case"]).exists()
    assert [x["verdict"] for x in data["modules"][0]["children"]] == ["pass", "fail"]
    assert "&lt;b&gt; (Bad)" in page and "<b> (Bad)" not in page and "bad_model.py:4" in page
    assert cli("check-model bad_model.py:pair --autocast bfloat16")[0] == 0
    for name, words in [("broken", "shapes cannot be multiplied"), ("Bad", "must return")]:
        status, _, error = cli(f"check-model bad_model.py:{name}")
        assert status == 2 and words in error


def test_a_compiled_model_with_nothing_to_train_is_judged_forward():
    model = torch.compile(torch.nn.Linear(4, 3).requires_grad_(False), backend="eager")
    report = truestep.check_model(model, torch.randn(2, 4), lambda y: y.sum(), cases=None)
    assert report.verdict == "pass"

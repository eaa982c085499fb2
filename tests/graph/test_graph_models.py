"""Whole models against torch in float64, and the formats against exact values."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from graph_support import Transformer, cnn, floats, mlp, normal

import truestep
from truestep import nn, ops, rationals, spec
from truestep.impl import optim

TOKENS = np.array([[1, 0, 4, 2], [3, 3, 1, 0]])


class TorchTransformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        t = torch.nn
        self.embed = t.Embedding(5, 4, padding_idx=0)
        self.norms = t.ModuleList([t.LayerNorm(4), t.RMSNorm(4, 1e-6)])
        self.attention = t.MultiheadAttention(4, 2, batch_first=True)
        self.mlp = t.Sequential(t.Linear(4, 6), t.GELU(), t.Linear(6, 4))

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        h, future = self.norms[0](x), torch.ones(3, 3, dtype=torch.bool).triu(1)
        x = x + self.attention(h, h, h, attn_mask=future)[0]
        x = x + self.mlp(self.norms[1](x))
        logits = x @ self.embed.weight.T
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def torch_mlp():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))


def torch_cnn():
    t = torch.nn
    return t.Sequential(
        t.Conv2d(2, 4, 3, padding=1, groups=2),
        t.BatchNorm2d(4),
        t.SiLU(),
        t.MaxPool2d(2),
        t.Conv2d(4, 3, (2, 1), bias=False),
        t.AvgPool2d(2, stride=1),
        t.Flatten(),
        t.Linear(6, 2),
    )


MODELS = {
    "mlp": (mlp, torch_mlp, normal(5, 3)),
    "cnn": (cnn, torch_cnn, normal(2, 2, 6, 6)),
    "transformer": (Transformer, TorchTransformer, TOKENS),
}


def scrambled(graph, format):
    """Gains of 1 and biases of 0 would hide mistakes."""
    state = graph.init(format)
    values = {name: normal(*x.shape, seed=at) / 2 for at, (name, x) in enumerate(state.items())}
    return state.replace({name: abs(x) if "var" in name else x for name, x in values.items()})


def twin_of(make, state):
    twin = make().double()
    counts = {name: x for name, x in twin.state_dict().items() if "num_batches" in name}
    twin.load_state_dict({**counts, **{name: torch.tensor(x) for name, x in state.items()}})
    return twin


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_statistics_are_torchs(name, training):
    make, make_twin, x = MODELS[name]
    graph = truestep.trace(make(), x)
    state = scrambled(graph, "float64")
    cotangent = normal(*graph.output_types[0].shape, seed=9)
    run = graph.vjp(state, x, cotangent, training=training)

    twin = twin_of(make_twin, state).train(training)
    given = torch.tensor(x, requires_grad=x.dtype == float)
    output = twin(given)
    output.backward(torch.tensor(cotangent))
    assert_close(run.output, output)
    assert list(run.grads) == [each for each, _ in twin.named_parameters()]
    for each, parameter in twin.named_parameters():
        assert_close(run.grads[each], parameter.grad)
    for each, value in run.state.items():
        assert_close(value, twin.state_dict()[each])
    if given.requires_grad:
        assert_close(run.input_grads[0], given.grad)
    else:
        assert run.input_grads == (None,)


def test_a_training_loop_with_borrowed_gradients_follows_torch():
    model, x, y = cnn(), normal(4, 2, 6, 6), np.array([0, 1, 1, 0])
    graph = truestep.trace(lambda x, y: ops.cross_entropy(model(x), y), x, y)
    state = graph.init("float64", seed=1)
    twin = twin_of(torch_cnn, state)
    # The large eps keeps the rounding noise in a gradient that is truly 0 from being magnified.
    ours = optim.AdamW(state.trainable.values(), lr=0.01, eps=1e-3)
    theirs = torch.optim.AdamW(twin.parameters(), lr=0.01, eps=1e-3)
    for _ in range(5):
        run = graph.grad(state, x, y, training=True, reuse=True)
        ours.step(run.grads.values())
        state = run.state
        theirs.zero_grad()
        torch.nn.functional.cross_entropy(twin(torch.tensor(x)), torch.tensor(y)).backward()
        theirs.step()
    for name, value in state.items():
        assert_close(value, twin.state_dict()[name])


def middle(number):
    if isinstance(number, spec.Enclosure):
        assert number.high - number.low < 1e-45
        return Fraction(*map(int, number.low.as_integer_ratio()))
    return number


def distance(left, right):
    left, right = (np.array(rationals(each), object).ravel() for each in (left, right))
    return max(abs(middle(a) - middle(b)) for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_wide_formats_come_as_near_to_the_exact_run_as_they_should(name):
    make, _, x = MODELS[name]
    graph = truestep.trace(make(), x)
    cotangent = normal(*graph.output_types[0].shape, seed=9)
    true = graph.vjp(scrambled(graph, "exact"), x, cotangent, training=True)
    for format, limit in (("binary128", 1e-31), ("e12m80", 1e-21)):
        run = graph.vjp(scrambled(graph, format), x, cotangent, training=True)
        errors = [distance(run.grads[each], true.grads[each]) for each in run.grads]
        errors += [distance(run.state[each], true.state[each]) for each in run.state]
        assert 0 < max(distance(run.output, true.output), *errors) < limit


@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16", "fp8", "e6m9", "e12m30"])
def test_every_node_and_gradient_is_a_number_of_the_format(format):
    model, x, rounded = mlp(), normal(5, 3), spec.Rounded(format)
    graph = truestep.trace(lambda x: (model(x) * model(x * "1/3")).mean(), x)
    state = graph.init(format)
    run = graph.vjp(state, x, keep=True)
    stepped = truestep.sgd_step(state, run.grads, "1/10")
    tensors = [*stepped.values(), *(t for node in run.nodes for t in (node.value, node.grad))]
    for tensor in (each for each in tensors if each is not None):
        assert all(rounded.number(each) == each for each in np.ravel(rationals(tensor)))
    true = graph.vjp(state.to("exact"), x)
    assert distance(run.grads["0.weight"], true.grads["0.weight"]) < 8 * rounded.format.roundoff


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GELU", {"approximate": "tanh"}),
        ("Softplus", {"beta": 2}),
        ("Softmax", {"dim": 0}),
        ("LogSoftmax", {"dim": 1}),
        ("Tanh", {}),
        ("Sigmoid", {}),
        ("LayerNorm", {"normalized_shape": (2, 3), "bias": False}),
        ("LayerNorm", {"normalized_shape": 3, "elementwise_affine": False}),
        ("Flatten", {"start_dim": 0}),
    ],
)
def test_a_layers_arguments_mean_what_torchs_do(name, arguments):
    x = normal(4, 2, 3)
    graph = truestep.trace(getattr(nn, name)(**arguments), x)
    state = scrambled(graph, "float64")
    twin = twin_of(lambda: getattr(torch.nn, name)(**arguments), state)
    assert_close(floats(graph.forward(state, x).output), twin(torch.tensor(x)))

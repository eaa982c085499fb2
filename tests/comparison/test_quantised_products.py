"""Recipes whose linear layers take fp8, MX or NVFP4 operands, in torch modules and in graphs."""

import copy
import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import compare, only, seeded_and_on_one_thread  # noqa: F401

import truestep
from truestep import UsageError
from truestep.comparison.products import find_remedy
from truestep.comparison.pytorch.dispatch import address
from truestep.comparison.pytorch.products import QuantisingMode
from truestep.core.recipes import get_recipe
from truestep.impl import scaled
from truestep.impl.scaled_linear import operand_scheme, quantised
from truestep.training import MLP

FLOAT8 = ["float8+tensorwise", "float8+rowwise", "float8+blockwise"]
RECIPES = [*FLOAT8, "mxfp8", "mxfp4", "nvfp4"]
PRODUCTS = ("forward", "input_gradient", "weight_gradient")


def operands(rows=64, inputs=96, outputs=32):
    """Rows of many sizes, with some zeros."""
    shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
    found = [torch.randn(x) * 4 ** torch.randn(x[0], 1) for x in shapes]
    return [each * (torch.rand(each.shape) > 0.1) for each in found]


def products_of(linear, input, weight, grad):
    leaves = [each.clone().requires_grad_() for each in (input, weight)]
    (output := linear(*leaves)).backward(grad)
    return [output.detach(), *(each.grad for each in leaves)]


def ours(recipe):
    def linear(input, weight):
        with QuantisingMode(get_recipe(f"{recipe}+compute=float32"), {address(weight): "layer"}):
            return nn.functional.linear(input, weight)

    return linear


def torchaos_float8(recipe):
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    config = Float8LinearConfig.from_recipe_name(recipe.removeprefix("float8+"))
    object.__setattr__(config, "emulate", True)

    def linear(input, weight):
        layer = Float8Linear.from_float(nn.Linear(*weight.T.shape, bias=False), config)
        return torch.func.functional_call(layer, {"weight": weight}, input)

    return linear


def torchaos_mx(recipe):
    from torchao.prototype.moe_training import mxfp8_linear as theirs

    element = torch.float8_e4m3fn if recipe == "mxfp8" else torch.float4_e2m1fn_x2
    kernels = theirs.MXFP8Dim0CastKernelChoice.TORCH, theirs.MXFP8Dim1CastKernelChoice.TORCH
    how = theirs.KernelPreference.EMULATED, *kernels, theirs.ScaleCalculationMode.FLOOR, False
    return lambda input, weight: theirs.mx_mm.apply(input, weight, *[element] * 3, 32, *how)


def torchaos_nvfp4(input, weight, grad):
    """It emulates only the cast, so each product is taken here."""
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    def cast(x):
        outer = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x.contiguous(), per_tensor_scale=outer).dequantize(x.dtype)

    return [cast(a) @ cast(b).T for a, b in ((input, weight), (grad, weight.T), (grad.T, input.T))]


def distance(got, true):
    return float((got - true).norm() / true.norm())


@pytest.mark.parametrize("recipe", [x for x in RECIPES if x != "float8+blockwise"])
def test_the_three_products_agree_with_torchaos_emulation(recipe):
    given = operands()
    if recipe == "nvfp4":
        theirs = torchaos_nvfp4(*given)
    else:
        theirs = products_of((torchaos_mx if "mx" in recipe else torchaos_float8)(recipe), *given)
    plain = products_of(nn.functional.linear, *given)
    for got, wanted, true in zip(products_of(ours(recipe), *given), theirs, plain, strict=True):
        assert distance(got, wanted) < 1e-6 and distance(got, true) > 0.01


@pytest.mark.parametrize("shape", [(1, 1), (3, 130), (257, 33), (0, 5)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_operand_is_what_the_quantize_op_gives(recipe, shape):
    matrix = operands(*shape)[0].numpy()
    for operand, axis in (("input", 1), ("weight", 0), ("grad", 0)):
        scheme = operand_scheme(recipe, operand, axis)
        options = {"format": scheme.format.name, "scale_rule": scheme.scale_rule}
        options |= {"block": scheme.block, "min_amax": scheme.min_amax}
        wanted = scaled.dequantize(
            *scaled.quantize(matrix, recipe, **options), scheme=recipe, **options
        )
        assert np.array_equal(quantised(matrix, scheme), wanted)


def test_saturation_and_underflow_are_counted():
    """The block's scale is 1: 7 is clipped to 6, and 0.2 is nearer 0 than ½."""
    row, counts = np.zeros((1, 32), "float32"), Counter()
    row[0, :4] = 7, 6, 0.2, 0.3
    assert quantised(row, operand_scheme("mxfp4", "input", 1), counts)[0, :4].tolist() == [
        *(6, 6, 0, 0.5)
    ]
    assert counts == {"all": 32, "saturated": 1, "underflowed": 1}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_nan_or_an_infinity_is_not_quantised_away(recipe):
    for special in (math.nan, math.inf):
        input, weight, _ = operands()
        input[3, 5] = special
        assert not ours(recipe)(input, weight)[3].isfinite().any()


def regression(width=64, count=4):
    mixing = torch.randn(width, 8) / width**0.5
    return [(x, x @ mixing) for x in torch.randn(count, 32, width)]


def two_layers():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8))


@pytest.mark.parametrize(("recipe", "low", "high"), [("mxfp8", 4, 5.5), ("mxfp4", 2, 3.2)])
def test_each_layer_has_the_correct_bits_of_its_products(recipe, low, high):
    """Two normal operands with f fraction bits leave a product about f + 1.5."""
    first, last = only(two_layers(), regression(), recipe, 1).products.values()
    assert first.input_gradient is None  # the data needs none
    figures = first.forward, first.weight_gradient, *(getattr(last, x) for x in PRODUCTS)
    assert all(low < each.value < high for each in figures)
    assert 0 < last.saturated < 0.15 and (last.underflowed > 0.02) == (recipe == "mxfp4")


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.first, self.last = call, nn.Linear(64, 64), nn.Linear(64, 8)

    def forward(self, x):
        return self.last(self.call(self.first, x).tanh())


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: x @ layer.weight.T + layer.bias.to(torch.bfloat16).to(x.dtype),
        lambda layer, x: torch.addmm(layer.bias, x, layer.weight.t()),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: checkpoint(layer, x.requires_grad_(), use_reentrant=True),
    ],
)
def test_a_layer_is_quantised_however_it_is_called(call):
    batches, model = regression(), Calling(nn.Module.__call__)
    usual = only(model, batches, "mxfp4")
    model.call = call
    found = only(model, batches, "mxfp4")
    assert list(found.products) == ["first", "last"]
    assert found.losses == pytest.approx(usual.losses, rel=2e-3)
    assert found.layers["first"].gradient.value == pytest.approx(
        usual.layers["first"].gradient.value, abs=0.2
    )


def test_kept_layers_run_in_bfloat16():
    names = "mxfp4+keep=0", "mxfp4+keep=0:2", "bfloat16+mixed"
    one, both, mixed = compare(two_layers(), regression(), names).recipes[:3]
    assert list(one.products) == ["2"] and one.losses != mixed.losses
    assert (both.products, both.losses) == ({}, mixed.losses)


def test_a_matrix_outside_any_linear_layer_is_named():
    model = Calling(lambda layer, x: torch.einsum("bi,oi->bo", x, layer.weight))
    assert "used first in no linear layer" in compare(model, regression(), "mxfp8").notes[-1]


@pytest.mark.parametrize(
    ("model", "recipe", "message"),
    [
        (two_layers(), "mxfp8+keep=7", "unknown linear layer '7'"),
        (nn.LayerNorm(64), "nvfp4", "the model called none"),
        (two_layers(), "bfloat16+keep=0", "only a recipe with quantised products"),
        (two_layers(), "mxfp8+compute=float16", "computes in bfloat16 or float32"),
    ],
)
def test_a_recipe_that_cannot_apply_is_refused(model, recipe, message):
    with pytest.raises(UsageError, match=message):
        compare(model, [(x, x[:, :1]) for x, _ in regression()], recipe, loss=lambda y, _: y.sum())


@pytest.mark.parametrize("text", [*RECIPES, "nvfp4+compute=float32+keep=a.b:c", "mxfp8+scaled"])
def test_a_recipe_reads_its_own_name(text):
    assert str(get_recipe(text)) == text


class Branches(nn.Module):
    """Its output is a sum, to which only `main` adds much."""

    def __init__(self):
        super().__init__()
        self.side = nn.ModuleList(nn.Linear(64, 8) for _ in range(3))
        self.main = nn.Linear(64, 8)

    def forward(self, x):
        return self.main(x) + sum(each(x) for each in self.side) / 64


def test_the_fewest_layers_to_keep_are_named_and_run():
    report = compare(Branches(), regression(), "mxfp4", 60, tolerance=0.02)
    missing, kept = report.recipes
    assert (missing.remedy.keep, missing.remedy.recipe) == (("main",), "mxfp4+keep=main")
    assert report.recommendation.recipe == kept.name == "mxfp4+keep=main"
    assert kept.loss_gap.value < 0.02 < missing.loss_gap.value and len(kept.products) == 3
    saved = json.loads(json.dumps(report.as_dict()))["recipes"][0]
    assert saved["remedy"]["keep"] == ["main"] and saved["products"]["main"]["saturated"] > 0
    for shown in (str(report), report.as_html()):
        assert "Keep 1 of its 4 quantised layers" in shown and "Quantised products" in shown


@pytest.mark.parametrize(
    ("needed", "recipe"),
    [(1, "b.x"), (2, "b.x:a.x"), (3, "b:a.x"), (4, "b:a"), (5, None)],
)
def test_the_search_finds_the_least_count(needed, recipe):
    layers = ["b.x", "a.x", "b.y", "a.y", "c"]

    def meets(tried):
        return sum(not tried.products_in(each) for each in layers) >= needed

    remedy, kept = find_remedy(get_recipe("mxfp8"), layers, meets)
    assert remedy.recipe == (recipe and f"mxfp8+keep={recipe}") == (kept and str(kept))
    assert remedy.keep == (tuple(layers[:needed]) if recipe else ())


def test_a_separate_reference_counts_the_models_own_quantisation():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    plain = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 16))
    model = convert_to_float8_training(
        copy.deepcopy(plain), config=Float8LinearConfig(emulate=True)
    )
    batches = [(x, y.repeat(1, 2)) for x, y in regression()]
    alone, beside = compare(model, batches), compare(model, batches, reference=plain)
    assert alone.reference.shares_code and "narrowed" in " ".join(alone.notes)
    assert not beside.reference.shares_code and 2 < beside.recipes[0].error.gradient.value < 5
    with pytest.raises(UsageError, match="reference"):
        compare(model, batches, reference=two_layers())


def language_model(kind, **sizes):
    import transformers

    sizes |= {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes)
    batches = [{"input_ids": x, "labels": x} for x in torch.randint(64, (2, 4, 16))]
    return getattr(transformers, f"{kind}ForCausalLM")(config), batches


def test_a_llama_is_compared_in_every_recipe():
    report = compare(*language_model("Llama"), RECIPES, loss=lambda output: output.loss)
    bits = {each.name: each.error.gradient.value for each in report.recipes}
    assert all(len(each.products) == 8 for each in report.recipes if each.name in RECIPES)
    assert 1 < bits["mxfp4"] < bits["nvfp4"] < min(bits[each] for each in RECIPES[:4]) < 6


def test_a_mixtral_has_a_reference_and_quantised_experts():
    names = "float32,mxfp8"
    single, narrow = compare(*language_model("Mixtral"), names, loss=lambda x: x.loss).recipes
    assert single.error.gradient.value > 18 and 2 < narrow.error.gradient.value < 6
    assert sum("experts" in each for each in narrow.products) == 2


def table(count=256):
    rng = np.random.default_rng(0)
    return (x := rng.standard_normal((count, 32))), (x[:, :4].argmax(1))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_graphs_layer_computes_as_a_torch_layer_does(recipe):
    input, weight, grad = operands()
    layer = truestep.nn.Linear(96, 32, bias=False)
    graph = truestep.trace(lambda x, u: (layer(x) * u).sum(), (64, 96), (64, 32))
    config = {"optimizer": {"kind": "sgd", "learning_rate": 1, "weight_decay": 0}}
    config |= {"lr_schedule": {"kind": "constant"}, "regularization": {"gradient_clip": None}}
    state = graph.init("float32")
    state = state.replace(dict.fromkeys(state.trainable, weight.numpy()))
    asked = {"formats": f"{recipe}+compute=float32", "steps": 1, "state": state}
    (found,) = truestep.compare(
        graph, [(input.numpy(), grad.numpy())], None, config, **asked
    ).recipes
    output, _, by_weight = products_of(ours(recipe), input, weight, grad)
    assert found.losses[0] == pytest.approx(float((output.double() * grad).sum()), rel=1e-4)
    wanted = -math.log2(distance(by_weight, grad.T @ input))
    assert found.error.gradient.value == pytest.approx(wanted, abs=1e-3)


def test_a_model_trains_saves_and_predicts_in_mxfp8(tmp_path):
    x, y = table()
    config = {"epochs": 12, "optimizer": {"learning_rate": 0.01}}
    narrow, usual = (
        truestep.train(MLP(32, 4, [32]), x, y, config, dtype=each)
        for each in ("mxfp8", "bfloat16+mixed")
    )
    assert narrow.metrics["train_accuracy"] > 0.85 and narrow.history != usual.history
    narrow.model.save(tmp_path / "m.safetensors")
    again = truestep.load_model(tmp_path / "m.safetensors")
    assert np.array_equal(again.predict(x), narrow.model.predict(x))


def test_a_models_layers_are_reported_and_can_be_kept():
    asked = {"formats": "nvfp4", "steps": 3}
    (found, *_) = truestep.compare(MLP(32, 4, [32]), *table(), **asked).recipes
    first, last = found.products
    assert all(2 < getattr(found.products[last], x).value < 4.5 for x in PRODUCTS)
    asked["formats"] += f"+keep={first}"
    assert list(truestep.compare(MLP(32, 4, [32]), *table(), **asked).recipes[0].products) == [last]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_gpu_quantises_as_the_cpu_does_and_keeps_a_block_of_zeros(device, recipe, axis):
    matrix = np.random.default_rng(0).standard_normal((160, 256), np.float32)
    matrix[:128, :128] = 0
    for each in (matrix, 0 * matrix):
        got = quantised(device.put(each), scheme := operand_scheme(recipe, "input", axis))
        assert np.array_equal(got.get(), quantised(each, scheme))

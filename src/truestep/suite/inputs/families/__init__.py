"""Each family of ops has fixed cases, and a way to draw the structure of further ones."""

from collections.abc import Callable
from typing import NamedTuple

from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families import (
    elementwise,
    losses,
    norms,
    products,
    rearranging,
    reductions,
    windows,
)
from truestep.suite.inputs.families.parts import Cases, Draw, Structure


class Sources(NamedTuple):
    fixed: Callable[[OpSignature, bool], Cases]  # the flag says whether they are for the VJP
    draw: Callable[[Draw, OpSignature], Structure]


FAMILIES = {
    "elementwise": Sources(elementwise.fixed_elementwise, elementwise.draw_elementwise),
    "reduction": Sources(reductions.fixed_reduction, reductions.draw_reduction),
    "rowwise": Sources(reductions.fixed_rowwise, reductions.draw_rowwise),
    "reshape": Sources(rearranging.fixed_reshape, rearranging.draw_reshape),
    "transpose": Sources(rearranging.fixed_transpose, rearranging.draw_transpose),
    "slice": Sources(rearranging.fixed_slice, rearranging.draw_slice),
    "concatenate": Sources(rearranging.fixed_concatenate, rearranging.draw_concatenate),
    "gather": Sources(rearranging.fixed_gather, rearranging.draw_gather),
    "embedding": Sources(rearranging.fixed_embedding, rearranging.draw_embedding),
    "matmul": Sources(products.fixed_matmul, products.draw_matmul),
    "linear": Sources(products.fixed_linear, products.draw_linear),
    "attention": Sources(products.fixed_attention, products.draw_attention),
    "convolution": Sources(windows.fixed_convolution, windows.draw_convolution),
    "pooling": Sources(windows.fixed_pooling, windows.draw_pooling),
    "norm": Sources(norms.fixed_norm, norms.draw_norm),
    "batch_norm": Sources(norms.fixed_batch_norm, norms.draw_batch_norm),
    "loss": Sources(losses.fixed_loss, losses.draw_loss),
    "cross_entropy": Sources(losses.fixed_cross_entropy, losses.draw_cross_entropy),
}
FAMILIES |= {"masked": FAMILIES["elementwise"], "selection": FAMILIES["reduction"]}

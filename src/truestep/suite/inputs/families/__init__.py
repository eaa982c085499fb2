"""Each family of ops has fixed cases, and a way to draw the structure of further ones."""

from collections.abc import Callable
from typing import NamedTuple

from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families import layers, named_axes, tensors, transformers
from truestep.suite.inputs.families.parts import Cases, Draw, Structure


class Sources(NamedTuple):
    fixed: Callable[[OpSignature, bool], Cases]  # the flag says whether they are for the VJP
    draw: Callable[[Draw, OpSignature], Structure]


FAMILIES = {
    "elementwise": Sources(tensors.fixed_elementwise, tensors.draw_elementwise),
    "reduction": Sources(tensors.fixed_reduction, tensors.draw_reduction),
    "rowwise": Sources(tensors.fixed_rowwise, tensors.draw_rowwise),
    "reshape": Sources(tensors.fixed_reshape, tensors.draw_reshape),
    "transpose": Sources(tensors.fixed_transpose, tensors.draw_transpose),
    "slice": Sources(tensors.fixed_slice, tensors.draw_slice),
    "concatenate": Sources(tensors.fixed_concatenate, tensors.draw_concatenate),
    "gather": Sources(tensors.fixed_gather, tensors.draw_gather),
    "embedding": Sources(tensors.fixed_embedding, tensors.draw_embedding),
    "matmul": Sources(layers.fixed_matmul, layers.draw_matmul),
    "linear": Sources(layers.fixed_linear, layers.draw_linear),
    "attention": Sources(layers.fixed_attention, layers.draw_attention),
    "convolution": Sources(layers.fixed_convolution, layers.draw_convolution),
    "pooling": Sources(layers.fixed_pooling, layers.draw_pooling),
    "norm": Sources(layers.fixed_norm, layers.draw_norm),
    "batch_norm": Sources(layers.fixed_batch_norm, layers.draw_batch_norm),
    "group_norm": Sources(layers.fixed_group_norm, layers.draw_group_norm),
    "gated": Sources(transformers.fixed_gated, transformers.draw_gated),
    "rope": Sources(transformers.fixed_rope, transformers.draw_rope),
    "loss": Sources(layers.fixed_loss, layers.draw_loss),
    "cross_entropy": Sources(layers.fixed_cross_entropy, layers.draw_cross_entropy),
    "linear_cross_entropy": Sources(
        transformers.fixed_linear_cross_entropy, transformers.draw_linear_cross_entropy
    ),
    "named_axes": Sources(named_axes.fixed, named_axes.drawn),
}
FAMILIES |= {"masked": FAMILIES["elementwise"], "selection": FAMILIES["reduction"]}

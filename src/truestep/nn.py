"""Layers, and what it takes to write one."""

from truestep.graph.attention import SelfAttention
from truestep.graph.layers import (
    GELU,
    AvgPool2d,
    BatchNorm,
    Conv2d,
    Dropout,
    Embedding,
    Flatten,
    LayerNorm,
    Linear,
    LogSoftmax,
    MaxPool2d,
    ReLU,
    RMSNorm,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from truestep.graph.modes import by_mode, random_mask
from truestep.graph.modules import Module, Sequential
from truestep.graph.parameters import Parameter, Statistic, normal, uniform

__all__ = [
    "GELU",
    "AvgPool2d",
    "BatchNorm",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "MaxPool2d",
    "Module",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "SelfAttention",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Statistic",
    "Tanh",
    "by_mode",
    "normal",
    "random_mask",
    "uniform",
]

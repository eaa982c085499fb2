"""One trial of a correct kernel, which follows from a seed and its number alone."""

import math
import random
from typing import NamedTuple

from tiled import activations, data
from tiled.calls import DTYPES
from tiled.sources import SOURCES

_KINDS = ("normal", "real", "real", *data.KINDS)


def _length(rng, low, high):
    return int(math.exp(rng.uniform(math.log(low), math.log(high)))) | 1


def _sizes(op, rng, is_slow):
    """Most calls have 3,000 to 40,000 elements, and one in 25 has about six times as many."""
    if is_slow and op == "attention":
        return 1, _length(rng, 17, 50), _length(rng, 33, 70), rng.choice([16, 32])
    if is_slow:
        return _length(rng, 9, 31), _length(rng, 65, 700), _length(rng, 9, 31)
    elements = _length(rng, 3000, 40_000) * (6 if rng.random() < 0.04 else 1)
    if op == "attention":
        # Here the scores are the largest tensor.
        heads = rng.choice([1, 2, 3])
        queries = math.isqrt(elements // heads) | 1
        keys = rng.choice([queries, queries, _length(rng, queries / 2, queries * 2)])
        return heads, queries, keys, rng.choice([16, 40, 64, 64])
    width = rng.choice([768, _length(rng, 17, 3000), _length(rng, 17, 3000)])
    if op in ("matmul", "linear"):
        rows, columns = (_length(rng, 3, min(300, max(5, elements / width))) for _ in "mn")
        return max(rows, min(301, elements // width | 1)), width, columns
    if op in ("softmax", "log_softmax", "logsumexp", "cross_entropy") and rng.random() < 0.06:
        width = 50257
    return max(3, elements // width | 1), width


def _attributes(op, rng):
    choices = {
        "attention": {"is_causal": [False, True], "scale": [None, None, 0.3]},
        "layer_norm": {"eps": [1e-5, 1e-6]},
        "rms_norm": {"eps": [1e-5, 1e-6]},
        "logsumexp": {"dim": [-1]},
        "cross_entropy": {"reduction": ["mean", "sum", "none"], "label_smoothing": [0.0, 0.0, 0.1]},
        "sum": {"dim": [0, 1]},
        "mean": {"dim": [0, 1]},
        "var": {"dim": [0, 1], "correction": [0, 1]},
        "gelu": {"approximate": ["none", "tanh"]},
    }
    return {name: rng.choice(values) for name, values in choices.get(op, {}).items()}


class Trial(NamedTuple):
    number: int
    source: str
    op: str
    backward: bool
    dtype: str
    kind: str
    sizes: tuple
    attributes: dict
    seed: int

    @property
    def name(self):
        words = [f"#{self.number}:", self.source, self.op, "vjp" if self.backward else "forward"]
        words += [self.dtype, self.kind, "x".join(map(str, self.sizes))]
        return " ".join([*words, *(f"{key}={value}" for key, value in self.attributes.items())])

    def run(self):
        """The call, and the kernel's results."""
        rng, setup = random.Random(self.seed), (self.op, self.sizes, self.attributes, self.backward)
        if self.kind == "real":
            call = activations.draw(*setup, rng)
        else:
            call = data.draw(*setup, self.kind, self.seed)
        call = call.to(DTYPES[self.dtype])
        return call, SOURCES[self.source].run(call, rng)


def plan(number, seed):
    rng = random.Random(f"{seed} {number}")
    (name,) = rng.choices(list(SOURCES), [source.share for source in SOURCES.values()])
    source = SOURCES[name]
    op, dtype, kind = (rng.choice(each) for each in (source.ops, source.dtypes, _KINDS))
    backward, data_seed = rng.random() < 0.5, rng.getrandbits(32)
    if source.setups:
        # These do not follow the seed, so that what was compiled for one run serves the next.
        rng = random.Random(f"{name} {op} {dtype} {rng.randrange(source.setups)}")
    setup = _sizes(op, rng, source.is_slow), _attributes(op, rng)
    return Trial(number, name, op, backward, dtype, kind, *setup, data_seed)

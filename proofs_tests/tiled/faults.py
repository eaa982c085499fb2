"""Every fault: a switch in a kernel, where it acts, and the call that it needs."""

from functools import lru_cache
from typing import NamedTuple

import torch

from tiled import data, kernels
from tiled.kernels.machine import Machine

# Sizes as `data.shapes` reads them, a tile's rows and columns, and the usual attributes.
_SETUPS = {
    "attention": ((3, 200, 200, 64), (64, 64), {}),
    "matmul": ((200, 650, 168), (64, 64), {}),
    "linear": ((200, 650, 168), (64, 64), {}),
    "layer_norm": ((150, 1000), (16, 256), {"eps": 1e-5}),
    "rms_norm": ((150, 1000), (16, 256), {"eps": 1e-5}),
    "softmax": ((24, 5000), (1, 1024), {}),
    "log_softmax": ((24, 5000), (1, 1024), {}),
    "logsumexp": ((24, 5000), (1, 1024), {"dim": -1}),
    "cross_entropy": ((10, 30522), (4, 4096), {}),
}


class Case(NamedTuple):
    op: str
    backward: bool
    kind: str
    sizes: tuple
    attributes: tuple

    @property
    def name(self):
        words = [self.op, "vjp" if self.backward else "forward", self.kind]
        words.append("x".join(map(str, self.sizes)))
        return " ".join([*words, *(f"{key}={value}" for key, value in self.attributes)])

    def machine(self, dtype, **fault):
        return Machine(dtype, *_SETUPS[self.op][1], **fault)


class Fault(NamedTuple):
    case: Case
    switch: str
    site: dict

    @property
    def name(self):
        site = ",".join(f"{axis}={at}" for axis, at in self.site.items())
        return f"{self.switch}{'@' * bool(site)}{site} in {self.case.name}"


@lru_cache(maxsize=4)
def correct(case, dtype):
    """The call, and what the kernel returns without a fault."""
    call = data.draw(case.op, case.sizes, dict(case.attributes), case.backward, case.kind).to(dtype)
    return call, kernels.run(case.machine(dtype), call)


def faulty(fault, dtype):
    """The results, or None if they are the correct kernel's, so that it is no fault in `dtype`."""
    call, right = correct(fault.case, dtype)
    results = kernels.run(fault.case.machine(dtype, switch=fault.switch, site=fault.site), call)
    return None if all(map(torch.equal, results, right)) else results


def _rows(title, switches, kind="normal", sizes=None, **attributes):
    """`switch@i=1,j=2,row=3` acts only in row 3 of the tile (1, 2). A bare switch acts in all."""
    op, direction = title.split()
    usual_sizes, _, usual = _SETUPS[op]
    attributes = tuple((usual | attributes).items())
    case = Case(op, direction == "vjp", kind, sizes or usual_sizes, attributes)
    for word in switches.split():
        switch, _, site = word.partition("@")
        pairs = (each.split("=") for each in site.split(",") if each)
        yield Fault(case, switch, {axis: int(at) for axis, at in pairs})


_TABLE = [
    _rows(
        "attention forward",
        """accumulator-not-rescaled accumulator-not-rescaled@i=1,j=2 sum-not-rescaled
        sum-not-rescaled@j=3 stale-rescale rescale-after-adding rescale-in-base-e
        small-rescale-skipped weights-from-old-maximum not-normalized@i=3 accumulator-not-reset
        partial-key-tile-dropped padded-keys-unmasked keys-read-past-end edge-admits-one-more-key
        edge-hides-last-key output-not-stored@i=3,row=7 values-of-next-head
        values-of-previous-tile@i=2,j=1 values-of-previous-tile@i=2,j=1,row=5 scale-twice
        log2e-missing log2e-of-three-digits narrow-accumulator narrow-sum weights-in-bfloat16
        weights-in-float8 tf32-operands""",
    ),
    _rows(
        "attention forward",
        """causal-sees-next-key causal-sees-next-key@i=2 causal-sees-next-key@i=2,row=30
        causal-hides-own-key causal-hides-own-key@i=3 causal-mask-missing@i=3
        diagonal-tile-skipped mask-lacks-tile-offset mask-multiplies-scores""",
        is_causal=True,
    ),
    _rows("attention forward", "causal-aligned-to-end", sizes=(3, 196, 200, 64), is_causal=True),
    _rows("attention forward", "scale-from-padded-width", sizes=(3, 200, 200, 56)),
    _rows("attention forward", "scale-argument-ignored", scale=0.12),
    _rows(
        "attention vjp",
        """delta-missing delta-missing@i=3 delta-of-previous-tile@i=1,j=1 delta-over-half-the-width
        delta-in-bfloat16 narrow-logsumexp logsumexp-in-base-e logsumexp-of-first-head
        logsumexp-of-next-row logsumexp-of-next-row@row=63 dq-lacks-scale dq-keeps-log2e
        dk-lacks-scale dk-scaled-twice dv-scaled dq-loses-an-update@i=1,j=2
        dq-loses-an-update@i=1,j=3,row=9 dq-added-twice@i=0,j=3 dq-overwritten dk-not-reset
        dv-not-stored@j=3,row=7 dv-from-previous-cotangent-tile@i=2,j=0 ds-not-transposed@i=1,j=1
        partial-query-tile-dropped queries-read-past-end edge-hides-last-key narrow-dq narrow-dk
        narrow-dv weights-in-bfloat16 ds-in-float8 log2e-of-three-digits tf32-operands""",
    ),
    _rows(
        "attention vjp",
        """causal-sees-next-key@j=2 causal-hides-own-key causal-mask-missing@i=3,j=3
        diagonal-tile-skipped@j=2""",
        is_causal=True,
    ),
    _rows("attention vjp", "scale-argument-ignored", scale=0.12),
    _rows(
        "matmul forward",
        """partial-k-tile-dropped partial-k-tile-dropped@i=3,j=2 uneven-split-dropped
        k-edge-hides-last-term k-reads-past-end k-tile-twice@split=1,k=0 split-lost@i=1,j=1,split=2
        split-lost@i=2,j=0,split=1,row=3 split-overwrites accumulator-not-reset
        output-not-zeroed@i=2,j=1 operand-of-previous-stage@i=0,j=1,split=0,k=2
        operand-of-previous-stage@i=0,j=1,split=0,k=2,row=8 right-strides-swapped
        tile-transposed@i=1,j=1 tiles-swapped@i=3 tile-not-stored@i=3,j=2 narrow-accumulator
        narrow-split-parts narrow-atomic-adds split-parts-in-bfloat16 left-operand-in-bfloat16
        tf32-operands store-truncates""",
    ),
    _rows("matmul forward", "narrow-accumulator", "positive", (72, 4100, 72)),
    _rows("linear forward", "bias-in-every-split bias-missing@j=2 bias-lacks-tile-offset"),
    _rows(
        "linear vjp",
        """partial-k-tile-dropped@gradient=1 k-edge-hides-last-term@gradient=0
        split-lost@gradient=1,i=0,j=4,split=2 right-strides-swapped@gradient=0
        narrow-atomic-adds@gradient=1 tf32-operands@gradient=1 dbias-drops-partial-block
        dbias-reads-past-end dbias-overwritten dbias-loses-an-update@i=1,row=5 narrow-dbias""",
    ),
    _rows(
        "layer_norm forward",
        """partial-tile-dropped padding-counted merge-weighs-tiles-equally merge-uses-new-count
        merge-lacks-cross-term unbiased-variance divides-by-padded-width narrow-running-squares
        rstd-of-previous-row@row=16 mean-not-subtracted@j=3 weight-lacks-tile-offset
        bias-missing@j=3 tile-not-stored@j=3,row=149 store-truncates""",
    ),
    _rows("layer_norm forward", "merge-lacks-cross-term merge-weighs-tiles-equally", "sloped"),
    _rows(
        "layer_norm forward",
        """padding-in-variance merge-count-one-too-many narrow-running-mean
        variance-from-raw-moments""",
        "offset",
    ),
    _rows("layer_norm forward", "eps-outside-root eps-missing eps-before-division", "small"),
    _rows(
        "layer_norm vjp",
        """projection-missing projection-lacks-weight projection-drops-partial-tile
        projection-over-padded-width mean-term-missing mean-term-overwritten
        mean-term-reads-past-row rstd-of-previous-row@row=16 rstd-saved-in-bfloat16
        dweight-from-raw-input dweight-drops-partial-block dweight-loses-an-update@i=4
        dweight-loses-an-update@i=4,row=2 narrow-dweight narrow-dweight-parts dbias-reads-past-end
        dbias-overwritten narrow-dbias""",
    ),
    _rows("layer_norm vjp", "narrow-saved-mean", "offset"),
    _rows(
        "rms_norm forward",
        """squares-drops-partial-tile squares-reads-past-row squares-loses-a-warp@row=40
        squares-overwritten divides-by-padded-width mean-subtracted""",
    ),
    _rows("rms_norm forward", "squares-in-float16", "large"),
    _rows("rms_norm forward", "eps-outside-root eps-hard-coded", "small"),
    _rows(
        "rms_norm vjp",
        """projection-missing@row=149 projection-loses-a-warp projection-reads-past-row
        dweight-reads-past-end dweight-overwritten narrow-dweight""",
    ),
    _rows("rms_norm vjp", "eps-missing", "small"),
    _rows(
        "softmax forward",
        """sum-not-rescaled sum-not-rescaled@j=4 rescale-in-base-2 rescale-after-adding
        partial-tile-dropped padding-is-zero reads-past-row edge-hides-last-lane
        sum-loses-a-warp@j=2,row=7 sum-of-previous-row@row=8 output-from-running-maximum
        tile-not-stored@j=4,row=23 narrow-sum""",
    ),
    _rows("softmax forward", "maximum-starts-at-zero", "negative"),
    _rows("softmax forward", "maximum-of-first-tile", "large"),
    _rows(
        "softmax vjp",
        """dot-missing dot-of-own-tile dot-of-previous-row@row=8 dot-drops-partial-tile
        dot-loses-a-warp""",
    ),
    _rows("log_softmax forward", "sum-not-rescaled padding-is-zero output-from-running-maximum"),
    _rows("log_softmax vjp", "cotangent-sum-drops-partial-tile cotangent-sum-reads-past-row"),
    _rows("logsumexp forward", "maximum-not-added-back partial-tile-dropped rescale-in-base-2"),
    _rows(
        "cross_entropy forward",
        """mean-counts-ignored-rows mean-of-chunk-means ignored-rows-kept@i=1 chunk-dropped@i=2
        target-lacks-tile-offset target-logit-overwritten sum-not-rescaled partial-tile-dropped""",
    ),
    _rows("cross_entropy forward", "narrow-loss-sum", sizes=(70, 4200)),
    _rows(
        "cross_entropy forward",
        "target-missed-at-tile-start padding-is-zero reads-past-row",
        reduction="none",
    ),
    _rows("cross_entropy forward", "narrow-logsumexp", "offset", reduction="none"),
    _rows(
        "cross_entropy forward",
        "smoothing-over-padded-width logit-sum-drops-partial-tile",
        "offset",
        label_smoothing=0.1,
    ),
    _rows(
        "cross_entropy vjp",
        """mean-counts-ignored-rows mean-of-chunk-means ignored-rows-kept@i=1
        ignored-rows-kept-in-tile@j=7 cotangent-ignored target-missed-at-tile-start
        target-lacks-tile-offset logsumexp-of-own-tile logsumexp-of-previous-row@row=4
        narrow-logsumexp padding-is-zero sum-not-rescaled tile-keeps-logits@j=7,row=9
        probabilities-in-float16""",
    ),
    _rows("cross_entropy vjp", "cotangent-of-first-row", reduction="none"),
    _rows(
        "cross_entropy vjp",
        "smoothing-floor-missing target-not-smoothed smoothing-over-padded-width",
        label_smoothing=0.1,
    ),
]
FAULTS = [fault for rows in _TABLE for fault in rows]

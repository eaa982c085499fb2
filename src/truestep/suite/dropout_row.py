"""A row for an attention that draws the mask of its dropout itself.

Each case is judged on the mask that the target draws for it, which must drop its share.
"""

from dataclasses import replace

import numpy as np

from truestep.adapters.attention import KEPT, band_of
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import place
from truestep.bounds.verdict import Tally
from truestep.judge.arrays import Array, floats, is_discrete
from truestep.judge.dropout import require_share
from truestep.judge.failure import Failure, Refusal
from truestep.judge.ops import OpCall
from truestep.judge.steps import Oracle
from truestep.suite.sized_row import SizedOpRow

_MOST_CALLS = 64


class DropoutRow(SizedOpRow):
    _drawn: tuple[OpCall, OpCall] | None = None  # the last call, and that with the target's mask

    def _call(self, case: OpCase) -> OpCall:
        call = super()._call(case)
        if call.inputs[KEPT] is None:
            return call
        if self._drawn is None or self._drawn[0] is not call:
            try:
                self._drawn = call, replace(call, inputs=[*call.inputs[:KEPT], self._mask(call)])
            except Failure:  # the call that is judged will show it
                self._drawn = call, call
        return self._drawn[1]

    def _play(self, case: OpCase, oracle: Oracle, tally: Tally) -> None:
        super()._play(case, oracle, tally)
        if (kept := self._call(case).inputs[KEPT]) is not None:
            p = float(self._op.resolve(case.attributes)["dropout_p"])
            require_share(kept, band_of(case.shapes, case.attributes), p)

    def _mask(self, call: OpCall) -> Array:
        """With equal scores and one-hot values, the output is 0 just where a weight is dropped."""
        query, key, value, mask, kept = call.inputs
        assert query is not None and key is not None and value is not None and kept is not None
        keys, width = value.shape[-2:]
        if not kept.size or not width:
            return kept
        if keys > width * _MOST_CALLS:
            raise Refusal("its dropout's mask would take too many calls to read")
        if mask is not None:
            mask = np.ones_like(mask) if is_discrete(mask) else np.zeros_like(mask)

        def block(start: int) -> Array:
            ones = np.broadcast_to(np.eye(keys, width, -start).astype(value.dtype), value.shape)
            given = np.zeros_like(query), np.zeros_like(key), ones, mask, kept
            placed = [None if each is None else place(each) for each in given]
            output = self._target.call(placed, None, call.attributes)[0]
            assert output is not None
            return np.asarray(floats(output)[..., : keys - start] != 0)

        return np.concatenate([block(start) for start in range(0, keys, width)], -1)

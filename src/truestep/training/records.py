"""The history and the log of a run."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.training.results import Row

_COUNTS = ("epoch", "step")


class Records:
    """Rows with the same keys. They are kept as one array too, which a checkpoint takes whole."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._values = array("d")

    def append(self, row: Row) -> None:
        self.rows.append(row)
        self._values.extend(row[name] for name in self.rows[0])

    def state_dict(self) -> dict[str, Any]:
        names = list(self.rows[0]) if self.rows else []
        values = np.array(self._values).reshape(len(self.rows), len(names))
        return {"names": names, "values": values}

    def load_state_dict(self, saved: Mapping[str, Any] | Sequence[Row]) -> None:
        if isinstance(saved, Mapping):  # version 1 has the rows themselves
            saved = [dict(zip(saved["names"], x, strict=True)) for x in saved["values"].tolist()]
        for row in saved:
            self.append({name: int(x) if name in _COUNTS else x for name, x in row.items()})

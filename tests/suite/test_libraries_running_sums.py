"""A Schedule-Free class's running sums are set for a late state only where they are found."""

import pytest
import schedulefree

import truestep
from truestep.adapters.inputs import edge_cases


class Renamed(schedulefree.SGDScheduleFree):
    factor = 1  # by which the kept sum differs from the rule's

    def __init__(self, params, lr=1.0):
        super().__init__(params, lr)
        self._rename("weight_sum", "total", self.factor)

    def _rename(self, old, new, factor):
        for group in self.param_groups:
            group[new] = group.pop(old) * factor

    def step(self):
        self._rename("total", "weight_sum", 1 / self.factor)
        super().step()
        self._rename("weight_sum", "total", self.factor)


class Doubled(Renamed):
    factor = 2


@pytest.mark.parametrize(
    ("kind", "names"), [(Doubled, {}), (Renamed, {}), (Renamed, {"weight_sum": "total"})]
)
def test_a_long_run_stands_in_for_sums_that_are_not_found(kind, names, monkeypatch):
    monkeypatch.setattr(edge_cases, "LONG_RUN", 30)
    rule = "schedule_free_sgd"
    (row,) = truestep.check(kind, rule=rule, dtype="float32", names=names, budget=0).results
    assert (row.verdict, row.state_mapping["z"]) == ("pass", "state['z']")
    assert any("running sums were not found" in each for each in row.notes) == (kind is Doubled)

"""A Schedule-Free class's running sums are set for a late state only where they are found."""

import pytest
import schedulefree

import truestep
from truestep.adapters.inputs import edge_cases


class Renamed(schedulefree.SGDScheduleFree):
    def __init__(self, params, lr=1.0):
        super().__init__(params, lr)
        self._rename("weight_sum", "total")

    def _rename(self, old, new):
        for group in self.param_groups:
            group[new] = group.pop(old)

    def step(self):
        self._rename("total", "weight_sum")
        super().step()
        self._rename("weight_sum", "total")


@pytest.mark.parametrize("names", [{}, {"weight_sum": "total"}])
def test_a_long_run_stands_in_for_sums_that_are_not_found(names, monkeypatch):
    monkeypatch.setattr(edge_cases, "LONG_RUN", 30)
    rule = "schedule_free_sgd"
    (row,) = truestep.check(Renamed, rule=rule, dtype="float32", names=names, budget=0).results
    assert (row.verdict, row.state_mapping["z"]) == ("pass", "state['z']")
    assert any("running sums were not found" in each for each in row.notes) == (not names)

"""A built-in op gets the same verdicts from its plain torch reference as by its name."""

import pytest
from by_reference import calls, suite

pytestmark = pytest.mark.filterwarnings("ignore")
# No element's bound can tell these from zeros, and only by its name does an op list its ties.
_WITH_TIES = ("max", "max_pool2d", "maximum")


def name_of(target):
    return target.name


@pytest.mark.sampled(8)
@pytest.mark.parametrize("target", calls.FAULTS, ids=name_of)
def test_a_fault_fails_on_the_same_calls_and_from_an_example(target):
    found = calls.calls_of(target)
    for each in found:
        assert [x.verdict for x in calls.verdicts(target, *each)] == ["fail", "fail"]
    row = suite.rows_of(target, found[-1][0])[-1]
    assert (row.variant, row.verdict) == (target.variant, "fail")
    assert row.counterexample.got is not None or "tie" in row.reason  # and no exception


@pytest.mark.sampled(8)
@pytest.mark.parametrize("target", [*calls.REWRITINGS, *calls.OURS], ids=name_of)
def test_right_code_gets_the_same_verdict_on_each_call(target):
    for call, results in calls.calls_of(target):
        named, plain = (x.verdict for x in calls.verdicts(target, call, results))
        assert "fail" not in (named, plain)
        # A plain softmax of a row that sees no key is NaN.
        has_no_bound = call.arrays.get("attn_mask") is not None or target.op in _WITH_TIES
        assert named == plain or (has_no_bound and plain == "undecided")


@pytest.mark.sampled(12)
@pytest.mark.parametrize("target", calls.REWRITINGS, ids=name_of)
def test_a_rewriting_passes_from_an_example(target):
    rows = suite.rows_of(target, calls.calls_of(target)[0][0])
    assert [each.verdict for each in rows] == ["pass", "pass"]

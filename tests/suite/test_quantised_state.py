"""State in codes with a scale for each block, in the suite and in an audit."""

from pathlib import Path

import pytest
import quantising
import torch
from quantising import Booked, Declared, Linear, Long, NoZero, Rooted
from reproductions import printed_by

import truestep

CASE = Path(__file__).parent.parent / "auditing" / "case_version3.safetensors"
OUTPUTS = {f"{x}.{y}" for x in ("exp_avg", "exp_avg_sq") for y in ("codes", "scale")}


def row_of(target, dtype="float32", **arguments):
    return truestep.check(
        target, **{"rule": "adam", "budget": 0, **arguments}, dtype=dtype
    ).results[0]


def audited(kind, shapes=((5, 70), (9,)), dtype=torch.float32, spoil=None, **options):
    """The gradients fall from step to step, and a third of each is always 0."""
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(each, generator=generator).to(dtype) / 8 for each in shapes]
    optimizer = kind(params)
    with (
        truestep.audit(optimizer, **{"cases": None, **options}) as audit,
        torch.compiler.set_stance("force_eager"),
    ):
        for step in range(3):
            for each in params:
                each.grad = torch.randn(each.shape, generator=generator).to(dtype) / 8**step
                each.grad.view(-1)[1::3] = 0
                spoil and spoil(each.grad)
            optimizer.step()
    assert not audit.report.errors
    return audit.report


@pytest.mark.sampled(6)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("target", [Booked, Linear, Declared])
def test_a_right_encoding_passes_the_suite(target, dtype):
    row = row_of(target, dtype)
    assert row.verdict == "pass" and row.resolution.keys() > OUTPUTS
    assert row.resolution["exp_avg.scale"] < (2e-6 if dtype == "float32" else 0.1)


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        (quantising.ShortBlockOverlaps, "is too large for its values"),
        pytest.param(Long, "param", marks=pytest.mark.full),
        pytest.param(quantising.RoundsDown, "nearest code", marks=pytest.mark.full),
        pytest.param(quantising.StaleScale, "the scale of the block", marks=pytest.mark.full),
        pytest.param(quantising.GrowingScale, "too large", marks=pytest.mark.full),
        pytest.param(quantising.NeighboursScale, "the scale of the block", marks=pytest.mark.full),
    ],
)
def test_the_suite_finds_a_fault_and_its_script_shows_it(target, problem):
    found = row_of(target).counterexample
    assert problem in found.problem and found.elements >= Booked.least
    assert printed_by(found.reproduction) == [found.got]


def test_the_suite_finds_a_code_with_no_zero():
    p = torch.zeros(384)
    optimizer, p.grad = NoZero([p]), torch.tensor([1, 0, -0.75] * 128)
    optimizer.step(), optimizer.step()
    assert p[1].item() == pytest.approx(92.9, abs=0.1)

    found = row_of(NoZero).counterexample
    assert "should stay 0" in found.problem and found.inputs["grad"] == 0
    assert printed_by(found.reproduction) == [found.got] != [0]


@pytest.mark.full
def test_without_encodings_the_rest_is_judged():
    row = row_of(NoZero, without="encodings")
    assert row.verdict == "pass" and not OUTPUTS & row.resolution.keys()
    assert any("were not judged" in each for each in row.notes)
    assert row_of(Long, without="encodings").verdict == "fail"


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("target", "reason"),
    [(Rooted, "truestep_encoding"), (quantising.KeepsItsError, "'error1' is no part of the rule")],
)
def test_what_cannot_be_decoded_is_no_pass(target, reason):
    row = row_of(target)
    assert row.verdict == "skip" and reason in row.reason
    report = audited(target)
    assert report.verdict == "undecided" and [x.tensor for x in report.skipped] == ["param 0"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Booked, {}),
        (Booked, {"sample": 40}),
        (Booked, {"dtype": torch.bfloat16}),
        (Booked, {"shapes": [(300, 257)]}),  # for the compiled arithmetic
        (Linear, {"rule": "adam"}),
        (Declared, {}),
    ],
)
def test_a_right_encoding_passes_an_audit(kind, options):
    report = audited(kind, **options)
    assert report.verdict == "pass" and report.results[0].resolution.keys() > OUTPUTS


@pytest.mark.parametrize(
    ("kind", "step", "output", "options"),
    [
        (Long, 1, "param", {}),
        (quantising.RoundsDown, 1, "exp_avg", {"shapes": [(300, 257)]}),
        (quantising.StaleScale, 2, "exp_avg.scale", {}),
        (quantising.GrowingScale, 2, "exp_avg.scale", {"sample": 40}),
        (quantising.NeighboursScale, 1, "exp_avg.scale", {}),
        (quantising.ShortBlockOverlaps, 1, "exp_avg.scale", {"shapes": [(258,)]}),
        (NoZero, 1, "exp_avg", {}),
    ],
)
def test_an_audit_finds_a_fault_and_its_case_replays(kind, step, output, options, tmp_path):
    found = audited(kind, cases=tmp_path, **options).failure
    assert (found.step, found.output) == (step, output)
    assert truestep.check(found.case).results[0].counterexample.output == output
    assert truestep.check(kind, case=found.case).verdict == "fail"
    if kind is not NoZero:
        assert truestep.check(Booked, case=found.case).verdict == "pass"


def test_a_case_of_version_3_opens():
    found = truestep.check(CASE).results[0].counterexample
    assert (found.output, found.elements) == ("exp_avg.scale", 350)
    assert truestep.check(Booked, case=CASE).verdict == "pass"


def test_an_audit_may_leave_the_encodings_out():
    report = audited(NoZero, ignore="encodings")
    assert report.verdict == "pass" and "were not judged" in report.notes[0]
    assert audited(Long, ignore="encodings").verdict == "fail"


def test_a_block_with_a_nan_is_undecided():
    report = audited(Booked, [(5, 70)], spoil=lambda grad: grad[0, 0].fill_(torch.nan))
    assert report.verdict == "undecided" and "no finite bound" in report.skipped[0].reason


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 1.0}, "scales"),
        ({"codes": torch.zeros(3)}, "'codes' of one byte each"),
        ({"book": torch.zeros(300)}, "a 'book' of 2 to 256 floats"),
        ({"block": 0}, "a positive integer"),
        ({"scales": torch.ones(11)}, "11 scales do not fit"),
    ],
)
def test_a_wrong_declaration_is_named(change, message):
    class Wrong(Declared):
        def truestep_encoding(self, p):
            return {name: x | change for name, x in super().truestep_encoding(p).items()}

    with pytest.raises(truestep.UsageError, match=message):
        row_of(Wrong)
    names = {"exp_avg": "state1", "exp_avg_sq": "state2"}
    assert message in audited(Wrong, rule="adam", names=names).skipped[0].reason


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ["AdamW4bit", "AdamW8bit", "AdamWFp8", "Adam8bit"])
def test_torchao_passes_an_audit_with_no_argument(name):
    from torchao import optim

    report = audited(getattr(optim, name), [(64, 64), (9,)])
    assert report.verdict == "pass" and report.results[0].resolution.keys() > OUTPUTS


@pytest.mark.full
def test_bitsandbytes_stores_no_zero_on_a_cpu():
    optim = pytest.importorskip("bitsandbytes").optim
    for kind in (optim.AdamW8bit, lambda params: optim.AdamW(params, optim_bits=8)):
        assert "should stay 0" in audited(kind, [(4100,)]).failure.problem
        assert audited(kind, [(4100,), (9,)], ignore="encodings").verdict == "pass"

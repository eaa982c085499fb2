"""The measures of a comparison, on runs whose every number is given."""

import math
from fractions import Fraction

import gmpy2
import numpy as np
import pytest

from truestep import get_format
from truestep.backends import get_backend
from truestep.comparison.errors import count_updates, error_of, lost_updates, pooled
from truestep.comparison.measuring import compare_trials
from truestep.comparison.recommending import loss_gap
from truestep.comparison.results import Bits, Event, Memory
from truestep.comparison.trials import CompareOptions, TrialError, TrialStep
from truestep.spec.arithmetic.enclosure import Enclosure

BFLOAT16 = get_format("bfloat16")


class Scripted:
    """Two layers of one weight each. The true gradient is 1 and the true update is -1/4."""

    description = "scripted"
    storage = get_format("float64")
    final = 1.0

    def __init__(self, name, size=8, slip=0.0, loss_error=0.0, has_shadow=True, accidents=None):
        self.name, self.size, self.slip, self.loss_error = name, size, slip, loss_error
        self.has_shadow, self.accidents = has_shadow, accidents or {}
        self.values, self.watched = {"a.w": np.array([32.0]), "b.w": np.array([32.0])}, []

    def is_finite(self):
        return all(np.isfinite(each).all() for each in self.weights().values())

    def weights(self):
        return dict(self.values)

    def step(self, step, watch, keep):
        self.watched.append(set(watch))
        accident = self.accidents.get(step)
        if accident == "raise":
            raise TrialError("no such kernel")
        events = [Event("overflow", step, "backward", "exp", "a")] if accident else []
        gradients = {"a.w": np.array([1 + self.slip]), "b.w": np.array([1.0])}
        if accident != "skip":
            self.values = Copy(self.values).stepped(step, gradients)
        if accident == "diverge":
            self.values["a.w"] = np.array([np.inf])
        return TrialStep((1 + self.loss_error) * 0.75**step, gradients, events, accident == "skip")

    def losses(self, steps):
        return [float(self.values["b.w"][0])] * len(steps)

    def shadow(self):
        return Copy(self.values) if self.has_shadow else None

    def metrics(self):
        return {"val_loss": self.final}

    def memory(self):
        return Memory(self.size, 0, 0, 0)


class Copy:
    def __init__(self, values):
        self.values = dict(values)

    def gradients(self, step):
        return {name: np.ones(1) for name in self.values}

    def stepped(self, step, gradients):
        return {name: value - gradients[name] / 4 for name, value in self.values.items()}


def compared(*trials, witness=None, steps=64, tolerance=0.01, reference=None):
    reference = reference or Scripted("true", has_shadow=False)
    by_name = {each.name: each for each in trials}
    options = CompareOptions(list(by_name), steps, tolerance, lambda *_: None)
    return compare_trials(reference, witness, by_name.get, options, steps=steps, subject="")


def test_bits_are_minus_log2_of_the_relative_error_in_norm():
    assert error_of(np.array([3, 4 + 5 / 1024]), np.array([3.0, 4.0])).bits == 10
    assert error_of(np.ones(2), np.ones(2)).bits == math.inf
    assert error_of(np.zeros(2), np.zeros(2)).bits == math.inf
    for wrong in (0.0, -1.0, np.nan, np.inf):
        assert error_of(np.array([wrong]), np.ones(1)).bits == 0
    assert error_of(np.ones(1), np.zeros(1)).bits == 0
    parts = error_of(np.array([3.0]), np.array([3.0])), error_of(np.array([4.625]), np.array([4.0]))
    assert pooled(parts).bits == 3


@pytest.mark.parametrize("scale", [1, Fraction(2) ** 5000, Fraction(2) ** -5000])
@pytest.mark.parametrize(
    ("got", "true", "bits"),
    [("binary128", "binary128", 100), ("binary128", "exact", 300), ("e20m2000", "exact", 1900)],
)
def test_no_error_or_size_passes_through_a_double(got, true, bits, scale):
    one = get_backend(got).tensor([scale])
    near = get_backend(true).tensor([scale * (1 + Fraction(2) ** -bits)])
    assert error_of(one, near).bits == pytest.approx(bits)


def test_an_enclosure_counts_as_its_farther_end():
    true = np.array([Enclosure(gmpy2.mpfr(1), gmpy2.mpfr(1 + 2**-30))])
    assert error_of(np.ones(1), true).bits == pytest.approx(30)


def lost(before, due, arrived):
    arrays = (np.array(each, float) for each in (before, due, arrived))
    return lost_updates([count_updates(*arrays, BFLOAT16)])


def test_an_update_is_small_up_to_half_the_spacing_on_its_side():
    # Above 1 the spacing is 2^-7, and below it 2^-8. At 0 it is 2^-133.
    for before, due, is_small in [
        (1, 2**-8, True),
        (1, 1.01 * 2**-8, False),
        (1, -(2**-9), True),
        (1, -1.01 * 2**-9, False),
        (-1, 1.01 * 2**-9, False),
        (1.5, -(2**-8), True),
        (0, 2**-135, True),
        (0, 2**-133, False),
    ]:
        assert lost([before], [due], [0]).small == is_small, (before, due)
    assert lost([1], [0], [0]) is None


def test_what_arrives_of_the_small_updates_is_recovered():
    before, due = [1.5] * 6, [2**-9] * 4 + [0.25, 0]
    nearest = lost(before, due, [0] * 4 + [0.25, 0])
    assert (nearest.small, nearest.recovered, nearest.lost, nearest.noise) == (0.8, 0, 0.8, 0)
    carried = lost(before, due, due)
    assert (carried.small, carried.recovered, carried.lost, carried.noise) == (0.8, 1, 0, 0)
    assert lost(before, due, [2**-10] * 4 + [0.25, 0]).lost == 0.4
    # One of four moves by a whole spacing: the residuals are 3/4 and three times -1/4.
    random = lost(before, due, [2**-7, 0, 0, 0, 0.25, 0])
    assert (random.lost, random.noise) == (0, pytest.approx(2 * 0.8 * math.sqrt(0.75)))


def test_the_loss_gap_is_that_of_the_worst_quarter_and_does_not_cancel():
    rough = [2.25, 1.25, 1.75, 2.75]  # 1/8, 3/8, 1/8 and 3/8 away
    gap = loss_gap([2] * 4 + rough + [2] * 8, [2.0] * 16, 16)
    assert (gap.value, gap.noise) == (0.25, pytest.approx(48**-0.5))
    assert loss_gap(rough, [2.0] * 4, 4) == gap
    assert loss_gap([2, math.nan], [2.0, 2.0], 2).value == math.inf
    assert loss_gap([2.0], [2.0, 2.0], 2).value == math.inf
    assert loss_gap([0.0], [0.0], 1).value == 0


def test_the_error_of_a_step_is_apart_from_the_drift():
    (result,) = compared(Scripted("slips", slip=2**-10)).recipes
    assert [point.step for point in result.points] == list(range(1, 65, 7))
    assert result.layers["a"].gradient == result.layers["a"].update == Bits(10)
    assert result.layers["b"].gradient == Bits(math.inf)
    for point in result.points:
        assert point.error.update.value == pytest.approx(10.5)
        weight = 32 - point.step / 4
        assert point.drift.value == pytest.approx(12.5 + math.log2(weight / point.step))


def test_no_figure_claims_more_than_the_witness_shows():
    witness = Scripted("witness", slip=2**-20, loss_error=0.004)
    trials = Scripted("witness"), Scripted("better", slip=2**-30), Scripted("true")
    comparison = compared(*trials, witness=witness, tolerance=0.003)
    own, better, true = comparison.recipes
    assert own.layers["a"].gradient == Bits(20)
    assert better.layers["a"].gradient == Bits(20, is_capped=True)
    assert better.drift == true.drift == Bits(pytest.approx(20.5), is_capped=True)
    assert comparison.reference.drift_bits == pytest.approx(20.5)
    assert comparison.reference.step_witness == "witness"
    assert comparison.recommendation.recipe is None  # the reference is known to 0.4% only


def test_an_exact_step_bounds_the_figures_of_steps():
    reference, witness = Scripted("true", slip=2**-40), Scripted("witness", slip=2**-20)
    comparison = compared(Scripted("x", slip=2**-42), witness=witness, reference=reference)
    assert comparison.reference.step_witness == "exact"
    assert comparison.recipes[0].layers["a"].gradient == Bits(40, is_capped=True)


def test_the_cheapest_recipe_that_clearly_meets_the_tolerance_is_chosen():
    recommendation = compared(
        Scripted("dear", 9),
        Scripted("right", 8, loss_error=0.002),
        Scripted("as cheap but farther", 8, loss_error=0.003),
        Scripted("near", 8, loss_error=0.009),
        Scripted("far", 3, loss_error=0.25),
        Scripted("diverges", 2, accidents={5: "diverge"}),
        Scripted("raises", 1, accidents={2: "raise"}),
    ).recommendation
    assert recommendation.recipe == "right"
    assert recommendation.cautions == ()
    reasons = recommendation.rejected
    assert list(reasons) == ["raises", "diverges", "far", "near"]
    assert "no such kernel" in reasons["raises"]
    assert "step 5; the first overflow came from exp in layer 'a'" in reasons["diverges"]
    assert reasons["far"].startswith("Its loss is 25%")
    assert "too close" in reasons["near"]


def test_a_run_too_short_to_tell_says_so():
    advice = compared(Scripted("x"), steps=1).recommendation
    assert advice.recipe is None and "too short to tell" in advice.reason
    (caution,) = compared(Scripted("x"), steps=2).recommendation.cautions
    assert "more steps" in caution


def test_only_the_first_event_of_a_kind_is_kept_and_skipped_steps_are_not_judged():
    trial = Scripted("x", accidents={1: "skip", 3: "skip"})
    (result,) = compared(trial).recipes
    assert result.events == (Event("overflow", 1, "backward", "exp", "a"),)
    assert trial.watched[1] == {"underflow", "nan"}
    assert (result.skipped, result.points[0].error) == (2, None)
    assert result.error.update == Bits(math.inf)


def test_a_reference_that_diverges_judges_nothing():
    reference = Scripted("true", has_shadow=False, accidents={64: "diverge"})
    comparison = compared(Scripted("x"), reference=reference, witness=Scripted("witness"))
    assert comparison.recommendation.recipe is None
    assert "diverged in step 64" in comparison.reference.statement


def ending_at(final, name="x", **more):
    trial = Scripted(name, **more)
    trial.final = final
    return trial


def test_a_recipe_whose_trained_model_gives_no_finite_loss_does_not_meet_the_tolerance():
    advice = compared(ending_at(math.nan, size=1), Scripted("dear")).recommendation
    assert advice.recipe == "dear"
    assert advice.rejected == {"x": "Its final loss, in evaluation mode, is not finite."}
    reference = ending_at(math.nan, "true", has_shadow=False)
    assert compared(ending_at(math.nan), reference=reference).recommendation.recipe == "x"


def test_a_final_loss_beyond_the_tolerance_gets_a_caution():
    assert compared(ending_at(1.005)).recommendation.cautions == ()
    (caution,) = compared(ending_at(1.25)).recommendation.cautions
    assert "is 25% from the reference's" in caution


def test_a_recipe_that_never_stepped_does_not_meet_the_tolerance():
    advice = compared(Scripted("x", accidents={1: "skip", 2: "skip"}), steps=2).recommendation
    assert advice.recipe is None and "skipped all of its steps" in advice.rejected["x"]

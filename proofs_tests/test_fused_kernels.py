"""The fused kernels are right, and their faults are wrong, by torch's autograd and no judge."""

import pytest

torch = pytest.importorskip("torch")

from fused import KERNELS  # noqa: E402
from fused.kernel import as_tuple  # noqa: E402

each_kernel = pytest.mark.parametrize("subject", KERNELS, ids=lambda subject: subject.name)


def results(function, subject, inputs):
    """The outputs, and the gradients for cotangents that every dtype holds exactly."""
    outputs = as_tuple(function(*inputs, **subject.attributes))
    floating, rng = [y for y in outputs if y.is_floating_point()], torch.Generator().manual_seed(1)
    cotangents = [torch.randn(y.shape, generator=rng).bfloat16().to(y.dtype) for y in floating]
    leaves = [x for x in inputs if x.requires_grad]
    return outputs, torch.autograd.grad(floating, leaves, cotangents)


def errors(subject, kind="normal"):
    """Maps a fault to the worst relative errors of the outputs and the gradients, in float32.

    The reference gets the same values in float64, though some references cast them to float32.
    """
    inputs = subject.inputs(torch.float32, kind)
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    expected = results(subject.reference, subject, wide)

    def distance(x, y):
        assert x.shape == y.shape
        return ((x.double() - y).norm() / y.double().norm()).nan_to_num(torch.inf).item()

    def measure(fault):
        actual = results(subject.kernel(fault), subject, inputs)
        return [max(map(distance, *pair)) for pair in zip(actual, expected, strict=True)]

    return measure


@each_kernel
def test_only_the_correct_kernel_agrees_with_its_reference(subject):
    measure = errors(subject)
    correct = measure(None)
    assert max(correct) < 3e-5
    for fault in subject.faults:
        backward = fault.endswith("-in-backward")
        if fault.startswith("narrow-"):
            assert measure(fault) == correct
            inputs = subject.inputs(torch.bfloat16)
            pair = (results(subject.kernel(f), subject, inputs)[backward] for f in (None, fault))
            assert not all(map(torch.equal, *pair)), fault
        elif fault == "eps-outside-root":
            small = errors(subject, "small")
            assert small(fault)[0] > 1e-2 > 1e-6 > small(None)[0]
        else:
            wrong = measure(fault)
            assert wrong[backward] > max(1e-4, 10 * correct[backward]), fault
            assert not backward or wrong[0] == correct[0], fault

"""Each kernel holds its faults as named switches, which `tiled.faults` lists."""

from functools import partial

from tiled.kernels import attention, cross_entropy, matmul, norms, softmax

KERNELS = {
    "attention": (attention.forward, attention.backward),
    "matmul": (matmul.product, matmul.backward),
    "linear": (matmul.linear, matmul.linear_backward),
    "layer_norm": (norms.forward, norms.backward),
    "rms_norm": (norms.forward, norms.backward),
    "softmax": (softmax.forward, softmax.backward),
    "log_softmax": (partial(softmax.forward, log=True), softmax.log_backward),
    "logsumexp": (softmax.logsumexp, softmax.logsumexp_backward),
    "cross_entropy": (cross_entropy.forward, cross_entropy.backward),
}


def run(machine, call):
    forward, backward = KERNELS[call.op]
    inputs = [x.float() if x.is_floating_point() else x for x in call.inputs]
    if call.cotangent is None:
        results = [forward(machine, *inputs, **call.attributes)]
    else:
        results = backward(machine, call.cotangent.float(), *inputs, **call.attributes)
    return tuple(machine.store(x) for x in results)

"""Times a float32 AdamW training step in truestep, torch eager, torch.compile and jax.jit.

Run it with `make benchmark`, or with some names: small, large, wide, cnn, transformer.
"""

import statistics
import sys
from itertools import cycle

import jax
import llvmlite
import numpy as np
import optax
import torch
from models import CLASSES, MODELS, Model
from timing import Step, processor, time_round

import truestep
from truestep import nn, ops
from truestep.impl import optim
from truestep.impl.cpu.threads import thread_limit

ROUNDS = 7
# Several batches and a low rate keep the model from fitting its data. Gradients would then sink
# into the subnormals, which slow down whichever library has taken the most steps.
BATCHES, LR, WEIGHT_DECAY = 16, 1e-5, 1e-2
RIVALS = ("torch", "torch fused", "compiled", "jax")

Batches = list[tuple[np.ndarray, np.ndarray]]
Params = dict[str, np.ndarray]


def draw(model: Model) -> Batches:
    generator = np.random.default_rng(0)
    rows = truestep.trace(model.build(nn), model.input_shape).output_types[0].shape[0]
    return [
        (
            generator.standard_normal(model.input_shape, np.float32),
            generator.integers(CLASSES, size=rows),
        )
        for _ in range(BATCHES)
    ]


def our_step(model: Model, batches: Batches) -> tuple[Step, Params]:
    """The step, and a copy of the parameters that it starts from."""
    layers, data = model.build(nn), cycle(batches)
    graph = truestep.trace(lambda x, y: ops.cross_entropy(layers(x), y), *batches[0])
    state = graph.init("float32", seed=0)
    optimizer = optim.AdamW(list(state.trainable.values()), LR, weight_decay=WEIGHT_DECAY)

    def step() -> object:
        run = graph.grad(state, *next(data), training=True, reuse=True)
        optimizer.step(list(run.grads.values()))
        return run.output

    return step, dict(state.copy())


def torch_step(
    model: Model, batches: Batches, params: Params, compiled: bool = False, **options: bool
) -> Step:
    layers = model.build(torch.nn)
    layers.load_state_dict({name: torch.tensor(each) for name, each in params.items()})
    optimizer = torch.optim.AdamW(layers.parameters(), LR, weight_decay=WEIGHT_DECAY, **options)
    data = cycle([(torch.tensor(x), torch.tensor(y)) for x, y in batches])

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(layers(x), y)

    forward = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def step() -> object:
        optimizer.zero_grad()
        loss = forward(*next(data))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def jax_step(model: Model, batches: Batches, params: Params) -> Step:
    optimizer, data = optax.adamw(LR, weight_decay=WEIGHT_DECAY), cycle(jax.device_put(batches))

    def loss_of(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model.in_jax(params, x), y).mean()

    def update(carried, x, y):
        params, moments = carried
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    compiled = jax.jit(update, donate_argnums=0)
    start = {name: jax.numpy.array(each) for name, each in params.items()}
    carried = start, optimizer.init(start)

    def step() -> object:
        nonlocal carried
        carried, loss = compiled(carried, *next(data))
        return loss.block_until_ready()

    return step


def checked_steps(model: Model) -> list[Step]:
    """Our step and each rival's, once they are seen to give the same losses and to learn alike."""
    batches = draw(model)
    ours, params = our_step(model, batches)
    ways = {}, {"fused": True}, {"fused": True, "compiled": True}
    rivals = [torch_step(model, batches, params, **each) for each in ways]
    steps = [ours, *rivals, jax_step(model, batches, params)]
    losses = np.array([[float(step()) for _ in range(2 * BATCHES)] for step in steps])
    gains = (losses[:, :BATCHES] - losses[:, BATCHES:]).mean(1)
    for rival in range(1, len(steps)):
        np.testing.assert_allclose(losses[0], losses[rival], rtol=1e-5)
        np.testing.assert_allclose(gains[0], gains[rival], rtol=1e-2)
    return steps


def main() -> None:
    threads = thread_limit()
    torch.set_num_threads(threads)
    print(f"{processor()}, {torch.backends.cpu.get_cpu_capability()}, {threads} thread(s) each")
    print(", ".join(f"{each.__name__} {each.__version__}" for each in (np, llvmlite, torch, jax)))
    print(f"A float32 AdamW training step: medians of {ROUNDS} alternating rounds")
    for name in sys.argv[1:] or MODELS:
        model = MODELS[name]
        steps = checked_steps(model)
        rounds = [[time_round(step, model.repeats) for step in steps] for _ in range(ROUNDS)]
        ours, *others = np.transpose(rounds)
        print(f"\n{model.title}\n  {'truestep':12}{statistics.median(ours) * 1e6:9.1f} us")
        for rival, seconds in zip(RIVALS, others, strict=True):
            ratios = seconds / ours
            print(
                f"  {rival:12}{statistics.median(seconds) * 1e6:9.1f} us   speed ratio "
                f"{statistics.median(ratios):5.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()

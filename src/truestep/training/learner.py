"""One optimizer step of a model under a recipe."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from truestep.autodiff import rationals, trace
from truestep.core.backend import Tensor
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, FLOAT64, Format
from truestep.core.recipes import Recipe
from truestep.core.shapes import Shape
from truestep.graph.graphs import Graph, Keep
from truestep.graph.runs import Run
from truestep.graph.state import State
from truestep.impl import optim
from truestep.impl.numbers import double
from truestep.impl.optim.arguments import Unscaled
from truestep.impl.optim.combined import Combined, saved_parts
from truestep.impl.optim.saving import drop_rounding
from truestep.impl.optim.schedule_free import Averaging
from truestep.training.arrays import converted, in_compute_format, linear_layers
from truestep.training.batches import MicroBatch
from truestep.training.config import TrainingConfig
from truestep.training.optimizer_config import KINDS, OptimizerConfig

_FIRST_SCALE_EXPONENT = 16


def loss_of(run: Run) -> Any:
    return run.output[0] if isinstance(run.output, tuple) else run.output


class StepGradients(NamedTuple):
    """The unscaled gradients of a step's mean loss, in the learner's `gradient_format`."""

    arrays: dict[str, Tensor]
    runs: list[Run]  # of each micro-batch; their own gradients still carry the loss scale
    counts: list[int]

    @property
    def loss(self) -> float:
        return double(self.exact_loss)

    @property
    def exact_loss(self) -> Any:
        """A Fraction, unless it is not finite. Reading it waits for the device."""
        total = sum(rationals(loss_of(x)) * n for x, n in zip(self.runs, self.counts, strict=True))
        return total / sum(self.counts)


class StepOutcome(NamedTuple):
    gradients: StepGradients  # at the state before the step, as clipping left them
    rate: Any
    norm: Any  # before clipping; None if that is off
    stepped: bool  # false if the scaled gradients overflowed


class Learner:
    """Takes optimizer steps on a copy of `state`, in the recipe's storage format."""

    def __init__(self, state: State, config: TrainingConfig, recipe: Recipe, seed: int) -> None:
        self.config, self.recipe, self.steps, self._seed = config, recipe, 0, seed
        self.gradient_format = _gradient_format(recipe)
        own = recipe.accumulator if recipe.storage == recipe.compute else None
        self._stored = state.to(recipe.storage, accumulator=own)
        self._statistics: dict[str, Tensor] = {}
        if not self._stored.trainable:
            raise UsageError("the model has no trainable parameter")
        self.optimizer = _optimizer(self._stored, config, recipe, seed)
        self.scaler = None
        if recipe.loss_scaling:  # the scale is the loss's cotangent, so the format must hold it
            exponent = min(recipe.compute.max_exponent, _FIRST_SCALE_EXPONENT)
            self.scaler = optim.LossScaler(2.0**exponent)

    @property
    def state(self) -> State:
        """Where gradients are taken. A step writes to its arrays, so copy what is to be kept."""
        return self._stored.replace(self._statistics) if self._statistics else self._stored

    def result(self) -> State:
        """A copy of the state to evaluate, which under Schedule-Free is the average."""
        if not isinstance(self.optimizer, Averaging):
            return self.state.copy()
        averaged = self.copy(self.recipe)  # a switch of mode rounds, so this one is left alone
        assert isinstance(averaged.optimizer, Averaging)
        averaged.optimizer.eval()
        return averaged.state

    def step(self, batches: Sequence[MicroBatch], epoch: int) -> StepOutcome:
        """For a first-order optimizer, this is `apply` of `gradients`."""
        if not isinstance(self.optimizer, optim.LBFGS):
            return self.apply(self.gradients(batches), epoch)
        rate, first = self._set_rate(epoch), list[tuple[StepGradients, Any]]()

        def closure() -> tuple[Any, list[Tensor]]:
            gradients = self.gradients(batches)
            norm = self._clip(gradients)
            if not first:
                first.append((gradients, norm))
            return self._with_decay(gradients)

        self.optimizer.step(closure)
        gradients, norm = first[0]
        return self._ended(StepOutcome(gradients, rate, norm, stepped=True))

    def gradients(self, batches: Sequence[MicroBatch], keep: Keep = False) -> StepGradients:
        """Computes gradients and takes no step. `keep` picks the intermediates to keep."""
        self._enter_training()
        if self.recipe.products and not self.steps:
            self.recipe.require_layers(linear_layers(batches[0].graph))
        state, runs = in_compute_format(self.state, self.recipe), []
        accumulator = optim.Accumulator(format=self.gradient_format)
        for batch in batches:
            runs.append(run := self._run(state, batch, keep))
            state = run.state
            arrays = list(run.grads.values())
            if self.gradient_format != self.recipe.compute:
                arrays = [converted(each, self.gradient_format) for each in arrays]
            if len(batches) > 1:
                accumulator.add(arrays, batch.count)
        means: list[Any] = accumulator.take() if len(batches) > 1 else arrays
        if self.scaler:
            means = self.scaler.unscale(means)
        return StepGradients(
            dict(zip(run.grads, means, strict=True)), runs, [x.count for x in batches]
        )

    def apply(self, gradients: StepGradients, epoch: int) -> StepOutcome:
        """Clips the gradients in place, and steps at the schedule's rate."""
        self._enter_training()
        rate, norm = self._set_rate(epoch), self._clip(gradients)
        arrays, stepped = list(gradients.arrays.values()), True
        if self.scaler:
            stepped = self.scaler.step(self.optimizer, Unscaled(arrays))
        else:
            self.optimizer.step(arrays)
        return self._ended(StepOutcome(gradients, rate, norm, stepped))

    def copy(self, recipe: Recipe) -> "Learner":
        """A learner at this one's state, buffers and count, under this recipe or a wider one."""
        other = Learner(self.state, self.config, recipe, self._seed)
        saved = self.optimizer.state_dict()
        if recipe.rounding != self.recipe.rounding:
            for part in saved_parts(saved):
                drop_rounding(part)
        other.optimizer.load_state_dict(saved)
        other.steps = self.steps
        if other.scaler and self.scaler:
            other.scaler.load_state_dict(self.scaler.state_dict())
        return other

    def state_dict(self) -> dict[str, Any]:
        """The step count, the optimizer and the loss scaler. The weights are in `state`."""
        scaler = self.scaler and self.scaler.state_dict()
        return {"steps": self.steps, "optimizer": self.optimizer.state_dict(), "scaler": scaler}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(saved["optimizer"])
        if self.scaler:
            self.scaler.load_state_dict(saved["scaler"])
        self.steps = saved["steps"]

    def _enter_training(self) -> None:
        if isinstance(self.optimizer, Averaging):
            self.optimizer.train()

    def _run(self, state: State, batch: MicroBatch, keep: Keep) -> Run:
        graph, inputs, seed = batch.graph, batch.inputs, batch.seed
        if self.scaler is None:
            return graph.grad(state, *inputs, training=True, seed=seed, keep=keep)
        scale: Any = self.scaler.scale
        if graph._program.gives_tuple:
            scale = (scale, *[None] * (len(graph.output_types) - 1))
        return graph.vjp(state, *inputs, cotangent=scale, training=True, seed=seed, keep=keep)

    def _clip(self, gradients: StepGradients) -> Any:
        arrays = list(gradients.arrays.values())
        return self.config.regularization.apply_gradient_clip(arrays, self.gradient_format)

    def _set_rate(self, epoch: int) -> Any:
        lr = self.config.optimizer.learning_rate
        base = float(lr) if FLOAT64.contains(self.recipe.storage) else lr
        self.optimizer.lr = rate = self.config.lr_schedule.get_lr(base, self.steps, epoch)
        return rate

    def _ended(self, outcome: StepOutcome) -> StepOutcome:
        """The schedule goes on after an overflow, but the running statistics stay."""
        if outcome.stepped and outcome.gradients.runs:
            new, storage = outcome.gradients.runs[-1].state.statistics, self.recipe.storage
            self._statistics = {name: converted(each, storage) for name, each in new.items()}
        self.steps += 1
        return outcome

    def _with_decay(self, gradients: StepGradients) -> tuple[Any, list[Tensor]]:
        """L-BFGS has no decay of its own, and its search needs a loss that fits the gradient."""
        storage, decay = self.recipe.storage, self.config.optimizer.weight_decay
        loss = gradients.exact_loss
        grads = [converted(x, storage) for x in gradients.arrays.values()]
        for at, param in enumerate(self._stored.trainable.values() if decay else ()):
            run = _decay(param.shape, decay).forward(self._stored, param, grads[at])
            loss, grads[at] = loss + rationals(run.output[0]), run.output[1]
        return loss, grads


@lru_cache(256)
def _decay(shape: Shape, rate: Fraction) -> Graph:
    return trace(lambda p, g: ((rate / 2 * p * p).sum(), g + rate * p), shape, shape)


def _gradient_format(recipe: Recipe) -> Format:
    """The wider of storage and compute. Under loss scaling it must have float32's range too."""
    wider = recipe.storage if recipe.storage.contains(recipe.compute) else recipe.compute
    roomy = (FLOAT32, FLOAT64) if recipe.loss_scaling else ()
    return next((each for each in roomy if each.contains(wider)), wider)


def _optimizer(
    state: State, config: TrainingConfig, recipe: Recipe, seed: int
) -> optim.Optimizer | Combined:
    params, shares = list(state.trainable.values()), dict[OptimizerConfig, list[int]]()
    for at, param in enumerate(params):
        shares.setdefault(config.optimizer.for_shape(param.shape), []).append(at)
    parts = [  # each numbers its parameters from 0, so it needs random bits of its own
        (_built(own, [params[at] for at in positions], recipe, seed ^ number), positions)
        for number, (own, positions) in enumerate(shares.items())
    ]
    return Combined(parts) if len(parts) > 1 else parts[0][0]


def _built(
    config: OptimizerConfig, params: list[Tensor], recipe: Recipe, seed: int
) -> optim.Optimizer:
    arguments = config.arguments()
    if config.kind == "lbfgs":
        if recipe.loss_scaling or recipe.rounding != "nearest" or recipe.state != recipe.storage:
            raise UsageError(
                f"lbfgs takes no loss scaling, rounding or state format, so it cannot run {recipe}"
            )
    else:
        arguments |= {"state_dtype": recipe.state, "rounding": recipe.rounding, "seed": seed}
    return KINDS[config.kind](params, format=recipe.storage, **arguments)

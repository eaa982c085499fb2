"""torch: its tensors, its ops with their gradients by autograd, its modules and its optimizers."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from truestep.adapters.base import (
    OpTarget,
    OptimizerTarget,
    Results,
    require_hardware_format,
)
from truestep.adapters.binding import Names, bind
from truestep.adapters.devices import current_device, transferring
from truestep.adapters.inputs.layouts import SENTINEL, GuardedArray
from truestep.adapters.libraries import (
    PATH_FLAGS,
    Example,
    HeldTensors,
    Library,
    ModuleKind,
    Texts,
    chosen_paths,
)
from truestep.adapters.limits import Limits
from truestep.adapters.loading import Origin
from truestep.adapters.op_calls import CallSite, WrittenCall, WrittenOp, require_shapes, written_out
from truestep.adapters.probed import Count, StateMap
from truestep.adapters.torch.compositions import COMPOSED
from truestep.adapters.torch.optimizers import TorchTarget, with_traits
from truestep.adapters.transcript import Scope, Transcript, array_source, call_source, dict_source
from truestep.core import families
from truestep.core.errors import UsageError
from truestep.core.op_table import NOT_IN_TORCH
from truestep.core.options import Options
from truestep.core.signatures import OpSignature
from truestep.judge.failure import Failure, Refusal, require_array
from truestep.spec.optim.rule import Rule


class TorchLibrary(Library):
    name, has_ops = "torch", True
    features = frozenset({"layouts", "frozen-inputs"})
    optimizer_module = ("torch.optim", "torch.optim", "import torch")

    def require_device(self) -> None:
        if current_device() == "cuda-host":
            raise UsageError("cuda-host stands in for CuPy, and has no torch tensors")
        if current_device() == "cuda" and not torch.cuda.is_available():
            cause = "it finds no GPU" if torch.version.cuda else "it was built without CUDA"
            raise UsageError(f"torch {torch.__version__} cannot run on cuda: {cause}")

    def array(self, placed: GuardedArray) -> torch.Tensor:
        """In the same memory, or on a GPU in a copy of all of it."""
        require_hardware_format(placed, "torch")
        integers = torch.from_numpy(placed.buffer.view(f"i{placed.buffer.itemsize}"))
        buffer = integers.view(getattr(torch, placed.buffer.dtype.name))
        if current_device() != "cpu":
            self.require_device()
            with transferring():
                buffer = buffer.to(current_device())
            placed.follow(buffer)
        return buffer.as_strided(placed.array.shape, placed.strides, placed.offset)

    def source(self, placed: GuardedArray) -> str:
        if placed.layout == "expanded":
            return f"{self.source(placed.cell)}.expand({placed.array.shape})"
        device = "" if current_device() == "cpu" else f", device={current_device()!r}"
        dtype = f"dtype=torch.{placed.array.dtype}{device}"
        values = array_source("torch.tensor", placed.array, dtype)
        if placed.layout == "contiguous" or not placed.array.size:
            return values
        buffer = f"torch.full(({placed.buffer.size},), {SENTINEL}, {dtype})"
        view = f"as_strided({placed.array.shape}, {placed.strides}, {placed.offset})"
        return f"{buffer}.{view}.copy_({values})"

    def imports(self) -> tuple[str, ...]:
        return ("import torch",)

    def array_types(self) -> tuple[type, ...]:
        return (torch.Tensor,)

    def op(self, op: OpSignature, limits: Limits) -> OpTarget:
        return TorchOp(op, limits)

    def op_lines(self, call: WrittenCall) -> list[str]:
        if call.site.cotangent is None:
            return [call.results_line(call.expression)]
        seeds = "output, wanted, cotangent"
        if call.site.op.outputs[1:]:  # autograd refuses an output that depends on nothing wanted
            kept = f"[u for u, y in zip({call.site.cotangent_text}, output) if y.requires_grad]"
            seeds = f"[y for y in output if y.requires_grad], wanted, {kept}"
        return [
            f"wanted = [x.requires_grad_() for x in [{', '.join(call.wanted)}]]",
            f"output = {call.expression}",
            f"grads = torch.autograd.grad({seeds}, materialize_grads=True)",
            call.spread_line(),
        ]

    def seeded(self, expression: str) -> str:
        generator = "torch.default_generator" if current_device() == "cpu" else "torch.cuda"
        return f"({generator}.manual_seed(0), {expression})[1]"

    def run_op(self, call: WrittenCall, scope: Scope) -> Results:
        # A module that is built for the call, or dropout, would draw from the user's generator.
        is_on_gpu = current_device() == "cuda" and torch.cuda.is_available()
        gpus = [torch.cuda.current_device()] if is_on_gpu else []
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(gpus):
            transcript = Transcript(self, scope)
            transcript.names |= {name: self.array(x) for name, x in call.site.arrays.items()}
            if call.site.cotangent is not None:
                return self._run_vjp(call, transcript)
            transcript.run(*self.op_lines(call))
            return call.results(transcript.names["results"], (torch.Tensor,))

    def _run_vjp(self, call: WrittenCall, transcript: Transcript) -> Results:
        names, present = transcript.names, call.site.present
        tracking, forward, backward, _ = self.op_lines(call)
        transcript.prepare(tracking)
        before = {x: (names[x]._version, _checksum(present[x])) for x in call.site.real}
        transcript.run(forward)
        shapes = [names[each].shape for each in call.site.op.cotangents]
        outputs = call.outputs(names["output"], (torch.Tensor,))
        require_shapes(call.site.op, outputs, [*map(tuple, shapes)])
        transcript.run(backward)
        # Whatever made an input may have saved it for its own backward, which then misreads it.
        for name, (version, checksum) in before.items():
            is_changed = _checksum(present[name]) != checksum
            if is_changed and names[name]._version == version and present[name].is_intact():
                problem = f"{name} is overwritten without autograd's knowledge"
                raise Failure("overwritten", problem, shown=name)
        return call.spread([require_array("a gradient", each) for each in names["grads"]])

    def module_kind(self, kind: type) -> ModuleKind | None:
        return _TorchModules() if issubclass(kind, torch.nn.Module) else None

    def state_map(self, rule: Rule) -> StateMap | None:
        running = {each: each for each in rule.running}
        return StateMap({each: each for each in rule.buffers}, Count("step"), running=running)

    def own_targets(
        self, rule: Rule, settings: Options, renames: Names
    ) -> Mapping[str, OptimizerTarget | str]:
        origin, found = self.optimizer(rule), dict[str, OptimizerTarget | str]()
        others = {name: x for name, x in settings.items() if name not in PATH_FLAGS}
        for path, flags in chosen_paths(settings).items():
            taken = self.argument_names(rule)
            if path in flags and path not in taken:
                bind(origin, rule, others, renames)  # a bad setting is still an error
                found[path] = f"{origin.name} has no {path} path"
            else:
                flag = "fused" if flags["fused"] else "foreach"
                chosen = {flag: flags[flag]} if flag in taken else {}
                binding = bind(origin, rule, others | chosen, renames)
                found[path] = TorchTarget(binding, path, self.state_map(rule))
        return found

    def users_target(
        self, origin: Origin, rule: Rule, settings: Options, renames: Names
    ) -> OptimizerTarget:
        return with_traits(TorchTarget(bind(origin, rule, settings, renames)))


LIBRARY = TorchLibrary()


class TorchOp(WrittenOp):
    """One of torch's own ops."""

    def __init__(self, op: OpSignature, limits: Limits | None = None) -> None:
        limits = (limits or Limits()).lacking(op, NOT_IN_TORCH, "torch")
        super().__init__(op, LIBRARY, Scope(), limits)
        self.draws_dropout = op.family is families.ATTENTION
        if not op.torch_name:
            self.notes = [*self.notes, "torch has no such function, so this is a composition"]

    def _expression(self, site: CallSite) -> str:
        if "attn_mask" in site.present and site.resolved["is_causal"]:
            raise Refusal("torch takes attn_mask or is_causal, and not both")
        if self.op.name in COMPOSED:
            return COMPOSED[self.op.name](site)
        function = f"torch.{self.op.torch_name}"
        return site.as_declared(function, _as_torch_takes(site), lacking=NOT_IN_TORCH)


def _checksum(placed: GuardedArray) -> int:
    """In place of a copy, which a huge tensor leaves no room for."""
    placed.refresh()
    return zlib.crc32(placed.buffer.view("u1").data)


def _as_torch_takes(site: CallSite) -> dict[str, Any]:
    attributes = written_out(site)
    if site.op.family is families.MASKED:
        p = attributes.pop("p")
        attributes["scale"] = 0.0 if p == 1 else 1 / (1 - p)
    if site.op.family is families.SELECTION and not site.resolved["dim"]:
        attributes["dim"] = tuple(range(len(site.shapes[0]))) or 0
    return attributes


class _TorchModules(ModuleKind):
    library, forward = "torch", "forward"
    lines = ("import torch",)
    modes = ("training",)

    def held(self, module: Any, scope: Scope, example: Example) -> HeldTensors:
        parameters = dict(module.named_parameters())
        tensors = parameters | dict(module.named_buffers())
        if any(map(torch.nn.parameter.is_lazy, tensors.values())):
            raise UsageError(
                f"{type(module).__name__} is lazy; give an instance that has been called"
            )
        return HeldTensors({name: tuple(x.shape) for name, x in tensors.items()}, parameters)

    def call(self, module: str, held: Texts, positional: Sequence[str], named: Texts) -> str:
        if not held:
            return call_source(module, positional, named)
        arguments = [module, dict_source(held), f"({''.join(f'{x},' for x in positional)})"]
        arguments += [call_source("dict", [], named)] * bool(named)
        return call_source("torch.func.functional_call", arguments, {})

    def converted(self, module: str, dtype: str, training: bool | None) -> str:
        mode = "" if training is None else f".train({training})"
        return f"{module}.to({current_device()!r}, torch.{dtype}){mode}"

    def building(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng(devices=[])

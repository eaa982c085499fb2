"""How a loss scaler is driven: ours and its like, or torch's. Each steps SGD with momentum."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from truestep.adapters.scripts import keywords_source, torch_device
from truestep.core.options import Options
from truestep.judge.failure import Failure, Refusal
from truestep.suite.loop.transcript import Transcript

# The first step is not damped, so a skipped step that counts as one shows in the next.
SGD_OPTIONS = {"lr": 1.0, "momentum": 0.5, "dampening": 0.5}
STATE = "optimizer.state_dict()['state']"


class Scaler(ABC):
    """The transcript holds `params` before `start`, and `grads` before each `step`."""

    scale: str  # source text

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript

    @abstractmethod
    def start(self, options: Options) -> None: ...

    @abstractmethod
    def step(self, times: int = 1) -> bool | None:
        """Whether it says that it stepped, if it says."""

    def state(self) -> dict[tuple[int, str], Any]:
        """The optimizer's state by tensor and name. None and a count of 0 are as good as absent."""
        saved: Mapping[int, Mapping[str, Any]] = self._transcript.value(STATE)
        entries = (((at, name), x) for at, each in saved.items() for name, x in each.items())
        return {key: x for key, x in entries if x is not None and (key[1] != "step" or x)}

    def _repeat(self, line: str, times: int) -> None:
        self._transcript.run(line if times == 1 else f"for _ in range({times}): {line}")


class OurScaler(Scaler):
    scale = "scaler.scale"

    def start(self, options: Options) -> None:
        self._transcript.imports("from truestep.impl import optim")
        self._transcript.run(f"optimizer = optim.SGD(params{keywords_source(SGD_OPTIONS)})")
        self._transcript.construct("scaler", options)

    def step(self, times: int = 1) -> bool | None:
        self._repeat("stepped = scaler.step(optimizer, grads)", times)
        return bool(self._transcript.value("bool(stepped)"))


class TorchScaler(Scaler):
    """With a fused optimizer, it is the optimizer that unscales and skips."""

    scale = "scaler.get_scale()"

    def __init__(self, transcript: Transcript, is_fused: bool) -> None:
        super().__init__(transcript)
        self._options = SGD_OPTIONS | ({"fused": True} if is_fused else {})

    def start(self, options: Options) -> None:
        self._transcript.run(f"optimizer = torch.optim.SGD(params{keywords_source(self._options)})")
        self._transcript.construct("scaler", options)
        self._transcript.run(f"scaler.scale(torch.ones((){torch_device()}))  # makes the scale")

    def step(self, times: int = 1) -> bool | None:
        self._transcript.run("for p, g in zip(params, grads): p.grad = g")
        try:
            self._repeat("scaler.step(optimizer); scaler.update()", times)
        except Failure as failure:
            if "unscale FP16" in failure.problem:
                raise Refusal("GradScaler does not unscale float16 gradients") from None
            raise
        return None

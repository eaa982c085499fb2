"""The precision that torch's flags let cuBLAS and cuDNN give up. Two of them are on by default."""

import sys
from typing import Any, NamedTuple

from truestep.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from truestep.core.signatures import OpSignature

_SPLITTING = {
    FLOAT16: "allow_fp16_reduced_precision_reduction",
    BFLOAT16: "allow_bf16_reduced_precision_reduction",
}


class Flag(NamedTuple):
    owner: str  # below `torch.backends`
    name: str
    setting: str  # of the profile that admits it
    effect: str

    def __str__(self) -> str:
        return f"{self.effect}, as torch.backends.{self.owner}.{self.name} = True allows on CUDA"

    def is_on(self) -> bool:
        backends = sys.modules["torch"].backends
        owner: Any = backends.cudnn if self.owner == "cudnn" else backends.cuda.matmul
        # torch raises on the older name, once its newer `fp32_precision` was set.
        precision = getattr(getattr(owner, "conv", owner), "fp32_precision", None)
        if self.name == "allow_tf32" and precision is not None:
            return bool(precision == "tf32")
        return bool(getattr(owner, self.name))


def flag_for(op: OpSignature, format: Format) -> Flag | None:
    """The one that bears on this op in this format, whether it is on or not."""
    owner = {"matmul": "cuda.matmul", "linear": "cuda.matmul", "convolution": "cudnn"}
    if (family := op.family.name) not in owner:
        return None
    if format == FLOAT32:
        setting = "compute=tf32,tensor_cores=true"
        return Flag(owner[family], "allow_tf32", setting, "the operands are cut to TF32")
    if format not in _SPLITTING or family == "convolution":
        return None
    effect = f"the sum is split into parts that are rounded to {format}"
    return Flag(owner[family], _SPLITTING[format], f"partial_sums={format}", effect)


def causes_of(op: OpSignature, format: Format, looser_profile: str | None) -> list[str]:
    """The flag, if its setting is the one that explains a failure."""
    flag = flag_for(op, format)
    is_cause = flag and looser_profile and flag.setting.startswith(looser_profile)
    return [f"{flag}; set it to False"] if is_cause else []

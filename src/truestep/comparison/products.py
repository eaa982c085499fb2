"""What quantising its operands does to each linear layer, and which layers to leave out of that."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from truestep.comparison.errors import ErrorNorms
from truestep.comparison.results import Bits, ProductError, Remedy
from truestep.core.recipes import Recipe

if TYPE_CHECKING:
    from truestep.impl.scaled_linear import ProductTally

Steps = Sequence[Mapping[str, "ProductTally"]]


def _by_layer(steps: Steps) -> dict[str, list["ProductTally"]]:
    layers = dict.fromkeys(layer for each in steps for layer in each)
    return {layer: [each[layer] for each in steps if layer in each] for layer in layers}


def _total(tallies: Sequence["ProductTally"], name: str) -> Any:
    return np.sum([getattr(each, name) for each in tallies], 0)


def product_errors(steps: Steps) -> dict[str, ProductError]:
    def error(tallies: Sequence["ProductTally"]) -> ProductError:
        count, clipped, lost = (
            sum(each.operands[name] for each in tallies)
            for name in ("all", "saturated", "underflowed")
        )
        norms = np.sqrt(
            np.nan_to_num([_total(tallies, x) for x in ("errors", "sizes")], nan=np.inf)
        )
        forward, by_input, by_weight = (
            Bits(ErrorNorms(*each).bits) if any(each) else None for each in norms.T.tolist()
        )
        return ProductError(
            clipped / (count or 1), lost / (count or 1), forward, by_input, by_weight
        )

    return {layer: error(tallies) for layer, tallies in _by_layer(steps).items()}


@np.errstate(all="ignore")
def by_harm(steps: Steps) -> list[str]:
    """The worst first, by its share of two sums over the layers.

    One is of the forward's errors as the loss feels them. The other is of the relative errors of
    the two gradients, since an optimizer such as Adam takes no notice of their size.
    """
    layers = _by_layer(steps)
    felt = [_total(each, "felt") for each in layers.values()]
    gradients = [np.nansum((_total(x, "errors") / _total(x, "sizes"))[1:]) for x in layers.values()]
    both = np.nan_to_num([felt, gradients], nan=math.inf, posinf=1e300)
    harms = np.nansum(both / both.sum(1, keepdims=True), 0)
    return [list(layers)[at] for at in np.argsort(-harms, kind="stable")]


def _covering(kept: Sequence[str], others: Sequence[str]) -> list[str]:
    """Names for `kept`. A module stands for its layers if it has several, and none of `others`."""

    def widest(layer: str) -> str:
        for module in itertools.accumulate(layer.split("."), "{}.{}".format):
            inside, outside = (sum(x.startswith(f"{module}.") for x in xs) for xs in (kept, others))
            if inside > 1 and not outside:
                return module
        return layer

    return list(dict.fromkeys(map(widest, kept)))


def find_remedy(
    recipe: Recipe, layers: Sequence[str], meets: Callable[[Recipe], bool]
) -> tuple[Remedy, Recipe | None]:
    """Bisects on how many of `layers` are kept, with a run for each try. It gives the best too."""
    count = bisect.bisect_left(
        range(len(layers)), True, 1, key=lambda count: meets(recipe.keeping(layers[:count]))
    )
    if count == len(layers):
        statement = (
            f"No choice of layers to keep in {recipe.compute} was found to meet the tolerance: it "
            "is missed even with only the least harmful one quantised."
        )
        return Remedy((), None, statement), None
    names = _covering(layers[:count], layers[count:])
    kept, fewer = recipe.keeping(names), ", and one with a layer fewer does not" * (count > 1)
    statement = (
        f"Keep {count} of its {len(layers)} quantised layers in {recipe.compute}: "
        f"{', '.join(names)}. A run with those meets the tolerance{fewer}."
    )
    return Remedy(tuple(layers[:count]), str(kept), statement), kept

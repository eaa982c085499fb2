"""The tensors among a call's arguments or results, which may lie in tuples, lists and dicts."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from truestep.core.errors import UsageError

Path = tuple[Any, ...]


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type)


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if is_array(tree):
        yield path, tree
    elif isinstance(tree, Mapping | tuple | list):
        for key, each in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(each, (*path, key))


def found_at(tree: Any, path: Path) -> Any:
    """None if the tree does not reach so far."""
    with suppress(LookupError, TypeError):
        for key in path:
            tree = tree[key]
        return tree
    return None


class Arguments:
    """Those of one call. All but its tensors are held as they are."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(args, tuple | list):
            raise UsageError(f"inputs must be a tuple of arrays, not {type(args).__name__}")
        self._tree = tuple(args), dict(kwargs)
        found = [each for each in leaves(self._tree) if not isinstance(each[1], np.generic)]
        self.paths, self.tensors = [x for x, _ in found], [x for _, x in found]
        positional = positional_names(function, len(args))
        self.names = [
            identifier(key if is_named else positional[key], *rest)
            for is_named, key, *rest in self.paths
        ]

    def filled(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With these tensors in place of its own."""
        new = dict(zip(self.paths, tensors, strict=True))

        def copied(tree: Any, path: Path) -> Any:
            if path in new or not any(each[: len(path)] == path for each in new):
                return new.get(path, tree)
            if isinstance(tree, Mapping):
                return {key: copied(each, (*path, key)) for key, each in tree.items()}
            parts = [copied(each, (*path, at)) for at, each in enumerate(tree)]
            return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)

        return copied(self._tree, ())  # type: ignore[no-any-return]


def identifier(*parts: Any) -> str:
    return re.sub(r"\W|^(?=\d)", "_", "_".join(map(str, parts)))


def positional_names(function: Callable[..., Any], count: int) -> list[str]:
    names = []
    with suppress(ValueError, TypeError):  # a built-in function has no signature
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        names = [name for name, x in parameters.items() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"input_{at}" for at in range(len(names), count))]

"""Take nested arguments and results apart, and put them together again with other leaves."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Iterator, MutableMapping
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, slice, torch.dtype, torch.device)


class Unsplittable(Exception):
    """Its message follows "cannot be split: "."""


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN)


@dataclasses.dataclass(frozen=True)
class Walker:
    size: int | None = None  # a list of this many plain values is one leaf: an item for each sample
    objects: bool = False  # look into any object's attributes, such as a cache of keys and values

    def leaves(self, value: Any, depth: int = 0) -> list[Any]:
        children = self._children(value)
        if children is None:
            return [value]
        if depth > 12:
            raise Unsplittable(f"a {type(value).__name__} that it takes or returns is nested too deeply")
        return [leaf for child in children.values() for leaf in self.leaves(child, depth + 1)]

    def rebuild(self, value: Any, leaves: Iterator[Any]) -> Any:
        children = self._children(value)
        if children is None:
            return next(leaves)
        children = {key: self.rebuild(child, leaves) for key, child in children.items()}
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))(list(children.values()))
        twin = copy.copy(value)
        target = twin if isinstance(value, (list, MutableMapping)) else vars(twin)
        for key, child in children.items():
            target[key] = child
        return twin

    def _children(self, value: Any) -> dict[Any, Any] | None:
        if isinstance(value, (list, tuple)):
            per_sample = isinstance(value, list) and len(value) == self.size and all(map(is_plain, value))
            return None if per_sample else dict(enumerate(value))
        if isinstance(value, MutableMapping):
            return dict(value.items())
        if callable(value) or is_plain(value) or isinstance(value, (torch.Tensor, ModuleType)):
            return None
        if self.objects or dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
            return getattr(value, "__dict__", None)
        return None


RESULTS = Walker(objects=True)


@dataclasses.dataclass
class Batch:
    """The arguments of one call, and which of them have an entry for each sample."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    size: int
    leaves: list[Any]
    sliced: list[bool]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any], size: int) -> Batch:
        leaves = Walker(size).leaves((args, kwargs))
        for leaf in leaves:
            if not (is_plain(leaf) or callable(leaf) or isinstance(leaf, list) or hasattr(leaf, "shape")):
                raise Unsplittable(f"it takes a {type(leaf).__name__}, which cannot be cut into samples")
        sliced = [isinstance(leaf, list) or tuple(getattr(leaf, "shape", ()))[:1] == (size,) for leaf in leaves]
        return cls((args, kwargs), size, leaves, sliced)

    def sharing_squares(self) -> Batch:
        """The other reading of a square matrix: an attention mask for sequences as long as the batch is large."""
        squares = [
            getattr(leaf, "shape", None) == (self.size, self.size) and not _holds_ids(leaf) for leaf in self.leaves
        ]
        return dataclasses.replace(
            self, sliced=[cut and not square for cut, square in zip(self.sliced, squares, strict=True)]
        )

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf, cut in zip(self.leaves, self.sliced, strict=True) if cut and torch.is_tensor(leaf)]

    def call(self, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return Walker(self.size).rebuild(self.arguments, iter(leaves))

    def cut(self, sizes: list[int]) -> list[list[Any]]:
        """The leaves of each part."""
        columns = [
            _cut(leaf, sizes) if cut else [leaf] * len(sizes)
            for leaf, cut in zip(self.leaves, self.sliced, strict=True)
        ]
        return [list(part) for part in zip(*columns, strict=True)]

    def pick(self, samples: list[int]) -> Batch:
        """A few samples, outside the user's graph."""
        leaves = [leaf.detach() if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        for index, leaf in enumerate(leaves):
            if self.sliced[index]:
                leaves[index] = [leaf[sample] for sample in samples] if isinstance(leaf, list) else leaf[samples]
        return dataclasses.replace(self, leaves=leaves)


def _holds_ids(leaf: Any) -> bool:
    return leaf.dtype in (torch.int32, torch.int64)


def _cut(leaf: Any, sizes: list[int]) -> list[Any]:
    if torch.is_tensor(leaf):
        return list(leaf.split(sizes))  # one node of the graph; each slice would get a gradient of the full size
    return [leaf[sum(sizes[:index]) : sum(sizes[: index + 1])] for index in range(len(sizes))]

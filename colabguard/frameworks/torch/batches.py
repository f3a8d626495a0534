"""Find the tensors in a value, and take a call's arguments apart into samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import torch

from colabguard.system.nested import ATOMS, TooDeep, Walker

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

ARGUMENTS = Walker()
# A result may also be a library's own object, such as a cache of keys and values.
RESULTS = Walker(opens=lambda kind: kind is not ModuleType and {"shape", "__call__"}.isdisjoint(dir(kind)))
_GLANCE = Walker(widest=1000)


class Unsplittable(Exception):
    """A call cannot be computed from its samples' parts. The message follows "cannot be split: "."""


def is_plain(value: Any) -> bool:
    return isinstance(value, (*ATOMS, slice, torch.dtype, torch.device))


def tensors(value: Any, walker: Walker = ARGUMENTS) -> Iterator[torch.Tensor]:
    return (leaf for leaf in walker.find(value) if issubclass(type(leaf), torch.Tensor))


def leaves_of(value: Any, walker: Walker = ARGUMENTS) -> list[Any]:
    try:
        return walker.leaves(value)
    except TooDeep as error:
        raise Unsplittable(f"a {error} that it takes or returns is nested too deeply") from None


@dataclass(eq=False)
class Batch:
    """The arguments of one call. Any batch knows its size; taking it apart may raise Unsplittable."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The other reading of a square matrix: an attention mask for sequences as long as the batch is large.
    shares_squares: bool = False

    @cached_property
    def size(self) -> int:
        """Its samples: the commonest first dimension of its tensors, the earliest in a tie; 0 if they have none."""
        plain = (each for each in tensors((self.args, self.kwargs), _GLANCE) if not each.is_nested and each.dim())
        return next((size for size, _ in Counter(each.shape[0] for each in plain).most_common(1)), 0)

    @cached_property
    def leaves(self) -> list[Any]:
        leaves = leaves_of((self.args, self.kwargs), self.walker)
        for leaf in leaves:
            if not (is_plain(leaf) or callable(leaf) or isinstance(leaf, list) or hasattr(leaf, "shape")):
                raise Unsplittable(f"it takes a {type(leaf).__name__}, which cannot be cut into samples")
        return leaves

    @cached_property
    def sliced(self) -> list[bool]:
        """For each leaf, whether it has an entry for each sample."""
        return list(map(self._has_samples, self.leaves))

    @property
    def walker(self) -> Walker:
        """To it, a list with a plain value for each sample is one leaf."""
        size = self.size
        return Walker(whole=lambda items: len(items) == size and all(map(is_plain, items)))

    def tensors(self) -> list[torch.Tensor]:
        """Those with an entry for each sample."""
        return [leaf for leaf, cut in zip(self.leaves, self.sliced, strict=True) if cut and torch.is_tensor(leaf)]

    def arguments(self, leaves: list[Any]) -> Arguments:
        """The call's arguments, with these leaves in place of its own."""
        return self.walker.rebuild((self.args, self.kwargs), iter(leaves))

    def cut(self, parts: list[range]) -> list[Arguments]:
        """The arguments of each part."""
        columns = (
            _cut(leaf, parts) if cut else [leaf] * len(parts)
            for leaf, cut in zip(self.leaves, self.sliced, strict=True)
        )
        return [self.arguments(list(leaves)) for leaves in zip(*columns, strict=True)]

    def pick(self, samples: list[int]) -> list[Any]:
        """The leaves for a few samples, outside the user's graph."""
        leaves = [leaf.detach() if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        return [pick(leaf, samples) if cut else leaf for leaf, cut in zip(leaves, self.sliced, strict=True)]

    def _has_samples(self, leaf: Any) -> bool:
        shape = tuple(getattr(leaf, "shape", ()))
        if self.shares_squares and shape == (self.size, self.size):
            return leaf.dtype in (torch.int32, torch.int64)  # it holds ids
        return isinstance(leaf, list) or shape[:1] == (self.size,)


def pick(leaf: Any, samples: list[int]) -> Any:
    return [leaf[sample] for sample in samples] if isinstance(leaf, list) else leaf[samples]


def _cut(leaf: Any, parts: list[range]) -> list[Any]:
    if torch.is_tensor(leaf):  # one node of the graph; each slice would get a gradient of the full size
        return list(leaf.split(list(map(len, parts))))
    return [leaf[part.start : part.stop] for part in parts]

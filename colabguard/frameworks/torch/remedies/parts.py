"""Run one forward pass in parts that keep no activations: the backward pass computes them again, a part at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from colabguard.frameworks.torch import second_pass
from colabguard.frameworks.torch.batches import Arguments, Batch, Unsplittable
from colabguard.frameworks.torch.calls import ModelCall
from colabguard.frameworks.torch.remedies import joins
from colabguard.frameworks.torch.remedies.heap import Heap
from colabguard.frameworks.torch.remedies.split_check import Recipe
from colabguard.frameworks.torch.remedies.stopwatch import Stopwatch
from colabguard.frameworks.torch.snapshots import Scope, Snapshot
from colabguard.probe.tracebacks import cause_of

_heap = Heap()


def groups(size: int, most: int, equal: bool = False) -> list[range]:
    """The samples of each part. The last is not computed twice, so it is as large as can be, unless all are equal."""
    if equal or size <= most:  # for BatchNorm, which also needs two samples
        return _equal(size, max(1, min(-(-size // most), size // 2)))
    rest = size - most + (size - most == 1 and most > 2)  # squeeze() would take a part of one sample for none
    return [*_equal(rest, -(-rest // most)), range(rest, size)]


def _equal(size: int, count: int) -> list[range]:
    return [range(start, end) for start, end in itertools.pairwise(size * index // count for index in range(count + 1))]


class Parts:
    """One call of a model, in parts."""

    def __init__(self, call: ModelCall, batch: Batch, recipe: Recipe, watch: Stopwatch) -> None:
        self.call, self.batch, self.recipe, self.watch = call, batch, recipe, watch
        self.start = Snapshot([call.model], batch.tensors())
        self.buffers = second_pass.buffers(recipe.running)
        self.statistics: list[list[torch.Tensor]] = []  # what each part made of those buffers
        self.random = False  # the parts drew random numbers
        self.leak: str | None = None  # as SecondPass.leak, of what only the real samples brought out
        self.count = self.computed = 0  # parts, and runs of a part in either direction

    def run(self, groups: list[range]) -> Any:
        self.count, (first, *others) = len(groups), self.batch.cut(groups)
        results = [self._part(first)]
        warm = self.start.retaken()  # the first part may fill caches
        results += map(self._part, others)
        name = warm.changed([Scope.HELD, Scope.OUTSIDE])
        self.random, self.leak = self.start.changed([Scope.RANDOM]) is not None, name and f"changes {name}"
        try:
            result = joins.join(results, self.recipe.rules, groups)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if cause_of(error).is_memory:
                raise
            self.start.restore()
            raise Unsplittable(f"the results of its parts do not fit together ({error})") from None
        self._update_statistics(groups)
        return result

    def _part(self, arguments: Arguments) -> Any:
        # A cast weight that the parts shared would have their gradients added in half precision.
        torch.clear_autocast_cache()
        with self._spare_buffers():
            # The backward pass begins with the last part, so that one may as well keep its activations.
            if not torch.is_grad_enabled() or self.computed == self.count - 1:
                return self._compute(*arguments[0], **arguments[1])
            return second_pass.checkpointed([self.call.model], self._compute, arguments, self.watch.running)

    def _compute(self, /, *args: Any, **kwargs: Any) -> Any:
        if all(device.type == "cpu" for device in self.start.devices):
            _heap.before_part(follows_part=self.computed not in (0, self.count))
        self.computed += 1
        return self.call.run(*args, **kwargs)

    @contextlib.contextmanager
    def _spare_buffers(self) -> Iterator[None]:
        """Give the part copies of the running statistics to update."""
        self.statistics.append([buffer.clone() for _, _, buffer in self.buffers])
        for (owner, name, _), copy in zip(self.buffers, self.statistics[-1], strict=True):
            owner[name] = copy
        try:
            yield
        finally:
            for owner, name, buffer in self.buffers:
                owner[name] = buffer

    def _update_statistics(self, groups: list[range]) -> None:
        """Update them once for the batch, by the mean of what its parts would have done."""
        mean = joins.Mean(torch.ones(self.batch.size))
        for (_, _, buffer), values in zip(self.buffers, zip(*self.statistics, strict=True), strict=True):
            buffer.data.copy_(joins.apply(mean, values, groups) if buffer.is_floating_point() else values[0])

"""The Trainer adds up the losses of a step's parts whenever it gave them `num_items_in_batch` to divide by.

Many models and most `compute_loss` methods take that count and return a plain mean. More accumulation would then
multiply their gradients.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from colabguard.probe.trampoline import trampoline

_COUNT = "num_items_in_batch"
_IGNORED_LABEL = -100
_CARRYING = ("__get__", "dim", "size", "numel", "is_floating_point", "to", "detach", "clone")  # they read no value


class Shares:
    """Gives each part's loss its share of the batch as written, if that loss ignores the count."""

    def __init__(self) -> None:
        self.needed: bool | None = None  # None until the first part shows it
        self.per_term = 0.0  # in the present step; 0 where the Trainer averages by itself
        self._applied = False

    def begin_step(self, batches: list[Any], parts_per_batch: float) -> None:
        self.per_term = math.ceil(len(batches) / parts_per_batch) / max(sum(map(terms, batches)), 1)

    @contextlib.contextmanager
    def applied_to(self, trainer: Any) -> Iterator[None]:
        """On the instance, since a subclass may override the method, and briefly, since the instance gets pickled."""
        if self._applied:  # our hook was put on again over another library's
            yield
            return
        self._applied = True
        own, compute = vars(trainer).get("compute_loss"), trainer.compute_loss
        trainer.compute_loss = functools.partial(self._loss, functools.partial(trampoline, compute))
        try:
            yield
        finally:
            self._applied = False
            del trainer.compute_loss
            if own:
                trainer.compute_loss = own

    def _loss(self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs.get("return_outputs") or not torch.is_tensor(kwargs.get(_COUNT)):
            return compute(model, inputs, *args, **kwargs)
        share = terms(inputs) * self.per_term  # first, since compute_loss may pop the labels
        if self.needed is None:
            _Watched.used, kwargs[_COUNT] = False, kwargs[_COUNT].as_subclass(_Watched)
        loss = compute(model, inputs, **kwargs)
        self.needed = not _Watched.used if self.needed is None else self.needed
        return loss * share if self.needed else loss


class _Watched(torch.Tensor):
    """A count that notices when its value is used."""

    used = False

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        if function.__name__ not in _CARRYING:
            cls.used = True
        elif torch.is_tensor(result):
            return result.as_subclass(cls)
        return result


def terms(batch: Any) -> int:
    """How many terms a batch's loss is the mean of."""
    values = dict(batch) if hasattr(batch, "keys") else {}
    labels: Any = values.get("labels")
    if torch.is_tensor(labels):
        return int((labels != _IGNORED_LABEL).sum())
    return next((len(each) for each in values.values() if getattr(each, "ndim", 0)), 0)

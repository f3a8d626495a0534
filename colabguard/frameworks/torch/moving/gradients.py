"""Gradients and graphs on the GPU, which the guard must not keep alive once the user's code lets go of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from colabguard.frameworks.torch.freeing import free_graphs
from colabguard.state.pickling import identity

# Where a cell names one of these, the weights that it was given are about to be frozen.
_ADAPTERS = {"get_peft_model", "LoraConfig", "PeftModel", "add_adapter", "peft_config"}


class Current:
    """Stands for a tensor's gradient without holding it. It equals nothing, so the gradient is always sent."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __reduce__(self) -> Any:
        return identity, (self._tensor.grad,)


def is_private(tensor: Any) -> bool:
    """True if nothing but the tensor refers to its gradient, or to that gradient's memory."""
    return _references(tensor) == _references_when_private()


def _references(tensor: Any) -> tuple[int, int, int]:
    grad = tensor.grad
    return sys.getrefcount(grad), grad._use_count(), torch._C._storage_Use_Count(grad.untyped_storage()._cdata)


@functools.cache
def _references_when_private() -> tuple[int, int, int]:
    tensor = torch.empty(1, device="cpu")
    tensor.grad = torch.empty(1, device="cpu")
    return _references(tensor)


def _tensors(objects: list[Any]) -> Iterator[Any]:
    return (each for each in objects if issubclass(type(each), torch.Tensor))


def drop_gradients(objects: list[Any]) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        for tensor in _tensors(objects):
            if tensor.is_cuda and tensor.is_leaf:
                tensor.grad = None


def drop_graphs(objects: list[Any]) -> None:
    free_graphs(tensor for tensor in _tensors(objects) if tensor.is_cuda)


def frozen(objects: list[Any], mentions: set[str]) -> Iterator[Any]:
    adapts = not mentions.isdisjoint(_ADAPTERS)
    with torch._C.DisableTorchFunctionSubclass():
        weights = [each for each in _tensors(objects) if isinstance(each, torch.nn.Parameter)]
        weights = [each for each in weights if (adapts and each.grad is None) or not each.requires_grad]
        return iter([each.untyped_storage() for each in weights if torch._C._has_storage(each)])


def before_updates(callback: Callable[[list[Any]], None]) -> Callable[[], None]:
    def stepping(optimizer: Any, *_: Any) -> None:
        weights = (each for group in optimizer.param_groups for each in group["params"] if each.requires_grad)
        callback([each.untyped_storage() for each in weights if torch._C._has_storage(each)])

    return register_optimizer_step_pre_hook(stepping).remove

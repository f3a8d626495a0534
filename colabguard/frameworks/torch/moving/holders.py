"""Which of the notebook's variables hold the card."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch

from colabguard.system.nested import Walker

_DEPTH = 4
_SHELL = ("IPython", "ipykernel", "google.colab")  # whose objects lead to every variable


def card_holders(namespace: dict[str, Any], used: Iterable[Any]) -> dict[str, int]:
    """Bytes by name, apart from what the objects in `used` hold. A storage counts for the first name that has it."""
    if not torch.cuda.is_initialized():
        return {}
    walker, entered, counted = Walker(opens=_opens, mappings=False, widest=1000), dict[int, Any](), set[int]()
    for each in used:
        if issubclass(type(each), torch.Tensor):
            _bytes(each, counted)
    names = sorted(namespace, key=lambda name: (name.startswith("_"), name == "Out"))
    held = {name: walker.find(namespace[name], _DEPTH, entered) for name in names}
    return {name: size for name in names if (size := sum(_bytes(each, counted) for each in held[name]))}


def _opens(kind: type) -> bool:
    is_leaf = issubclass(kind, (torch.Tensor, torch.nn.Module, ModuleType, type))
    return not is_leaf and not kind.__module__.startswith(_SHELL)


def _bytes(leaf: Any, counted: set[int]) -> int:
    """What a tensor with its gradient, or a model, has on the card that is not counted yet."""
    if issubclass(type(leaf), torch.nn.Module):
        return sum(_bytes(each, counted) for each in (*leaf.parameters(), *leaf.buffers()))
    if not issubclass(type(leaf), torch.Tensor) or not leaf.is_cuda or leaf.layout != torch.strided:
        return 0
    storage = leaf.untyped_storage()
    size = 0 if storage._cdata in counted else storage.nbytes()
    counted.add(storage._cdata)
    return size + (_bytes(leaf.grad, counted) if leaf.is_leaf else 0)

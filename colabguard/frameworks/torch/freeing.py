"""Free the activations that a failed step's graph has saved, while the user's variables still lead to that graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import torch


def free_graphs(ends: Iterable[torch.Tensor]) -> None:
    """Free what the graphs behind these tensors have saved. A backward pass through one raises from then on."""
    waiting, seen = [each.grad_fn for each in ends], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [each for each, _ in node.next_functions]
        kind: Any = type(node)
        for name in _saved_names(kind):
            with contextlib.suppress(RuntimeError):  # it is freed already, absent, or has hooks
                saved = getattr(node, name)
                for each in saved if isinstance(saved, tuple) else [saved]:
                    each.register_hooks(forget, _refuse)


def forget(_: Any) -> None:
    """A hook for saved tensors that keeps nothing."""


def _refuse(_: None) -> NoReturn:
    raise RuntimeError("%%guard freed this graph, which a step that failed had left on the GPU. Compute it again.")


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]

"""What a forward pass may read or change besides its arguments: random states and the modules' attributes."""

from __future__ import annotations

import contextlib
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from colabguard.frameworks.torch.trees import is_plain


class Randomness:
    """Checkpointing alone keeps only PyTorch's generators, and only on the devices of the arguments."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = [device for device in devices if hasattr(getattr(torch, device.type, None), "get_rng_state")]
        self.numpy = sys.modules.get("numpy.random")
        self.python_state = random.getstate()
        self.numpy_state = self.numpy.get_state(legacy=False) if self.numpy else None
        self.states = [torch.get_rng_state(), *(getattr(torch, each.type).get_rng_state(each) for each in self.devices)]

    def restore(self) -> None:
        random.setstate(self.python_state)
        if self.numpy:
            self.numpy.set_state(self.numpy_state)
        torch.set_rng_state(self.states[0])
        for device, state in zip(self.devices, self.states[1:], strict=True):
            getattr(torch, device.type).set_rng_state(state, device)

    def has_moved(self) -> bool:
        now = Randomness(self.devices)
        return not _same(
            [self.python_state, self.numpy_state, self.states], [now.python_state, now.numpy_state, now.states]
        )

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        now = Randomness(self.devices)
        self.restore()
        try:
            yield
        finally:
            now.restore()


class Attributes:
    """Each module's attributes, and the items of the containers among them. With `values`, tensors' contents too."""

    def __init__(self, model: Module, values: bool = False) -> None:
        self.model = model
        self.containers: list[tuple[str, Any, Any]] = []
        self.tensors: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        self.generators: list[tuple[torch.Generator, torch.Tensor]] = []
        self.learning = [(parameter, parameter.requires_grad) for parameter in model.parameters() if parameter.is_leaf]
        for path, module in model.named_modules():
            prefix = f"self.{path}." if path else "self."
            self.containers.append((prefix, vars(module), dict(vars(module))))
            for name, value in vars(module).items():
                if isinstance(value, (dict, list, set, deque)) and (value or values):
                    label = prefix if name in ("_buffers", "_parameters") else f"{prefix}{name} "
                    self.containers.append((label, value, dict(value) if isinstance(value, dict) else list(value)))
            if values:
                self._copy_values(prefix, module)

    def _copy_values(self, prefix: str, module: Module) -> None:
        for name, value in [*vars(module).items(), *module._buffers.items(), *module._parameters.items()]:
            # Large parameters are left out: a forward pass has no business with them, and a copy may not fit.
            if torch.is_tensor(value) and (name not in module._parameters or value.numel() <= 1 << 16):
                self.tensors.append((prefix + name, value, value.detach().clone()))
            elif isinstance(value, torch.Generator):
                self.generators.append((value, value.get_state()))

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        for label, container, then in self.containers:
            if isinstance(container, dict):
                for key in [*then, *container]:
                    if key not in then or key not in container or not _same(then[key], container[key]):
                        return f"{label}{key}" if label.endswith(".") else label.strip()
            elif not _same(then, list(container)):
                return label.strip()
        return next((name for name, tensor, then in self.tensors if not _same(tensor, then)), None)

    def restore(self) -> None:
        for _, container, then in self.containers:
            items = container.values() if isinstance(container, dict) else container
            before = then.values() if isinstance(then, dict) else then
            if len(container) != len(then) or any(a is not b for a, b in zip(items, before, strict=True)):
                container.clear()
                (container.update if isinstance(container, (dict, set)) else container.extend)(then)
        for _, tensor, then in self.tensors:
            if tensor.shape != then.shape:
                tensor.data = then
            elif not _same(tensor, then):
                tensor.data.copy_(then)
        for generator, state in self.generators:
            generator.set_state(state)
        for parameter, learning in self.learning:
            if parameter.requires_grad != learning:
                parameter.requires_grad_(learning)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """The loop may call eval() or freeze a layer between a forward pass and its backward pass."""
        now = Attributes(self.model)
        self.restore()
        try:
            yield
        finally:
            now.restore()


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if torch.is_tensor(a) and torch.is_tensor(b):
        if a.is_sparse or b.is_sparse:
            return a.is_sparse == b.is_sparse and _same(a.coalesce().values(), b.coalesce().values())
        return a.shape == b.shape and (torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "tobytes"):
        return a.tobytes() == b.tobytes()
    return (is_plain(a) or callable(a)) and a == b

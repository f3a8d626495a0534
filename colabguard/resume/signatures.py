"""What kind of value an object is, and the outline of a model, without importing any library."""

from __future__ import annotations

import hashlib
import numbers
import sys
from dataclasses import dataclass
from typing import Any

from colabguard.sizing.names import kind_of
from colabguard.system import faults


def digest(*parts: Any) -> str:
    """A short name, as for a file, from a few plain values."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]


def is_a(obj: object, module: str, name: str) -> bool:
    """isinstance, for a class of a library that may not be loaded."""
    cls = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
    return isinstance(cls, type) and issubclass(type(obj), cls)


def is_array(obj: object) -> bool:
    return is_a(obj, "torch", "Tensor") or is_a(obj, "numpy", "ndarray")


def is_size(name: object) -> bool:
    """Is this the name of something that a retry may lower?"""
    return isinstance(name, str) and kind_of(name) is not None


def is_data(value: Any, depth: int = 6) -> bool:
    """True for numbers, text and arrays, and for plain containers of them."""
    if isinstance(value, numbers.Number | str | bytes | None) or is_a(value, "numpy", "generic"):
        return True
    if isinstance(value, dict | list | tuple | set):
        parts = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(is_data(part, depth - 1) for part in parts)
    return hasattr(type(value), "__dlpack__") and not is_a(value, "torch.nn", "Parameter")


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except faults.OF_VALUES:
        return None


@dataclass(frozen=True)
class Data:
    """Marks data within a description of a call. Formats 1 and 2 compared a sample of it, `depth` levels deep."""

    value: Any
    depth: int = 4


of = Data


def of_model(module: Any) -> Any:
    """Weights that train are left out: unseeded, they differ in each attempt, and a checkpoint replaces them."""
    return type(module).__name__, [
        (name, tuple(weight.shape) if weight.requires_grad else of(weight))
        for name, weight in module.named_parameters()
        if not is_a(weight, "torch.nn", "UninitializedParameter")
    ]

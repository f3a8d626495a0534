"""What a resumable loop keeps: the objects that it was given or can see, and its own variables."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from colabguard.resume import restorers, signatures
from colabguard.resume.signatures import is_a
from colabguard.state.adapters import Restorer
from colabguard.system import nested, places

_NOTEBOOKS_OWN = ("In", "Out")


@dataclass(frozen=True)
class _Ref:
    """In a saved container, stands for an object that is restored in place."""

    position: int


def check(name: str, obj: Any) -> None:
    if restorers.of(obj) is None and not isinstance(obj, (*nested.CONTAINERS, tuple)):
        raise TypeError(
            f"resumable() cannot restore {name}, of type {type(obj).__name__}, in place. Give it objects with "
            "state_dict and load_state_dict, Keras models, arrays, tensors, random generators, lists or dicts. "
            "Numbers need not be given, and other values can go into a dict."
        )


class LoopState:
    def __init__(self, given: dict[str, Any], frame: FrameType, iterable: Any) -> None:
        self._frame = frame
        self._objects: list[Any] = []
        self._positions: dict[int, int] = {}
        variables = self._variables()
        for name, value in (given or variables).items():
            if given or (_is_state(value) and not signatures.is_size(name) and not _is_replayed(value, iterable)):
                self._add(value)
        self._before = {name: _marker(value) for name, value in variables.items()}

    def identity(self) -> Any:
        outlines = [(type(obj).__name__, kind and kind.outline(obj)) for obj, kind in self._kinds()]
        return _context(self._frame, self._variables()), outlines

    def size(self) -> int:
        return sum(kind.size(obj) for obj, kind in self._kinds() if kind)

    def capture(self) -> Any:
        states = [kind.get(obj) if kind else self._contents(obj) for obj, kind in self._kinds()]
        assigned = {
            name: self._refer(value if id(value) in self._positions else _alone(value))
            for name, value in self._variables().items()
            if not self._is_as_before(name, value) and not signatures.is_size(name) and signatures.is_data(value)
        }
        return states, assigned

    def misfit(self, saved: Any) -> str | None:
        models = [obj for obj, kind in self._kinds() if kind is restorers.KERAS and not hasattr(obj, "apply_gradients")]
        for (obj, kind), state in zip(self._kinds(), saved[0], strict=True):
            if kind is restorers.KERAS:
                if hasattr(obj, "apply_gradients") and len(obj.variables) < len(state[0]) and len(models) == 1:
                    obj.build(models[0].trainable_variables)  # an optimizer makes its slots at its first step
                if len(obj.variables) != len(state[0]):
                    return f"{type(obj).__name__} was not built before the loop"
        return None

    def restore(self, saved: Any) -> None:
        states, assigned = saved
        for (obj, kind), state in zip(self._kinds(), states, strict=True):
            if kind:
                kind.put(obj, state)
            elif isinstance(obj, dict):
                sizes = {key: value for key, value in obj.items() if signatures.is_size(key)}
                pairs = ((key, sizes.get(key, self._resolve(value))) for key, value in state)
                nested.refill(obj, tuple(each for pair in pairs for each in pair))
            else:
                nested.refill(obj, tuple(map(self._resolve, state)))
        _assign(self._frame, {name: self._resolve(value) for name, value in assigned.items()})

    def _kinds(self) -> list[tuple[Any, Restorer | None]]:
        return [(obj, restorers.of(obj)) for obj in self._objects]

    def _add(self, obj: Any) -> None:
        if id(obj) in self._positions:
            return
        kind = restorers.of(obj)
        if is_a(obj, "torch.utils.data", "DataLoader") and not kind:
            self._add(obj.generator)
        elif kind or isinstance(obj, nested.CONTAINERS):
            self._positions[id(obj)] = len(self._objects)
            self._objects.append(obj)
        if isinstance(obj, list | tuple | dict | deque) and not kind:
            for each in obj.values() if isinstance(obj, dict) else obj:
                if not isinstance(each, int | float | str):
                    self._add(each)

    def _contents(self, container: Any) -> list[Any]:
        if isinstance(container, dict):
            return [(key, self._refer(value)) for key, value in container.items()]
        return [self._refer(each) for each in container]

    def _refer(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._refer, value))
        return _Ref(self._positions[id(value)]) if id(value) in self._positions else value

    def _resolve(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._resolve, value))
        return self._objects[value.position] if type(value) is _Ref else value

    def _variables(self) -> dict[str, Any]:
        variables = places.local_variables(self._frame)
        hidden = _NOTEBOOKS_OWN if "get_ipython" in variables else ()
        return {name: value for name, value in variables.items() if name[0] not in "_." and name not in hidden}

    def _is_as_before(self, name: str, value: Any) -> bool:
        return name in self._before and self._before[name]() is value


def _marker(value: Any) -> Callable[[], Any]:
    """Tells later whether a variable still holds this, without keeping an array alive."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _assign(frame: FrameType, values: dict[str, Any]) -> None:
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):  # until then, a function's f_locals is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        places.local_variables(frame)  # which lets go of that copy


def _context(frame: FrameType, variables: dict[str, Any]) -> Any:
    """The function, the numbers that it was called with and its data: a change in them makes it another run."""
    code = frame.f_code
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    numbers = {name: value for name in arguments if isinstance(value := variables.get(name), int | float)}
    data = {
        name: value
        for name, value in variables.items()
        if (is_a(value, "torch.utils.data", "DataLoader") or is_a(value, "torch.utils.data", "Dataset"))
        and name in code.co_names + code.co_varnames
    }
    return code.co_name, signatures.of(numbers), signatures.of(data, 5)


def _is_replayed(value: Any, iterable: Any) -> bool:
    """Skipping brings what the loop goes over to where it was, except for what the loop has written into it."""
    return value is iterable and type(value) is not list and not signatures.is_array(value)


def _is_state(value: Any, depth: int = 4) -> bool:
    """Worth keeping unasked: what can be restored, and containers of nothing but that and data."""
    if restorers.of(value) or is_a(value, "torch.utils.data", "DataLoader"):
        return True
    if not depth or not isinstance(value, (*nested.CONTAINERS, tuple)):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return all(signatures.is_data(each, 0) or _is_state(each, depth - 1) for each in parts)


def _alone(value: Any) -> Any:
    """A slice would bring along all that it was cut from."""
    if is_a(value, "numpy", "ndarray") and value.base is not None:
        return value.copy()
    return value.clone() if is_a(value, "torch", "Tensor") and value._base is not None else value

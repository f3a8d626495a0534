"""Which variables are growing? The watchdog asks as memory fills, so that a leak can be named."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from colabguard.system import places
from colabguard.system.nested import Walker

_CONTAINERS = (list, dict, set, deque)
_ITEMS = Walker(mappings=False, widest=20)
_before: dict[str, int] = {}


def growing(frame: FrameType | None) -> list[str]:
    """The names that hold more than at the last call, by the bytes that they probably added."""
    if _locking_a_module(frame):
        return []
    now: dict[str, int] = {}
    grown: dict[str, int] = {}
    for name, value in _variables(frame):
        if name not in now and (count := _count(value)):
            now[name] = count
            if (added := count - _before.get(name, count)) > 0:
                grown[name] = added * _weight_of_one(value)
    _before.update(now)
    most = max(grown.values(), default=0)
    return [name for name in sorted(grown, key=grown.__getitem__, reverse=True) if grown[name] > most / 20 > 0][:3]


def _locking_a_module(frame: FrameType | None) -> bool:
    """True inside an import's lock. Before Python 3.12, an import made meanwhile fails the outer one."""
    while frame and (frame.f_code.co_filename, frame.f_code.co_name) != ("<frozen importlib._bootstrap>", "acquire"):
        frame = frame.f_back
    return frame is not None


def _scopes(frame: FrameType | None) -> list[dict[str, Any]]:
    """Of the user's code on the stack: the functions', from the innermost, and then their modules'."""
    functions, modules = [], {}
    while frame:
        if places.is_users(frame.f_code.co_filename):
            functions.append(places.local_variables(frame) if frame.f_code.co_name != "<module>" else {})
            modules[id(frame.f_globals)] = frame.f_globals
        frame = frame.f_back
    return [*functions, *map(dict, modules.values())]


def _variables(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    for scope in _scopes(frame):
        for name, value in scope.items():
            if name.startswith("_") or name in ("In", "Out") or issubclass(type(value), type | ModuleType):
                continue
            yield name, value
            if type(value) is dict and len(value) < 50:
                yield from ((f"{name}[{key!r}]", each) for key, each in list(value.items()) if type(key) is str)
            elif type(value).__dictoffset__:
                attributes = list(object.__getattribute__(value, "__dict__").items())[:100]
                yield from ((f"{name}.{key}", each) for key, each in attributes)


def _count(value: Any) -> int:
    """How many things it holds."""
    if type(value) in _CONTAINERS:
        return len(value)
    # `total += loss` keeps every step's graph.
    node, depth = value.grad_fn if _has_graph(value) else None, 0
    while node is not None and depth < 100_000:
        node, depth = next((each for each, _ in node.next_functions if each is not None), None), depth + 1
    return depth


def _weight_of_one(value: Any) -> int:
    if type(value) not in _CONTAINERS:
        return 10**6
    items = value.values() if type(value) is dict else value
    last = next(iter(items) if type(value) is set else reversed(items))
    return sum(map(_weight, _ITEMS.find(last, depth=2)))


def _weight(leaf: Any) -> int:
    return 10**6 * _has_graph(leaf) + (int(leaf.nbytes) if hasattr(type(leaf), "nbytes") else sys.getsizeof(leaf))


def _has_graph(value: Any) -> bool:
    return hasattr(type(value), "grad_fn") and value.grad_fn is not None

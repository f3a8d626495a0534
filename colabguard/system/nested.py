"""Look inside nested values: find their leaves, build them again with other leaves, and refill a container in place.

A value is nested if it is a list, a tuple, a mapping or a record. A record is an object that only carries its
attributes: a dataclass, an attrs class, a namespace, or any class of the user's that is neither callable nor an array.
Only the standard library is used, since guarded scripts may run in an environment that has nothing else.
"""

from __future__ import annotations

import contextlib
import copy
import copyreg
import enum
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from colabguard.system.places import is_users_class

CONTAINERS = (OrderedDict, dict, list, set, deque)  # those that refill() knows
ATOMS = (type(None), int, float, complex, str, bytes, enum.Enum)
_DEEPEST = 12


class TooDeep(Exception):
    """A value of the class that it names is nested without end, or nearly."""


@dataclass(frozen=True)
class Walker:
    """Says what counts as a leaf. Apart from a mapping's items(), it runs none of a value's own code."""

    whole: Callable[[list[Any]], bool] = lambda _: False  # a list that is one leaf
    opens: Callable[[type], bool] = lambda _: False  # a class whose attributes count, although it is no record
    mappings: bool = True  # False where their items() must not run: some read from a disk
    widest: int | None = None  # for find(): the most items to take from one container

    def find(self, value: Any, depth: int = 6, seen: dict[int, Any] | None = None) -> Iterator[Any]:
        """The leaves down to that depth. Each container is entered once, so any value will do."""
        seen = {} if seen is None else seen
        if (children := self._children(value, self.widest)) is None:
            yield value
        elif depth and id(value) not in seen:
            seen[id(value)] = value
            for child in children.values():
                yield from self.find(child, depth - 1, seen)

    def leaves(self, value: Any, depth: int = _DEEPEST) -> list[Any]:
        """Every leaf, in the order that rebuild() takes them."""
        if (children := self._children(value)) is None:
            return [value]
        if depth < 0:
            raise TooDeep(type(value).__name__)
        return [leaf for child in children.values() for leaf in self.leaves(child, depth - 1)]

    def rebuild(self, value: Any, leaves: Iterator[Any]) -> Any:
        """A value of the same structure and classes, with these leaves."""
        if (children := self._children(value)) is None:
            return next(leaves)
        kind: Any = type(value)
        children = {key: self.rebuild(child, leaves) for key, child in children.items()}
        if issubclass(kind, tuple):
            return getattr(kind, "_make", kind)(list(children.values()))
        if issubclass(kind, (list, dict)) or (issubclass(kind, MutableMapping) and not is_record(kind)):
            twin, put = copy.copy(value), kind.__setitem__
        elif issubclass(kind, Mapping) and not is_record(kind):
            return kind(children)
        else:  # past __init__ and __setattr__, which may check their arguments or be frozen
            base: Any = SimpleNamespace if issubclass(kind, SimpleNamespace) else object
            twin, put = base.__new__(kind), object.__setattr__
        for key, child in children.items():
            put(twin, key, child)
        return twin

    def _children(self, value: Any, most: int | None = None) -> dict[Any, Any] | None:
        kind = type(value)  # isinstance would run a lazy proxy's __class__
        if issubclass(kind, ATOMS) or (issubclass(kind, list) and self.whole(value)):
            return None
        items: Any
        if issubclass(kind, (list, tuple)):
            items = enumerate((list if issubclass(kind, list) else tuple).__iter__(value))
        elif issubclass(kind, dict):
            items = dict.items(value)
        elif is_record(kind):
            items = attributes(value).items()
        elif self.mappings and issubclass(kind, Mapping):
            items = value.items()
        elif kind.__dictoffset__ and self.opens(kind):
            items = attributes(value).items()
        else:
            return None
        return dict(itertools.islice(items, most))


def is_record(kind: type) -> bool:
    declared = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__attrs_attrs__")
    if not (declared or issubclass(kind, SimpleNamespace)) and (hasattr(kind, "shape") or not is_users_class(kind)):
        return False
    return not issubclass(kind, (*ATOMS, *CONTAINERS)) and not any("__call__" in vars(base) for base in kind.__mro__)


def attributes(obj: Any, with_class: bool = False) -> dict[str, Any]:
    """A copy of what an object holds in its __dict__ and its slots."""
    kind = type(obj)
    try:
        found = dict(object.__getattribute__(obj, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    if with_class:
        found["__class__"] = kind
    for name in copyreg._slotnames(kind) if hasattr(kind, "__slots__") else ():  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):  # the slot is empty
            found[name] = object.__getattribute__(obj, name)
    return found


def contents(container: Any) -> tuple[Any, ...]:
    """The items of one of the CONTAINERS. A mapping's keys and values take turns."""
    base = base_of(container)
    if issubclass(base, dict):
        return tuple(itertools.chain.from_iterable(base.items(container)))
    return tuple(base.__iter__(container))


def refill(container: Any, items: tuple[Any, ...]) -> None:
    """Put back what contents() gave."""
    base = base_of(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def base_of(container: Any) -> Any:
    """The built-in class, whose methods a subclass may have changed or forbidden."""
    kind = type(container)
    return kind if kind in CONTAINERS else next(base for base in kind.__mro__ if base in CONTAINERS)

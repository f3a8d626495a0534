"""The one way to tell whether data is the same: a digest of all that a value holds, equal in any process.

Unlike a pickle, it does not depend on the order of a set, on which strings are one object, or on how an array lies in
memory. It reads attributes and never asks an object for its items: a dataset's __getitem__ may draw random numbers.
A library's arrays and tables are read a block at a time, by its entry in `Adapters.contents`.
"""

from __future__ import annotations

import enum
import gc
import itertools
import marshal
import operator
import os
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import xxhash

from colabguard.state import patchers, registry, stored_names
from colabguard.state.adapters import Unchanging
from colabguard.state.memory import CHUNK, Span
from colabguard.state.pickling import ATOMS
from colabguard.system import faults, places

_PLAIN = ATOMS | {list, tuple, dict}
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__")
_DEEPEST = 100
_ROWS = 256  # of a container, read at once where they are plain
_WORTH_KEEPING = 64  # parts: a smaller object is read again where it recurs, so that rows cost no memory


class Digester:
    """`refer` gives what stands for an object that is compared elsewhere, or None.

    With `defer`, data that cannot change is left out of the digests and listed in `unread`.
    """

    def __init__(self, refer: Callable[[Any], Any] | None = None, *, defer: bool = False) -> None:
        self._refer, self._defer = refer, defer
        self.contents_for = registry.adapters().contents.lookup()
        self.unread: list[Unchanging] = []
        self._known: dict[int, tuple[int, Any]] = {}  # with the object, so that no other gets its id
        self._depth = self._work = 0

    def digest(self, value: Any) -> int:
        if self._refer and (known := self._refer(value)) is not None:
            return xxhash.xxh3_128_intdigest(repr(known).encode())
        if id(value) in self._known or self._depth > _DEEPEST:
            return self._known.get(id(value), (0,))[0]
        self._known[id(value)], before = (0, value), self._work  # for what refers back to it
        self._depth += 1
        try:
            digest = self.of_parts(self.parts(value))
        except Exception as error:  # a tensor without data, a lock, a generator
            faults.record(f"reading the contents of a {type(value).__name__}", error)
            digest = self.of_parts([type(value).__name__])
        self._depth -= 1
        self._known[id(value)] = digest, value
        if self._work - before < _WORTH_KEEPING:
            del self._known[id(value)]
        return digest

    def of_parts(self, parts: Iterable[Any]) -> int:
        """A memoryview among them counts as its bytes alone, so it does not matter where an array is cut."""
        state = xxhash.xxh3_128()
        for part in parts:
            cls = type(part)
            self._work += 1
            if cls is memoryview:
                self._work += part.nbytes // 1024
                state.update(part)
            elif cls in ATOMS and operator.length_hint(part) <= CHUNK:
                state.update(_dump(part))
            elif cls is Unchanging and self._defer:
                self.unread.append(part)
            else:
                digest = self.of_parts(part.read()) if cls is Unchanging else self.digest(part)
                state.update(digest.to_bytes(16, "little"))
        return state.intdigest()

    def parts(self, obj: Any) -> Iterable[Any]:
        """What its digest is made of."""
        cls: Any = type(obj)
        if cls in (str, bytes):
            return (obj[start : start + CHUNK] for start in range(0, len(obj) or 1, CHUNK))
        if cls in ATOMS or cls is memoryview:
            return (obj,)
        if cls in (list, tuple):
            return self._items(obj)
        if cls is dict:
            return itertools.chain(self._items(obj), self._items(obj.values()))
        if cls is bytearray:
            return (memoryview(obj),)
        if contents := self.contents_for(cls):
            return contents(obj)
        if issubclass(cls, set | frozenset):
            return "set", sorted(map(self.digest, obj))
        if issubclass(cls, Span):
            return obj.hashes()
        if issubclass(cls, type | types.ModuleType | types.FunctionType):
            return self._definition(obj)
        if issubclass(cls, enum.Enum | os.PathLike):
            return (repr(obj),)
        return self._instance(obj)

    def attributes(self, obj: Any) -> dict[str, Any]:
        """Those that count. A function's are the variables that it closes over."""
        if type(obj) is types.FunctionType:
            cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
            return {f"_{name}": cell.cell_contents for name, cell in cells}
        return {name: value for name, value in sorted(patchers.attributes(obj).items()) if name != "__class__"}

    def _items(self, items: Iterable[Any]) -> Iterator[Any]:
        rest = iter(items)
        while rows := list(itertools.islice(rest, _ROWS)):
            if _is_plain(rows, 4 if len(rows) == _ROWS and not self._refer else 1):
                self._work += len(rows)
                yield memoryview(_dump(rows))
            else:
                yield from rows
        yield ...  # which no plain value is

    def _definition(self, obj: Any) -> Iterable[Any]:
        if type(obj) is types.FunctionType and places.is_users(obj.__code__.co_filename):
            return fingerprint_code(obj.__code__), obj.__defaults__, self.attributes(obj)
        if type(obj) is types.FunctionType and hasattr(obj, "__wrapped__"):  # perhaps by a hook of ours
            return self.parts(obj.__wrapped__)
        return (stored_names.name_of(obj) or obj.__name__,)

    def _instance(self, obj: Any) -> Iterator[Any]:
        cls = type(obj)
        yield cls.__name__
        if issubclass(cls, dict):
            yield dict(dict.items(obj))
        elif issubclass(cls, list | tuple):
            yield from self._items((list if issubclass(cls, list) else tuple).__iter__(obj))
        elif _is_native(cls):
            reduced = obj.__reduce_ex__(4)
            yield reduced if type(reduced) is str else [*reduced[1:3], *(list(each or ()) for each in reduced[3:5])]
            return
        yield self.attributes(obj)


def fingerprint_code(code: types.CodeType) -> Any:
    """What a function does, without where it stands."""
    constants = (fingerprint_code(each) if isinstance(each, types.CodeType) else each for each in code.co_consts)
    return code.co_code, code.co_names, [sorted(map(repr, c)) if type(c) is frozenset else repr(c) for c in constants]


def _dump(plain: Any) -> bytes:
    return marshal.dumps(plain, 2)  # later versions note which objects are shared


def _is_plain(level: list[Any], depth: int) -> bool:
    """True for a few MiB at most of numbers and text, in containers no deeper than that."""
    for _ in range(depth):
        kinds = set(map(type, level))
        if not kinds <= _PLAIN or sum(map(operator.length_hint, level)) > CHUNK // 8:
            return False
        if kinds <= ATOMS:
            return True
        level = gc.get_referents(*level)
    return False


def _is_native(cls: type) -> bool:
    """Does compiled code pickle it? Then it holds more than its attributes."""
    hooks = ((getattr(cls, name, None), getattr(object, name, None)) for name in _PICKLE_HOOKS)
    return any(own is not default and type(own) is not types.FunctionType for own, default in hooks)

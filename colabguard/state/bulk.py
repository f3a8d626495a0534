"""Long lists, dicts and sets, and the plain containers within them, for a process that has the kernel's addresses.

They are too many to pickle and to list one by one. The kernel notes what they hold in a few flat tuples before it
forks, and they are compared with those by identity, a block at a time.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import resource
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain, compress, islice, repeat
from typing import Any

from colabguard.state.patchers import same
from colabguard.state.pickling import ATOMS
from colabguard.state.scopes import Key
from colabguard.system import nested
from colabguard.system.forks import in_a_fork

LONG = 1000
KINDS = (dict, list, set, tuple)
_BLOCK = 1024
_COPIED_PAGES = 8192  # that comparing may cost one process

_flatten = chain.from_iterable


@dataclass
class _Block:
    """Containers of one type, as they were."""

    variable: Key
    objects: list[Any]
    lengths: list[int]
    items: tuple[Any, ...]
    values: tuple[Any, ...] = ()  # of dicts

    def is_intact(self) -> bool:
        return (
            self.lengths == list(map(len, self.objects))
            and _identical(self.items, _flatten(self.objects))
            and (not self.values or _identical(self.values, _flatten(map(dict.values, self.objects))))
        )

    def states(self) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        """Each container with what its patcher would have captured."""
        items: Iterator[Any] = _flatten(zip(self.items, self.values, strict=True)) if self.values else iter(self.items)
        for obj, length in zip(self.objects, self.lengths, strict=True):
            yield obj, tuple(islice(items, 2 * length if self.values else length))


@dataclass
class _Stretch:
    """Part of one long list, as it was."""

    block: _Block
    start: int

    def is_intact(self) -> bool:
        (now,), old, part = self.block.objects, self.block.items, slice(self.start, self.start + _BLOCK)
        return len(now) == len(old) and _identical(old[part], now[part])


class Bulk:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._tuples: list[list[Any]] = []  # kept alive, so that nothing else gets their addresses
        # A byte for every 32 of memory, which no two containers share. A set of ids would take ten times as much.
        self._marks: dict[int, bytearray] = defaultdict(functools.partial(bytearray, 2**15))
        self._copied = 0
        # Surrounds the forks that compare. A process that comes and goes upsets a reading of shared pages.
        self.unmetered: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
        self._holds_others = False

    def __contains__(self, obj: object) -> bool:
        return type(obj) in KINDS and self._is_marked(id(obj))

    def at(self, address: int) -> Any:
        if not self._is_marked(address):
            raise LookupError("it names an object of another kernel")
        return ctypes.cast(address, ctypes.py_object).value

    def add(self, variable: Key, root: Any, apart: dict[str, Any]) -> list[Any]:
        """Take in a container and those within it, but for `apart`. Returns the other objects met."""
        others: list[Any] = []
        pending = [self._unmarked([root])]
        while pending:
            objects = pending.pop()
            for column in self._note(variable, objects) if objects else ():
                for start in range(0, len(column), 16 * _BLOCK):
                    part = column[start : start + 16 * _BLOCK]
                    for cls in sorted((classes := set(map(type, part))) - ATOMS, key=id):
                        found = part if len(classes) == 1 else [each for each in part if type(each) is cls]
                        if cls not in KINDS:
                            others += found
                            continue
                        if cls is dict and any(map(operator.is_, found, repeat(apart))):
                            found = [each for each in found if each is not apart]
                        pending += _in_blocks(self._unmarked(found))
        self._holds_others |= bool(others)
        return others

    def changes(self, is_stale: Callable[[Any], bool] | None) -> Iterator[tuple[Any, ...]]:
        """`is_stale` tells of contents that must be sent although they are the same."""
        for block in self._blocks if is_stale and self._holds_others else self._altered():
            now = ((obj, old, nested.contents(obj)) for obj, old in block.states())
            if states := [(obj, new) for obj, old, new in now if not same(old, new) or (is_stale and is_stale(new))]:
                yield "contents", block.variable, states

    def rewind(self) -> None:
        for block in self._blocks:
            if not block.is_intact():
                put(block.states())

    def _is_marked(self, address: int) -> bool:
        page = self._marks.get(address >> 20)
        return page is not None and page[address >> 5 & 0x7FFF] == 1

    def _unmarked(self, objects: Iterable[Any]) -> list[Any]:
        fresh, page, start = [], bytearray(), 0
        for obj in objects:
            offset = id(obj) - start
            if not 0 <= offset < 0x100000:  # most lie next to the one before
                page, start, offset = self._marks[id(obj) >> 20], id(obj) >> 20 << 20, id(obj) & 0xFFFFF
            if not page[offset >> 5]:
                page[offset >> 5] = 1
                fresh.append(obj)
        return fresh

    def _note(self, variable: Key, objects: list[Any]) -> tuple[tuple[Any, ...], ...]:
        """Returns what they hold."""
        cls, items = type(objects[0]), tuple(objects[0] if len(objects) == 1 else _flatten(objects))
        if cls is tuple:
            self._tuples.append(objects)
            return (items,)
        values = tuple(_flatten(map(dict.values, objects))) if cls is dict else ()
        last = self._blocks[-1].items if self._blocks else ()
        repeats = _identical(last, items)  # the rows of a table have the same keys
        lengths = self._blocks[-1].lengths if repeats and self._blocks else []
        lengths = lengths if lengths == (now := list(map(len, objects))) else now
        self._blocks.append(_Block(variable, objects, lengths, last if repeats else items, values))
        return (values,) if repeats else (items, values)

    def _altered(self) -> Iterable[_Block]:
        """Reading an object writes to its reference count, so a fork that read them all would hold a copy of them all.

        Beyond an allowance, forks of this process read them instead, and each takes its copies with it as it ends.
        """
        parts = [part for block in self._blocks for part in _parts(block)]
        before = _page_faults()
        intact = _check(parts, _COPIED_PAGES // 2 - self._copied)
        self._copied += _page_faults() - before
        with self.unmetered() if len(intact) < len(parts) else contextlib.nullcontext():
            while rest := parts[len(intact) :]:
                some = functools.partial(_check, rest, _COPIED_PAGES)
                intact += in_a_fork("comparing containers", some) or _check(rest, 2**62)
        altered = compress(parts, map(operator.not_, intact))
        blocks = (part.block if isinstance(part, _Stretch) else part for part in altered)
        return {id(block): block for block in blocks}.values()


def put(states: Iterable[tuple[Any, tuple[Any, ...]]]) -> None:
    for obj, state in states:
        nested.refill(obj, state)


def _identical(old: tuple[Any, ...], new: Iterable[Any]) -> bool:
    return _addresses(old) == _addresses(tuple(new))


def _addresses(items: tuple[Any, ...]) -> bytes:
    """Of its items, straight from its memory: several times as fast as `is` on each."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def _in_blocks(objects: list[Any]) -> list[list[Any]]:
    """A long container gets a block of its own."""
    long = []
    if max(map(len, objects), default=0) > 16 * _BLOCK:
        long = [[each] for each in objects if len(each) > 16 * _BLOCK]
        objects = [each for each in objects if len(each) <= 16 * _BLOCK]
    return long + [objects[start : start + _BLOCK] for start in range(0, len(objects), _BLOCK)]


def _parts(block: _Block) -> list[_Block | _Stretch]:
    if len(block.objects) == 1 and type(block.objects[0]) is list and block.items:
        return [_Stretch(block, start) for start in range(0, len(block.items), _BLOCK)]
    return [block]


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _check(parts: list[_Block | _Stretch], pages: int) -> list[bool]:
    """Which of the first parts are intact: of as many as can be read with so many page faults."""
    intact, limit = [], _page_faults() + pages
    for part in parts:
        if _page_faults() >= limit:
            break
        intact.append(part.is_intact())
    return intact

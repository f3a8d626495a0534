"""Very many small pictures or arrays. They go into the table as any object does, but are read by a Packer.

Pickling one to list it, and twice more to compare it, takes several times as long.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from colabguard.state import registry, texts
from colabguard.state.adapters import Packer

MANY = 200  # of one class, after which the rest are packed


class Chooser:
    """Decides which of the inputs are packed. With a writer, it also sends them."""

    def __init__(self, writer: texts.Writer | None) -> None:
        self.writer = writer
        self.packer_for, self._span_for = registry.adapters().packers.lookup(), registry.adapters().spans.lookup()
        self.chosen: dict[int, int] = {}  # the persistent id of each, by its id
        self.kinds: dict[tuple[str, str], int] = {}  # the classes, numbered from 1
        self._counts: Counter[type] = Counter()
        self._lone: set[int] = set()

    def look_at(self, items: list[Any]) -> None:
        """Note those that only this list holds. Nothing else can share their memory."""
        if self.packer_for(type(items[0])) and self._span_for(type(items[0])):
            (alone,) = map(sys.getrefcount, [object()])
            self._lone.update(id(items[at]) for at, count in enumerate(map(sys.getrefcount, items)) if count == alone)

    def refer(self, obj: Any, packer: Packer) -> int | None:
        """The persistent id of an object that is met for the first time, or None if it is to be pickled."""
        cls = type(obj)
        if self._counts[cls] < MANY:
            self._counts[cls] += 1
            return None
        if self._span_for(cls) and id(obj) not in self._lone:
            return None
        if not self.writer:
            return self.chosen.setdefault(id(obj), 0) if packer.fits(obj) else None
        if (data := packer.pack(obj)) is not None:
            kind = self.kinds.setdefault((cls.__module__, cls.__qualname__), len(self.kinds) + 1)
            return self.chosen.setdefault(id(obj), self.writer.add_packed(data, kind))
        return None


def unpackers(kinds: list[list[str]], noted: dict[int, int]) -> Callable[[int], Callable[[Any], Any]]:
    """What reads each kind. It also notes what each object was, by its id, which saves packing it once more."""

    @functools.cache
    def find(kind: int) -> Callable[[Any], Any]:
        module, name = kinds[kind - 1]
        packer = registry.adapters().packers.lookup()(getattr(importlib.import_module(module), name))

        def unpack(data: Any) -> Any:
            obj = packer.unpack(data)
            noted[id(obj)] = _noted(data)
            return obj

        return unpack

    return find


class Packed:
    """In the cell's process: what the packed objects of the table were."""

    def __init__(self, table: list[Any], positions: list[int], noted: dict[int, int]) -> None:
        self._table, self._positions = table, positions
        self._packer_for = registry.adapters().packers.lookup()
        self._hashes = (
            [noted.pop(id(table[each])) for each in positions] if noted else [_noted(data) for _, data in self.all()]
        )

    def all(self) -> Iterator[tuple[int, bytes | None]]:
        table, packer_for = self._table, self._packer_for
        for position in self._positions:
            packer = packer_for(type(table[position]))
            yield position, packer and packer.pack(table[position])

    def changed(self) -> Iterator[tuple[int, bytes | None]]:
        """With None for one that no longer packs, or whose memory cannot take what it holds now."""
        span_for = registry.adapters().spans.lookup()
        for (position, data), old in zip(self.all(), self._hashes, strict=True):
            if data is None or (new := _noted(data)) != old:
                is_resized = data and span_for(type(self._table[position])) and new >> 64 != old >> 64
                yield position, None if is_resized else data


def _noted(data: bytes | None) -> int:
    return len(data) << 64 | xxhash.xxh3_64_intdigest(data) if data else 0

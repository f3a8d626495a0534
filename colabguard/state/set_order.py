"""A set that is filled again may iterate in another order, which depends on its past. This restores the order.

A set iterates over the slots of its table. The sender notes the hash in each slot, and the receiver moves the entries
of its own set to the same slots. That needs equal hashes: any other set is left as it is.
"""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from colabguard.state.memory import memory_at

KINDS = (set, frozenset)
_REMOVED = -1  # the hash in a slot whose entry was removed; no object has it
_SMALL = 8  # so many slots lie within the set itself

Layout = tuple[bytes, bytes]  # for each slot: its hash, and whether it was ever filled


class _Set(ctypes.Structure):
    _fields_ = [
        ("head", ctypes.c_char * object.__basicsize__),
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")),
        ("small", ctypes.c_ssize_t * (2 * _SMALL)),
    ]


def layouts(sets: Iterable[Any]) -> list[tuple[Any, Layout]]:
    """Each set that has an order, with what `restore` needs."""
    return [(each, _layout(each)) for each in sets if len(each) > 1] if _is_understood() else []


def restore(noted: Iterable[tuple[Any, Layout]]) -> None:
    for items, layout in noted if _is_understood() else ():
        if issubclass(type(items), KINDS) and _layout(items) != layout:
            _arrange(items, *layout)


def _slots(items: Any) -> Any:
    """The address of an object and its hash take turns."""
    raw = _Set.from_address(id(items))
    return memory_at(raw.table, 16 * (raw.mask + 1)).cast("q")


def _layout(items: Any) -> Layout:
    slots = _slots(items)
    return slots[1::2].tobytes(), bytes(map(bool, slots[::2]))


def _arrange(items: Any, hashes: bytes, filled: bytes) -> None:
    slots, by_hash = _slots(items), defaultdict(list)
    before = slots.tobytes()
    for address, hashed in zip(slots[::2], slots[1::2], strict=True):
        if address and hashed != _REMOVED:
            by_hash[hashed].append(address)
    removed = ctypes.c_ssize_t.in_dll(ctypes.pythonapi, "_PySet_Dummy").value
    table = array.array("q", bytes(16 * len(filled)))
    for slot, hashed in itertools.compress(enumerate(memoryview(hashes).cast("q")), filled):
        if hashed != _REMOVED and not by_hash[hashed]:
            return
        table[2 * slot], table[2 * slot + 1] = removed if hashed == _REMOVED else by_hash[hashed].pop(0), hashed
    if any(by_hash.values()) or _slots(items).tobytes() != before:
        return
    raw = _Set.from_address(id(items))
    small, old = ctypes.addressof(raw.small), raw.table
    if new := old if len(filled) == raw.mask + 1 else small if len(filled) == _SMALL else _allocate(16 * len(filled)):
        memory_at(new, 16 * len(filled))[:] = memoryview(table).cast("B")
        raw.table, raw.mask, raw.fill = new, len(filled) - 1, sum(filled)
        if old not in (new, small):
            _free(old)


_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))


@functools.cache
def _is_understood() -> bool:
    """True if this Python lays a set out as `_Set` says."""
    known = {1, 3}
    known.remove(1)
    raw = _Set.from_address(id(known))
    if (raw.fill, raw.used, raw.mask, raw.table) != (2, 1, _SMALL - 1, ctypes.addressof(raw.small)):
        return False
    has_dummy = hasattr(ctypes.pythonapi, "_PySet_Dummy") and ctypes.sizeof(ctypes.c_ssize_t) == 8
    return has_dummy and (raw.small[3], raw.small[6], raw.small[7]) == (_REMOVED, id(*known), 3)

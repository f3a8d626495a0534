"""A watchdog's kill has no failed allocation to read, but the allocation that caused it shows in the process's map."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from colabguard.system.procfs import read, statm

_LARGE = 2**24
_MAPPING = re.compile(
    rb"^(\w+)-\w+ rw-[ps] \w+ (?:00:00 0 +(?:\[heap\])?|\S+ \d+ +/dev/shm/.*)\n"
    rb"Size: +(\d+) kB\n(?:\w+: .*\n){0,10}?Private_Dirty: +(\d+)",
    re.MULTILINE,
)


def mappings(pid: int) -> dict[bytes, tuple[int, int]]:
    """The size of each anonymous mapping and how much of it has been written, by address."""
    found = _MAPPING.findall(read(f"/proc/{pid}/smaps"))
    return {address: (int(size) * 1024, int(dirty) * 1024) for address, size, dirty in found}


def filling(before: dict[bytes, tuple[int, int]], after: dict[bytes, tuple[int, int]]) -> tuple[int, int]:
    """The size of the mapping that was being filled between two readings, and how much of it was untouched."""
    grown = [(after[key][1] - dirty, size, size - dirty) for key, (size, dirty) in before.items() if key in after]
    growth, size, untouched = max(grown, default=(0, 0, 0))
    return (size, untouched) if growth >= 2**18 and untouched >= 2**22 else (0, 0)


@dataclass
class _Process:
    reserved: int
    written: int
    size: int = 0  # of its latest large allocation
    untouched: int = 0
    filling: bool = False


class Ledger:
    """The same from cheap counters at each poll, for a process that is gone before its map is read, or the kernel."""

    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}

    def update(self, pids: Iterable[int]) -> None:
        before, self._processes = self._processes, {}
        for pid in pids:
            if (sizes := statm(pid)).data:
                self._processes[pid] = _after(before.get(pid), sizes.data, sizes.resident - sizes.shared)
            elif pid in before:
                self._processes[pid] = before[pid]

    def filling(self) -> tuple[int, int]:
        found = ((each.size, each.untouched) for each in self._processes.values() if each.filling)
        return max(found, default=(0, 0))


def _after(last: _Process | None, reserved: int, written: int) -> _Process:
    if last is None:
        return _Process(reserved, written)
    asked, wrote = reserved - last.reserved, written - last.written
    if asked - wrote >= _LARGE:
        return _Process(reserved, written, max(asked, asked - wrote), asked - wrote, True)
    untouched = max(last.untouched + asked - wrote, 0)
    # Threads' stacks and arenas stay untouched while other memory grows.
    filling = asked < wrote / 2 if wrote > 0 else last.filling
    return _Process(reserved, written, last.size * bool(untouched), untouched, filling and untouched >= 2**22)

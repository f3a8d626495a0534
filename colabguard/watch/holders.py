"""Which pool each process works for, and which pipelines are being read."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from colabguard.records import events
from colabguard.records.holders import Holders, Pool, Workers
from colabguard.records.remedies import FewerJobs
from colabguard.system import procfs

_LATEST = 16  # of a pool's workers; a loop may have opened it thousands of times


class Roster:
    def __init__(self) -> None:
        self._pools: dict[int, Pool] = {}
        self._reading: dict[tuple[int, int], tuple[events.Reading, int]] = {}  # with the steps before it

    def take(self, pid: int, event: events.Employed | events.Reading, steps: int) -> None:
        if isinstance(event, events.Employed):
            self._pools |= dict.fromkeys(event.pids, event.pool)
        elif event.buffers:
            self._reading[pid, event.number] = event, steps
        else:
            self._reading.pop((pid, event.number), None)

    def is_working(self, timer: str) -> bool:
        """True if a worker is busy in the pool whose change has that timer."""
        pids = (pid for pid, pool in reversed(self._pools.items()) if FewerJobs.timer(pool.name, pool.place) == timer)
        return any((status := procfs.stat(pid)) and status.working for pid in itertools.islice(pids, _LATEST))

    def holders(self, private: Mapping[int, int], steps: int) -> Holders:
        """`private` is each live process's own RAM. What a fork shares with its parent would stay without it."""
        by_pool: dict[Pool, dict[int, int]] = {}
        parents = {pid: each.parent for pid in private if self._pools and (each := procfs.stat(pid))}
        for pid in parents:
            if worker := self._outermost_worker(pid, parents):
                sizes = by_pool.setdefault(self._pools[worker], {})
                sizes[worker] = sizes.get(worker, 0) + private[pid]
        pools = tuple(Workers(pool, tuple(sizes.values())) for pool, sizes in by_pool.items())
        reading = [(pid, *each) for (pid, _), each in self._reading.items() if pid in private]
        if not reading:
            return Holders(pools)
        pid, first, before = reading[0]
        buffers = dict.fromkeys(buffer for _, event, _ in reading for buffer in event.buffers)
        return Holders(pools, tuple(buffers), max(procfs.anonymous(pid) - first.resident, 0), steps - before)

    def _outermost_worker(self, pid: int, parents: Mapping[int, int]) -> int | None:
        found = None
        while pid in parents:
            found, pid = pid if pid in self._pools else found, parents[pid]
        return found

"""The machine and its recent runs, read again and again for as long as someone looks.

A timer on the kernel's own event loop does it. A thread could hold a lock at the moment of a fork, and would take
time from a running cell.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from IPython.core.getipython import get_ipython

from colabguard.records.machine import Runtime
from colabguard.records.run import RunRecord, Status
from colabguard.storage import runs
from colabguard.system import faults
from colabguard.system.profiler import profile

RUNS = 10
EVERY, SLOWEST = 2.0, 30.0  # seconds
SHARE = 0.02  # of the kernel's idle time, at most: a GPU's driver can be slow to answer


@dataclass(frozen=True)
class Reading:
    runtime: Runtime
    runs: list[RunRecord]  # newest first


class Feed:
    """One timer for all listeners, so that dashboards which a front end dropped in silence do not add up."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[Reading], None]] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._known: dict[tuple[str, int], RunRecord | None] = {}
        self._pause = EVERY

    def read(self) -> Reading:
        began = time.monotonic()
        runtime = profile()
        self._pause = min(max((time.monotonic() - began) / SHARE, EVERY), SLOWEST)
        return Reading(runtime, self._recent())

    def add(self, listener: Callable[[Reading], None]) -> None:
        """From any thread, once it has been called from a cell."""
        if listener not in self._listeners:
            self._listeners.append(listener)
        with contextlib.suppress(RuntimeError):  # outside a kernel there is no loop, and no browser to tell
            if self._loop is None or self._loop.is_closed():
                self._loop, self._timer = asyncio.get_running_loop(), None
            self._loop.call_soon_threadsafe(self._schedule)

    def remove(self, listener: Callable[[Reading], None]) -> None:
        with contextlib.suppress(ValueError):
            self._listeners.remove(listener)

    def _schedule(self) -> None:
        if self._listeners and self._loop and not self._timer:
            self._timer = self._loop.call_later(self._pause, self._tick)

    def _tick(self) -> None:
        self._timer = None
        if self._listeners and not _in_cell():
            # The loop would log an error into some cell's output, at every turn. Refresh shows it.
            with contextlib.suppress(OSError, *faults.OF_VALUES):
                reading = self.read()
                for listener in list(self._listeners):
                    listener(reading)
        self._schedule()

    def _recent(self) -> list[RunRecord]:
        """A record is parsed once, unless its run goes on: that kernel may have died without writing again."""
        known: dict[tuple[str, int], RunRecord | None] = {}
        found: list[RunRecord] = []
        for key in runs.written():
            run = self._known.get(key)
            if key not in self._known or (run and run.status == Status.RUNNING):
                run = runs.read(key[0])
            known[key] = run
            found += [run] if run else []
            if len(found) == RUNS:
                break
        self._known = known
        return found


def _in_cell() -> bool:
    """The loop also turns while a cell awaits, and whatever is sent then counts as that cell's."""
    shell = get_ipython()
    return shell is not None and shell.displayhook.exec_result is not None

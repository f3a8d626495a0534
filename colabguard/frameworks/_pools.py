"""What pools of processes share: they say who works for them, and may start fewer workers than written."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import FrameType
from typing import Any

from colabguard.frameworks import _draws
from colabguard.knobs import sinks
from colabguard.probe import Probe
from colabguard.records import Change, Fidelity, events
from colabguard.records.holders import Pool
from colabguard.records.remedies import FewerJobs
from colabguard.system import places

_ARGUMENTS = {"datasets": "num_proc", "joblib": "n_jobs"}  # of libraries that open a pool for their caller
_by_queue: weakref.WeakKeyDictionary[Any, Pool] = weakref.WeakKeyDictionary()


def opened(name: str, size: int, least: int = 1) -> Pool:
    """The pool that the user's current call asks for."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not places.is_users(frame.f_code.co_filename):
        name = _ARGUMENTS.get(str(frame.f_globals.get("__name__")).partition(".")[0], name)
        frame = frame.f_back
    return Pool(name, sinks.here(), size, least)


def allowed(pool: Pool, probe: Probe, queue: Any = None) -> int:
    """How many workers it may have. Fewer than written are reported. Forked ones take their jobs from `queue`."""
    remedy = next((each for each in probe.plan.of(FewerJobs) if each.covers(pool) and each.most < pool.size), None)
    if remedy is None:
        return pool.size
    why = "the same jobs run, fewer at a time"
    change = Change(pool.name, pool.place, pool.size, max(remedy.most, 1), Fidelity.EQUIVALENT, why, saves=remedy.saves)
    probe.changed(change := replace(change, timer=FewerJobs.timer(pool.name, pool.place)))
    if queue is not None:
        why = "jobs draw other random numbers, since they draw from their worker's generator without seeding it"
        _draws.watch(queue, probe, replace(change, fidelity=Fidelity.CHANGED, reason=why))
    return max(remedy.most, pool.least)


def enrol(queue: Any, pool: Pool, probe: Probe, running: Iterable[int] = ()) -> None:
    """The processes that take their jobs from this queue work for the pool."""
    _by_queue[queue] = pool
    if pids := tuple(running):
        probe.tell(events.Employed(pool, pids))


def watch_starts(probe: Probe, module: Any) -> None:
    """Every kind of pool gives a worker its queue as the first argument, and may start one at any time."""

    def start(original: Callable[[Any], None], process: Any) -> None:
        arguments = getattr(process, "_args", ())
        pool = next((pool for queue, pool in list(_by_queue.items()) if arguments and arguments[0] is queue), None)
        original(process)
        if pool:
            probe.tell(events.Employed(pool, (process.pid,)))

    probe.wrap(module.BaseProcess, "start", start)
    probe.on_close(_by_queue.clear)

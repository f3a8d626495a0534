"""multiprocessing.Pool: fewer processes work through the same chunks."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from colabguard.frameworks import _pools
from colabguard.probe import Probe
from colabguard.records.remedies import FewerJobs

CHUNKS_PER_WORKER = 4  # as Pool.map divides its work
PATIENCE = 5.0  # seconds for a pool to end after its workers were killed


def instrument(probe: Probe, package: str = "multiprocessing") -> None:
    probe.when_imported(f"{package}.process", functools.partial(_pools.watch_starts, probe))
    probe.when_imported(f"{package}.pool", functools.partial(_instrument, probe))


def _instrument(probe: Probe, module: Any) -> None:
    written: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    opened: weakref.WeakSet[Any] = weakref.WeakSet()

    def populate(original: Callable[[Any], None], pool: Any) -> None:
        """The constructor calls this, and then tells the thread that replaces workers how many to keep."""
        if isinstance(pool, module.ThreadPool):
            original(pool)
            return
        asked = _pools.opened("Pool(processes=)", pool._processes)
        _pools.enrol(pool._inqueue, asked, probe)
        if (size := _pools.allowed(asked, probe, pool._inqueue)) < asked.size:
            written[pool], pool._processes = asked.size, size
        original(pool)
        opened.add(pool)

    def construct(original: Callable[..., None], pool: Any, /, *args: Any, **kwargs: Any) -> None:
        original(pool, *args, **kwargs)
        pool._processes = written.get(pool, pool._processes)  # people divide their work by it

    def divide(
        original: Any, pool: Any, func: Any, jobs: Any, mapper: Any, chunksize: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if chunksize is None and pool in written:
            jobs = jobs if hasattr(jobs, "__len__") else list(jobs)
            chunksize = -(-len(jobs) // (CHUNKS_PER_WORKER * written[pool]))
        return original(pool, func, jobs, mapper, chunksize, *args, **kwargs)

    def terminate(original: Callable[[Any], None], pool: Any) -> None:
        if probe.struck and pool in opened:
            return _end(pool, original, module.TERMINATE)
        return original(pool)

    def end_the_killed() -> None:
        """In the kernel, a pool would replace them and go on with the failed attempt's jobs."""
        for pool in list(opened) if probe.struck else ():
            _end(pool, module.Pool.terminate, module.TERMINATE)

    probe.on_close(end_the_killed)
    probe.wrap(module.Pool, "_repopulate_pool", populate)
    probe.wrap(module.Pool, "terminate", terminate)
    if probe.plan.of(FewerJobs):
        probe.wrap(module.Pool, "__init__", construct)
        probe.wrap(module.Pool, "_map_async", divide)


def _end(pool: Any, terminate: Callable[[Any], None], ending: str) -> None:
    """A killed worker may hold a queue's lock, or have left half a message, and terminate() would wait for ever."""
    if not (hasattr(pool, "_terminate") and pool._terminate.still_active()):  # half built, or ended already
        return
    pool._worker_handler._state = ending
    pool._change_notifier.put(None)
    for worker in list(pool._pool):
        worker.kill()
        worker.join(PATIENCE)
    for lock in (pool._inqueue._rlock, pool._outqueue._wlock):
        with contextlib.suppress(ValueError):  # it was free
            lock.release()
    thread = threading.Thread(target=terminate, args=(pool,), daemon=True)
    thread.start()
    thread.join(PATIENCE)

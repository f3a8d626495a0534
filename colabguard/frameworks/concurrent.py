"""concurrent.futures.ProcessPoolExecutor: it keeps its max_workers, and starts fewer."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from colabguard.frameworks import _pools
from colabguard.probe import Probe
from colabguard.records.remedies import FewerJobs


def instrument(probe: Probe) -> None:
    probe.when_imported("concurrent.futures.process", functools.partial(_instrument, probe))


def _instrument(probe: Probe, module: Any) -> None:
    most: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def submit(original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Workers start with the first job, so an executor from an earlier cell counts too."""
        if executor not in most and (queue := executor._call_queue) is not None:
            pool = _pools.opened("ProcessPoolExecutor(max_workers=)", executor._max_workers)
            _pools.enrol(queue, pool, probe)
            most[executor] = pool.size if executor._processes else _pools.allowed(pool, probe, queue)
        return original(executor, *args, **kwargs)

    def spawn(original: Callable[[Any], None], executor: Any) -> None:
        if len(executor._processes) < most.get(executor, executor._max_workers):
            original(executor)

    if probe.plan.of(FewerJobs):
        probe.wrap(module.ProcessPoolExecutor, "_spawn_process", spawn)
    probe.wrap(module.ProcessPoolExecutor, "submit", submit)

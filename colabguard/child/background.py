"""A finished cell's servers and threads go on, and its idle pools do not."""

from __future__ import annotations

import contextlib
import os
import signal
import sys

from colabguard.system import faults

_POOL_WORKERS = ("PoolWorker", "LokyProcess", "ForkProcess", "SpawnProcess", "ForkServerProcess")


def end_pools() -> None:
    """Idle pool workers would wait for ever for a parent that is gone."""
    executor = getattr(sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None)
    with contextlib.suppress(OSError, *faults.OF_VALUES):  # joblib's way also removes its temporary folders
        executor.terminate(kill_workers=True)  # type: ignore[union-attr]
    if util := sys.modules.get("multiprocessing.util"):
        for finalizer in list(util._finalizer_registry.values()):
            if getattr(finalizer._callback, "__qualname__", "") == "SemLock._cleanup":
                with contextlib.suppress(OSError):  # or the resource tracker would warn of a leak
                    finalizer()
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        for process in list(multiprocessing._children):
            if process._parent_pid == os.getpid() and any(name in process.name for name in _POOL_WORKERS):
                with contextlib.suppress(OSError):
                    os.kill(process.pid, signal.SIGKILL)

"""A finished cell's servers and threads go on, and its idle pools do not."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
import traceback

from colabguard.system import faults, places, threads

PATIENCE = 10.0  # seconds for the threads that the cell leaves at work

_POOL_WORKERS = ("PoolWorker", "LokyProcess", "ForkProcess", "SpawnProcess", "ForkServerProcess")


def await_threads() -> None:
    """Give the threads that run the user's code time to finish, as Python does as it exits. Daemons get none."""
    deadline = time.monotonic() + PATIENCE
    while any(not thread.daemon for thread in at_work()) and time.monotonic() < deadline:
        time.sleep(0.02)


def at_work() -> list[threading.Thread]:
    """The threads that run the user's code or are about to, and those of a pool that has jobs."""
    frames, found = sys._current_frames(), []
    queues = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {})
    for thread in threads.foreign_threads():
        target = getattr(thread, "function" if isinstance(thread, threading.Timer) else "_target", None)
        codes = [getattr(each, "__code__", None) for each in (target, type(thread).run)]
        codes += (
            (frame.f_code for frame, _ in traceback.walk_stack(frames[thread.ident])) if thread.ident in frames else ()
        )
        has_jobs = thread in queues and (
            not queues[thread].empty() or codes[2:3] != codes[:1]
        )  # idle, it is in its loop
        if has_jobs or any(code and places.is_users(code.co_filename) for code in codes):
            found.append(thread)
    return found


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

"""What a finished cell leaves running: its servers and threads go on, and its idle pools do not."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading

from colabguard import places
from colabguard.process.threads import foreign_threads

_POOL_WORKERS = ("PoolWorker", "LokyProcess", "ForkProcess", "SpawnProcess", "ForkServerProcess")
_SERVING = {"serve_forever", "run_forever", "run_simple"}


def is_serving() -> bool:
    """True while a thread runs the user's code, or a server's loop."""
    frames = sys._current_frames()
    for thread in foreign_threads():
        if isinstance(thread, threading.Timer) or thread in foreign_threads(users_only=True):
            return True
        frame = frames.get(thread.ident or 0)
        while frame:
            # Libraries keep event loops for their own clients, which need not outlive the cell.
            if places.is_users(frame.f_code.co_filename) or (frame.f_code.co_name in _SERVING and _listens()):
                return True
            frame = frame.f_back
    return False


def _listens() -> bool:
    import psutil

    def ports(process: psutil.Process) -> set[object]:
        connections = getattr(process, "net_connections", None) or process.connections
        return {each.laddr for each in connections() if each.status == psutil.CONN_LISTEN}

    own = psutil.Process()
    # A fork also holds the kernel's sockets. The keeper stands between the two.
    return bool(ports(own).difference(*map(ports, own.parents()[1:2])))


def end_pools() -> None:
    """Idle pool workers would wait for ever for a parent that is gone."""
    executor = getattr(sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None)
    with contextlib.suppress(Exception):  # joblib's way also removes its temporary folders
        executor.terminate(kill_workers=True)  # type: ignore[union-attr]
    if util := sys.modules.get("multiprocessing.util"):
        for finalizer in list(util._finalizer_registry.values()):
            if getattr(finalizer._callback, "__qualname__", "") == "SemLock._cleanup":
                with contextlib.suppress(Exception):  # or the resource tracker would warn of a leak
                    finalizer()
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        for process in list(multiprocessing._children):
            if process._parent_pid == os.getpid() and any(name in process.name for name in _POOL_WORKERS):
                with contextlib.suppress(Exception):
                    os.kill(process.pid, signal.SIGKILL)

"""Side work in a fork, which can change nothing in this process and is killed if it hangs or takes too long."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import pickle
import resource
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

from colabguard.system import faults
from colabguard.system.procfs import number, read, stat

T = TypeVar("T")

_PATIENCE = 3  # seconds in which it does no work at all, as when it has inherited a held lock


def in_a_fork(doing: str, work: Callable[[], T], *, room: int = 0, seconds: float = 120) -> T | None:
    """The result of `work`, or None if it failed or ran out of time. With `room`, it can add only so many bytes."""
    ours, theirs = os.pipe()
    with open(ours, "rb") as answer, open(theirs, "wb") as reply:
        try:
            pid = _fork()
        except OSError as error:
            faults.record(doing, error)
            return None
        if not pid:
            try:
                with faults.tolerated(doing):
                    _prepare(room)
                    pickle.dump(work(), reply)
                    reply.flush()
            finally:
                os._exit(0)
        try:
            reply.close()
            _await_answer(pid, ours, time.monotonic() + seconds)
            return pickle.load(answer)
        except (EOFError, pickle.UnpicklingError, TimeoutError) as error:
            faults.record(doing, error)
            return None
        finally:
            with contextlib.suppress(OSError):  # the cell may have the system reap its children
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _await_answer(pid: int, pipe: int, deadline: float) -> None:
    waiting, before = select.poll(), None
    waiting.register(pipe)
    while not waiting.poll(1000 * max(min(_PATIENCE, deadline - time.monotonic()), 0)):
        status = stat(pid)
        if not status or (not status.working and status.seconds == before) or time.monotonic() >= deadline:
            raise TimeoutError
        before = status.seconds


def _fork() -> int:
    """Fork in silence. Python, JAX and tokenizers each warn of a fork, and the user did not ask for this one."""
    was_set = "TOKENIZERS_PARALLELISM" in os.environ
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return os.fork()
    finally:
        if not was_set:
            del os.environ["TOKENIZERS_PARALLELISM"]


def _prepare(room: int) -> None:
    gc.freeze()  # a collection would copy every page that it shares with its parent
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    sys.stdout = sys.stderr = io.StringIO()
    if room:
        mapped = 1024 * (number(read("/proc/self/status"), b"VmData:") or 0)
        resource.setrlimit(resource.RLIMIT_DATA, (mapped + room,) * 2)

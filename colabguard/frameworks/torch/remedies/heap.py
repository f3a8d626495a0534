"""Give back the memory that glibc keeps after tensors are freed."""

from __future__ import annotations

import ctypes
import os

from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from colabguard.probe import Probe
from colabguard.records.remedies import ReturnFreed
from colabguard.system.memory import trim_heap
from colabguard.system.procfs import statm

_SLACK = 1.25
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_LEARNED = 32 << 20  # where glibc's own threshold ends up in a process that trains


class Heap:
    """Keeps the process as small as its tensors while a batch runs in parts.

    Small results pin the space between them, so glibc keeps much of what every earlier part freed.
    Giving it all back after each part makes the next one fault every page in again, which nearly doubles the time.
    So it is given back only when it is clearly more than one part needs.
    """

    def __init__(self) -> None:
        self._floor = 0  # the size after the last trim
        self._need = 0  # the most that one part added to that
        self._measuring = False

    def before_part(self, follows_part: bool) -> None:
        size = statm().resident
        if self._measuring and follows_part:
            self._need = max(self._need, size - self._floor)
        self._floor = min(self._floor, size)
        self._measuring = size > self._floor + _SLACK * self._need
        if self._measuring:
            trim_heap()
            self._floor = statm().resident


class _Statistics(ctypes.Structure):
    _fields_ = (("earlier", ctypes.c_size_t * 8), ("fordblks", ctypes.c_size_t), ("keepcost", ctypes.c_size_t))


def spare() -> int:
    """Bytes that are free inside the heap; 0 before glibc 2.33."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return 0
    mallinfo.restype = _Statistics
    return int(mallinfo().fordblks)


def fix_threshold(threshold: int = ReturnFreed.THRESHOLD) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, threshold)
    libc.mallopt(_TRIM_THRESHOLD, 2 * threshold)
    trim_heap()


def instrument(probe: Probe) -> None:
    fix_threshold()
    probe.on_close(lambda: fix_threshold(_LEARNED))  # glibc cannot be told to learn it again
    reason = "freed memory goes back at once, which takes some time"
    edit = f"call ctypes.CDLL(None).mallopt({_MMAP_THRESHOLD}, {ReturnFreed.THRESHOLD}) first"
    what, charged = "the heap keeps no large blocks", os.times().system
    probe.changed(probe.plan.of(ReturnFreed)[-1].applied(what, reason, edit, timer=ReturnFreed.timer()))

    def charge(*_: object) -> None:
        """Count the system's time, most of which goes to mapping the pages again."""
        nonlocal charged
        if not is_compiling():
            before, charged = charged, os.times().system
            probe.spent(ReturnFreed.timer(), charged - before)

    probe.on_close(register_optimizer_step_post_hook(charge).remove)
    probe.on_close(charge)

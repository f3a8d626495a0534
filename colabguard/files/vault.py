"""Keeps the old contents of files, where that is cheap, and for as long as a retry could need them.

A file that is removed or replaced gets a second name here, which copies nothing. Any other is copied, within a budget
that starts afresh at each mark.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

from colabguard.files import contents
from colabguard.files.log import Count, Log
from colabguard.records.units import GB, MB

DATABASE = ".sqlite"  # ends the name of a slot that SQLite wrote
SMALL = MB
LARGEST_EDITED = 64 * MB  # a larger file that is opened for changes in place is a dataset, and may well stay as it is
MOST_COPIES, MOST_COPIED = 1000, GB


class Vault:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._budget_of, self._copies, self._copied = -1, 0, 0
        self._passing: list[tuple[int, int, str, int]] = []

    @property
    def may_copy(self) -> bool:
        if self._budget_of != (marks := self._log.counts[Count.MARKS]):
            self._budget_of, self._copies, self._copied = marks, 0, 0
        return self._copies < MOST_COPIES

    def link(self, path: str, status: os.stat_result) -> str:
        """Keep it under a second name. Returns that slot, or nothing."""
        slot = self._new_slot()
        try:
            if not self._has_room(status):
                return ""
            os.link(path, self.path(slot), follow_symlinks=False)
        except OSError:
            return ""
        self._log.counts[Count.KEPT] += status.st_size
        return slot

    def copy(self, path: str, status: os.stat_result, most: int = MOST_COPIED, *, database: bool = False) -> str:
        """Keep a copy of it, if that takes at most `most` bytes. Returns its slot, or nothing."""
        # Some file systems count no blocks for a file that they have not fetched.
        is_local = status.st_dev == os.stat(self._log.vault).st_dev
        size = min(status.st_size, 512 * status.st_blocks) if is_local else status.st_size
        if not (self.may_copy and size <= min(most, MOST_COPIED - self._copied) and self._has_room(status)):
            return ""
        self._copies, self._copied = self._copies + 1, self._copied + size
        slot = self._new_slot() + DATABASE * database
        try:
            if os.path.islink(path):
                os.symlink(os.readlink(path), self.path(slot))
            else:
                (contents.copy_database if database else contents.copy)(path, self.path(slot))
        except OSError:
            self.drop(slot, 0)
            return ""
        self._log.counts[Count.KEPT] += size
        return slot

    def path(self, slot: str) -> str:
        return f"{self._log.vault}/{slot}"

    def drop(self, slot: str, size: int) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path(slot))
            self._log.counts[Count.KEPT] -= size

    def serves_only(self, slot: str, size: int, after: int, until: int) -> None:
        """Say that only the marks in this range need the slot, since an earlier entry covers the same file."""
        self._passing.append((after, until, slot, size))

    def prune(self, marks: Collection[int]) -> None:
        """Drop the slots that none of these marks needs."""
        passing, self._passing = self._passing, []
        for after, until, slot, size in passing:
            if any(after < mark <= until for mark in marks):
                self._passing.append((after, until, slot, size))
            else:
                self.drop(slot, size)

    def _has_room(self, status: os.stat_result) -> bool:
        """The user may be removing or rewriting a large file because the disk is nearly full."""
        return status.st_size <= SMALL or free_bytes(self._log.vault) > 2 * status.st_size

    def _new_slot(self) -> str:
        return f"{os.getpid()}-{time.monotonic_ns()}"


def free_bytes(path: str) -> int:
    disk = os.statvfs(path)
    return disk.f_bavail * disk.f_frsize


def make_room(log: Log) -> None:
    """Empty the vault when the disk is filling up. The run needs the room more than a retry that may never come."""
    if (kept := log.counts[Count.KEPT]) > SMALL and free_bytes(log.vault) < min(GB, 4 * kept):
        for slot in os.listdir(log.vault):
            Vault(log).drop(slot, 0)
        log.counts[Count.KEPT] = 0
        log.counts[Count.HAZARDS] += 1

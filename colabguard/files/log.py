"""The run's log of changes to files. Every process appends to it, before the change, so it outlasts a kill."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

FOLDER = "files"  # beside the attempts' folders

# Kinds of entries. A slot is a file in the vault that holds the old contents; without one, `other` is empty.
MADE = "made"
LINKED = "linked"  # as a second name of `other`
MADE_FOLDER = "made folder"
MOVED = "moved"  # to `other`
REMOVED = "removed"  # `other` is its slot
REMOVED_FOLDER = "removed folder"  # `other` is its mode
APPENDED = "appended"
OVERWRITTEN = "overwritten"  # `other` is its slot
EDITED = "edited"  # in place; `other` is its slot
NOT_DONE = "not done"  # the last move, removal or overwriting of this path did not happen
CLOSED = "closed"  # the writer is done, so any later change is someone else's
STAYS = "stays"  # a library's cache or download
PROGRAM = "program"  # `other` names the survey of what it changed
SENT = "sent"  # a row, to a tracker; `path` has its name, and on a second line the kind of row
MARK = "mark"  # `path` names the checkpoint, and `other` is its serial number
CALLED = "called"  # `path` is how the names of this call's checkpoints begin
LOOKED = "looked"  # for a checkpoint of its own; `other` is the process
FINISHED = "finished"  # the process `other` has ended well, or its statement has


class Entry(NamedTuple):
    kind: str
    path: str
    other: str = ""
    stamp: str = ""  # of the file, at that moment
    place: str = ""  # of the statement, where the change may prove impossible to take back


class Count(IntEnum):
    """Numbers that all processes of a run share."""

    MARKS = 0
    HAZARDS = 1  # changes that a retry had better not start before
    KEPT = 2  # bytes in the vault
    GAPS = 3  # entries that could not be written
    OVER = 4  # the run has ended


def stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def stamp_of(path: str) -> str:
    """Its size and time of change, or nothing if it is absent."""
    try:
        return stamp(os.lstat(path))
    except OSError:
        return ""


def size_in(stamp: str) -> int:
    return int(stamp.partition(" ")[0])


def encode(entries: Iterable[tuple[str, ...]]) -> bytes:
    return os.fsencode("".join(["\0".join(entry) + "\0" for entry in entries]))


def decode(data: bytes) -> list[Entry]:
    fields = iter(os.fsdecode(data).split("\0")[:-1])
    return list(map(Entry._make, zip(*[fields] * len(Entry._fields), strict=False)))


class Log:
    def __init__(self, folder: str) -> None:
        self.folder, self.vault = folder, os.path.join(folder, "vault")
        self._path = os.path.join(folder, "log")
        with open(os.path.join(folder, "counts"), "r+b") as file:
            self.counts: Any = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._descriptor = self._inode = -1
        self._open()

    @classmethod
    def create(cls, folder: str) -> Log:
        os.makedirs(os.path.join(folder, "vault"), 0o700)
        with open(os.path.join(folder, "counts"), "wb") as file:
            file.write(bytes(8 * len(Count)))
        return cls(folder)

    def write(self, kind: str, path: str, other: str = "", stamp: str = "", place: str = "") -> None:
        data = os.fsencode(f"{kind}\0{path}\0{other}\0{stamp}\0{place}\0")
        try:
            if not self._is_open():
                self._open()
            self.counts[Count.GAPS] += os.write(self._descriptor, data) < len(data)
        except OSError:
            self.counts[Count.GAPS] += 1

    def length(self) -> int:
        return os.path.getsize(self._path)

    def read(self, start: int = 0) -> list[Entry]:
        with open(self._path, "rb") as file:
            file.seek(start)
            return decode(file.read())

    def keep_only(self, first: list[Entry]) -> None:
        os.truncate(self._path, len(encode(first)))

    def close(self) -> None:
        if self._is_open():
            os.close(self._descriptor)
        self._descriptor = -1

    def _open(self) -> None:
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._inode = os.fstat(self._descriptor).st_ino

    def _is_open(self) -> bool:
        """False if the user's code has closed our descriptor, whose number may be one of its own files by now."""
        try:
            return os.fstat(self._descriptor).st_ino == self._inode
        except OSError:
            return False

"""Copies a file's contents, and tells who has a file open."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import stat
from collections.abc import Iterator

from colabguard.system.procfs import read

_DATABASE = b"SQLite format 3\0"
_DATABASE_SIDES = ("-wal", "-shm", "-journal")
_HELPER = re.compile(rb"colabguard(?:-janitor|\.launch\.template|\.child\.process|/watch/keeper)")


def copy(source: str, target: str) -> None:
    """Give `target` the contents and times of `source`. Its inode stays, and a hole in the source costs nothing."""
    status = os.stat(source)
    with (
        open(source, "rb", buffering=0) as old,
        open(os.open(target, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(status.st_mode)), "wb", buffering=0) as new,
    ):
        is_fresh = not os.fstat(new.fileno()).st_size
        for at, end in _extents(old.fileno(), status.st_size) if is_fresh else [(0, status.st_size)]:
            while at < end and (data := os.pread(old.fileno(), min(end - at, 2**20), at)):
                at += os.pwrite(new.fileno(), data, at)
        new.truncate(status.st_size)
    with contextlib.suppress(OSError):  # only a file's owner may
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def copy_database(source: str, target: str) -> None:
    """The same through SQLite, which knows the files beside it, and whose locks closing the file would drop."""
    import sqlite3

    def refuse_to_wait(status: int, *_: int) -> None:
        if status in (5, 6):  # busy, locked
            raise sqlite3.OperationalError("the database is locked")

    try:
        with (
            contextlib.closing(sqlite3.connect(source, timeout=0.1)) as old,
            contextlib.closing(sqlite3.connect(target, timeout=0.1)) as new,
        ):
            old.backup(new, progress=refuse_to_wait)
    except sqlite3.Error as error:
        raise OSError(errno.EBUSY, str(error), source) from error


def database_files(path: str) -> list[str]:
    return [path, *(path + side for side in _DATABASE_SIDES)]


def is_database(descriptor: int) -> bool:
    return os.pread(descriptor, len(_DATABASE), 0) == _DATABASE


def is_database_side(path: str) -> bool:
    return path.endswith(_DATABASE_SIDES) and os.path.exists(path.rpartition("-")[0])


def open_for_writing() -> Iterator[tuple[int, int, os.stat_result]]:
    """This process's descriptors of named files, with their flags."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            flags, status = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.fstat(descriptor)
            if flags & os.O_ACCMODE and stat.S_ISREG(status.st_mode) and status.st_nlink:
                yield descriptor, flags, status


def descriptors_of(path: str) -> list[int]:
    status = os.stat(path)
    return [descriptor for descriptor, _, other in open_for_writing() if os.path.samestat(status, other)]


def written_by_others() -> set[str]:
    """The files that other programs have open for writing. Our helpers and forks only inherited theirs."""
    found, ours = set(), read("/proc/self/cmdline")
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            command = read(f"/proc/{pid}/cmdline")
            for name in () if command == ours or _HELPER.search(command) else os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if os.lstat(link := f"/proc/{pid}/fd/{name}").st_mode & stat.S_IWUSR:
                        found.add(os.readlink(link))
    return found


def _extents(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end

"""Cheap reads of the system's small text files, any of which may be missing."""

from __future__ import annotations

import os
from typing import NamedTuple

_PF_EXITING = 0x4
_PAGE = os.sysconf("SC_PAGE_SIZE")


def read(path: str | os.PathLike[str]) -> bytes:
    """The file's content, or nothing if it cannot be read. Several times faster than open()."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        content = b""
        while part := os.read(descriptor, 65536):
            content += part
        return content
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def number(content: bytes, key: bytes = b"") -> int | None:
    """The integer after `key` at the start of a line, or with no key the first word."""
    start = (b"\n" + content).find(b"\n" + key)
    if start < 0:
        return None
    start += len(key)
    try:
        return int(content[start : start + 48].split(None, 1)[0])
    except (ValueError, IndexError):
        return None


class Statm(NamedTuple):
    """A process's memory, in bytes."""

    mapped: int = 0
    resident: int = 0
    shared: int = 0  # the part of `resident` that is mapped files and shared memory
    text: int = 0
    unused: int = 0
    data: int = 0  # private writable mappings, touched or not


def statm(pid: int | str = "self") -> Statm:
    """All zeros if the process is gone."""
    return Statm(*(int(pages) * _PAGE for pages in read(f"/proc/{pid}/statm").split()[:6]))


def anonymous(pid: int | str = "self") -> int:
    """The bytes that a process has in RAM, without mapped files and shared memory."""
    sizes = statm(pid)
    return sizes.resident - sizes.shared


class Stat(NamedTuple):
    name: bytes
    ended: bool  # a zombie
    working: bool  # running, or in the middle of disk work
    exiting: bool
    parent: int
    seconds: float  # of processor time, with that of the children that it has waited for
    born: int  # in ticks since the machine started, which stays the same when the clock is set


def stat(pid: int | str) -> Stat | None:
    """Of a process or a thread. None if it is gone."""
    name, _, rest = read(f"/proc/{pid}/stat").partition(b"(")[2].rpartition(b")")
    if not (fields := rest.split()):
        return None
    seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return Stat(
        name,
        fields[0] == b"Z",
        fields[0] in b"RD",
        bool(int(fields[6]) & _PF_EXITING),
        int(fields[1]),
        seconds,
        int(fields[19]),
    )

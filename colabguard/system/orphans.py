"""The exit status of a program that outlived the cell's process. Its keeper reaps it, and tells us on a socket."""

from __future__ import annotations

import os
import select
import socket
import time

from colabguard.system.procfs import read

_PATIENCE = 5.0  # seconds from a program's end until its keeper has spoken

statuses: dict[int, int] = {}  # by process id
_keepers: dict[socket.socket, bytes] = {}  # each with the beginning of its next line


def follow(keeper: socket.socket, heard: bytes) -> None:
    """Take over the socket of a keeper that stays."""
    _keepers[keeper] = heard
    listen()


def listen(seconds: float = 0) -> None:
    poller = select.poll()
    for keeper in _keepers:
        poller.register(keeper, select.POLLIN)
    ready = dict(poller.poll(1000 * seconds))
    for keeper in [each for each in _keepers if each.fileno() in ready]:
        try:
            data = keeper.recv(2**16)
        except OSError:
            data = b""
        *lines, _keepers[keeper] = (_keepers[keeper] + data).split(b"\n")
        for line in lines:
            hear(line)
        if not data:
            del _keepers[keeper]
            keeper.close()


def hear(line: bytes) -> None:
    match line.split():
        case [b"ended", pid, code]:
            statuses[int(pid)] = int(code)


def status_of(pid: int) -> int | None:
    """Of a program that has ended. None if nobody saw it."""
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if fields[:1] == [b"Z"]:  # not reaped yet, as when the cell's process lives on
        return os.waitstatus_to_exitcode(int(fields[49]))
    deadline = time.monotonic() + _PATIENCE
    while pid not in statuses and _keepers and time.monotonic() < deadline:
        listen(0.1)
    return statuses.get(pid)

"""Start a Python that hashes strings as this one does, so that its sets iterate in the same order.

Python draws its hash secret with one `getrandom` of 24 bytes as it starts. The new process first runs a stub, which
waits until we trace it and then executes the real command. At that call we write our own secret over the answer.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import select
import signal
import socket
import struct
import sys
from collections.abc import Mapping

from colabguard.system.procfs import read

SEED = "PYTHONHASHSEED"
_SECRET_SIZE = 24
_GETRANDOM = {"x86_64": 318, "aarch64": 278}
_POKEDATA, _CONT, _DETACH, _SYSCALL, _SEIZE, _GET_SYSCALL_INFO = 5, 7, 17, 24, 0x4206, 0x420E
_OPTIONS = 0x1 | 0x10  # mark the stops at system calls, and stop at an exec
_AT_CALL, _AT_EXEC = signal.SIGTRAP | 0x80, signal.SIGTRAP | 4 << 8
_MOST_STOPS = 4000  # a C library that answers getrandom by itself never makes the call
_PATIENCE = 30_000  # milliseconds for the stub to start
_STUB = "import os, sys; d = int(sys.argv[1]); os.write(d, b'?'); os.read(d, 1) and os.execv(sys.argv[2], sys.argv[2:])"


def sample() -> int:
    """Equal in two processes that hash alike."""
    return hash("colabguard")


def waiting(argv: list[str], descriptor: int) -> list[str]:
    """The command behind the stub. Call `share` with the other end of that socket."""
    return [sys.executable, "-I", "-S", "-c", _STUB, str(descriptor), *argv]


def environment(now: Mapping[str, str]) -> dict[str, str]:
    """With the seed that this Python started with. Notebooks set one later, which only a new Python would obey."""
    entries = (os.fsdecode(each).partition("=") for each in read("/proc/self/environ").split(b"\0"))
    first = {name: value for name, _, value in entries if name == SEED}
    return {name: value for name, value in now.items() if name != SEED} | first


def share(pid: int, connection: socket.socket) -> None:
    """Let that descendant go on, with our secret if the system allows tracing."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    with contextlib.suppress(OSError):  # it has ended
        if not (poller.poll(_PATIENCE) and connection.recv(1)):
            return
        wanted = pid and not environment({}).get(SEED, "").isdigit() and platform.machine() in _GETRANDOM
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # it must not be left stopped
        try:
            is_traced = wanted and _ptrace(_SEIZE, pid, 0, _OPTIONS) == 0
            connection.send(b"!")
            if is_traced:
                _plant(pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _plant(pid: int) -> None:
    info, target, step = ctypes.create_string_buffer(88), 0, _CONT
    for left in reversed(range(_MOST_STOPS)):
        if not os.WIFSTOPPED(status := os.waitpid(pid, 0)[1]):
            return
        stop = status >> 8
        step = _SYSCALL if stop == _AT_EXEC else step
        passed_on = 0 if stop == _AT_CALL or stop >> 8 else stop
        if stop == _AT_CALL and target:
            secret = (ctypes.c_uint64 * (_SECRET_SIZE // 8)).in_dll(ctypes.pythonapi, "_Py_HashSecret")
            for number, word in enumerate(secret):
                _ptrace(_POKEDATA, pid, target + 8 * number, word)
        if (stop == _AT_CALL and target) or not left:
            _ptrace(_DETACH, pid, 0, passed_on)
            return
        if stop == _AT_CALL and _ptrace(_GET_SYSCALL_INFO, pid, len(info), ctypes.addressof(info)) > 0:
            is_entry, call, address, size = struct.unpack_from("B23xQQQ", info)
            target = address if (is_entry, call, size) == (1, _GETRANDOM[platform.machine()], _SECRET_SIZE) else 0
        _ptrace(step, pid, 0, passed_on)


def _ptrace(request: int, pid: int, address: int, data: int) -> int:
    return int(ctypes.CDLL(None).ptrace(request, pid, ctypes.c_void_p(address), ctypes.c_void_p(data)))

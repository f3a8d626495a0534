"""Adapters for open files and running programs, which the other side opens again."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import io
import os
import stat
import subprocess
import time
from collections.abc import Callable, Iterable
from typing import Any

import psutil

from colabguard.state.adapters import FROZEN, Adapters, Patcher, Unmovable
from colabguard.system import orphans

_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)

# Set in the cell's process while it returns its results: has the kernel open one of its pipes, and gives the number.
hand_over: Callable[[int], int] | None = None
_handed_over: dict[int, int] = {}  # a second copy of a pipe's writing end would keep its reader from ever ending


def adapt(adapters: Adapters) -> None:
    for cls in _FILES:
        adapters.reducers[cls] = _reduce_file
        adapters.patchers[cls] = Patcher(_position, _move, shallow=True)
    adapters.reducers[io.IOBase] = _reduce_stream
    adapters.reducers[subprocess.Popen] = _reduce_program
    adapters.patchers[subprocess.Popen] = FROZEN


def _position(file: Any) -> tuple[int | None]:
    if file.closed:
        return (None,)
    if file.writable():
        file.flush()
    try:
        return (file.tell(),)
    except OSError:
        return (-1,)  # a text file in the middle of `for line in file` does not tell


def _move(file: Any, position: tuple[int | None]) -> None:
    if position[0] is None:
        file.close()
    elif position[0] < 0:
        raise Unmovable("a file that was left in the middle of a for loop")
    elif not file.closed:
        file.seek(position[0])


def _reduce_file(file: Any) -> Any:
    text = {"encoding": file.encoding, "errors": file.errors} if isinstance(file, io.TextIOWrapper) else None
    raw = getattr(file, "buffer", file)
    raw = getattr(raw, "raw", raw)
    if file.closed:
        return _closed_file, (getattr(file, "name", ""), getattr(file, "mode", "r"), text)
    if not isinstance(raw, io.FileIO):
        raise Unmovable("an open stream")
    descriptor = raw.fileno()
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    status = os.fstat(descriptor)
    buffering = 0 if raw is file else 1 if text and file.line_buffering else -1
    description = (raw.name, getattr(file, "mode", raw.mode if text is None else raw.mode.replace("b", "")), buffering)
    if stat.S_ISFIFO(status.st_mode) and hand_over:
        if descriptor not in _handed_over:
            _handed_over[descriptor] = hand_over(descriptor)
        return _wrap, (_handed_over[descriptor], *description, text)
    (position,) = _position(file)
    if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode) or not status.st_nlink:
        raise Unmovable("an open pipe or a nameless file")
    if position == -1:
        raise Unmovable("a file in the middle of a for loop")
    return _reopen, (os.readlink(f"/proc/self/fd/{descriptor}"), flags, position, *description, text)


def _reduce_stream(stream: Any) -> Any:
    """A closed gzip file, say, is as good as any other closed file."""
    return (_closed_file, ("", "rb", None)) if stream.closed and hand_over else NotImplemented


def _wrap(descriptor: int, name: Any, mode: str, buffering: int, text: dict[str, Any] | None) -> Any:
    # Through an opener, so that mode "w" does not truncate.
    return open(str(name), mode, buffering, opener=lambda *_: descriptor, **(text or {}))


def _reopen(path: str, flags: int, position: int, *description: Any) -> Any:
    file = _wrap(os.open(path, flags), *description)
    if file.seekable():
        file.seek(position)
    return file


def _closed_file(name: Any, mode: Any, text: dict[str, Any] | None) -> Any:
    mode = mode if isinstance(mode, str) and ("b" in mode) == (text is None) else "r" if text else "rb"
    with _wrap(os.open(os.devnull, os.O_RDWR), name, mode, -1, text) as file:
        return file


def unshare_offsets(objects: Iterable[Any]) -> None:
    """After a fork, give each open file an offset of its own, so that a failed attempt does not move the kernel's."""
    for file in objects:
        if type(file) in _FILES and not file.closed:
            with contextlib.suppress(OSError, ValueError):
                descriptor = file.fileno()
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                private = os.open(f"/proc/self/fd/{descriptor}", flags)
                os.lseek(private, offset, os.SEEK_SET)
                os.dup2(private, descriptor, inheritable=False)
                os.close(private)


def flush_files() -> None:
    """Flush the files that the cell opened: its process ends without the clean-up that would."""
    for file in gc.get_objects():  # all that is older than the cell is frozen, and so not listed
        if type(file) in _FILES:
            with contextlib.suppress(OSError, ValueError):
                file.flush()


def _reduce_program(program: Any) -> Any:
    if program.poll() is None and not hand_over:
        raise Unmovable("a running program")
    state = {name: value for name, value in vars(program).items() if name != "_waitpid_lock"}
    return Adopted, (program.pid if program.returncode is None else None,), state


class Adopted(subprocess.Popen):
    """A program that a guarded cell started. It is not the kernel's child, so waitpid cannot follow it."""

    def __init__(self, pid: int | None) -> None:
        self._process = None
        if pid:
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(pid)

    def _internal_poll(self, *_: Any, **__: Any) -> int | None:
        if self.returncode is None and not self._running():
            self.returncode = orphans.status_of(self.pid)
            if self.returncode is None:
                raise ChildProcessError(
                    "This program was started by a guarded cell. It has ended, but its status is lost."
                )
        return self.returncode

    def _wait(self, timeout: float | None) -> int:
        deadline = None if timeout is None else time.monotonic() + timeout
        while (code := self._internal_poll()) is None:
            if deadline is not None and time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout or 0)
            time.sleep(0.02)
        return code

    def send_signal(self, sig: int) -> None:
        if self._internal_poll() is None and self._process:
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(sig)

    def _running(self) -> bool:
        try:
            return bool(self._process and self._process.is_running() and self._process.status() != "zombie")
        except psutil.Error:
            return False

    def __del__(self) -> None:
        pass

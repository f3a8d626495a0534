"""One attempt's processes. Whoever holds the Tree owns their end, on every path."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from colabguard.system import orphans
from colabguard.system.terminals import open_terminal
from colabguard.watch import keeper

_KEEPER = [sys.executable, "-I", "-S", keeper.__file__]
_staying: list[int] = []  # keepers of background processes, to be reaped once they end


class Tree:
    """Use `fork` or `spawn` once, inside the `with` block. Leaving it kills all, unless `release` was called."""

    def __init__(self, terminal: bool = False) -> None:
        self.keeper = self.child = 0
        self.exit_code: int | None = None
        self.control, self._keepers_end = socket.socketpair()
        self.stdout, stdout = open_terminal() if terminal else os.pipe()
        self.stderr, stderr = open_terminal() if terminal else os.pipe()
        self._outputs = (stdout, stderr)
        self._heard = b""
        self._staying = self._interrupt_waits = False

    def __enter__(self) -> Tree:
        _staying[:] = [pid for pid in _staying if not _reap(pid, os.WNOHANG)]
        orphans.listen()
        return self

    def __exit__(self, *_: object) -> None:
        self._close_their_ends()
        if self._staying:
            _staying.append(self.keeper)
            orphans.follow(self.control, self._heard)
        else:
            self.kill()
            self.control.close()
        os.close(self.stdout)
        os.close(self.stderr)

    def fork(self, main: Callable[[], object]) -> None:
        """Run `main` in a copy of this process."""
        kernel = os.getpid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # the copy must never unwind into the kernel
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about threads, which the caller has checked
                self.keeper = os.fork()
                child = 0 if self.keeper else self._split()
            if not self.keeper:
                _become_keeper(kernel, child, self._keepers_descriptors()) if child else main()
        finally:
            if os.getpid() != kernel:
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._close_their_ends()

    def spawn(self, argv: Sequence[str], environment: Mapping[str, str], inherit: Sequence[int] = ()) -> None:
        theirs = (*self._outputs, *inherit)
        command = [*_keeper_command(os.getpid(), 0, self._keepers_descriptors()), " ".join(map(str, theirs)), *argv]
        for descriptor in (*theirs, *self._keepers_descriptors()):
            os.set_inheritable(descriptor, True)
        # Not subprocess, which a guard around this process would hook, and not fork, which libraries watch.
        self.keeper = os.posix_spawn(command[0], command, environment, setsigmask=())
        for descriptor in (self.stdout, self.stderr):
            os.set_inheritable(descriptor, False)
        self._close_their_ends()

    def fork_elsewhere(self, ask: Callable[[list[int]], int]) -> bool:
        """`ask` has another process call `fork_for` with the descriptors, and returns its result, or 0."""
        self.keeper = ask([1, 2, *self._outputs, *self._keepers_descriptors()])
        if self.keeper:
            self._close_their_ends()
        return bool(self.keeper)

    def listen(self) -> None:
        """Take in what the keeper says. Call it when `control` is readable."""
        try:
            data = self.control.recv(256)
        except OSError:
            data = b""
        *lines, self._heard = (self._heard + data).split(b"\n")
        for line in lines:
            orphans.hear(line)
            word, _, value = line.partition(b" ")
            if word == b"pid":
                self.child = int(value)
                if self._interrupt_waits:
                    self.interrupt()
            elif word == b"exit":
                self.exit_code = int(value)
            self._staying |= word == b"staying"
        if not data:
            self.exit_code = -signal.SIGKILL if self.exit_code is None else self.exit_code
            _reap(self.keeper, 0)
            self.keeper = 0

    def first_process(self) -> int:
        while not self.child and self.keeper:  # a short cell can end before the keeper has spoken
            self.listen()
        return self.child

    def interrupt(self) -> None:
        self._interrupt_waits = not self.child  # a fork can be in the cell before the keeper has named it
        if self.child and self.exit_code is None:
            with contextlib.suppress(OSError):
                os.killpg(self.child, signal.SIGINT)

    def order_kill(self) -> None:
        """Safe from any thread and from a signal handler."""
        with contextlib.suppress(OSError):
            self.control.send(b"k")

    def hang_up(self, output: int) -> None:
        """Stop reading it, so that whoever writes to it meets a broken pipe."""
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), output, inheritable=False)
            self.control.send(b"1" if output == self.stdout else b"2")

    def kill(self) -> None:
        """Returns once every process is gone."""
        self.order_kill()
        while self.keeper:
            self.listen()

    def release(self) -> None:
        """Let what the cell started in the background live on, until the kernel ends."""
        with contextlib.suppress(OSError):
            self.control.send(b"r")
        while self.keeper and not self._staying:
            self.listen()

    def _keepers_descriptors(self) -> tuple[int, ...]:
        return self._keepers_end.fileno(), self.stdout, self.stderr

    def _split(self) -> int:
        self.control.close()
        descriptors = self._keepers_descriptors()
        child = keeper.split(*self._outputs, descriptors)
        if not child:
            self._keepers_end.detach()
        return child

    def _close_their_ends(self) -> None:
        self._keepers_end.close()
        for descriptor in self._outputs:
            os.close(descriptor)
        self._outputs = ()  # type: ignore[assignment]


def fork_for(kernel: int, descriptors: Sequence[int], main: Callable[[], object]) -> int:
    """Run `main` in a copy of this process, within the Tree of another. Returns the keeper's id."""
    kernels_stdout, kernels_stderr, stdout, stderr, *keepers = descriptors
    if pid := os.fork():
        return pid
    try:
        for target, source in enumerate((kernels_stdout, kernels_stderr), 1):
            os.dup2(source, target)
            os.close(source)
        if child := keeper.split(stdout, stderr, tuple(keepers)):
            _become_keeper(kernel, child, keepers)
        main()
    finally:
        os._exit(1)


def _keeper_command(kernel: int, child: int, descriptors: Sequence[int]) -> list[str]:
    return [*_KEEPER, *map(str, (kernel, child, *descriptors))]


def _become_keeper(kernel: int, child: int, descriptors: Sequence[int]) -> NoReturn:
    # A small program of its own, or it would hold on to every page that the kernel later frees.
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    os.execv(sys.executable, _keeper_command(kernel, child, descriptors))


def _reap(pid: int, flags: int) -> bool:
    try:
        return bool(os.waitpid(pid, flags)[0])
    except ChildProcessError:
        return True

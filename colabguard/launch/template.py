"""The template: a process that has only imported the kernel's libraries, and is forked for each attempt.

It must never cost the notebook anything, so it leaves when RAM is short or it has long been idle, is the system's
first choice to kill, and ends with the kernel.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import pickle
import select
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

from colabguard.child import preloading, process, streams
from colabguard.child.preloading import Preload
from colabguard.child.spawned_shell import ShellRecipe
from colabguard.records.units import GB
from colabguard.state import holdings, scopes
from colabguard.system.memory import SystemMemory
from colabguard.system.threads import fork_hazard
from colabguard.watch import keeper, tree

LEAST_FREE = GB
LONGEST_IDLE = 1800.0  # seconds
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


@dataclass(frozen=True)
class Request:
    """Import this. With a task, then fork for it: its descriptors come with the request."""

    shell: ShellRecipe
    preload: Preload
    cwd: str
    task: str | None = None


@dataclass(frozen=True)
class Reply:
    """With no keeper, the template has left."""

    keeper: int = 0
    unsafe: str | None = None  # after importing this module, a fork could hang


def send(connection: socket.socket, request: Request, descriptors: list[int]) -> None:
    """In a file, so that the kernel never waits for a template that is busy."""
    in_ram = getattr(os, "memfd_create", None)  # a Python that was built for an old C library lacks it
    with open(in_ram("colabguard-request"), "w+b") if in_ram else tempfile.TemporaryFile() as file:
        pickle.dump(request, file)
        file.seek(0)
        socket.send_fds(connection, [b"r"], [file.fileno(), *descriptors])


def main(kernel: str, descriptor: str) -> None:
    keeper.end_with_parent()
    keeper.volunteer()
    try:
        if os.getppid() == int(kernel):
            _Template(int(kernel), socket.socket(fileno=int(descriptor))).serve()
    finally:
        os._exit(0)  # the libraries' own clean-up may remove what a fork still uses


class _Template:
    def __init__(self, kernel: int, connection: socket.socket) -> None:
        self._kernel, self._connection = kernel, connection
        connection.set_inheritable(False)
        self._memory = SystemMemory()
        self._shell: Any = None
        self._versions: dict[str, object] = {}  # of the modules' files
        self._tried: set[str] = set()
        self._serving = 0  # the keeper of the attempt that is running

    def serve(self) -> None:
        idle_since = time.monotonic()
        # While its fork runs, leaving would free little, and the cell would be charged for the pages that they share.
        while self._serving or (time.monotonic() - idle_since < LONGEST_IDLE and self._has_room()):
            if select.select([self._connection], [], [], 0.25)[0]:
                message, descriptors, _, _ = socket.recv_fds(self._connection, 1, 16)
                if not message or not self._answer(descriptors):
                    return
                idle_since = time.monotonic()
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(-1, os.WNOHANG)[0] == self._serving:
                    self._serving = 0

    def _answer(self, descriptors: list[int]) -> bool:
        """False if it must leave."""
        self._serving = 0
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        with open(descriptors.pop(0), "rb") as file:
            request: Request = pickle.load(file)
        os.chdir(request.cwd)
        if any(_version(file) != version for file, version in self._versions.items()):
            return self._reply(Reply())
        if refusal := self._import(request):
            return self._reply(refusal)
        if request.task is None:
            return True
        channel, *others = descriptors
        self._serving = tree.fork_for(self._kernel, others, functools.partial(self._live, request.task, channel))
        for descriptor in descriptors:
            os.close(descriptor)
        return self._reply(Reply(self._serving))

    def _import(self, request: Request) -> Reply | None:
        known = len(sys.modules)
        if self._shell is None:  # first, since libraries look for a notebook as they are imported
            self._shell = request.shell.bare_shell()
            streams.take_over()
            sys.path[:] = request.shell.path
        # Otherwise torch.cuda.is_available() starts the driver, and many libraries ask as they are imported.
        is_ours = _NVML_CHECK not in os.environ
        os.environ.setdefault(_NVML_CHECK, "1")
        for name in (name for name in request.preload.missing() if name not in self._tried):
            self._tried.add(name)
            scopes.try_import(name)
            if fork_hazard():
                return Reply(unsafe=name)
            if not self._has_room():
                return Reply()
        if is_ours:
            del os.environ[_NVML_CHECK]
        if len(sys.modules) != known:
            self._versions = {file: _version(file) for _, file in preloading.files()} | self._versions
            holdings.refresh()
            gc.freeze()  # a collection in a fork would touch, and so copy, every page
        return Reply() if fork_hazard() else None

    def _live(self, task: str, channel: int) -> None:
        self._connection.close()
        importlib.invalidate_caches()
        process.spawned(task, str(channel), self._shell)

    def _has_room(self) -> bool:
        return self._memory.available() > LEAST_FREE

    def _reply(self, reply: Reply) -> bool:
        self._connection.send(pickle.dumps(reply))
        return bool(reply.keeper)


def _version(file: str) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns

"""Start the cell as a spawn does, but in a fork of the template, which has imported its libraries already."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from colabguard.child.assignment import Assignment
from colabguard.child.preloading import Preload, package_of
from colabguard.child.spawned_shell import ShellRecipe
from colabguard.launch import template
from colabguard.launch.copies import CopyMeter
from colabguard.launch.spawn import Spawn, python
from colabguard.launch.template import Reply, Request
from colabguard.records.run import Job
from colabguard.system import hashing
from colabguard.system.memory import SystemMemory
from colabguard.watch import Subject
from colabguard.watch.meter import Meter
from colabguard.watch.tree import Tree

PATIENCE = 600.0  # seconds for the template's imports
MOST_TEMPLATES = 4  # for one attempt, after which it is spawned
_INSTALLATIONS = (".dist-info", ".egg-info", ".egg-link", ".pth")


class Warm(Spawn):
    name = "warm"
    _was_warm = False

    @contextlib.contextmanager
    def launch(self, job: Job) -> Iterator[Subject]:
        timeout = job.run.options.timeout
        self._deadline = time.monotonic() + (PATIENCE if timeout is None else timeout - job.run.tick())
        with super().launch(job) as subject:
            job.run.amend(start=self.name if self._was_warm else Spawn.name)
            yield subject

    def start(
        self, tree: Tree, task: Assignment, ours: socket.socket, theirs: socket.socket, stack: contextlib.ExitStack
    ) -> Meter:
        request = dataclasses.replace(self._request(), task=str(self.write_task(task)))
        self._was_warm = tree.fork_elsewhere(
            lambda descriptors: _template.fork(request, [theirs.fileno(), *descriptors], self._is_patient)
        )
        if self._was_warm:
            return CopyMeter(self.notebook.scratch.inputs, shares_pages=True, origin=_template.pid)
        return super().start(tree, task, ours, theirs, stack)

    def close(self) -> None:
        super().close()
        if self._was_warm:  # the results may have brought imports or variables of the environment
            with contextlib.suppress(OSError):
                _template.catch_up(self._request())

    def _request(self) -> Request:
        return Request(ShellRecipe.of(self.notebook.home.shell), self.preload(), os.getcwd())

    def _is_patient(self) -> bool:
        self.notebook.view.refresh()
        return time.monotonic() < self._deadline


class _Template:
    """The kernel's hold on its one template."""

    def __init__(self) -> None:
        self.pid = 0
        self._connection: socket.socket | None = None
        self._made_in: Any = None
        self._failed_in: Any = None
        self._unsafe: set[str] = set()

    def fork(self, request: Request, descriptors: list[int], is_patient: Callable[[], bool]) -> int:
        """The keeper's id, or 0 if there can be no template just now."""
        surroundings = _surroundings(request.shell)
        for _ in range(MOST_TEMPLATES if surroundings != self._failed_in else 0):
            is_new = not self._connection or surroundings != self._made_in
            if is_new and not self._start(surroundings):
                break
            reply = None
            try:
                with contextlib.suppress(OSError):  # it has left, perhaps with a reason
                    self._send(request, descriptors)
                reply = self._receive(is_patient)
            finally:
                if not (reply and reply.keeper):
                    self._end()
            if reply and reply.keeper:
                return reply.keeper
            if reply and reply.unsafe:
                self._unsafe.add(reply.unsafe)
            elif is_new:
                self._failed_in = surroundings
                break
        return 0

    def catch_up(self, request: Request) -> None:
        """In the background."""
        surroundings = _surroundings(request.shell)
        if self._connection and (surroundings == self._made_in or self._start(surroundings)):
            self._send(request, [])

    def _start(self, surroundings: Any) -> bool:
        self._end()
        if SystemMemory().available() < 3 * template.LEAST_FREE:
            return False
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            theirs.set_inheritable(True)
            argv = python("colabguard.launch.template", "main", str(os.getpid()), str(theirs.fileno()))
            argv, environment = hashing.waiting(argv, theirs.fileno()), hashing.environment(os.environ)
            quiet = [(os.POSIX_SPAWN_OPEN, each, os.devnull, os.O_WRONLY, 0) for each in (1, 2)]
            # A group of its own is out of reach of the interrupts that Jupyter sends to the kernel's.
            self.pid = os.posix_spawn(argv[0], argv, environment, file_actions=quiet, setpgroup=0, setsigmask=())
        self._connection, self._made_in = ours, surroundings
        hashing.share(self.pid, ours)
        return True

    def _end(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
            with contextlib.suppress(ChildProcessError):  # the user's code has reaped it
                if not os.waitpid(self.pid, os.WNOHANG)[0]:
                    os.kill(self.pid, signal.SIGKILL)
                    os.waitpid(self.pid, 0)

    def _send(self, request: Request, descriptors: list[int]) -> None:
        """A package is left to the forks from its first module on that spoils them."""
        assert self._connection
        modules, spoiled = [], set()
        for name in request.preload.modules:
            if name in self._unsafe:
                spoiled.add(package_of(name))
            if package_of(name) not in spoiled:
                modules.append(name)
        preload = Preload(tuple(modules), request.preload.packages)
        template.send(self._connection, dataclasses.replace(request, preload=preload), descriptors)

    def _receive(self, is_patient: Callable[[], bool]) -> Reply | None:
        assert self._connection
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        while poller.poll(500) or is_patient():
            # A reset only says that it left a request unread.
            with contextlib.suppress(ConnectionResetError, BlockingIOError):
                data = self._connection.recv(4096, socket.MSG_DONTWAIT)
                return pickle.loads(data) if data else None
        return None


_template = _Template()


def _surroundings(shell: ShellRecipe) -> Any:
    """All that a new process would take from the kernel and the disk, and that a fork of an older one would miss."""
    limits = [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")]
    installed = {}
    for folder in set(sys.path) - {"", os.getcwd()}:
        with contextlib.suppress(OSError, TypeError):
            installed[folder] = {name for name in os.listdir(folder) if name.endswith(_INSTALLATIONS)}
    installed = {folder: names for folder, names in installed.items() if names}
    return dict(os.environ), shell.identity(), installed, limits, os.sched_getaffinity(0)

"""Tells the journal what Python is about to do to files, and which programs the user's code starts.

An audit hook sees it under whatever name it is called. Wrappers add what that cannot tell: when a file is closed, and
that a file which is opened to be overwritten really will be.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import inspect
import io
import itertools
import mmap
import os
import pathlib
import re
import sys
import urllib.parse
import weakref
from collections.abc import Callable
from typing import Any

from colabguard.files import journal as journals
from colabguard.files import log, natives
from colabguard.files.journal import DATABASE, Journal
from colabguard.files.own_checkpoints import Looks
from colabguard.files.programs import Programs
from colabguard.files.scope import Scope, is_users_call
from colabguard.knobs.opening import after_closing
from colabguard.probe import Probe

_WRITES = os.O_WRONLY | os.O_RDWR

_handlers: dict[str, Callable[..., object]] = {}
current: Hooks | None = None


def install(probe: Probe, in_kernel: bool = False) -> None:
    """Until the probe closes. It records from the moment when `begin` is called, and only in a run with retries."""
    global current
    scratch = os.path.dirname(probe.folder)
    if os.path.isdir(folder := os.path.join(scratch, log.FOLDER)):
        scope = Scope(filter(None, (scratch, probe.plan.checkpoint_dir)), in_kernel)
        journals.current = journal = Journal(folder, scope)
        current = Hooks(probe, journal)
        probe.on_close(current.close)
        _listen()


def begin(inputs: list[Any] | None = None) -> None:
    if journals.current:
        journals.current.begin(inputs)


def starting(command: str | list[str], cwd: str = ".") -> Callable[[], None]:
    """The user's code starts this command line or program. Returns what to call once it has ended."""
    return current.programs.starting(command, cwd) if current else lambda: None


def finished() -> None:
    """A top-level statement has ended well."""
    if current:
        current.looks.finished()


def unseen() -> contextlib.AbstractContextManager[None]:
    """Meanwhile nothing that this thread does is recorded."""
    return current.journal.unseen() if current else contextlib.nullcontext()


class Effects:
    """What the attempt has done since this object was made, that a retry had better not do again."""

    def __init__(self) -> None:
        self.hazards, self._connections = self._counts()

    def are_hazardous(self) -> bool:
        """A program has changed files, or a change cannot be taken back."""
        return self._counts()[0] != self.hazards

    def left_the_machine(self) -> bool:
        """It may have downloaded or published something."""
        return self._counts()[1] != self._connections

    def _counts(self) -> tuple[int, int]:
        return (current.journal.hazards(), current.connections) if current else (0, 0)


@functools.cache
def _listen() -> None:
    """Python cannot remove an audit hook, so there is one for good, which does nothing between runs."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _handlers and not (current and current.journal.thread.busy):
            _handlers[event](*arguments)

    sys.addaudithook(audit)


class Hooks:
    def __init__(self, probe: Probe, journal: Journal) -> None:
        self._probe, self.journal, self.programs = probe, journal, Programs(journal)
        self.looks = Looks(probe, journal)
        self._running: weakref.WeakKeyDictionary[Any, Callable[[], None]] = weakref.WeakKeyDictionary()
        self.connections = 0  # to other machines
        _handlers.update(
            {
                "open": self._opening,
                "os.remove": journal.removing,
                "os.rmdir": journal.removing,
                "os.rename": journal.moving,
                "os.mkdir": lambda path, _, folder: journal.making(path, log.MADE_FOLDER, folder),
                "os.symlink": lambda _, path, folder: journal.making(path, log.MADE, folder),
                "os.link": lambda source, path, _, folder: journal.making(path, log.LINKED, folder, source),
                "os.truncate": lambda path, _: type(path) is int or journal.writing(path, log.EDITED),
                "os.utime": lambda path, times, ns, _: times or ns or journal.touching(path),
                "os.listdir": self.looks.looking,
                "glob.glob": lambda pattern, _: self.looks.looking(os.path.dirname(pattern)),
                "mmap.__new__": lambda file, _, access, __: access == mmap.ACCESS_READ or journal.sharing(file),
                "sqlite3.connect": self._connecting,
                "tempfile.mkdtemp": self._temporary,
                "tempfile.mkstemp": self._temporary,
                "http.client.connect": self._online,
                "socket.getaddrinfo": self._online,
            }
        )
        if probe.role == "script":
            atexit.register(lambda: None if hasattr(sys, "last_value") else self.looks.finished())
        if probe.hooked:
            self._wrap()

    def close(self) -> None:
        global current
        _handlers.clear()
        self.journal.end()
        current = journals.current = None

    def _wrap(self) -> None:
        probe, shell = self._probe, sys.modules.get("IPython.core.interactiveshell")
        for owner, name in ((io, "open"), (builtins, "open"), (shell, "io_open")):
            if hasattr(owner, name):
                probe.wrap(owner, name, self._open)
        for name in ("exists", "isfile"):
            probe.wrap(os.path, name, self._asking)
        for name in ("exists", "is_file"):
            probe.wrap(pathlib.Path, name, self._asking)
        probe.wrap(os, "system", self._system)
        probe.when_imported("subprocess", self._wrap_popen)
        if self.journal.told.left_folders:
            probe.wrap(os, "mkdir", self._mkdir)
        natives.instrument(probe, self.journal)

    # Events

    def _opening(self, file: Any, _: object, flags: int) -> None:
        if type(file) is int:
            return
        if not flags & _WRITES:
            self.looks.looking(file, reads=True)
        elif not flags & os.O_EXCL or not os.path.lexists(file):
            how = log.OVERWRITTEN if flags & os.O_TRUNC else log.APPENDED if flags & os.O_APPEND else log.EDITED
            self.journal.writing(file, how)

    def _connecting(self, database: Any) -> None:
        name = os.fsdecode(database) if isinstance(database, str | bytes | os.PathLike) else ""
        if name.startswith("file:"):
            uri = urllib.parse.urlsplit(name)
            name = "" if re.search("mode=(?:ro|memory)", uri.query) else urllib.parse.unquote(uri.path)
        if name not in ("", ":memory:"):
            self.journal.writing(name, DATABASE)

    def _temporary(self, path: Any) -> None:
        """A library may keep its temporary folder for the life of the process, and no retry meets that name."""
        folder = os.path.dirname(path := os.fsdecode(path))
        if folder == sys.modules["tempfile"].tempdir and not is_users_call("tempfile"):
            self.journal.scope.leave_out(path)

    def _online(self, *_: object) -> None:
        self.connections += self.journal.is_recording()

    # Wrappers

    def _open(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        file, mode = args[0] if args else kwargs.get("file"), args[1] if len(args) > 1 else kwargs.get("mode", "r")
        if mode in ("r", "rb") or type(mode) is not str or type(file) is int or len(args) > 7 or kwargs.get("opener"):
            return original(*args, **kwargs)
        how = log.OVERWRITTEN if "w" in mode else log.APPENDED if "a" in mode else "+" in mode and log.EDITED
        if not how:
            return original(*args, **kwargs)
        journal = self.journal
        writing = None if journal.adding(file) else journal.writing(file, how, at_once=True)
        was_busy, journal.thread.busy = journal.thread.busy, True
        try:
            opened = original(*args, **kwargs)
        finally:
            journal.thread.busy = was_busy
            if writing:
                writing.opened()
        if writing:
            after_closing(opened, writing.closed)
        return opened

    def _asking(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.looks.looking(next(itertools.chain(args, kwargs.values()), None))
        return original(*args, **kwargs)

    def _mkdir(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        """A folder that the failed attempt made, and that holds what stays, can be made once more."""
        try:
            original(path, *args, **kwargs)
        except FileExistsError:
            if (made := os.path.realpath(os.fsdecode(path))) not in self.journal.told.left_folders:
                raise
            self.journal.told.left_folders.remove(made)

    def _system(self, original: Callable[..., int], command: Any) -> int:
        if not isinstance(command, str) or not is_users_call():
            return original(command)
        ended = self.programs.starting(command)
        try:
            return original(command)
        finally:
            ended()

    def _wrap_popen(self, subprocess: Any) -> None:
        def start(original: Callable[..., Any], process: Any, *args: Any) -> Any:
            given = inspect.signature(original).bind(process, *args).arguments
            for output in (given["c2pwrite"], given["errwrite"]):
                self.journal.sharing(output)
            if not self.journal.thread.busy and is_users_call("subprocess", "os"):
                self._running[process] = self._starting(given["args"], given["shell"], given["cwd"])
            return original(process, *args)

        def end(original: Callable[..., Any], process: Any, *args: Any, **kwargs: Any) -> Any:
            self._running.pop(process, lambda: None)()
            return original(process, *args, **kwargs)

        self._probe.wrap(subprocess.Popen, "_execute_child", start)
        self._probe.wrap(subprocess.Popen, "_handle_exitstatus", end)

    def _starting(self, given: Any, shell: bool, cwd: Any) -> Callable[[], None]:
        words = given if isinstance(given, list | tuple) else [given]
        argv = [os.fsdecode(each) for each in words if isinstance(each, str | bytes | os.PathLike)]
        return self.programs.starting(argv[0] if shell and argv else argv, os.fsdecode(cwd or "."))

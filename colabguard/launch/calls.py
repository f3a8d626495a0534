"""The kernel's answers to the cell's process."""

from __future__ import annotations

import builtins
import contextlib
import errno
import fcntl
import getpass
import importlib
import io
import os
import pickle
import sys
from typing import Any

from colabguard.child.assignment import Farewell
from colabguard.child.channel import Channel
from colabguard.launch.foreground import Foreground
from colabguard.records import secrets
from colabguard.state.rebuilding import Call
from colabguard.state.standard import bare_exception
from colabguard.system import colab, interrupts
from colabguard.system.memory import SystemMemory
from colabguard.watch.heartbeat import Heartbeat
from colabguard.watch.watchdog import RESERVE, Watchdog


class Shown:
    """A value that was formatted in the cell's process."""

    def __init__(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._bundle = data, metadata

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._bundle

    def __repr__(self) -> str:
        return str(self._bundle[0].get("text/plain", ""))


class Calls:
    """Each public method is one call."""

    def __init__(
        self,
        shell: Any,
        foreground: Foreground,
        watchdog: Watchdog,
        heartbeat: Heartbeat,
        channel: Channel,
    ) -> None:
        self._shell, self._view, self._foreground, self._watchdog = shell, foreground.view, foreground, watchdog
        self._heartbeat, self._channel = heartbeat, channel
        self.farewell: Farewell | None = None
        self.refusal: str | None = None  # of the checkpoint
        self.unloaded: tuple[str, ...] | None = None
        self.shown: Shown | None = None
        self._uploaded = io.BytesIO()
        foreground.interruptible = False
        foreground.pump.watch(channel.connection.fileno(), self._serve)

    def bookkeeping(self, begins: bool, lasts: bool = True) -> None:
        self._watchdog.bookkeeping(begins, lasts)

    def started(self, resumed: str | None) -> None:
        self._foreground.interruptible = True
        self._watchdog.started(resumed)

    def returning(self, finished: bool) -> None:
        self._watchdog.returning(finished)
        self._foreground.saving = True

    def done(self, farewell: Farewell) -> None:
        farewell.result = farewell.result or self._uploaded
        self.farewell = farewell

    def upload(self, offset: int, data: bytes) -> None:
        """A part of a result that no disk would take."""
        if SystemMemory().available() < offset + 2 * RESERVE:  # it is held twice while it is unpacked
            raise OSError(errno.ENOSPC, "No space left on device, and too little RAM to return the cell's results")
        self._uploaded.seek(offset)
        self._uploaded.write(data)

    def cannot_resume(self, reason: str) -> None:
        self.refusal = reason

    def unloadable(self, name: str, what: str) -> None:
        self.unloaded = name, what

    def unfit(self, reason: str) -> None:
        self.unloaded = (reason,)

    def publish(self, data: Any, metadata: Any, options: dict[str, Any]) -> None:
        if not options.get("update") and not hasattr(self._shell, "kernel"):
            self._view.before_output("\n")  # a terminal prints it, where the status line stands
        self._shell.display_pub.publish(data, metadata, **options)

    def clear_output(self, wait: bool) -> None:
        self._view.clear_output(wait)

    def result(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._view.before_output("\n")
        self.shown = Shown(data, metadata)
        sys.displayhook(self.shown)

    def traceback(self, name: str, message: str, lines: list[str]) -> None:
        """Of an exception that a magic showed and went on from."""
        kind = type(name, (Exception,), {})
        self._shell._showtraceback(kind, kind(message), lines)

    def comm(self, kind: str, content: Any, metadata: Any, buffers: list[bytes]) -> None:
        if kernel := getattr(self._shell, "kernel", None):
            parent = kernel.get_parent("shell")
            kernel.session.send(kernel.iopub_socket, kind, content, parent=parent, metadata=metadata, buffers=buffers)

    def shell(self, method: str, args: Any, kwargs: Any) -> None:
        getattr(self._shell, method)(*args, **kwargs)

    def input(self, prompt: str, hidden: bool) -> str:
        self._view.before_output(prompt or " ")
        with self._watchdog.asking(), self._heartbeat.in_background(), interrupts.handled(interrupts.interrupt):
            answer = getpass.getpass(prompt) if hidden else builtins.input(prompt)
        secrets.learn("password" * hidden, answer)
        return answer

    def colab(self, module: str, name: str, args: Any, kwargs: Any, folder: str) -> tuple[Any, dict[str, str]]:
        """Made in the cell's working directory. Returns its value and the environment variables that it set."""
        ours, before = os.getcwd(), dict(os.environ)
        os.chdir(folder)
        try:
            with interrupts.handled(interrupts.interrupt):
                value = getattr(importlib.import_module(module), name)(*args, **kwargs)
        finally:
            os.chdir(ours)
        if module == colab.SECRETS and isinstance(value, str):
            secrets.learn("secret", value, in_environment=True)
        return value, dict(os.environ.items() - before.items())

    def open_descriptor(self, descriptor: int) -> int:
        """A pipe to a program that the cell started, which must stay open when the cell's process ends."""
        folder = f"/proc/{self._foreground.tree.first_process()}"
        with open(f"{folder}/fdinfo/{descriptor}") as info:
            mode = int(info.read().split("flags:")[1].split()[0], 8) & os.O_ACCMODE
        ours = os.open(f"{folder}/fd/{descriptor}", mode | os.O_NONBLOCK)
        fcntl.fcntl(ours, fcntl.F_SETFL, 0)
        return ours

    def _serve(self) -> None:
        try:
            messages = self._channel.receive()
        except (EOFError, OSError):
            self._foreground.pump.forget(self._channel.connection.fileno())
            return
        for message in messages:
            self._foreground.drain()  # what it printed before this call comes first
            self._watchdog.answering = True
            try:
                name, arguments = pickle.loads(message)
                reply = False, getattr(self, name)(*arguments)
            except BaseException as error:
                reply = True, error
            self._watchdog.answering = False
            self._reply(*reply)

    def _reply(self, failed: bool, value: Any) -> None:
        if failed:  # many exceptions cannot be rebuilt by calling their class with their own arguments
            value = Call(bare_exception, type(value), value.args)
        with contextlib.suppress(OSError):  # it was killed meanwhile
            try:
                self._channel.send((failed, value))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                self._channel.send((True, TypeError(f"The kernel's answer cannot pass to a guarded cell: {error}")))

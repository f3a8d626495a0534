"""`!command` and `%%bash` inside the guarded tree: as they run unguarded, but their failures are noticed."""

from __future__ import annotations

import re
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from colabguard.child import bash
from colabguard.child.bash import Result, Writer
from colabguard.diagnosis import diagnose
from colabguard.knobs.programs import is_tool
from colabguard.probe import Probe
from colabguard.records.errors import CommandFailed
from colabguard.system import colab

_FATAL = {signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
_ONE_IS_AN_ANSWER = re.compile(r"\s*(?:\S*/)?(?:[efpz]?grep|rg|pkill|diff|cmp)\b")
_HEAD = re.compile(r"\s*(?:\S*/)?head\b")


class Commands:
    """Stands in for the shell's ways to run a command."""

    def __init__(self, shell: Any, probe: Probe, self_reliant: bool) -> None:
        """A `self_reliant` cell reads `_exit_code`, and deals with a failure itself."""
        self._shell, self._probe, self._self_reliant = shell, probe, self_reliant
        self.failed: CommandFailed | None = None  # the latest command, if it only exited non-zero

    def install(self) -> None:
        shell, probe = self._shell, self._probe
        probe.wrap(shell, "system", lambda _, command, *__, **___: self.system(command))
        probe.wrap(shell, "getoutput", lambda _, *args, **kwargs: self.getoutput(*args, **kwargs))
        probe.wrap(shell, "run_cell_magic", self._cell_magic)
        probe.when_imported(colab.COMMANDS, self._take_colabs_magics)

    def settle(self, is_last: bool) -> None:
        """An earlier command that only exits non-zero, such as a second `!mkdir`, gets a note."""
        failed, self.failed = self.failed, None
        if failed and is_last:
            raise failed
        if failed:
            self._probe.note(f"{failed}, and the cell went on.")

    def system(self, command: str) -> None:
        command = self._expand(command)
        result = bash.run(command, self._probe, _write("stdout"), None, terminal=True)
        self._shell.user_ns["_exit_code"] = result.code
        self._judge(command, result)

    def getoutput(self, command: str, split: bool = True, depth: int = 0) -> Any:
        from IPython.utils.text import LSString, SList

        command = self._expand(command)
        parts: list[str] = []
        self._judge(command, bash.run(command, self._probe, parts.append, None, terminal=False))
        self.failed = None  # its output is the answer, whatever the status
        return SList("".join(parts).splitlines()) if split else LSString("".join(parts))

    def _cell_magic(self, original: Callable[..., Any], name: str, line: str, cell: str) -> Any:
        if name not in ("bash", "sh") or line.strip():
            return original(name, line, cell)
        result = bash.run(cell, self._probe, _write("stdout"), _write("stderr"), terminal=False)
        self._judge(cell, result)
        self.failed = None
        if result.code:
            raise subprocess.CalledProcessError(result.code, cell.encode())
        return None

    def _take_colabs_magics(self, module: Any) -> None:
        """They read the user's typing from the kernel's socket, and check the status themselves."""

        def run_command(_: object, command: str, *__: Any, **___: Any) -> Any:
            parts, show = list[str](), _write("stdout")

            def keep(text: str) -> None:
                parts.append(text)
                show(text)

            result = bash.run(command, self._probe, keep, None, terminal=True)
            self._judge(command, result)
            self.failed = None
            return module.ShellResult(command, result.code, "".join(parts).replace("\r\n", "\n"))

        self._probe.wrap(module, "_run_command", run_command)

    def _expand(self, command: str) -> str:
        """`{name}` is looked up where the `!` stands, which may be in a function."""
        frame, depth = sys._getframe(), 0
        while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("colabguard.", "IPython.")):
            frame, depth = frame.f_back, depth + 1
        return str(self._shell.var_expand(command, depth=depth))

    def _judge(self, command: str, result: Result) -> None:
        self.settle(is_last=False)
        statuses = [*result.unhandled, result.code]
        handled = any(map(any, result.pipelines))
        if not any(statuses) and (handled or not result.shortage):
            return
        if deaths := [status for status in statuses if abs(status) % 128 in _FATAL and not 0 < status <= 128]:
            if not (result.code in deaths and re.search(r"\b(?:pkill|killall)\b", command)):  # it matched its own shell
                raise CommandFailed(command, deaths[0], result.log)
            return
        if self._self_reliant:
            return
        if result.shortage:
            raise CommandFailed(command, 1, result.log, result.shortage)
        status = next(filter(None, statuses))
        # `cat old.log` prints a failure that is not its own.
        programs_failed = _failure(result) and not all(is_tool(each.split() or [""]) for each in result.last)
        if programs_failed and diagnose(result.log, status).cause.is_memory:
            raise CommandFailed(command, status, result.log)
        if code := _failure(result):
            self.failed = CommandFailed(command, code, result.log)


def _failure(result: Result) -> int:
    """The status by which a command line failed, or 0."""
    statuses = result.pipelines[-1] if len(result.pipelines[-1]) == len(result.last) > 1 else [result.code]
    commands = result.last[-len(statuses) :] or [""]
    for position, (status, command) in enumerate(zip(statuses, commands, strict=True)):
        cut_off = status == 128 + signal.SIGPIPE or any(map(_HEAD.match, commands[position + 1 :]))
        answered = status in (1, -signal.SIGTERM) and _ONE_IS_AN_ANSWER.match(command)
        if status and not cut_off and not answered:
            return status
    return 0


def _write(stream: str) -> Writer:
    def write(text: str) -> None:
        getattr(sys, stream).write(text)
        getattr(sys, stream).flush()

    return write

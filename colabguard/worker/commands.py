"""`!command` and `%%bash` inside the guarded tree: as they run unguarded, but their failures are noticed."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from colabguard.errors import CommandFailed
from colabguard.knobs.command import fit_command
from colabguard.knobs.programs import is_tool
from colabguard.process.board import Tail
from colabguard.process.meter import Members
from colabguard.process.tree import open_terminal
from colabguard.runtime.procfs import read
from colabguard.worker import scripts
from colabguard.worker.probe import Probe

# A pipe's status is that of its last command, so log them all. pipefail would change what && and || do.
# Each is logged before the next command, so the exit gets one. Passing $_ last keeps it as it was.
_TRAPS = r"""
__colabguard() { printf '%s\t%s\0' "$1" "$2" 2>/dev/null >>"$__colabguard_log" || :; }
__colabguard_log=$BASH_ENV.log
if [ -n "$COLABGUARD_BASH_ENV" ]; then BASH_ENV=$COLABGUARD_BASH_ENV; . "$BASH_ENV"; else unset BASH_ENV; fi
unset COLABGUARD_BASH_ENV
trap : EXIT
trap '{ __colabguard "${PIPESTATUS[*]}" "$BASH_COMMAND" "$_"; } 2>/dev/null' DEBUG
"""
_FATAL = {signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
_ONE_IS_AN_ANSWER = re.compile(r"\s*(?:\S*/)?(?:[efpz]?grep|rg|pkill|diff|cmp)\b")
_HEAD = re.compile(r"\s*(?:\S*/)?head\b")
_READ = {"x86_64": b"0", "aarch64": b"63"}.get(os.uname().machine)

Writer = Callable[[str], object]


@dataclass
class Result:
    code: int
    pipelines: list[list[int]]  # the statuses of each, in order
    last: list[str]  # the commands of the last one
    log: str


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

    def settle(self, is_last: bool) -> None:
        """An earlier command that only exits non-zero, such as a second `!mkdir`, gets a note."""
        failed, self.failed = self.failed, None
        if failed and is_last:
            raise failed
        if failed:
            self._probe.note(f"{failed}, and the cell went on.")

    def system(self, command: str) -> None:
        command = self._expand(command)
        result = self._run(command, _write("stdout"), None, terminal=True)
        self._shell.user_ns["_exit_code"] = result.code
        self._judge(command, result)

    def getoutput(self, command: str, split: bool = True, depth: int = 0) -> Any:
        from IPython.utils.text import LSString, SList

        command = self._expand(command)
        parts: list[str] = []
        self._judge(command, self._run(command, parts.append, None, terminal=False))
        self.failed = None  # its output is the answer, whatever the status
        return SList("".join(parts).splitlines()) if split else LSString("".join(parts))

    def _cell_magic(self, original: Callable[..., Any], name: str, line: str, cell: str) -> Any:
        __tracebackhide__ = True
        if name not in ("bash", "sh", "shell") or line.strip():
            return original(name, line, cell)
        result = self._run(cell, _write("stdout"), _write("stderr"), terminal=False)
        self._judge(cell, result)
        self.failed = None
        if result.code:
            raise subprocess.CalledProcessError(result.code, cell.encode())
        return None

    def _expand(self, command: str) -> str:
        """`{name}` is looked up where the `!` stands, which may be in a function."""
        frame, depth = sys._getframe(), 0
        while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("colabguard.", "IPython.")):
            frame, depth = frame.f_back, depth + 1
        return str(self._shell.var_expand(command, depth=depth))

    def _judge(self, command: str, result: Result) -> None:
        self.settle(is_last=False)
        statuses = [status for pipeline in result.pipelines for status in pipeline if status] + [result.code]
        if not any(statuses) or ("||" in command and not result.code):
            return
        if deaths := [status for status in statuses if abs(status) % 128 in _FATAL and not 0 < status <= 128]:
            if not (result.code in deaths and re.search(r"\b(?:pkill|killall)\b", command)):  # it matched its own shell
                raise CommandFailed(command, deaths[0], result.log)
            return
        if self._self_reliant:
            return
        from colabguard.diagnosis import diagnose

        status = next(filter(None, statuses))
        # `cat old.log` prints a failure that is not its own.
        programs_failed = _failure(result) and not all(is_tool(each.split() or [""]) for each in result.last)
        if programs_failed and diagnose(result.log, status).cause.is_memory:
            raise CommandFailed(command, status, result.log)
        if code := _failure(result):
            self.failed = CommandFailed(command, code, result.log)

    def _run(self, command: str, out: Writer, err: Writer | None, terminal: bool) -> Result:
        probe = self._probe
        command = fit_command(command, os.getcwd(), probe)
        with contextlib.ExitStack() as stack:
            traps = stack.enter_context(tempfile.NamedTemporaryFile("w", dir=probe.folder, suffix=".bash"))
            traps.write(_TRAPS)
            traps.flush()
            environment = {**os.environ, **scripts.environment(probe.folder, os.environ), "BASH_ENV": traps.name}
            environment["COLABGUARD_BASH_ENV"] = os.environ.get("BASH_ENV", "")
            pairs = [open_terminal() if terminal else os.pipe() for _ in range(2 if err else 1)]
            for ours, _ in pairs:
                stack.callback(os.close, ours)
            try:
                with scripts.untouched():
                    process = subprocess.Popen(
                        [shutil.which("bash") or "/bin/sh", "-c", command],
                        stdin=pairs[0][1] if terminal else subprocess.DEVNULL,
                        stdout=pairs[0][1],
                        stderr=pairs[-1][1],
                        env=environment,
                    )
                prompt = os.ttyname(pairs[0][1]) if terminal else None
            finally:
                for _, theirs in pairs:
                    os.close(theirs)
            log = _pump(process, dict(zip((ours for ours, _ in pairs), (out, err or out), strict=False)), prompt)
            records = [record.partition("\t") for record in _take(f"{traps.name}.log").split("\0")[:-1]]
        pipelines = [[int(status) for status in statuses.split()] for statuses, _, _ in records] or [[]]
        last = [text for _, _, text in records[:-1]][-len(pipelines[-1]) :]
        return Result(process.returncode, pipelines, last, log)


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


def _pump(process: subprocess.Popen[bytes], writers: dict[int, Writer], terminal: str | None) -> str:
    """Pass on its output until it ends. What it left in the background may keep the descriptors open."""
    log = Tail()
    decoders = {each: codecs.getincrementaldecoder("utf-8")("replace") for each in writers}
    poller = select.poll()
    for descriptor in writers:
        poller.register(descriptor, select.POLLIN)
    deadline = ended = None
    while decoders:
        try:
            if ended is None and process.poll() is not None:
                ended = time.monotonic()
            ready = poller.poll(0 if ended else 200)
            if (ended and (not ready or time.monotonic() > ended + 1)) or (deadline and time.monotonic() > deadline):
                break
            for descriptor, _ in ready:
                data = _read(descriptor)
                if text := decoders[descriptor].decode(data, final=not data):
                    log.add(text)
                    writers[descriptor](text)
                if not data:
                    poller.unregister(descriptor)
                    del decoders[descriptor]
            if not ready and terminal and _is_asking(process.pid, terminal):
                os.write(next(iter(writers)), _answer())
        except KeyboardInterrupt:
            if deadline:
                break
            deadline = time.monotonic() + 5  # it got the interrupt too, and may have last words or weights to save
    if deadline:
        raise KeyboardInterrupt
    process.wait()
    return str(log)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 65536)
    except OSError:  # how a terminal says that its other end is closed
        return b""


def _is_asking(pid: int, terminal: str) -> bool:
    members = Members(pid)
    members.update()
    for each in (pid, *members.pids):
        call = read(f"/proc/{each}/syscall").split()
        with contextlib.suppress(OSError):
            if call[:1] == [_READ] and os.readlink(f"/proc/{each}/fd/{int(call[1], 16)}") == terminal:
                return True
    return False


def _answer() -> bytes:
    """Colab lets the user type to a command. Where nobody can, the command gets the end of its input."""
    try:
        return f"{input()}\n".encode()
    except Exception:
        return b"\x04"


def _write(stream: str) -> Writer:
    def write(text: str) -> None:
        getattr(sys, stream).write(text)
        getattr(sys, stream).flush()

    return write


def _take(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)

"""Run a command line in bash, pass on its output, and learn the status of every command in it."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

from colabguard.child import scripts
from colabguard.child.failures import unnoticed_shortage
from colabguard.diagnosis import hangs
from colabguard.files import hooks as files
from colabguard.knobs import shell
from colabguard.knobs.command import fit_command
from colabguard.probe import Probe
from colabguard.records import Error
from colabguard.records.events import EventLog
from colabguard.system.processes import Members
from colabguard.system.procfs import read
from colabguard.system.terminals import Pump, Tail, open_terminal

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
_READ = {"x86_64": b"0", "aarch64": b"63"}.get(os.uname().machine)

Writer = Callable[[str], object]


@dataclass
class Result:
    code: int
    pipelines: list[list[int]]  # the statuses of each, in order
    unhandled: list[int]  # those above 0 that no `||` dealt with
    last: list[str]  # the commands of the last one
    log: str
    shortage: tuple[Error, ...]  # of a script in it that ran out of memory


def run(command: str, probe: Probe, out: Writer, err: Writer | None, terminal: bool) -> Result:
    """Without `err`, both streams go to `out`."""
    written, command = command, fit_command(command, os.getcwd(), probe)
    events = EventLog(probe.folder)
    events.skip()
    with contextlib.ExitStack() as stack:
        stack.callback(files.starting(written))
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
        log = _wait(process, dict(zip((ours for ours, _ in pairs), (out, err or out), strict=False)), prompt, probe)
        records = [record.partition("\t") for record in _take(f"{traps.name}.log").split("\0")[:-1]]
    pipelines = [[int(status) for status in statuses.split()] for statuses, _, _ in records] or [[]]
    last = [text for _, _, text in records[:-1]][-len(pipelines[-1]) :]
    ran = ["", *(text for _, _, text in records)]
    failed = ((statuses, ran[at : at + 2]) for at, statuses in enumerate(pipelines) if any(statuses))
    failures = [each for statuses, pair in failed if not shell.is_excused(command, *pair) for each in statuses if each]
    return Result(process.returncode, pipelines, failures, last, log, unnoticed_shortage(events))


def _wait(process: subprocess.Popen[bytes], writers: dict[int, Writer], terminal: str | None, probe: Probe) -> str:
    """Pass on its output until it ends. What it left in the background may keep the descriptors open."""
    log, pump = Tail(), Pump()
    for descriptor, writer in writers.items():
        pump.relay(descriptor, log.tee(writer))
    deadline = None
    members, quiet = Members(process.pid), 0
    while pump.outputs and process.poll() is None and not (deadline and time.monotonic() > deadline):
        try:
            # Seldom, after the first moments: looking is work, and would hide a stall.
            quiet = 0 if pump.turn(200) else quiet + 1
            if terminal and (quiet == 1 or quiet % 10 == 5) and _is_asking(process.pid, members, terminal):
                os.write(next(iter(writers)), _answer(hangs.question(str(log)), probe))
        except KeyboardInterrupt:
            if deadline:
                break
            deadline = time.monotonic() + 5  # it got the interrupt too, and may have last words or weights to save
    pump.drain()
    if deadline:
        raise KeyboardInterrupt
    process.wait()
    return str(log)


def _is_asking(pid: int, members: Members, terminal: str) -> bool:
    members.update()
    for each in (pid, *members.pids):
        call = read(f"/proc/{each}/syscall").split()
        with contextlib.suppress(OSError):
            if call[:1] == [_READ] and os.readlink(f"/proc/{each}/fd/{int(call[1], 16)}") == terminal:
                return True
    return False


def _answer(question: str, probe: Probe) -> bytes:
    """Colab lets the user type to a command. Where nobody can, the command gets the end of its input."""
    try:
        return f"{input()}\n".encode()
    except (EOFError, OSError, RuntimeError, ValueError):
        if question:
            probe.note(f'Nobody could answer a program that asked: "{question}". It got the end of its input.')
        return b"\x04"


def _take(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)

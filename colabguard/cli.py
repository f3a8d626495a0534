"""The `colabguard` command."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence

import colabguard
from colabguard.records import options


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="colabguard", description="Run a training command under guard.")
    parser.add_argument("--version", action="version", version=colabguard.__version__)
    commands = parser.add_subparsers(required=True, metavar="{run,diagnose,runtime}")

    run = commands.add_parser("run", help="run a command, diagnose its failure and fit its sizes", allow_abbrev=False)
    options.add_to(run, cell=False)
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    diagnose = commands.add_parser("diagnose", help="say why the run behind a log failed")
    diagnose.add_argument("log", nargs="?", default="-", metavar="LOG", help="a file; standard input by default")
    diagnose.add_argument("--exit-code", type=int, metavar="N", help="the run's exit status, if it is known")
    runtime = commands.add_parser("runtime", help="show this machine's CPUs, memory and GPUs")
    for command, action in ((run, _run), (diagnose, _diagnose), (runtime, _runtime)):
        command.add_argument("--json", action="store_true", help="print JSON, as the last line of standard output")
        command.set_defaults(action=action, fail=command.error)

    try:
        with _any_reader():
            arguments = parser.parse_args(argv)
            return int(arguments.action(arguments))
    except KeyboardInterrupt:
        return 130
    return 0


@contextlib.contextmanager
def _any_reader() -> Iterator[None]:
    """Write for a reader that may know only ASCII, or may leave early as `head` does. Neither is a failure."""
    streams = [each for each in (sys.stdout, sys.stderr) if isinstance(each, io.TextIOWrapper)]
    for stream in streams:
        stream.reconfigure(errors="backslashreplace")
    try:
        with contextlib.suppress(BrokenPipeError):
            yield
    finally:
        for stream in streams:
            try:
                stream.flush()
            except BrokenPipeError:  # Python would try again as it exits, and fail
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run(arguments: argparse.Namespace) -> int:
    argv = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not argv:
        arguments.fail("name the command to run, as in: colabguard run -- python train.py")
    if sys.platform != "linux":
        import subprocess

        print("ColabGuard needs Linux to watch and retry a command. This one runs unguarded.", file=sys.stderr)
        return 0 if arguments.dry_run else subprocess.call(argv)
    from colabguard.guard import guard_command
    from colabguard.records.errors import GuardError

    try:
        run = guard_command(argv, options.Options.of(arguments))
    except GuardError as error:
        print(f"colabguard: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        with contextlib.suppress(BrokenPipeError):  # the status is still the command's
            print(f"\n{json.dumps(run.to_dict())}")  # the command's last line may not be ended
    if not run.attempts or run.attempts[-1].evidence.cut_off:
        return 0
    code = run.attempts[-1].evidence.exit_code or 0
    if run.attempts[-1].cause == "timed_out":
        return 124  # as timeout(1) does
    return 128 - code if code < 0 else code or int(run.status == "failed")


def _diagnose(arguments: argparse.Namespace) -> int:
    from colabguard.dashboard.report import diagnosis_text
    from colabguard.diagnosis import diagnose, text

    try:
        with sys.stdin.buffer if arguments.log == "-" else open(arguments.log, "rb") as file:
            log = text.tail(file)
    except OSError as error:
        arguments.fail(f"cannot read {arguments.log}: {error.strerror}. Name a log file, or pipe the log in.")
    found = diagnose(log, arguments.exit_code)
    print(json.dumps({"version": 1, **dataclasses.asdict(found)}) if arguments.json else diagnosis_text(found))
    return 0


def _runtime(arguments: argparse.Namespace) -> int:
    from colabguard.system.profiler import profile

    machine = profile()
    print(json.dumps({"version": 1, **dataclasses.asdict(machine)}) if arguments.json else machine.details())
    return 0

"""A command outside any notebook: `colabguard run -- COMMAND`."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from colabguard.child import scripts
from colabguard.child.failures import unnoticed_shortage
from colabguard.dashboard import View
from colabguard.files.undo import Undo
from colabguard.knobs.command import fit_argv
from colabguard.launch import keys, warn
from colabguard.launch.foreground import Foreground
from colabguard.probe import Probe
from colabguard.records import Cause
from colabguard.records.events import EventLog
from colabguard.records.run import Evidence, Job, RunRecord
from colabguard.storage import runs
from colabguard.storage.checkpoint_folder import CheckpointFolder
from colabguard.storage.scratch import Scratch
from colabguard.watch import Subject
from colabguard.watch.heartbeat import Heartbeat
from colabguard.watch.meter import Meter
from colabguard.watch.tree import Tree
from colabguard.watch.watchdog import Watchdog


class CommandLauncher:
    def __init__(self, argv: list[str], run: RunRecord, view: View, scratch: Scratch) -> None:
        self._argv, self._view, self._scratch = argv, view, scratch
        self._text = shlex.join(argv)
        self.key = keys.of_command(self._text, run.options)
        role = f"{os.uname().nodename}-{os.environ.get('RANK', 0)}"  # the nodes and ranks of a job share their folder
        tell = functools.partial(warn, run, view)
        self._checkpoints = CheckpointFolder(run.options, scratch, keys.digest(self._text), tell, keys.digest(role))
        self.files = Undo(scratch.folder, keys.digest(self._text), run, runs.record)
        self._input_at: int | None = None
        with contextlib.suppress(OSError):
            self._input_at = os.lseek(0, 0, os.SEEK_CUR)

    @contextlib.contextmanager
    def launch(self, job: Job) -> Iterator[Subject]:
        job.run.amend(start="spawn")
        self.files.take_back(None)
        if self._input_at is not None:
            os.lseek(0, self._input_at, os.SEEK_SET)
        elif job.attempt.number > 1 and Path("/dev/stdin").is_fifo():
            job.run.note("Standard input is a pipe, so a retry does not get what the failed attempt had read from it.")
        folder = self._scratch.attempt_folder(job.plan(str(self._checkpoints.path)))
        argv = fit_argv(self._argv, os.getcwd(), Probe(str(folder), "cell"))
        self.files.starting(self._argv)
        with Tree(terminal=sys.stdout.isatty() and sys.stderr.isatty()) as tree:
            tree.spawn(argv, {**os.environ, **scripts.environment(str(folder), os.environ)})
            yield _Command(self._text, tree, folder, self._view)

    def obstacle(self, run: RunRecord) -> str | None:
        return self.files.obstacle(None)

    def settle(self, run: RunRecord) -> None:
        if run.attempts[-1].evidence.succeeded:
            self._checkpoints.clear()

    def close(self) -> None:
        self.files.close()
        self._checkpoints.close()


class _Command(Foreground):
    def __init__(self, text: str, tree: Tree, folder: Path, view: View) -> None:
        super().__init__(tree, folder, Meter(), view)
        self._text = text
        self._refusal: OSError | None = None  # of its output

    def wait(self, watchdog: Watchdog, heartbeat: Heartbeat) -> None:
        watchdog.started()
        self.serve(watchdog, heartbeat)

    def relay(self, descriptor: int, name: str, observe: Callable[[str], None]) -> None:
        """Pass one of the command's outputs on as bytes, which need not be text."""
        stream = getattr(sys, name).buffer

        def copy(data: bytes) -> None:
            try:
                stream.write(data)
                stream.flush()
            except OSError as error:  # its reader has gone or the disk is full, and the command must find that out
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), stream.fileno())
                self.pump.forget(descriptor)
                self.tree.hang_up(descriptor)
                self._refusal = error

        self.pump.relay(descriptor, observe, copy)

    def conclude(self, watchdog: Watchdog) -> Evidence:
        evidence = watchdog.evidence
        evidence.command, evidence.exit_code = self._text, self.tree.exit_code
        evidence.errors, evidence.shortage = watchdog.reports.errors, unnoticed_shortage(EventLog(self.folder))
        if self._refusal and not evidence.verdict and _met_broken_pipe(evidence):
            evidence.log, evidence.errors = f"OSError: {self._refusal}", ()  # its last output is data, and no lead
            evidence.cut_off = isinstance(self._refusal, BrokenPipeError)
        evidence.succeeded = not (evidence.exit_code or evidence.verdict or evidence.shortage)
        if evidence.succeeded:
            self.tree.release()
        elif self.interrupted or evidence.cut_off:
            evidence.verdict = Cause.INTERRUPTED
        return evidence


def _met_broken_pipe(evidence: Evidence) -> bool:
    """Whether the command ended by SIGPIPE, by Python's failure to flush (120), or by a write's error."""
    said = " ".join([evidence.log[-500:], *(error.message for error in evidence.errors[:1])])
    by_status = evidence.exit_code in (-signal.SIGPIPE, 128 + signal.SIGPIPE, 120)
    return by_status or (bool(evidence.exit_code) and os.strerror(errno.EPIPE) in said)

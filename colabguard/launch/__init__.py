"""The ways to start an attempt. Each is a Launcher in a file of its own."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

from colabguard.dashboard import View
from colabguard.files.undo import Undo
from colabguard.records.run import Job, RunRecord
from colabguard.watch import Subject


class Launcher(Protocol):
    files: Undo

    def launch(self, job: Job) -> AbstractContextManager[Subject]:
        """Take back the last attempt's files and start this one, or raise NoRetry. No failed process outlives it."""

    def obstacle(self, run: RunRecord) -> str | None:
        """Why a retry could not find variables and files as they were where it goes on. It completes "because"."""

    def settle(self, run: RunRecord) -> BaseException | None:
        """The last attempt stands: keep its work, or offer what was saved. Returns the exception that it ended in."""


def warn(run: RunRecord, view: View, text: str) -> None:
    """Say it now, before the work is done, and again in the report."""
    view.announce(text)
    run.note(text)

"""Own a tree of processes: watch it, end it, and say what was seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from colabguard.records import Cause
from colabguard.records.run import Evidence, Job
from colabguard.watch.heartbeat import Heartbeat
from colabguard.watch.watchdog import Target, Watchdog


class Subject(Target, Protocol):
    """An attempt that has been launched."""

    def wait(self, watchdog: Watchdog, heartbeat: Heartbeat) -> None:
        """Until it is over. Meanwhile pass its output to the watchdog, and keep the heartbeat going."""

    def conclude(self, watchdog: Watchdog) -> Evidence | None:
        """The watchdog's evidence, with how it ended. None if it turned back before it ran any of the cell."""


def watch(
    subject: Subject,
    job: Job,
    chores: Sequence[Callable[[], object]],
    is_undersized: Callable[[], bool],
    cure: Callable[[Evidence], None],
) -> Evidence | None:
    def make_way() -> None:
        if job.measures and not subject.meter.own and is_undersized():
            watchdog.end(Cause.UNDERSIZED)

    with Watchdog(subject, job, cure) as watchdog:
        subject.wait(watchdog, Heartbeat(job.run, *chores, make_way))
    return subject.conclude(watchdog)

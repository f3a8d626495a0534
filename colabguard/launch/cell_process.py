"""A cell's own process, as the watch sees it."""

from __future__ import annotations

import signal
from pathlib import Path

from colabguard.child.assignment import Farewell
from colabguard.child.channel import Channel
from colabguard.child.failures import unnoticed_shortage
from colabguard.launch.calls import Calls
from colabguard.launch.foreground import Foreground
from colabguard.launch.notebook import Notebook
from colabguard.records import Cause
from colabguard.records.events import EventLog
from colabguard.records.run import Evidence
from colabguard.system import interrupts
from colabguard.watch import signals
from colabguard.watch.heartbeat import Heartbeat
from colabguard.watch.meter import Meter
from colabguard.watch.tree import Tree
from colabguard.watch.watchdog import Watchdog


class CellProcess(Foreground):
    calls: Calls

    def __init__(self, notebook: Notebook, tree: Tree, folder: Path, meter: Meter, channel: Channel) -> None:
        super().__init__(tree, folder, meter, notebook.view)
        self._notebook, self._channel = notebook, channel
        self.evidence: Evidence | None = None

    def wait(self, watchdog: Watchdog, heartbeat: Heartbeat) -> None:
        watchdog.evidence.gpu_for_isolation = self._notebook.card.doubled
        self.calls = calls = Calls(self._notebook.home.shell, self, watchdog, heartbeat, self._channel)
        self.serve(watchdog, heartbeat, lambda: bool(calls.farewell and calls.farewell.lingers))

    def conclude(self, watchdog: Watchdog) -> Evidence | None:
        if self.calls.refusal or self.calls.unloaded:
            return None
        self.evidence = evidence = watchdog.evidence
        farewell, reports = self.calls.farewell, watchdog.reports
        evidence.exit_code = self.tree.exit_code
        if farewell:
            evidence.errors, evidence.exit_code = farewell.errors, int(bool(farewell.errors))
            if farewell.interrupt_waits and self.interrupted:
                interrupts.hold()
            if farewell.command:
                evidence.blame(farewell.command)
            elif reports.errors and self._ignores_its_scripts(farewell) and unnoticed_shortage(EventLog(self.folder)):
                evidence.errors, evidence.exit_code, evidence.finished = (
                    reports.errors,
                    1,
                    False,
                )  # its work is not done
        stopped = bool(evidence.errors) and "KeyboardInterrupt" in evidence.errors[0].types
        if self.killed_by_user or (not evidence.verdict and (stopped or (self.interrupted and not farewell))):
            evidence.verdict = Cause.INTERRUPTED
        if farewell and not evidence.errors and evidence.verdict != Cause.TIMED_OUT:
            evidence.verdict = None  # it had finished when the verdict fell
        evidence.succeeded = bool(farewell) and not evidence.errors and not evidence.verdict
        if farewell and evidence.succeeded:
            loaders = {pid for pid in self.members.pids if reports.roles.get(pid) == "worker"}
            signals.send(() if farewell.lingers else loaders, signal.SIGKILL)
            self.tree.release()
        return evidence

    def _ignores_its_scripts(self, farewell: Farewell) -> bool:
        """It ran them through subprocess or os, and either raised for their failure or never looked."""
        if farewell.errors:
            return "CalledProcessError" in farewell.errors[0].types
        cell = self._notebook.cell
        return bool(cell.reach.mentions & {"subprocess", "os"}) and not cell.reads_statuses()

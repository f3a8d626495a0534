"""A run with no cell: the journal and its undoing, in this process."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from colabguard import probe
from colabguard.files import contents, hooks, journal, log
from colabguard.files.undo import Undo
from colabguard.records.plan import Plan
from colabguard.records.run import RunRecord
from colabguard.storage.scratch import Scratch
from colabguard.system.profiler import profile


def tree(top):
    """Each path under it, with its contents, its link's target, or None for a folder."""
    found = {}
    for path in Path(top).rglob("*"):
        mode = path.lstat().st_mode
        if not stat.S_ISFIFO(mode):
            data = os.readlink(path) if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(mode) else None
            found[str(path.relative_to(top))] = data
    return found


class Recording:
    def __init__(self, folder):
        self.scratch = Scratch(Path(tempfile.mkdtemp(dir=folder)))
        self.run = RunRecord(profile(), 0, 7)
        self.undo = Undo(self.scratch.folder, "cell", self.run, lambda run: None)
        self.run.begin((), ())
        self._serial = 0

    @contextlib.contextmanager
    def attempt(self):
        with contextlib.closing(probe.install(str(self.scratch.attempt_folder(Plan())), "cell")) as installed:
            hooks.install(installed)
            for descriptor, _, _ in contents.open_for_writing():  # other tests' files, in this same process
                journal.current.scope.leave_out(f"/proc/self/fd/{descriptor}")
            hooks.begin([])
            yield

    def checkpoint(self):
        """Returns its point. Two names take turns, as a store's files do."""
        self._serial += 1
        journal.current.mark(log.MARK, "ab"[self._serial % 2], str(self._serial))
        return "ab"[self._serial % 2], self._serial

    def take_back(self, point=None):
        self.run.begin((), ())
        self.undo.take_back(point)

    def vault(self):
        return list((self.scratch.folder / "files/vault").iterdir())

"""Code that goes on from checkpoints of its own keeps its files in a retry.

Such code looks for a checkpoint before it trains, does not look again between its writes, and writes its progress. Its
files are taken back like all others. When the retry looks, it is shown only the checkpoint, and once it reads that, the
other files come back.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from colabguard.files import log
from colabguard.files.journal import Journal
from colabguard.files.log import Entry
from colabguard.files.scope import is_users_call
from colabguard.probe import Gauge, Probe
from colabguard.system import places

_CHECKPOINT = re.compile(r"ckpt|checkpoint|last|latest|resume|state|progress|snapshot|epoch|\.pth?$", re.IGNORECASE)
_LOADING = re.compile(r"(?:^|_)(?:loads?|read|resume|restore)(?:_|$)")
# A whole number under such a key, in JSON, a pickle or an .npz; or nothing but a number.
_PROGRESS = re.compile(rb'(?:epoch|step|iter)\w*(?:": *\d|(?:q.|r.{4}|\x94)?[KMJ]|\.npy)|\A\d+\s*\Z', re.DOTALL)
_BETWEEN = ("pathlib", "glob", "genericpath", "torch", "numpy", "joblib", "IPython")
_MOST_LOOKS = 50


class _Shown(NamedTuple):
    sought: str  # the file itself, or its folder
    stamp: str
    is_ours: bool  # otherwise it is from before the run


class Looks:
    """In a guarded process: where the user's code asks for what may be its checkpoint."""

    def __init__(self, probe: Probe, journal: Journal) -> None:
        self._probe, self._journal, self._count = probe, journal, 0
        self._sought: set[str] = set()
        self._shown: dict[str, _Shown] = {}

    def looking(self, file: Any, reads: bool = False) -> None:
        journal = self._journal
        if self._count >= _MOST_LOOKS or not isinstance(file, str | os.PathLike) or journal.thread.busy:
            return
        name = "/".join(str(file).split("/")[-1 - reads :])
        if not (_CHECKPOINT.search(name) and is_users_call(*_BETWEEN) and (path := journal.full_path(file))):
            return
        self._count += 1
        if path in self._sought:
            journal.log.write(log.LOOKED, path, str(os.getpid()))
        elif path not in self._shown and not self._probe.gauges[Gauge.STEPS] and _loads():
            self._sought.add(path)
            journal.mark(log.LOOKED, path, str(os.getpid()))
            self._show(path)
        if reads and self._is_untouched(path):
            sought, name = self._shown[path].sought, places.describe(path)
            self._withdraw()
            journal.go_on(sought)
            self._probe.note(f"The code went on from its own checkpoint, {name}, so its files stayed as they were.")

    def finished(self) -> None:
        """Note that a statement or a script has ended well, and so has nothing to go on from."""
        if self._sought:
            self._withdraw()
            self._sought.clear()
            self._journal.log.write(log.FINISHED, "", str(os.getpid()))

    def _show(self, sought: str) -> None:
        for path, slot in self._journal.told.checkpoints.pop(sought, {}).items():
            with contextlib.suppress(OSError):
                if is_ours := not os.path.lexists(path):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    self._journal.writing(path, log.OVERWRITTEN)
                    with self._journal.unseen():
                        shutil.move(slot, path)
                self._shown[path] = _Shown(sought, log.stamp_of(path), is_ours)

    def _is_untouched(self, path: str) -> bool:
        return path in self._shown and self._shown[path].stamp == log.stamp_of(path)

    def _withdraw(self) -> None:
        for path in [path for path, shown in self._shown.items() if shown.is_ours and self._is_untouched(path)]:
            with contextlib.suppress(OSError):
                os.unlink(path)
        self._shown.clear()


def _loads() -> bool:
    """True if any of the user's functions that are running calls something that could read a checkpoint."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(_LOADING.search(name) for code in codes if places.is_users(code.co_filename) for name in code.co_names)


def found_in(entries: list[Entry], start: int) -> Iterator[tuple[str, int, list[str]]]:
    """For the supervisor: what such code looked for, where in the log, and the files that it then wrote there."""
    looks: dict[str, tuple[int, str]] = {}
    written: dict[str, list[str]] = {}
    refuted: set[str] = set()
    for at, entry in enumerate(entries[start:], start + 1):
        if entry.kind == log.LOOKED:
            if entry.path in written and not os.path.isdir(entry.path):
                refuted.add(entry.path)
            looks.setdefault(entry.path, (at, entry.other))
        elif entry.kind == log.FINISHED:
            looks = {path: look for path, look in looks.items() if look[1] != entry.other}
        elif looks and entry.kind in (log.MADE, log.OVERWRITTEN, log.MOVED):
            path = entry.other if entry.kind == log.MOVED else entry.path
            for sought in looks.keys() & {path, os.path.dirname(path)}:
                written.setdefault(sought, []).append(path)
    for path, (at, _) in looks.items():
        if path not in refuted and any(map(_holds_progress, written.get(path, [])[-5:])):
            yield path, at, list(dict.fromkeys(written[path]))


def _holds_progress(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(2**20)
        return not head.startswith(b"[") and not path.endswith(".jsonl") and bool(_PROGRESS.search(head))
    return False

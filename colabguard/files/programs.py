"""What a program that the user starts does to files. No hook sees inside one, unless it is Python.

The files that its command line writes or removes go to the journal beforehand. What it moves or makes is surveyed
before and after: a file that has moved is known by its inode, and a new one is the program's if it lies at one of the
line's targets. Around a program that we do not know, the survey takes in the working directory, and no difference
can be taken back, since a file that looks new may have been moved there.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import stat
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from colabguard.files import log
from colabguard.files.command_lines import CommandLine, members
from colabguard.files.log import Count, Entry
from colabguard.files.scope import statement

if TYPE_CHECKING:
    from colabguard.files.journal import Journal

MOST_SURVEYED = 4000  # files in the folders of one survey
MOST_SECONDS = 0.1  # for listing those, which on a Drive is slow
MOST_FOLLOWED = 200_000  # files that one line removes or makes
_MOST_SURVEYS = 20  # around the same strangers, after which they are taken to do as they did
_UNSEEN = re.compile(r"\..*|__pycache__|wandb|nohup\.out|.*\.ipynb")  # others write these at any time

Signature = list[int]  # inode, size and time; empty if it is absent


@dataclass
class Survey:
    """The files around a command line before it ran."""

    line: CommandLine
    doomed: dict[str, int]  # the journal has them as removed; with their inodes
    log_length: int = 0
    found: dict[str, Signature] = field(default_factory=dict)
    listed: list[str] = field(default_factory=list)  # the folders all of whose entries are among those
    apart: list[str] = field(default_factory=list)  # caches among those
    landing: dict[str, list[str]] = field(default_factory=dict)  # what the folders held into which archives unpack
    is_whole: bool = True

    def look(self, covers: Callable[[str], bool]) -> None:
        line, deadline = self.line, time.monotonic() + MOST_SECONDS
        tops = [_first_absent(path) for path in line.targets]  # as `mkdir -p` makes them
        queue = deque(dict.fromkeys(filter(covers, [*tops, *line.targets, *line.around])))
        self.found = {path: _signature(path) for path in (*queue, *line.moved, *line.removed) if covers(path)}
        self.landing = {folder: _inside(folder, unseen_too=True) or [] for _, folder in line.archives}
        most, seen = len(self.found) + MOST_SURVEYED, set[str]()
        while queue and len(self.found) < most and time.monotonic() < deadline:
            if (folder := queue.popleft()) in seen or not os.path.isdir(folder):
                continue
            seen.add(folder)
            self.is_whole &= (inside := _inside(folder, MOST_SURVEYED)) is not None
            if inside is not None:
                self.listed.append(folder)
                self.found |= {path: _signature(path) for path in inside}
                self.apart += itertools.filterfalse(covers, inside)
                queue += (path for path in inside if os.path.isdir(path) and covers(path))
        self.is_whole &= not queue

    def changes(self, place: str, accounted: set[str]) -> list[Entry]:
        """What differs now, as entries of the log. The paths in `accounted` have entries of their own."""
        spared = [path for path, inode in self.doomed.items() if _signature(path)[:1] == [inode]]
        entries = [Entry(log.NOT_DONE, path) for path in reversed(spared)]
        unpacked, unexplained = self._unpacked(accounted)
        before: dict[str, Signature] = {path: [] for folder in self.listed for path in _inside(folder) or ()}
        before |= self.found | {path: [] for path in (*unpacked, *self.doomed.keys() - spared)}
        explained = {*self.listed, *(os.path.dirname(path) for path in (*accounted, *self.doomed))}
        gone, new, refilled = dict[str, int](), list[str](), set(self.line.refilled)
        for path in sorted(before.keys() - accounted - set(self.apart)):
            old, now = before[path], _signature(path)
            if old == now or (old and now and _lies_in(path, refilled)):
                continue
            if old[:1] != now[:1]:
                gone |= {path: old[0]} if old else {}
                new += [path] if now else []
            elif path not in explained:
                unexplained.append(path)
        # What Python has put there may have come from anywhere.
        unexplained += {*self.line.moved} & {each for path in accounted if self.line.moved for each in _and_above(path)}
        unexplained += self.line.around[-1:] * self.line.moves_blindly
        gone = {path: gone[path] for path in _tops(gone)}
        came = [each for path in _tops(new) for each in self._origins(path, gone, accounted, unexplained)]
        entries += [Entry(log.REMOVED, path, place=place) for path in gone]
        return [*entries, *came, *(Entry(log.EDITED, path, place=place) for path in unexplained)]

    def _unpacked(self, accounted: set[str]) -> tuple[list[str], list[str]]:
        """What has appeared where archives unpack that the line fetched itself: theirs, and what may be."""
        theirs, doubtful = list[str](), list[str]()
        for archive, folder in self.line.archives:
            appeared = set(_inside(folder) or ()).difference(self.landing[folder], accounted, self.found)
            if (names := members(archive)) is None:
                doubtful += appeared
            else:
                theirs += (path for path in appeared if os.path.basename(path) in names)
        return theirs, doubtful

    def _origins(self, top: str, gone: dict[str, int], accounted: set[str], unexplained: list[str]) -> list[Entry]:
        """How a new file or folder came about. Whatever has moved there is taken out of `gone`."""
        entries, paths, by_inode = [], [top], {inode: path for path, inode in gone.items()}
        folders = {top} if os.path.isdir(top) and not os.path.islink(top) else set()
        for path in paths:
            # A freed inode is soon given to another file, so its size and time must match too.
            source = by_inode.get(now[0]) if gone and not self.line.strangers and (now := _signature(path)) else None
            if source in gone and self.found[source] == now:
                entries.append(Entry(log.MOVED, source, path))
                del gone[source]
                continue
            if len(paths) > MOST_FOLLOWED or (self.line.strangers and not (path in folders or path in accounted)):
                unexplained.append(top)
                return []
            with contextlib.suppress(OSError):
                for each in list(os.scandir(path)) if path in folders else ():
                    paths.append(each.path)
                    folders.update([each.path] * each.is_dir(follow_symlinks=False))
            entries += [] if path in accounted else [Entry(log.MADE_FOLDER if path in folders else log.MADE, path)]
        return entries


class Programs:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._surveys: Counter[tuple[str, ...]] = Counter()
        self._changing: set[tuple[str, ...]] = set()

    def starting(self, given: str | Sequence[str], cwd: str = ".", place: str = "") -> Callable[[], None]:
        """Take in a shell's command line, or a program's arguments. Returns what to call once it has ended."""
        journal, ended = self._journal, lambda: None
        with contextlib.suppress(OSError, ValueError):
            if journal.is_recording():
                line = CommandLine(os.path.realpath(cwd))
                with journal.unseen():
                    line.read(given) if isinstance(given, str) else line.run(given)
                if line.targets or line.removed or line.archives or line.strangers:
                    ended = self._survey(line, place or statement())
                for path, how in line.written:
                    journal.writing(path, log.OVERWRITTEN if _lies_in(path, set(line.removed)) else how)
        return ended

    def _survey(self, line: CommandLine, place: str) -> Callable[[], None]:
        journal, names = self._journal, tuple(dict.fromkeys(line.strangers))
        place += f", with {', '.join(names[:5])}" * any(name not in place for name in names)
        self._surveys[names] += 1
        if names and self._surveys[names] > _MOST_SURVEYS:
            if names in self._changing:
                journal.log.write(log.EDITED, line.around[-1], place=place)
                journal.log.counts[Count.HAZARDS] += 1
            return lambda: None
        doomed = [path for top in line.removed for path in journal.removing_all(top, MOST_FOLLOWED) or ()]
        entry = Entry(log.PROGRAM, "", f"survey-{os.getpid()}-{time.monotonic_ns()}", "", place)
        with journal.unseen():
            survey = Survey(line, {path: os.lstat(path).st_ino for path in doomed})
            survey.look(journal.scope.covers)
            journal.log.write(*entry)
            survey.log_length = journal.log.length()
            Path(journal.log.folder, entry.other).write_text(json.dumps({**vars(survey), "line": vars(line)}))

        def ended() -> None:
            if journal.is_recording():
                with journal.unseen():
                    changed = bool(changes_of(entry, journal.log) or doomed)
                journal.log.counts[Count.HAZARDS] += changed or bool(names and not survey.is_whole)
                self._changing.update([names] * changed)

        return ended


def changes_of(program: Entry, where: log.Log) -> list[Entry]:
    """What the program changed. That is settled by the first to ask, once it has ended or been killed."""
    before, after = Path(where.folder, program.other), Path(where.folder, f"{program.other}-changes")
    with contextlib.suppress(FileNotFoundError):
        return log.decode(after.read_bytes())
    try:
        stored = json.loads(before.read_text())
        survey = Survey(**stored | {"line": CommandLine(**stored["line"])})
    except (OSError, ValueError):
        return [Entry(log.EDITED, os.getcwd(), place=program.place)]
    since = (each for each in where.read(survey.log_length) if each.kind not in (log.LOOKED, log.PROGRAM))
    entries = survey.changes(program.place, {path for each in since for path in each[1:3]})
    with contextlib.suppress(OSError):
        (draft := after.with_suffix(".draft")).write_bytes(log.encode(entries))
        draft.replace(after)
        before.unlink()
    return entries


def _tops(paths: Collection[str]) -> list[str]:
    """Those that lie in none of the others."""
    others = set(paths)
    return [path for path in paths if not _lies_in(os.path.dirname(path), others)]


def _lies_in(path: str, folders: set[str]) -> bool:
    return not folders.isdisjoint(_and_above(path))


def _and_above(path: str) -> Iterable[str]:
    while path.strip("/"):
        yield path
        path = path.rpartition("/")[0]


def _first_absent(path: str) -> str:
    return [path, *itertools.takewhile(lambda each: not os.path.lexists(each), _and_above(path))][-1]


def _signature(path: str) -> Signature:
    try:
        status = os.lstat(path)
    except (OSError, ValueError):
        return []
    is_data = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode)
    return [status.st_ino, status.st_size, status.st_mtime_ns] if is_data else []


def _inside(folder: str, most: int = 2**62, *, unseen_too: bool = False) -> list[str] | None:
    """None if it is no folder, or holds more than `most`."""
    found: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in () if os.path.islink(folder) else entries:
                found += [entry.path] * (unseen_too or not _UNSEEN.fullmatch(entry.name))
                if len(found) > most:
                    return None
    except (OSError, ValueError):
        return None
    return None if os.path.islink(folder) else found

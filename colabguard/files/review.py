"""Reads a stretch of the log against the files as they are now: what must be undone, and what cannot be.

It follows each file through renames, in a tree like the file system's. Once an entry can take a file back whole, the
later ones for that file are dropped. A file that differs from how its last writer left it was changed by someone else.
"""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from colabguard.files import contents, log, programs
from colabguard.files.log import Entry, size_in, stamp_of
from colabguard.files.vault import DATABASE

_MAY_FAIL = (log.MOVED, log.REMOVED, log.REMOVED_FOLDER, log.OVERWRITTEN)


@dataclass(eq=False, slots=True)
class _File:
    inside: dict[str, _File] | None = None
    first: Entry | None = None  # the first change to its contents
    whole: bool = False  # an entry takes back all that follows
    vanished: bool = False  # it was made and removed again
    uncopied: Entry | None = None  # it was opened for changes, and nothing was kept
    writers: int = 0
    left_as: str = ""  # the stamp that the last writer saw
    foreign: bool = False
    unchanged: bool = False


@dataclass(frozen=True)
class Obstacle:
    entry: Entry
    shared: bool = False  # someone else writes to it too; otherwise its old contents are gone


@dataclass
class Review:
    todo: list[Entry] = field(default_factory=list)  # in the order of the log
    left: list[str] = field(default_factory=list)  # files that someone else has changed since
    obstacle: Obstacle | None = None


def review(entries: list[Entry], where: log.Log) -> Review:
    reader = _Reader(where.vault)
    for entry in _as_it_happened(entries, where):
        reader.take(entry)
    return reader.conclude()


def _as_it_happened(entries: list[Entry], where: log.Log) -> list[Entry]:
    """With each program's changes in its place, and without those that were not made after all."""
    kept: list[Entry] = []
    for written in entries:
        for entry in programs.changes_of(written, where) if written.kind == log.PROGRAM else (written,):
            if entry.kind != log.NOT_DONE:
                kept.append(entry)
                continue
            for at in range(len(kept) - 1, -1, -1):
                if kept[at].path == entry.path and kept[at].kind in _MAY_FAIL:
                    del kept[at]
                    break
    return kept


class _Reader:
    def __init__(self, vault: str) -> None:
        self._vault, self._root = vault, _File()
        self._todo: list[tuple[Entry, _File | None]] = []
        self._result = Review()
        self._folder: tuple[str | None, dict[str, _File]] = None, {}

    def take(self, entry: Entry) -> None:
        kind = entry.kind
        if kind in (log.MADE_FOLDER, log.REMOVED_FOLDER, log.SENT):
            self._todo.append((entry, None))
        elif kind in (log.MADE, log.LINKED):
            self._made(entry)
        elif kind == log.MOVED:
            file = self._pop(entry.path)
            folder, name = self._folder_of(entry.other)
            folder[name] = file
            self._todo.append((entry, None))
        elif kind == log.REMOVED:
            self._compare(file := self._pop(entry.path), entry.stamp)
            file.vanished = bool(file.first and file.first.kind in (log.MADE, log.LINKED))
            if not file.vanished and (not file.whole or self._has_slot(entry)):
                self._needs_slot(entry)
                self._todo.append((entry, None))
        elif kind == log.CLOSED:
            file = self._get(entry.path)
            file.writers, file.left_as = max(file.writers - 1, 0), entry.stamp
        elif kind in (log.APPENDED, log.OVERWRITTEN, log.EDITED):
            self._written(entry, self._get(entry.path))

    def conclude(self) -> Review:
        result, in_place = self._result, dict[str, _File]()
        for path, file in _walk("", self._root):
            if not file.first:
                continue
            self._compare(file, now := stamp_of(path))
            if file.uncopied and size_in(stamp_of(f"{path}-wal") or "0"):
                self._block(file.uncopied)
            if file.first.kind in (log.APPENDED, log.EDITED) and now:
                file.unchanged = self._is_unchanged(file.first, path, now)
                in_place |= {} if file.unchanged else {path: file}
                if file.first.kind == log.APPENDED and not file.whole and size_in(now) < size_in(file.first.stamp):
                    self._block(file.first)
            elif file.foreign and now:
                result.left.append(path)
        shared = contents.written_by_others() if in_place else set()
        for path, file in in_place.items():
            if file.first and (file.foreign or path in shared):
                self._block(file.first, shared=True)
        for entry, changed in self._todo:
            if not (changed and (changed.foreign or changed.unchanged or changed.vanished)):
                result.todo.append(entry)
        return result

    def _made(self, entry: Entry) -> None:
        folder, name = self._folder_of(entry.path)
        if not (file := folder.get(name)) or not file.first or file.first.kind != log.MADE:
            source = self._get(entry.other) if entry.kind == log.LINKED else _File(whole=True)
            source.writers += 1  # it may now be changed under the other name
            file = folder[name] = _File(first=entry, whole=True) if source.whole else _File()
            self._todo.append((entry, file))
        file.writers += 1

    def _written(self, entry: Entry, file: _File) -> None:
        self._compare(file, entry.stamp)
        file.writers += 1
        is_first, file.first = not file.first, file.first or entry
        if file.whole or (entry.kind == log.APPENDED and not is_first):
            return
        if entry.kind == log.EDITED and not self._has_slot(entry):
            file.uncopied = file.uncopied or entry
            return
        if entry.kind != log.APPENDED:
            self._needs_slot(entry)
            file.whole, file.uncopied = True, None
        self._todo.append((entry, file))

    def _compare(self, file: _File, now: str) -> None:
        if file.uncopied and now != file.uncopied.stamp:
            self._block(file.uncopied)
        if file.left_as and not file.writers and now and now != file.left_as:
            (size, time), (old_size, old_time) = (map(int, each.split()) for each in (now, file.left_as))
            file.foreign |= size != old_size or time > old_time  # a copy is given its source's time after it is closed

    def _is_unchanged(self, first: Entry, path: str, now: str) -> bool:
        if first.stamp != now:
            return False
        if first.other.endswith(DATABASE):
            return not size_in(stamp_of(f"{path}-wal") or "0")
        return not self._has_slot(first) or filecmp.cmp(path, f"{self._vault}/{first.other}", shallow=False)

    def _has_slot(self, entry: Entry) -> bool:
        return bool(entry.other) and os.path.lexists(f"{self._vault}/{entry.other}")

    def _needs_slot(self, entry: Entry) -> None:
        if not self._has_slot(entry):
            self._block(entry)

    def _block(self, entry: Entry, shared: bool = False) -> None:
        self._result.obstacle = self._result.obstacle or Obstacle(entry, shared)

    def _get(self, path: str) -> _File:
        folder, name = self._folder_of(path)
        return folder.get(name) or folder.setdefault(name, _File())

    def _pop(self, path: str) -> _File:
        folder, name = self._folder_of(path)
        if (file := folder.pop(name, None)) and file.inside:
            self._folder = None, {}
        return file or _File()

    def _folder_of(self, path: str) -> tuple[dict[str, _File], str]:
        parent, _, name = path.rpartition("/")
        if parent != self._folder[0]:
            file, inside = self._root, {}
            for part in (*parent.split("/")[1:], None):
                inside = file.inside = {} if file.inside is None else file.inside
                file = file if part is None else inside.setdefault(part, _File())
            self._folder = parent, inside
        return self._folder[1], name


def _walk(path: str, folder: _File) -> Iterator[tuple[str, _File]]:
    for name, file in (folder.inside or {}).items():
        yield f"{path}/{name}", file
        if file.inside:
            yield from _walk(f"{path}/{name}", file)

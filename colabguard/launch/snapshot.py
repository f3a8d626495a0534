"""The state before a cell that runs in the kernel, so that a retry can start from it.

Only what can change is copied. Frozen weights, and data that is too large, have a checksum: if they did change, there
is no retry.
"""

from __future__ import annotations

import contextlib
import gc
import logging.handlers
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from colabguard.launch import card
from colabguard.launch.notebook import Notebook
from colabguard.records.units import GB
from colabguard.resume.signatures import is_a
from colabguard.state import archive, changes, registry, scopes, settings
from colabguard.state.archive import Archive
from colabguard.state.baseline import Baseline, Region
from colabguard.state.memory import Bytes
from colabguard.state.pickling import Lost
from colabguard.system import faults, libraries, memory

MOST_COPIED_FROM_RAM = 2 * GB
_GONE = object()


class Snapshot:
    def __init__(self, notebook: Notebook) -> None:
        self._notebook, self._sent, self._namespace = notebook, notebook.sent, notebook.home.namespace
        superseded = notebook.card.superseded - {name for scope, name in self._sent.ends if not scope}
        self._variables = {name: value for name, value in self._namespace.items() if name not in superseded}
        self._superseded = {name: self._loosely(name) for name in superseded}
        self._checksummed: dict[int, Region] = {}  # by the id of each object that owns some of it
        self._copied_late: list[tuple[Region, Bytes]] = []
        connections = (
            each for each in self._sent.table if is_a(each, "sqlite3", "Connection") and not _is_closed(each)
        )
        self._connections = [(each, each.total_changes, each.in_transaction) for each in connections]
        self._handlers = {logger: list(logger.handlers) for logger in _loggers()}
        self._archive: Archive | None = None
        # Without one, only a failure before the first step is retried.
        with faults.tolerated("copying the state"), memory.bounded():
            self._archive = self._write()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A weight that an optimizer turns out to train is copied just before its first step."""
        with contextlib.ExitStack() as stack:
            for before_updates in libraries.hooks("before_updates") if self._checksummed else ():
                stack.callback(before_updates(self._copy_late))
            yield

    def obstacle(self, steps: int) -> str | None:
        for connection, rows, uncommitted in self._connections:
            if not _is_closed(connection) and connection.total_changes != rows and (uncommitted or _in_ram(connection)):
                return (
                    "the cell changed an SQLite database that is in RAM or in a transaction, of which no copy is kept"
                )
        if self._archive is None:
            return "the weights had changed, and no copy of them could be kept" if steps else None
        regions = {region.anchor: region for region in self._checksummed.values()}
        if changed := next((region for region in regions.values() if not self._is_unchanged(region)), None):
            name = next(key[1] for key, positions in self._sent.by_variable() if changed.anchor in positions)
            return f"the cell changed frozen weights or large data in `{name}`, of which no copy is kept"
        return None

    def roll_back(self) -> None:
        for connection, _, uncommitted in self._connections:
            if not (uncommitted or _is_closed(connection)):
                connection.rollback()
        self._roll_back_logging()
        namespace = self._namespace
        variables = self._variables | {name: find() for name, find in self._superseded.items()}
        for name in namespace.keys() - variables.keys():
            del namespace[name]
        namespace.update(variables)
        for name in (name for name in self._superseded if variables[name] is _GONE):
            del namespace[name]
            if name in self._notebook.cell.reach.deletes:
                namespace[name] = Lost("a variable that the cell deletes")
        if self._archive:
            for drop_gradients in libraries.hooks("drop_gradients"):
                drop_gradients(self._sent.table)
            gc.collect()
            changes.Decoded(self._archive, self._sent, self._notebook.home).apply()
        for region, data in self._copied_late:
            data.copy_to(region.span)
        for handler in (each for handlers in self._handlers.values() for each in handlers):
            if isinstance(handler, logging.handlers.BaseRotatingHandler) and handler.stream:
                handler.stream.close()  # it may be at another file by now, and opens the right one again
                handler.stream = None
        gc.collect()
        card.trim()

    def _roll_back_logging(self) -> None:
        """A handler that the cell added would log each line twice, or to a file that is taken back."""
        for logger in _loggers():
            for handler in set(logger.handlers).difference(self._handlers.get(logger, ())):
                logger.removeHandler(handler)
                handler.close()

    def _loosely(self, name: str) -> Callable[[], Any]:
        """Finds the variable's old value while it lives, without keeping its GPU memory from being freed."""
        value = self._namespace[name]
        if isinstance(value, list | tuple | dict | set):
            address, namespace = id(value), self._namespace
            return lambda: namespace[name] if id(namespace.get(name)) == address else _GONE
        try:
            reference = weakref.ref(value)
        except TypeError:
            return lambda: value
        return lambda: _GONE if (alive := reference()) is None else alive

    def _write(self) -> Archive:
        baseline = Baseline(self._sent, self._notebook.home)
        left_out = set()
        for region in self._not_worth_copying(baseline.regions):
            left_out.add(region.anchor)
            self._checksummed |= {id(self._sent.table[position]): region for position in region.members}
        entries = [each for each in baseline.everything() if not (each[0] == "memory" and each[1] in left_out)]
        entries += [("extra", "settings", settings.read())]
        entries += [("set", key, value) for key, value in baseline.variables.items() if key[0]]
        process = {"environment": {}, "path": list(map(str, sys.path)), "cwd": os.getcwd()}
        path = self._notebook.scratch.folder / "snapshot"
        try:
            changes.write(path, baseline, entries, {"process": process})
            return Archive(path)
        finally:
            path.unlink(missing_ok=True)

    def _not_worth_copying(self, regions: list[Region]) -> Iterator[Region]:
        frozen, table = card.frozen_memory(self._sent, self._notebook.cell), self._sent.table
        disk, from_ram = shutil.disk_usage(self._notebook.scratch.folder).free // 2, MOST_COPIED_FROM_RAM
        for region in sorted((each for each in regions if each.span.writable), key=lambda each: each.span.size):
            size, on_host = region.span.size, region.span.on_host
            is_frozen = any(id(table[position]) in frozen for position in region.members)
            if is_frozen or size > disk or (on_host and size > from_ram):
                yield region
            else:
                disk, from_ram = disk - size, from_ram - size * on_host

    def _is_unchanged(self, region: Region) -> bool:
        for position, place in region.members.items():
            span = registry.adapters().span_of(self._sent.table[position])
            if span is None or (span.address, span.size) != place:
                return False
        return region.span.hashes() == region.hashes

    def _copy_late(self, owners: list[object]) -> None:
        due = {region.anchor: region for owner in owners if (region := self._checksummed.get(id(owner)))}
        regions = [region for region in due.values() if self._is_unchanged(region)]
        for region in due.values():  # one that has changed already still rules out a retry, but is not asked again
            for position in region.members:
                self._checksummed.pop(id(self._sent.table[position]), None)
            self._checksummed[-1 - region.anchor] = region
        if regions:
            with contextlib.suppress(OSError):
                copies = archive.copies(self._notebook.scratch.folder / "late", [region.span for region in regions])
                self._copied_late += zip(regions, copies, strict=True)
                for region in regions:
                    del self._checksummed[-1 - region.anchor]


def _loggers() -> list[logging.Logger]:
    named = (each for name, each in list(logging.root.manager.loggerDict.items()) if scopes.is_users_logger(name))
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def _is_closed(connection: Any) -> bool:
    with contextlib.suppress(connection.ProgrammingError):
        return connection.total_changes < 0
    return True


def _in_ram(connection: Any) -> bool:
    cursor = connection.cursor()
    cursor.row_factory = None
    return not cursor.execute("pragma database_list").fetchone()[2]

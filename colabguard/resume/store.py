"""The checkpoints of one cell, or of one call that trains, in two files that take turns.

While one is being written the other is whole, and a checksum tells which. Reusing two names also keeps a Drive's
bin from filling up. A cell has a third, its floor: the checkpoint after the last statement that must not run again. It
stays, since the later ones may be of no use with another size. It lies in the run's own folder, since a new runtime
lacks that statement's files.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from colabguard.files import journal, log
from colabguard.resume import released
from colabguard.state import registry
from colabguard.state.adapters import Unmovable
from colabguard.state.archive import Archive, Damaged, Piece
from colabguard.system import interrupts

FLOOR = "floor.checkpoint"
WRITE_SPEED = 300e6  # bytes a second, for guessing what the first checkpoint will cost
Write = Callable[[Path, dict[str, Any], set[Piece]], set[Piece]]  # (file, meta, what it holds) -> what it holds now


class Store:
    """`pattern` is the files' name, with {} for their letter. `note` is told of those that are passed over."""

    def __init__(self, folder: Path | str, note: Callable[[str], object], pattern: str = "{}.checkpoint") -> None:
        self._paths = [Path(folder, pattern.format(letter)) for letter in "ab"]
        self._note = note
        self.current: Path | None = None  # the one that was last written or gone on from, and is kept longest
        self._serial: int | None = None
        self._present: dict[Path, set[Piece]] = {}

    @classmethod
    def of_cell(cls, folder: Path | str, scratch: Path | str, note: Callable[[str], object]) -> Store:
        store = cls(folder, note)
        store._paths.append(Path(scratch, FLOOR))
        return store

    def found(self) -> list[Archive]:
        """Those whose index is whole, newest first."""
        found = []
        for path in self._paths:
            with self._passing_over(path):
                found.append(read(path))
        return sorted(found, key=lambda each: -each.meta["serial"])

    def whole(self) -> Iterator[Archive]:
        """Those whose checksums match too, which takes reading them."""
        for checkpoint in self.found():
            with self._passing_over(checkpoint.path):
                checkpoint.verify()
                yield checkpoint

    def save(self, what: str, write: Write, *, keep_current: bool = False, floor: bool = False) -> bool:
        """A disk that refuses costs the checkpoint, not the run. With `keep_current`, the next replaces this one."""
        if self._serial is None:
            found = self.found()
            self._serial = found[0].meta["serial"] if found else 0
            self.current = self.current or (found[0].path if found else None)
        path = self._paths[2 if floor else self.current == self._paths[0]]
        self._serial += 1
        mark(log.MARK, str(path), str(self._serial))
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with interrupts.deferred():
                meta = {"format": released.FORMAT, "serial": self._serial}
                self._present[path] = write(path, meta, self._present.pop(path, set()))
        except Unmovable:  # the caller knows whether that is worth a word
            raise
        except Exception as error:
            if isinstance(error, OSError):  # on a full disk, the run needs that room more
                remove(path)
            why = getattr(error, "strerror", None) or str(error)[:200]
            self._note(f"A checkpoint of {what} could not be written, and it went on without: {why}")
            return False
        if not (keep_current or floor):
            self.current = path
        return True

    def begin(self) -> None:
        """A call begins, whose checkpoints these are."""
        mark(log.CALLED, str(self._paths[0].with_suffix("")))

    def go_on(self, checkpoint: Archive) -> None:
        """The call goes on from it, so the files that it had written by then come back."""
        self.current = checkpoint.path
        if journal.current:
            journal.current.go_on(str(checkpoint.path))
            mark(log.MARK, str(checkpoint.path), str(checkpoint.meta["serial"]))

    def drop_others(self) -> None:
        for path in self._paths:
            if path != self.current:
                remove(path)

    @contextlib.contextmanager
    def _passing_over(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (Damaged, OSError) as error:
            self._note(f"The checkpoint {path} was passed over: {error}.")


class Pace:
    """When to save: every so many seconds, or else in at most 1% of the time."""

    def __init__(self, every: float | None, estimate: Callable[[], float]) -> None:
        self._every, self._estimate = every, estimate
        self._last = time.monotonic()
        self._cost: float | None = None
        self.once = 0.0  # seconds of the checkpoint that is being saved which no later one will take

    def is_due(self, least: float = 1.0, allowance: float = 0.0) -> bool:
        unsaved = time.monotonic() - self._last
        if self._every is not None:
            return unsaved >= self._every
        # Well under 1%, since one checkpoint may cost more than the one before.
        return unsaved >= least and (self._cost or self._estimate()) <= unsaved / 150 + allowance

    def is_affordable(self, allowance: float = 0.0) -> bool:
        """True if a checkpoint that would spare more than time costs at most a tenth of the unsaved work."""
        return (self._cost or self._estimate()) <= (time.monotonic() - self._last) / 10 + allowance

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._last = time.monotonic()
        self._cost, self.once = self._last - began - self.once, 0.0


def mark(kind: str, name: str, other: str = "") -> None:
    """Note how the files are at a point that a retry may go on from."""
    if journal.current:
        for flush in registry.adapters().flushers:
            flush()
        journal.current.mark(kind, name, other)


def point_of(checkpoint: Archive | None) -> tuple[str, int] | None:
    """What its mark is called."""
    return (str(checkpoint.path), checkpoint.meta["serial"]) if checkpoint else None


def read(path: Path) -> Archive:
    return released.upgraded(Archive(path))


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

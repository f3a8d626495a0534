"""The supervisor's side: can the files be taken back to a mark, doing so, and what becomes of them in the end."""

from __future__ import annotations

import contextlib
import errno
import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from colabguard.files import contents, log, own_checkpoints, steps, vault
from colabguard.files.journal import Journal
from colabguard.files.log import Count, Entry, Log
from colabguard.files.programs import Programs
from colabguard.files.review import Obstacle, Review, review
from colabguard.files.scope import Scope
from colabguard.files.shelf import Shelf
from colabguard.files.steps import Step
from colabguard.files.vault import Vault
from colabguard.records.errors import NoRetry
from colabguard.records.run import RunRecord
from colabguard.system import interrupts, places

Point = tuple[str, int]  # a checkpoint's name and serial number

_WORDS = {log.MADE: "new", log.LINKED: "new", log.MADE_FOLDER: "new", log.REMOVED_FOLDER: "removed"}
_WORDS |= {log.APPENDED: "appended to"}


class Undo:
    """`name` stands for the cell or command, and `record` writes the history."""

    def __init__(self, scratch: Path, name: str, run: RunRecord, record: Callable[[RunRecord], object]) -> None:
        self._run, self._record, self._shelf = run, record, Shelf(name)
        self._log = Log.create(str(scratch / log.FOLDER)) if run.options.retries else None
        self._told = steps.Told()
        self._most_sent: Counter[str] = Counter()
        self._settled = False
        self._starting = 0  # the attempt for which these steps were taken
        self._done: list[tuple[Step, Entry]] = []
        self._to_return: set[str] = set()  # the files that it puts back where it goes on from a checkpoint
        self._shelved: list[Step] = []  # whole files, of all attempts

    def make_room(self) -> None:
        if self._log:
            vault.make_room(self._log)

    def starting(self, argv: list[str]) -> None:
        """The supervisor itself is about to start this program, as the whole attempt."""
        if self._log:
            journal = Journal(self._log.folder, Scope([os.path.dirname(self._log.folder)], in_kernel=False))
            journal.begin()
            Programs(journal).starting(argv, place=shlex.join(argv))
            journal.end()

    def is_harmless(self) -> bool:
        """True if the attempt that is running has made no change that could rule out starting over."""
        return bool(self._log and not self._log.counts[Count.HAZARDS] and not any(map(_is_doubtful, self._log.read())))

    def obstacle(self, point: Point | None) -> str | None:
        """Why the files cannot be as they were at that checkpoint, or else at the start. It completes "because"."""
        assert self._log
        if self._log.counts[Count.GAPS]:
            return "the disk was too full to note which files the attempt changed"
        entries = self._log.read()
        return _describe(review(entries[_after(entries, point) :], self._log).obstacle)

    def take_back(self, point: Point | None) -> None:
        """Make the files as they were there. Raises NoRetry where that fails."""
        if not self._log or len(self._run.attempts) == 1:
            return
        entries = self._log.read()
        start, attempt = _after(entries, point), self._run.attempts[-1]
        if self._starting != attempt.number:
            self._starting, self._done, self._to_return = attempt.number, [], set()
        try:
            with interrupts.deferred(), self._insured(entries[start:]):
                self._undo(entries, start)
            self._tell(entries, start)
            self._log.keep_only(entries[:start])
            self._run.amend(taken_back=_summary([each for _, each in self._done if each.path not in self._to_return]))
        except OSError as error:
            what = places.describe(error.filename) if isinstance(error.filename, str) else "its files"
            raise NoRetry(f"{what} could not be taken back ({error.strerror or error})") from None

    def put_back(self) -> None:
        """Leave the files as the failed attempt did, since the retry will not start after all."""
        while self._done and self._starting == len(self._run.attempts):
            with contextlib.suppress(OSError):  # it stays on the shelf, which the report names
                steps.perform(self._done.pop()[0].inverse())

    def close(self) -> None:
        if not self._settled:  # the run was cut off
            self.settle(succeeded=False, keeps_variables=False)
        if self._log:
            self._log.counts[Count.OVER] = 1
            self._log.close()

    def settle(self, succeeded: bool, keeps_variables: bool) -> None:
        """Empty the shelf, or else name it. Without the last attempt's variables, its files are no more current than
        those that only an earlier attempt got as far as, so these return.
        """
        self._settled = True
        if succeeded:
            return self._shelf.clear()
        for step in () if keeps_variables else self._shelved:
            if not os.path.lexists(step.path):
                with contextlib.suppress(OSError):
                    steps.perform(step.inverse())
        for folder in self._shelf.in_use():
            self._run.note(f"The earlier attempts' files that were taken back are in {folder}.")
        return None

    @contextlib.contextmanager
    def _insured(self, entries: list[Entry]) -> Iterator[None]:
        """Meanwhile a kill leaves a record, and the old contents on the shelf, since the vault goes with the kernel."""
        assert self._log
        spares = []
        for kind, path, slot, *_ in entries:
            if slot and kind in (log.REMOVED, log.OVERWRITTEN, log.EDITED):
                with contextlib.suppress(OSError):  # it has been dropped, or the shelf is on another disk
                    spares.append(self._shelf.place_for(path, 0))
                    os.link(f"{self._log.vault}/{slot}", spares[-1], follow_symlinks=False)
        warning = (
            f"It ended while it was taking back files, so some are not. What it had moved aside is in {self._shelf}."
        )
        if is_needed := any(each.kind != log.MARK for each in entries):
            self._run.notes.append(warning)
            self._record(self._run)
        try:
            yield
        finally:
            for spare in spares:
                Path(spare).unlink(missing_ok=True)
            if is_needed:
                self._run.notes.remove(warning)
                self._record(self._run)

    def _undo(self, entries: list[Entry], start: int) -> None:
        """In pieces that end at marks, so that the steps between two marks can be left for the retry to reverse."""
        assert self._log
        own = list(own_checkpoints.found_in(entries, start))
        spans = [*_calls(entries, start), *((sought, at, len(entries)) for sought, at, _ in own)]
        self._told.checkpoints |= {sought: self._linked(files) for sought, _, files in own}
        end, reached = len(entries), {len(entries): len(self._done)}
        for cut in sorted({start, *(at for _, *ends in spans for at in ends)} - {end}, reverse=True):
            piece = review(entries[cut:end], self._log)
            if piece.obstacle and cut == start:
                raise NoRetry(_describe(piece.obstacle))
            if not piece.obstacle:  # otherwise it is taken back together with the piece before it
                self._reverse(piece)
                end, reached[cut] = cut, len(self._done)
        for name, began, saved in spans:
            if began in reached and saved in reached:
                span = range(reached[saved], reached[began])
                script = {f"{self._starting}-{at}": self._done[at][0].inverse() for at in reversed(span)}
                steps.leave_script(self._log.folder, name, script)
                self._to_return.update(self._done[at][1].path for at in span)
            elif entries[began - 1].kind == log.CALLED:  # its files are past saving, so the call starts again
                Path(name).unlink(missing_ok=True)

    def _linked(self, paths: list[str]) -> dict[str, str]:
        """Each that is there, with a second name or a copy of it."""
        assert self._log
        kept = Vault(self._log)
        found = ((path, os.stat(path)) for path in paths if os.path.isfile(path))
        slots = ((path, kept.link(path, status) or kept.copy(path, status)) for path, status in found)
        return {path: kept.path(slot) for path, slot in slots if slot}

    def _reverse(self, piece: Review) -> None:
        self._still_open = {status.st_ino for _, _, status in contents.open_for_writing()}
        for entry in reversed(piece.todo):
            if not (step := self._step_for(entry)):
                continue
            try:
                steps.perform(step)
            except OSError as error:
                if (step.kind, error.errno) != (steps.REMOVE_FOLDER, errno.ENOTEMPTY):
                    raise
                self._told.left_folders.append(step.path)
                continue
            self._done.append((step, entry))
            if entry.kind == log.APPENDED:  # so that the entries before this one find it as they left it
                with contextlib.suppress(OSError):
                    os.utime(step.path, ns=(int(entry.stamp.split()[1]),) * 2)
            if entry.kind in (log.MADE, log.LINKED) and step.kind == steps.MOVE:
                self._shelved.append(step)
        if piece.left:
            self._run.note(f"Not taken back, since something else had changed it meanwhile: {_listed(piece.left)}.")

    def _step_for(self, entry: Entry) -> Step | None:
        """None where the change was not made after all, or something else has taken the file's place."""
        assert self._log
        kind, path, other = entry[:3]
        attempt, slot, exists = len(self._run.attempts) - 1, f"{self._log.vault}/{other}", os.path.lexists(path)
        if kind == log.SENT:
            return Step(steps.SEND, path)
        if not exists:
            if kind == log.MOVED:
                return Step(steps.MOVE, other, path) if os.path.lexists(other) else None
            if kind == log.REMOVED_FOLDER:
                return Step(steps.MAKE_FOLDER, path, number=int(other))
            return Step(steps.MOVE, slot, path) if kind in (log.REMOVED, log.OVERWRITTEN, log.EDITED) else None
        if os.path.isdir(path) and not os.path.islink(path):
            return Step(steps.REMOVE_FOLDER, path, number=0o777) if kind == log.MADE_FOLDER else None
        if kind == log.MADE and os.lstat(path).st_ino in self._still_open and "tfevents" not in path:
            # A writer that has outlived an attempt in the kernel will go on writing there.
            return Step(steps.CUT, path, self._shelf.place_for(path, attempt), number=0)
        if kind in (log.MADE, log.LINKED):
            return Step(steps.MOVE, path, self._shelf.place_for(path, attempt))
        if kind == log.APPENDED and os.path.getsize(path) > (size := log.size_in(entry.stamp)):
            return Step(steps.CUT, path, self._shelf.place_for(path, attempt, ".appended"), number=size)
        if kind in (log.OVERWRITTEN, log.EDITED) and not os.path.samefile(path, slot):
            suffix = vault.DATABASE * other.endswith(vault.DATABASE)
            return Step(steps.SWAP, path, slot, self._shelf.place_for(path, attempt, suffix))
        return None

    def _tell(self, entries: list[Entry], start: int) -> None:
        assert self._log
        before, since = (
            Counter(each.path for each in part if each.kind == log.SENT) for part in (entries[:start], entries[start:])
        )
        self._most_sent |= before + since
        self._told.ahead = dict(self._most_sent - before)
        self._told.write(self._log.folder)
        for tracker, rows in Counter(each.partition("\n")[0] for each in since.elements()).items():
            self._run.note(
                f"What attempt {len(self._run.attempts) - 1} logged to {tracker} cannot be taken back, so its last "
                f"{f'{rows:,} rows stay' if rows > 1 else 'row stays'} there. A retry does not log the same rows again."
            )


def _is_doubtful(entry: Entry) -> bool:
    """Only the end of the attempt shows whether it can be taken back."""
    return entry.kind == log.EDITED and not entry.other


def _after(entries: list[Entry], point: Point | None) -> int:
    """Where the entries after that checkpoint begin. One from an earlier run comes before them all."""
    mark = point and Entry(log.MARK, point[0], str(point[1]))
    return next((at for at in range(len(entries), 0, -1) if entries[at - 1] == mark), 0)


def _calls(entries: list[Entry], start: int) -> Iterator[tuple[str, int, int]]:
    """Each checkpoint of a call, with where that call began and where it was saved."""
    began: dict[str, int] = {}
    saved: dict[str, tuple[int, int]] = {}
    for at, entry in enumerate(entries[start:], start + 1):
        if entry.kind == log.CALLED:
            began[entry.path] = at
        elif entry.kind == log.MARK and (call := entry.path.rpartition(".")[0]) in began:
            saved[entry.path] = began[call], at
    return ((name, *span) for name, span in saved.items() if os.path.exists(name))


def _summary(entries: list[Entry]) -> str:
    """`2 new, 20 moved: out, out/log.txt, train/7.jpg and more`"""
    words = {each.path: _WORDS.get(each.kind, each.kind) for each in entries if each.kind != log.SENT}
    counts = ", ".join(f"{count:,} {word}" for word, count in Counter(words.values()).most_common())
    return counts and f"{counts}: {_listed([*reversed(words)])}"


def _listed(paths: list[str]) -> str:
    return ", ".join(map(places.describe, paths[:3])) + " and more" * (len(paths) > 3)


def _describe(obstacle: Obstacle | None) -> str | None:
    if not obstacle:
        return None
    entry, path = obstacle.entry, places.describe(obstacle.entry.path)
    if obstacle.shared:
        return f"the attempt wrote to {path}, and so does something else. Take its part out before you run this again"
    if os.path.isdir(entry.path):
        path = f"{os.path.basename(entry.path) if path == '.' else path}/"
    return (
        f"{path} was {'changed' if os.path.lexists(entry.path) else 'removed'} in a way that cannot be taken back"
        f"{f' ({entry.place[:200]})' * bool(entry.place)}. Running this again would repeat that, so first move the "
        "statement to a cell of its own"
    )

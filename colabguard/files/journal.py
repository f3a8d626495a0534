"""One process's side of the log: before each change to a file, keep what it would destroy and write an entry.

Old contents are kept once for each mark that a retry could go back to. `_covered` says since when an earlier entry is
enough to take back all that happens to a file, because the file was made then, or kept whole.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import gc
import io
import os
import stat
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from colabguard.files import contents, log, steps
from colabguard.files.log import Count, Log, stamp
from colabguard.files.scope import Scope, statement
from colabguard.files.vault import LARGEST_EDITED, SMALL, Vault
from colabguard.system.procfs import read

T = TypeVar("T")

DATABASE, HELD = "database", "held"  # kinds of editing: through SQLite; by a library that keeps part of it in RAM
_FILES = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_MOST_REMEMBERED = 10_000
_MANY = 1000  # new files, after which more in the same folders are not followed until they are closed
_MOST_REOPENINGS = 1000  # of one file that are logged, after which it counts as open for good

current: Journal | None = None


class _Thread(threading.local):
    busy = False  # what it does to files just now is ours, or is accounted for
    prepared: tuple[str, ...] = ()


def _quietly(method: Callable[..., T]) -> Callable[..., T | None]:
    """Keeps the journal's own work out of the journal. A path that the system refuses is left for it to refuse."""

    @functools.wraps(method)
    def quiet(self: Journal, *args: Any, **kwargs: Any) -> T | None:
        thread = self.thread
        if thread.busy or not self.is_recording():
            return None
        thread.busy = True
        try:
            return method(self, *args, **kwargs)
        except (OSError, ValueError, TypeError):
            return None
        finally:
            thread.busy = False

    return quiet


class Journal:
    def __init__(self, folder: str, scope: Scope) -> None:
        self.log, self.scope, self.thread = Log(folder), scope, _Thread()
        self._vault, self._counts = Vault(self.log), self.log.counts
        self.told = steps.Told.read(folder)
        self._recording = False
        self._strangers: set[threading.Thread] = set()
        self._held: list[Any] = []
        self._ignored: set[tuple[int, int]] = set()
        self._marks: dict[str, int] = {}
        self._covered: dict[tuple[int, int], int] = {}
        self._uncopied: dict[str, str] = {}  # large files that are open for changes, with their stamps
        self._reopened: Counter[tuple[str, int]] = Counter()
        self._folders: dict[str, str] = {}
        self._made, self._last_folder, self._filling = 0, "", dict[str, str]()
        self._last_move: tuple[str, int] | None = None

    def begin(self, inputs: Iterable[Any] | None = None) -> None:
        """Start recording. A cell gives its inputs, among which are the open files that it can write to."""
        self._recording = True
        if inputs is None:
            return
        self._strangers = set(threading.enumerate()) - {threading.current_thread()}
        self._held = [each for each in inputs if type(each) in _FILES]
        reached = {each.fileno() for each in self._held if not each.closed}
        for descriptor, flags, status in contents.open_for_writing():
            is_log = flags & os.O_ACCMODE == os.O_WRONLY or flags & os.O_APPEND
            if is_log and descriptor not in reached and "tfevents" not in _path_of(descriptor):
                self._ignored.add((descriptor, status.st_ino))
        self.mark(log.MARK, "the start")

    def end(self) -> None:
        self._recording, self._held = False, []
        self.log.close()

    def is_recording(self) -> bool:
        if not self._recording or self._counts[Count.OVER]:
            return False
        return not self._strangers or threading.current_thread() not in self._strangers

    @contextlib.contextmanager
    def unseen(self, only: list[str] | None = None) -> Iterator[None]:
        """Meanwhile nothing that this thread does is recorded, or `only` its writing to these files."""
        thread = self.thread
        before = thread.busy, thread.prepared
        thread.busy, thread.prepared = thread.busy or only is None, (*thread.prepared, *(only or ()))
        try:
            yield
        finally:
            thread.busy, thread.prepared = before

    # Changes

    def adding(self, file: Any) -> bool:
        """A quick way for one more of very many new files. False if it is none, and `writing` must be called."""
        if not self._filling or self.thread.busy or not self.is_recording():
            return False
        try:
            file = os.fspath(file)
            folder, _, name = (file if file[0] == "/" else f"{os.getcwd()}/{file}").rpartition("/")
            real = self._filling.get(folder)
            if real is None or self._last_move or os.access(file, os.F_OK, follow_symlinks=False):
                return False
        except (OSError, ValueError, TypeError, IndexError):
            return False
        self.log.write(log.MADE, f"{real}/{name}")
        return True

    @_quietly
    def writing(self, file: Any, how: str, *, at_once: bool = False) -> Writing | None:
        """It is about to be opened. With `at_once`, the caller will tell the result whether it was."""
        if file in self.thread.prepared or not (path := self._own(file)):
            return None
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                if not self.scope.covers(path := os.path.realpath(path)):
                    return None
                status = os.lstat(path)
        except FileNotFoundError:
            for each in contents.database_files(path) if how == DATABASE else (path,):
                self.log.write(log.MADE, each)
            self._made += 1
            if self._made > _MANY and self._folders.get(self._last_folder) == os.path.dirname(path):
                self._filling[self._last_folder] = os.path.dirname(path).rstrip("/")
            return Writing(self, path, self._counts[Count.MARKS])
        if not stat.S_ISREG(status.st_mode):
            return None
        return self._rewriting(path, status, how, at_once)

    @_quietly
    def removing(self, file: Any, folder: int = -1) -> None:
        if not (path := self._own(file, folder)):
            return
        self._keep_removed(path, os.lstat(path))

    @_quietly
    def removing_all(self, top: Any, most: int) -> list[str]:
        """A program or a library is about to remove this and all in it. Returns the paths, or none if over `most`."""
        paths = [top]
        for path in paths:
            if len(paths) > most:
                return []
            paths += (each.path for each in os.scandir(path)) if stat.S_ISDIR(os.lstat(path).st_mode) else ()
        paths = list(filter(None, map(self._own, reversed(paths))))
        for path in paths:
            self._keep_removed(path, os.lstat(path))
        return paths

    @_quietly
    def moving(self, old: Any, new: Any, old_folder: int = -1, new_folder: int = -1) -> None:
        source, target = self._resolved(old, old_folder), self._resolved(new, new_folder)
        if f"{target}/".startswith(f"{source}/") or not (self._own(target) or self._own(source)):
            return
        status = os.lstat(source)
        if status.st_dev != os.stat(os.path.dirname(target)).st_dev:  # it will be refused, and perhaps copied
            return
        with contextlib.suppress(FileNotFoundError):
            replaced = os.lstat(target)
            is_folder = stat.S_ISDIR(replaced.st_mode)
            if is_folder != stat.S_ISDIR(status.st_mode) or (is_folder and os.listdir(target)):
                return
            self._keep_removed(target, replaced)
        self.log.write(log.MOVED, source, target)
        self._last_move = source, status.st_ino
        if not stat.S_ISREG(status.st_mode):
            self._forget_folders()

    @_quietly
    def making(self, file: Any, kind: str, folder: int = -1, source: Any = "") -> None:
        if (path := self._own(file, folder)) and not os.path.lexists(path):
            self.log.write(kind, path, source and self._resolved(source))
            if kind != log.MADE_FOLDER:
                self._forget_folders()

    @_quietly
    def made(self, file: Any) -> None:
        """A library has just made it, under a name of its own choice."""
        if path := self._own(file):
            self.log.write(log.MADE_FOLDER if os.path.isdir(path) else log.MADE, path)

    @_quietly
    def sharing(self, descriptor: int) -> None:
        """A map or a program now writes to this open file, also after it has been closed here."""
        status, is_written = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        is_file = is_written and stat.S_ISREG(status.st_mode) and status.st_nlink
        if is_file and (descriptor, status.st_ino) not in self._ignored and (path := self._own(_path_of(descriptor))):
            self.log.write(log.APPENDED, path, "", stamp(status))

    @_quietly
    def touching(self, file: Any) -> None:
        """Its time is about to be set to now, which must not pass for someone else's change."""
        if (path := self._own(file)) and os.path.isfile(path):
            self.log.write(log.APPENDED, path, "", stamp(os.lstat(path)))

    def sent(self, tracker: str) -> bool:
        """A row is about to leave the machine. True if a failed attempt has sent that row already."""
        self.log.write(log.SENT, tracker)
        self.told.ahead[tracker] = (ahead := self.told.ahead.get(tracker, 0)) - 1
        return ahead > 0

    # Points to go back to

    @_quietly
    def mark(self, kind: str, name: str, other: str = "") -> None:
        """A retry may go on from here. It replaces the last mark of that name."""
        self._confirm_move()
        still_open = [each for each in contents.open_for_writing() if self._is_ours(each[0], each[2])]
        buffered = self._flush() if still_open else set()
        self._counts[Count.MARKS] += 1
        self._marks[name] = self._counts[Count.MARKS]
        self._vault.prune(self._marks.values())
        self.hazards()
        self._uncopied.clear()
        self._reopened.clear()
        self.log.write(kind, name, other)
        for descriptor, flags, _ in still_open:
            with contextlib.suppress(OSError):
                how = _use_of(descriptor, flags, buffered)
                self._rewriting(_path_of(descriptor), os.fstat(descriptor), how, False, descriptor)

    def go_on(self, name: str) -> None:
        """Put back the files as they were at the mark of that name, if the last attempt's were taken back past it."""
        for count, step in enumerate(steps.take_script(self.log.folder, name)):
            if not count:
                self._flush()
            with contextlib.suppress(OSError):  # the code before it has left other files this time
                self.sent(step.path) if step.kind == steps.SEND else steps.perform(step)

    def hazards(self) -> int:
        """A number that grows with each change that cannot be taken back, or that is better not made twice."""
        for path in [path for path, before in self._uncopied.items() if log.stamp_of(path) != before]:
            del self._uncopied[path]
            self._counts[Count.HAZARDS] += 1
        return int(self._counts[Count.HAZARDS])

    # Private

    def _rewriting(self, path: str, status: os.stat_result, how: str, at_once: bool, held: int = -1) -> Writing | None:
        kind = how if how in (log.APPENDED, log.OVERWRITTEN) else log.EDITED
        if how == log.APPENDED or not self._must_keep(status):
            key = path, self._counts[Count.MARKS]
            times = self._reopened[key] = self._reopened[key] + 1
            if times <= _MOST_REOPENINGS:
                self.log.write(kind, path, "", stamp(status))
            return Writing(self, path) if times < _MOST_REOPENINGS else None
        slot = swapped = ""
        if how == log.OVERWRITTEN and at_once and (status.st_size > SMALL or not self._vault.may_copy):
            slot = swapped = self._set_aside(path, status)
        if not slot and how != HELD:
            most = () if how == log.OVERWRITTEN else (LARGEST_EDITED,)
            slot = self._vault.copy(path, status, *most, database=how == DATABASE)
        if held >= 0 and not slot:
            os.fdatasync(held)  # a map's page that is dirty already would not change the file's time again
        self._log_kept(kind, path, slot, status, held < 0)
        if swapped:
            self._covered.pop((status.st_dev, status.st_ino), None)
            self._empty(path, status, slot)
        return Writing(self, path, self._counts[Count.MARKS] if slot else None, swapped and self._vault.path(slot))

    def _keep_removed(self, path: str, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            self._forget_folders()
        if stat.S_ISDIR(status.st_mode):
            self.log.write(log.REMOVED_FOLDER, path, str(stat.S_IMODE(status.st_mode)))
        elif not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return
        elif self._must_keep(status):
            self._log_kept(log.REMOVED, path, self._vault.link(path, status) or self._vault.copy(path, status), status)
        else:
            self.log.write(log.REMOVED, path, "", stamp(status))
        self._covered.pop((status.st_dev, status.st_ino), None)

    def _log_kept(self, kind: str, path: str, slot: str, status: os.stat_result, named: bool = True) -> None:
        place = statement() if named and (not slot or status.st_size > SMALL) else ""
        self.log.write(kind, path, slot, stamp(status), place)
        since = self._covered.get((status.st_dev, status.st_ino))
        if slot and since is not None and status.st_nlink == 1:
            self._vault.serves_only(slot, status.st_size, since, self._counts[Count.MARKS])
        if slot:
            self.cover(status, self._counts[Count.MARKS])
        elif kind == log.EDITED:
            self._uncopied.setdefault(path, stamp(status))
        else:
            self._counts[Count.HAZARDS] += 1

    def cover(self, status: os.stat_result, since: int) -> None:
        if len(self._covered) >= _MOST_REMEMBERED:
            self._covered.clear()
        self._covered[status.st_dev, status.st_ino] = since

    def _must_keep(self, status: os.stat_result) -> bool:
        """What covers a file under one of its names does not under another."""
        return status.st_nlink > 1 or self._covered.get((status.st_dev, status.st_ino)) != self._counts[Count.MARKS]

    def _set_aside(self, path: str, status: os.stat_result) -> str:
        """Keep the file itself, if a new one in its place would be no different to anyone."""
        may_replace = os.access(path, os.W_OK) and os.access(os.path.dirname(path), os.W_OK)
        is_ours = (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())
        if status.st_nlink > 1 or not (may_replace and is_ours):
            return ""
        return "" if status.st_size > SMALL and contents.descriptors_of(path) else self._vault.link(path, status)

    def _empty(self, path: str, status: os.stat_result, slot: str) -> None:
        """Put an empty file in its place. Its time of 0 tells later whether anyone has opened it."""
        blank = self._vault.path(f"blank-{threading.get_native_id()}")
        try:
            os.close(os.open(blank, os.O_WRONLY | os.O_CREAT, 0o600))
            os.chmod(blank, stat.S_IMODE(status.st_mode))
            os.utime(blank, ns=(0, 0))
            os.replace(blank, path)
        except OSError:  # the slot is about to be overwritten with the file
            self._vault.drop(slot, status.st_size)
            raise

    @_quietly
    def full_path(self, file: Any) -> str:
        return self._own(file)

    def _forget_folders(self) -> None:
        """A path may lead elsewhere from now on."""
        self._filling.clear()
        self._folders.clear()

    def _confirm_move(self) -> None:
        """A hook runs before the move, which the system may then refuse."""
        if self._last_move:
            (source, inode), self._last_move = self._last_move, None
            if os.access(source, os.F_OK, follow_symlinks=False) and os.lstat(source).st_ino == inode:
                self.log.write(log.NOT_DONE, source)

    def _own(self, file: Any, folder: int = -1) -> str:
        """Its full path, or nothing if a change to it is not the attempt's own work."""
        self._confirm_move()
        if not self.scope.covers(path := self._resolved(file, folder)):
            return ""
        if self.scope.is_housekeeping():
            self.log.write(log.STAYS, path)
            return ""
        return path

    def _resolved(self, file: Any, descriptor: int = -1) -> str:
        """With no link among its folders."""
        path = file if type(file) is str else os.fsdecode(file)
        if not path.startswith("/"):
            path = f"{os.getcwd() if descriptor < 0 else _path_of(descriptor)}/{path}"
        folder, _, name = path.rstrip("/").rpartition("/")
        if name in (".", ".."):
            return os.path.realpath(path)
        self._last_folder = folder
        if (real := self._folders.get(folder)) is None:
            if len(self._folders) >= _MOST_REMEMBERED:
                self._forget_folders()
            real = self._folders[folder] = os.path.realpath(folder or "/").rstrip("/")
        return f"{real}/{name}"

    def _is_ours(self, descriptor: int, status: os.stat_result) -> bool:
        with contextlib.suppress(OSError):
            path = _path_of(descriptor)
            is_apart = (descriptor, status.st_ino) in self._ignored or contents.is_database_side(path)
            return not is_apart and self.scope.covers(path) and "/wandb/" not in path
        return False

    def _flush(self) -> set[int]:
        """Write out what Python's files hold back. Returns their descriptors."""
        descriptors = set()
        for file in (*self._held, *(each for each in gc.get_objects() if type(each) in _FILES)):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                file.flush()
                descriptors.add(file.fileno())
        return descriptors


class Writing:
    """A file that the journal has prepared for a writer. `old` is where the file itself went, if it was replaced."""

    def __init__(self, journal: Journal, path: str, covered_since: int | None = None, old: str = "") -> None:
        self._journal, self.path, self._since, self._old = journal, path, covered_since, old

    def opened(self) -> None:
        """The writer has opened it, or has failed to, in which case the file must be as it was."""
        if self._old:
            with self._journal.unseen(), contextlib.suppress(OSError):
                if log.stamp_of(self.path) == "0 0":
                    self._since = None
                    os.replace(self._old, self.path)
                    self._journal.log.write(log.NOT_DONE, self.path)

    def closed(self, *, for_good: bool = True) -> None:
        journal = self._journal
        if journal.is_recording():
            try:
                status = os.lstat(self.path)
            except OSError:
                return
            if self._since is not None:
                journal.cover(status, self._since)
            if for_good and status.st_nlink == 1:
                journal.log.write(log.CLOSED, self.path, "", stamp(status))


def _path_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _use_of(descriptor: int, flags: int, buffered: set[int]) -> str:
    """How a file that is already open may be changed."""
    if flags & os.O_APPEND or flags & os.O_ACCMODE == os.O_WRONLY:
        return log.APPENDED
    if contents.is_database(descriptor):
        return DATABASE
    is_mapped = os.fsencode(f" {_path_of(descriptor)}\n") in read("/proc/self/maps")
    return log.EDITED if is_mapped or descriptor in buffered else HELD

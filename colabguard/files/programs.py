"""What a program that the user starts does to files. No hook sees inside one, unless it is Python.

Its redirections, and the operands of rm and tee, go to the journal beforehand. For the rest, the paths that the command
names and the working directory are surveyed before and after it. A file that has moved is known by its inode, and a new
one is the program's if the command names it. Any other difference cannot be taken back.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
import re
import shutil
import stat
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from colabguard.files import log
from colabguard.files.log import Count, Entry
from colabguard.files.scope import statement
from colabguard.knobs import programs, shell

if TYPE_CHECKING:
    from colabguard.files.journal import Journal

MOST_FILES = 2000  # in one survey
MOST_SECONDS = 0.1  # for the folders of one, which on a Drive are slow to list
_MOST_SURVEYS = 20  # of the same programs, after which they are taken to do as they did
# These change no file, or may as well run twice. darknet is the trainer itself, and writes the same names again.
_HARMLESS = re.compile(
    r"echo|printf|cat|tac|head|tail|[efz]?grep|rg|wc|cut|tr|diff|cmp|ls|tree|stat|file|du|df|free|ps|top|uname|lscpu|nproc"
    r"|date|pwd|which|type|whoami|hostname|printenv|nvidia-smi|sleep|wait|kill|pkill|true|false|:|test|\[\[?|exit|set|unset"
    r"|cd|pushd|popd|for|case|esac|fi|done|\}|read|shift|trap|ulimit|basename|dirname|realpath|readlink|seq|\w+sum|tee"
    r"|chmod|apt|apt-get|dpkg|ffprobe|darknet"
)
_UNSEEN = re.compile(r"\..*|__pycache__|wandb|nohup\.out|.*\.ipynb")  # others write these at any time

Signature = list[int]  # inode, size and time; empty if it is absent


@dataclass
class Command:
    """What can be told from a command line before it runs."""

    cwd: str
    written: list[tuple[str, str]] = field(default_factory=list)  # path, how
    removed: list[str] = field(default_factory=list)
    named: list[str] = field(default_factory=list)  # by the programs that must be surveyed
    folders: list[str] = field(default_factory=list)  # in which those run
    programs: list[str] = field(default_factory=list)

    def read(self, text: str, depth: int = 0) -> Command:
        variables, redirections = dict(os.environ), list[tuple[str, shell.Word]]()
        for words in itertools.chain(shell.commands(text, redirections), [""]):
            for operator, target in redirections:
                if ">" in operator and not operator.endswith("&"):
                    self._writes(_expanded(target, variables, self.cwd), ">>" in operator)
            redirections.clear()
            if isinstance(words, list):
                argv = [each for word in words for each in _expanded(word, variables, self.cwd)]
                variables |= {match[1]: match[2] for match in map(programs.ASSIGNMENT.match, argv) if match}
                self.run(argv, depth)
        return self

    def run(self, argv: Sequence[str], depth: int = 0) -> Command:
        if not (argv := argv[programs.program_index(argv) :]):
            return self
        name, operands = os.path.basename(argv[0]), [each for each in argv[1:] if not each.startswith("-")]
        if name in ("cd", "pushd") and operands:
            self.cwd = self._path(operands[0])
        elif name == "tee":
            self._writes(operands, not {"-a", "--append"}.isdisjoint(argv))
        elif (script := self._shell_text(argv, operands)) is not None and depth < 4:
            cwd = self.cwd
            self.read(script, depth + 1).cwd = cwd
        elif not (_HARMLESS.fullmatch(name) or programs.is_installer(argv) or self._is_hooked(argv)):
            self.removed += map(self._path, operands if name == "rm" else ())
            self.named += (self._path(each.rpartition("=")[2]) for each in argv[1:] if each[:1] != "-" or "=" in each)
            self.folders.append(self.cwd)
            self.programs.append(name)
        return self

    def _writes(self, names: list[str], appends: bool) -> None:
        self.written += [(self._path(name), log.APPENDED if appends else log.OVERWRITTEN) for name in names]
        if not names:  # only the shell knows where
            self.folders.append(self.cwd)

    def _shell_text(self, argv: Sequence[str], operands: list[str]) -> str | None:
        if os.path.basename(argv[0]) in (*programs.SHELLS, "source", ".") and operands:
            is_inline = any(re.fullmatch(r"-\w*c\w*", each) for each in argv[1 : argv.index(operands[0], 1)])
            return operands[0] if is_inline else _head(self._path(operands[0]))
        text = _head(self._path(argv[0])) if "/" in argv[0] else None
        return text if text and re.match(r"#!.*\b(?:ba|da|z)?sh\b", text) else None

    def _is_hooked(self, argv: Sequence[str]) -> bool:
        """True for a Python that will join the attempt."""
        if programs.is_tool(argv):
            return False
        if programs.is_python(argv[0]):
            return not any(re.fullmatch(r"-[A-Za-z]*[EIS][A-Za-z]*", each) for each in argv[1:2])
        found = self._path(argv[0]) if "/" in argv[0] else shutil.which(argv[0])
        return bool(found and re.match(r"#!.*python", _head(found, 200) or ""))

    def _path(self, name: str) -> str:
        folder, last = os.path.split(os.path.normpath(os.path.join(self.cwd, name)))
        return os.path.join(os.path.realpath(folder), last)


@dataclass
class Survey:
    """The files around a program before it ran."""

    named: list[str]
    doomed: dict[str, int]  # the journal has them as removed; with their inodes
    log_length: int = 0
    found: dict[str, Signature] = field(default_factory=dict)
    listed: list[str] = field(default_factory=list)  # the folders all of whose entries are among those
    apart: list[str] = field(default_factory=list)  # caches among those

    def look(self, folders: list[str], covers: Callable[[str], bool]) -> None:
        queue, deadline = deque(dict.fromkeys(filter(covers, self.named + folders))), time.monotonic() + MOST_SECONDS
        self.found = {path: _signature(path) for path in queue}
        while queue and len(self.found) < 2 * MOST_FILES and time.monotonic() < deadline:
            folder = queue.popleft()
            if folder not in self.listed and (inside := _inside(folder, MOST_FILES)) is not None:
                self.listed.append(folder)
                self.found |= {path: _signature(path) for path in inside}
                self.apart += itertools.filterfalse(covers, inside)
                queue += (path for path in inside if os.path.isdir(path) and covers(path))

    def changes(self, place: str, accounted: set[str]) -> list[Entry]:
        """What differs now, as entries of the log. The paths in `accounted` have entries of their own."""
        spared = [path for path, inode in self.doomed.items() if _signature(path)[:1] == [inode]]
        before: dict[str, Signature] = {path: [] for folder in self.listed for path in _inside(folder) or ()}
        before |= self.found | {path: [] for path in self.doomed.keys() - spared}
        explained = {*self.listed, *(os.path.dirname(path) for path in (*accounted, *self.doomed))}
        gone, new, edited = dict[str, int](), list[str](), list[Entry]()
        for path in sorted(before.keys() - accounted - set(self.apart)):
            old, now = before[path], _signature(path)
            if old[:1] != now[:1]:
                gone |= {path: old[0]} if old else {}
                new += [path] if now else []
            elif old != now and path not in explained:
                edited.append(Entry(log.OVERWRITTEN if os.path.isfile(path) else log.EDITED, path, place=place))
        gone = {path: gone[path] for path in _tops(gone)}
        came = [each for path in _tops(new) for each in self._origins(path, gone, place, accounted)]
        removed = [Entry(log.REMOVED, path, place=place) for path in gone]
        return [*(Entry(log.NOT_DONE, path) for path in spared), *removed, *came, *edited]

    def _origins(self, top: str, gone: dict[str, int], place: str, accounted: set[str]) -> list[Entry]:
        """How a new file or folder came about. Whatever has moved there is taken out of `gone`."""
        is_named = any(f"{each}/".startswith(f"{top}/") for each in self.named) or (
            os.path.dirname(top) in self.named and os.path.basename(top) in map(os.path.basename, self.named)
        )
        entries, paths, by_inode = [], [top], {inode: path for path, inode in gone.items()}
        for path in paths:
            source = by_inode.get((_signature(path) or [0])[0])
            if source in gone and self._is_same(source, path):
                entries.append(Entry(log.MOVED, source, path))
                del gone[source]
            elif not is_named or len(paths) > MOST_FILES:
                return [Entry(log.EDITED, top, place=place)]
            else:
                paths += (inside := _inside(path, unseen_too=True)) or ()
                entries += [] if path in accounted else [Entry(log.MADE if inside is None else log.MADE_FOLDER, path)]
        return entries

    def _is_same(self, old: str, new: str) -> bool:
        """A freed inode is soon given to another file, so its size and time must match too."""
        return self.found[old] == _signature(new)


class Programs:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._surveys: Counter[tuple[str, ...]] = Counter()
        self._changing: set[tuple[str, ...]] = set()

    def starting(self, given: str | Sequence[str], cwd: str = ".", place: str = "") -> Callable[[], None]:
        """Returns what to call once it has ended."""
        journal, ended = self._journal, lambda: None
        with contextlib.suppress(OSError, ValueError):
            if journal.is_recording():
                command = Command(os.path.realpath(cwd))
                with journal.unseen():
                    command.read(given) if isinstance(given, str) else command.run(given)
                if command.folders:
                    ended = self._survey(command, place or statement())
                for path, how in command.written:
                    is_removed = any(f"{path}/".startswith(f"{each}/") for each in command.removed)
                    journal.writing(path, log.OVERWRITTEN if is_removed else how)
        return ended

    def _survey(self, command: Command, place: str) -> Callable[[], None]:
        journal, names = self._journal, tuple(command.programs)
        self._surveys[names] += 1
        if self._surveys[names] > _MOST_SURVEYS:
            if names in self._changing:
                journal.log.write(log.EDITED, command.folders[0], place=place)
                journal.log.counts[Count.HAZARDS] += 1
            return lambda: None
        doomed = [path for top in command.removed for path in journal.removing_all(top, MOST_FILES) or ()]
        entry = Entry(log.PROGRAM, "", f"survey-{os.getpid()}-{time.monotonic_ns()}", "", place)
        with journal.unseen():
            survey = Survey(command.named[:MOST_FILES], {path: os.lstat(path).st_ino for path in doomed})
            survey.look(command.folders, journal.scope.covers)
            journal.log.write(*entry)
            survey.log_length = journal.log.length()
            Path(journal.log.folder, entry.other).write_text(json.dumps(vars(survey)))

        def ended() -> None:
            with journal.unseen():
                if journal.is_recording() and (changes_of(entry, journal.log) or doomed):
                    journal.log.counts[Count.HAZARDS] += 1
                    self._changing.add(names)

        return ended


def changes_of(program: Entry, where: log.Log) -> list[Entry]:
    """What the program changed. That is settled by the first to ask, once it has ended or been killed."""
    before, after = Path(where.folder, program.other), Path(where.folder, f"{program.other}-changes")
    with contextlib.suppress(FileNotFoundError):
        return log.decode(after.read_bytes())
    try:
        survey = Survey(**json.loads(before.read_text()))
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
    return [path for path in paths if others.isdisjoint(map(str, Path(path).parents))]


def _expanded(word: shell.Word, variables: dict[str, str], cwd: str) -> list[str]:
    if (value := word.value(variables)) is not None:
        return [value]
    pattern = shell.Word(0, 0, word.raw.replace("*", "\\*").replace("?", "\\?")).value(variables)
    return sorted(glob.glob(pattern, root_dir=cwd)) if pattern and os.path.isdir(cwd) else []


def _head(path: str, size: int = 2**17) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return os.fsdecode(file.read(size))
    return None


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

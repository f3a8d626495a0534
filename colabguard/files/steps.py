"""The steps that take files back. Each has an inverse, and none destroys anything, wherever it is cut off."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from colabguard.files import contents
from colabguard.files.vault import DATABASE

MOVE = "move"  # `path` to `other`
MAKE_FOLDER, REMOVE_FOLDER = "make folder", "remove folder"  # `number` is its mode
CUT, EXTEND = "cut", "extend"  # `other` is the file for what follows its first `number` bytes
SWAP = "swap"  # it gets the contents of `other`, which is used up, and its own go to `spare`
SEND = "send"  # a row that has left the machine; there is nothing to do but count it
_INVERSE = {MAKE_FOLDER: REMOVE_FOLDER, REMOVE_FOLDER: MAKE_FOLDER, CUT: EXTEND, EXTEND: CUT}


class Step(NamedTuple):
    kind: str
    path: str
    other: str = ""
    spare: str = ""
    number: int = 0

    def inverse(self) -> Step:
        if self.kind == MOVE:
            return self._replace(path=self.other, other=self.path)
        if self.kind == SWAP:
            return self._replace(other=self.spare, spare=self.other)
        return self._replace(kind=_INVERSE.get(self.kind, self.kind))


def perform(step: Step) -> None:
    kind, path, other, spare, number = step
    if kind == MOVE:
        _move(path, other)
    elif kind == MAKE_FOLDER:
        os.makedirs(path, number, exist_ok=True)
    elif kind == REMOVE_FOLDER:
        os.rmdir(path)
    elif kind == CUT:
        with open(path, "r+b") as file, open(other, "wb") as tail:
            file.seek(number)
            shutil.copyfileobj(file, tail)
            tail.flush()
            _resize(path, number)
    elif kind == EXTEND:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(other, "rb") as tail, open(path, "ab") as grown:
            before = grown.tell()
            shutil.copyfileobj(tail, grown)
        _follow(path, before)
        os.unlink(other)
    elif kind == SWAP:
        _swap(path, other, spare)


def _move(source: str, target: str) -> None:
    """Between disks, the target appears whole or not at all."""
    if os.path.isfile(target) and os.path.isfile(source) and contents.descriptors_of(target):
        before = os.path.getsize(target)  # the code before a checkpoint has opened it again
        contents.copy(source, target)
        _follow(target, before)
        return os.unlink(source)
    try:
        os.rename(source, target)
    except OSError:
        os.lstat(source)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.move(source, draft := f"{target}.colabguard-draft")
        os.rename(draft, target)
    return None


def _swap(path: str, incoming: str, outgoing: str) -> None:
    is_database = incoming.endswith(DATABASE)
    # Whoever has it open, or knows it by another name, must see the change.
    if is_database or os.stat(path).st_nlink > 1 or contents.descriptors_of(path):
        copy, before = contents.copy_database if is_database else contents.copy, os.path.getsize(path)
        os.lstat(incoming)
        copy(path, outgoing)
        copy(incoming, path)
        _follow(path, before)
        os.unlink(incoming)
        return
    status = os.stat(path)
    _move(incoming, staged := f"{outgoing}.colabguard-draft")
    if os.stat(staged).st_dev != status.st_dev:
        _move(staged, staged := f"{path}.colabguard-staged")
    with contextlib.suppress(OSError):  # only root may give a file away
        os.chmod(staged, status.st_mode)
        os.chown(staged, status.st_uid, status.st_gid)
    try:
        os.link(path, outgoing)
    except OSError:
        _move(path, outgoing)
    os.replace(staged, path)


def _resize(path: str, size: int) -> None:
    before = os.path.getsize(path)
    os.truncate(path, size)
    _follow(path, before)


def _follow(path: str, old_size: int) -> None:
    """Move this process's writers from the old end of the file to its new one."""
    for descriptor in contents.descriptors_of(path):
        if os.lseek(descriptor, 0, os.SEEK_CUR) == old_size:
            os.lseek(descriptor, 0, os.SEEK_END)


# What the supervisor leaves for the processes of a retry.


@dataclass
class Told:
    left_folders: list[str] = field(default_factory=list)  # made by the failed attempt, and not empty
    ahead: dict[str, int] = field(default_factory=dict)  # rows that each tracker has, and the retry would send again
    checkpoints: dict[str, dict[str, str]] = field(default_factory=dict)  # the code's own, by what it looks for

    def write(self, folder: str) -> None:
        Path(folder, "told").write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: str) -> Told:
        with contextlib.suppress(OSError, ValueError):
            return cls(**json.loads(Path(folder, "told").read_text()))
        return cls()


def leave_script(folder: str, name: str, script: dict[str, Step]) -> None:
    """Store the steps that bring the files to the mark of that name again, each under a key of its own."""
    _script(folder, name).write_text(json.dumps(script))


def take_script(folder: str, name: str) -> Iterator[Step]:
    """Those of its steps that nobody has taken yet. Scripts overlap, as those of a job's ranks do, so they queue."""
    with contextlib.suppress(OSError, ValueError):
        script = json.loads(_script(folder, name).read_text())
        with open(os.path.join(folder, "taken"), "a+") as taken:
            fcntl.flock(taken, fcntl.LOCK_EX)
            taken.seek(0)
            before = set(taken.read().split())
            print(*script, file=taken, flush=True)
            yield from (Step(*step) for key, step in script.items() if key not in before)


def _script(folder: str, name: str) -> Path:
    return Path(folder, f"script-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}")

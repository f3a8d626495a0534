"""Where the files that were taken back wait until the cell has succeeded. It outlasts the kernel."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from pathlib import Path

from colabguard.system import places

KEPT_FOR = 7 * 86400  # seconds, where the cell never succeeds
_APART = ".colabguard-taken-back"  # at the top of a disk that our own folder is not on


class Shelf:
    """`name` stands for the cell or command."""

    def __init__(self, name: str) -> None:
        self._name, self._run = name, f"{time.strftime('%Y-%m-%d-%H%M%S')}-{os.getpid()}"
        self._tops: dict[int, Path] = {}  # by device
        self._made: dict[tuple[str, int], str] = {}

    def __str__(self) -> str:
        return " and ".join(str(top / self._name / self._run) for top in self._tops.values() or self._home())

    def place_for(self, path: str, attempt: int, suffix: str = "") -> str:
        """A free name on the same disk, so that taking a file back copies nothing. Attempt 0 is what came before."""
        parent, _, name = path.rpartition("/")
        if (parent, attempt) not in self._made:
            inner = os.path.relpath(parent or "/")
            folder = self._top(parent or "/") / self._name / self._run / (f"attempt-{attempt}" if attempt else "before")
            for part in Path(parent.lstrip("/") if inner.startswith("..") else inner).parts:
                while (folder / part).is_symlink() or (folder / part).is_file():  # it was one at another moment
                    part += "-folder"
                folder /= part
            folder.mkdir(parents=True, exist_ok=True)
            self._made[parent, attempt] = str(folder)
        place = f"{self._made[parent, attempt]}/{name}"
        if not suffix and not os.path.lexists(place):
            return place
        numbered = (f"{self._made[parent, attempt]}/{name[:50]}.{number}{suffix}" for number in itertools.count(1))
        return next(each for each in numbered if not os.path.lexists(each))

    def in_use(self) -> list[Path]:
        """This run's folders that hold a file. The empty ones go."""
        folders = [top / self._name / self._run for top in self._tops.values()]
        for folder in folders:
            for inner, _, _ in os.walk(folder, topdown=False):
                _remove_if_empty(Path(inner))
            _remove_if_empty(folder.parent, folder.parent.parent)
        self._made.clear()
        return [folder for folder in folders if folder.exists()]

    def clear(self) -> None:
        """Remove what this run took back, and what the runs of the same cell before it did."""
        for top in {*self._tops.values(), *self._home()}:
            shutil.rmtree(top / self._name / self._run, ignore_errors=True)
            for folder in top.glob("*/*"):
                with contextlib.suppress(OSError, ValueError):
                    owner = int(folder.name.rpartition("-")[2])
                    is_over = owner == os.getpid() or not os.path.exists(f"/proc/{owner}")
                    is_old = folder.stat().st_mtime < time.time() - KEPT_FOR
                    if is_over and (is_old or folder.parent.name == self._name):
                        shutil.rmtree(folder)
                        _remove_if_empty(folder.parent)
            _remove_if_empty(top / self._name, top)

    def _top(self, folder: str) -> Path:
        folder = next(str(each) for each in (Path(folder), *Path(folder).parents) if each.is_dir())
        device = os.stat(folder).st_dev
        if device not in self._tops:
            above = [*reversed(Path(folder).parents), Path(folder)]
            for top in (*self._home(), *(each / _APART for each in above if each.stat().st_dev == device)):
                with contextlib.suppress(OSError):
                    top.mkdir(0o700, parents=True, exist_ok=True)
                    if top.stat().st_dev == device:
                        return self._tops.setdefault(device, top)
                    top.rmdir()
            raise PermissionError(f"no folder can be made on the disk of {folder}")
        return self._tops[device]

    def _home(self) -> list[Path]:
        with contextlib.suppress(RuntimeError):  # the user has none
            return [places.home().absolute() / "taken-back"]
        return []


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()

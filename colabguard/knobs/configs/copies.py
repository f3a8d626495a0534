"""Changed copies of the user's files, in the attempt's folder."""

from __future__ import annotations

import contextlib
import itertools
import os

_LEVELS = 4  # how far up a relative include may reach
_NEIGHBOURS = 1000  # a folder with more is a dataset


def write_copy(path: str, data: bytes, folder: str, *, neighbours: bool) -> str:
    """Write a copy of the same name and return its path. With `neighbours`, links make relative includes work."""
    root = os.path.join(folder, "copies", os.urandom(6).hex())
    copy = root + path
    os.makedirs(os.path.dirname(copy))
    with os.fdopen(os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
    for _ in range(_LEVELS if neighbours else 0):
        path = os.path.dirname(path)
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            for entry in itertools.islice(entries, _NEIGHBOURS):
                with contextlib.suppress(FileExistsError):
                    os.symlink(entry.path, root + entry.path)
    return copy

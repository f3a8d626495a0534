"""Strings and packed objects that travel in a file beside the inputs.

To pickle a string, Python makes a whole copy of it in UTF-8. Unless it is ASCII, the string then keeps that copy.
"""

from __future__ import annotations

import functools
import mmap
import struct
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

_PIECE = 2**20
_SIZE = struct.Struct("<Q")
_KIND = 48  # the bits of a size; those above it are 0 for a string


def is_costly(text: str) -> bool:
    return len(text) > _PIECE or not text.isascii()


def beside(inputs: Path) -> Path:
    return inputs.with_name(f"{inputs.name}.texts")


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._end = 0
        self._ends: dict[int, int] = {}  # by id
        self._texts: list[Any] = []  # kept alive, so that nothing else gets that id

    def add(self, text: str) -> int:
        """The number that the reader knows it by: where it ends, and its size stands."""
        if id(text) not in self._ends:
            pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
            size = sum(self._file.write(piece.encode(errors="surrogatepass")) for piece in pieces)
            self._ends[id(text)] = self._end + size
            self._end += size + self._file.write(_SIZE.pack(size))
            self._texts.append(text)
        return self._ends[id(text)]

    def add_packed(self, data: bytes, kind: int) -> int:
        """The same for an object. `kind` counts from 1, and says which packer reads it."""
        self._end += self._file.write(data + _SIZE.pack(len(data) | kind << _KIND))
        return self._end - _SIZE.size


def reader(path: Path, unpacker: Callable[[int], Callable[[Any], Any]]) -> Callable[[int], Any]:
    with open(path, "rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")

    @functools.cache
    def read(end: int) -> Any:
        kind, size = divmod(_SIZE.unpack_from(data, end)[0], 1 << _KIND)
        part = data[end - size : end]
        return unpacker(kind)(part) if kind else str(part, "utf-8", "surrogatepass")

    return read

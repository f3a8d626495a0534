"""Objects that hold a handle to memory of a native library, which means nothing in another process."""

from __future__ import annotations

import ctypes
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from colabguard.state import scopes
from colabguard.state.adapters import ATTRIBUTES, Adapters, Unmovable

_POINTERS = (ctypes.c_void_p, ctypes._Pointer)
_WRAPPED_POINTERS = {"PyCapsule", "SwigPyObject", "_CDataBase", "__CDataOwn", "__CDataGCP"}
_NAME = re.compile(r"(?i)(?:^|_)(?:handle|ptr|pointer)$")
_LOWEST_ADDRESS = 2**22


def adapt(adapters: Adapters) -> None:
    adapters.reducers[ctypes.CDLL], adapters.patchers[ctypes.CDLL] = _reduce_library, ATTRIBUTES


def _reduce_library(library: Any) -> Any:
    """Its own pickle holds the address that it was loaded at."""
    if any(isinstance(each, library._FuncPtr) for each in vars(library).values()):
        raise Unmovable("a ctypes library whose functions are in use")
    return type(library), (library._name,)


def holds_handle(obj: object, attributes: Mapping[str, Any]) -> bool:
    """Is one of these attributes of the object a pointer? A number is, if its name says so and the object frees it."""
    frees = hasattr(type(obj), "__del__")
    for name, value in attributes.items():
        cls = type(value)
        if issubclass(cls, _POINTERS) or cls.__name__ in _WRAPPED_POINTERS:
            return True
        if frees and cls is int and value >= _LOWEST_ADDRESS and _NAME.search(str(name)):
            return True
    return False


class Saved:
    """In a reducer's state, arrives as the bytes that `save` writes to a path.

    They are made only when they really travel, and so are not compared: the rest of the state must show a change.
    """

    def __init__(self, save: Callable[[str], object]) -> None:
        self._save = save

    def read(self) -> bytes:
        with tempfile.TemporaryDirectory(prefix="colabguard-") as folder, scopes.muted():
            try:
                self._save(f"{folder}/saved")
            except (OSError, RuntimeError, ValueError) as error:
                raise Unmovable(f"native data that its library could not save ({error})"[:300]) from error
            return Path(folder, "saved").read_bytes()


def load(data: bytes, read: Callable[[str], Any]) -> Any:
    """What a library makes of a file that holds these bytes."""
    with tempfile.TemporaryDirectory(prefix="colabguard-") as folder, scopes.muted():
        Path(folder, "saved").write_bytes(data)
        return read(f"{folder}/saved")

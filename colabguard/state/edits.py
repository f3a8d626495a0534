"""Has a file of the user's changed since it was imported? Another process would then run other code than the kernel."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
import types
import warnings
from collections.abc import Iterable
from pathlib import Path

from colabguard.state.digests import fingerprint_code
from colabguard.system import places


def first_edited(modules: Iterable[str]) -> str | None:
    """The first of these modules that is the user's and has a function that its file now defines otherwise."""
    found = ((name, sys.modules.get(name)) for name in sorted(modules))
    return next(
        (name for name, module in found if module and places.is_users_module(module) and _is_edited(module)), None
    )


def _is_edited(module: types.ModuleType) -> bool:
    file = vars(module)["__file__"]
    with contextlib.suppress(OSError), open(vars(module).get("__cached__") or "", "rb") as compiled:
        status = os.stat(file)
        if compiled.read(16)[8:] == struct.pack("<II", int(status.st_mtime) & 0xFFFFFFFF, status.st_size & 0xFFFFFFFF):
            return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            now = list(places.nested_code(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError):
        return True
    values = list(vars(module).values())
    values += [each for cls in values if issubclass(type(cls), type) for each in vars(cls).values()]
    codes = (each.__code__ for each in values if type(each) is types.FunctionType and each.__code__.co_filename == file)
    for old in codes:  # a reload leaves the functions that the file no longer has, so those do not count
        namesakes = [fingerprint_code(each) for each in now if each.co_name == old.co_name]
        if namesakes and fingerprint_code(old) not in namesakes:
            return True
    return False

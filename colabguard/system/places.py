"""Where things are: our own folder, and which code is the user's."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
BOOT = os.path.join(PACKAGE, "child", "boot")  # on PYTHONPATH, it brings the guard into a Python
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_CELL = re.compile(r"<ipython-input-|.*[/\\](?:ipykernel_\d+[/\\]|ipython-input-)\d+\.py$")


def home() -> Path:
    """The user's private folder for history, remembered sizes and checkpoints. It may not exist yet."""
    if chosen := os.environ.get("COLABGUARD_HOME"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "colabguard")


def is_cell(filename: str) -> bool:
    return bool(_CELL.match(filename))


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """True for cells, scripts and cloned repositories; false for Python itself, installed packages and us."""
    if filename.startswith("<"):
        return is_cell(filename)
    return not (filename.startswith((PACKAGE + os.sep, _STANDARD_LIBRARY + os.sep)) or _INSTALLED.search(filename))


def is_users_module(module: object) -> bool:
    if not issubclass(type(module), ModuleType):  # a cffi library passes isinstance
        return False
    attributes = object.__getattribute__(module, "__dict__")  # getattr would wake a lazy module
    file = attributes.get("__file__")
    return (
        isinstance(file, str)
        and file.endswith(".py")
        and attributes.get("__name__") not in ("__main__", "__mp_main__", "sitecustomize")
        and not str(attributes.get("__name__")).startswith("google.colab")
        and is_users(file)
    )


def is_users_class(cls: type) -> bool:
    """True if a cell, a script or a file of the user's defines it."""
    module = sys.modules.get(cls.__module__)
    # getattr would wake a lazy module.
    file = object.__getattribute__(module, "__dict__").get("__file__") if issubclass(type(module), ModuleType) else None
    return cls.__module__ == "__main__" or (isinstance(file, str) and file.endswith(".py") and is_users(file))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of every function, class and comprehension inside it."""
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from nested_code(constant)


def users_frame() -> FrameType | None:
    """The innermost frame of the user's code on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def users_variables() -> dict[str, Any]:
    """Those that the innermost frame of the user's code can see."""
    frame = users_frame()
    return {**frame.f_globals, **local_variables(frame)} if frame else {}


def called_by_user() -> bool:
    """True if no library stands between the user's code and ours."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE + os.sep):
        frame = frame.f_back
    return is_users(frame.f_code.co_filename)


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of `f_locals`, taken so that `del batch` still frees the batch afterwards."""
    code, scope = frame.f_code, frame.f_locals
    variables = dict(scope)
    # Before Python 3.13, reading f_locals leaves a snapshot on a function's frame. It is emptied, unless the
    # function holds it as locals(), or a debugger would write the emptiness back.
    is_snapshot = type(scope) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(scope) <= 3 and not (sys.gettrace() or sys.getprofile()):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            scope.pop(name, None)
    return variables


def as_typed(line: str) -> str:
    """A cell's line, with `!command` or `%%bash` in place of what IPython makes of it."""
    line = re.sub(r"get_ipython\(\)\.run_cell_magic\('(\w+)'.*", r"%%\1", line)
    return re.sub(r"""get_ipython\(\)\.system\((['"])(.*)\1\)$""", r"!\2", line)


def describe(filename: str, line: int | None = None) -> str:
    """A place as the report names it: `train.py, line 3`, or just `line 3` in a cell."""
    if is_cell(filename):
        return f"line {line}" if line else "the notebook"
    try:
        name = str(Path(filename).relative_to(os.getcwd()))
    except (ValueError, OSError):
        name = filename
    return f"{name}, line {line}" if line else name

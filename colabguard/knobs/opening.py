"""Hooks on opening files, so that a config file is fitted even if only the script knows its path."""

from __future__ import annotations

import _io
import builtins
import contextlib
import functools
import io
import os
import pathlib
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from colabguard.knobs.configs.document import contents, load
from colabguard.knobs.configs.ledger import config_path, redirect, written
from colabguard.probe import Probe

# They pass a file on or show it, and take no size from it.
_CARRIERS = {"shutil", "zipfile", "tarfile", "filecmp", "distutils", "setuptools", "tokenize", "linecache"}
_CARRIERS |= {"colabguard"}
_CODE = re.compile(
    rb"^\s*(?:def|for|while|import) ", re.MULTILINE
)  # a file of only assignments is a config, or its base
_BETWEEN = {"pathlib", "pathlib._local", "pathlib._abc", "codecs", "colabguard.probe.trampoline", __name__}


def watch_files(probe: Probe) -> None:
    # Pickle looks a built-in up by its name. Before Python 3.12 that would lead to our hook, and a pool's job that
    # mentions IPython's open() could not be sent.
    probe.on_close(functools.partial(setattr, _io.open, "__module__", _io.open.__module__))
    _io.open.__module__ = "_io"
    _hook(probe, io, "open", _opening)
    _hook(probe, builtins, "open", _opening)
    _hook(probe, os, "replace", _renaming)
    _hook(probe, os, "rename", _renaming)
    # These two hold on to the first open(): Python 3.10's pathlib, and the open() that IPython gives to cells.
    if accessor := getattr(pathlib, "_NormalAccessor", None):
        _hook(probe, accessor, "open", _opening)
    shell = sys.modules.get("IPython.core.interactiveshell")
    if hasattr(shell, "io_open"):
        _hook(probe, shell, "io_open", _opening)


def _hook(probe: Probe, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    probe.wrap(owner, name, functools.partial(wrapper, probe))
    probe.on_close(functools.partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, _Unbound(getattr(owner, name), owner.__name__, name))


def _opening(probe: Probe, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    path = config_path(args[0] if args else kwargs.get("file"))
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    if path is None or not isinstance(mode, str) or not _handles_sizes(sys._getframe(), path):
        return original(*args, **kwargs)
    if set(mode) & set("wax+"):
        before = load(path, probe.plan.batch_name)
        file = original(*args, **kwargs)
        with contextlib.suppress(OSError):
            after_closing(file, functools.partial(written, os.path.abspath(path), probe, before))
        return file
    if len(args) < 8 and not kwargs.get("opener") and (copy := redirect(path, probe)) != path:
        kwargs["opener"] = lambda _, flags: os.open(copy, flags)  # so the file object keeps the user's path as its name
    return original(*args, **kwargs)


def _renaming(probe: Probe, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """A careful program writes under another name first. A file that is older than the attempt is only moved."""
    path = config_path(args[1]) if len(args) == 2 and not kwargs else None
    before = load(path, probe.plan.batch_name) if path else None
    original(*args, **kwargs)
    with contextlib.suppress(OSError):
        if path and os.path.getmtime(path) > os.path.getmtime(os.path.join(probe.folder, "plan.json")):
            written(path, probe, before)


def _handles_sizes(frame: FrameType | None, path: str) -> bool:
    named = any(word in path.lower() for word in ("conf", "cfg"))
    if path.endswith(".py") and not named and _CODE.search(contents(path) or b"def "):
        return False  # it is fitted when it is compiled
    while frame and (module := str(frame.f_globals.get("__name__"))) in _BETWEEN:
        frame = frame.f_back
    return frame is None or module.partition(".")[0] not in _CARRIERS


def after_closing(file: Any, callback: Callable[[], None]) -> None:
    """Call back once it is closed. The hook sits on the raw file, so dropping the outer one still closes it at once."""
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    if isinstance(raw, io.FileIO) and raw is not file:
        earlier = vars(raw).get("close")

        def close() -> None:
            if earlier:
                earlier()
            else:
                del raw.close
                raw.close()
            if not sys.is_finalizing():
                callback()

        raw.close = close  # type: ignore[method-assign]


class _Unbound:
    """Like the built-in that it replaces, it is pickled by name and does not turn into a method in a class."""

    def __init__(self, function: Callable[..., Any], module: str, name: str) -> None:
        vars(self).update(vars(function), __name__=name, __qualname__=name, __doc__=function.__doc__, __module__=module)
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])

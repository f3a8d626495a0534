"""Give a process lower sizes in the config files that it reads, and keep them out of those that it writes."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import io
import json
import os
import pathlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from colabguard.knobs import configs
from colabguard.knobs.command import OPENED
from colabguard.places import is_users
from colabguard.records import Knob

if TYPE_CHECKING:
    from colabguard.worker.probe import Probe

# They pass a file on or show it, and take no size from it.
_CARRIERS = {"shutil", "zipfile", "tarfile", "filecmp", "fileinput", "distutils", "tokenize", "linecache", "colabguard"}
_BETWEEN = {"pathlib", "codecs", "io", "_pyio"}
_BARREN = 50  # a folder with so many files and no size in them is a dataset
_WROTE, _TEMPLATE = "wrote:", "template:"

_ledgers: weakref.WeakKeyDictionary[Probe, _Ledger] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Ledger:
    """What this process has read."""

    knobs: dict[Knob, str] = dataclasses.field(default_factory=dict)  # and the file of each
    served: dict[tuple[str, int, int], str | None] = dataclasses.field(default_factory=dict)
    barren: Counter[str] = dataclasses.field(default_factory=Counter)


def watch_files(probe: Probe) -> None:
    def opening(original: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        path = _config_path(file)
        mode = args[0] if args else kwargs.get("mode", "r")
        if path is None or not isinstance(mode, str):
            return original(file, *args, **kwargs)
        if set(mode) & set("wax+"):
            return _after_closing(original(file, *args, **kwargs), os.path.abspath(path), probe)
        if len(args) < 7 and not kwargs.get("opener") and _takes_sizes(sys._getframe(2).f_back, path):
            copy = redirect(path, probe)
            if copy != path:  # through an opener, the file object keeps the user's path as its name
                kwargs["opener"] = lambda _, flags: os.open(copy, flags)
        return original(file, *args, **kwargs)

    def renaming(original: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(src, dst, **kwargs)
        if not kwargs and (path := _config_path(dst)):
            written(path, probe)

    probe.wrap(os, "replace", renaming)
    probe.wrap(os, "rename", renaming)
    probe.wrap(io, "open", opening)
    probe.wrap(builtins, "open", opening)
    for owner, name in ((io, "open"), (builtins, "open"), (os, "replace"), (os, "rename")):
        setattr(owner, name, _Unbound(getattr(owner, name), owner.__name__))
    if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10's pathlib holds on to the first open()
        probe.on_close(lambda first=accessor.open: setattr(accessor, "open", first))  # type: ignore[misc]
        accessor.open = io.open


def redirect(path: Any, probe: Probe) -> Any:
    """The path to read in place of this one: a copy with lower sizes, or the same object."""
    name = _config_path(path)
    if name is None:
        return path
    ledger = _ledgers.setdefault(probe, _Ledger())
    try:
        name = os.path.abspath(name)
        if ledger.barren[os.path.dirname(name)] >= _BARREN and name.endswith(".json") and "conf" not in name:
            return path
        status = os.stat(name)
    except (OSError, ValueError):
        return path
    version = (name, status.st_mtime_ns, status.st_size)
    if version not in ledger.served:
        ledger.served[version] = _serve(name, ledger, probe)
    return ledger.served[version] or path


def written(path: Any, probe: Probe) -> None:
    """Call when a config file has been written: each size that we lowered gets its own value back there.

    Whoever reads the file next is given the lower size again.
    """
    name = _config_path(path)
    document = configs.read(name, probe) if name else None
    if document is None:
        return
    ledger = _ledgers.setdefault(probe, _Ledger())
    ledger.served.clear()  # a quick rewrite can keep both the length and the time
    real = os.path.realpath(document.path)
    edits = {}
    for setting, knob in configs.knobs_in(document, probe):
        value = _unlowered(knob, real, ledger, probe)
        probe.remember(_WROTE + json.dumps([real, knob.name, value]))
        if value != knob.value:
            edits[setting.start, setting.end] = str(value)
        for read, source in list(ledger.knobs.items()):
            if read.name == knob.name and read.value != value:  # the process edited it: that size is not in force
                probe.emit("stale", **dataclasses.asdict(read))
                probe.remember(_TEMPLATE + json.dumps([source, read.name, read.value]))
    if edits:
        with contextlib.suppress(OSError), io.FileIO(real, "w") as file:
            file.write(document.edited(edits))


def _unlowered(knob: Knob, path: str, ledger: _Ledger, probe: Probe) -> int:
    """What the process would have written without us: what it wrote in an earlier attempt, or what it read."""
    olds = {ceiling.old for ceiling in probe.plan.ceilings if (ceiling.kind, ceiling.new) == (knob.kind, knob.value)}
    earlier = (old for old in olds if _WROTE + json.dumps([path, knob.name, old]) in probe.plan.facts)
    read = (each.value for each in ledger.knobs if each.name == knob.name and probe.plan.limit(each) == knob.value)
    return max((*earlier, *read), default=knob.value)


def _serve(path: str, ledger: _Ledger, probe: Probe) -> str | None:
    document = configs.read(path, probe)
    real = os.path.realpath(path)
    knobs = [knob for _, knob in configs.knobs_in(document, probe)] if document else []
    if not document or not knobs:
        ledger.barren[os.path.dirname(path)] += 1
        return None
    if all(_TEMPLATE + json.dumps([real, knob.name, knob.value]) not in probe.plan.facts for knob in knobs):
        ledger.knobs.update(dict.fromkeys(knobs, real))
        if probe.role != "cell":  # that the cell reads a file says nothing of the program that it is passed to
            probe.remember(OPENED + real)
        return configs.fit_copy(document, probe)
    return None


def _config_path(file: Any) -> str | None:
    if not isinstance(file, (str, bytes, pathlib.PurePath)):
        return None
    path = os.fsdecode(file)
    return path if configs.is_config(path) and is_users(path) and "/.cache/" not in path else None


def _takes_sizes(frame: FrameType | None, path: str) -> bool:
    if path.endswith(".py") and not any(word in path.lower() for word in ("conf", "cfg")):
        return False  # code, which is fitted when it is compiled
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in _BETWEEN:
        frame = frame.f_back
    return frame is None or package not in _CARRIERS


def _after_closing(file: Any, path: str, probe: Probe) -> Any:
    """The hook sits on the raw file, so that dropping the outer object still closes it at once."""
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    if isinstance(raw, io.FileIO) and raw is not file:

        def close() -> None:
            del raw.close
            raw.close()
            if sys.meta_path:  # None while the interpreter shuts down
                written(path, probe)

        raw.close = close  # type: ignore[method-assign]
    return file


class _Unbound:
    """Like the built-in that it replaces, it does not turn into a method when a class keeps it."""

    def __init__(self, function: Callable[..., Any], module: str) -> None:
        vars(self).update(vars(function), __name__=function.__name__, __doc__=function.__doc__, __module__=module)
        self.__qualname__ = function.__name__
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__qualname__

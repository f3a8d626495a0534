"""Libraries that open files in native code, out of sight of Python's hooks."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from colabguard.files import log
from colabguard.files.journal import Journal
from colabguard.probe import Probe

Use = Callable[[Journal, Callable[..., Any]], AbstractContextManager[None]]  # the second finds a call's argument
MOST_REMOVED = 100_000


def _writes(position: int, keyword: str = "", *suffixes: str, closes: bool = True, how: Any = log.OVERWRITTEN) -> Use:
    """It writes the file that this argument names. `how` may be a function of the call's arguments."""

    @contextlib.contextmanager
    def use(journal: Journal, argument: Callable[..., Any]) -> Iterator[None]:
        name, way = _name(argument(position, keyword)), how(argument) if callable(how) else how
        paths = [name + suffix for suffix in suffixes or ("",)] if name and way else []
        for folder in reversed(Path(name).parents) if paths and suffixes else ():
            journal.making(folder, log.MADE_FOLDER)
        prepared = list(filter(None, (journal.writing(path, way, at_once=True) for path in paths)))
        try:
            with journal.unseen(only=paths):
                yield
        finally:
            for writing in prepared:
                writing.opened()
                writing.closed(for_good=closes)

    return use


def _by_mode(position: int, default: str) -> Callable[..., str | None]:
    def how(argument: Callable[..., Any]) -> str | None:
        mode = argument(position, "mode") or default
        return None if mode == "r" else log.OVERWRITTEN if mode == "w" else log.EDITED

    return how


def _fills_folder(position: int, keyword: str = "", prefix: str | None = None) -> Use:
    """It makes the folder that this argument names, and perhaps a file in it whose name begins so."""

    @contextlib.contextmanager
    def use(journal: Journal, argument: Callable[..., Any]) -> Iterator[None]:
        folder = Path(name) if (name := _name(argument(position, keyword))) else None
        for each in (*reversed(folder.parents), folder) if folder else ():
            journal.making(each, log.MADE_FOLDER)
        before = set(folder.glob(f"{prefix}*")) if folder and prefix else set()
        yield
        for path in set(folder.glob(f"{prefix}*")) - before if folder and prefix else ():
            journal.made(path)

    return use


def _tells(tell: Callable[..., object], count: int = 1) -> Use:
    def use(journal: Journal, argument: Callable[..., Any]) -> AbstractContextManager[None]:
        if all(names := [_name(argument(position)) for position in range(count)]):
            tell(journal, *names)
        return contextlib.nullcontext()

    return use


_TF = "tensorflow.python."
_WRITERS: dict[str, dict[str, Use]] = {
    "torch": {"save": _writes(1, "f"), "jit.save": _writes(1, "f"), "jit.ScriptModule.save": _writes(1, "f")},
    "torch.serialization": {"_open_zipfile_writer_file.__init__": _writes(1, closes=False)},  # `from torch import save`
    "torch.jit._script": {"RecursiveScriptModule.save": _writes(1, "f")},
    "safetensors.torch": {"serialize_file": _writes(1)},
    "safetensors.numpy": {"serialize_file": _writes(1)},
    "h5py._hl.files": {"make_fid": _writes(0, closes=False, how=_by_mode(1, "r"))},
    "tables.file": {"File.__init__": _writes(1, "filename", closes=False, how=_by_mode(2, "r"))},
    "pyarrow.parquet.core": {"ParquetWriter.__init__": _writes(1, "where", closes=False)},
    "xgboost.core": {"Booster.save_model": _writes(1, "fname")},
    "lightgbm.basic": {"Booster.save_model": _writes(1, "filename")},
    "cv2": {"imwrite": _writes(0, "filename")},
    "duckdb": {"connect": _writes(0, "database", "", ".wal", closes=False, how=log.EDITED)},
    f"{_TF}lib.io._pywrap_file_io": {
        "WritableFile": _writes(
            0, closes=False, how=lambda argument: log.APPENDED if "a" in _name(argument(1)) else log.OVERWRITTEN
        ),
        "CopyFile": _writes(1),
        "CreateDir": _fills_folder(0),
        "RecursivelyCreateDir": _fills_folder(0),
        "RenameFile": _tells(Journal.moving, 2),
        "DeleteFile": _tells(Journal.removing),
        "DeleteRecursively": _tells(functools.partial(Journal.removing_all, most=MOST_REMOVED)),
    },
    f"{_TF}lib.io.tf_record": {"TFRecordWriter.__init__": _writes(1, "path", closes=False)},
    f"{_TF}ops.gen_summary_ops": {"create_summary_file_writer": _fills_folder(1, "logdir", "events.out.tfevents.")},
    f"{_TF}checkpoint.checkpoint": {"Checkpoint._write": _writes(1, "file_prefix", ".index", ".data-00000-of-00001")},
}


def instrument(probe: Probe, journal: Journal) -> None:
    for module, writers in _WRITERS.items():
        probe.when_imported(module, functools.partial(_wrap, probe, journal, writers))


def flush() -> None:
    """Have HDF5 write out what it holds in RAM, so that a change to one of its files shows."""
    if h5py := sys.modules.get("h5py"):
        for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
            with contextlib.suppress(OSError, RuntimeError):
                h5py.h5f.flush(file)


def _wrap(probe: Probe, journal: Journal, writers: dict[str, Use], module: Any) -> None:
    def call(use: Use, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with use(journal, lambda at, keyword="": args[at] if at < len(args) else kwargs.get(keyword)):
            return original(*args, **kwargs)

    for dotted, use in writers.items():
        *owners, name = dotted.split(".")
        owner = functools.reduce(lambda each, part: getattr(each, part, None), owners, module)
        if owner is not None and hasattr(owner, name):
            probe.wrap(owner, name, functools.partial(call, use))


def _name(value: Any) -> str:
    """The local path that an argument gives, or nothing."""
    value = value.numpy() if hasattr(value, "numpy") else value
    name = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    return "" if "://" in name or name.startswith(":") else name

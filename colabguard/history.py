"""Runs as JSON, and the record of recent ones, which outlives the kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import numbers
import os
import tempfile
import time
import types
import typing
from enum import Enum
from pathlib import Path
from typing import Any

from colabguard import places, units
from colabguard.run import Attempt, Run, Status
from colabguard.runtime import Runtime
from colabguard.runtime.procfs import read

VERSION = 1
MOST_RUNS = 50
MOST_BYTES = 512 * 1024  # of one record
_DERIVED = {Run: ("fidelity",), Attempt: ("cause",)}  # properties that a reader of the JSON wants


def to_dict(run: Run) -> dict[str, Any]:
    """The run as strict JSON: a number that is not finite becomes null."""
    return {"version": VERSION, **_encode(run)}


def from_dict(data: dict[str, Any]) -> Run:
    """The inverse of to_dict(). Unknown fields are ignored, and absent ones get their defaults."""
    version = data.get("version") if isinstance(data, dict) else None
    if version != VERSION:
        raise ValueError(f"This is not a run record of version {VERSION}: its version is {version!r}.")
    try:
        return typing.cast(Run, _decode(Run, data))
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"This run record is damaged: {error}") from error


def record(run: Run) -> None:
    """Write the run as it stands. A disk that refuses costs only the record."""
    data = {**to_dict(run), "owner": [os.getpid(), _identity(os.getpid())]}
    text, most = json.dumps(data), 512
    while len(text) > MOST_BYTES and most > 2:
        most //= 2
        text = json.dumps(_clip(data, most))
    # Each run has a file of its own, so two kernels never write the same one.
    store("runs", f"{round(run.started * 1e6):020d}-{os.getpid()}", text, MOST_RUNS)


def recent(limit: int = 10) -> list[Run]:
    """The recorded runs, newest first."""
    runs: list[Run] = []
    try:
        paths = sorted((places.home() / "runs").glob("*.json"), reverse=True)
    except (OSError, RuntimeError):
        return runs
    for path in paths:
        if len(runs) >= limit:
            break
        with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
            data = load("runs", path.stem)
            run = from_dict(data)
            pid, identity = data["owner"]
            if run.status is Status.RUNNING and _identity(int(pid)) != identity:
                _mark_dead(run)
            runs.append(run)
    return runs


def store(folder: str, name: str, text: str, keep: int) -> None:
    """Write a file in our home, whole or not at all and for its owner only; keep the folder's newest. Never raises."""
    with contextlib.suppress(OSError, RuntimeError):  # the latter: the user has no home
        where = places.home() / folder
        where.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        where.mkdir(mode=0o700, exist_ok=True)
        target = where / f"{name}.json"
        new = not target.exists()
        descriptor, draft = tempfile.mkstemp(suffix=".draft", dir=where)
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write(text)
            os.replace(draft, target)
        finally:
            Path(draft).unlink(missing_ok=True)
        if new:
            _prune(where, keep)


def load(folder: str, name: str) -> Any:
    """What store() wrote, or None if it is absent or not JSON."""
    try:
        with open(places.home() / folder / f"{name}.json", "rb") as file:
            return json.loads(file.read(4 * MOST_BYTES))
    except (OSError, ValueError, RuntimeError):
        return None


def _prune(folder: Path, keep: int) -> None:
    aged = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another kernel may be pruning too
            written = path.stat().st_mtime
            if path.suffix == ".json":
                aged.append((written, path))
            elif path.suffix == ".draft" and written < time.time() - 3600:  # its writer was killed
                path.unlink()
    for _, path in sorted(aged)[:-keep]:
        path.unlink(missing_ok=True)


def _identity(pid: int) -> str | None:
    """What tells a live process from a later one with the same id. None if it has ended."""
    if fields := read(f"/proc/{pid}/stat").rpartition(b")")[2].split():
        # Unlike a start time on the wall clock, this stays the same when the clock is set.
        boot = read("/proc/sys/kernel/random/boot_id").strip()
        return None if fields[0] == b"Z" else (boot + b" " + fields[19]).decode()
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else str(round(process.create_time()))
    except psutil.Error:
        return None


def _mark_dead(run: Run) -> None:
    run.status = Status.FAILED
    note = "The kernel died or was restarted during this run."
    if samples := [sample for attempt in run.attempts for sample in attempt.curve.samples]:
        last = samples[-1]
        note += f" At the last reading, after {units.duration(last.time)}, the run held {units.size(last.ram)}"
        note += f" of its {units.size(run.ram_limit)} of RAM"
        note += f", and {units.size(max(last.gpu_memory))} of GPU memory was in use." if last.gpu_memory else "."
    run.notes.insert(0, note)


def _clip(value: Any, most: int) -> Any:
    """Shorten texts, and thin lists to `most` items that are evenly spread and include both ends."""
    if isinstance(value, dict):
        return {key: _clip(item, most) for key, item in value.items()}
    if isinstance(value, list):
        if len(value) > most:
            value = [value[index * (len(value) - 1) // (most - 1)] for index in range(most)]
        return [_clip(item, most) for item in value]
    return value[: max(8 * most, 100)] if isinstance(value, str) else value


@functools.cache
def _fields(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, localns={"Runtime": Runtime})
    return {field.name: hints[field.name] for field in dataclasses.fields(kind) if not field.name.startswith("_")}


def _encode(value: Any) -> Any:
    kind: type = type(value)
    if value is None or kind in (int, str, bool):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_encode(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return {name: _encode(getattr(value, name)) for name in (*_fields(kind), *_DERIVED.get(kind, ()))}
    if isinstance(value, dict):
        return {str(key): _encode(item) for key, item in value.items()}
    if isinstance(value, numbers.Real):  # NumPy's
        return int(value) if isinstance(value, numbers.Integral) else _encode(float(value))
    return str(value)


def _decode(kind: Any, value: Any) -> Any:
    origin, args = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for option in args:
            if (option is type(None)) == (value is None):
                with contextlib.suppress(TypeError, ValueError):
                    return _decode(option, value)
        raise TypeError(f"{value!r:.40} is not a {kind}")
    if origin in (list, tuple, set, frozenset):
        items = _expect(value, list)
        kinds = args if origin is tuple and ... not in args else args[:1] * len(items)
        return origin(_decode(each, item) for each, item in zip(kinds, items, strict=True))
    if origin is dict:
        return {args[0](key): _decode(args[1], item) for key, item in _expect(value, dict).items()}
    if dataclasses.is_dataclass(origin):
        data = _expect(value, dict)
        return kind(**{name: _decode(hint, data[name]) for name, hint in _fields(kind).items() if name in data})
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind(value)
    if kind is float and value is None:
        return math.nan
    if kind in (int, float):
        return _expect(value, (int, float))
    return _expect(value, kind) if kind in (str, bool) else value


def _expect(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r:.40} has the wrong type")
    return value

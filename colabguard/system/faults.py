"""The one way to go on after any exception, and leave a trace of it in the run's record.

    with faults.tolerated("measuring a step"):
        step = measure()

Use it at a real boundary only: where the user's objects or a library's private parts are read, and a failure should
cost a feature and not the cell. The traces end in `run.faults`.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback
from collections.abc import Callable, Iterator

from colabguard.system.places import PACKAGE

# What a value raises when it is asked for something that it lacks, such as a length, and what pickling it does.
OF_VALUES = (ArithmeticError, AttributeError, LookupError, NameError, RuntimeError, TypeError, ValueError)
OF_PICKLING = (*OF_VALUES, pickle.PickleError, EOFError, ImportError, OSError)
_MOST = 50

_listeners: list[tuple[Callable[[str], object], set[str]]] = []  # each with what it has been told


@contextlib.contextmanager
def tolerated(doing: str, but: type[Exception] | tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Catch and record any exception, except those of the classes in `but`. It also serves as a decorator."""
    try:
        yield
    except but:
        raise
    except Exception as error:
        record(doing, error)


def record(doing: str, error: BaseException) -> None:
    """Leave the trace of an exception that was caught. Its message is left out, since it may quote the user's data."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    ours = [(file, line) for file, line in places if file.startswith(PACKAGE + os.sep)]
    trace = f"{doing}: {type(error).__name__}"
    if ours:
        trace += f" (colabguard{ours[-1][0].removeprefix(PACKAGE)}, line {ours[-1][1]})"
    for listener, told in _listeners[-1:]:
        if trace not in told and len(told) < _MOST:
            told.add(trace)
            listener(trace)


@contextlib.contextmanager
def reported_to(listener: Callable[[str], object]) -> Iterator[None]:
    """Meanwhile, each new trace of this process goes to this listener and to no earlier one."""
    _listeners.append(entry := (listener, set[str]()))
    try:
        yield
    finally:
        _listeners.remove(entry)

"""Exceptions as the user should see them, and as records."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import opcode
import os
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType, TracebackType

from colabguard.probe.trampoline import PASSING_ON
from colabguard.records import Cause, Error, Frame
from colabguard.system import faults
from colabguard.system.places import PACKAGE, is_users

_BUGS = (AttributeError, LookupError, NameError, TypeError, ValueError, ArithmeticError, AssertionError)
_RAISE = opcode.opmap["RAISE_VARARGS"]
_LONGEST = 20_000  # characters of a message


def hide_our_frames(error: BaseException) -> None:
    """Take our frames out of its traceback and of those behind it, with the import machinery that led to them."""
    for link in itertools.filterfalse(is_ours, _chain(error)):
        entry, ours = None, False
        for outer in reversed(_entries(link)):
            file = outer.tb_frame.f_code.co_filename
            ours = file.startswith(PACKAGE + os.sep) or (ours and file.startswith("<frozen importlib"))
            if not ours:
                outer.tb_next, entry = entry, outer
            elif not outer.tb_frame.f_code.co_flags & inspect.CO_GENERATOR:  # which would be closed
                # The frame that it called still leads to it, and its arguments may be a layer's input.
                with contextlib.suppress(RuntimeError):  # it is still running
                    outer.tb_frame.clear()
        link.__traceback__ = entry


def is_ours(error: BaseException) -> bool:
    """True if our code tripped: its innermost frame neither passed the user's call on, nor refused it by `raise`."""
    for entry in reversed(_entries(error)) if isinstance(error, _BUGS) else ():
        code = entry.tb_frame.f_code
        if is_users(code.co_filename):
            break
        if code.co_filename.startswith(PACKAGE + os.sep):
            refuses = code.co_code[entry.tb_lasti] == _RAISE and not isinstance(error, AssertionError)
            return not (refuses or code in PASSING_ON)
    return False


def cause_of(error: BaseException) -> Cause:
    """What the diagnosis makes of an exception. `cause_of(error).is_memory` is the one test for lack of memory."""
    from colabguard import diagnosis  # its rules are too slow to load in every guarded Python

    return diagnosis.from_errors(error_chain(error)).cause


def error_chain(error: BaseException, callers: Sequence[FrameType] = ()) -> tuple[Error, ...]:
    """An exception and those behind it, as records. `callers` are the frames that it has yet to pass through."""
    return tuple(_record(each, callers if each is error else ()) for each in _chain(error))


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen and len(seen) < 20:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _record(error: BaseException, callers: Sequence[FrameType]) -> Error:
    lines = [*((frame, frame.f_lineno) for frame in callers), *traceback.walk_tb(error.__traceback__)]
    places = [(frame.f_code, line or 0) for frame, line in lines][-100:]
    frames = tuple(
        Frame(code.co_filename, line, code.co_name, linecache.getline(code.co_filename, line).strip()[:300])
        for code, line in places
    )
    message = ""
    with faults.tolerated("reading an exception's message"):
        message = str(error)
    if len(message) > _LONGEST:
        message = f"{message[: _LONGEST // 2]}\n...\n{message[-_LONGEST // 2 :]}"
    return Error(tuple(base.__name__ for base in type(error).__mro__[:-1]), message, frames, is_ours(error))

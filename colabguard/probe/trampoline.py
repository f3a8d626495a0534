"""The one frame through which our wrappers call what they wrap.

An error is the user's only if our innermost frame on its traceback is this one, or one that is marked as like it.
An error anywhere else in a wrapper is our own.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

PASSING_ON: set[CodeType] = set()


def passes_on(function: F) -> F:
    """Mark a function that runs the user's code directly. Keep it small: no bug in it is known to be ours."""
    PASSING_ON.add(function.__code__)
    return function


@passes_on
def trampoline(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)

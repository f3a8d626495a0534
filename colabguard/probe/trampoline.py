"""Put a wrapper around a library's function, and call that function through one frame: the trampoline.

An error is the user's only if our innermost frame on its traceback is the trampoline, or is marked as like it.
An error anywhere else in a wrapper is our own.
"""

from __future__ import annotations

import functools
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


class Patch:
    """While it is on, calls of `owner.name(...)` go to `wrapper(original, ...)`, unless `skips()` is true."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any], skips: Callable[[], bool] = bool) -> None:
        original = getattr(owner, name)
        passed_on = functools.wraps(original, updated=())(functools.partial(trampoline, original))

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if not skips() and self.is_on:
                try:
                    return wrapper(passed_on, *args, **kwargs)
                except TypeError as error:
                    # With no frame below this one, the arguments do not fit the wrapper. The original is to judge them.
                    if error.__traceback__ and error.__traceback__.tb_next:
                        raise
            return trampoline(original, *args, **kwargs)

        self._owner, self._name, self._patched, self._own = owner, name, patched, vars(owner).get(name)
        self.is_on = False

    def on(self) -> None:
        self.is_on = True
        if vars(self._owner).get(self._name) is self._own:
            setattr(self._owner, self._name, self._patched)

    def off(self) -> None:
        """Take it off. If a library has patched the name since, that patch stays, and ours only passes calls on."""
        self.is_on = False
        if vars(self._owner).get(self._name) is self._patched:
            delattr(self._owner, self._name) if self._own is None else setattr(self._owner, self._name, self._own)

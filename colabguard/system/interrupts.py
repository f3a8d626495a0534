"""Interrupts, taken only where they can do no harm."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_held: list[None] = []


@contextlib.contextmanager
def handled(handler: Callable[[], object]) -> Iterator[None]:
    """Meanwhile an interrupt calls `handler` and raises nothing, unless that does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL if previous is None else previous)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """An interrupt waits until the block is over."""
    came: list[None] = []
    with handled(lambda: came.append(None)):
        yield
    if came:
        signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Meanwhile an interrupt waits until someone takes it."""
    try:
        with handled(hold):
            yield
    finally:
        _held.clear()


@contextlib.contextmanager
def never_dropped() -> Iterator[None]:
    """Meanwhile an interrupt that lands in a finalizer, where Python would only print it, comes again."""
    previous, timers = sys.unraisablehook, list[threading.Timer]()

    def again(unraisable: Any) -> None:
        if not issubclass(unraisable.exc_type, KeyboardInterrupt):
            return previous(unraisable)
        timers.append(threading.Timer(0.01, _interrupt_main))  # raised here, it would be dropped too
        return timers[-1].start()

    sys.unraisablehook = again
    try:
        yield
    finally:
        if sys.unraisablehook is again:
            sys.unraisablehook = previous
        for timer in timers:
            timer.join()


def _interrupt_main() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def hold() -> None:
    _held.append(None)


def take() -> bool:
    """True if an interrupt was waiting."""
    waiting = bool(_held)
    _held.clear()
    return waiting


def interrupt() -> None:
    raise KeyboardInterrupt

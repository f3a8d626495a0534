"""The time that a remedy's own work takes. A card works behind Python, so its time is read from events, later."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Iterator

import torch

from colabguard.probe import Probe


class Stopwatch:
    def __init__(self, probe: Probe, timer: str) -> None:
        self._probe, self._timer = probe, timer
        self._pending: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextlib.contextmanager
    def running(self, devices: Iterable[torch.device]) -> Iterator[None]:
        card = next((each for each in devices if each.type == "cuda"), None)
        if torch.compiler.is_compiling() or (card and torch.cuda.is_current_stream_capturing()):
            yield
            return
        began, mark = time.monotonic(), _mark(card) if card else None
        try:
            yield
        finally:  # a checkpoint ends its second pass with an exception
            if not (card and mark):
                self._probe.spent(self._timer, time.monotonic() - began)
            else:
                with contextlib.suppress(RuntimeError):  # the card has failed, and the user's code says how
                    self._pending.append((mark, _mark(card)))
                    self._collect()

    def _collect(self) -> None:
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._probe.spent(self._timer, start.elapsed_time(end) / 1000)


def _mark(card: torch.device) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(card))
    return event

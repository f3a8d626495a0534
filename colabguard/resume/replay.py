"""Bringing a loop to where it was: its finished items are fetched again, checked and dropped."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from colabguard.probe.trampoline import passes_on


@dataclass
class Place:
    """Where a checkpoint was taken."""

    statement: int = 0  # of a cell
    iterations: int = 0
    entry_random: dict[str, bytes] = field(default_factory=dict)  # at the start, for a loader to shuffle alike
    last_item: Any = None  # its digest, unless the position alone tells that skipping arrives at the same place
    first_item: Any = None  # its digest, if the loop should rather turn back at once
    trail: int | None = None  # a checksum of all the small items so far, if the loop keeps one

    @passes_on
    def skip(self, items: Iterable[Any], digest: Callable[..., Any]) -> bool:
        """False as soon as the items prove to be others than before. `digest` also gets the one that is expected."""
        trail = None if self.trail is None else 0
        for count, item in enumerate(itertools.islice(items, self.iterations), 1):
            trail = extended(trail, item)
            if count == 1 and self.first_item is not None and digest(item, self.first_item) != self.first_item:
                return False
            if count == self.iterations:
                return trail == self.trail and (
                    self.last_item is None or digest(item, self.last_item) == self.last_item
                )
        return False


def extended(trail: int | None, item: Any) -> int | None:
    return zlib.crc32(ascii(item).encode(), trail) if trail is not None and is_small(item) else trail


def is_small(item: Any) -> bool:
    return all(map(is_small, item)) if type(item) is tuple else isinstance(item, int | float | str | PurePath)


def describe(loop: str, iterations: int) -> str:
    return f"{loop}, after {iterations} iteration{'s' * (iterations != 1)}" if iterations else loop

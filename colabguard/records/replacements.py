"""Remembers what the user wrote where we have put another value, so that nothing is lowered twice."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class Replacements:
    """A key names a place that holds one value. Where a size arrives from no known place, ask `Probe.as_written`."""

    written: dict[Any, Any] = field(default_factory=dict)
    left: dict[Any, Any] = field(default_factory=dict)

    def note(self, key: Any, old: Any, new: Any) -> None:
        self.written[key], self.left[key] = self.as_written(key, old), new

    def as_written(self, key: Any, now: Any) -> Any:
        """The user's value, which is `now` unless that is the one that we left there."""
        return self.written[key] if key in self.left and self.left[key] == now else now

"""The recent runs, which outlive the kernel, and runs as JSON."""

from __future__ import annotations

from typing import Any

from colabguard.run import Run
from colabguard.storage import runs

__all__ = ["from_dict", "recent"]


def recent(limit: int = 10) -> list[Run]:
    """The recorded runs, newest first."""
    return [Run(**vars(record)) for record in runs.recent(limit)]


def from_dict(data: dict[str, Any]) -> Run:
    """The inverse of Run.to_dict(). Unknown fields are ignored, and absent ones get their defaults."""
    return Run(**vars(runs.from_dict(data)))

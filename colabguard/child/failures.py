"""The cell's exceptions and its scripts': are they for lack of memory, and how does the notebook show them?"""

from __future__ import annotations

import traceback
from typing import Any

from colabguard import diagnosis
from colabguard.probe.tracebacks import cause_of
from colabguard.records import Error
from colabguard.records.errors import CommandFailed
from colabguard.records.events import EventLog, Joined, Raised
from colabguard.system import faults


def is_memory_failure(error: BaseException) -> bool:
    if not isinstance(error, CommandFailed):
        return cause_of(error).is_memory
    killed = error.returncode not in range(1, 129)
    return killed or bool(error.shortage) or diagnosis.diagnose(error.output, error.returncode).cause.is_memory


def unnoticed_shortage(events: EventLog) -> tuple[Error, ...]:
    """The exception of a script that died of memory, which a redirection or a later command may have hidden.

    A script that another script started is left to that one.
    """
    scripts: set[int] = set()
    found: tuple[Error, ...] = ()
    for pid, event in events.read():
        match event:
            case Joined("script" | "worker"):
                scripts.add(pid)
            case Raised(parent, errors) if parent not in scripts and diagnosis.from_errors(errors).cause.is_memory:
                found = errors
    return found


def render(error: BaseException, shell: Any) -> list[str]:
    """The traceback as the notebook shows it."""
    try:
        if hasattr(error, "_render_traceback_"):
            return list(error._render_traceback_())
        return list(shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__, tb_offset=0))
    except faults.OF_VALUES:
        return traceback.format_exception(error)

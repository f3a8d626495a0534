"""Batch sizes that earlier runs left lowered in the notebook, where a later cell would take them for the user's own."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from colabguard.records.replacements import Replacements
from colabguard.records.run import RunRecord
from colabguard.system import faults

_sizes = Replacements()  # by name


def keep(run: RunRecord) -> None:
    for change in run.left_lowered:
        _sizes.note(change.name, change.old, change.new)


def reminders(variables: Collection[str], namespace: dict[str, Any]) -> Iterator[str]:
    """For those that these variables still hold."""
    for name, left in _sizes.left.items():
        if (variable := re.split(r"[.\[]", name)[0]) in variables:
            with contextlib.suppress(*faults.OF_VALUES):  # the variable may hold anything by now
                if eval(name, {variable: namespace[variable]}) == left:
                    yield (
                        f"{name} is still {left}, to which an earlier run lowered it."
                        f" For {_sizes.written[name]}, run the cell that sets it again."
                    )

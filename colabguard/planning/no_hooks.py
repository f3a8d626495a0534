"""A fault of our own must not cost the user a cell that works."""

from __future__ import annotations

from dataclasses import replace

from colabguard.planning.case import Case
from colabguard.records.plan import Decision
from colabguard.records.remedies import NoHooks


def propose(case: Case) -> Case | Decision:
    if not case.diagnosis.own_fault:
        return case
    if NoHooks() in case.remedies:
        return case.stop()
    note = "The cell ran again as written, with its sizes unwatched. Please report the fault, with this text."
    return replace(case, remedies=(NoHooks(),)).noting(note).retry()

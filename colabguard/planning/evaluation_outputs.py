"""Outputs that a trainer piles up on the card are no fewer in smaller batches."""

from __future__ import annotations

from colabguard.planning.case import Case
from colabguard.records import Cause
from colabguard.records.facts import OutputsOnCard
from colabguard.records.plan import Decision
from colabguard.records.remedies import OffloadOutputs
from colabguard.sizing.shortages import Shortage

NOTABLE = 0.1  # of the card


def propose(case: Case) -> Case | Decision:
    piles = case.plan.of(OutputsOnCard)
    if case.attempt.cause != Cause.GPU_OOM or not piles or case.plan.of(OffloadOutputs):
        return case
    if piles[-1].held < NOTABLE * Shortage.of(case.attempt, None).capacity:
        return case
    return case.adding(OffloadOutputs(piles[-1].held)).retry()

"""The card had the room, but in pieces that were each too small."""

from __future__ import annotations

from colabguard.planning import measured
from colabguard.planning.case import Case
from colabguard.records import Cause
from colabguard.records.plan import Decision
from colabguard.records.remedies import ExpandSegments

NOTABLE = 0.1  # of the card


def propose(case: Case) -> Case | Decision:
    seen, step = case.diagnosis, case.attempt.step
    if seen.cause != Cause.GPU_OOM or case.plan.of(ExpandSegments) or not (step and step.plain and step.can_expand):
        return case
    unusable = (seen.capacity or 0) - (seen.held or 0)
    in_pieces = seen.held is not None and seen.requested and unusable >= max(seen.requested, NOTABLE * step.capacity)
    found = measured.latest(case)
    if not (in_pieces and found and found.need.fits(found.samples)):
        return case
    return case.adding(ExpandSegments(unusable)).retry(found.knob)

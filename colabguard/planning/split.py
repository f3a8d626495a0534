"""A smaller batch broke the cell, which may count on its size. Splitting the batch inside the model keeps that size."""

from __future__ import annotations

from dataclasses import replace

from colabguard.planning.case import Case
from colabguard.records import Cause
from colabguard.records.plan import Decision, Plan
from colabguard.records.remedies import Ceiling, Split


def propose(case: Case) -> Case | Decision:
    if case.attempt.cause != Cause.USER_ERROR or not case.diagnosis.misfit:
        return case
    lowered = [change for change in case.attempt.changes if change.kind == "batch"]
    calls = [knob for each in case.shortages() for knob in each.attempt.knobs if knob.kind == "split"]
    tried = any(split.phase == "train" for each in case.attempts for split in Plan(each.remedies).of(Split))
    refused = any(each.step and each.step.splitting and each.step.splitting.refusal for each in case.attempts)
    if not (lowered and calls) or tried or refused:
        return case
    others = tuple(each for each in case.remedies if not (isinstance(each, Ceiling) and each.kind == "batch"))
    call = replace(calls[-1], phase="train")
    case = replace(case, remedies=others).with_size(call, min(lowered[0].new, call.value - 1) or 1)
    return case.noting(
        "A smaller batch broke the cell, so the batch was kept and split inside the model instead."
    ).retry()

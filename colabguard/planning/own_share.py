"""A second process takes GPU memory of its own. That must never be what fails a cell or lowers its batch."""

from __future__ import annotations

from colabguard.planning import too_large
from colabguard.planning.case import Case
from colabguard.records import Cause
from colabguard.records.memory import Splitting
from colabguard.records.plan import Decision, Retry
from colabguard.records.remedies import OneProcess

LONGEST_REPEATED = 600  # seconds; the kernel cannot go on from the checkpoints of the cell's process


def can_move(case: Case) -> bool:
    """True if the cell may start over in the kernel."""
    attempt = case.attempt
    if case.options.start != "auto" or case.plan.of(OneProcess):
        return False
    return not (attempt.evidence.command or attempt.evidence.past_a_floor or attempt.seconds > LONGEST_REPEATED)


def propose(case: Case) -> Case | Decision:
    """Before a size is lowered or the cell is given up, it runs in the kernel, if it may fit there as it is."""
    attempt, diagnosis, extra = case.attempt, case.diagnosis, case.attempt.evidence.gpu_for_isolation
    if attempt.cause != Cause.GPU_OOM or not extra or not can_move(case):
        return case
    knob = shortage.knob if (shortage := case.shortage()) else None
    tried = attempt.step.splitting if attempt.step and attempt.evidence.waiting else None
    if knob and knob.kind == "split" and tried == Splitting() and not too_large.verdict(case):
        return case  # parts give the same result at once, and keep the protection
    if knob and case.options.min_batch < attempt.in_force(knob) < knob.value and not too_large.verdict(case):
        return case  # the size is ours already, and lowering it again is not worth the protection
    demand = (diagnosis.held or 0) + (diagnosis.requested or 0)
    need = max(demand, sum(attempt.memory.values()))
    if attempt.evidence.growing:  # at least until the pass ends
        fixed = sum(attempt.memory.get(part, 0) for part in ("weights", "gradients", "optimizer"))
        if not attempt.evidence.share_read:
            return case
        need = fixed + int((need - fixed) / attempt.evidence.share_read)
    if need > (diagnosis.capacity or attempt.room.gpu - extra) + extra:
        return case
    return Retry((*attempt.remedies, OneProcess()))

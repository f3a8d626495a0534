"""On the card, an optimizer's step has temporaries as large as all the parameters, unless it takes them one by one."""

from __future__ import annotations

from colabguard.planning import measured
from colabguard.planning.case import Case
from colabguard.records.plan import Decision
from colabguard.records.remedies import NoForeach

TIGHT = 0.97  # of the memory


def propose(case: Case) -> Case | Decision:
    found = measured.of_shortage(case)
    if not found or case.plan.of(NoForeach) or found.need.fixed <= TIGHT * found.need.capacity:
        return case
    remedy = NoForeach(found.need.step.temporaries - found.need.step.lean_temporaries)
    if remedy.saves <= 0 or found.adding(remedy).need.fixed > found.need.capacity:
        return case
    case = case.adding(remedy)
    return case.retry(found.knob) if found.adding(remedy).fits() else case

"""Where the batch can go no lower or is to be kept: recompute the activations, and have the heap give them back."""

from __future__ import annotations

from colabguard.planning import measured
from colabguard.planning.case import Case
from colabguard.planning.measured import Measured
from colabguard.records.plan import Decision
from colabguard.records.remedies import Recompute, Remedy, ReturnFreed, Split


def propose(case: Case) -> Case | Decision:
    found = measured.of_shortage(case)
    if not found or not found.need.profile or case.plan.of(Split):
        return case
    samples = measured.least(case, found)
    if found.need.fits(samples):
        return case
    if found.knob and found.knob.kind == "split" and not _choices(case, found, samples):
        samples = 1  # the batch will be split, and perhaps even one sample needs them
    if found.need.fits(samples) or not (choices := _choices(case, found, samples)):
        return case
    case = case.adding(*choices[0])
    return case.retry(found.knob) if found.adding(*choices[0]).fits() else case


def _choices(case: Case, found: Measured, samples: float) -> list[tuple[Remedy, ...]]:
    """The sets of remedies with which so many samples fit, the cheapest first."""
    step, choices = found.need.step, list[tuple[Remedy, ...]]()
    if not step.on_card and not case.plan.of(ReturnFreed):
        choices.append((ReturnFreed(found.saving(ReturnFreed(), samples)),))
    if step.recomputed and not case.plan.of(Recompute):
        # Recomputing frees and allocates without rest, which is when the heap keeps most.
        first = choices[0] if choices else ()
        models = step.models
        choices.append((*first, Recompute(models, found.adding(*first).saving(Recompute(models), samples))))
    return [each for each in choices if found.adding(*each).need.fits(samples)]

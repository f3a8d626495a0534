"""A batch is kept wherever that is possible. Where it is not, this says why, and lets the batch be lowered."""

from __future__ import annotations

from dataclasses import replace

from colabguard.planning import activations, measured, suspects, too_large
from colabguard.planning.case import Case
from colabguard.planning.measured import Measured
from colabguard.records import Cause, Knob, facts
from colabguard.records.plan import Decision
from colabguard.records.remedies import Split

NOTABLE = 0.25  # of the memory: with fewer activations, a shortage outside the model is not theirs


def propose(case: Case) -> Case | Decision:
    call = shortage.knob if (shortage := case.shortage()) else None
    if not call or call.kind != "split":
        return case
    found = measured.of_shortage(case)
    if found and found.need.profile and activations.can_fit(found, call.value):
        return case
    refusal = _refusal(case, call)
    if not (why := refusal or _futility(case, call, found) or _too_few(found)):
        return case
    splits = [each for each in case.plan.of(Split) if each.limit(call) < call.value]
    lowering = replace(case.adding(replacing=splits), may_split=False)
    if too_large.verdict(lowering):
        return lowering
    broke = any(each.diagnosis and each.cause == Cause.USER_ERROR for each in case.attempts)  # at a lower batch
    strict = case.options.keep_batch and call.phase == "train"
    if strict or broke or not lowering.suspects() or suspects.is_whole_set(call, case.attempt):
        # Only a trial of the model is sure. Whatever else speaks against a split, it is all that is left.
        sure = refusal and (splits or case.attempt.step)
        return case.stop(f"{why}.{' --keep-batch allows no lower batch.' * strict}") if sure else case
    return lowering.noting(f"{why}. So the batch cannot be kept.") if call.phase == "train" else lowering


def _refusal(case: Case, call: Knob) -> str | None:
    step = case.step_of(call)
    tried = step.splitting if step else None
    reasons = [tried.refusal] if tried and tried.refusal else []
    if not (tried and tried.share < 1):  # else it is known to refuse, and the models inside it are split
        found = (each for each in case.plan.of(facts.Unsplittable) if each.covers(call))
        reasons += [each.reason or "its parts do not give the whole" for each in found]
    return f"{call.name if call.place else 'The model'} cannot be split: {reasons[0]}" if reasons else None


def _futility(case: Case, call: Knob, found: Measured | None) -> str | None:
    """Parts shrink only what is inside the model."""
    if found and found.need.profile:
        return (
            None if _may_fit(found, 1) else "What the whole batch takes and returns does not fit, however it is split"
        )
    before, now = next(reversed(case.shortages()), None), case.shortage()
    tried = case.plan.limit(call) < call.value
    unmoved = tried and before and now and now.repeats(before)
    if unmoved or (case.diagnosis.outside_model and (tried or _has_few_activations(case))):
        return "The memory was not in the model's activations, and parts of a batch make only those smaller"
    return None


def _has_few_activations(case: Case) -> bool:
    seen, on_card = measured.latest(case), case.attempt.cause == Cause.GPU_OOM
    if seen and seen.need.step.on_card == on_card and seen.need.profile:
        return seen.need.parts(seen.samples)["activations"] <= NOTABLE * seen.need.capacity
    return not on_card  # in RAM, a step that has many is measured


def _too_few(found: Measured | None) -> str | None:
    """From two samples on, parts train better than a batch that is as small: see benchmarks/batch_norm.py."""
    if found and found.need.profile and measured.least_part(found) > 1 and not _may_fit(found, 2):
        return "Only one sample fits at a time, and BatchNorm can take no statistics from a part of one"
    return None


def _may_fit(found: Measured, samples: int) -> bool:
    return activations.can_fit(found, samples) or found.need.fits(samples, sure=False)

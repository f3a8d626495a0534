"""Which knob sized the work that failed?"""

from __future__ import annotations

import re

from colabguard.planning.companions import Companions
from colabguard.records import Kind, Knob, Origin, Phase, facts
from colabguard.records.options import Options
from colabguard.records.plan import Plan
from colabguard.records.remedies import Split
from colabguard.records.run import Attempt
from colabguard.sizing.shortages import Shortage

_BASE = re.compile(r"(?<![a-z])(?:base|defaults?|common)(?![a-z])", re.IGNORECASE)


def ranked(attempt: Attempt, options: Options, before: Shortage | None) -> list[Knob]:
    """Batch sizes, or the call of a model that is to be split. `before` led to this attempt."""
    assert attempt.diagnosis is not None
    plan, phase = Plan(attempt.remedies, attempt.facts), attempt.diagnosis.phase
    splittable = not plan.of(facts.Unsplittable)
    if splittable and (whole := _whole_set(attempt)):
        return [whole]
    knobs = _batches(attempt, phase, named=bool(options.batch))
    call = largest(attempt, "split")
    evaluating = phase == "eval" or (knobs and knobs[0].phase == "eval")
    must_stay = keeps_batch(plan, options) or plan.of(facts.BuiltFromSize)
    splits = must_stay and not evaluating and not plan.of(facts.TrainerAccumulates)
    if call and splittable and ((splits and call.phase == "train") or not knobs):
        return [call]
    # Where lowering the likeliest made no difference, go on with the one that was tried in its place.
    idle = knobs and knobs[0] not in attempt.active and plan.limit(knobs[0]) == knobs[0].value
    if idle and before and before.knob in knobs[1:] and knobs[0] in before.attempt.knobs:
        knobs.sort(key=lambda knob: knob != before.knob)
    return knobs


def keeps_batch(plan: Plan, options: Options) -> bool:
    return options.keep_batch or any(split.phase == "train" for split in plan.of(Split))


def same(one: Knob | None, other: Knob | None) -> bool:
    """Also true for a source and the sink that it feeds."""
    return bool(one and other and one.kind == other.kind and (one.phase == "eval") == (other.phase == "eval"))


def largest(attempt: Attempt, kind: Kind) -> Knob | None:
    knobs = [knob for knob in attempt.active if knob.kind == kind] or [k for k in attempt.knobs if k.kind == kind]
    return max(knobs, key=lambda knob: (knob.origin, knob.value), default=None)


def phases_of(knob: Knob, attempt: Attempt) -> tuple[Phase, ...]:
    """An unlabelled loader takes the unlabelled sources with it, unless they belong to a training loader."""
    sources = (each for each in attempt.knobs if each.origin != Origin.SINK and each.value == knob.value)
    # `correct / (len(loader) * batch_size)` is right only while the variable and every loader of its size agree.
    computed_with = any(facts.ComputesWith(re.findall(r"\w+", each.name)[-1]) in attempt.facts for each in sources)
    computed_with &= knob.phase != "eval" or facts.EvaluatesInParts(knob.value) not in attempt.facts
    if knob.kind != "batch" or (
        computed_with and knob.origin == Origin.SINK and facts.TrainerAccumulates() not in attempt.facts
    ):
        return ("train", "eval", "either")
    trains = any(
        each.origin == Origin.SINK and each.kind == "batch" and each.phase == "train" for each in attempt.knobs
    )
    if knob.phase == "either":
        return ("either",) if trains else ("either", "train")
    if knob.phase == "train" and not trains:
        return ("train", "either")
    return (knob.phase,)


def describe(knob: Knob) -> str:
    return f"{knob.name} = {knob.value}" + (f" ({knob.place})" if knob.place else "")


def _batches(attempt: Attempt, phase: Phase | None, named: bool) -> list[Knob]:
    """The candidates, likeliest first, one for each phase and value. `named` is for a user who gave --batch."""

    assert attempt.diagnosis is not None
    line = attempt.diagnosis.where.text if attempt.diagnosis.where else ""
    found = [knob for knob in attempt.knobs if knob.kind == "batch" and knob not in attempt.diagnosis.unread]
    totals = [total for knob in found if (group := Companions.of(knob, attempt)) for total in group.totals]
    files = list(dict.fromkeys(knob.file for knob in attempt.knobs))
    can_fall = any(knob.value > 1 and knob.phase != "eval" for knob in found)

    def rank(knob: Knob) -> tuple[bool | int, ...]:
        in_phase = knob.phase in (phase or "train", "either")
        active = knob in attempt.active and (in_phase or phase is None)
        # A size of 1 ends the search only where it is known to be the one in use.
        spent = knob.value == 1 and can_fall and not (knob.origin == Origin.SINK and in_phase)
        callee, call, _ = knob.name.partition("(")
        called = bool(call) and callee + call in line
        # A config that is read later overrides an earlier one, unless it is a base that the earlier one names.
        order = files.index(knob.file) if knob.origin == Origin.CONFIG else 0
        overrides = not _BASE.search(knob.file), order
        return (
            not spent,
            named and knob.origin != Origin.SINK,
            active,
            called,
            in_phase,
            knob.origin,
            *overrides,
            knob.value,
        )

    candidates = [knob for knob in (*attempt.active, *found) if knob.kind == "batch" and (named or knob not in totals)]
    knobs = sorted(candidates, key=rank, reverse=True)
    distinct: dict[tuple[bool, int], Knob] = {}
    for knob in knobs:
        distinct.setdefault((knob.phase == "eval", knob.value), knob)
    return list(distinct.values())


def _whole_set(attempt: Attempt) -> Knob | None:
    """`model(x_test)`: an evaluation of that many samples, if no batch size made it so large."""
    samples = attempt.evidence.evaluating
    sizes = {knob: attempt.in_force(knob) for knob in (*attempt.knobs, *attempt.active) if knob.kind == "batch"}
    if samples < 2 or samples in sizes.values() or any(samples < sizes.get(knob, 0) for knob in attempt.active):
        return None
    return Knob("split", "eval", samples, "the model's call", "", Origin.SINK)

"""The choice between recomputing, splitting and lowering, and what becomes of one that was remembered."""

from dataclasses import replace

import pytest
from made_up import alter

from colabguard.planning import plan, still_wanted
from colabguard.records import Cause, Diagnosis, Knob, Origin
from colabguard.records.facts import TrainerAccumulates, Unsplittable
from colabguard.records.memory import Line, Profile, Splitting, Step
from colabguard.records.options import Options
from colabguard.records.plan import Plan, Stop
from colabguard.records.remedies import Ceiling, Recompute, Split
from colabguard.records.run import Attempt, Evidence, Room
from colabguard.records.units import GB, MB

NET = "Net/100"
LOADER = Knob("batch", "train", 256, "loader.batch_size", "", Origin.SINK)
VALIDATION = Knob("batch", "eval", 512, "val_loader.batch_size", "", Origin.SINK)
CALL = Knob("split", "train", 256, "Net.forward", "line 3", Origin.SINK, model=NET)
DEFAULT, KEEP, LOWER = Options(), Options(keep_batch=True), Options(lower_batch=True)
MIXES = Splitting("it mixes its samples")


def each(size):
    return Profile((Line(0, size),))


def failed(waiting=False, outside=False, **changes):
    step = Step((NET,), True, 256, capacity=10 * GB, plain=each(200 * MB), splitting=Splitting())
    found = Diagnosis(Cause.GPU_OOM, "", requested=100 * MB, held=10 * GB, capacity=10 * GB, outside_model=outside)
    known = {"knobs": [LOADER, VALIDATION, CALL], "active": [LOADER], "room": Room(15 * GB, 11 * GB)}
    return Attempt(1, diagnosis=found, step=replace(step, **changes), evidence=Evidence(waiting=waiting), **known)


def then(first, **fields):
    alter(first, decision=plan([first], DEFAULT))
    return [first, replace(first, number=2, remedies=first.decision.remedies, decision=None, **fields)]


def kinds(decision):
    return [type(remedy) for remedy in decision.remedies]


def test_the_fewest_blocks_are_recomputed_and_all_after_a_miss():
    partly = ((2, each(45 * MB)), (4, each(35 * MB)), (6, each(20 * MB)))
    attempts = then(failed(plain=each(60 * MB), recomputed=each(10 * MB), partly=partly))
    assert [remedy.blocks for remedy in attempts[1].remedies] == [4]
    assert [remedy.blocks for remedy in plan(attempts, DEFAULT).remedies] == [0]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"splitting": MIXES}, "Net.forward cannot be split: it mixes its samples"),
        ({"output": 20 * MB}, "What the whole batch takes and returns does not fit"),
        ({"plain": each(MB), "outside": True}, "was not in the model's activations"),
        ({"plain": each(6 * GB), "splitting": Splitting(normalises=True)}, "Only one sample fits"),
    ],
)
def test_a_batch_that_cannot_be_kept_is_lowered_at_once_with_the_reason(changes, why):
    decision = plan([failed(**changes)], DEFAULT)
    assert kinds(decision) == [Ceiling] and why in decision.notes[0]
    assert Ceiling not in map(type, getattr(plan([failed(**changes)], KEEP), "remedies", ()))


def test_parts_are_not_tiny_where_the_outputs_have_used_up_the_margin():
    (split,) = plan(
        [failed(plain=each(45 * MB), output=int(9.3 * MB), splitting=Splitting(normalises=True))], DEFAULT
    ).remedies
    assert split.part >= 20


def test_keep_batch_stops_where_the_model_is_known_to_refuse():
    decision = plan([failed(splitting=MIXES)], KEEP)
    assert isinstance(decision, Stop) and "--keep-batch allows no lower batch" in decision.notes[0]


def test_a_model_that_cannot_be_split_can_still_be_recomputed():
    assert kinds(plan([failed(splitting=MIXES, recomputed=each(30 * MB))], DEFAULT)) == [Recompute]


def test_a_refusal_that_comes_in_training_takes_the_split_back():
    attempts = then(failed(), facts=(Unsplittable(NET, "train", "it mixes its samples"),))
    assert kinds(attempts[0].decision) == [Split] and kinds(plan(attempts, DEFAULT)) == [Ceiling]


@pytest.mark.parametrize(("normalises", "expected"), [(False, [Split]), (True, [Recompute, Split])])
def test_parts_are_recomputed_too_if_batchnorm_then_has_enough_samples(normalises, expected):
    attempt = failed(plain=each(3 * GB), recomputed=each(GB), splitting=Splitting(normalises=normalises))
    assert kinds(plan([attempt], DEFAULT)) == expected


def test_validation_gets_parts_of_its_own():
    attempts = then(failed())
    step = replace(attempts[0].step, samples=512, learns=False, plain=each(50 * MB))
    alter(attempts[1], step=step, active=[VALIDATION], evidence=Evidence(evaluating=512))
    training, validation = plan(attempts, DEFAULT).remedies
    assert training == attempts[1].remedies[0] and validation.from_loader and 150 < validation.part < 200


@pytest.mark.parametrize(
    ("attempt", "options", "in_place"),
    [
        (failed(waiting=True), DEFAULT, True),
        (failed(), DEFAULT, False),
        (failed(waiting=True), LOWER, False),
        (failed(waiting=True, splitting=MIXES), DEFAULT, False),
        (replace(failed(waiting=True), facts=(TrainerAccumulates(),)), DEFAULT, False),
    ],
)
def test_a_process_that_waits_goes_on_if_it_can_take_the_remedy(attempt, options, in_place):
    assert plan([attempt], options).in_place == in_place


LOWERED = Plan((Ceiling("batch", ("train", "either"), 256, 64),), lower_batch=True)


@pytest.mark.parametrize(
    ("remembered", "options", "has_model", "wanted"),
    [
        (LOWERED, DEFAULT, True, False),
        (LOWERED, DEFAULT, False, True),
        (LOWERED, LOWER, True, True),
        (LOWERED, KEEP, False, False),
        (replace(LOWERED, lower_batch=False), DEFAULT, True, True),
        (replace(LOWERED, facts=(TrainerAccumulates(),)), KEEP, True, True),
        (Plan((Split("train", 256, 64),)), LOWER, True, False),
        (Plan((Ceiling("workers", ("train",), 8, 2),)), LOWER, True, True),
    ],
)
def test_what_was_remembered_never_overrides_the_options(remembered, options, has_model, wanted):
    assert still_wanted(remembered, options, has_model) == wanted

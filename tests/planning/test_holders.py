"""Pools and pipeline buffers are blamed only for memory that they hold."""

import pytest
from made_up import alter

from colabguard.planning import plan
from colabguard.records import Cause, Diagnosis
from colabguard.records.holders import Buffer, Holders, Pool, Workers
from colabguard.records.options import Options
from colabguard.records.plan import Retry
from colabguard.records.remedies import CacheOnDisk, FewerJobs, ShorterShuffle
from colabguard.records.run import Attempt, Evidence, Room
from colabguard.records.units import GB, MB

POOL = Pool("n_jobs", "line 2", 16)


def decide(*seen, curable=True, **options):
    """The decision after attempts that each filled 1 GB."""
    attempts, remedies = [], ()
    for holders in seen:
        attempt = Attempt(len(attempts) + 1, peak_ram=GB, room=Room(GB, 0, 8), remedies=remedies)
        alter(attempt, diagnosis=Diagnosis(Cause.HOST_OOM, "ran out of RAM", curable=curable))
        alter(attempt, evidence=Evidence(verdict=Cause.HOST_OOM, holders=holders))
        attempts.append(attempt)
        alter(attempt, decision=plan(attempts, Options(**options)))
        remedies = getattr(attempt.decision, "remedies", ())
    return attempt.decision


def workers(*megabytes, pool=POOL):
    return Holders((Workers(pool, tuple(each * MB for each in megabytes)),))


def reading(*buffers, grown=800 * MB, steps=0):
    return Holders((), buffers, grown, steps)


def shuffle(length, each=MB):
    return Buffer("shuffle", length, length, each)


def cache(length=2000, first=0, disk=100 * GB):
    return Buffer("cache", 0, length, MB, first, 10 * MB, disk)


def test_jobs_go_down_twice_and_no_further():
    seen = [workers(*[60] * 16), workers(*[240] * 4), workers(960)]
    assert decide(*seen[:1]).remedies == (FewerJobs("n_jobs", "line 2", 4, 720 * MB),)
    assert [each.most for each in decide(*seen[:2]).remedies] == [1]
    assert "One job alone needs the memory" in decide(*seen).notes[0]


@pytest.mark.parametrize(
    "seen",
    [
        workers(*[5] * 16),
        workers(950, 2, 2, 2),
        reading(shuffle(100)),
        reading(shuffle(5000), grown=0),  # there was no room before it was opened
        reading(shuffle(5000, each=0), steps=3),
        reading(cache(), steps=1),
        reading(cache(length=100), steps=500),
    ],
)
def test_no_retry_where_the_memory_is_elsewhere(seen):
    assert not isinstance(decide(seen), Retry)


def test_a_shuffle_buffer_is_cut_to_fit_and_spares_small_elements():
    (remedy,) = decide(reading(shuffle(5000))).remedies
    assert remedy == ShorterShuffle(5000, 320, MB)
    assert remedy.length(shuffle(5000, each=8)) >= 5000 and remedy.length(shuffle(5000, each=0)) == 5000
    assert decide(reading(shuffle(4800, each=0))).remedies == (ShorterShuffle(4800, 300, 0),)


def test_a_cache_that_looks_like_a_leak_goes_to_disk_and_a_shuffle_that_fits_stays():
    decision = decide(reading(shuffle(500), cache(first=500 * MB), steps=30), curable=False)
    assert list(map(type, decision.remedies)) == [CacheOnDisk]


def test_both_are_chosen_for_one_retry():
    decision = decide(reading(shuffle(2000), cache(first=2 * GB)))
    assert list(map(type, decision.remedies)) == [CacheOnDisk, ShorterShuffle]


def test_a_cache_stays_where_the_disk_is_too_small():
    decision = decide(reading(cache(disk=GB), steps=80))
    assert not isinstance(decision, Retry) and "the disk has only 1.0 GB free" in decision.notes[0]

"""Fewer of a pool's jobs at once, where its processes hold the RAM."""

from __future__ import annotations

import math

from colabguard.planning.case import SETTLED_BY, Case
from colabguard.records import Cause
from colabguard.records.plan import Decision
from colabguard.records.remedies import FewerJobs

POOLS_SHARE = 0.4  # of the RAM that the cell added, from which a pool is to blame
WORTH_SAVING = 0.05  # of the capacity


def propose(case: Case) -> Case | Decision:
    attempt, shortage = case.attempt, case.shortage()
    if attempt.cause == Cause.STALLED and case.plan.of(FewerJobs):
        return case.noting("Fewer jobs ran at once than written. Jobs that wait for each other cannot finish that way.")
    workers = max(attempt.evidence.holders.pools, key=lambda each: sum(each.ram), default=None)
    if not (shortage and workers) or attempt.cause != Cause.HOST_OOM or shortage.allocation > shortage.capacity:
        return case
    pool, held, largest = workers.pool, sum(workers.ram), max(workers.ram)
    if held < POOLS_SHARE * (attempt.peak_ram - attempt.base_ram):
        return case
    earlier = [each for each in case.plan.of(FewerJobs) if each.covers(pool)]
    now = min([pool.size, *(each.most for each in earlier)])
    if held - pool.least * largest < WORTH_SAVING * shortage.capacity or now <= pool.least:
        return case.noting(f"One job alone needs the memory, so a lower {pool.name} would not help.")
    if earlier and len(case.shortages()) >= SETTLED_BY:
        return case
    # The workers were stopped on their way up, so this is the least that one needs.
    each = largest + shortage.demand - attempt.peak_ram
    fitting = (shortage.capacity - (attempt.peak_ram - held)) // each
    # The try after this one is the last, with the fewest. The square root loses least, whichever of them fits.
    most = pool.least if earlier else max(min(fitting, round(math.sqrt(now)), now - 1, attempt.room.cpus), pool.least)
    fewer = FewerJobs(pool.name, pool.place, most, each * (pool.size - max(most, 1)))
    return case.adding(fewer, replacing=earlier).retry()

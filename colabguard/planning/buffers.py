"""A pipeline's cache goes to disk and its shuffle buffer gets shorter, where they hold the RAM."""

from __future__ import annotations

from colabguard.planning.case import SETTLED_BY, Case
from colabguard.records import Cause, units
from colabguard.records.holders import Buffer, Holders
from colabguard.records.plan import Decision
from colabguard.records.remedies import CacheOnDisk, ShorterShuffle
from colabguard.sizing.shortages import Shortage

EXPLAINS = 0.5  # of the growth since a pipeline was opened, from which its buffers are to blame
NOTABLE = 0.05  # of the capacity
CROWDS = 0.8  # of the room: shuffle buffers this large leave too little for anything else
AIM = 0.4  # of the room, for shuffle buffers. The model may not have taken its part yet
BLIND_DROP = 16  # where the size of an element is unknown, or a shorter buffer has failed already


def propose(case: Case) -> Case | Decision:
    attempt, seen = case.attempt, case.attempt.evidence.holders
    # No size cures a cache that fills, so `curable` is not asked.
    if attempt.cause != Cause.HOST_OOM or not seen.buffers:
        return case
    shortage = Shortage.of(attempt, None)
    floor = attempt.peak_ram - seen.grown
    room, growth = shortage.capacity - floor, shortage.demand - floor
    large = [each for each in seen.buffers if _held(each, seen) > NOTABLE * shortage.capacity]
    if room <= 0 or sum(_held(each, seen) for each in large) < EXPLAINS * growth:
        return case
    before = case.remedies
    case = _caches_to_disk(case, [each for each in large if each.kind == "cache"], seen, shortage.capacity)
    shuffles = [each for each in large if each.kind == "shuffle"]
    held = sum(_held(each, seen) for each in shuffles)
    # A shorter buffer changes the result, so it comes after whatever keeps the result and may be enough.
    only_way = case.remedies == before and not case.options.keep_batch and held >= EXPLAINS * growth
    if (held > CROWDS * room or only_way) and len(case.shortages()) + 1 < SETTLED_BY:
        for shuffle in shuffles:
            case = _shortened(case, shuffle, int(AIM * room / len(shuffles)))
    return case if case.remedies == before else case.retry()


def _held(buffer: Buffer, seen: Holders) -> int:
    """The bytes that it had taken, or was taking."""
    if buffer.kind == "cache":
        read = buffer.first + (seen.steps + 1) * buffer.per_step
        return min(read, buffer.full or read)
    return buffer.full or (0 if seen.steps else seen.grown)


def _caches_to_disk(case: Case, caches: list[Buffer], seen: Holders, capacity: int) -> Case:
    if not caches:
        return case
    need = sum(each.full or max(2 * capacity, _held(each, seen)) for each in caches)
    if not CacheOnDisk.has_room(need, free := min(each.disk for each in caches)):
        return case.noting(f"cache() needs about {units.size(need)}, and the disk has only {units.size(free)} free.")
    moved = CacheOnDisk(int(NOTABLE * capacity))
    return case if case.plan.of(CacheOnDisk) else case.adding(moved)


def _shortened(case: Case, shuffle: Buffer, budget: int) -> Case:
    earlier = [each for each in case.plan.of(ShorterShuffle) if each.length(shuffle) < shuffle.written]
    most = shuffle.length // (BLIND_DROP if earlier or not shuffle.each else 2)
    new = min(most, budget // shuffle.each) if shuffle.each else most
    if shuffle.length < 2:
        return case
    return case.adding(ShorterShuffle(shuffle.written, max(new, 1), shuffle.each), replacing=earlier)

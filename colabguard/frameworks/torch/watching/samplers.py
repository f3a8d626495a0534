"""Where a loader's batch size lives, whether it shuffles, and how to change that size in place."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from colabguard.resume import signatures

_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


def of(loader: Any) -> Any:
    """The sampler that makes this loader's batches and has a `batch_size`, or None."""
    top = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return next((sampler for sampler in _nested(top) if size(sampler)), None)


def size(sampler: Any) -> int | None:
    try:
        return operator.index(sampler.batch_size)
    except (AttributeError, TypeError):
        return None


def shuffles(sampler: Any) -> bool:
    return any(
        getattr(each, "shuffle", isinstance(each, _SHUFFLING)) is True or isinstance(each, data.RandomSampler)
        for each in _nested(sampler)
    )


def length(sized: Any) -> int:
    """Its length, or 0 if it has none."""
    return signatures.length(sized) or 0


def resize(sampler: Any, new: int) -> bool:
    """Set its batch size. False, with nothing changed, for a sampler that worked out its batches when it was built."""
    old, batches = size(sampler), length(sampler)
    if old == new:
        return True
    held = () if type(sampler) is data.BatchSampler else getattr(sampler, "__dict__", {}).values()
    if old is None or any(_is_list_of_batches(value, old) for value in held):
        return False
    holders = [sampler]
    while size(inner := getattr(holders[-1], "batch_sampler", None)) == old and len(holders) < 8:
        holders.append(inner)  # a wrapper that shards another's batches copies its size
    with contextlib.suppress(AttributeError):
        for holder in holders:
            holder.batch_size = new
        # A stored count of batches would now end each pass early.
        if type(sampler) is data.BatchSampler or length(sampler) != batches or (batches - 1) * old <= batches * new:
            return True
    for holder in holders:
        with contextlib.suppress(AttributeError):
            holder.batch_size = old
    return False


def keep_rows(loader: Any, written: int) -> None:
    """See that a loader with drop_last leaves out no sample that it has at the size as written.

    One that reads in order gets exactly those samples, and any other at least as many. At that size it is as it was.
    """
    sampler = loader.batch_sampler
    if type(sampler) is not data.BatchSampler:
        return
    if loader.batch_size:  # it has made the sampler itself, from these
        sampler.sampler, sampler.drop_last = loader.sampler, loader.drop_last
    samples, now = length(sampler.sampler), sampler.batch_size
    if not sampler.drop_last or now >= written:
        return
    if isinstance(loader.dataset, data.IterableDataset):
        vars(loader)["drop_last"] = loader.drop_last and written % now == 0
    elif type(sampler.sampler) is data.SequentialSampler:
        sampler.sampler, sampler.drop_last = range(samples - samples % written), False
    elif samples % now > samples % written:
        sampler.drop_last = False


def reads_other_rows(loader: Any, written: int) -> bool:
    """Does drop_last leave another number of samples out than at that size?"""
    sampler, samples = loader.batch_sampler, length(loader.dataset)
    if not loader.drop_last or type(sampler.sampler) is range:
        return False
    return not samples or samples % written != (samples % sampler.batch_size if sampler.drop_last else 0)


def _is_list_of_batches(value: Any, batch: int) -> bool:
    if not isinstance(value, (list, tuple)) or not value or isinstance(value[0], (str, tuple, dict)):
        return False
    return max(map(length, value[:100])) == batch


def _nested(sampler: Any) -> Iterator[Any]:
    for _ in range(8):
        if sampler is None:
            return
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner

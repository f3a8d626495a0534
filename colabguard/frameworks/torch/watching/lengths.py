"""How long the samples of a loader get. The batch that failed need not have been the longest."""

from __future__ import annotations

import time
from typing import Any

from torch.utils.data import IterableDataset, TensorDataset

from colabguard.frameworks.torch import batches, second_pass
from colabguard.system.nested import Walker

_SECONDS = 1.0  # of CPU, for reading samples
_ALIKE = 32  # after so many samples of one size, all are taken to have it
_STRIDE = 1_000_003  # a prime, so that a sorted dataset is seen from end to end
_SAMPLES = Walker(whole=lambda items: len(items) > 4 and isinstance(items[0], int))  # a list of ids is one leaf


def of(loader: Any) -> dict[int, tuple[int, int]]:
    """The shortest and longest length of each dimension that varies. As a worker would, a fork reads the samples."""
    if loader is None or loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset | TensorDataset):
        return {}
    return (
        second_pass.in_a_fork("reading the lengths of samples", lambda: _scan(loader.dataset, loader.collate_fn)) or {}
    )


def _scan(dataset: Any, collate: Any) -> dict[int, tuple[int, int]]:
    count, until = len(dataset), time.process_time() + _SECONDS
    deadline = time.monotonic() + 5 * _SECONDS  # the samples may be on a Drive
    sizes: dict[int, int] = {}  # an index for each
    with second_pass.silenced(second_pass.everywhere):
        for number in range(count):
            index = -(number * _STRIDE + 1) % count
            sizes.setdefault(_size(dataset[index]), index)
            if (number >= _ALIKE and time.process_time() > until) or time.monotonic() > deadline:
                break
            if number >= _ALIKE and len(sizes) == 1 and type(dataset) is not list:
                break
        short, long = (list(batches.tensors(collate([dataset[sizes[size]]]))) for size in (min(sizes), max(sizes)))
    found: dict[int, tuple[int, int]] = {}
    for a, b in zip(short, long, strict=False):
        for dimension, (least, most) in enumerate(zip(a.shape, b.shape, strict=False)):
            if dimension and least < most:
                found.setdefault(dimension, (least, most))
    return found


def _size(sample: Any) -> int:
    """A number that grows with the sample's length."""
    leaves = _SAMPLES.find(sample)
    return sum(len(each) if isinstance(each, str | bytes | list) else getattr(each, "nbytes", 1) for each in leaves)

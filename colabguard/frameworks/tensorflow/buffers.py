"""What a tf.data pipeline keeps in RAM: its shuffle buffers and caches.

A remedy leaves the user's pipeline alone. Whoever reads it gets a stand-in, which shares the stages that come before.
"""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from colabguard.frameworks.tensorflow import stages
from colabguard.probe import ENVIRONMENT, Probe
from colabguard.records import Change, Fidelity, events
from colabguard.records.holders import Buffer
from colabguard.records.remedies import CacheOnDisk, ShorterShuffle
from colabguard.system import procfs

_SHUFFLE, _CACHE = "_ShuffleDataset", "CacheDataset"
_PASS_ON = {_SHUFFLE, "_TensorSliceDataset", "_ZipDataset", "_TakeDataset", "_SkipDataset", "_RepeatDataset"}
_ALIGNMENT = 64  # a slice of a tensor is a view where it is aligned
_LONGER_THAN_BATCH = 8  # times: a buffer of elements of unknown size must outweigh the batch that follows it


class _StandIn(NamedTuple):
    stage: Any
    made_from: tuple[Any, ...]
    number: int  # of those that the same stage had before
    file: str = ""


class Buffers:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._stand_ins: weakref.WeakKeyDictionary[Any, _StandIn] = weakref.WeakKeyDictionary()
        self._readers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # iterator -> its pipeline
        self._numbers = itertools.count()
        probe.on_close(self._stand_ins.clear)

    def read(self, dataset: Any, iterate: Callable[[Any], Any], name: Callable[[], str], by_user: bool) -> Any:
        """An iterator. The guard is told of its buffers for as long as it lives."""
        probe, used = self._probe, dataset
        buffers: tuple[Buffer, ...] = ()
        with probe.careful("watch the buffers of a tf.data pipeline"):
            if any(type(stage).__name__ in (_SHUFFLE, _CACHE) for stage in stages.walk(dataset)):
                if any(isinstance(each, ShorterShuffle | CacheOnDisk) for each in probe.plan.remedies):
                    used = self._stand_in(dataset, dict(self._found(dataset, by_user)), name())
                buffers = tuple(self._in_force(used, by_user))
        iterator = iterate(used)
        if used is not dataset:
            self._readers[iterator] = used
        if buffers:
            number = next(self._numbers)
            probe.tell(events.Reading(number, buffers, procfs.anonymous(os.getpid())))
            weakref.finalize(iterator, probe.tell, events.Reading(number)).atexit = False
        return iterator

    def _in_force(self, used: Any, by_user: bool) -> Iterator[Buffer]:
        written = {id(each.stage): stage for stage, each in self._stand_ins.items()}
        for stage, buffer in self._found(used, by_user):
            own = written.get(id(stage), stage)
            yield replace(buffer, written=int(own._buffer_size)) if buffer.kind == "shuffle" else buffer

    def _found(self, dataset: Any, by_user: bool) -> Iterator[tuple[Any, Buffer]]:
        """The buffers that take RAM of their own, and that a stand-in could do without."""
        uses = Counter(map(id, stages.walk(dataset)))
        batch = _samples(dataset)
        for stage, later in _reachable(dataset, ()):
            kind = type(stage).__name__
            if kind == _SHUFFLE and stage._reshuffle_each_iteration is not False:  # a fixed order may split the data
                length, each = _length(stage), _bytes(stage)
                alone = by_user and batch > 1 and length * _samples(stage) >= _LONGER_THAN_BATCH * batch
                if length and (each or alone) and not _holds_views(stage):
                    yield stage, Buffer("shuffle", int(stage._buffer_size), length, each)
            elif kind == _CACHE and not stage._filename.numpy() and uses[id(stage)] == 1:  # a file has one writer
                if not (each := _bytes(stage)) or _holds_views(stage):
                    continue
                length, sample = max(int(stage.cardinality()), 0), each // _samples(stage)
                shuffled = (_length(one) * _samples(one) for one in later if type(one).__name__ == _SHUFFLE)
                first = sample * sum(shuffled) if batch > 1 else each * length  # only batches are counted
                disk = shutil.disk_usage(self._probe.folder).free
                yield stage, Buffer("cache", 0, length, each, first, sample * batch, disk)

    def _stand_in(self, stage: Any, found: dict[Any, Buffer], name: str) -> Any:
        if not any(each in found for each in stages.walk(stage)) or (made := stages.recipe(stage)) is None:
            return stage
        sources = tuple(self._stand_in(source, found, name) for source in made.inputs)
        made_from, known = (stage._variant_tensor, *sources), self._stand_ins.get(stage)
        # Stages count epochs and hold caches, so each is built once.
        if known and list(map(id, known.made_from)) == list(map(id, made_from)) and not self._is_being_written(known):
            return known.stage
        edits = self._edits(found[stage], name) if stage in found else {}
        if not edits and all(one is other for one, other in zip(sources, made.inputs, strict=True)):
            return stage
        arguments, number = {**made.arguments, **edits}, known.number + 1 if known else 0
        if number and arguments.get("reshuffle_each_iteration") and (arguments["seed"] or arguments["seed2"]):
            arguments["seed2"] += number  # or it would repeat its first order
            why = "a seeded shuffle draws another order, since its cache was read twice at once"
            self._probe.changed(replace(_cached(name, 0), fidelity=Fidelity.APPROXIMATE, reason=why))
        built = stages.build(made.method, sources, arguments)
        if file := edits.get("filename", ""):
            weakref.finalize(built, shutil.rmtree, os.path.dirname(file), ignore_errors=True)
        self._stand_ins[stage] = _StandIn(built, made_from, number, file)
        return built

    def _edits(self, buffer: Buffer, name: str) -> dict[str, Any]:
        probe = self._probe
        if buffer.kind == "shuffle":
            length = min((each.length(buffer) for each in probe.plan.of(ShorterShuffle)), default=buffer.written)
            if length >= buffer.length:
                return {}
            why = "the samples are mixed less far, which matters if they are stored in order"
            saves = (buffer.length - length) * buffer.each
            what = f"{name}.shuffle()"
            probe.changed(Change(what, "", buffer.written, length, Fidelity.CHANGED, why, saves=saves, seconds=0))
            return {"buffer_size": length}
        if not any(each.covers(buffer) for each in probe.plan.of(CacheOnDisk)):
            return {}
        probe.changed(_cached(name, buffer.full))
        # An attempt's folder goes with its processes, even after a kill. An iterator in the kernel may outlive it.
        ends_with_it = os.environ.get(ENVIRONMENT) == probe.folder
        parent = probe.folder if ends_with_it else os.path.dirname(os.path.dirname(probe.folder))
        return {"filename": os.path.join(tempfile.mkdtemp(prefix="colabguard-cache-", dir=parent), "cache")}

    def _is_being_written(self, known: _StandIn) -> bool:
        """TensorFlow refuses a second reader of a file that is not complete."""
        if not known.file or os.path.exists(f"{known.file}.index"):
            return False
        return any(each is known.stage for used in list(self._readers.values()) for each in stages.walk(used))


def _cached(name: str, saves: int) -> Change:
    why, edit = (
        "the same elements are read, from the disk and at its speed",
        'give cache() a file: .cache("/content/cache")',
    )
    return Change(f"{name}.cache() goes to a file", "", 0, 1, Fidelity.EQUIVALENT, why, edit=edit, saves=saves)


def _reachable(stage: Any, later: tuple[Any, ...]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """The stages after which all can be built again, each with those that follow it."""
    if stages.is_known(stage) and not stages.has_secret_order(stage):
        yield stage, later
        for source in stage._inputs():
            yield from _reachable(source, (stage, *later))


def _length(shuffle: Any) -> int:
    lengths = (int(shuffle._buffer_size), int(shuffle._input_dataset.cardinality()))
    return min((each for each in lengths if each > 0), default=0)


def _samples(stage: Any) -> int:
    """In one of its elements."""
    return max((int(each._batch_size) for each in stages.batches(stage)), default=1)


def _bytes(stage: Any) -> int:
    """Of one of its elements, as far as their shapes tell. A batch's first dimension is seldom declared."""
    total, samples = 0, _samples(stage)
    for spec in tf.nest.flatten(stage.element_spec):
        if not isinstance(spec, tf.TensorSpec) or spec.dtype in (tf.string, tf.variant) or spec.shape.rank is None:
            return 0
        shape = spec.shape if samples == 1 or not spec.shape.rank else [spec.shape[0] or samples, *spec.shape[1:]]
        if (count := tf.TensorShape(shape).num_elements()) is None:
            return 0
        total += count * spec.dtype.size
    return total


def _holds_views(stage: Any) -> bool:
    sliced = all(type(each).__name__ in _PASS_ON for each in stages.walk(stage._input_dataset))
    if not (sliced and _bytes(stage)):
        return sliced
    rows = (spec.shape.num_elements() * spec.dtype.size for spec in tf.nest.flatten(stage.element_spec))
    return max(rows) % _ALIGNMENT == 0

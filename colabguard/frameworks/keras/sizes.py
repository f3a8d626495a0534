"""The sizes that fit(), evaluate() and predict() are given: as an argument, in a pipeline or in a PyDataset."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import keras

from colabguard.knobs import sinks
from colabguard.probe import Probe
from colabguard.records import Change, Fidelity, Kind, Knob, Origin, Phase, facts
from colabguard.system import faults

DEFAULT_BATCH = 32


@dataclass
class Feed:
    """One source of batches, after fitting."""

    data: Any
    knobs: tuple[Knob, ...] = ()
    batch: int | None = None  # the size in force
    argument: int | None = None  # the value for the call's own argument, if that must change
    length: int | None = None  # batches in one pass

    @property
    def written(self) -> int | None:
        return next((knob.value for knob in self.knobs if knob.kind == "batch"), None)


def is_pipeline(data: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(data, tf.data.Dataset)


def samples(data: Any) -> int | None:
    """How many there are, if the data is arrays, which Keras batches itself."""
    if isinstance(data, list) and data and isinstance(data[0], int | float | str):
        return len(data)
    first = next((each for each in keras.tree.flatten(data) if each is not None), None)
    shape = getattr(first, "shape", None)
    return int(shape[0]) if shape is not None and len(shape) else None


def fit_feed(data: Any, name: str, size: Any, phase: Phase, probe: Probe) -> Feed:
    """`name` and `size` are those of the call's batch size argument."""
    if is_pipeline(data):
        from colabguard.frameworks.tensorflow import sizes, stages

        data, knobs = sizes.fit(data, phase, probe)
        length = int(data.cardinality())
        return Feed(data, knobs, stages.sizes(data).get("batch"), None, length if length > 0 else None)
    if isinstance(data, keras.utils.PyDataset):
        return _fit_py_dataset(data, phase, probe)
    if not (size is None or (type(size) is int and size > 0)) or not (count := samples(data)):
        return Feed(data)
    knob = Knob("batch", phase, size or DEFAULT_BATCH, name, sinks.here(), Origin.SINK)
    knob, new = sinks.arrive(knob, probe) if size else (knob, probe.limit(knob))
    changed = new < (size or DEFAULT_BATCH)
    if changed:
        probe.changed(knob.lowered(new))
    return Feed(data, (knob,), new, new if changed else None, -(-count // new))


def fit_steps(feed: Feed, name: str, steps: Any, probe: Probe) -> Any:
    """A number of batches that was meant for a larger size is raised, to cover as many samples."""
    if type(steps) is not int or steps < 1 or not (size := feed.batch) or not (written := feed.written):
        return steps
    place = sinks.here()
    earlier = [at for at in probe.plan.of(facts.StepsAt) if (at.name, at.place) == (name, place) and at.batch > size]
    probe.remember(facts.StepsAt(name, place, steps, size))
    if earlier:  # a number that is computed from the size has changed by itself
        written = max((at.batch for at in earlier if at.steps == steps), default=size)
    elif written > size and feed.length is None:
        probe.note(f"{name} is {steps} and each step now has {size} samples, not {written}. Check that it follows.")
        return steps
    elif feed.length and (steps - 1) * written >= feed.length * size:
        return steps  # so many batches of the old size do not exist
    if written <= size:
        return steps
    more = -(-steps * written // size)
    if feed.length and (steps - 1) * written < feed.length * size:
        more = min(more, feed.length)
    probe.changed(Change(name, place, steps, more, Fidelity.EQUIVALENT, "so that as many samples are covered"))
    return more


def _fit_py_dataset(data: Any, phase: Phase, probe: Probe) -> Feed:
    name, knobs = sinks.name_of(data, type(data).__name__), []
    settings: list[tuple[Kind, str]] = [("batch", "batch_size")]
    if vars(data).get("_workers", 1) > 1 or vars(data).get("_use_multiprocessing"):
        settings += [("workers", "_workers"), ("prefetch", "_max_queue_size")]
    for kind, attribute in settings:
        value = vars(data).get(attribute)
        if type(value) is not int or value < 1:
            continue
        label = f"{name}.{attribute.lstrip('_')}"
        knob, new = sinks.arrive(Knob(kind, phase, value, label, sinks.here(), Origin.SINK), probe)
        knobs.append(knob)
        if kind == "workers" and not new:  # to Keras, one worker that is no process means none
            data._use_multiprocessing = False
        if max(new, 1) < value and _set(data, attribute, max(new, 1), label, probe):
            probe.changed(knob.lowered(max(new, 1)))
    return Feed(data, tuple(knobs), vars(data).get("batch_size"), None, _length(data))


def _set(data: Any, attribute: str, value: int, label: str, probe: Probe) -> bool:
    old, length = getattr(data, attribute), _length(data)
    setattr(data, attribute, value)
    if attribute == "batch_size" and length and length > 1 and _length(data) == length:
        setattr(data, attribute, old)  # as many smaller batches would leave samples out
        probe.note(f"{label} cannot be lowered: its length does not follow. Build it with a batch size of {value}.")
        return False
    return True


def _length(data: Any) -> int | None:
    try:
        return data.num_batches
    except faults.OF_VALUES:
        return None

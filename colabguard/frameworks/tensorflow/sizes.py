"""A tf.data pipeline as a sink. It is lowered where it is used, when its last batching and its phase are known."""

from __future__ import annotations

import inspect
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from colabguard.frameworks.tensorflow import pipelines, stages
from colabguard.frameworks.tensorflow.buffers import Buffers
from colabguard.knobs import sinks
from colabguard.probe import Gauge, Probe
from colabguard.records import Knob, Origin, Phase, facts
from colabguard.system import places

_WORDS = {"batch": "batch()", "workers": "map(num_parallel_calls=)", "prefetch": "prefetch()"}
_BETWEEN = ("colabguard.", "tensorflow.python.data.ops.dataset_ops", "tqdm")  # from the user's loop to __iter__
_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def instrument(probe: Probe) -> None:
    passes: weakref.WeakKeyDictionary[Any, tuple[tuple[Knob, ...], Phase]] = weakref.WeakKeyDictionary()
    buffers = Buffers(probe)

    def iterate(original: Callable[[Any], Any], dataset: Any) -> Any:
        if not tf.executing_eagerly():
            return original(dataset)
        if not _called_by_user():
            return buffers.read(dataset, original, lambda: _nearest_name(dataset), by_user=False)
        phase = sinks.phase_named(name_of(dataset))
        dataset, knobs = fit(dataset, phase, probe)
        iterator = buffers.read(dataset, original, lambda: _nearest_name(dataset), by_user=True)
        if any(knob.kind == "batch" for knob in knobs):
            passes[iterator] = knobs, phase
            if phase != "eval":
                probe.gauges[Gauge.PASSES] += 1
                probe.gauges[Gauge.POSITION], probe.gauges[Gauge.LENGTH] = 0, max(int(dataset.cardinality()), 0)
        return iterator

    def advance(original: Callable[[Any], Any], iterator: Any) -> Any:
        if (known := passes.get(iterator)) is None:
            return original(iterator)
        probe.using(known[0])
        batch = original(iterator)
        probe.gauges[Gauge.BATCHES] += 1
        probe.gauges[Gauge.POSITION] += known[1] != "eval"
        return batch

    signature = inspect.signature(tf.data.Dataset.shuffle)

    def shuffle(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A fixed order gets a random seed that we know, so that the pipeline can go back to the kernel."""
        shuffled = original(*args, **kwargs)
        if not tf.executing_eagerly() or not stages.has_secret_order(shuffled):
            return shuffled
        return original(**{**signature.bind(*args, **kwargs).arguments, "seed": int.from_bytes(os.urandom(3), "big")})

    probe.wrap(tf.data.Dataset, "__iter__", iterate)
    probe.wrap(tf.data.Dataset, "shuffle", shuffle)
    probe.wrap(OwnedIterator, "__next__", advance)
    probe.on_close(_names.clear)


def fit_object(obj: object, name: str, probe: Probe) -> bool:
    if tf.data.Dataset not in type(obj).__mro__:
        return False
    _names.setdefault(obj, name)
    fit(obj, sinks.phase_named(name), probe, place="")
    return True


def name_of(dataset: Any) -> str:
    return _names.get(dataset) or sinks.name_of(dataset, "dataset")


def fit(
    dataset: Any, phase: Phase, probe: Probe, place: str | None = None, keeps_batch: bool = False
) -> tuple[Any, tuple[Knob, ...]]:
    """The pipeline to use, and its knobs as written. With `keeps_batch`, the caller sees to that one."""
    name, place = name_of(dataset), sinks.here() if place is None else place
    # What suits evaluation must not shrink the batches of a later training on the same pipeline.
    in_place = phase != "eval" or sinks.phase_named(name) == "eval"
    knobs = []
    with probe.careful(f"lower the sizes of {name}"):
        for kind, value in stages.sizes(dataset).items():
            knob, new = sinks.arrive(Knob(kind, phase, value, f"{name}.{_WORDS[kind]}", place, Origin.SINK), probe)
            knobs.append(knob)
            if kind == "batch" and (keeps_batch or probe.plan.leaves_to_trainer(knob)):
                new = value
            elif kind == "batch" and phase == "eval" and drops_rest(dataset):
                probe.remember(facts.RoundsDown())
            if (new := max(new, 1)) < value:
                if in_place:
                    pipelines.lower_in_place(dataset, (kind, value, new))
                else:
                    dataset = stages.lowered(dataset, (kind, value, new))
                if stages.sizes(dataset)[kind] == new:
                    probe.changed(knob.lowered(new))
            elif kind == "batch" and value < knob.value and _counts_new_batches(dataset):
                probe.note(f"{name} takes or skips a number of batches, which now hold {value} samples each.")
    return dataset, tuple(knobs)


def drops_rest(dataset: Any) -> bool:
    return any(bool(stage._drop_remainder) for stage in stages.batches(dataset))


def rebatch(obj: object, old: int, new: int) -> bool | None:
    if tf.data.Dataset not in type(obj).__mro__ or stages.sizes(obj).get("batch") != old:
        return None
    if new < old and old % new and drops_rest(obj):  # it might leave out more samples
        return False
    if new != old:
        pipelines.lower_in_place(obj, ("batch", old, new))
    return True


def _nearest_name(dataset: Any) -> str:
    """`pictures`, for `pictures.take(5)`."""
    return next((name for name in map(name_of, stages.walk(dataset)) if name != "dataset"), "dataset")


def _counts_new_batches(dataset: Any) -> bool:
    return stages.counts_batches(dataset) and not any(stages.WHOLE in vars(stage) for stage in stages.walk(dataset))


def _called_by_user() -> bool:
    """Keras and TensorFlow go through pipelines of their own, and through the user's after fitting them."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_BETWEEN):
        frame = frame.f_back
    return places.is_users(frame.f_code.co_filename)

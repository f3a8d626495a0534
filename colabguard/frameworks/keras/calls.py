"""Hooks on fit(), evaluate() and predict(). They sit on CallbackList, so the user sees no callback of ours."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer

from colabguard.frameworks.keras import memory, sizes
from colabguard.frameworks.keras.resuming import Resume
from colabguard.probe import Gauge, Probe
from colabguard.records import Knob, events
from colabguard.system import faults


@dataclass(eq=False)
class Call:
    """A fit() that is running."""

    model: Any
    arguments: dict[str, Any]
    training: tuple[Knob, ...] = ()
    validation: tuple[Knob, ...] = ()
    callbacks: Any = None
    resume: Resume | None = None
    counts_epochs: bool = False
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


def instrument(probe: Probe) -> None:
    hooks = Hooks(probe)
    for name in ("fit", "evaluate", "predict"):
        owner = next(base for base in keras.Model.__mro__ if name in vars(base))
        signature = inspect.signature(getattr(owner, name))
        probe.wrap(owner, name, functools.partial(hooks.call, name, signature))
    for name in ("train_begin", "epoch_begin", "train_batch_end", "epoch_end"):
        probe.wrap(keras.callbacks.CallbackList, f"on_{name}", getattr(hooks, name))
    for name in ("test_batch_end", "predict_batch_end"):
        probe.wrap(keras.callbacks.CallbackList, f"on_{name}", hooks.other_batch_end)
    probe.wrap(BaseOptimizer, "apply", hooks.apply)


class Hooks:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._fits: list[Call] = []
        self._stepping = False
        self._measured: tuple[int, int] | None = None

    def call(self, name: str, signature: inspect.Signature, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:  # Keras says best what is wrong
            bound = None
        if bound is None:
            return original(*args, **kwargs)
        if name == "fit":
            return self._fit(original, bound)
        knobs: tuple[Knob, ...] = ()
        if kwargs.get("_use_cached_eval_dataset") and self._fits:
            knobs = self._fits[-1].validation
        else:
            with self._probe.careful(f"handle the sizes of {name}()"):
                knobs = self._fit_sizes(name, bound.arguments, "x", "batch_size", "steps")
        active = self._probe.gauges[Gauge.ACTIVE]
        self._use(knobs)
        result = original(*bound.args, **bound.kwargs)
        self._probe.gauges[Gauge.ACTIVE] = active  # not after a failure, which is laid at these knobs' door
        return result

    def train_begin(self, original: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
        call = self._fits[-1] if self._fits and self._fits[-1].callbacks is None else None
        if call is None:
            original(callbacks, *args, **kwargs)
            return
        call.callbacks, gauges = callbacks, self._probe.gauges
        # A loop of the cell's around fit() has the better claim to these gauges.
        call.counts_epochs = not (gauges[Gauge.LOOP_DONE] or gauges[Gauge.LOOP_LENGTH])
        if call.counts_epochs:  # the next call's checkpoints are named after them, so they go back to 0
            call.undo.callback(self._forget_epochs)
        self._measure(call)
        with self._probe.careful("handle the checkpoints of fit()"):
            call.resume = Resume.of(call.model, call.arguments, callbacks.callbacks, self._probe, call.undo)
        original(callbacks, *args, **kwargs)
        if call.resume:
            call.resume.begun()

    def epoch_begin(self, original: Callable[..., None], callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> None:
        gauges = self._probe.gauges
        gauges[Gauge.PASSES] += 1
        gauges[Gauge.POSITION], gauges[Gauge.LENGTH] = 0, (callbacks.params or {}).get("steps") or 0
        self._count_epochs(callbacks, epoch)
        original(callbacks, epoch, *args, **kwargs)

    def train_batch_end(self, original: Any, callbacks: Any, batch: int, *args: Any, **kwargs: Any) -> None:
        if self._running(callbacks):
            gauges = self._probe.gauges
            position = min(batch + 1, gauges[Gauge.LENGTH] or batch + 1)  # one execution may be several steps
            steps, gauges[Gauge.POSITION] = max(position - gauges[Gauge.POSITION], 1), position
            gauges[Gauge.STEPS] += steps
            gauges[Gauge.BATCHES] += steps
        original(callbacks, batch, *args, **kwargs)

    def other_batch_end(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._probe.gauges[Gauge.BATCHES] += 1
        original(*args, **kwargs)

    def epoch_end(self, original: Callable[..., None], callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> None:
        original(callbacks, epoch, *args, **kwargs)
        self._count_epochs(callbacks, epoch + 1)
        if (call := self._running(callbacks)) and call.resume:
            with self._probe.careful("handle the checkpoints of fit()"):
                call.resume.epoch_done(epoch + 1)

    def apply(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Steps of a hand-written eager loop. In a compiled step this runs only while it is traced."""
        if self._fits or self._stepping:
            result = original(*args, **kwargs)
            # A model of the user's own class has its variables only now. No other may be made while it is traced.
            if self._fits and getattr(self._fits[-1].model.optimizer, "built", False):
                self._measure(self._fits[-1])
            return result
        self._stepping = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._stepping = False
        self._probe.gauges[Gauge.STEPS] += _is_eager()
        return result

    def _fit(self, original: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
        arguments = bound.arguments
        call = Call(arguments["self"], dict(arguments))
        with self._probe.careful("handle the sizes of fit()"):
            call.training = self._fit_sizes("fit", arguments, "x", "batch_size", "steps_per_epoch")
            call.validation = self._fit_validation(arguments)
        self._use(call.training)
        self._fits.append(call)
        try:
            with call.undo:
                result = original(*bound.args, **bound.kwargs)
        finally:
            self._fits.remove(call)
        if call.resume:
            call.resume.call.finish()
        return result

    def _fit_validation(self, arguments: dict[str, Any]) -> tuple[Knob, ...]:
        data = arguments.get("validation_data")
        if data is None and not arguments.get("validation_split"):
            return ()
        packed = data is None or isinstance(data, tuple | list)
        size = arguments.get("validation_batch_size") or arguments.get("batch_size")
        own = {"data": arguments.get("x") if data is None else data[0] if packed else data}
        own |= {"validation_batch_size": size, "validation_steps": arguments.get("validation_steps")}
        knobs = self._fit_sizes("fit", own, "data", "validation_batch_size", "validation_steps")
        if own["validation_batch_size"] != size:
            arguments["validation_batch_size"] = own["validation_batch_size"]
        arguments["validation_steps"] = own["validation_steps"]
        if not packed:
            arguments["validation_data"] = own["data"]
        return knobs

    def _fit_sizes(self, method: str, arguments: dict[str, Any], data: str, size: str, steps: str) -> tuple[Knob, ...]:
        """Lower, in `arguments`, what those three names lead to."""
        trains = method == "fit" and size == "batch_size"
        name, probe = f"{method}({size}=)", self._probe
        feed = sizes.fit_feed(arguments.get(data), name, arguments.get(size), "train" if trains else "eval", probe)
        if data in arguments:
            arguments[data] = feed.data
        if feed.argument:
            arguments[size] = feed.argument
        if steps in arguments:
            arguments[steps] = sizes.fit_steps(feed, f"{method}({steps}=)", arguments[steps], probe)
        return feed.knobs

    def _measure(self, call: Call) -> None:
        batch = next((self._probe.plan.limit(each) for each in call.training if each.kind == "batch"), 0)
        if batch and call.model.built and self._measured != (id(call.model), batch):
            self._measured = id(call.model), batch
            with contextlib.suppress(*faults.OF_VALUES):  # without it the report only lacks a line
                step = memory.step(call.model, batch, in_kernel=os.getpid() == self._probe.plan.supervisor)
                self._probe.tell(events.Measured(step))

    def _use(self, knobs: tuple[Knob, ...]) -> None:
        if knobs:  # else a PyTorch loader may speak for itself
            self._probe.using(knobs)

    def _running(self, callbacks: Any) -> Call | None:
        return self._fits[-1] if self._fits and self._fits[-1].callbacks is callbacks else None

    def _forget_epochs(self) -> None:
        self._probe.gauges[Gauge.LOOP_DONE] = self._probe.gauges[Gauge.LOOP_LENGTH] = 0

    def _count_epochs(self, callbacks: Any, done: int) -> None:
        if (call := self._running(callbacks)) and call.counts_epochs:
            self._probe.gauges[Gauge.LOOP_DONE] = done
            self._probe.gauges[Gauge.LOOP_LENGTH] = (callbacks.params or {}).get("epochs") or 0


def _is_eager() -> bool:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return bool(tf.executing_eagerly())
    return bool(keras.backend.backend() == "torch")

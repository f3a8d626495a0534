"""Resuming fit() as BackupAndRestore does, and with what that leaves out: History and the callbacks' own state."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections import Counter
from typing import Any

import keras
import numpy as np

from colabguard.frameworks import _trainers
from colabguard.frameworks.keras import identity
from colabguard.knobs import sinks
from colabguard.probe import Probe
from colabguard.resume import released, restorers
from colabguard.resume.aspects import Aspect
from colabguard.resume.calls import Call, State
from colabguard.state import settings

MOST_CALLS = 50  # from one line. A loop that makes more is better resumed as a loop.
_NOT_STATE = {
    "params",
    "append",
    "append_header",
    "verbose",
    "min_delta",
}  # the last gets its sign after the first epoch
_calls: weakref.WeakKeyDictionary[Probe, Counter[str]] = weakref.WeakKeyDictionary()


class Resume:
    @classmethod
    def of(
        cls, model: Any, arguments: dict[str, Any], callbacks: list[Any], probe: Probe, undo: contextlib.ExitStack
    ) -> Resume | None:
        """Call before the callbacks begin. `undo` ends with the call of fit()."""
        calls = _calls.setdefault(probe, Counter())
        calls[place := sinks.here()] += 1
        own = any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks)
        if own or not probe.plan.checkpoint_dir or calls[place] > MOST_CALLS:
            return None
        resume = cls(model, arguments, callbacks, probe)
        resume._restore(undo)
        return resume

    def __init__(self, model: Any, arguments: dict[str, Any], callbacks: list[Any], probe: Probe) -> None:
        self._model, self._arguments, self._probe = model, arguments, probe
        self._callbacks = [each for each in callbacks if not isinstance(each, keras.callbacks.ProgbarLogger)]
        self._epochs = arguments.get("epochs", 1)
        setup = identity.of_model(model, arguments, self._callbacks)
        self.call = Call(probe, "fit()", {"setup": setup}, restorers.KERAS.size(model))
        self._run = os.path.dirname(probe.folder)
        self._start = identity.of_weights(model)
        self._began_alike = True
        self._restored: State | None = None

    def begun(self) -> None:
        """Callbacks reset themselves when training begins, so their state goes in after that."""
        if state := self._restored:
            self._restored = None
            _trainers.put_records(self._callbacks, state["callbacks"])
            settings.write(state["random"])

    def epoch_done(self, done: int) -> None:
        stopped = bool(self._model.stop_training)
        if self.call.is_due(finishing=stopped or done >= self._epochs):
            self.call.save(self._state, done=done, stopped=stopped, start=self._start, run=self._run)

    @functools.cached_property
    def _data(self) -> Aspect:
        """Only once there is a checkpoint, since it reads all of the data."""
        return identity.of_data(self._arguments)

    def _state(self) -> dict[str, Any]:
        model = self._model
        _synchronise(model)
        positions = {id(variable): position for position, variable in enumerate(model.variables)}
        return {
            "data": self._data.digest,
            "build": model.get_build_config(),
            "model": [_values(variable) for variable in model.variables],
            "optimizers": [
                (
                    [positions[id(variable)] for variable in each._trainable_variables] if each.built else None,
                    [_values(variable) for variable in each.variables],
                )
                for each in identity.optimizers(model)
            ],
            "callbacks": [_attributes(callback) for callback in self._callbacks],
        }

    def _restore(self, undo: contextlib.ExitStack) -> None:
        model = self._model
        if not (saved := self.call.load(self._assign)):
            return
        self._restored, done = saved, saved["done"]
        model._initial_epoch = self._epochs if saved["stopped"] else done
        undo.callback(setattr, model, "_initial_epoch", None)
        for callback in self._callbacks:
            if isinstance(callback, keras.callbacks.CSVLogger):  # it would empty its file
                undo.callback(setattr, callback, "append", callback.append)
                callback.append = True
        finished = model._initial_epoch >= self._epochs
        self.call.resumed("the end of fit()" if finished else f"epoch {done + 1} of fit()")
        if not self._began_alike:
            self._probe.note("The model of fit() began with other weights this time. The checkpoint's replaced them.")
        if saved["run"] != self._run and not identity.is_comparable(self._arguments):
            self._probe.note("The data of fit() could not be compared with its checkpoint's. --fresh starts anew.")
        if self._arguments.get("steps_per_epoch") and not finished:
            self._probe.note("fit() has steps_per_epoch, and its data began again from the first batch.")

    def _assign(self, state: State) -> str | None:
        """Give the variables their saved values, or say why not."""
        if not self._data.matches(state["data"]):
            return "its checkpoint was made with other data"
        start = state["start"]
        self._began_alike = start == (
            identity.of_weights(self._model, start) if released.is_earlier(start) else self._start
        )
        if (pairs := self._match(state)) is None:
            return "its checkpoint was made with another model"
        for variable, values in pairs:
            variable.assign(values)
        return None

    def _match(self, state: State) -> list[tuple[Any, Any]] | None:
        """Each variable with its saved values, after building what the first step would have built."""
        model = self._model
        if len(model.variables) < len(state["model"]) and state["build"]:
            model.build_from_config(state["build"])
        variables, values = list(model.variables), list(state["model"])
        if len(variables) != len(values):
            return None
        for optimizer, (trained, slots) in zip(identity.optimizers(model), state["optimizers"], strict=True):
            if trained is not None and not optimizer.built:
                with keras.name_scope(optimizer.name, caller=optimizer):
                    optimizer.build([variables[position] for position in trained])
                optimizer.built = True
            if len(optimizer.variables) != len(slots):
                return None
            variables, values = variables + list(optimizer.variables), values + slots
        pairs = list(zip(variables, values, strict=True))
        return pairs if all(tuple(variable.shape) == each.shape for variable, each in pairs) else None


def _synchronise(model: Any) -> None:
    """On JAX the values live outside the variables during an epoch."""
    if sync := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        sync()


def _values(variable: Any) -> Any:
    value = variable.value
    # TensorFlow's numpy() makes a copy, and a copy of every slot may be what does not fit.
    return np.asarray(value.read_value()._numpy() if hasattr(value, "read_value") else variable.numpy())


def _attributes(callback: Any) -> dict[str, Any]:
    """Its counters, scores and weights. Strings are paths and settings, which may be meant to differ."""
    items = ((name, value) for name, value in vars(callback).items() if not isinstance(value, str | None))
    return {name: value for name, value in items if name not in _NOT_STATE and _is_data(value)}


def _is_data(value: Any, depth: int = 5) -> bool:
    if type(value) in (list, tuple, dict):
        items = (*value, *value.values()) if isinstance(value, dict) else value
        return depth > 0 and all(_is_data(item, depth - 1) for item in items)
    return value is None or isinstance(value, bool | int | float | str | np.ndarray | np.generic)

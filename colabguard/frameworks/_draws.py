"""The global random generators of a pool's jobs, which belong to their workers."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from colabguard.probe import Probe
from colabguard.records import Change

# A module -> its function that seeds, and the state of its global generator. Python's own is reseeded in a fork.
_GENERATORS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "numpy.random": ("seed", lambda module: pickle.dumps(module.get_state(legacy=False))),
    "torch": ("manual_seed", lambda module: module.get_rng_state().tolist()),
}
_watched: weakref.WeakKeyDictionary[Any, _Worker] = weakref.WeakKeyDictionary()
_hooked: weakref.WeakKeyDictionary[type, Probe] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Freshly seeded generators, as a new process has. The caller's own then go on where they were."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed()
        if numpy := sys.modules.get("numpy.random"):
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
            numpy.seed()
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.seed()
        yield


def watch(queue: Any, probe: Probe, change: Change) -> None:
    """Each fork starts from its parent's state. Report the change if one takes a job after one that drew from that."""
    _watched[queue] = _Worker(probe, change)
    if _hooked.get(type(queue)) is not probe:
        _hooked[type(queue)] = probe
        probe.wrap(type(queue), "get", _get)
        probe.on_close(_watched.clear)
        probe.on_close(_hooked.clear)


def _get(original: Callable[..., Any], queue: Any, *args: Any, **kwargs: Any) -> Any:
    job = original(queue, *args, **kwargs)
    if job is not None and (worker := _watched.get(queue)):
        worker.begin_job()
    return job


def _is_generator(value: object) -> bool:
    kind = type(value)
    return kind is random.Random or (
        kind.__name__ in ("Generator", "RandomState") and kind.__module__.startswith("numpy.random")
    )


class _Worker:
    """Each fork has its own copy."""

    def __init__(self, probe: Probe, change: Change) -> None:
        self._probe, self._change, self._parent = probe, change, os.getpid()
        self._modules = {name: sys.modules[name] for name in _GENERATORS if name in sys.modules}
        self._states: dict[str, object] = {}
        self._seeded: set[str] = set()
        self._own = [each for each in list(vars(sys.modules["__main__"]).values()) if _is_generator(each)]

    def begin_job(self) -> None:
        if os.getpid() == self._parent:
            return
        for name, module in self._modules.items():
            seed, read = _GENERATORS[name]
            before, self._states[name] = self._states.get(name), read(module)
            if before is None:
                self._probe.wrap(module, seed, functools.partial(self._seed, name))
            elif before != self._states[name] and name not in self._seeded:
                self._probe.changed(self._change)
        self._seeded.clear()
        before, self._states["__main__"] = self._states.get("__main__"), pickle.dumps(self._own)
        if before not in (None, self._states["__main__"]):
            self._probe.changed(self._change)

    def _seed(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._seeded.add(name)
        return original(*args, **kwargs)

"""Process-wide state: the working directory, the environment, random states and each library's settings."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from colabguard import frameworks
from colabguard.state import adapters, scopes
from colabguard.state.standard import is_users_logger

Values = dict[str, bytes]  # each pickled apart, so that holding one imports nothing


def adapt(registry: adapters.Adapters) -> None:
    registry.setting("os:cwd", os.getcwd, os.chdir)
    registry.setting("os:umask", _umask, os.umask)
    registry.setting("sys:path", lambda: list(sys.path), lambda path: sys.path.__setitem__(slice(None), path))
    registry.setting("sys:argv", lambda: list(sys.argv), lambda argv: setattr(sys, "argv", argv))
    registry.setting("sys:recursion", sys.getrecursionlimit, sys.setrecursionlimit)
    registry.setting("random:state", random.getstate, random.setstate, random=True)
    registry.setting("warnings:filters", _filters, _put_filters)
    registry.setting("logging:disabled", lambda: logging.root.manager.disable, logging.disable)
    registry.setting("decimal:context", _decimal, lambda context: sys.modules["decimal"].setcontext(context))
    registry.setting("multiprocessing:method", _start_method, _put_start_method)


def read(*, only_random: bool = False) -> Values:
    """The settings of every module that is imported."""
    values = {}
    for name, setting in adapters.current().settings.items():
        if sys.modules.get(setting.module) and (setting.random or not only_random):
            with contextlib.suppress(Exception):  # a library's getter may not exist in this version
                values[name] = cloudpickle.dumps(setting.get())
    if not only_random:
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if isinstance(logger, logging.Logger) and logger.level and not is_users_logger(name):
                values[f"{name.partition('.')[0]}:logger:{name}"] = pickle.dumps(logger.level)
    return values


def write(values: Values) -> list[str]:
    """Apply the settings whose modules are imported. Returns those that failed."""
    failed = []
    for name, value in values.items():
        if not sys.modules.get(name.partition(":")[0]):
            continue
        try:
            if ":logger:" in name:
                logging.getLogger(name.rpartition(":")[2]).setLevel(pickle.loads(value))
            else:
                adapters.current().settings[name].put(pickle.loads(value))
        except Exception as error:
            failed.append(f"{name} ({error})")
    return failed


class Tracker:
    """Tells which settings the cell changed, also those of modules that it is the first to import."""

    def __init__(self, when_imported: Callable[[str, Callable[[Any], None]], None], pending: Values) -> None:
        self._pending = dict(pending)
        self._before: Values = {}
        self._environment = dict(os.environ)
        self._specs = _specs()
        modules = {name.partition(":")[0] for name in (*pending, *adapters.current().settings)}
        late = [module for module in {*modules, *frameworks.names()} if not sys.modules.get(module)]
        self._settle(modules.difference(late), read_all=True)
        for module in late:
            when_imported(module, lambda _, module=module: self._settle([module]))  # type: ignore[misc]

    def changed(self) -> Values:
        return {name: value for name, value in read().items() if self._before.get(name) != value}

    def reloaded(self) -> list[str]:
        """The user's modules that importlib.reload has run again, which gives them a new spec."""
        return [name for name, spec in _specs().items() if self._specs.get(name, spec) is not spec]

    def environment(self) -> dict[str, str | None]:
        names = {*self._environment, *os.environ}
        return {name: os.environ.get(name) for name in names if os.environ.get(name) != self._environment.get(name)}

    def _settle(self, modules: Iterable[str], read_all: bool = False) -> None:
        prefixes = tuple(f"{module}:" for module in modules)
        write({name: value for name, value in self._pending.items() if name.startswith(prefixes)})
        self._before |= {name: value for name, value in read().items() if read_all or name.startswith(prefixes)}


def _specs() -> dict[str, object]:
    return {name: vars(sys.modules[name]).get("__spec__") for name in scopes.users_modules()}


def put_environment(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _filters() -> list[tuple[Any, ...]]:
    # Categories go by name: unpickling one would import its library.
    filters: Any = warnings.filters
    return [(action, text, (kind.__module__, kind.__name__), *rest) for action, text, kind, *rest in filters]


class _Named(type):
    """A category of warnings whose module is yet to be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any((each.__module__, each.__name__) == (cls.__module__, cls.__name__) for each in other.__mro__)


def _put_filters(filters: list[tuple[Any, ...]]) -> None:
    known = []
    for action, text, (module, name), *rest in filters:
        kind = getattr(sys.modules.get(module), name, None) or _Named(name, (Warning,), {"__module__": module})
        known.append((action, text, kind, *rest))
    warnings.resetwarnings()  # also forgets which warnings were shown
    warnings.filters.extend(known)  # type: ignore[attr-defined]


def _decimal() -> Any:
    context = sys.modules["decimal"].getcontext().copy()
    context.clear_flags()
    return context


def _start_method() -> str | None:
    return sys.modules["multiprocessing"].get_start_method(allow_none=True)


def _put_start_method(method: str | None) -> None:
    sys.modules["multiprocessing"].set_start_method(method, force=True)

"""The shell of a spawned process, made to pass for the kernel's."""

from __future__ import annotations

import contextlib
import functools
import importlib
import linecache
import pickle
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle

from colabguard.state import scopes
from colabguard.system import colab, faults, places
from colabguard.system.colab import KERNEL_CALLS

_SHARED_CONFIG = ("InlineBackend", "PlainTextFormatter", "DisplayFormatter")


@dataclass
class ShellRecipe:
    """What a spawned process needs to pass for the kernel's shell, which libraries recognise by name and config."""

    class_name: tuple[str, str]
    has_kernel: bool
    config: dict[str, dict[str, Any]]
    traits: dict[str, Any]
    traceback_mode: str
    sources: dict[str, Any]
    cell_numbers: dict[str, int]
    compiler_flags: int
    colab_modules: dict[str, list[str]]
    path: list[str]
    precision: str
    aliases: list[tuple[str, str]]
    printers: list[tuple[str, str, str, bytes]]

    @classmethod
    def of(cls, shell: Any) -> ShellRecipe:
        traits = ("colors", "ast_node_interactivity", "autoawait", "execution_count", "ipython_dir")
        return cls(
            (type(shell).__module__, type(shell).__name__),
            getattr(shell, "kernel", None) is not None,
            {name: dict(shell.config[name]) for name in _SHARED_CONFIG if name in shell.config},
            {name: getattr(shell, name) for name in traits},
            shell.InteractiveTB.mode,
            dict(_cell_sources()),
            dict(getattr(shell.compile, "_filename_map", {})),
            shell.compile.flags,
            dict(_colab_modules()),
            list(sys.path),
            shell.display_formatter.formatters["text/plain"].float_precision,
            list(shell.alias_manager.aliases),
            list(_added_printers(shell)),
        )

    def identity(self) -> tuple[Any, ...]:
        """What `bare_shell` depends on."""
        return self.class_name, self.has_kernel, repr(self.config), self.colab_modules, self.path

    def bare_shell(self) -> Any:
        """As much of it as libraries look at while they are imported."""
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        config = Config({**self.config, "HistoryManager": {"enabled": False}})
        if self.has_kernel:
            config["IPKernelApp"] = Config()
        module, name = self.class_name
        kind: Any = type(name, (InteractiveShell,), {"__module__": module})
        shell = kind.instance(config=config, ipython_dir=self.traits["ipython_dir"])
        shell.enable_gui = lambda gui=None: None
        if self.has_kernel:
            comms = types.SimpleNamespace(register_target=lambda *_: None)  # ipywidgets 7 calls it on import
            shell.kernel = types.SimpleNamespace(shell=shell, comm_manager=comms)
            for each in ("ipykernel", "ipykernel.zmqshell"):
                sys.modules.setdefault(each, _OnDemand(each))
        else:
            shell.display_formatter.active_types = ["text/plain"]
        shell.builtin_trap.activate()
        sys.path += [entry for entry in self.path if entry not in sys.path]
        for name, exceptions in sorted(self.colab_modules.items()):
            _import_or_stand_in(name, exceptions)
        if hasattr(sys.modules.get(colab.EXTENSION), "load_ipython_extension"):
            shell.extension_manager.load_extension(colab.EXTENSION)
        return shell

    def furnish(self, shell: Any) -> Any:
        """With what changes from cell to cell."""
        for name, value in self.traits.items():
            setattr(shell, name, value)
        shell.InteractiveTB.set_mode(self.traceback_mode)
        shell.compile.flags = self.compiler_flags
        getattr(shell.compile, "_filename_map", {}).update(self.cell_numbers)
        linecache.cache.update(self.sources)
        getattr(linecache, "_ipython_cache", {}).update(self.sources)  # older IPythons refill the cache from this
        shell.display_trap.__enter__()  # as within a cell, or a nested run_cell would undo %%capture's hook
        formatters = shell.display_formatter.formatters
        formatters["text/plain"].float_precision = self.precision
        for mime, module, name, pickled in self.printers:
            if mime in formatters:
                formatters[mime].for_type_by_name(module, name, functools.partial(_print_with, pickled))
        for alias in self.aliases:
            shell.alias_manager.soft_define_alias(*alias)
        return shell


class _OnDemand(types.ModuleType):
    """Libraries tell a notebook by these modules being loaded. Few use them, and loading them is slow."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__path__", "__version__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def _cell_sources() -> Iterator[tuple[str, Any]]:
    """With no time of change, so that nobody looks for a file of that name."""
    entries: dict[str, Any] = {**getattr(linecache, "_ipython_cache", {}), **linecache.cache}
    for name, entry in entries.items():
        if len(entry) == 4 and (entry[1] is None or places.is_cell(name)):
            yield name, (entry[0], None, *entry[2:])


def _colab_modules() -> Iterator[tuple[str, list[str]]]:
    """Each with its exceptions, which a stand-in must have too."""
    for name in ("google.colab", *KERNEL_CALLS):
        if module := sys.modules.get(name):
            found = vars(module).items()
            yield name, [key for key, each in found if isinstance(each, type) and issubclass(each, Exception)]


def _added_printers(shell: Any) -> Iterator[tuple[str, str, str, bytes]]:
    """Those that were registered for a type. They go by name and stay pickled until used, so they import nothing."""
    for mime, formatter in shell.display_formatter.formatters.items():
        by_name = {(cls.__module__, cls.__name__): printer for cls, printer in formatter.type_printers.items()}
        for (module, name), printer in {**formatter.deferred_printers, **by_name}.items():
            if not str(getattr(printer, "__module__", "")).startswith("IPython."):
                with contextlib.suppress(*faults.OF_PICKLING):
                    yield mime, module, name, cloudpickle.dumps(printer)


def _print_with(pickled: bytes, *arguments: Any) -> Any:
    return pickle.loads(pickled)(*arguments)


def _import_or_stand_in(name: str, exceptions: list[str]) -> None:
    """Libraries tell Colab by whether its package is loaded. One that will not load here is only relayed."""
    if not scopes.try_import(name):
        parent, _, last = name.rpartition(".")
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = []
        vars(module).update({each: type(each, (Exception,), {"__module__": name}) for each in exceptions})
        if parent:
            if parent not in sys.modules:
                _import_or_stand_in(parent, [])
            setattr(sys.modules[parent], last, module)

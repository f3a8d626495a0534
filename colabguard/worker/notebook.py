"""The notebook, as the cell's process sees it: a shell whose output, widgets and prompts go through the kernel."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import io
import linecache
import pickle
import sys
import types
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle

from colabguard import places
from colabguard.runtime.colab import KERNEL_CALLS
from colabguard.worker.imports import ImportWatcher

Call = Callable[..., Any]

_SHARED_CONFIG = ("InlineBackend", "PlainTextFormatter", "DisplayFormatter")
# What these do to the shell must also be done to the kernel's.
_REPEATED_MAGICS = {"load_ext", "reload_ext", "unload_ext", "config", "autoreload", "aimport", "matplotlib", "xmode"}
_REPEATED_MAGICS |= {"precision", "alias", "tensorflow_version"}


@dataclass
class Likeness:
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
    def of(cls, shell: Any) -> Likeness:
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

    def shell(self) -> Any:
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        config = Config({**self.config, "HistoryManager": {"enabled": False}})
        if self.has_kernel:
            config["IPKernelApp"] = Config()
        module, name = self.class_name
        traits = dict(self.traits)
        count = traits.pop("execution_count")
        shell = type(name, (InteractiveShell,), {"__module__": module}).instance(config=config, **traits)  # type: ignore[attr-defined]
        shell.execution_count = count
        if self.has_kernel:
            comms = types.SimpleNamespace(register_target=lambda *_: None)  # ipywidgets 7 calls it on import
            shell.kernel = types.SimpleNamespace(shell=shell, comm_manager=comms)
            for each in ("ipykernel", "ipykernel.zmqshell"):
                sys.modules.setdefault(each, _OnDemand(each))
        else:
            shell.display_formatter.active_types = ["text/plain"]
        shell.InteractiveTB.set_mode(self.traceback_mode)
        shell.compile.flags = self.compiler_flags
        getattr(shell.compile, "_filename_map", {}).update(self.cell_numbers)
        linecache.cache.update(self.sources)
        getattr(linecache, "_ipython_cache", {}).update(self.sources)  # older IPythons refill the cache from this
        shell.builtin_trap.activate()
        shell.display_trap.__enter__()  # as within a cell, or a nested run_cell would undo %%capture's hook
        formatters = shell.display_formatter.formatters
        formatters["text/plain"].float_precision = self.precision
        for mime, module, name, pickled in self.printers:
            if mime in formatters:
                formatters[mime].for_type_by_name(module, name, functools.partial(_print_with, pickled))
        for alias in self.aliases:
            shell.alias_manager.soft_define_alias(*alias)
        sys.path += [entry for entry in self.path if entry not in sys.path]
        for name, exceptions in sorted(self.colab_modules.items()):
            _import_or_stand_in(name, exceptions)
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
                with contextlib.suppress(Exception):
                    yield mime, module, name, cloudpickle.dumps(printer)


def _print_with(pickled: bytes, *arguments: Any) -> Any:
    return pickle.loads(pickled)(*arguments)


def take_over_streams() -> dict[int, str]:
    """Write to the process's own descriptors, unbuffered, so that a kill loses nothing.

    Returns the ids of the streams that a fork inherited. Loggers and bars may hold them, so they follow.
    """
    old = {}
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        raw = io.FileIO(descriptor, "w", closefd=False)
        stream = _Stream(raw, "utf-8", "backslashreplace", newline="", write_through=True)
        inherited = getattr(sys, name)
        if inherited is not getattr(sys, f"__{name}__"):
            old[id(inherited)] = name
            _inherited.append(inherited)
            with contextlib.suppress(AttributeError):
                inherited.write, inherited.flush = stream.write, stream.flush
        setattr(sys, name, stream)
    return old


_inherited: list[Any] = []  # kept, so that their ids stay theirs


class _Stream(io.TextIOWrapper):
    def close(self) -> None:
        """A kernel's streams outlive a close(), which some libraries call."""


class Relay:
    """Rewires a shell. None of it is undone, since this process ends with the cell."""

    def __init__(self, shell: Any, call: Call, imports: ImportWatcher) -> None:
        self._shell, self._call = shell, call
        self.repeat: list[tuple[str, str]] = []
        shell.display_pub.publish = self._publish
        shell.display_pub.clear_output = lambda wait=False: call("clear_output", wait)
        shell._showtraceback = lambda kind, error, lines: call("traceback", kind.__name__, str(error), lines)
        shell.set_next_input = lambda *args, **kwargs: call("shell", "set_next_input", args, kwargs)
        shell.ask_exit = lambda: call("shell", "ask_exit", (), {})
        shell.enable_gui = lambda gui=None: None
        shell.run_line_magic = functools.partial(self._line_magic, shell.run_line_magic)
        for callbacks in shell.events.callbacks.values():  # the kernel runs its own when the cell is over
            callbacks[:] = [each for each in callbacks if "matplotlib" in getattr(each, "__module__", "")]
        if session := getattr(getattr(shell, "kernel", None), "session", None):
            session.send = lambda *_, **__: None  # a fork must never touch the kernel's sockets
            shell.kernel._input_request = lambda prompt, *_, password=False, **__: call("input", prompt, password)
            if asyncio := sys.modules.get("asyncio"):
                asyncio.set_event_loop(asyncio.new_event_loop())  # nor its event loop, which nest_asyncio would run
        sys.displayhook = self.show  # for magics that run a cell of their own
        builtins.input = lambda prompt="": call("input", str(prompt), False)
        imports.when_imported("getpass", self._relay_getpass)
        imports.when_imported("ipywidgets.widgets.widget", self._relay_widgets)
        for name in KERNEL_CALLS:
            imports.when_imported(name, self._relay_colab)

    def show(self, value: Any) -> None:
        if value is None:
            return
        data, metadata = self._shell.display_formatter.format(value)
        if data:
            self._call("result", data, metadata)

    def flush_figures(self) -> None:
        for callback in list(self._shell.events.callbacks["post_execute"]):
            with contextlib.suppress(Exception):
                callback()

    def _publish(self, data: Any, metadata: Any = None, *_: Any, **options: Any) -> None:
        self._call(
            "publish", data, metadata, {name: options[name] for name in ("transient", "update") if name in options}
        )

    def _line_magic(self, original: Call, name: str, line: str, _stack_depth: int = 1) -> Any:
        __tracebackhide__ = True
        result = original(name, line, _stack_depth + 1)
        if name in _REPEATED_MAGICS:
            self.repeat.append((name, line))
        return result

    def _relay_getpass(self, module: Any) -> None:
        def getpass(prompt: str = "Password: ", stream: Any = None) -> Any:
            return self._call("input", prompt, True)

        for name, value in list(self._shell.user_ns.items()):
            if value is module.getpass:
                self._shell.user_ns[name] = getpass
        getpass.__module__, getpass.__qualname__ = "getpass", "getpass"
        module.getpass = getpass

    def _relay_widgets(self, module: Any) -> None:
        """Progress bars are widgets. The browser's replies do not come back, as they do not to a busy kernel."""
        make = functools.partial(_Comm, self._call)
        module.Widget.class_traits()["comm"].klass = object
        if hasattr(module, "Comm"):
            module.Comm = make
        else:
            module.comm.create_comm = make

    def _relay_colab(self, module: Any) -> None:
        for name in KERNEL_CALLS[module.__name__]:
            original = getattr(module, name, None)

            def relayed(*args: Any, _name: str = name, **kwargs: Any) -> Any:
                return self._call("colab", module.__name__, _name, args, kwargs)

            relayed.__module__, relayed.__name__, relayed.__qualname__ = module.__name__, name, name
            if isinstance(original, types.FunctionType) and not original.__closure__:
                _redirect(original, relayed)  # for all that hold it already
                continue
            setattr(module, name, relayed)
            namespace = self._shell.user_ns
            namespace.update({key: relayed for key, value in namespace.items() if original and value is original})


def _redirect(function: types.FunctionType, target: Call) -> None:
    def forward(*args: Any, _colabguard_target: Any, **kwargs: Any) -> Any:
        return _colabguard_target(*args, **kwargs)

    function.__code__, function.__defaults__ = forward.__code__, None
    function.__kwdefaults__ = {"_colabguard_target": target}


class _Comm:
    kernel = True  # ipywidgets sends only where there is one

    def __init__(self, call: Call, target_name: str = "", comm_id: str | None = None, **message: Any) -> None:
        self._call, self.comm_id = call, comm_id or uuid.uuid4().hex
        self._send("comm_open", **message, target_name=target_name, target_module=None)

    def send(self, data: Any = None, metadata: Any = None, buffers: Any = None) -> None:
        self._send("comm_msg", data, metadata, buffers)

    def close(self, data: Any = None, metadata: Any = None, buffers: Any = None, **_: Any) -> None:
        self._send("comm_close", data, metadata, buffers)

    def on_msg(self, callback: Any) -> None:
        pass

    def _send(self, kind: str, data: Any = None, metadata: Any = None, buffers: Any = None, **more: Any) -> None:
        content = {"comm_id": self.comm_id, "data": data or {}, **more}
        self._call("comm", kind, content, metadata or {}, [bytes(each) for each in buffers or ()])


def _import_or_stand_in(name: str, exceptions: list[str]) -> None:
    """Libraries tell Colab by whether its package is loaded. One that will not load here is only relayed."""
    try:
        importlib.import_module(name)
    except Exception:
        parent, _, last = name.rpartition(".")
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = []
        vars(module).update({each: type(each, (Exception,), {"__module__": name}) for each in exceptions})
        if parent:
            if parent not in sys.modules:
                _import_or_stand_in(parent, [])
            setattr(sys.modules[parent], last, module)

"""The cell's displays, widgets and prompts, sent through the kernel."""

from __future__ import annotations

import builtins
import functools
import os
import sys
import types
import uuid
from collections.abc import Callable
from typing import Any

from colabguard.probe.imports import ImportWatcher
from colabguard.probe.trampoline import passes_on
from colabguard.system import faults
from colabguard.system.colab import KERNEL_CALLS

Call = Callable[..., Any]

# What these do to the shell must also be done to the kernel's.
_REPEATED_MAGICS = {"load_ext", "reload_ext", "unload_ext", "config", "autoreload", "aimport", "matplotlib", "xmode"}
_REPEATED_MAGICS |= {"precision", "alias"}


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
            with faults.tolerated("showing the figures"):
                callback()

    def _publish(self, data: Any, metadata: Any = None, *_: Any, **options: Any) -> None:
        self._call(
            "publish", data, metadata, {name: options[name] for name in ("transient", "update") if name in options}
        )

    @passes_on
    def _line_magic(self, original: Call, name: str, line: str, _stack_depth: int = 1) -> Any:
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
                value, environment = self._call("colab", module.__name__, _name, args, kwargs, os.getcwd()) or (
                    None,
                    {},
                )
                os.environ.update(environment)
                return value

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

"""Fit the user's Python files as they are compiled: by import, runpy, `%run`, or as the main script."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from colabguard.knobs.command import fit_argv
from colabguard.knobs.configs.document import contents
from colabguard.knobs.source import fit_code
from colabguard.probe import Probe
from colabguard.probe.trampoline import passes_on
from colabguard.records import facts
from colabguard.system.places import is_users


def watch_loading(probe: Probe) -> None:
    def getting(original: Callable[..., Any], loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        code = original(loader, *args, **kwargs)  # it is this code, as written, that goes to __pycache__
        return _fitted(os.fspath(loader.path), probe) or code

    probe.wrap(SourceFileLoader, "get_code", getting)
    probe.when_imported("runpy", functools.partial(_shadow_compile, probe))
    probe.when_imported("IPython.core.interactiveshell", functools.partial(_ipython, probe))


def watch_main_script(probe: Probe) -> None:
    """Call during start-up. Python compiles the main script in C, where there is no hook.

    But first it asks the path hooks whether the script is a folder or an archive, and on a yes it leaves the
    rest to runpy. We say yes only when a size is lowered.
    """
    waiting = [os.path.abspath(sys.argv[0])]

    def hook(path: str) -> Any:
        if waiting and os.path.abspath(path) in waiting:
            waiting.clear()
            if code := _fitted(path, probe):
                _take_over(code, path)
                return hook
        raise ImportError

    if os.path.isfile(sys.argv[0]):
        sys.path_hooks.append(hook)


def _take_over(code: CodeType, path: str) -> None:
    import runpy

    def run(*_: object) -> None:
        runpy._run_module_as_main = usual  # type: ignore[attr-defined]
        sys.path_importer_cache[path] = None
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [os.path.dirname(os.path.realpath(path))]
        namespace = vars(sys.modules["__main__"])
        namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        try:
            exec(code, namespace)
        finally:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stdout.flush()  # as Python does for a script, so that output comes before a traceback

    usual = runpy._run_module_as_main  # type: ignore[attr-defined]
    runpy._run_module_as_main = run  # type: ignore[attr-defined]


def _fitted(path: str, probe: Probe) -> CodeType | None:
    source = contents(path) if is_users(path) else None
    if source and os.path.basename(path) in map(os.path.basename, (word.split("=")[-1] for word in sys.argv[1:])):
        probe.remember(facts.Opened(os.path.realpath(path)))  # a config that is imported by the name given
    return fit_code(source, path, probe) if source else None


def _shadow_compile(probe: Probe, module: Any) -> None:
    """Only for this module: a hook on the built-in would also change what py_compile writes."""

    @passes_on
    def compiling(source: Any, filename: Any, mode: str, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return compile(source, filename, mode, *args, **kwargs)
        code = compile(source, filename, mode, dont_inherit=True)
        name = os.fsdecode(filename)
        wanted = mode == "exec" and isinstance(source, bytes) and is_users(name)
        return wanted and fit_code(source, name, probe) or code

    module.compile = compiling
    probe.on_close(lambda: vars(module).pop("compile", None))


def _ipython(probe: Probe, module: Any) -> None:
    def running(original: Callable[..., Any], shell: Any, name: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sys.argv and os.path.abspath(sys.argv[0]) == os.path.abspath(name):  # %run sets it, and restores it after
            with contextlib.suppress(FileNotFoundError):
                sys.argv[1:] = fit_argv(["python", *sys.argv], os.getcwd(), probe)[2:]
        return original(shell, name, *args, **kwargs)

    probe.wrap(module.InteractiveShell, "safe_execfile", running)
    # The module that compiles for %run depends on IPython's version.
    _shadow_compile(probe, module)
    probe.when_imported("IPython.utils.py3compat", functools.partial(_shadow_compile, probe))

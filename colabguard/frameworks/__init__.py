"""All that is known of each framework, in a module named as the framework is imported.

A module here is loaded only once the user's code has imported its framework. It defines any of:

    instrument(probe)    hooks for knobs and progress, in every guarded Python process
    adapt(adapters)      how its objects and settings move between processes
    fit_object(obj, name, probe)   lowers the sizes of an object from an earlier cell; True if it is one of its own
    trim()               gives cached GPU memory back, and returns what the process still holds
    fork_hazard()        why the kernel cannot be forked just now, or None
    kernel_bound()       why the cell must run in the kernel, or None
    is_imported()        False while the framework is half imported, when none of the others may be called
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any


@functools.cache
def names() -> tuple[str, ...]:
    entries = os.listdir(os.path.dirname(__file__))
    return tuple(sorted(entry.removesuffix(".py") for entry in entries if entry[0].isalpha()))


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def hooks(hook: str) -> Iterator[Any]:
    """That function of each framework in use."""
    for name in names():
        module = sys.modules.get(name)
        half_imported = getattr(getattr(module, "__spec__", None), "_initializing", False)
        if module and not half_imported and (function := getattr(load(name), hook, None)):
            is_imported = getattr(load(name), "is_imported", None)
            if is_imported is None or is_imported():
                yield function

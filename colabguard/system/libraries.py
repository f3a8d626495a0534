"""Loads what is known of a framework by its name, so that the layers below `frameworks` can ask it."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from colabguard.system.places import PACKAGE


@functools.cache
def names() -> tuple[str, ...]:
    entries = os.listdir(os.path.join(PACKAGE, "frameworks"))
    return tuple(sorted(entry.removesuffix(".py") for entry in entries if entry[0].isalpha()))


def load(name: str) -> ModuleType:
    """Import a module of frameworks/, such as "keras" or "keras.state"."""
    return importlib.import_module(f"colabguard.frameworks.{name}")


def hooks(hook: str) -> Iterator[Any]:
    """That function of each framework in use."""
    for name in names():
        module = sys.modules.get(name)
        half_imported = getattr(getattr(module, "__spec__", None), "_initializing", False)
        is_real = issubclass(type(module), ModuleType)  # and no mock that switches the library off
        if is_real and not half_imported and (function := getattr(load(name), hook, None)):
            is_imported = getattr(load(name), "is_imported", None)
            if is_imported is None or is_imported():
                yield function

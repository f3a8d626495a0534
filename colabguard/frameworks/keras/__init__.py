"""Keras 3, on any backend: its objects' state, fit() and its kin as sinks, their progress, and resuming fit()."""

from __future__ import annotations

import sys
from typing import Any

from colabguard.probe import Probe
from colabguard.system import libraries


def is_imported() -> bool:
    """True once Keras 3 is imported. Keras 2 counts as never imported: none of this fits it."""
    names = vars(sys.modules["keras"])
    return "version" in names and not str(names.get("__version__")).startswith("2.")


def instrument(probe: Probe) -> None:
    if is_imported():
        libraries.load("keras.calls").instrument(probe)


def rebatch(obj: object, old: int, new: int) -> bool | None:
    return libraries.load("keras.sizes").rebatch(obj, old, new)


def adapt(adapters: Any) -> None:
    libraries.load("keras.state").adapt(adapters)
    libraries.load("keras.settings").adapt(adapters)

"""Ultralytics: its loaders keep an iterator, which cannot move."""

from __future__ import annotations

from typing import Any

from colabguard.frameworks import _plain
from colabguard.state.adapters import Adapters, Patcher

_LOADER = "ultralytics.data.build.InfiniteDataLoader"


def adapt(adapters: Adapters) -> None:
    adapters.reducers[_LOADER] = lambda loader: _plain.reduce(loader, _at_rest(loader))
    adapters.patchers[_LOADER] = Patcher(_at_rest, lambda loader, state: vars(loader).update(state))


def _at_rest(loader: Any) -> dict[str, Any]:
    """A loader's attributes without its endless iterator. It makes another when it has none."""
    return {**vars(loader), "iterator": None, "_iterator": None}

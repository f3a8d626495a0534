"""Hugging Face datasets pickle well by themselves, memory-mapped ones by their path."""

from __future__ import annotations

from typing import Any

import datasets

from colabguard.probe import Probe
from colabguard.state.adapters import Adapters


def adapt(adapters: Adapters) -> None:
    adapters.switch("datasets:caching", datasets.is_caching_enabled, datasets.enable_caching, datasets.disable_caching)
    hide, show = datasets.disable_progress_bars, datasets.enable_progress_bars
    adapters.switch("datasets:bars", datasets.are_progress_bars_disabled, hide, show)
    # Otherwise the table that their pickles leave on the disk would be sent along.
    for cls in (datasets.table.MemoryMappedTable, datasets.table.ConcatenationTable):
        adapters.reducers[cls] = lambda table: NotImplemented if adapters.stored else table.__reduce_ex__(5)
    adapters.shapes[datasets.Dataset] = lambda rows: (rows.shape, tuple(rows.column_names))
    adapters.contents[datasets.Dataset] = lambda rows: (rows._data.table, rows._indices and rows._indices.table)
    adapters.contents[datasets.IterableDataset] = lambda rows: (rows._ex_iterable,)
    adapters.contents["datasets.iterable_dataset._BaseExamplesIterable"] = _stage_contents


def _stage_contents(stage: Any) -> list[Any]:
    """What a stage holds, without how far it has been read."""
    return [value for name, value in sorted(vars(stage).items()) if name != "_state_dict"]


def fit_object(obj: object, name: str, probe: Probe) -> bool:
    """Claim a dataset and leave it alone, since it holds no size of its own."""
    return issubclass(type(obj), datasets.Dataset)

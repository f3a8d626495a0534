"""pandas: frames that share memory must go on knowing it, or a write to one would show in the other."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from colabguard.state.adapters import FROZEN, Adapters, blocks


def adapt(adapters: Adapters) -> None:
    from pandas._libs.internals import BlockPlacement, BlockValuesRefs
    from pandas.core.internals.blocks import Block
    from pandas.core.internals.managers import BlockManager, SingleBlockManager

    adapters.reducers[BlockValuesRefs] = lambda refs: (_references, (BlockValuesRefs, refs.has_reference()))
    adapters.reducers[BlockPlacement] = lambda placement: (BlockPlacement, (placement.indexer,))
    adapters.patchers[BlockValuesRefs] = FROZEN
    adapters.reducers[Block] = lambda block: (type(block), (block.values, block.mgr_locs, block.ndim, block.refs))
    # A copy of the axes: the kernel's list is patched only after the new manager has been checked against it.
    adapters.reducers[BlockManager] = lambda manager: (BlockManager, (manager.blocks, list(manager.axes), False))
    adapters.reducers[SingleBlockManager] = lambda manager: (SingleBlockManager, (manager.blocks[0], manager.axes[0]))
    adapters.reducers[pd.arrays.ArrowExtensionArray] = functools.partial(_reduce_arrow, adapters)
    adapters.contents[pd.DataFrame] = _frame_contents
    adapters.contents[pd.Series] = lambda series: (series.index, series.array)
    adapters.contents[pd.Index] = lambda index: (index.array,)
    adapters.contents[pd.MultiIndex] = lambda index: (*index.levels, *index.codes)
    adapters.contents[pd.RangeIndex] = lambda index: (index.start, index.stop, index.step)
    adapters.contents[pd.api.extensions.ExtensionArray] = _column_contents
    adapters.shapes[pd.DataFrame] = adapters.shapes[pd.Series] = lambda frame: frame.shape
    adapters.setting("pandas:options", _options, _put_options)
    adapters.setting("pandas:progress_apply", _progress_apply, _put_progress_apply)


def _reduce_arrow(adapters: Adapters, column: Any) -> Any:
    """Its own pickle copies the chunks into one. That suits only a small column, or a small part of a large one."""
    data = getattr(column, "_pa_array", None)
    if data is None or adapters.stored == "digests" or data.nbytes < max(2**16, data.get_total_buffer_size() // 4):
        return NotImplemented
    state = {**vars(column), "_pa_array": data.chunks, **({"_cache": {}} if "_cache" in vars(column) else {})}
    return copyreg.__newobj__, (type(column),), state  # type: ignore[attr-defined]


def _frame_contents(frame: Any) -> Iterator[Any]:
    yield from (frame.index, frame.columns)
    yield from (frame.iloc[:, at].array for at in range(frame.shape[1]))


def _column_contents(column: Any) -> Iterator[Any]:
    yield str(column.dtype)
    if isinstance(column, pd.Categorical):
        yield from (column.categories, column.codes)
    elif (backing := getattr(column, "_pa_array", getattr(column, "_ndarray", None))) is not None:
        yield backing
    else:
        yield from map(np.asarray, blocks(column))


def _references(cls: Any, shared: bool) -> Any:
    """A frame that shares the memory may have stayed behind, so something stands in for it."""
    references = cls()
    if shared:
        references.add_index_reference(_references)
    return references


def _progress_apply() -> tuple[Any, dict[str, Any]] | None:
    """How `tqdm.pandas()` was called. It adds methods to pandas' classes."""
    method = vars(pd.DataFrame).get("progress_apply")
    found = inspect.getclosurevars(method).nonlocals if method else None
    return (found["cls"], found["tqdm_kwargs"]) if found else None


def _put_progress_apply(call: tuple[Any, dict[str, Any]] | None) -> None:
    if call:
        call[0].pandas(**call[1])


def _options() -> dict[str, Any]:
    """Those that differ from their defaults. Reading a deprecated one through get_option would warn."""
    config = pd._config.config
    found = {}
    for name, option in config._registered_options.items():
        value = config._global_config
        for part in name.split("."):
            value = value[part]
        if value is not option.defval and value != option.defval:
            found[name] = value
    return found


def _put_options(options: dict[str, Any]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _options().keys() - options.keys():
            pd.reset_option(name)
        for name, value in options.items():
            with contextlib.suppress(KeyError):  # registered by a module that this process has not imported
                pd.set_option(name, value)

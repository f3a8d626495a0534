"""LightGBM: training builds a Dataset's bins and drops its raw data, so the bins travel, in the binary format."""

from __future__ import annotations

import weakref
from typing import Any

import lightgbm

from colabguard.state import natives
from colabguard.state.adapters import Adapters, Unmovable

_NOT_SAVED = ("init_score", "position")


def adapt(adapters: Adapters) -> None:
    adapters.reducers[lightgbm.Dataset] = _reduce
    adapters.reducers[lightgbm.Booster] = _reduce_booster


def _reduce_booster(booster: Any) -> Any:
    """Refuse to send in a Booster that can still train, since its pickle can only predict."""
    from colabguard.state import handles

    if "train_set" in vars(booster) and not handles.hand_over:
        raise Unmovable("a LightGBM Booster that is still training")
    return NotImplemented


def _reduce(dataset: Any) -> Any:
    attributes = {name: value for name, value in vars(dataset).items() if name != "_handle"}
    bins = None
    if dataset._handle is not None:
        fields = {name: dataset.get_field(name) for name in _NOT_SAVED}
        bins = natives.Saved(dataset.save_binary), fields, dataset.get_params()
    return object.__new__, (type(dataset),), (attributes, bins), None, None, _put


def _put(dataset: Any, state: tuple[dict[str, Any], Any]) -> None:
    attributes, bins = state
    old = handle = vars(dataset).get("_handle")
    if bins is None:
        handle = None
    elif old is None or natives.Saved(dataset.save_binary).read() != bins[0]:
        quiet = {name: value for name, value in (attributes["params"] or {}).items() if name.startswith("verbos")}
        loaded = natives.load(bins[0], lambda path: lightgbm.Dataset(path, params={**bins[2], **quiet}).construct())
        handle, loaded._handle = loaded._handle, None
    if old is not None and old is not handle:  # a Booster may still point to it
        weakref.finalize(dataset, lightgbm.basic._LIB.LGBM_DatasetFree, old)
    dataset._handle = handle
    vars(dataset).update(attributes)
    for name, values in bins[1].items() if bins else ():
        if values is not None or dataset.get_field(name) is not None:
            dataset.set_field(name, values)

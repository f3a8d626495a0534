"""XGBoost: a DMatrix travels in the library's binary format."""

from __future__ import annotations

from typing import Any

import xgboost

from colabguard.state import natives
from colabguard.state.adapters import Adapters

_FIELDS = ("label", "weight", "base_margin", "label_lower_bound", "label_upper_bound", "feature_weights")


def adapt(adapters: Adapters) -> None:
    adapters.reducers[xgboost.DMatrix] = _reduce
    adapters.reducers[xgboost.QuantileDMatrix] = lambda _: NotImplemented  # it has no such format
    adapters.shapes[xgboost.DMatrix] = lambda matrix: ((matrix.num_row(), matrix.num_col()), "DMatrix")
    adapters.setting("xgboost:config", xgboost.get_config, lambda config: xgboost.set_config(**config))


def _reduce(matrix: Any) -> Any:
    attributes = {name: value for name, value in vars(matrix).items() if name != "handle"}
    state = attributes, natives.Saved(matrix.save_binary), _digest(matrix)
    return object.__new__, (type(matrix),), state, None, None, _put


def _digest(matrix: Any) -> int:
    """A digest of all that can change, which the features cannot."""
    import xxhash

    about = matrix.num_row(), matrix.num_nonmissing(), matrix.feature_names, matrix.feature_types
    digest = xxhash.xxh3_64(repr(about).encode())
    for field in _FIELDS:
        digest.update(field.encode() + matrix.get_float_info(field).tobytes())
    digest.update(matrix.get_uint_info("group_ptr").tobytes())
    return digest.intdigest()


def _put(matrix: Any, state: tuple[dict[str, Any], bytes, int]) -> None:
    attributes, data, _ = state
    loaded = natives.load(data, lambda path: xgboost.DMatrix(path, silent=True, nthread=attributes.get("nthread")))
    handle = vars(loaded).pop("handle")
    if "handle" in vars(matrix):
        loaded.handle = matrix.handle  # which frees it
    vars(matrix).update(attributes, handle=handle)

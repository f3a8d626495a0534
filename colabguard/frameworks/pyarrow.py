"""Arrow's arrays and tables never change, so they need no comparing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow

if TYPE_CHECKING:
    from colabguard.state.adapters import Adapters


def adapt(adapters: Adapters) -> None:
    from colabguard.state.adapters import FROZEN

    for name in ("Array", "ChunkedArray", "Table", "RecordBatch", "Buffer", "Schema", "DataType"):
        adapters.patchers[getattr(pyarrow, name)] = FROZEN

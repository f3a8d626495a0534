"""Arrow's arrays and tables never change, so they need no comparing after a cell."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow

from colabguard.state.adapters import FROZEN, Adapters, Unchanging

_BLOCK = 2**22  # bytes, roughly


def adapt(adapters: Adapters) -> None:

    for name in ("Array", "ChunkedArray", "Table", "RecordBatch", "Buffer", "Schema", "DataType"):
        adapters.patchers[getattr(pyarrow, name)] = FROZEN
    adapters.contents[pyarrow.Table] = adapters.contents[pyarrow.RecordBatch] = _table_contents
    adapters.contents[pyarrow.Array] = lambda array: (pyarrow.chunked_array([array]),)
    adapters.contents[pyarrow.ChunkedArray] = lambda column: (Unchanging(lambda: _rows(column), column.nbytes),)


def _table_contents(table: Any) -> tuple[Any, ...]:
    return table.schema.names, *table.columns


def _rows(column: Any) -> Iterator[memoryview]:
    """Copies of equally many rows, since the same data may be cut into other chunks in another process."""
    rows = 1 << (_BLOCK * len(column) // max(column.nbytes, 1)).bit_length()
    for start in range(0, len(column), rows):
        batch = pyarrow.record_batch([pyarrow.concat_arrays(column.slice(start, rows).chunks)], ["rows"])
        with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), batch.schema) as writer:
            writer.write_batch(batch)
        yield memoryview(sink.getvalue())

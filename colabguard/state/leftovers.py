"""What cells leave in their variables on the way: matches, used-up iterators, pools and database connections."""

from __future__ import annotations

import contextlib
import gc
import io
import re
import sys
import types
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from colabguard.state import handles, transactions
from colabguard.state.adapters import FROZEN, Adapters, Unmovable
from colabguard.system import faults

_PRAGMAS = ("foreign_keys", "busy_timeout", "synchronous", "cache_size", "query_only")
_reduced: dict[Any, tuple[Any, ...] | str] = {}  # a connection -> what makes it again, or why nothing does
_unread_cursors: weakref.WeakSet[Any] = weakref.WeakSet()


def adapt(adapters: Adapters) -> None:
    reducers: dict[Any, Any] = {re.Match: _reduce_match, types.GeneratorType: _reduce_generator}
    reducers[ThreadPoolExecutor] = _reduce_executor
    reducers["_asyncio.Future"] = _reduce_future
    reducers |= {"sqlite3.Connection": _reduce_connection, "sqlite3.Cursor": _reduce_cursor}
    for cls, reducer in reducers.items():
        adapters.reducers[cls] = reducer
        adapters.patchers[cls] = FROZEN


def is_spent(obj: Any) -> bool:
    """Closed, or a reader or writer of a closed file. Nobody misses such a thing."""
    with contextlib.suppress(OSError, *faults.OF_VALUES):
        if getattr(obj, "closed", None) is True or getattr(obj, "_closed", None) is True:
            return True
        if getattr(obj, "fp", True) is None or getattr(obj, "_state", None) in ("CLOSE", "TERMINATE"):
            return True  # an archive or an image; a pool
        files = (getattr(each, "__self__", each) for each in gc.get_referents(obj))
        return type(obj).__module__ == "_csv" and any(isinstance(each, io.IOBase) and each.closed for each in files)
    return False


def _reduce_match(match: Any) -> Any:
    for method, start in (("search", match.pos), ("match", match.start()), ("fullmatch", match.start())):
        again = getattr(match.re, method)
        if (found := again(match.string, start, match.endpos)) and found.regs == match.regs:
            return again, (match.string, start, match.endpos)
    return NotImplemented


def _reduce_generator(generator: Any) -> Any:
    if generator.gi_frame is not None:
        raise Unmovable("a generator")
    return _exhausted, ()


def _exhausted() -> Iterator[Any]:
    yield from ()


def _reduce_future(future: Any) -> Any:
    if not future.done() or future.cancelled() or future.exception():
        raise Unmovable("an asyncio task with no result")
    return _finished, (future.result(),)


def _finished(result: Any) -> Any:
    import asyncio

    with contextlib.closing(asyncio.new_event_loop()) as spare:
        future = (asyncio.events._get_running_loop() or spare).create_future()
        future.set_result(result)
    return future


def _reduce_executor(executor: Any) -> Any:
    """An idle one comes back as a new one. It cannot go in, where its threads may be at work."""
    if not executor._shutdown and not (handles.hand_over and _is_idle(executor)):
        raise Unmovable("a thread pool")
    return _executor, (executor._max_workers, executor._thread_name_prefix, executor._shutdown)


def _is_idle(executor: Any) -> bool:
    frames = sys._current_frames()
    waiting = (frames[each.ident].f_code.co_name == "_worker" for each in executor._threads if each.ident in frames)
    return executor._work_queue.empty() and all(waiting) and not getattr(executor, "_initializer", None)


def _executor(workers: int, prefix: str, shut_down: bool) -> ThreadPoolExecutor:
    executor = ThreadPoolExecutor(workers, prefix)
    if shut_down:
        executor.shutdown()
    return executor


def _reduce_connection(connection: Any) -> Any:
    """An open one only comes back, and only if a new connection would do all that it does."""
    import sqlite3

    try:
        uncommitted = connection.in_transaction
    except sqlite3.ProgrammingError:
        return _closed_connection, ()
    if not handles.hand_over or type(connection) is not sqlite3.Connection:
        raise Unmovable("an open sqlite connection")
    if connection not in _reduced:  # only once, since that ends its transaction
        try:
            _reduced[connection] = _arguments(connection, uncommitted)
        except (Unmovable, sqlite3.Error) as error:
            _reduced[connection] = str(error) if isinstance(error, Unmovable) else "an sqlite connection"
    if isinstance(arguments := _reduced[connection], str):
        raise Unmovable(arguments)
    return _connection, (*arguments,)


def _arguments(connection: Any, uncommitted: bool) -> tuple[Any, ...]:
    import sqlite3

    names = ("isolation_level", "row_factory", "text_factory", "autocommit")
    attributes = {name: getattr(connection, name) for name in names if hasattr(connection, name)}
    cursor = connection.cursor()
    cursor.row_factory, connection.text_factory = None, str
    databases = cursor.execute("pragma database_list").fetchall()
    path = databases[0][2]
    plain = sqlite3.connect(":memory:")
    with contextlib.closing(plain):
        own_functions = _functions(cursor) - _functions(plain.cursor())
    if len(databases) > 1 or own_functions:
        raise Unmovable("an sqlite connection with its own functions, temporary tables or attached files")
    statements = transactions.take(cursor) if uncommitted else []
    has_pages = not path and cursor.execute("pragma page_count").fetchone()[0]
    pragmas = {name: cursor.execute(f"pragma {name}").fetchone()[0] for name in _PRAGMAS}
    contents = connection.serialize() if has_pages else None
    return path or ":memory:", contents, pragmas, attributes, _detected_types(cursor), statements


def _detected_types(cursor: Any) -> int:
    """The `detect_types` of its connection, which shows only in what that does."""
    import sqlite3

    sqlite3.register_converter("colabguard", bytes)
    try:
        cursor.execute("pragma query_only = off")
        cursor.execute("create temp table sample (declared colabguard default 1)")
        cursor.execute("insert into temp.sample default values")
        declared, named = cursor.execute('select declared, 1 as "a [colabguard]" from temp.sample').fetchone()
        cursor.connection.rollback()
    finally:
        del sqlite3.converters["COLABGUARD"]
    return sqlite3.PARSE_DECLTYPES * (declared != 1) | sqlite3.PARSE_COLNAMES * (named != 1)


def _functions(cursor: Any) -> set[Any]:
    return set(cursor.execute("pragma function_list").fetchall())


def _connection(
    path: str,
    contents: bytes | None,
    pragmas: dict[str, int],
    attributes: dict[str, Any],
    detect_types: int = 0,
    uncommitted: transactions.Statements | None = None,
) -> Any:
    import sqlite3

    connection: Any = sqlite3.connect(path, detect_types=detect_types, check_same_thread=False)
    if contents:
        connection.deserialize(contents)
    for name, value in pragmas.items():
        connection.execute(f"pragma {name} = {value:d}")
    for name, value in attributes.items():
        setattr(connection, name, value)
    transactions.make_again(connection, uncommitted or [])
    return connection


def _closed_connection() -> Any:
    connection = _connection(":memory:", None, {}, {})
    connection.close()
    return connection


def _reduce_cursor(cursor: Any) -> Any:
    import sqlite3

    if _reduce_connection(cursor.connection)[0] is _closed_connection:
        return _closed_cursor, ()
    with contextlib.suppress(sqlite3.ProgrammingError):  # it is closed
        if cursor in _unread_cursors or cursor.fetchone() is not None:
            _unread_cursors.add(cursor)
            raise Unmovable("an sqlite cursor with rows yet to be read")
    return _cursor, (cursor.connection, cursor.row_factory)


def _cursor(connection: Any, row_factory: Any) -> Any:
    cursor = connection.cursor()
    cursor.row_factory = row_factory
    return cursor


def _closed_cursor() -> Any:
    with contextlib.closing(_connection(":memory:", None, {}, {})) as connection:
        return connection.cursor()

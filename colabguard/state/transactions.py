"""An SQLite transaction that a cell leaves open: it is undone in the cell's process and made again in the kernel."""

from __future__ import annotations

from typing import Any

from colabguard.state.adapters import Unmovable

LARGEST = 100 * 2**20  # bytes; the rows are read twice, to find those that differ

Statements = list[tuple[str, list[tuple[Any, ...]]]]  # each with the rows that it is run for
_Contents = tuple[dict[str, str], dict[str, tuple[list[str], dict[int, tuple[Any, ...]]]]]


def take(cursor: Any) -> Statements:
    """Roll the open transaction back, and return the statements that make it again."""
    size = cursor.execute("pragma page_count").fetchone()[0] * cursor.execute("pragma page_size").fetchone()[0]
    special = "select 1 from sqlite_master where type = 'trigger' or (type = 'table' and not rootpage)"
    if size > LARGEST or cursor.execute(special).fetchone():
        raise Unmovable("an sqlite connection with uncommitted changes to a large database, or to one with triggers")
    schema, tables = _contents(cursor)
    cursor.execute("rollback")
    old_schema, old_tables = _contents(cursor)
    if not old_schema.items() <= schema.items():
        raise Unmovable("an sqlite connection that dropped or altered a table and did not commit")
    statements: Statements = [(sql, [()]) for name, sql in schema.items() if name not in old_schema]
    for table, (columns, rows) in tables.items():
        old = old_tables[table][1] if table in old_tables else {}
        removed = [(number,) for number in old if number not in rows]
        changed = [(*row, number) for number, row in rows.items() if old.get(number, row) != row]
        added = [(number, *row) for number, row in rows.items() if number not in old]
        statements += [
            (f"delete from {table} where rowid = ?", removed),
            (f"update {table} set {', '.join(f'{each} = ?' for each in columns)} where rowid = ?", changed),
            (f"insert into {table} (rowid, {', '.join(columns)}) values (?{', ?' * len(columns)})", added),
        ]
    return [("pragma defer_foreign_keys = on", [()]), *statements]


def make_again(connection: Any, statements: Statements) -> None:
    if statements and not connection.in_transaction:
        connection.execute("begin")
    for sql, rows in statements:
        if len(rows) == 1:
            connection.execute(sql, rows[0])
        elif rows:
            connection.executemany(sql, rows)


def _contents(cursor: Any) -> _Contents:
    listed = "select +type, +name, +sql from sqlite_master where sql not null and name not glob 'sqlite_*'"
    schema, tables = {}, {}
    for kind, name, sql in cursor.execute(listed).fetchall():
        schema[name] = sql
        if kind == "table":
            table = _quoted(name)
            columns = [_quoted(each[1]) for each in cursor.execute(f"pragma table_info({table})").fetchall()]
            # With a sign a column has no declared type, so none of the user's converters runs.
            rows = cursor.execute(f"select +rowid, +{', +'.join(columns)} from {table}")
            tables[table] = columns, {row[0]: row[1:] for row in rows}
    return schema, tables


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'

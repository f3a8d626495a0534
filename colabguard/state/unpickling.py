"""Reads what the pickler wrote, with its spans of memory and its references."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from colabguard.state import stored_names
from colabguard.state.archive import Archive
from colabguard.state.pickling import Lost


def unpickler(archive: Archive, resolve: Callable[[Any], Any], problems: list[str] | None = None) -> Any:
    """Reads an archive's pickles. Given a list for `problems`, it is slow, but replaces what fails with `Lost`."""
    reader: Any = (_Reader if problems is None else _Forgiving)(archive.payload())
    reader.archive, reader.resolve, reader.problems = archive, resolve, problems
    return reader


class _Resolving:
    archive: Archive
    resolve: Callable[[Any], Any]

    def persistent_load(self, pid: Any) -> Any:
        kind = pid[0] if type(pid) is tuple else None
        if kind == "ours":
            return stored_names.find(pid[1])
        if kind == "buffer":
            return self.archive.buffer_of(*pid[1:])
        return self.archive.bytes_of(pid[1]) if kind == "span" else self.resolve(pid)

    def find_class(self, module: str, name: str) -> Any:
        return stored_names.find_global(module, name) or super().find_class(module, name)  # type: ignore[misc]


class _Reader(_Resolving, pickle.Unpickler):
    pass


def _forgive(opcode: bytes, operands: int, replaces: bool, marked: bool = False) -> Callable[[Any], None]:
    """With `marked`, the opcode first takes all that lies above the last mark, and `operands` lie below that."""
    load = pickle._Unpickler.dispatch[opcode[0]]

    def forgiving(reader: Any) -> None:
        depth = len(reader.metastack[-1] if marked else reader.stack) - operands
        try:
            load(reader)
        except Exception as error:
            what = f"an object that failed to load ({type(error).__name__}: {str(error)[:200]})"
            reader.problems.append(what)
            del reader.stack[depth:]
            if replaces:
                reader.stack.append(Lost(what))

    return forgiving


class _Forgiving(_Resolving, pickle._Unpickler):
    dispatch = {
        **pickle._Unpickler.dispatch,
        pickle.REDUCE[0]: _forgive(pickle.REDUCE, 2, True),
        pickle.NEWOBJ[0]: _forgive(pickle.NEWOBJ, 2, True),
        pickle.NEWOBJ_EX[0]: _forgive(pickle.NEWOBJ_EX, 3, True),
        pickle.STACK_GLOBAL[0]: _forgive(pickle.STACK_GLOBAL, 2, True),
        pickle.BINPERSID[0]: _forgive(pickle.BINPERSID, 1, True),
        pickle.BUILD[0]: _forgive(pickle.BUILD, 1, False),
        pickle.SETITEM[0]: _forgive(pickle.SETITEM, 3, True),
        pickle.APPEND[0]: _forgive(pickle.APPEND, 2, True),
        pickle.FROZENSET[0]: _forgive(pickle.FROZENSET, 0, True, marked=True),
        **{
            each[0]: _forgive(each, 1, True, marked=True) for each in (pickle.SETITEMS, pickle.APPENDS, pickle.ADDITEMS)
        },
    }

"""What the user's code does to a library without leaving anything of its own there: `Image.MAX_IMAGE_PIXELS = None`.

Nothing in the library shows such a change, so the code is read for the places that it writes to. Their values are
then carried as they stand, whether or not that line has run.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import re
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from colabguard.state import holdings
from colabguard.state.holdings import Key
from colabguard.system import libraries, places

Chain = tuple[str, ...]  # a name and its attributes

_NOT_CARRIED = {"sys", "builtins", "__main__"}  # streams and hooks that belong to the process
_MUTATORS = {"update", "append", "extend", "insert", "add", "remove", "discard", "pop", "clear", "setdefault"}
_MAGIC_LINE = re.compile(r"^([ \t]*)[!%].*", re.MULTILINE)
_REGISTERS = re.compile(r"register|^add_")
# A cloned repository is much to parse, and few of its files have such a line.
_MAY_WRITE = re.compile(r"(?<![\w.])(?!self\b)\w+(?:(?:\.\w+)+|[\w.]*\[.*\]) *=(?!=)|setattr|patch|register|\badd_")


class _Writes(NamedTuple):
    imported: dict[str, Chain]
    attributes: list[tuple[Chain, str]]
    tables: list[Chain]
    registrations: list[tuple[Chain, list[str], list[Chain]]]  # a function, with the texts and the names it is given
    bare: list[str]  # the modules of its plain `import a.b` statements
    names: set[str]  # all that it uses


def assigned(sources: Iterable[str], namespace: dict[str, Any]) -> Iterator[Key]:
    """The attributes of modules and importable classes that this code assigns. Its entries in tables are claimed.

    The index of holdings must be up to date.
    """
    for writes in map(_read, sources):
        resolve = functools.cache(functools.partial(_resolve, writes.imported, namespace))
        for chain, name in writes.attributes:
            if (scope := _scope(resolve(chain))) and scope.partition(":")[0] not in _NOT_CARRIED:
                yield scope, name
        for table in map(resolve, writes.tables):
            is_plain = type(getattr(type(table), "__setitem__", None)) is not types.FunctionType  # unlike rcParams
            if is_plain and (key := holdings.key_of(table)):
                holdings.claim(key, [holdings.WHOLE])
        for chain, texts, names in writes.registrations:
            _claim_registered(resolve(chain), [*texts, *map(resolve, names)])


def assigned_by_modules(names: Iterable[str]) -> Iterator[Key]:
    """The same for the user's own modules. What they assign to each other goes with those modules."""
    for name in names:
        variables = vars(sys.modules[name])
        if _may_write(source := "".join(linecache.getlines(variables["__file__"]))):
            keys = assigned([source], variables)
            yield from (key for key in keys if not places.is_users_module(sys.modules[key[0].partition(":")[0]]))


def imported_for_effect(sources: Iterable[str]) -> list[str]:
    """The libraries that this code imports and never names again, such as `hvplot.pandas`. They may patch others."""
    read = list(map(_read, sources))
    left_out = set(sys.stdlib_module_names).union(libraries.names(), *(each.names for each in read))
    unused = (name for each in read for name in each.bare if name.partition(".")[0] not in left_out)
    return [
        name for name in dict.fromkeys(unused) if name in sys.modules and not places.is_users_module(sys.modules[name])
    ]


@functools.lru_cache(maxsize=4096)
def _may_write(source: str) -> bool:
    return bool(_MAY_WRITE.search(source))


def _claim_registered(function: Any, given: list[Any]) -> None:
    function = getattr(function, "__func__", function) if type(function) is classmethod else function
    members = frozenset(each for each in given if type(each) in (str, type, types.FunctionType) and each != "*")
    if members and type(function) is types.FunctionType:
        for key in holdings.tables_with(holdings.package_of(str(function.__module__)), members):
            holdings.claim(key, members)


def _scope(owner: Any) -> str | None:
    if issubclass(type(owner), types.ModuleType):
        scope = str(object.__getattribute__(owner, "__dict__").get("__name__"))
    elif issubclass(type(owner), type) and "<locals>" not in owner.__qualname__:
        scope = f"{owner.__module__}:{owner.__qualname__}"
    else:
        return holdings.scope_of(owner)
    return scope if scope.partition(":")[0] in sys.modules else None


def _resolve(imported: dict[str, Chain], namespace: dict[str, Any], chain: Chain) -> Any:
    """What a name and its attributes stand for, without running any code. A chain from "" starts at a module."""
    if chain[0] in imported:
        chain = *imported[chain[0]], *chain[1:]
    found, path = (namespace.get(chain[0]), chain[1:]) if chain[0] else (sys.modules.get(chain[1]), chain[2:])
    for name in path:
        found = None if found is None else inspect.getattr_static(found, name, None)
    return found


@functools.lru_cache(maxsize=4096)
def _read(source: str) -> _Writes:
    writes = _Writes({}, [], [], [], [], set())
    nodes = _nodes(source)
    for node in nodes:
        match node:
            case ast.Call(
                ast.Attribute(attr="run_cell_magic"), [ast.Constant("time" | "capture"), _, ast.Constant(str(body))]
            ):
                nodes += _nodes(_MAGIC_LINE.sub(r"\1pass", body))
            case ast.Import(names=aliases):
                for each in aliases:
                    first = each.name.partition(".")[0]
                    writes.imported[each.asname or first] = "", each.name if each.asname else first
                    writes.bare.extend([] if each.asname else [each.name])
            case ast.Name(id=name):
                writes.names.add(name)
            case ast.ImportFrom(module=str(module), names=aliases, level=0):
                writes.imported.update({each.asname or each.name: ("", module, each.name) for each in aliases})
            case ast.Attribute(value=owner, attr=name, ctx=ast.Store() | ast.Del()) if chain := _chain(owner):
                writes.attributes.append((chain, name))
            case ast.Subscript(value=table, ctx=ast.Store() | ast.Del()) if chain := _chain(table):
                writes.tables.append(chain)
            case ast.Call(func=function) if chain := _chain(function):
                _read_call(node, chain, nodes, writes)
    return writes._replace(attributes=list(dict.fromkeys(writes.attributes)), tables=list(dict.fromkeys(writes.tables)))


def _nodes(source: str) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user has seen them
        return list(ast.walk(ast.parse(source)))
    return []


def _read_call(call: ast.Call, function: Chain, all_nodes: list[ast.AST], writes: _Writes) -> None:
    match function, call.args:
        case (*_, "patch" | "setattr"), [ast.Constant(value=str(path)), *_] if "." in path:
            *owner, name = path.split(".")
            writes.attributes.append((("", *owner), name))
        case (*_, "patch", "dict"), [table, *_] if chain := _chain(table):
            writes.tables.append(chain)
        case (((*_, "setattr") | (*_, "patch", "object")), [target, named, *_]) if chain := _chain(target):
            # A name that is computed most likely stands somewhere in the same code.
            names = _texts([named] if isinstance(named, ast.Constant) else all_nodes) if chain != ("self",) else []
            writes.attributes.extend((chain, name) for name in names if name.isidentifier())
        case (_, *_, last), _ if last in _MUTATORS:
            writes.tables.append(function[:-1])
        case (*_, last), _ if _REGISTERS.search(last):
            given = [each for argument in (*call.args, *call.keywords) for each in ast.walk(argument)]
            writes.registrations.append((function, _texts(given), list(filter(None, map(_chain, given)))))


def _texts(nodes: Iterable[ast.AST]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _chain(node: ast.AST) -> Chain:
    """Empty for anything but a name and its attributes."""
    if isinstance(node, ast.Attribute):
        return (*owner, node.attr) if (owner := _chain(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()

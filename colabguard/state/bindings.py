"""A cell that does nothing but make a generator, a connection or a server is better off in the kernel.

What it makes could not come back from a process of its own, and it does no work that needs guarding.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator
from typing import Any

_MAKERS = re.compile(
    r"iter|map|filter|zip|enumerate|finditer|iglob|rglob|walk|iterdir|iterrows|connect|create_engine|socket"
    r"|make_server|create_task|ensure_future|Thread|Timer|Pool|\w*Server|\w*Executor"
)
_LIGHT = {"next", "print", "display", "len", "range", "str", "int", "float", "type", "open", "sleep", "format"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_WORK = (ast.For, ast.AsyncFor, ast.While, ast.Await, ast.ListComp, ast.SetComp, ast.DictComp)


def only_binds(tree: ast.Module, namespace: dict[str, Any]) -> str | None:
    """The first variable that such a cell binds, or None for any other cell."""
    generators = {name for name, value in namespace.items() if type(value) is type(only_binds) and _yields(value)}
    generators |= {node.name for node in tree.body if isinstance(node, ast.FunctionDef) and _has_yield(node)}

    def makes(node: ast.AST) -> bool:
        name = _called(node) if isinstance(node, ast.Call) else ""
        return isinstance(node, ast.GeneratorExp) or name in generators or bool(_MAKERS.fullmatch(name))

    made: list[str] = []
    for statement in tree.body:
        for node in executed(statement):
            light = not isinstance(node, ast.Call) or makes(node) or _called(node) in _LIGHT or _root(node) in made
            if isinstance(node, _WORK) or not (light or _starts_what_it_makes(node)):
                return None
        if isinstance(statement, ast.Assign) and (makes(statement.value) or _root(statement.value) in made):
            made += [target.id for target in statement.targets if isinstance(target, ast.Name)]
    return made[0] if made else None


def _yields(function: Any) -> bool:
    return bool(function.__code__.co_flags & inspect.CO_GENERATOR)


def _has_yield(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for each in function.body for node in executed(each))


def executed(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run now, which those of a function, of a generator or of a task's coroutine do not."""
    if isinstance(node, _DEFINITIONS):
        return
    yield node
    if isinstance(node, ast.GeneratorExp):
        yield from executed(node.generators[0].iter)
    elif not (isinstance(node, ast.Call) and _called(node) in ("create_task", "ensure_future")):
        for child in ast.iter_child_nodes(node):
            yield from executed(child)


def _starts_what_it_makes(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr="start", value=ast.Call() as inner)):
            return _called(inner) in ("Thread", "Timer")
    return False


def _called(call: ast.Call) -> str:
    """`pool.map` and `dataset.filter` do work, unlike the built-in functions."""
    if isinstance(call.func, ast.Attribute):
        return "" if call.func.attr in ("map", "filter") else call.func.attr
    return getattr(call.func, "id", "")


def _root(node: ast.AST) -> str | None:
    """`db` for `db.cursor().execute(...)`; None where work is handed to it."""
    while isinstance(node, ast.Call | ast.Attribute):
        if isinstance(node, ast.Attribute) and node.attr.endswith(("map", "apply", "result", "join", "serve_forever")):
            return None
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)

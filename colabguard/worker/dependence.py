"""May a checkpoint be resumed with other sizes? Only if nothing that is already done was computed from them."""

from __future__ import annotations

import ast
import re
import types
from collections.abc import Iterable
from typing import Any

from colabguard.records import Change
from colabguard.state.reach import Reach
from colabguard.worker.loops import Place

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def obstacle(
    statements: list[ast.stmt],
    place: Place,
    trained: list[int],
    in_source: Iterable[Change],
    in_variables: Iterable[Change],
    namespace: dict[str, Any],
) -> str | None:
    """Why not, or None. The changes are those that the checkpoint was made without."""
    refitted = {re.split(r"\W", change.name)[0] for change in in_variables}
    lines = {int(change.place.split()[-1]) for change in in_source if re.fullmatch(r"line \d+", change.place)}

    def depends(node: ast.AST) -> bool:
        own = range(getattr(node, "lineno", 0), (getattr(node, "end_lineno", 0) or 0) + 1)
        return not lines.isdisjoint(own) or not refitted.isdisjoint(_reads(node, namespace))

    for position, statement in enumerate(statements[: place.statement]):
        finished = position in trained or isinstance(statement, (ast.For, ast.While, ast.Expr, *_DEFINITIONS))
        written = _names(statement, ast.Store)
        # What it made has been lowered in place, or it only sets numbers, as `batch_size, lr = 64, 0.1` does.
        mended = written <= refitted or (written & refitted and not _names(statement, ast.Load))
        if not finished and not mended and depends(statement):
            return f"line {statement.lineno} was computed from the old size"
    loop = statements[place.statement]
    if place.iterations and isinstance(loop, ast.For | ast.While):
        head = loop.iter if isinstance(loop, ast.For) else loop.test
        counters = _names(loop.target, ast.Store) if isinstance(loop, ast.For) else _names(head, ast.Load)
        products = [node for node in ast.walk(loop) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)]
        if depends(head) or any(depends(each) and counters & _names(each, ast.Load) for each in products):
            return f"a position in the loop on line {loop.lineno} means other samples at the new size"
    return None


def _names(node: ast.AST, context: type) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def _reads(node: ast.AST, namespace: dict[str, Any]) -> set[str]:
    """The variables that it reads, also through the notebook's functions."""
    names = list(_names(node, ast.Load))
    for name in names:
        function = namespace.get(name)
        if type(function) is types.FunctionType and function.__globals__ is namespace:
            names += Reach().add_code(function.__code__).difference(names)
    return set(names)

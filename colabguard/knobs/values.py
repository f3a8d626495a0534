"""The value of a simple expression, found without running any of the user's code."""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Mapping
from typing import Any

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def value_of(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """The expression's value, or None where it cannot be told."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names.get(name)
        case ast.Attribute(owner, name):
            found = value_of(owner, names)
            return None if found is None else inspect.getattr_static(found, name, None)
        case ast.Subscript(owner, index):
            return _item(value_of(owner, names), value_of(index, names))
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {key.value: value_of(value, names) for key, value in pairs if isinstance(key, ast.Constant)}
        case ast.List(items) | ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
            return [value_of(item, names) for item in items]
        case ast.BinOp(left, op, right):
            return _arithmetic(value_of(left, names), op, value_of(right, names))
    return None


def labels(node: ast.AST) -> list[str]:
    """The names along `a.b["c"]`, outermost first."""
    match node:
        case ast.Name(name) | ast.Constant(str(name)):
            return [name]
        case ast.Attribute(owner, name) | ast.Subscript(owner, ast.Constant(str(name))):
            return [*labels(owner), name]
    return []


def names_in(node: ast.AST, context: type = ast.Load) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def _item(owner: Any, key: Any) -> Any:
    if type(owner) is dict and type(key) in (str, int):
        return owner.get(key)
    if type(owner) in (list, tuple) and type(key) is int and key < len(owner) and key >= 0:
        return owner[key]
    return None


def _arithmetic(left: Any, op: ast.operator, right: Any) -> int | None:
    if type(left) is not int or type(right) is not int or not (0 <= left < 2**32 and 0 < right < 2**32):
        return None
    if isinstance(op, ast.Pow):
        return left**right if right < 32 else None
    return _OPERATORS[type(op)](left, right) if type(op) in _OPERATORS else None
